//! The memory that each instruction touches.

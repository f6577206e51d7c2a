//! The cost of safety.

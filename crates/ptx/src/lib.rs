//! PTX text to tree and back, and what each instruction reads, writes and touches.
//!
//! Invariant: this crate knows nothing of checks or drivers, and opens no files.

mod instruction;
mod tree;
mod types;

pub use instruction::*;
pub use tree::*;
pub use types::*;

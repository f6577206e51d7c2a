//! PTX text to tree and back, and what each instruction reads, writes and touches.
//!
//! Invariant: this crate knows nothing of checks or drivers, and opens no files.

mod access;
mod debug_strings;
mod effects;
mod error;
mod instruction;
mod outline;
mod parse;
mod print;
mod tree;
mod types;

pub use access::*;
pub use debug_strings::DebugStrings;
pub use effects::Call;
pub use error::*;
pub use instruction::*;
pub use outline::*;
pub use parse::parse;
pub use print::{Show, Shown};
pub use tree::*;
pub use types::*;

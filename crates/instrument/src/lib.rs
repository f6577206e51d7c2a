//! Plans and inserts the checks in PTX, and proves launches safe.
//!
//! Invariant: this crate opens no files, reads no environment and never calls the driver.

mod kernel;
mod source;
mod twin;

pub use kernel::{Accesses, Kernel, Repeatable, Resolved, Root};
pub use source::{Error, ModuleVariable, Source};
pub use twin::*;

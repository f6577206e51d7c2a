//! Plans and inserts the checks in PTX, and proves launches safe. `pipeline` lists the passes.
//!
//! Invariant: this crate opens no files, reads no environment and never calls the driver.

mod edits;
mod flow;
mod formula;
mod insert;
mod kernel;
mod members;
mod module;
mod objects;
mod pipeline;
mod places;
mod plan;
mod precondition;
mod program;
mod provenance;
mod ranges;
mod repeat;
mod routine;
mod signature;
mod sites;
mod source;
mod spare;
mod taint;
mod twin;

pub use kernel::{Accesses, Appended, Kernel, Resolved, Root};
pub use members::narrow_members;
pub use precondition::{Blocks, Evaluation, LaunchInputs, Proved, RootUse};
pub use source::{Error, ModuleVariable, Source};
pub use twin::*;

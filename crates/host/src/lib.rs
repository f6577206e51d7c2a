//! What the runtime needs of its process: threads, stacks, signals, `malloc` blocks, the cache and the connection to the command.
//!
//! Invariant: this crate never calls the driver.

pub mod binary;
pub mod blocks;
pub mod cache;
pub mod crash;
pub mod report;
pub mod scan;
pub mod socket;
pub mod stack;
mod stop;
pub mod switches;
pub mod threads;

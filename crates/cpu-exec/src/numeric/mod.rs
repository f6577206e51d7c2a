//! Arithmetic that the host lacks, one value at a time: narrow float formats and directed rounding.

mod format;
mod rounding;

pub use format::Format;
pub use rounding::{Double, Rounding};

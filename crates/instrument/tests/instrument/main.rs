//! Tests of the rewriter that need no device.

mod bounds;
mod covers;
mod launches;
mod recorded;

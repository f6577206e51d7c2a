//! Tests of the rewriter that need no device.

mod covers;
mod launches;
mod recorded;

//! Tests of the rewriter that need no device.

mod recorded;

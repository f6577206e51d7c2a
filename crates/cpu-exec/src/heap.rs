//! The allocator behind `malloc` and `free` in kernels. Its books are on the host, out of a wild store's reach.

/// A range of device memory, mapped by the caller, from which kernels allocate.
#[derive(Debug)]
pub struct Heap {}

impl Heap {
    /// A heap with all of `start..start + len` free.
    pub fn new(_start: u64, _len: u64) -> Self {
        Self {}
    }
}

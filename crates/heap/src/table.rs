//! Margins for memory that comes from the driver's own allocator, where bounds are kept in the range table.

use crate::ALIGNMENT;

/// How an object sits in a block from the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Padded {
    /// Where the object starts in the block. It keeps the driver's alignment.
    pub offset: u64,
    /// The bytes to ask the driver for.
    pub total: u64,
}

/// The block for an object of `size` bytes, with margins that keep `base - 1` and an end pointer out of its neighbours.
pub fn padded(size: u64) -> Option<Padded> {
    let total = size.checked_add(ALIGNMENT + 1)?.checked_next_multiple_of(ALIGNMENT)?;
    Some(Padded { offset: ALIGNMENT, total })
}

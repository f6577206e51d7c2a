//! The allocator behind `malloc` and `free` in kernels. Its books are on the host, out of a wild store's reach.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Mutex, PoisonError};

/// The alignment of every block.
const ALIGNMENT: u64 = 16;

/// A range of device memory, mapped by the caller, from which kernels allocate.
#[derive(Debug)]
pub struct Heap(Mutex<Books>);

#[derive(Debug, Default)]
struct Books {
    /// Start to length. No two touch.
    free: BTreeMap<u64, u64>,
    /// The same ranges as length and start.
    free_by_length: BTreeSet<(u64, u64)>,
    /// Start to length.
    used: HashMap<u64, u64>,
}

impl Heap {
    /// A heap with all of `start..start + len` free. `start` is a multiple of 16.
    pub fn new(start: u64, len: u64) -> Self {
        let mut books = Books::default();
        books.add_free(start, len);
        Self(Mutex::new(books))
    }

    /// From the smallest free range that fits. An alignment that is not a power of two gives nothing.
    pub(crate) fn allocate(&self, size: u64, alignment: u64) -> Option<u64> {
        let size = size.max(1).checked_next_multiple_of(ALIGNMENT).filter(|_| alignment.is_power_of_two())?;
        let mut books = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let padding = |start: u64| start.wrapping_neg() % alignment;
        let &(len, start) =
            books.free_by_length.range((size, 0)..).find(|&&(len, start)| padding(start) <= len - size)?;
        let block = start + padding(start);
        books.take_free(start);
        for (start, end) in [(start, block), (block + size, start + len)] {
            if start < end {
                books.add_free(start, end - start);
            }
        }
        books.used.insert(block, size);
        Some(block)
    }

    /// Frees a block. Any other address is ignored: the behaviour is undefined, and a GPU need not fault.
    pub(crate) fn free(&self, mut start: u64) {
        let mut books = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(mut len) = books.used.remove(&start) else { return };
        len += books.take_free(start + len);
        if let Some((&below, &below_len)) = books.free.range(..start).next_back()
            && below + below_len == start
        {
            len += books.take_free(below);
            start = below;
        }
        books.add_free(start, len);
    }
}

impl Books {
    fn add_free(&mut self, start: u64, len: u64) {
        self.free.insert(start, len);
        self.free_by_length.insert((len, start));
    }

    /// Removes the free range that starts here and gives its length, or 0 if there is none.
    fn take_free(&mut self, start: u64) -> u64 {
        let len = self.free.remove(&start).unwrap_or(0);
        self.free_by_length.remove(&(len, start));
        len
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn freed_neighbours_join() {
        let heap = Heap::new(0x1000, 96);
        let blocks = [17, 32, 20].map(|size| heap.allocate(size, 1).unwrap());
        assert_eq!(blocks, [0x1000, 0x1020, 0x1040]);
        assert_eq!(heap.allocate(1, 1), None);
        for block in [blocks[0], blocks[2], blocks[2], 0x1004, blocks[1]] {
            heap.free(block);
        }
        assert_eq!(heap.allocate(u64::MAX, 1), None);
        assert_eq!(heap.allocate(96, 1), Some(0x1000));
    }

    #[test]
    fn the_padding_before_an_aligned_block_stays_free() {
        let heap = Heap::new(0x1010, 0x200);
        assert_eq!(heap.allocate(0x120, 0x100), None);
        assert_eq!(heap.allocate(8, 48), None);
        assert_eq!(heap.allocate(0x110, 0x100), Some(0x1100));
        assert_eq!(heap.allocate(0xf0, 1), Some(0x1010));
    }
}

//! Free address ranges.

use std::collections::{BTreeMap, BTreeSet};

/// Hands out the lowest of the smallest ranges that fit, so a freed address comes straight back.
#[derive(Default)]
pub struct FreeRanges {
    len_by_start: BTreeMap<u64, u64>,
    by_len: BTreeSet<(u64, u64)>,
}

impl FreeRanges {
    pub const fn new() -> Self {
        Self { len_by_start: BTreeMap::new(), by_len: BTreeSet::new() }
    }

    pub fn take(&mut self, len: u64) -> Option<u64> {
        let (found, start) = *self.by_len.range((len, 0)..).next()?;
        self.remove(start);
        if found > len {
            self.insert(start + len, found - len);
        }
        Some(start)
    }

    /// Adds a range and joins it to its neighbours, except across a multiple of `boundary`. Returns the whole.
    pub fn give(&mut self, mut start: u64, mut len: u64, boundary: u64) -> (u64, u64) {
        if !(start + len).is_multiple_of(boundary) {
            len += self.remove(start + len);
        }
        if let Some((&below, &below_len)) = self.len_by_start.range(..start).next_back()
            && below + below_len == start
            && !start.is_multiple_of(boundary)
        {
            (start, len) = (below, len + self.remove(below));
        }
        self.insert(start, len);
        (start, len)
    }

    /// Removes the range that begins at `start`, and returns its length or zero.
    pub fn remove(&mut self, start: u64) -> u64 {
        let len = self.len_by_start.remove(&start).unwrap_or(0);
        self.by_len.remove(&(len, start));
        len
    }

    fn insert(&mut self, start: u64, len: u64) {
        self.len_by_start.insert(start, len);
        self.by_len.insert((len, start));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_join_except_across_a_boundary() {
        let mut free = FreeRanges::new();
        free.give(1024, 256, 1024);
        free.give(1536, 512, 1024);
        free.give(2048, 1024, 1024);
        assert_eq!(free.give(1280, 256, 1024), (1024, 1024));
        assert_eq!(free.take(1025), None);
    }

    #[test]
    fn the_tightest_range_is_split() {
        let mut free = FreeRanges::new();
        free.give(100, 50, u64::MAX);
        free.give(200, 20, u64::MAX);
        assert_eq!([free.take(15), free.take(15), free.take(5)], [Some(200), Some(100), Some(215)]);
    }
}

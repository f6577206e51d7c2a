//! Packs small objects into physical pages.
//!
//! The pages are numbered as one long range, so an object may span two. Objects are cut from a *run* in rising order,
//! and long runs are preferred, because each pass over a page needs new views of it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::geometry::PAGE;
use crate::memory::Handle;

/// A free extent of this length is always worth a pass.
const LONG_RUN: u64 = PAGE / 4;
/// Shorter ones are left alone until there is this much free memory.
const SLACK: u64 = 2 * PAGE;

#[derive(Default)]
pub(crate) struct Arena {
    pages: BTreeMap<u64, Handle>,
    /// The number of the next page. Numbers are not reused.
    top: u64,
    run: Range<u64>,
    /// Each free extent's end, by its start.
    free: BTreeMap<u64, u64>,
    /// Each free extent's length and start.
    by_length: BTreeSet<(u64, u64)>,
    free_bytes: u64,
}

impl Arena {
    /// Cuts from the run.
    pub fn take(&mut self, bytes: u64) -> Option<u64> {
        let offset = self.run.start;
        (self.run.end - offset >= bytes).then(|| {
            self.run.start += bytes;
            offset
        })
    }

    /// Makes the longest free extent the run and cuts from it. Unless `desperate`, it must be worth a pass.
    pub fn take_from_new_run(&mut self, bytes: u64, desperate: bool) -> Option<u64> {
        self.end_run();
        let &(length, start) = self.by_length.last()?;
        if length < bytes || !(desperate || length >= LONG_RUN || self.free_bytes > SLACK) {
            return None;
        }
        self.run = self.remove(start);
        self.take(bytes)
    }

    pub fn add_page(&mut self, handle: Handle) {
        self.pages.insert(self.top, handle);
        self.give_back(self.top * PAGE, PAGE);
        self.top += 1;
    }

    pub fn give_back(&mut self, offset: u64, bytes: u64) {
        let mut extent = offset..offset + bytes;
        if let Some((&start, &end)) = self.free.range(..offset).next_back()
            && end == offset
        {
            extent.start = self.remove(start).start;
        }
        if self.free.contains_key(&extent.end) {
            extent.end = self.remove(extent.end).end;
        }
        self.insert(extent);
    }

    pub fn end_run(&mut self) {
        let run = std::mem::take(&mut self.run);
        if !run.is_empty() {
            self.give_back(run.start, run.end - run.start);
        }
    }

    /// Takes out a page that holds nothing, and returns its number and handle.
    pub fn remove_empty_page(&mut self) -> Option<(u64, Handle)> {
        let (start, page) = self.by_length.range((PAGE, 0)..).rev().find_map(|&(length, start)| {
            let page = start.div_ceil(PAGE);
            ((page + 1) * PAGE <= start + length).then_some((start, page))
        })?;
        let extent = self.remove(start);
        self.insert(extent.start..page * PAGE);
        self.insert((page + 1) * PAGE..extent.end);
        self.pages.remove_entry(&page)
    }

    /// The pages under some bytes, each with its size.
    pub fn pieces(&self, offset: u64, bytes: u64) -> Vec<(Handle, u64)> {
        self.pages.range(offset / PAGE..(offset + bytes).div_ceil(PAGE)).map(|(_, &handle)| (handle, PAGE)).collect()
    }

    /// Bytes in free extents.
    pub fn free_bytes(&self) -> u64 {
        self.free_bytes
    }

    /// Bytes left in the run.
    pub fn run_bytes(&self) -> u64 {
        self.run.end - self.run.start
    }

    fn insert(&mut self, extent: Range<u64>) {
        if !extent.is_empty() {
            self.free.insert(extent.start, extent.end);
            self.by_length.insert((extent.end - extent.start, extent.start));
            self.free_bytes += extent.end - extent.start;
        }
    }

    fn remove(&mut self, start: u64) -> Range<u64> {
        let end = self.free.remove(&start).unwrap_or(start);
        self.by_length.remove(&(end - start, start));
        self.free_bytes -= end - start;
        start..end
    }
}

//! One physical page of headers. It is mapped at the anchor of many groups, and stays mapped.
//!
//! A header holds its allocation's whole address, so slots of any zone or generation can use the same header in turn.

use std::ops::Range;
use std::sync::Arc;

use capsan_capability::tag::HEADER_BYTES;

use crate::allocation::flag;
use crate::directory::Entries;
use crate::geometry::TABLE_HEADERS;
use crate::memory::{Handle, Write};

pub(crate) struct HeaderPage<P> {
    pub handle: Handle,
    /// The anchor through which the host writes.
    pub home: u64,
    /// Scattered wide slots would break up the long blocks that dense views need, so the two never share a page.
    pub dense: bool,
    pub entries: Arc<Entries<P>>,
    taken: Vec<bool>,
    is_stale: Vec<bool>,
    stale: Vec<u32>,
}

impl<P> HeaderPage<P> {
    pub fn new(number: usize, handle: Handle, home: u64, dense: bool) -> Self {
        let flags = || vec![false; TABLE_HEADERS as usize];
        let entries = Arc::new(Entries::new(number));
        Self { handle, home, dense, entries, taken: flags(), is_stale: flags(), stale: Vec::new() }
    }

    pub fn is_free(&self, headers: Range<usize>) -> bool {
        !self.taken[headers].contains(&true)
    }

    pub fn set_taken(&mut self, headers: Range<usize>, taken: bool) {
        self.taken[headers].fill(taken);
    }

    pub fn address(&self, index: usize) -> u64 {
        self.home + index as u64 * HEADER_BYTES
    }

    /// Notes that the device's copy of a header is out of date.
    pub fn touch(&mut self, index: usize) {
        if !std::mem::replace(&mut self.is_stale[index], true) {
            self.stale.push(index as u32);
        }
    }

    /// Adds the writes that bring the device's copy up to date.
    pub fn collect(&mut self, writes: &mut Vec<Write>) {
        self.stale.sort_unstable();
        for &index in &self.stale {
            let Some(allocation) = self.entries.get(index as usize) else { continue };
            // A free that races with this must either see the flag or be seen here.
            let is_new = allocation.is_live() && allocation.set(flag::PUBLISHED);
            if is_new && !allocation.is_live() {
                allocation.set(flag::UNAWAITED);
            }
            let (address, header) = (self.address(index as usize), allocation.header());
            match writes.last_mut() {
                Some(last) if last.address + last.headers.len() as u64 * HEADER_BYTES == address => {
                    last.headers.push(header);
                }
                _ => writes.push(Write { address, headers: vec![header] }),
            }
        }
    }

    /// Makes the headers of freed allocations vacant, once no kernel awaits them.
    pub fn wipe_dead(&mut self) {
        for (index, allocation) in Arc::clone(&self.entries).iter() {
            if allocation.has(flag::UNAWAITED) && allocation.set(flag::WIPED) {
                self.touch(index);
            }
        }
    }

    /// Notes that those writes were made.
    pub fn settle(&mut self) {
        for index in self.stale.drain(..) {
            self.is_stale[index as usize] = false;
        }
    }
}

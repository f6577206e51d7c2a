//! One physical page of headers. It is mapped at the anchor of many groups, and stays mapped.
//!
//! A header holds its allocation's whole address, so slots of any zone or generation can use the same header in turn.

use std::ops::Range;
use std::sync::Arc;

use capsan_capability::Capability;
use capsan_capability::tag::HEADER_BYTES;

use crate::allocation::flag;
use crate::directory::Entries;
use crate::geometry::TABLE_HEADERS;
use crate::memory::{Handle, Write};

/// One write covers up to this many vacant headers, since a call costs more than its bytes.
const BRIDGED: usize = 256;

pub(crate) struct HeaderPage<P> {
    pub handle: Handle,
    /// The anchor through which the host writes.
    pub home: u64,
    /// Scattered wide slots would break up the long blocks that dense views need, so the two never share a page.
    pub dense: bool,
    pub entries: Arc<Entries<P>>,
    taken: Vec<bool>,
    /// Whether the device's copy may be other than vacant.
    is_written: Vec<bool>,
    is_stale: Vec<bool>,
    /// A pair of narrower numbers would look to a sweep like a pointer.
    stale: Vec<usize>,
}

impl<P> HeaderPage<P> {
    pub fn new(number: usize, handle: Handle, home: u64, dense: bool) -> Self {
        let flags = || vec![false; TABLE_HEADERS as usize];
        let entries = Arc::new(Entries::new(number));
        Self { handle, home, dense, entries, taken: flags(), is_written: flags(), is_stale: flags(), stale: Vec::new() }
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
            self.stale.push(index);
        }
    }

    /// Adds the writes that bring the device's copy up to date.
    pub fn collect(&mut self, writes: &mut Vec<Write>) {
        self.stale.sort_unstable();
        let mut next = None;
        for &index in &self.stale {
            let Some(allocation) = self.entries.get(index) else { continue };
            // A free that races with this must either see the flag or be seen here.
            let is_new = allocation.is_live() && allocation.set(flag::PUBLISHED);
            if is_new && !allocation.is_live() {
                allocation.set(flag::UNAWAITED);
            }
            let header = allocation.header();
            self.is_written[index] |= header != Capability::ABSENT;
            if !self.is_written[index] {
                continue;
            }
            let gap = next.replace(index + 1).map(|next| &self.is_written[next..index]);
            match gap.filter(|gap| gap.len() <= BRIDGED && !gap.contains(&true)).zip(writes.last_mut()) {
                Some((gap, last)) => last.headers.extend(gap.iter().map(|_| Capability::ABSENT).chain([header])),
                None => writes.push(Write { address: self.address(index), headers: vec![header] }),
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
            self.is_stale[index] = false;
            if self.is_written[index] && self.entries.get(index).is_some_and(|a| a.has(flag::WIPED)) {
                self.is_written[index] = false;
            }
        }
    }
}

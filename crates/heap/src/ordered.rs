//! What a device does for stream-ordered allocations, which programs expect to be as cheap as the driver's pool.

use rustc_hash::FxHashMap;

use crate::allocation::{Allocation, BACK_GAP, flag, footprint};
use crate::geometry::{ALIGNMENT, LARGEST_DENSE, PAGE, WARM_UP};

/// How far into its mapping a recurring allocation starts.
///
/// The driver keeps the address of each mapping in host memory. A sweep has to pass over that word in a parked view, so
/// no pointer of the program's may equal it.
pub(crate) const LEAD: u64 = ALIGNMENT;
/// The lead can cost a whole page. Live allocations may have this much of such slack, and a share of their own size.
const SLACK: u64 = 4 * PAGE;
const SLACK_SHARE: u64 = 500;

#[derive(Default)]
pub(crate) struct Ordered {
    /// How much the program lets its pools keep.
    pub threshold: u64,
    /// How often each number of pages has been freed.
    frees: FxHashMap<u64, u32>,
    live_bytes: u64,
    peak_bytes: u64,
    slack: u64,
}

impl Ordered {
    /// The footprint of a size with its lead, if the size recurs and the slack can be afforded.
    pub fn recurring(&self, size: u64, padding: u64) -> Option<u64> {
        let bytes = (LEAD + size + padding.max(BACK_GAP)).next_multiple_of(PAGE);
        let recurs = size > LARGEST_DENSE && self.frees.get(&size.div_ceil(PAGE)).is_some_and(|&n| n >= WARM_UP);
        let extra = bytes - footprint(size, padding);
        (recurs && (extra == 0 || self.slack + extra <= SLACK + self.live_bytes / SLACK_SHARE)).then_some(bytes)
    }

    pub fn note_allocation(&mut self, size: u64, padding: u64, bytes: u64) {
        self.live_bytes += bytes;
        self.peak_bytes = self.peak_bytes.max(self.live_bytes);
        self.slack += bytes - footprint(size, padding);
    }

    pub fn note_free<P>(&mut self, allocation: &Allocation<P>, padding: u64) {
        if !allocation.has(flag::ORDERED) {
            return;
        }
        let size = allocation.size();
        self.live_bytes -= allocation.footprint;
        self.slack -= allocation.footprint - footprint(size, padding);
        if size > LARGEST_DENSE {
            let frees = self.frees.entry(size.div_ceil(PAGE)).or_default();
            *frees = frees.saturating_add(1);
        }
    }

    /// The freed memory that the driver's pool would still hold.
    pub fn kept_bytes(&self) -> u64 {
        self.threshold.min(self.peak_bytes).saturating_sub(self.live_bytes)
    }

    /// Forgets the past, because memory is short or the program has asked for it back.
    pub fn reset(&mut self) {
        self.frees.clear();
        self.peak_bytes = self.live_bytes;
    }
}

//! Blocks of the host's heap that queued copies have yet to read or write, or that the copies of graphs name.

use std::sync::{Arc, OnceLock, Weak};

use capsan_events::{Check, Warning};
use capsan_host::blocks::{self, Block};
use capsan_host::report;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::Runtime;
use crate::context::{Fence, Found, Moment, Queue};
use crate::faults::calls;
use crate::memory::Side;

/// Where a copy ends in its stream, the block's side of it, and its call.
type Transfer = (Fence, Side, Moment);

/// What needs each such block, by its start.
#[derive(Default)]
pub struct Needed(Mutex<FxHashMap<usize, Needs>>);

#[derive(Default)]
struct Needs {
    /// Its last copy in each stream.
    copies: Vec<Transfer>,
    /// Where graphs look for its free.
    freed: Weak<OnceLock<Moment>>,
}

/// A side of a graph's copy, with the block that it was last seen in.
#[derive(Clone)]
pub struct HostSide {
    side: Side,
    block: Block,
    freed: Arc<OnceLock<Moment>>,
    /// The call that made the node.
    moment: Moment,
    /// What it would fail, as of the last time that it was followed.
    pub failed: Option<Check>,
}

impl Runtime {
    /// Watches the blocks of copies that a stream has just taken.
    pub(super) fn watch_blocks(&self, queue: &Queue, sides: impl Iterator<Item = (Side, Block, Moment)>) {
        let mut fence = None;
        for (side, block, moment) in sides {
            let fence = fence.get_or_insert_with(|| queue.fence());
            // Without a mark, a free that the stream itself has ordered could not be told from a mistake.
            if queue.is_marked(&fence.point) {
                let mut needed = self.host_blocks.0.lock();
                let copies = &mut needed.entry(block.base).or_default().copies;
                copies.retain(|(earlier, ..)| earlier.queue.handle != queue.handle && !earlier.has_passed());
                copies.push((fence.clone(), side, moment));
                blocks::watch(block.base);
            }
        }
    }

    /// Reports the free of a watched block if a copy has not ended, and then says that the block must be kept.
    pub fn free_block(&self, block: Block) -> bool {
        let Needs { copies, freed } = self.host_blocks.0.lock().remove(&block.base).unwrap_or_default();
        freed.upgrade().map(|freed| freed.set(self.now("free")));
        let unfinished =
            copies.iter().filter(|(fence, ..)| !fence.has_passed() && fence.queue.context.usable().is_ok());
        let Some((_, side, moment)) = unfinished.max_by_key(|(_, side, _)| side.is_sure) else { return false };
        if side.is_sure {
            calls::bad_host_copy(side, block, Check::StreamOrder, *moment, Some(self.now("free")));
        } else {
            report::warning(Warning::UnjudgedHostFree);
        }
        side.is_sure
    }

    /// Binds a side of a graph's copy to the block that it starts in, if there is one.
    pub(super) fn bind_host_side(&self, side: &Side, found: &Found, moment: Moment) -> Option<HostSide> {
        let block = side.host_block(found)?;
        blocks::hide_own();
        let mut needed = self.host_blocks.0.lock();
        let needs = needed.entry(block.base).or_default();
        let freed = needs.freed.upgrade().unwrap_or_default();
        needs.freed = Arc::downgrade(&freed);
        blocks::watch(block.base);
        Some(HostSide { side: *side, block, freed, moment, failed: None })
    }
}

impl HostSide {
    /// Judges it by what is at its address now, and says whether the verdict has changed.
    ///
    /// `malloc` soon gives a freed address out again, and a program that sees the same pointer may keep its graph. So a
    /// side that fits a new block belongs to that one.
    pub fn follow(&mut self, runtime: &Runtime) -> bool {
        let (earlier, side) = (self.failed.take(), self.side);
        if self.freed.get().is_none() {
            self.block = side.host_block(&Found::Foreign).unwrap_or(self.block);
            self.failed = side.overruns(self.block).then_some(Check::Bounds);
            return self.failed != earlier;
        }
        let found = side.find(runtime);
        match runtime.bind_host_side(&side, &found, self.moment) {
            Some(heir) if side.overruns(heir.block) => self.failed = Some(Check::Lifetime),
            None if matches!(found, Found::Foreign) && side.is_vacant() => self.failed = Some(Check::Lifetime),
            heir => {
                report::once(Warning::ReusedHostBlock);
                heir.into_iter().for_each(|heir| *self = heir);
            }
        }
        self.failed != earlier
    }

    /// Reports it, if it is bad.
    pub fn report(&self) {
        if let Some(failed) = self.failed {
            let freed = self.freed.get().copied().filter(|_| failed == Check::Lifetime);
            calls::bad_host_copy(&self.side, self.block, failed, self.moment, freed);
        }
    }

    /// What a replay needs of it, if its block is live. A free before the replay's end is a mistake only if that `is_sure`.
    pub fn transfer(&self, is_sure: bool) -> Option<(Side, Block, Moment)> {
        let mut side = self.side;
        side.is_sure = is_sure;
        self.freed.get().is_none().then_some((side, self.block, self.moment))
    }
}

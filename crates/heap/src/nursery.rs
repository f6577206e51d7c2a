//! Serves small sizes that are allocated and freed again and again.
//!
//! A new address costs a share of a mapping, and a page holds few objects of tens of kilobytes. The nursery is one larger
//! piece of memory, so each view of it gives many more. Objects sit loosely in it, one in the middle of each slot, which
//! is affordable only because few of them live long.

use std::collections::{BTreeMap, BTreeSet};

use crate::Request;
use crate::geometry::{ALIGNMENT, Class, NURSERY_BYTES, Unit, WARM_UP};
use crate::memory::{Error, Handle};
use crate::space::{Shared, Shortage, Space};

/// How many allocations in a row a recurring size may make with no free between them.
const BURST: u32 = 16;

#[derive(Default)]
pub(crate) struct Nursery {
    handle: Option<Handle>,
    /// The slots that hold a live object, or a freed one that may still be in use, by their starts.
    occupied: BTreeMap<u64, Slot>,
    live_bytes: u64,
    /// The queue, size and slot of each freed object whose queue may have the slot at once, for the same size.
    bequests: BTreeSet<(u64, u64, u64)>,
    classes: BTreeMap<Class, Cursor>,
}

struct Slot {
    end: u64,
    /// How many objects have had it in turn and have yet to be recycled.
    claims: u32,
    /// Its queue and size in `bequests`.
    heir: Option<(u64, u64)>,
}

#[derive(Default)]
struct Cursor {
    /// Rises with each free of the class, and falls with each allocation from the nursery.
    credit: u32,
    view: Option<Unit>,
    /// The offset of the view's next slot.
    next: u64,
}

impl Nursery {
    pub fn note_free(&mut self, size: u64) {
        if let Some(class) = Class::nursery(size) {
            let cursor = self.classes.entry(class).or_default();
            cursor.credit = (cursor.credit + 1).min(WARM_UP + BURST);
        }
    }

    /// The class for a size, if it recurs and the nursery is at most half full.
    pub fn class_for(&self, size: u64) -> Option<Class> {
        let class = Class::nursery(size).filter(|_| self.live_bytes < NURSERY_BYTES / 2)?;
        self.classes.get(&class).is_some_and(|cursor| cursor.credit > WARM_UP).then_some(class)
    }

    /// Places an object, and returns its view and its offset there.
    pub fn place<P>(
        &mut self,
        space: &mut Space<P>,
        shared: &mut Shared<P>,
        class: Class,
        &Request { size, queue, .. }: &Request,
    ) -> Result<(Unit, u64), Shortage> {
        let handle = self.handle.map_or_else(|| shared.memory.create(space.device, NURSERY_BYTES), Ok)?;
        self.handle = Some(handle);
        let slot = 1 << class.slot_shift;
        let is_free =
            |&start: &u64| self.occupied.range(..start + slot).next_back().is_none_or(|(_, other)| other.end <= start);
        let inherited = |first, queue| self.bequests.range((queue, size, first)..(queue, size + 1, 0)).next();
        let free_from = |first: u64| {
            let bequest = queue.and_then(|queue| inherited(first, queue)).map(|&(.., start)| start);
            (first..bequest.unwrap_or(NURSERY_BYTES)).step_by(slot as usize).find(is_free).or(bequest)
        };
        let cursor = self.classes.entry(class).or_default();
        let (unit, start) = match cursor.view.zip(free_from(cursor.next)) {
            Some(found) => found,
            None => {
                let start = free_from(0).ok_or(Error::OutOfMemory)?;
                let (unit, _) = space.map_recurring(shared, class, handle, NURSERY_BYTES)?;
                if let Some(spent) = cursor.view.replace(unit) {
                    space.let_go(shared, spent);
                }
                (unit, start)
            }
        };
        space.hold(unit);
        cursor.next = start + slot;
        cursor.credit -= 1;
        let taken = self.occupied.entry(start).or_insert(Slot { end: start + slot, claims: 0, heir: None });
        taken.claims += 1;
        if let Some((queue, size)) = taken.heir.take() {
            self.bequests.remove(&(queue, size, start));
        }
        self.live_bytes += slot;
        Ok((unit, start + (slot - size) / 2 / ALIGNMENT * ALIGNMENT))
    }

    /// Notes that an object is freed. `heir` is a queue whose later work comes after all its users, and its size.
    pub fn bequeath(&mut self, offset: u64, heir: Option<(u64, u64)>) {
        if let Some((&start, slot)) = self.occupied.range_mut(..=offset).next_back() {
            self.live_bytes -= slot.end - start;
            self.bequests.extend(heir.map(|(queue, size)| (queue, size, start)));
            slot.heir = heir;
        }
    }

    /// Notes that nothing uses a freed object any more.
    pub fn give_back(&mut self, offset: u64) {
        let Some((&start, slot)) = self.occupied.range_mut(..=offset).next_back() else { return };
        slot.claims -= 1;
        if slot.claims == 0
            && let Some((queue, size)) = self.occupied.remove(&start).and_then(|slot| slot.heir)
        {
            self.bequests.remove(&(queue, size, start));
        }
    }

    /// Gives the memory back to the driver, if it holds nothing.
    pub fn trim<P>(&mut self, space: &mut Space<P>, shared: &Shared<P>) {
        if let Some(handle) = self.handle.take_if(|_| self.occupied.is_empty()) {
            for unit in std::mem::take(&mut self.classes).into_values().filter_map(|cursor| cursor.view) {
                space.let_go(shared, unit);
            }
            space.release(shared, handle);
        }
    }

    pub fn pieces(&self) -> Vec<(Handle, u64)> {
        self.handle.into_iter().map(|handle| (handle, NURSERY_BYTES)).collect()
    }

    /// The bytes outside the slots of live objects.
    pub fn free_bytes(&self) -> u64 {
        self.handle.map_or(0, |_| NURSERY_BYTES - self.live_bytes)
    }

    /// Those of them that only the nursery can use, because an object pins it.
    pub fn pinned_bytes(&self) -> u64 {
        if self.live_bytes == 0 { 0 } else { self.free_bytes() }
    }
}

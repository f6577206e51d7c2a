//! Serves small sizes that are allocated and freed again and again.
//!
//! A new address costs a share of a mapping, and a page holds few objects of tens of kilobytes. The nursery is one larger
//! piece of memory, so each view of it gives many more. Objects sit loosely in it, one in the middle of each slot, which
//! is affordable only because few of them live long.

use std::collections::BTreeMap;

use crate::geometry::{ALIGNMENT, Class, NURSERY_BYTES, Unit};
use crate::memory::{Error, Handle};
use crate::space::{Shared, Shortage, Space};

/// A size recurs once it has been freed this often.
const WARM_UP: u32 = 64;
/// How many allocations in a row a recurring size may make with no free between them.
const BURST: u32 = 16;

#[derive(Default)]
pub(crate) struct Nursery {
    handle: Option<Handle>,
    /// The end of each occupied slot, by its start.
    occupied: BTreeMap<u64, u64>,
    occupied_bytes: u64,
    classes: BTreeMap<Class, Cursor>,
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
        let class = Class::nursery(size).filter(|_| self.occupied_bytes < NURSERY_BYTES / 2)?;
        self.classes.get(&class).is_some_and(|cursor| cursor.credit > WARM_UP).then_some(class)
    }

    /// Places an object, and returns its view and its offset there.
    pub fn place<P>(
        &mut self,
        space: &mut Space<P>,
        shared: &mut Shared<P>,
        class: Class,
        size: u64,
    ) -> Result<(Unit, u64), Shortage> {
        let handle = self.handle.map_or_else(|| shared.memory.create(space.device, NURSERY_BYTES), Ok)?;
        self.handle = Some(handle);
        let slot = 1 << class.slot_shift;
        let is_free =
            |&start: &u64| self.occupied.range(..start + slot).next_back().is_none_or(|(_, &end)| end <= start);
        let free_from = |first: u64| (first..NURSERY_BYTES).step_by(slot as usize).find(is_free);
        let cursor = self.classes.entry(class).or_default();
        let (unit, start) = match cursor.view.zip(free_from(cursor.next)) {
            Some(found) => found,
            None => {
                let start = free_from(0).ok_or(Error::OutOfMemory)?;
                let (unit, _) = space.map(shared, class, &[(handle, NURSERY_BYTES)])?;
                if let Some(spent) = cursor.view.replace(unit) {
                    space.let_go(shared, spent);
                }
                (unit, start)
            }
        };
        space.hold(unit);
        cursor.next = start + slot;
        cursor.credit -= 1;
        self.occupied.insert(start, start + slot);
        self.occupied_bytes += slot;
        Ok((unit, start + (slot - size) / 2 / ALIGNMENT * ALIGNMENT))
    }

    pub fn give_back(&mut self, offset: u64) {
        if let Some((&start, &end)) = self.occupied.range(..=offset).next_back() {
            self.occupied.remove(&start);
            self.occupied_bytes -= end - start;
        }
    }

    /// Gives the memory back to the driver, if it holds nothing.
    pub fn trim<P>(&mut self, space: &mut Space<P>, shared: &Shared<P>) {
        if let Some(handle) = self.handle.take_if(|_| self.occupied.is_empty()) {
            for unit in std::mem::take(&mut self.classes).into_values().filter_map(|cursor| cursor.view) {
                space.let_go(shared, unit);
            }
            shared.memory.release(handle);
        }
    }

    pub fn pieces(&self) -> Vec<(Handle, u64)> {
        self.handle.into_iter().map(|handle| (handle, NURSERY_BYTES)).collect()
    }

    /// The bytes outside occupied slots.
    pub fn free_bytes(&self) -> u64 {
        self.handle.map_or(0, |_| NURSERY_BYTES - self.occupied_bytes)
    }

    /// Those of them that only the nursery can use, because an object pins it.
    pub fn pinned_bytes(&self) -> u64 {
        if self.occupied.is_empty() { 0 } else { self.free_bytes() }
    }
}

//! The way from an address to its allocation, with no shared lock.
//!
//! It mirrors the device's way to a header: zone, anchor, index. A freed allocation keeps its entry until another one
//! takes the same header, which bounds the history by the size of the header pages.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use capsan_capability::tag::{ZONE_COUNT, zone_of};
use parking_lot::Mutex;

use crate::Allocation;
use crate::geometry::{Class, TABLE_HEADERS, Unit};

const CHUNK: usize = 256;

/// What an address is to the heap.
#[derive(Debug)]
pub enum Resolved<P> {
    /// It is in the slot of this allocation, margins included.
    Live(Arc<Allocation<P>>),
    /// It is in the slot of this freed allocation.
    Freed(Arc<Allocation<P>>),
    /// It is in a view that was freed so long ago that its records are gone.
    Forgotten,
    /// It is in one of the heap's zones, but in no slot.
    Vacant,
    /// It is outside the heap's zones.
    Foreign,
}

pub(crate) struct Directory<P> {
    zones: [OnceLock<ZoneIndex<P>>; ZONE_COUNT],
}

pub(crate) struct ZoneIndex<P> {
    pub class: Class,
    /// The entries of each group that has been opened.
    pub groups: Box<[OnceLock<Arc<Entries<P>>>]>,
    /// A bit for each unit that has been freed and not swept.
    retired: Box<[AtomicU64]>,
}

/// The host's side of one page of headers.
pub(crate) struct Entries<P> {
    /// The page's position among those of its device.
    pub number: usize,
    chunks: Box<[OnceLock<Chunk<P>>]>,
}

type Chunk<P> = Box<[Mutex<Option<Arc<Allocation<P>>>>]>;

impl<P> Directory<P> {
    pub fn new() -> Self {
        Self { zones: [const { OnceLock::new() }; ZONE_COUNT] }
    }

    pub fn resolve(&self, address: u64) -> Resolved<P> {
        let Some(zone) = zone_of(address).and_then(|zone| self.zones[zone].get()) else {
            return Resolved::Foreign;
        };
        let class = zone.class;
        let entry = zone.entries(address).and_then(|entries| entries.get(class.header_index(address)));
        match entry.filter(|found| class.slot(found.base()) == class.slot(address)) {
            Some(found) if found.is_live() => Resolved::Live(found),
            Some(found) => Resolved::Freed(found),
            None if zone.is_retired(class.unit_of(address)) => Resolved::Forgotten,
            None => Resolved::Vacant,
        }
    }

    pub fn open(&self, zone: u32, class: Class) {
        self.zones[zone as usize].get_or_init(|| ZoneIndex {
            class,
            groups: (0..class.groups()).map(|_| OnceLock::new()).collect(),
            retired: (0..class.units().div_ceil(64)).map(|_| AtomicU64::new(0)).collect(),
        });
    }

    pub fn is_open(&self, zone: usize) -> bool {
        self.zones[zone].get().is_some()
    }

    pub fn zone(&self, zone: u32) -> &ZoneIndex<P> {
        self.zones[zone as usize].get().expect("units come only from open zones")
    }

    /// The position of the page that holds a unit's headers, among those of its device.
    pub fn page_of(&self, unit: Unit) -> usize {
        let zone = self.zone(unit.zone);
        zone.groups[zone.class.group_of(unit.number)].get().expect("units come only from open groups").number
    }

    /// The start and size of a unit's mapping.
    pub fn mapping(&self, unit: Unit, bytes: u64) -> (u64, u64) {
        (self.zone(unit.zone).class.mapping_of(unit, bytes), bytes)
    }
}

impl<P> ZoneIndex<P> {
    pub fn entries(&self, address: u64) -> Option<&Arc<Entries<P>>> {
        self.groups[self.class.group_of(self.class.unit_of(address))].get()
    }

    pub fn is_retired(&self, unit: u32) -> bool {
        self.retired[unit as usize / 64].load(Ordering::Relaxed) >> (unit % 64) & 1 != 0
    }

    pub fn set_retired(&self, unit: u32, retired: bool) {
        let (word, bit) = (&self.retired[unit as usize / 64], 1 << (unit % 64));
        if retired {
            word.fetch_or(bit, Ordering::Relaxed);
        } else {
            word.fetch_and(!bit, Ordering::Relaxed);
        }
    }

    pub fn retired_units(&self) -> impl Iterator<Item = u32> {
        let words = (0..).zip(&self.retired).filter(|(_, word)| word.load(Ordering::Relaxed) != 0);
        words.flat_map(|(word, _)| word * 64..word * 64 + 64).filter(|&unit| self.is_retired(unit))
    }
}

impl<P> Entries<P> {
    pub fn new(number: usize) -> Self {
        Self { number, chunks: (0..TABLE_HEADERS as usize / CHUNK).map(|_| OnceLock::new()).collect() }
    }

    pub fn get(&self, index: usize) -> Option<Arc<Allocation<P>>> {
        self.chunks[index / CHUNK].get()?[index % CHUNK].lock().clone()
    }

    /// Stores an allocation, and returns the freed one whose history ends here.
    pub fn replace(&self, index: usize, allocation: Arc<Allocation<P>>) -> Option<Arc<Allocation<P>>> {
        let chunk = self.chunks[index / CHUNK].get_or_init(|| (0..CHUNK).map(|_| Mutex::new(None)).collect());
        chunk[index % CHUNK].lock().replace(allocation)
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, Arc<Allocation<P>>)> {
        let chunks =
            self.chunks.iter().enumerate().filter_map(|(number, chunk)| Some((number * CHUNK..).zip(chunk.get()?)));
        chunks.flatten().filter_map(|(index, entry)| Some((index, entry.lock().clone()?)))
    }
}

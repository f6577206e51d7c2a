//! One device's addresses: its zones, the views in them, and their headers.
//!
//! A unit goes from *unused* to *mapped* to *retired*, and only a sweep, or force, makes it unused again.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use capsan_capability::tag::{ZONE_SHIFT, Zone};

use crate::directory::Directory;
use crate::geometry::{Class, PAGE, Unit, ZONE_BYTES};
use crate::headers::HeaderPage;
use crate::memory::{Error, Handle, Memory};
use crate::{Marks, Options, Statistics};

/// The zones that a process leaves free.
pub(crate) const ZONES: RangeInclusive<u32> = 1..=42;
/// At least this many zones are kept for sizes that no other zone can serve.
const LAST_ZONES: usize = 8;
/// How many of a group's units are tried against a page of headers, to judge whether it has room.
const PROBES: u64 = 128;

/// What all devices share, lent for one operation.
pub(crate) struct Shared<'a, P> {
    pub memory: &'a dyn Memory,
    pub directory: &'a Directory<P>,
    pub options: &'a Options,
    /// The zones not yet tried, lowest last.
    pub unclaimed: &'a mut Vec<u32>,
    pub totals: &'a mut Statistics,
}

/// Why a view could not be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shortage {
    /// The class has only retired units left.
    Retired(Class),
    Other(Error),
}

impl From<Error> for Shortage {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

pub(crate) struct Space<P> {
    pub device: u32,
    /// The device and the peers that may reach its memory.
    pub accessors: Vec<u32>,
    pub pages: Vec<HeaderPage<P>>,
    zones: Vec<OwnedZone>,
    views: BTreeMap<Unit, View>,
}

struct OwnedZone {
    number: u32,
    class: Class,
    turns: u64,
    /// Turns taken, over all laps.
    cursor: u64,
    /// How many groups have their headers mapped. They are the lowest.
    groups: usize,
    retired: u64,
    /// A whole lap found no unit.
    exhausted: bool,
    /// How many retired units may be issued with no sweep.
    forced_credit: u64,
    /// A sweep has given units back.
    swept: bool,
}

struct View {
    bytes: u64,
    /// Its allocations, plus one while more may be added.
    holders: u32,
}

impl<P> Space<P> {
    pub fn new(device: u32) -> Self {
        Self { device, accessors: vec![device], pages: Vec::new(), zones: Vec::new(), views: BTreeMap::new() }
    }

    /// Maps physical memory at new addresses, and returns the first. The view has one holder.
    pub fn map(
        &mut self,
        shared: &mut Shared<P>,
        class: Class,
        pieces: &[(Handle, u64)],
    ) -> Result<(Unit, u64), Shortage> {
        let unit = self.find_unit(shared, class)?;
        let class = shared.directory.zone(unit.zone).class;
        let bytes = pieces.iter().map(|piece| piece.1).sum();
        let start = class.start_of(unit) + class.lead(bytes);
        self.map_pieces(shared.memory, start, pieces)?;
        self.page_of(shared.directory, unit).set_taken(class.headers_of(unit), true);
        self.views.insert(unit, View { bytes, holders: 1 });
        shared.totals.views += 1;
        Ok((unit, start))
    }

    pub fn hold(&mut self, unit: Unit) {
        self.views.entry(unit).and_modify(|view| view.holders += 1);
    }

    /// Drops one holder. The last unmaps the view and retires its addresses.
    pub fn let_go(&mut self, shared: &Shared<P>, unit: Unit) {
        let Some(view) = self.views.get_mut(&unit) else { return };
        view.holders -= 1;
        if view.holders > 0 {
            return;
        }
        let (index, bytes) = (shared.directory.zone(unit.zone), view.bytes);
        self.views.remove(&unit);
        shared.memory.unmap(index.class.start_of(unit) + index.class.lead(bytes), bytes);
        self.page_of(shared.directory, unit).set_taken(index.class.headers_of(unit), false);
        index.set_retired(unit.number, true);
        self.zone_mut(unit.zone).retired += 1;
    }

    pub fn view_count(&self) -> usize {
        self.views.len()
    }

    pub fn page_of(&mut self, directory: &Directory<P>, unit: Unit) -> &mut HeaderPage<P> {
        let zone = directory.zone(unit.zone);
        let entries = zone.groups[zone.class.group_of(unit.number)].get().expect("units come only from open groups");
        &mut self.pages[entries.number]
    }

    /// Every mapping, those of headers included, as its start and size.
    pub fn mappings<'a>(&'a self, directory: &'a Directory<P>) -> impl Iterator<Item = (u64, u64)> + 'a {
        let anchors = self.zones.iter().flat_map(|zone| (0..zone.groups).map(|group| (zone.anchor(group), PAGE)));
        anchors.chain(self.views.iter().map(|(&unit, view)| {
            let class = directory.zone(unit.zone).class;
            (class.start_of(unit) + class.lead(view.bytes), view.bytes)
        }))
    }

    /// Each zone's number and class.
    pub fn classes(&self) -> impl Iterator<Item = (u32, Class)> {
        self.zones.iter().map(|zone| (zone.number, zone.class))
    }

    /// Each zone's number and geometry, as device code reads it.
    pub fn geometry(&self) -> impl Iterator<Item = (u32, Zone)> {
        self.zones.iter().map(|zone| {
            let class = zone.class;
            let geometry = Zone {
                high_water: zone.anchor(zone.groups),
                phase: class.phase() as u32,
                slot_shift: class.slot_shift as u16,
                anchor_shift: class.anchor_shift() as u16,
            };
            (zone.number, geometry)
        })
    }

    /// Makes unused each candidate that is still retired and that nothing names.
    pub fn release(&mut self, directory: &Directory<P>, candidates: &BTreeSet<Unit>, marks: &Marks) {
        for zone in &mut self.zones {
            let index = directory.zone(zone.number);
            let bound = |number| Unit { zone: zone.number, number };
            for &unit in candidates.range(bound(0)..=bound(u32::MAX)) {
                if index.is_retired(unit.number) && !marks.names(unit) {
                    index.set_retired(unit.number, false);
                    zone.retired -= 1;
                    zone.swept = true;
                }
            }
            zone.exhausted = false;
            zone.forced_credit = 0;
        }
    }

    /// Lets a quarter of a class's retired units be issued with no proof, before another sweep is tried.
    pub fn force(&mut self, class: Class) {
        for zone in self.zones.iter_mut().filter(|zone| zone.class == class) {
            zone.forced_credit = zone.retired.div_ceil(4);
            zone.exhausted = false;
        }
    }

    fn find_unit(&mut self, shared: &mut Shared<P>, class: Class) -> Result<Unit, Shortage> {
        if let Some(unit) = self.next_unit_of(shared, class)? {
            return Ok(unit);
        }
        if self.may_claim(shared, class) {
            self.claim(shared, class);
        } else if !class.is_dense() && self.zones.iter().all(|zone| zone.class < class) {
            self.claim(shared, class.roomy());
        }
        let serves = |&other: &Class| other == class || !class.is_dense() && other > class;
        for class in self.zones.iter().map(|zone| zone.class).filter(serves).collect::<BTreeSet<_>>() {
            if let Some(unit) = self.next_unit_of(shared, class)? {
                return Ok(unit);
            }
            if self.zones.iter().any(|zone| zone.class == class && zone.retired > 0) {
                return Err(Shortage::Retired(class));
            }
        }
        Err(Error::NoAddresses.into())
    }

    /// Whether another zone for a class is within the class's limit and the device's share.
    fn may_claim(&self, shared: &Shared<P>, class: Class) -> bool {
        let limit = match shared.options.ranges_per_class {
            Some(_) => 1,
            None if class.is_dense() => 2,
            None => 8,
        };
        let devices = shared.options.devices.max(1) as usize;
        let share = ZONES.count().saturating_sub(LAST_ZONES.max(2 * devices)) / devices;
        self.zones.len() < share && self.zones.iter().filter(|zone| zone.class == class).count() < limit
    }

    fn claim(&mut self, shared: &mut Shared<P>, class: Class) {
        while let Some(number) = shared.unclaimed.pop() {
            if shared.memory.reserve(u64::from(number) << ZONE_SHIFT, ZONE_BYTES) {
                shared.directory.open(number, class);
                let turns = class.turns().min(shared.options.ranges_per_class.unwrap_or(u64::MAX)).max(1);
                self.zones.push(OwnedZone::new(number, class, turns));
                return;
            }
        }
    }

    fn next_unit_of(&mut self, shared: &mut Shared<P>, class: Class) -> Result<Option<Unit>, Error> {
        for position in 0..self.zones.len() {
            let zone = &self.zones[position];
            if zone.class == class
                && !zone.exhausted
                && let Some(unit) = self.next_unit(shared, position)?
            {
                return Ok(Some(unit));
            }
        }
        Ok(None)
    }

    /// Goes round a zone for a unit that is unused and whose headers are free.
    fn next_unit(&mut self, shared: &mut Shared<P>, position: usize) -> Result<Option<Unit>, Error> {
        let OwnedZone { number, class, turns, .. } = self.zones[position];
        let index = shared.directory.zone(number);
        for _ in 0..turns {
            let zone = &self.zones[position];
            let unit = Unit { zone: number, number: class.unit_at(zone.cursor % turns) };
            if class.group_of(unit.number) == zone.groups {
                self.open_group(shared, position)?;
            }
            let free = self.page_of(shared.directory, unit).is_free(class.headers_of(unit));
            let zone = &mut self.zones[position];
            zone.cursor += 1;
            if !free {
                continue;
            }
            if !index.is_retired(unit.number) {
                shared.totals.swept_reuse += u64::from(zone.swept && zone.cursor > turns);
                return Ok(Some(unit));
            }
            if zone.forced_credit > 0 {
                zone.forced_credit -= 1;
                zone.retired -= 1;
                index.set_retired(unit.number, false);
                shared.totals.forced_reuse += 1;
                return Ok(Some(unit));
            }
        }
        self.zones[position].exhausted = true;
        Ok(None)
    }

    /// Maps headers at the anchor of a zone's next group: a page with room for half of it, or else a new one.
    fn open_group(&mut self, shared: &mut Shared<P>, position: usize) -> Result<(), Error> {
        let zone = &self.zones[position];
        let (number, class, group, anchor) = (zone.number, zone.class, zone.groups, zone.anchor(zone.groups));
        let turns = class.turns_per_group();
        let has_room = |page: &HeaderPage<P>| {
            let probes = PROBES.min(turns);
            let units = (0..probes).map(|probe| class.unit_at(group as u64 * turns + probe * turns / probes));
            let free = units.filter(|&unit| page.is_free(class.headers_of(Unit { zone: number, number: unit })));
            page.dense == class.is_dense() && free.count() as u64 * 2 >= probes
        };
        let page = match self.pages.iter().position(has_room) {
            Some(page) => self.map_pieces(shared.memory, anchor, &[(self.pages[page].handle, PAGE)]).map(|()| page)?,
            None => self.add_page(shared, anchor, class.is_dense())?,
        };
        shared.directory.zone(number).groups[group].get_or_init(|| Arc::clone(&self.pages[page].entries));
        self.zones[position].groups += 1;
        Ok(())
    }

    fn add_page(&mut self, shared: &mut Shared<P>, home: u64, dense: bool) -> Result<usize, Error> {
        let memory = shared.memory;
        let handle = memory.create(self.device, PAGE)?;
        self.map_pieces(memory, home, &[(handle, PAGE)])
            .and_then(|()| memory.zero(self.device, home, PAGE).inspect_err(|_| memory.unmap(home, PAGE)))
            .inspect_err(|_| memory.release(handle))?;
        shared.totals.metadata_bytes += PAGE;
        self.pages.push(HeaderPage::new(self.pages.len(), handle, home, dense));
        Ok(self.pages.len() - 1)
    }

    fn map_pieces(&self, memory: &dyn Memory, start: u64, pieces: &[(Handle, u64)]) -> Result<(), Error> {
        let mut mapped = 0;
        let result = pieces
            .iter()
            .try_for_each(|&(handle, bytes)| memory.map(start + mapped, bytes, handle).map(|()| mapped += bytes))
            .and_then(|()| memory.set_access(start, mapped, &self.accessors, true));
        if result.is_err() && mapped > 0 {
            memory.unmap(start, mapped);
        }
        result
    }

    fn zone_mut(&mut self, number: u32) -> &mut OwnedZone {
        self.zones.iter_mut().find(|zone| zone.number == number).expect("a view is in a zone of its own device")
    }
}

impl OwnedZone {
    fn new(number: u32, class: Class, turns: u64) -> Self {
        Self {
            number,
            class,
            turns,
            cursor: 0,
            groups: 0,
            retired: 0,
            exhausted: false,
            forced_credit: 0,
            swept: false,
        }
    }

    fn anchor(&self, group: usize) -> u64 {
        (u64::from(self.number) << ZONE_SHIFT) + ((group as u64) << self.class.anchor_shift())
    }
}

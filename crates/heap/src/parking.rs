//! Views that stay mapped after their last allocation has gone.
//!
//! A new address costs a mapping, and that is a hundred times what the driver's stream-ordered allocator costs. So the
//! views of recurring sizes are *parked*. One that a sweep finds no pointer into is *ready*, and serves its physical
//! memory again with no call to the driver.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::geometry::{Class, Unit};
use crate::memory::Handle;

/// A sweep is due when this many views have been let go since the last. Each bears that share of its cost.
pub const LAP: usize = 16_384;
/// Several sizes seldom run out of views together, so there is room for more than a lap.
const CAPACITY: usize = LAP + LAP / 4;
/// What a ready view saves on an H100: mapping, granting access and unmapping.
const SAVING: Duration = Duration::from_micros(64);
/// Parking stops for good after this many sweeps in a row that cost more than they saved.
const FUTILE_SWEEPS: u32 = 3;
/// How many ready views are tried for one whose headers are free.
const TRIES: usize = 4;

#[derive(Default)]
pub(crate) struct Parking {
    lots: BTreeMap<(Handle, Class), Lot>,
    lots_opened: u64,
    parked: usize,
    since_sweep: usize,
    futile_sweeps: u32,
}

/// Says where a view may be parked. The driver reuses a handle's number, so that alone would not do.
#[derive(Clone, Copy)]
pub(crate) struct Ticket {
    key: (Handle, Class),
    serial: u64,
}

/// A parked view.
#[derive(Clone, Copy)]
pub(crate) struct Parked {
    pub unit: Unit,
    pub bytes: u64,
    pub is_ready: bool,
}

/// The parked views of one piece of memory, in one class.
struct Lot {
    serial: u64,
    bytes: u64,
    waiting: Vec<Unit>,
    /// Those that were parked before the sweep in progress began.
    scanned: Vec<Unit>,
    ready: VecDeque<Unit>,
}

impl Parking {
    pub fn is_open(&self) -> bool {
        self.futile_sweeps < FUTILE_SWEEPS
    }

    pub fn is_due(&self) -> bool {
        // Views that went back with their memory are no reason to sweep.
        self.since_sweep >= LAP && self.parked - self.ready() >= LAP / 2
    }

    /// The ticket for a view of `handle`, and a ready view if there is one that `is_usable`.
    pub fn take(
        &mut self,
        handle: Handle,
        bytes: u64,
        class: Class,
        is_usable: impl Fn(Unit) -> bool,
    ) -> (Ticket, Option<Unit>) {
        let lot = self.lots.entry((handle, class)).or_insert_with(|| {
            self.lots_opened += 1;
            Lot { serial: self.lots_opened, bytes, waiting: Vec::new(), scanned: Vec::new(), ready: VecDeque::new() }
        });
        let usable = lot.ready.iter().take(TRIES).position(|&unit| is_usable(unit));
        lot.ready.rotate_left(usable.unwrap_or(TRIES.min(lot.ready.len())));
        let unit = lot.ready.pop_front_if(|_| usable.is_some());
        self.parked -= usize::from(unit.is_some());
        (Ticket { key: (handle, class), serial: lot.serial }, unit)
    }

    /// Takes out a ready view if there is no room for another, since its size may never come back.
    pub fn make_room(&mut self) -> Option<Parked> {
        let lots = (self.parked >= CAPACITY).then_some(self.lots.values_mut())?;
        let fullest = lots.max_by_key(|lot| lot.ready.len())?;
        let unit = fullest.ready.pop_back()?;
        self.parked -= 1;
        Some(Parked { unit, bytes: fullest.bytes, is_ready: true })
    }

    /// Returns whether the view was parked. If not, it must be unmapped.
    pub fn park(&mut self, ticket: Ticket, unit: Unit) -> bool {
        let has_room = self.parked < CAPACITY && self.is_open();
        let Some(lot) = self.lots.get_mut(&ticket.key).filter(|lot| lot.serial == ticket.serial) else { return false };
        self.since_sweep += 1;
        if has_room {
            lot.waiting.push(unit);
            self.parked += 1;
        }
        has_room
    }

    pub fn views(&self) -> impl Iterator<Item = Parked> {
        self.lots.values().flat_map(Lot::views)
    }

    /// Takes out the views of memory that is going back to the driver. Those still in use will not be parked.
    pub fn close_lots_of(&mut self, handle: Handle) -> Vec<Parked> {
        let closed: Vec<_> = self.lots.extract_if(.., |key, _| key.0 == handle).collect();
        self.taken_out(closed.iter().flat_map(|(_, lot)| lot.views()).collect())
    }

    pub fn take_where(&mut self, chosen: impl Fn(Parked) -> bool) -> Vec<Parked> {
        let taken = self.views().filter(|&view| chosen(view)).collect();
        for Lot { bytes, waiting, scanned, ready, .. } in self.lots.values_mut() {
            let stays = |is_ready, unit| !chosen(Parked { unit, bytes: *bytes, is_ready });
            waiting.retain(|&unit| stays(false, unit));
            scanned.retain(|&unit| stays(false, unit));
            ready.retain(|&unit| stays(true, unit));
        }
        self.taken_out(taken)
    }

    /// A view that is parked later may be named from memory that the scan has already passed.
    pub fn begin_sweep(&mut self) {
        self.since_sweep = 0;
        self.lots.values_mut().for_each(|lot| lot.scanned.append(&mut lot.waiting));
    }

    /// Makes ready what nothing names. Takes out the rest, so that unchecked code faults on its stale pointers.
    pub fn end_sweep(&mut self, is_named: impl Fn(Unit) -> bool) -> Vec<Parked> {
        let mut named = Vec::new();
        for Lot { bytes, scanned, ready, .. } in self.lots.values_mut() {
            let extracted = scanned.extract_if(.., |unit| is_named(*unit));
            named.extend(extracted.map(|unit| Parked { unit, bytes: *bytes, is_ready: false }));
            ready.extend(scanned.drain(..));
        }
        self.taken_out(named)
    }

    /// Weighs a sweep that was made only for the sake of parking, whether or not it ran to its end.
    pub fn judge_sweep(&mut self, cost: Duration, ready_before: usize) {
        let gained = self.ready().saturating_sub(ready_before);
        self.futile_sweeps = if cost < SAVING * gained as u32 { 0 } else { self.futile_sweeps + 1 };
    }

    pub fn ready(&self) -> usize {
        self.lots.values().map(|lot| lot.ready.len()).sum()
    }

    fn taken_out(&mut self, views: Vec<Parked>) -> Vec<Parked> {
        self.parked -= views.len();
        views
    }
}

impl Lot {
    fn views(&self) -> impl Iterator<Item = Parked> {
        let view = |is_ready| move |&unit| Parked { unit, bytes: self.bytes, is_ready };
        self.waiting.iter().chain(&self.scanned).map(view(false)).chain(self.ready.iter().map(view(true)))
    }
}

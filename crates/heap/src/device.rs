//! One device's allocations: where their bytes are, and which view shows them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::allocation::{Storage, flag, footprint};
use crate::arena::Arena;
use crate::geometry::{Class, NURSERY_BYTES, PAGE, Unit};
use crate::memory::{Error, Fence, Handle};
use crate::nursery::Nursery;
use crate::ordered::{LEAD, Ordered};
use crate::space::{Shared, Shortage, Space};
use crate::{Allocation, Backing, Hold, Quarantine, Request};

/// A program earns one more wide view for a small object in this time, so they cost it under 2%.
const WIDE_INTERVAL: Duration = Duration::from_millis(4);
/// Past this many views, small objects always share theirs.
const MANY_VIEWS: usize = 4096;
/// A poll looks at no fewer than this many fences.
const POLLED_FENCES: usize = 16;

pub(crate) struct Device<P> {
    pub space: Space<P>,
    pub ordered: Ordered,
    arena: Arena,
    nursery: Nursery,
    /// The unmapped handles of large allocations.
    spare: Quarantine<Handle>,
    held: VecDeque<Held<P>>,
    held_bytes: u64,
    /// How many were added since the last poll.
    unpolled: usize,
    pass: Pass,
    wide_credit: u32,
    wide_earned: Instant,
}

/// Where a new allocation goes.
#[derive(Clone, Copy)]
pub(crate) struct Placement {
    pub base: u64,
    pub footprint: u64,
    pub unit: Unit,
    pub storage: Storage,
}

/// A freed allocation that queued work may still use.
struct Held<P> {
    allocation: Arc<Allocation<P>>,
    hold: Hold,
    /// A later allocation on the same queue has taken over the physical memory.
    inherited: bool,
}

impl<P> Held<P> {
    /// The memory that it keeps from other uses. The nursery counts its own.
    fn bytes(&self) -> u64 {
        let is_counted = self.inherited || matches!(self.allocation.storage, Storage::Nursery(_));
        if is_counted { 0 } else { self.allocation.footprint }
    }
}

/// The dense views of the page that the arena is cutting from.
#[derive(Default)]
struct Pass {
    /// The arena offset of the last object placed.
    offset: u64,
    views: Vec<OpenView>,
}

struct OpenView {
    class: Class,
    unit: Unit,
    /// The slots of the page below this one are spent.
    next_slot: u64,
}

impl<P> Device<P> {
    pub fn new(number: u32, wide_credit: u32) -> Self {
        Self {
            space: Space::new(number),
            ordered: Ordered::default(),
            arena: Arena::default(),
            nursery: Nursery::default(),
            spare: Quarantine::new(u64::MAX),
            held: VecDeque::new(),
            held_bytes: 0,
            unpolled: 0,
            pass: Pass::default(),
            wide_credit,
            wide_earned: Instant::now(),
        }
    }

    pub fn place(&mut self, shared: &mut Shared<P>, request: &Request, now: Instant) -> Result<Placement, Shortage> {
        if self.unpolled >= POLLED_FENCES {
            self.poll(shared);
        }
        let placement = self.choose_place(shared, request, now)?;
        if request.queue.is_some() {
            self.ordered.note_allocation(request.size, shared.options.padding, placement.footprint);
        }
        Ok(placement)
    }

    pub fn retire(&mut self, shared: &mut Shared<P>, allocation: &Arc<Allocation<P>>, hold: Option<Hold>) {
        self.ordered.note_free(allocation, shared.options.padding);
        self.nursery.note_free(allocation.size());
        if let Storage::Nursery(offset) = allocation.storage {
            let queue = hold.as_ref().and_then(|hold| hold.queue);
            self.nursery.bequeath(offset, queue.map(|queue| (queue, allocation.size())));
        }
        let Some(hold) = hold else { return self.recycle(shared, allocation, false) };
        let held = Held { allocation: Arc::clone(allocation), hold, inherited: false };
        self.held_bytes += held.bytes();
        self.held.push_back(held);
        self.unpolled += 1;
    }

    /// Recycles what is held behind fences that have passed.
    pub fn poll_all(&mut self, shared: &mut Shared<P>) {
        self.unpolled = self.held.len();
        self.poll(shared);
    }

    /// The same, in turns, at a cost that is bounded by the number of frees since the last poll.
    fn poll(&mut self, shared: &mut Shared<P>) {
        let mut patience = POLLED_FENCES + 2 * std::mem::take(&mut self.unpolled);
        for _ in 0..self.held.len() {
            let Some(held) = self.held.pop_front_if(|_| patience > 0) else { break };
            if held.hold.fence.passed() {
                self.held_bytes -= held.bytes();
                self.recycle(shared, &held.allocation, held.inherited);
            } else {
                self.held.push_back(held);
                patience -= 1;
            }
        }
    }

    pub fn pending_fence(&self) -> Option<Arc<dyn Fence>> {
        self.held.front().map(|held| Arc::clone(&held.hold.fence))
    }

    /// Gives the driver all the freed memory that it can have without waiting, and returns whether there was any.
    pub fn trim(&mut self, shared: &mut Shared<P>) -> bool {
        let before = (self.held.len(), self.quarantine_bytes() + self.arena.run_bytes());
        self.poll_all(shared);
        self.arena.end_run();
        self.nursery.trim(&mut self.space, shared);
        self.ordered.reset();
        self.shrink_to(shared, 0);
        self.space.unpark(shared, |_| true) | ((self.held.len(), self.quarantine_bytes()) < before)
    }

    pub fn quarantine_bytes(&self) -> u64 {
        self.spare.bytes() + self.arena.free_bytes() + self.nursery.free_bytes() + self.held_bytes
    }

    pub fn reclaimable(&self) -> u64 {
        self.quarantine_bytes() + self.arena.run_bytes() - self.nursery.pinned_bytes()
    }

    pub fn backing(&self, allocation: &Allocation<P>) -> Backing {
        let bytes = allocation.footprint;
        match allocation.storage {
            Storage::Packed(offset) => Backing { pieces: self.arena.pieces(offset, bytes), offset: offset % PAGE },
            Storage::Nursery(offset) => Backing { pieces: self.nursery.pieces(), offset },
            Storage::Whole(handle) => Backing { pieces: vec![(handle, bytes)], offset: allocation.base() % PAGE },
        }
    }

    /// Notes that an allocation's header has changed.
    pub fn touch(&mut self, shared: &Shared<P>, allocation: &Allocation<P>) {
        let index = shared.directory.zone(allocation.unit.zone).class.header_index(allocation.base());
        self.space.page_of(shared.directory, allocation.unit).touch(index);
    }

    fn choose_place(&mut self, shared: &mut Shared<P>, request: &Request, now: Instant) -> Result<Placement, Shortage> {
        let footprint = footprint(request.size, shared.options.padding);
        // A wide view gives margins of megabytes but costs a mapping, so small objects get one only at a limited rate.
        let wide = footprint < PAGE && self.spend_wide_credit(shared.options.wide_burst, now);
        if !wide && let Some(placed) = self.place_in_nursery(shared, request) {
            return placed;
        }
        let recurring = request.queue.and_then(|_| self.ordered.recurring(request.size, shared.options.padding));
        if let Some(bytes) = recurring.filter(|_| self.space.parks(shared)) {
            match self.place_whole(shared, request, bytes, LEAD) {
                Err(Shortage::Other(Error::OutOfMemory | Error::NoAddresses)) => {}
                placed => return placed,
            }
        }
        if footprint >= PAGE {
            return self.place_whole(shared, request, footprint, 0);
        }
        let offset = self.take_packed(shared, footprint)?;
        let view = self.view_packed(shared, offset, request.size, wide);
        let (unit, start) = view.inspect_err(|_| self.arena.give_back(offset, footprint))?;
        Ok(Placement { base: start + offset % PAGE, footprint, unit, storage: Storage::Packed(offset) })
    }

    /// Gives an object pages of its own. One with a `lead` gets a view that will be parked.
    fn place_whole(
        &mut self,
        shared: &mut Shared<P>,
        request: &Request,
        bytes: u64,
        lead: u64,
    ) -> Result<Placement, Shortage> {
        let class = Class::wide(bytes).ok_or(Error::OutOfMemory)?;
        let inherited = self.inheritable(request, lead);
        let handle = match inherited {
            Some((_, handle)) => handle,
            None => {
                self.poll(shared);
                self.spare.take(bytes).map_or_else(|| shared.memory.create(self.space.device, bytes), Ok)?
            }
        };
        let view = match lead {
            0 => self.space.map(shared, class, &[(handle, bytes)]),
            _ => self.space.map_recurring(shared, class, handle, bytes),
        };
        match (inherited, view) {
            (Some((position, _)), Ok(_)) => {
                self.held[position].inherited = true;
                self.held_bytes -= bytes;
            }
            (None, Err(_)) => self.keep_spare(shared, handle, bytes),
            _ => {}
        }
        let (unit, start) = view?;
        Ok(Placement { base: start + lead, footprint: bytes, unit, storage: Storage::Whole(handle) })
    }

    /// Memory freed earlier on the same queue, whose users all come before the new allocation's.
    ///
    /// The bounds must be the same, because the new gaps may be written while the old object is still in use.
    fn inheritable(&self, request: &Request, lead: u64) -> Option<(usize, Handle)> {
        let queue = Some(request.queue?);
        self.held.iter().enumerate().rev().find_map(|(position, held)| match held.allocation.storage {
            Storage::Whole(handle) if !held.inherited && held.hold.queue == queue => {
                let bounds = (held.allocation.base() % PAGE, held.allocation.size());
                (bounds == (lead, request.size)).then_some((position, handle))
            }
            _ => None,
        })
    }

    /// `None` leaves the object to the arena.
    fn place_in_nursery(&mut self, shared: &mut Shared<P>, request: &Request) -> Option<Result<Placement, Shortage>> {
        if shared.options.quarantine_bytes < NURSERY_BYTES || shared.options.padding > 0 {
            return None;
        }
        let (class, footprint) = (self.nursery.class_for(request.size)?, footprint(request.size, 0));
        match self.nursery.place(&mut self.space, shared, class, request) {
            Ok((unit, at)) => {
                Some(Ok(Placement { base: class.start_of(unit) + at, footprint, unit, storage: Storage::Nursery(at) }))
            }
            Err(Shortage::Other(Error::OutOfMemory | Error::NoAddresses)) => None,
            Err(shortage) => Some(Err(shortage)),
        }
    }

    fn take_packed(&mut self, shared: &mut Shared<P>, bytes: u64) -> Result<u64, Error> {
        if let Some(offset) = self.arena.take(bytes) {
            return Ok(offset);
        }
        self.poll(shared);
        if let Some(offset) = self.arena.take_from_new_run(bytes, false) {
            return Ok(offset);
        }
        let page = self.spare.take(PAGE).map_or_else(|| shared.memory.create(self.space.device, PAGE), Ok);
        let failure = page.map(|handle| self.arena.add_page(handle)).err();
        self.arena.take_from_new_run(bytes, true).ok_or(failure.unwrap_or(Error::OutOfMemory))
    }

    /// Finds a view of a packed object, and returns the address of its first page.
    fn view_packed(
        &mut self,
        shared: &mut Shared<P>,
        offset: u64,
        size: u64,
        wide: bool,
    ) -> Result<(Unit, u64), Shortage> {
        if let Some(class) = Class::dense(offset % PAGE, size)
            && !wide
        {
            match self.view_densely(shared, class, offset) {
                Err(Shortage::Other(Error::NoAddresses | Error::OutOfMemory)) => {}
                view => return view,
            }
        }
        let pieces = self.arena.pieces(offset, footprint(size, shared.options.padding));
        let class = Class::wide(pieces.len() as u64 * PAGE).ok_or(Error::OutOfMemory)?;
        self.space.map(shared, class, &pieces)
    }

    fn spend_wide_credit(&mut self, burst: u32, now: Instant) -> bool {
        let idle = now - self.wide_earned;
        if idle >= WIDE_INTERVAL {
            let earned = idle.div_duration_f32(WIDE_INTERVAL) as u32;
            self.wide_credit = self.wide_credit.saturating_add(earned).min(burst);
            self.wide_earned = now;
        }
        let granted = self.wide_credit > 0 && self.space.view_count() < MANY_VIEWS;
        self.wide_credit -= u32::from(granted);
        granted
    }

    fn view_densely(&mut self, shared: &mut Shared<P>, class: Class, offset: u64) -> Result<(Unit, u64), Shortage> {
        if offset / PAGE != self.pass.offset / PAGE || offset < self.pass.offset {
            self.end_pass(shared);
        }
        self.pass.offset = offset;
        let slot = class.slot(offset % PAGE);
        let unit = match self.pass.views.iter_mut().find(|view| view.class == class && view.next_slot <= slot) {
            Some(view) => {
                view.next_slot = slot + 1;
                view.unit
            }
            None => {
                let (unit, _) = self.space.map(shared, class, &self.arena.pieces(offset, 1))?;
                self.pass.views.push(OpenView { class, unit, next_slot: slot + 1 });
                unit
            }
        };
        self.space.hold(unit);
        Ok((unit, class.start_of(unit)))
    }

    fn end_pass(&mut self, shared: &Shared<P>) {
        for view in self.pass.views.drain(..) {
            self.space.let_go(shared, view.unit);
        }
    }

    fn recycle(&mut self, shared: &mut Shared<P>, allocation: &Allocation<P>, inherited: bool) {
        allocation.set(flag::UNAWAITED);
        self.touch(shared, allocation);
        self.space.let_go(shared, allocation.unit);
        let bytes = allocation.footprint;
        match allocation.storage {
            Storage::Packed(offset) => self.arena.give_back(offset, bytes),
            Storage::Nursery(offset) => self.nursery.give_back(offset),
            Storage::Whole(_) if inherited => {}
            Storage::Whole(handle) => self.keep_spare(shared, handle, bytes),
        }
        self.shrink_to(shared, self.budget(shared));
    }

    fn keep_spare(&mut self, shared: &Shared<P>, handle: Handle, bytes: u64) {
        let evicted = if bytes > self.budget(shared) { vec![handle] } else { self.spare.push(bytes, handle) };
        evicted.into_iter().for_each(|handle| self.space.release(shared, handle));
    }

    fn budget(&self, shared: &Shared<P>) -> u64 {
        shared.options.quarantine_bytes.saturating_add(self.ordered.kept_bytes())
    }

    fn shrink_to(&mut self, shared: &Shared<P>, budget: u64) {
        while self.spare.bytes() + self.arena.free_bytes() + self.nursery.free_bytes() > budget {
            if let Some((page, handle)) = self.arena.remove_empty_page() {
                if page == self.pass.offset / PAGE {
                    self.end_pass(shared);
                }
                self.space.release(shared, handle);
            } else if let Some(handle) = self.spare.pop() {
                self.space.release(shared, handle);
            } else {
                break;
            }
        }
    }
}

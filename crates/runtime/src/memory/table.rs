//! From a pointer to its object, and every change to the ranges.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use capsan_capability::{Capability, Permissions};
use capsan_events::{Check, Finding, Kind};
use capsan_heap::{Allocation, Resolved};
use parking_lot::{Mutex, MutexGuard, RwLock};

use super::object::{History, Moment, Object, Origin, Range, Ranges};
use crate::hook::with_local;

/// How far from a padded range a pointer still belongs to it.
pub const MARGIN: u64 = 256;
const DEPARTED_PARTS: usize = 4096;
const RECENT_POINTERS: usize = 32;

/// What a pointer is.
#[derive(Clone)]
pub enum Found {
    /// It is in this object or its margin. If it is at the object's start, another live one may end there.
    Object(Object, Option<Capability>),
    /// It is to an allocation that was freed too long ago for a record.
    Forgotten,
    /// It is in capsan's addresses, but near no object.
    Vacant,
    /// capsan knows nothing of it.
    Foreign,
}

/// The right to change ranges. Devices see the changes when it is dropped and they next get the table.
pub struct Edit(MutexGuard<'static, Journal>);

/// What publishing needs besides the ranges.
pub struct Journal {
    /// The heap's allocations that hold ranges.
    pub subdivided: BTreeMap<u64, Arc<Allocation<History>>>,
    /// Authority that has been withdrawn, but that kernels launched by this version of the table may still use.
    pub lingering: BTreeMap<(u64, u64), u64>,
}

#[derive(Default)]
struct Recent([Option<(u64, u64, Found)>; RECENT_POINTERS]);

static OUTERMOST: RwLock<Ranges> = RwLock::new(BTreeMap::new());
static OUTERMOST_VERSION: AtomicU64 = AtomicU64::new(0);
static JOURNAL: Mutex<Journal> = Mutex::new(Journal { subdivided: BTreeMap::new(), lingering: BTreeMap::new() });
/// The parts that most recently left their parents, oldest first. A fault may be read long after its launch.
static DEPARTED: Mutex<VecDeque<Arc<Range>>> = Mutex::new(VecDeque::new());
static VERSION: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static RECENT: RefCell<Recent> = RefCell::default();
}

/// The innermost object of a pointer.
#[inline]
pub fn find(pointer: u64) -> Found {
    let mut found = find_allocation(pointer);
    while let Found::Object(parent, _) = &found
        && let Some(parts) = parent.history().parts()
    {
        let part = nearest(&parts.read(), pointer, parent.history().origin == Origin::Pool);
        match part {
            Found::Object(..) => found = part,
            _ => break,
        }
    }
    found
}

/// The outermost object of a pointer.
#[inline]
pub fn find_allocation(pointer: u64) -> Found {
    match super::heap().map_or(Resolved::Foreign, |heap| heap.resolve(pointer)) {
        Resolved::Live(allocation) | Resolved::Freed(allocation) => Found::Object(Object::Heap(allocation), None),
        Resolved::Forgotten => Found::Forgotten,
        Resolved::Vacant => Found::Vacant,
        Resolved::Foreign if pointer < 1 << 16 => Found::Foreign,
        Resolved::Foreign => with_local(&RECENT, |recent| {
            let version = OUTERMOST_VERSION.load(Ordering::Acquire);
            let slot = &mut recent.0[(pointer.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as usize % RECENT_POINTERS];
            match slot {
                Some((at, seen, found)) if (*at, *seen) == (pointer, version) => found.clone(),
                _ => slot.insert((pointer, version, nearest(&OUTERMOST.read(), pointer, true))).2.clone(),
            }
        }),
    }
}

/// The last part with these bounds to have left the table, if that was not long ago.
pub fn departed(base: u64, size: u64) -> Option<Object> {
    let departed = DEPARTED.lock();
    departed.iter().rfind(|part| part.base == base && part.capability().length() == size).cloned().map(Object::Range)
}

/// The outermost ranges, in order.
pub fn ranges() -> Vec<Arc<Range>> {
    OUTERMOST.read().values().cloned().collect()
}

/// Rises with each [`Edit`].
#[inline]
pub fn version() -> u64 {
    VERSION.load(Ordering::Acquire)
}

/// Waits for the right to change ranges.
pub fn edit() -> Edit {
    Edit(journal())
}

/// Keeps the ranges as they are, for publishing.
pub fn journal() -> MutexGuard<'static, Journal> {
    JOURNAL.lock()
}

/// Ends the life of an object and of all that is in it. Of two racing calls, one gives true.
pub fn kill(object: &Object, moment: Moment) -> bool {
    if object.history().freed.set(moment).is_err() {
        return false;
    }
    if let Object::Heap(allocation) = object {
        allocation.kill();
    }
    if matches!(object, Object::Range(_)) || object.history().parts().is_some() {
        edit().end(object, moment);
    }
    true
}

/// Forgets the variables of a module that is gone.
pub fn remove_variables(variables: &[Arc<Range>], moment: Moment) {
    for variable in variables {
        kill(&Object::Range(Arc::clone(variable)), moment);
        edit().remove(variable);
    }
}

/// Adds what lies round a finding's object, and says which gate failed if the object is in the heap.
pub fn add_surroundings(finding: &mut Finding, object: &Object) {
    let address = finding.access.and_then(|access| access.address).or(finding.pointer);
    let mut neighbours = Vec::new();
    if let Some(Found::Object(landed_in, _)) = address.map(find)
        && address.is_some_and(|address| landed_in.capability().covers(address, 1))
    {
        neighbours.push(landed_in.outline());
    }
    if let Object::Range(range) = object {
        let beside = |ranges: &Ranges| {
            let sides = [ranges.range(..range.base).next_back(), ranges.range(range.base + 1..).next()];
            let near = sides.into_iter().flatten().filter(|(base, _)| base.abs_diff(range.base) < 1 << 30);
            near.map(|(_, other)| Object::Range(Arc::clone(other))).collect::<Vec<_>>()
        };
        let siblings = match parent_of(range) {
            Some(parent) => beside(&parent.history().rare().parts.read()),
            None => beside(&OUTERMOST.read()),
        };
        neighbours.extend(siblings.iter().map(Object::outline));
    }
    neighbours.retain(|other| other.base != object.base());
    neighbours.sort_by_key(|other| other.base);
    neighbours.dedup_by_key(|other| other.base);
    finding.neighbours = neighbours;

    if let (Object::Heap(_), Kind::OutOfBounds, Some(Check::Bounds), Some(address)) =
        (object, finding.kind, finding.failed, address)
    {
        let same_slot = matches!(find_allocation(address), Found::Object(other, _) if other.base() == object.base());
        finding.failed = Some(if same_slot { Check::ExactBound } else { Check::Tag });
    }
}

/// The objects that hold an address, outermost first. A live empty range holds its base.
pub fn nest(address: u64) -> Vec<Object> {
    let Found::Object(outermost, _) = find_allocation(address) else { return Vec::new() };
    let inside = |parent: &Object| {
        let parts = parent.history().parts()?.read();
        let (_, part) = parts.range(..=address).next_back()?;
        (address == part.base || address < part.end()).then(|| Object::Range(Arc::clone(part)))
    };
    std::iter::successors(Some(outermost), inside).collect()
}

impl Edit {
    /// Adds an outermost range. Whatever it overlaps is out of date, and is returned.
    pub fn insert(&mut self, range: &Arc<Range>) -> Vec<Arc<Range>> {
        let replaced = self.take(range.base, range.end());
        OUTERMOST.write().insert(range.base, Arc::clone(range));
        OUTERMOST_VERSION.fetch_add(1, Ordering::AcqRel);
        replaced
    }

    /// Takes out the outermost ranges that overlap some addresses.
    pub fn take(&mut self, start: u64, end: u64) -> Vec<Arc<Range>> {
        let taken = take_overlapping(&mut OUTERMOST.write(), start, end);
        OUTERMOST_VERSION.fetch_add(1, Ordering::AcqRel);
        taken
    }

    /// Takes out an outermost range, unless another has replaced it.
    pub fn remove(&mut self, range: &Arc<Range>) {
        if OUTERMOST.read().get(&range.base).is_some_and(|present| Arc::ptr_eq(present, range)) {
            self.take(range.base, range.base);
        }
    }

    /// Adds a range inside an object. The live parts that it overlaps are forgotten.
    pub fn insert_part(&mut self, parent: &Object, part: &Arc<Range>) {
        let mut parts = parent.history().rare().parts.write();
        for replaced in take_overlapping(&mut parts, part.base, part.end()) {
            self.linger(replaced.capability());
            if replaced.is_live() && !Arc::ptr_eq(&replaced, part) {
                replaced.forget();
            }
            if !Arc::ptr_eq(&replaced, part) {
                depart(replaced);
            }
        }
        parts.insert(part.base, Arc::clone(part));
        if let (Object::Heap(allocation), Some(heap)) = (parent, super::heap())
            && self.0.subdivided.insert(allocation.base(), Arc::clone(allocation)).is_none()
        {
            heap.subdivide(allocation, true);
        }
    }

    /// Takes a range out of its parent without ending its life.
    pub fn forget_part(&mut self, parent: &Object, part: &Arc<Range>) {
        parent.history().rare().parts.write().remove(&part.base);
        part.forget();
        depart(Arc::clone(part));
    }

    /// Gives a live range another size or other permissions. What lies in it keeps no more than it has.
    pub fn change(&mut self, range: &Range, size: u64, granted: Permissions, parent: Permissions, moment: Moment) {
        if !range.is_live() {
            return;
        }
        self.linger(range.capability());
        let capability = Capability::new(range.base, size, granted & parent);
        range.change(capability, granted);
        for part in range.history.parts().map(|parts| parts.read().clone()).unwrap_or_default().into_values() {
            let (base, size) = (part.base, part.capability().length());
            if capability.covers(base, size) {
                self.change(&part, size, part.granted(), capability.permissions(), moment);
            } else {
                range.history.rare().parts.write().remove(&base);
                self.end(&Object::Range(part), moment);
            }
        }
    }

    /// Ends an object that the heap, if it is the heap's, has already killed.
    pub fn end(&mut self, object: &Object, moment: Moment) {
        let _ = object.history().freed.set(moment);
        match object {
            Object::Heap(allocation) => _ = self.0.subdivided.remove(&allocation.base()),
            Object::Range(range) => {
                self.linger(range.capability());
                range.change(range.capability().killed(), Permissions::NONE);
            }
        }
        let parts = object.history().parts().map(|parts| std::mem::take(&mut *parts.write()));
        for (_, part) in parts.into_iter().flatten() {
            self.end(&Object::Range(Arc::clone(&part)), moment);
            depart(part);
        }
    }

    /// Keeps authority that is being withdrawn for the kernels that have been launched with it.
    pub fn linger(&mut self, capability: Capability) {
        if capability.permissions() != Permissions::NONE && super::publish::any_lookers() {
            self.0.lingering.insert((capability.base, capability.extent), version());
        }
    }
}

impl Drop for Edit {
    fn drop(&mut self) {
        advance();
    }
}

/// Makes every device's table out of date.
pub fn advance() {
    VERSION.fetch_add(1, Ordering::AcqRel);
}

fn depart(part: Arc<Range>) {
    let mut departed = DEPARTED.lock();
    if departed.len() == DEPARTED_PARTS {
        departed.pop_front();
    }
    departed.push_back(part);
}

fn parent_of(range: &Arc<Range>) -> Option<Object> {
    let is_it = |object: &Object| matches!(object, Object::Range(other) if Arc::ptr_eq(other, range));
    nest(range.base).into_iter().take_while(|object| !is_it(object)).last()
}

fn take_overlapping(ranges: &mut Ranges, start: u64, end: u64) -> Vec<Arc<Range>> {
    let first =
        ranges.range(..start).next_back().filter(|(_, range)| range.end() > start).map_or(start, |(&base, _)| base);
    ranges.extract_if(first..end.max(start.saturating_add(1)), |_, _| true).map(|(_, range)| range).collect()
}

/// With `complete`, nothing unknown lies between the ranges, so a pointer just past one can only be its end pointer.
fn nearest(ranges: &Ranges, pointer: u64, complete: bool) -> Found {
    let object = |range: &Arc<Range>, below| Found::Object(Object::Range(Arc::clone(range)), below);
    let margin = |range: &Range| MARGIN.min(range.padding / 2);
    let mut lower = ranges.range(..=pointer).rev().map(|(_, range)| range);
    let at = lower.next();
    match at {
        Some(range) if pointer == range.base => {
            let below = lower.next().filter(|below| below.end() == pointer && below.is_live());
            return object(range, below.map(|below| below.capability()));
        }
        Some(range) if pointer < range.end() => return object(range, None),
        Some(range) if complete && pointer - range.end() <= margin(range).saturating_sub(1) => {
            return object(range, None);
        }
        _ => {}
    }
    match ranges.range(pointer..).next() {
        Some((base, next)) if base - pointer <= margin(next) => object(next, None),
        _ if at.is_some_and(|range| pointer - range.end() < range.padding) => Found::Vacant,
        _ => Found::Foreign,
    }
}

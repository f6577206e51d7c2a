//! A driver that keeps its page tables in maps, refuses what the real one refuses, and charges an H100's prices.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use capsan_capability::Capability;
use capsan_capability::tag::{HEADER_BYTES, Zone, zone_of};
use capsan_heap::{
    Allocation, Error, Fence, Handle, Heap, Hold, Marks, Memory, Options, PAGE, Request, Urgency, Write,
};
use parking_lot::Mutex;

pub const MIB: u64 = 1 << 20;

pub type TestHeap = Heap<Fake, ()>;
pub type Block = Arc<Allocation<()>>;

#[derive(Default)]
pub struct Fake(pub Mutex<Machine>);

#[derive(Default)]
pub struct Machine {
    pub capacity: Option<u64>,
    pub refused_zones: BTreeSet<usize>,
    /// The words that a scan finds.
    pub roots: Vec<u64>,
    /// Whether scans fail, as they do while a kernel never ends.
    pub is_busy: bool,
    pub used: u64,
    pub microseconds: u64,
    pub writes: u64,
    pub scans: u64,
    reserved: BTreeSet<usize>,
    sizes: HashMap<Handle, u64>,
    created: u64,
    mappings: BTreeMap<u64, Mapping>,
    headers: HashMap<(Handle, u64), Capability>,
}

struct Mapping {
    bytes: u64,
    handle: Handle,
    accessors: BTreeSet<u32>,
}

#[derive(Default)]
pub struct Gate(pub AtomicBool);

impl Machine {
    /// The physical byte that a device reaches at an address.
    pub fn translate(&self, device: u32, address: u64) -> Option<(Handle, u64)> {
        let (start, mapping) = self.mappings.range(..=address).next_back()?;
        let reachable = address - start < mapping.bytes && mapping.accessors.contains(&device);
        reachable.then_some((mapping.handle, address - start))
    }

    /// What device code finds for a loaded pointer. It panics where a kernel would fault.
    pub fn load_header(&self, zones: &[Zone], device: u32, pointer: u64) -> Option<Capability> {
        let zone = zones[zone_of(pointer)?];
        if pointer >= zone.high_water {
            return None;
        }
        let place = self.translate(device, zone.header_address(pointer)).expect("headers are always loadable");
        self.headers.get(&place).copied().filter(|header| zone.same_slot(header.base, pointer))
    }

    pub fn mapping_count(&self) -> usize {
        self.mappings.len()
    }

    fn whole_mappings(&self, address: u64, bytes: u64) -> Vec<u64> {
        let found: Vec<_> = self.mappings.range(address..address + bytes).collect();
        assert_eq!(found.iter().map(|(_, mapping)| mapping.bytes).sum::<u64>(), bytes);
        found.into_iter().map(|(&start, _)| start).collect()
    }
}

impl Memory for Fake {
    fn reserve(&self, address: u64, _bytes: u64) -> bool {
        let (mut machine, zone) = (self.0.lock(), zone_of(address).unwrap());
        machine.microseconds += 40;
        !machine.refused_zones.contains(&zone) && machine.reserved.insert(zone)
    }

    fn create(&self, _device: u32, bytes: u64) -> Result<Handle, Error> {
        let mut machine = self.0.lock();
        assert!(bytes.is_multiple_of(PAGE));
        if machine.used + bytes > machine.capacity.unwrap_or(u64::MAX) {
            return Err(Error::OutOfMemory);
        }
        machine.used += bytes;
        machine.microseconds += 8;
        machine.created += 1;
        let handle = Handle(machine.created);
        machine.sizes.insert(handle, bytes);
        Ok(handle)
    }

    fn map(&self, address: u64, bytes: u64, handle: Handle) -> Result<(), Error> {
        let mut machine = self.0.lock();
        assert!(address.is_multiple_of(PAGE) && machine.reserved.contains(&zone_of(address + bytes - 1).unwrap()));
        assert_eq!(machine.sizes[&handle], bytes);
        let below = machine.mappings.range(..address + bytes).next_back();
        assert!(below.is_none_or(|(start, mapping)| start + mapping.bytes <= address));
        machine.microseconds += 39;
        machine.mappings.insert(address, Mapping { bytes, handle, accessors: BTreeSet::new() });
        Ok(())
    }

    fn set_access(&self, address: u64, bytes: u64, devices: &[u32], allowed: bool) -> Result<(), Error> {
        let mut machine = self.0.lock();
        for start in machine.whole_mappings(address, bytes) {
            let accessors = &mut machine.mappings.get_mut(&start).unwrap().accessors;
            accessors.retain(|device| !devices.contains(device));
            accessors.extend(devices.iter().filter(|_| allowed));
        }
        Ok(())
    }

    fn unmap(&self, address: u64, bytes: u64) {
        let mut machine = self.0.lock();
        for start in machine.whole_mappings(address, bytes) {
            machine.microseconds += 25;
            machine.mappings.remove(&start);
        }
    }

    fn release(&self, handle: Handle) {
        let mut machine = self.0.lock();
        machine.microseconds += 24;
        machine.used -= machine.sizes.remove(&handle).expect("a handle is released once");
    }

    fn zero(&self, device: u32, address: u64, _bytes: u64) -> Result<(), Error> {
        assert!(self.0.lock().translate(device, address).is_some());
        Ok(())
    }

    fn write(&self, device: u32, writes: &[Write]) -> Result<bool, Error> {
        let mut machine = self.0.lock();
        machine.writes += writes.len() as u64;
        for write in writes {
            for (index, &header) in (0..).zip(&write.headers) {
                let place = machine.translate(device, write.address + index * HEADER_BYTES).unwrap();
                machine.headers.insert(place, header);
            }
        }
        Ok(true)
    }

    fn scan(&self, marks: &mut Marks, _urgency: Urgency) -> bool {
        let mut machine = self.0.lock();
        machine.scans += 1;
        // A driver keeps its records in host memory.
        for (&start, mapping) in &machine.mappings {
            [start, start + mapping.bytes - 1, start + mapping.bytes].into_iter().for_each(|word| marks.note(word));
        }
        let headers = machine.headers.values().map(|header| &header.base);
        machine.roots.iter().chain(headers).for_each(|&word| marks.note(word));
        !machine.is_busy
    }
}

impl Fence for Gate {
    fn passed(&self) -> bool {
        self.0.load(Ordering::SeqCst)
    }

    fn wait(&self) {
        self.0.store(true, Ordering::SeqCst);
    }
}

pub fn heap(options: Options) -> TestHeap {
    Heap::new(Fake::default(), options)
}

/// Options under which small objects always share their views.
pub fn dense() -> Options {
    Options { wide_burst: 0, ..Options::default() }
}

pub fn request(size: u64) -> Request {
    Request { device: 0, size, queue: None }
}

pub fn allocate(heap: &TestHeap, size: u64) -> Block {
    heap.allocate(request(size), ()).unwrap()
}

pub fn free(heap: &TestHeap, block: &Block) {
    heap.retire(block, None);
}

pub fn free_behind_gate(heap: &TestHeap, block: &Block, queue: Option<u64>) -> Arc<Gate> {
    let gate = Arc::new(Gate::default());
    heap.retire(block, Some(Hold { fence: gate.clone(), queue }));
    gate
}

pub fn physical(heap: &TestHeap, address: u64) -> Option<(Handle, u64)> {
    heap.memory().0.lock().translate(0, address)
}

pub fn header(heap: &TestHeap, device: u32, pointer: u64) -> Option<Capability> {
    heap.publish().unwrap();
    let zones = heap.zones(device);
    heap.memory().0.lock().load_header(&zones, device, pointer)
}

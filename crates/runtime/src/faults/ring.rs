//! The ring of fault records, in memory that is shared with the device and the command.

use std::alloc::Layout;
use std::collections::BTreeSet;
use std::mem::offset_of;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use capsan_capability::device::{FaultRecord, FaultRing, RING_RECORDS};
use capsan_cuda_abi::*;
use parking_lot::Mutex;

use crate::driver::Status;
use crate::fence::Cells;
use crate::report;

const LARGEST_PAGE: usize = 1 << 16;

/// The ring of one context. Its memory is never unmapped.
pub struct Ring {
    /// Where the device finds it.
    pub device_address: u64,
    start: NonNull<FaultRing>,
    index: usize,
}

// SAFETY: the ring is only accessed atomically, or in records that the device has finished with.
unsafe impl Send for Ring {}
// SAFETY: as for `Send`.
unsafe impl Sync for Ring {}

static IN_USE: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());

impl Ring {
    /// A ring for the current context. The rest of its pages hold the marks of the context's streams.
    pub fn open() -> Status<(Self, Cells)> {
        let mut in_use = IN_USE.lock();
        let index = (0..).find(|index| !in_use.contains(index)).unwrap_or_default();
        let (shared, bytes) = report::sender().ring(index).ok_or(CUresult::OUT_OF_MEMORY)?;
        let register = |start: NonNull<FaultRing>| match cuda!(cuMemHostRegister_v2(
            start.as_ptr().cast(),
            bytes,
            CU_MEMHOSTREGISTER_DEVICEMAP
        )) {
            Ok(()) | Err(CUresult::HOST_MEMORY_ALREADY_REGISTERED) => Ok(start),
            Err(error) => Err(error),
        };
        // Some systems pin only private memory. There, a process that is killed loses the records of its last moment.
        let start = register(shared).or_else(|error| register(private_pages(bytes).ok_or(error)?))?;
        let spare = (bytes - size_of::<FaultRing>()) / size_of::<u64>();
        // SAFETY: no live context has these pages, which are never unmapped.
        let words = unsafe {
            start.write_bytes(0, 1);
            std::slice::from_raw_parts(start.add(1).cast::<AtomicU64>().as_ptr(), spare)
        };
        let device_address = query!(cuMemHostGetDevicePointer_v2(start.as_ptr().cast(), 0))?;
        in_use.insert(index);
        Ok((Self { device_address, start, index }, Cells::new(words, device_address + size_of::<FaultRing>() as u64)))
    }

    /// Lets another context have the pages.
    pub fn close(&self) {
        IN_USE.lock().remove(&self.index);
    }

    /// How many records have been read.
    pub fn tail(&self) -> &AtomicU64 {
        self.word(offset_of!(FaultRing, tail))
    }

    /// Not 0 once a record has been dropped.
    pub fn overflowed(&self) -> &AtomicU64 {
        self.word(offset_of!(FaultRing, overflowed))
    }

    /// One more than the number of the record in that place, or 0 once the record has been read.
    pub fn sequence(&self, number: u64) -> &AtomicU64 {
        self.word(Self::offset(number) + offset_of!(FaultRecord, sequence))
    }

    /// The record with this number, if it is complete.
    pub fn record(&self, number: u64) -> Option<FaultRecord> {
        // SAFETY: the device has finished with a record whose sequence is set, until the tail passes it.
        let read = || unsafe { self.start.byte_add(Self::offset(number)).cast::<FaultRecord>().read_volatile() };
        (self.sequence(number).load(Ordering::Acquire) == number + 1).then(read)
    }

    fn offset(number: u64) -> usize {
        offset_of!(FaultRing, records) + number as usize % RING_RECORDS * size_of::<FaultRecord>()
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: each offset is that of a `u64` in the ring.
        unsafe { self.start.byte_add(offset).cast().as_ref() }
    }
}

fn private_pages(bytes: usize) -> Option<NonNull<FaultRing>> {
    // SAFETY: a ring is not empty.
    NonNull::new(unsafe { std::alloc::alloc_zeroed(Layout::from_size_align(bytes, LARGEST_PAGE).ok()?) }.cast())
}

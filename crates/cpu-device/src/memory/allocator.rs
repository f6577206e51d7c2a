//! The driver's own allocator: small requests are packed into shared pages, and large ones get pages to themselves.

use super::ranges::FreeRanges;
use super::{Backing, Grants, PAGE, Placement, Region};
use crate::{Result, lock};
use capsan_cuda_abi::CUresult;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};

const PACKING: u64 = 512;

pub struct Allocator {
    placement: Placement,
    pub grants: Arc<Grants>,
    books: Mutex<Books>,
}

#[derive(Default)]
struct Books {
    regions: HashMap<u64, Region>,
    free: FreeRanges,
    /// One empty page stays mapped, so that allocating and freeing in a loop is cheap.
    spare: Option<u64>,
    usage: Usage,
}

/// Bytes handed out and bytes mapped, now and at most.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub used: u64,
    pub used_high: u64,
    pub reserved: u64,
    pub reserved_high: u64,
}

/// Memory from an allocator, until it is dropped.
pub struct Extent {
    allocator: Arc<Allocator>,
    pub start: u64,
    len: u64,
}

/// Memory that has been freed in stream order, and that the stream has not reached yet.
pub struct Released(Mutex<Option<Backing>>);

/// A stream-ordered pool.
pub struct Pool {
    pub device: usize,
    pub allocator: Arc<Allocator>,
    /// Bytes, or zero for no limit.
    pub max_size: u64,
    pub release_threshold: u64,
    /// The three `CU_MEMPOOL_ATTR_REUSE_*` switches.
    pub reuse: [i32; 3],
}

fn packed(len: u64) -> Result<u64> {
    len.checked_next_multiple_of(PACKING).ok_or(CUresult::OUT_OF_MEMORY)
}

impl Allocator {
    pub fn new(placement: Placement, grants: Arc<Grants>) -> Arc<Self> {
        Arc::new(Self { placement, grants, books: Mutex::default() })
    }

    pub fn take(self: &Arc<Self>, len: u64) -> Result<Extent> {
        let len = packed(len)?;
        let mut books = lock(&self.books);
        let start = match (len <= PAGE / 2).then(|| books.free.take(len)).flatten() {
            Some(start) => start,
            None => {
                let region = Region::new(self.placement, len, self.grants.clone())?;
                let start = region.start;
                books.usage.reserved += region.len;
                books.regions.insert(start, region);
                if len <= PAGE / 2 {
                    books.free.give(start + len, PAGE - len, PAGE);
                }
                start
            }
        };
        books.spare.take_if(|spare| *spare == start);
        let usage = &mut books.usage;
        usage.used += len;
        usage.used_high = usage.used_high.max(usage.used);
        usage.reserved_high = usage.reserved_high.max(usage.reserved);
        Ok(Extent { allocator: self.clone(), start, len })
    }

    /// Unmaps what is not in use.
    pub fn trim(&self) {
        let mut books = lock(&self.books);
        if let Some(spare) = books.spare.take() {
            books.unmap(spare);
        }
    }

    pub fn with_usage<T>(&self, look: impl FnOnce(&mut Usage) -> T) -> T {
        look(&mut lock(&self.books).usage)
    }
}

impl Books {
    fn unmap(&mut self, start: u64) {
        self.free.remove(start);
        self.usage.reserved -= self.regions.remove(&start).map_or(0, |region| region.len);
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        let mut books = lock(&self.allocator.books);
        books.usage.used -= self.len;
        if self.len > PAGE / 2 {
            books.unmap(self.start);
        } else if let (page, PAGE) = books.free.give(self.start, self.len, PAGE)
            && let Some(older) = books.spare.replace(page)
        {
            books.unmap(older);
        }
    }
}

impl Released {
    pub fn new(backing: Backing) -> Arc<Self> {
        Arc::new(Self(Mutex::new(Some(backing))))
    }

    pub fn take(&self) -> Option<Backing> {
        lock(&self.0).take()
    }

    /// The memory, if it is just what `allocator` would give for `len` bytes.
    pub fn reuse(&self, allocator: &Arc<Allocator>, len: u64) -> Option<Extent> {
        let fits = |extent: &Extent| Arc::ptr_eq(&extent.allocator, allocator) && Ok(extent.len) == packed(len);
        match lock(&self.0).take_if(|backing| matches!(backing, Backing::Extent(extent) if fits(extent)))? {
            Backing::Extent(extent) => Some(extent),
            _ => None,
        }
    }
}

impl Pool {
    pub fn new(device: usize, max_size: u64) -> Self {
        let allocator = Allocator::new(Placement::Pool(device), Grants::only(device));
        Self { device, allocator, max_size, release_threshold: 0, reuse: [1; 3] }
    }
}

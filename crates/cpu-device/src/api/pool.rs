//! Stream-ordered allocation. An address is valid from the call that gives it, and is mapped until its stream reaches
//! the free.

use super::virtual_memory::{device_at, grant};
use crate::graph::{GraphMemory, Operation};
use crate::memory::{self, Allocation, Backing, Kind, Listing, Pool, Released};
use crate::state::{State, state};
use crate::work::Work;
use crate::{Result, lacks, valid};
use capsan_cuda_abi::*;
use std::sync::Arc;

pub fn cuMemAllocAsync(address: Ptr<CUdeviceptr>, len: usize, stream: CUstream) -> Result {
    let device = state()?.stream_context(stream)?.device;
    let pool = state()?.devices[device].current_pool;
    cuMemAllocFromPoolAsync(address, len, pool, stream)
}

pub fn cuMemAllocFromPoolAsync(address: Ptr<CUdeviceptr>, len: usize, pool: CUmemoryPool, stream: CUstream) -> Result {
    let mut state = state()?;
    let context = state.stream_context(stream)?;
    context.health()?;
    let Pool { device, ref allocator, max_size, .. } = *state.pools.get(pool)?;
    let allocator = allocator.clone();
    address.write(0)?;
    if len == 0 {
        return Ok(());
    }
    if state.is_capturing(stream)? {
        let memory = state.graph_allocation(device, len)?;
        let start = memory.listing.start;
        return state.capture_node(stream, Operation::Allocate(memory)).and_then(|()| address.write(start));
    }
    state.refuse_if_unsafe()?;
    let last_free = state.stream(stream)?.last_free.upgrade();
    drop(state);
    let extent = match last_free.and_then(|freed| freed.reuse(&allocator, len as u64)) {
        Some(extent) => extent,
        None if max_size > 0 && allocator.with_usage(|usage| usage.used).saturating_add(len as u64) > max_size => {
            return Err(CUresult::OUT_OF_MEMORY);
        }
        None => super::memory::take(&allocator, len, &context)?,
    };
    let start = extent.start;
    let mut allocation = Allocation::new(Kind::Pool(pool), len as u64, &context);
    allocation.description.device = device;
    memory::insert(start, Allocation { backing: Backing::Extent(extent), ..allocation });
    address.write(start)
}

pub fn cuMemFreeAsync(address: CUdeviceptr, stream: CUstream) -> Result {
    let mut state = state()?;
    state.stream_context(stream)?.health()?;
    if address == 0 {
        return Ok(());
    }
    if state.is_capturing(stream)? {
        return state.capture_node(stream, free_node(address)?);
    }
    state.refuse_if_unsafe()?;
    if let Some(memory) = state.graph_memory.remove(&address) {
        return state.push(stream, Vec::new(), Work::Hold(memory)).map(drop);
    }
    let allocation = memory::remove(address, |found| matches!(found.kind, Kind::Pool(_) | Kind::Device));
    let released = Released::new(allocation.ok_or(CUresult::INVALID_VALUE)?.backing);
    state.stream(stream)?.last_free = Arc::downgrade(&released);
    let ticket = state.push(stream, Vec::new(), Work::Release(released))?;
    drop(state);
    ticket.throttle();
    Ok(())
}

/// A graph can free only what a graph allocated.
pub(super) fn free_node(address: CUdeviceptr) -> Result<Operation> {
    valid(memory::find(address).is_some_and(|(start, found)| start == address && found.kind == Kind::Graph))?;
    Ok(Operation::Free(address))
}

impl State {
    pub(super) fn graph_allocation(&mut self, device: usize, size: usize) -> Result<Arc<GraphMemory>> {
        valid(size > 0)?;
        let extent = self.devices[device].graph_allocator.take(size as u64)?;
        let mut allocation = Allocation::new(Kind::Graph, size as u64, &*self.current()?);
        allocation.description.device = device;
        Ok(Arc::new(GraphMemory { device, size, listing: Listing::new(extent.start, allocation), _extent: extent }))
    }
}

pub fn cuMemPoolCreate(pool: Ptr<CUmemoryPool>, properties: Ptr<CUmemPoolProps>) -> Result {
    let properties = properties.read()?;
    let device = pool_device(properties.location, properties.allocType)?;
    if properties.handleTypes != CU_MEM_HANDLE_TYPE_NONE {
        return lacks("a pool that can be shared between processes");
    }
    pool.required()?.write(state()?.pools.insert(Pool::new(device as usize, properties.maxSize as u64)))
}

/// Its allocations stay valid until they are freed.
pub fn cuMemPoolDestroy(pool: CUmemoryPool) -> Result {
    let mut state = state()?;
    valid(state.devices.iter().all(|device| device.default_pool != pool))?;
    let device = state.pools.remove(pool)?.device;
    let device = &mut state.devices[device];
    if device.current_pool == pool {
        device.current_pool = device.default_pool;
    }
    Ok(())
}

pub fn cuDeviceGetDefaultMemPool(pool: Ptr<CUmemoryPool>, device: CUdevice) -> Result {
    pool.write(state()?.device(device)?.default_pool)
}

pub fn cuDeviceGetMemPool(pool: Ptr<CUmemoryPool>, device: CUdevice) -> Result {
    pool.write(state()?.device(device)?.current_pool)
}

pub fn cuDeviceSetMemPool(device: CUdevice, pool: CUmemoryPool) -> Result {
    let mut state = state()?;
    valid(state.pools.get(pool)?.device as CUdevice == device)?;
    state.device(device)?.current_pool = pool;
    Ok(())
}

fn pool_device(location: CUmemLocation, kind: u32) -> Result<CUdevice> {
    if kind == CU_MEM_ALLOCATION_TYPE_MANAGED {
        return lacks("a pool of managed memory");
    }
    valid(kind == CU_MEM_ALLOCATION_TYPE_PINNED)?;
    Ok(device_at(location)? as CUdevice)
}

pub fn cuMemGetDefaultMemPool(pool: Ptr<CUmemoryPool>, location: Ptr<CUmemLocation>, kind: u32) -> Result {
    cuDeviceGetDefaultMemPool(pool, pool_device(location.read()?, kind)?)
}

pub fn cuMemGetMemPool(pool: Ptr<CUmemoryPool>, location: Ptr<CUmemLocation>, kind: u32) -> Result {
    cuDeviceGetMemPool(pool, pool_device(location.read()?, kind)?)
}

pub fn cuMemSetMemPool(location: Ptr<CUmemLocation>, kind: u32, pool: CUmemoryPool) -> Result {
    cuDeviceSetMemPool(pool_device(location.read()?, kind)?, pool)
}

pub fn cuMemPoolTrimTo(pool: CUmemoryPool, keep: usize) -> Result {
    let allocator = state()?.pools.get(pool)?.allocator.clone();
    if allocator.with_usage(|usage| usage.reserved) >= (keep as u64).saturating_add(memory::PAGE) {
        allocator.trim();
    }
    Ok(())
}

pub fn cuMemPoolGetAttribute(pool: CUmemoryPool, attribute: u32, value: Ptr<c_void>) -> Result {
    let state = state()?;
    let pool = state.pools.get(pool)?;
    let usage = pool.allocator.with_usage(|usage| *usage);
    value.cast().write(match attribute {
        CU_MEMPOOL_ATTR_RELEASE_THRESHOLD => pool.release_threshold,
        CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT => usage.reserved,
        CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH => usage.reserved_high,
        CU_MEMPOOL_ATTR_USED_MEM_CURRENT => usage.used,
        CU_MEMPOOL_ATTR_USED_MEM_HIGH => usage.used_high,
        _ => return value.cast().write(*pool.reuse.get(reuse_switch(attribute)).ok_or(CUresult::INVALID_VALUE)?),
    })
}

fn reuse_switch(attribute: u32) -> usize {
    attribute.wrapping_sub(CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES) as usize
}

pub fn cuMemPoolSetAttribute(pool: CUmemoryPool, attribute: u32, value: Ptr<c_void>) -> Result {
    let mut state = state()?;
    let pool = state.pools.get_mut(pool)?;
    match attribute {
        CU_MEMPOOL_ATTR_RELEASE_THRESHOLD => pool.release_threshold = value.cast().read()?,
        CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH => pool.allocator.with_usage(|usage| usage.reserved_high = usage.reserved),
        CU_MEMPOOL_ATTR_USED_MEM_HIGH => pool.allocator.with_usage(|usage| usage.used_high = usage.used),
        _ => *pool.reuse.get_mut(reuse_switch(attribute)).ok_or(CUresult::INVALID_VALUE)? = value.cast().read()?,
    }
    Ok(())
}

pub fn cuMemPoolSetAccess(pool: CUmemoryPool, descriptions: Ptr<CUmemAccessDesc>, count: usize) -> Result {
    grant(&state()?.pools.get(pool)?.allocator.grants, descriptions.slice(count)?)
}

pub fn cuMemPoolGetAccess(flags: Ptr<u32>, pool: CUmemoryPool, location: Ptr<CUmemLocation>) -> Result {
    flags.write(state()?.pools.get(pool)?.allocator.grants.get(device_at(location.read()?)?))
}

pub fn cuDeviceGraphMemTrim(device: CUdevice) -> Result {
    state()?.device(device).map(|device| device.graph_allocator.trim())
}

/// The attributes are used, used at most, reserved, and reserved at most.
pub fn cuDeviceGetGraphMemAttribute(device: CUdevice, attribute: u32, value: Ptr<c_void>) -> Result {
    let usage = state()?.device(device)?.graph_allocator.with_usage(|usage| *usage);
    let values = [usage.used, usage.used_high, usage.reserved, usage.reserved_high];
    value.cast().write(*values.get(attribute as usize).ok_or(CUresult::INVALID_VALUE)?)
}

pub fn cuDeviceSetGraphMemAttribute(device: CUdevice, attribute: u32, value: Ptr<c_void>) -> Result {
    valid(value.cast::<u64>().read()? == 0)?;
    state()?.device(device)?.graph_allocator.with_usage(|usage| {
        match attribute {
            1 => usage.used_high = usage.used,
            3 => usage.reserved_high = usage.reserved,
            _ => return Err(CUresult::INVALID_VALUE),
        }
        Ok(())
    })
}

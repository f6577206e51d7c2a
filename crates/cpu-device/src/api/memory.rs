//! Allocating and freeing device, managed, pinned and registered memory.

use crate::context::{Context, current, drain};
use crate::hardware::SETTINGS;
use crate::memory::{self, Allocation, Allocator, Backing, Block, Description, Extent, Grants, Kind, Region};
use crate::prices::Price;
use crate::state::state;
use crate::{Result, valid};
use capsan_cuda_abi::*;
use std::sync::Arc;

pub use cuMemHostRegister_v2 as cuMemHostRegister;

/// The current context, for a call that a capture may forbid.
pub(super) fn current_outside_capture() -> Result<Arc<Context>> {
    let mut state = state()?;
    let context = state.current()?;
    state.refuse_if_unsafe().map(|()| context)
}

/// If memory is short, frees that are still queued get their turn first.
pub(super) fn take(allocator: &Arc<Allocator>, len: usize, context: &Context) -> Result<Extent> {
    allocator.take(len as u64).or_else(|error| {
        if len as u64 > SETTINGS.memory {
            return Err(error);
        }
        drain(context)?;
        state()?.pools.iter().for_each(|(_, pool)| pool.allocator.trim());
        context.device_memory.trim();
        allocator.take(len as u64)
    })
}

fn allocate(address: Ptr<u64>, len: usize, kind: Kind, flags: u32) -> Result {
    let context = current_outside_capture()?;
    valid(len > 0 && !address.is_null())?;
    let _price = Price::of_large(len as u64);
    let allocator = match kind {
        Kind::Managed => &context.managed_memory,
        Kind::Pinned => &context.pinned_memory,
        _ => &context.device_memory,
    };
    let extent = take(allocator, len, &context)?;
    let start = extent.start;
    let description = Description { flags, ..Allocation::new(kind, len as u64, &context).description };
    memory::insert(start, Allocation { description, backing: Backing::Extent(extent) });
    address.write(start)
}

/// Ends an allocation of a kind that `accepts`, once its context's running work has finished.
pub(super) fn free(address: u64, accepts: impl Fn(Kind) -> bool, otherwise: CUresult) -> Result {
    let current = current_outside_capture()?;
    let found = memory::find(address).filter(|(start, found)| *start == address && accepts(found.kind));
    let (_, description) = found.ok_or(otherwise)?;
    let owner = state()?.context(description.context)?;
    drain(&current)?;
    drain(&owner)?;
    if description.kind == Kind::Graph {
        return state()?.graph_memory.remove(&address).map(drop).ok_or(otherwise);
    }
    memory::remove(address, |now| now.id == description.id).map(drop).ok_or(otherwise)
}

pub fn cuMemGetInfo_v2(free: Ptr<usize>, total: Ptr<usize>) -> Result {
    free.write_optional(memory::free_bytes(current()?.device) as usize);
    total.write_optional(SETTINGS.memory as usize);
    Ok(())
}

pub fn cuMemAlloc_v2(address: Ptr<CUdeviceptr>, len: usize) -> Result {
    allocate(address, len, Kind::Device, 0)
}

pub fn cuMemAllocPitch_v2(
    address: Ptr<CUdeviceptr>,
    pitch: Ptr<usize>,
    width: usize,
    height: usize,
    element: u32,
) -> Result {
    valid(matches!(element, 4 | 8 | 16))?;
    let row = width.checked_next_multiple_of(512).ok_or(CUresult::OUT_OF_MEMORY)?;
    pitch.write(row)?;
    cuMemAlloc_v2(address, row.saturating_mul(height))
}

pub fn cuMemAllocManaged(address: Ptr<CUdeviceptr>, len: usize, flags: u32) -> Result {
    valid(matches!(flags, CU_MEM_ATTACH_GLOBAL | CU_MEM_ATTACH_HOST))?;
    allocate(address, len, Kind::Managed, flags)
}

pub fn cuMemFree_v2(address: CUdeviceptr) -> Result {
    if address == 0 {
        return current().map(drop);
    }
    let accepts = |kind| matches!(kind, Kind::Device | Kind::Managed | Kind::Pool(_) | Kind::Graph);
    free(address, accepts, CUresult::INVALID_VALUE)
}

pub fn cuMemAllocHost_v2(pointer: Ptr<*mut c_void>, len: usize) -> Result {
    cuMemHostAlloc(pointer, len, 0)
}

pub fn cuMemHostAlloc(pointer: Ptr<*mut c_void>, len: usize, flags: u32) -> Result {
    valid(flags <= CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_WRITECOMBINED)?;
    if len == 0 {
        return current().and_then(|_| pointer.write(std::ptr::null_mut()));
    }
    allocate(pointer.cast(), len, Kind::Pinned, flags | CU_MEMHOSTALLOC_DEVICEMAP)
}

pub fn cuMemFreeHost(pointer: Ptr<c_void>) -> Result {
    if pointer.is_null() {
        return current().map(drop);
    }
    free(pointer.address(), |kind| kind == Kind::Pinned, CUresult::INVALID_VALUE)
}

pub fn cuMemHostRegister_v2(pointer: Ptr<c_void>, len: usize, flags: u32) -> Result {
    let context = current_outside_capture()?;
    let (start, len) = (pointer.required()?.address(), len as u64);
    valid(len > 0 && flags < 16)?;
    if memory::find(start).is_some_and(|(_, found)| found.kind != Kind::Registered) {
        return Err(CUresult::INVALID_VALUE);
    }
    if memory::overlaps(start, len) {
        return Err(CUresult::HOST_MEMORY_ALREADY_REGISTERED);
    }
    valid(!memory::is_device_visible(start, len)? && memory::is_host_mapped(start, len))?;
    let grants = Grants::everyone(flags & CU_MEMHOSTREGISTER_READ_ONLY == 0);
    let backing = Backing::Region(Region::in_place(Block::registered(start, len), grants));
    let description = Description { flags, ..Allocation::new(Kind::Registered, len, &context).description };
    memory::insert(start, Allocation { description, backing });
    Ok(())
}

pub fn cuMemHostUnregister(pointer: Ptr<c_void>) -> Result {
    free(pointer.required()?.address(), |kind| kind == Kind::Registered, CUresult::HOST_MEMORY_NOT_REGISTERED)
}

fn host_allocation(pointer: Ptr<c_void>) -> Result<Description> {
    current()?;
    let found = memory::find(pointer.address()).map(|(_, description)| description);
    found.filter(|found| found.kind.is_host()).ok_or(CUresult::INVALID_VALUE)
}

pub fn cuMemHostGetDevicePointer_v2(address: Ptr<CUdeviceptr>, pointer: Ptr<c_void>, flags: u32) -> Result {
    valid(flags == 0)?;
    host_allocation(pointer).and_then(|_| address.write(pointer.address()))
}

pub fn cuMemHostGetFlags(flags: Ptr<u32>, pointer: Ptr<c_void>) -> Result {
    flags.write(host_allocation(pointer)?.flags)
}

/// On memory that the program mapped itself, this is the one mapping.
pub fn cuMemGetAddressRange_v2(base: Ptr<CUdeviceptr>, size: Ptr<usize>, address: CUdeviceptr) -> Result {
    current()?;
    let (start, description) = memory::find(address).ok_or(CUresult::NOT_FOUND)?;
    base.write_optional(start);
    size.write_optional(description.len as usize);
    Ok(())
}

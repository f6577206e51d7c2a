//! The stack and the device heap, which twins need more of than their originals. The program sees its own limits.

use std::mem::offset_of;
use std::sync::atomic::{AtomicBool, Ordering};

use capsan_capability::device::{self, MALLOC_GRANULE_SHIFT, MallocEntry};
use capsan_cuda_abi::*;
use parking_lot::Mutex;

use crate::context::{self, Context};
use crate::driver::Status;
use crate::hook::Forward;

/// The limits of one context.
#[derive(Default)]
pub struct Limits {
    /// Each limit that has been raised, with the value that the program believes it has.
    raised: Mutex<Vec<(u32, usize)>>,
    /// The address and length of the array of [`MallocEntry`].
    malloc_map: Mutex<Option<(u64, u64)>>,
    has_malloc_map: AtomicBool,
    leaks_are_reported: AtomicBool,
}

hooks! { call, forward;
    cuCtxSetLimit(limit: u32, value: usize) => set(limit, forward);
    cuCtxGetLimit(value: *mut usize, limit: u32) => forward().map(|()| *value = believed(limit).unwrap_or(*value));
}

/// Raises the stack or heap limit for twins, if that has not been done.
pub fn raise(context: &Context, limit: u32) {
    let mut raised = context.limits.raised.lock();
    if raised.iter().any(|&(other, _)| other == limit) {
        return;
    }
    let _entered = context.enter();
    let Ok(own) = query!(cuCtxGetLimit(limit)) else { return };
    raised.push((limit, own));
    let extra = match limit {
        // Frames of a few dozen bytes grow by a few hundred.
        CU_LIMIT_STACK_SIZE => own.saturating_mul(7).clamp(7 << 10, 64 << 10),
        // Each block gets padding, and freed ones wait in quarantine.
        _ => own.saturating_add(own.saturating_mul(2).min(64 << 20)),
    };
    let mut attempts = std::iter::successors(Some(extra), |extra| (*extra > 1024).then_some(extra / 2));
    attempts.any(|extra| cuda!(cuCtxSetLimit(limit, own.saturating_add(extra))).is_ok());
}

/// Gives a context the map that kernels which call `malloc` need. The heap's size is fixed once one has run.
pub fn prepare_malloc(context: &Context) -> Status {
    if context.limits.has_malloc_map.load(Ordering::Acquire) {
        return Ok(());
    }
    let mut map = context.limits.malloc_map.lock();
    if map.is_none() {
        let _entered = context.enter();
        let heap: usize = query!(cuCtxGetLimit(CU_LIMIT_MALLOC_HEAP_SIZE))?;
        let entries = (heap >> MALLOC_GRANULE_SHIFT).next_power_of_two();
        let bytes = entries * size_of::<MallocEntry>();
        let address = context.allocate(bytes)?;
        cuda!(cuMemsetD8Async(address, 0, bytes, context.side))?;
        context.set_field(offset_of!(device::Context, malloc_mask), entries as u64 - 1)?;
        context.set_field(offset_of!(device::Context, malloc_map), address)?;
        *map = Some((address, entries as u64));
        context.limits.has_malloc_map.store(true, Ordering::Release);
    }
    Ok(())
}

/// The address and length of the context's array of [`MallocEntry`], if a kernel has needed one.
pub fn malloc_map(context: &Context) -> Option<(u64, u64)> {
    context.limits.has_malloc_map.load(Ordering::Acquire).then(|| *context.limits.malloc_map.lock())?
}

/// Whether this is the first time that the context's device heap is searched for leaks.
pub fn claim_leak_check(context: &Context) -> bool {
    !context.limits.leaks_are_reported.swap(true, Ordering::Relaxed)
}

/// The first entry of the block of the device heap that an address is in, or just past.
pub fn malloc_block(context: &Context, address: u64) -> Option<MallocEntry> {
    let (map, entries) = malloc_map(context)?;
    let entry = |address: u64| {
        let index = address >> MALLOC_GRANULE_SHIFT & (entries - 1);
        context.fetch::<MallocEntry>(map + index * size_of::<MallocEntry>() as u64).ok()
    };
    let block = entry(address)?.capability;
    (block.base != 0 && block.covers(address, 0)).then(|| entry(block.base))?
}

fn set(limit: u32, forward: impl Forward) -> Status {
    forward()?;
    if believed(limit).is_some() {
        let context = context::current()?;
        context.limits.raised.lock().retain(|&(other, _)| other != limit);
        raise(&context, limit);
    }
    Ok(())
}

fn believed(limit: u32) -> Option<usize> {
    let context = context::known(query!(cuCtxGetCurrent()).ok()?)?;
    context.limits.raised.lock().iter().find(|&&(other, _)| other == limit).map(|&(_, value)| value)
}

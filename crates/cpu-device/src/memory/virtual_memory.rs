//! Memory that the program reserves, creates and maps for itself. None of it waits for running kernels.

use super::space::{Mapping, Physical, Space, next_epoch, space, space_mut};
use super::{Block, Grants, PAGE, host};
use crate::hardware::SETTINGS;
use crate::{Result, valid};
use capsan_cuda_abi::*;
use std::sync::Arc;

/// Where reservations start to fail with `CAPSAN_CPU_NO_HIGH_ADDRESSES`.
const HIGH: u64 = 1 << 41;

fn whole_pages(start: u64, len: u64) -> Result<u64> {
    valid(len > 0 && start.is_multiple_of(PAGE) && len.is_multiple_of(PAGE))?;
    start.checked_add(len).ok_or(CUresult::INVALID_VALUE)
}

/// The hint is only a hint: if it cannot be met, or the range is a single page, another address comes back.
pub fn reserve(hint: u64, len: u64, alignment: u64) -> Result<u64> {
    whole_pages(hint, len)?;
    valid(alignment == 0 || alignment.is_power_of_two())?;
    if SETTINGS.no_high_addresses && hint + len >= HIGH {
        return Err(CUresult::OUT_OF_MEMORY);
    }
    let start = host::reserve(if len > PAGE { hint } else { 0 }, len, alignment.max(PAGE))?;
    space_mut().reservations.insert(start, len);
    Ok(start)
}

pub fn unreserve(start: u64, len: u64) -> Result {
    let mut space = space_mut();
    valid(space.reservations.get(&start) == Some(&len) && space.mappings.range(start..start + len).next().is_none())?;
    space.reservations.remove(&start);
    // SAFETY: `reserve` made this range, and it has never been accessible.
    unsafe { host::unmap(start, len) };
    Ok(())
}

/// The reservation that holds an address.
pub fn reservation(address: u64) -> Option<(u64, u64)> {
    space().reservation(address)
}

pub fn create(device: usize, len: u64, handle_types: u32) -> Result<u64> {
    whole_pages(0, len)?;
    Ok(retain(Physical::allocate(device, len, handle_types)?))
}

pub fn import(block: Block) -> u64 {
    retain(Physical::uncharged(block, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR))
}

/// Adds a reference to the handle that is mapped at an address.
pub fn retain_at(address: u64) -> Result<u64> {
    let physical = space().explicit_mapping(address)?.physical.clone();
    Ok(retain(physical))
}

fn retain(physical: Arc<Physical>) -> u64 {
    let handle = physical.id;
    space_mut().handles.entry(handle).or_insert((physical, 0)).1 += 1;
    handle
}

/// The memory stays until its last mapping goes too.
pub fn release(handle: u64) -> Result {
    let handles = &mut space_mut().handles;
    let (_, references) = handles.get_mut(&handle).ok_or(CUresult::INVALID_VALUE)?;
    *references -= 1;
    if *references == 0 {
        handles.remove(&handle);
    }
    Ok(())
}

/// A handle's block, device and shareable handle types.
pub fn describe(handle: u64) -> Result<(Arc<Block>, usize, u32)> {
    let physical = space().physical(handle)?;
    Ok((physical.block.clone(), physical.device, physical.handle_types))
}

pub fn map(start: u64, len: u64, offset: u64, handle: u64) -> Result {
    let end = whole_pages(start, len)?;
    let mut space = space_mut();
    let physical = space.physical(handle)?;
    if offset != 0 || len != physical.block.len {
        return Err(CUresult::NOT_SUPPORTED);
    }
    let mut reserved = start;
    while reserved < end {
        reserved = space.reservation(reserved).map(|(start, len)| start + len).ok_or(CUresult::INVALID_VALUE)?;
    }
    valid(space.mapping(start).is_none() && space.mappings.range(start..end).next().is_none())?;
    space.mappings.insert(start, Mapping { len, physical, grants: Arc::default(), explicit: true });
    Ok(())
}

pub fn unmap(start: u64, len: u64) -> Result {
    let mut space = space_mut();
    let starts = space.whole_mappings(start, len)?;
    let _removed: Vec<_> = starts.iter().map(|start| space.mappings.remove(start)).collect();
    drop(space);
    next_epoch();
    Ok(())
}

/// The grants of each mapping in a range, which must be fully mapped.
pub fn grants_in(start: u64, len: u64) -> Result<Vec<Arc<Grants>>> {
    let space = space();
    Ok(space.whole_mappings(start, len)?.iter().map(|start| space.mappings[start].grants.clone()).collect())
}

/// The grants of whatever is mapped at an address.
pub fn grants_at(address: u64) -> Result<Arc<Grants>> {
    space().mapping(address).map(|(_, mapping)| mapping.grants.clone()).ok_or(CUresult::INVALID_VALUE)
}

impl Space {
    pub(super) fn reservation(&self, address: u64) -> Option<(u64, u64)> {
        let (start, len) = self.reservations.range(..=address).next_back()?;
        (address - start < *len).then_some((*start, *len))
    }

    fn physical(&self, handle: u64) -> Result<Arc<Physical>> {
        self.handles.get(&handle).map(|(physical, _)| physical.clone()).ok_or(CUresult::INVALID_VALUE)
    }

    fn explicit_mapping(&self, address: u64) -> Result<&Mapping> {
        let mapping = self.mapping(address).map(|(_, mapping)| mapping);
        mapping.filter(|mapping| mapping.explicit).ok_or(CUresult::INVALID_VALUE)
    }

    /// The starts of the mappings that cover a range exactly.
    fn whole_mappings(&self, start: u64, len: u64) -> Result<Vec<u64>> {
        let end = whole_pages(start, len)?;
        let (mut starts, mut reached) = (Vec::new(), start);
        while reached < end {
            starts.push(reached);
            valid(self.mappings.contains_key(&reached))?;
            reached += self.explicit_mapping(reached)?.len;
        }
        valid(reached == end).map(|()| starts)
    }
}

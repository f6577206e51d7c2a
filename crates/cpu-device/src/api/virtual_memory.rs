//! The virtual memory management calls. They need no context, and are allowed during a capture.

use super::device::checked;
use crate::memory::{Block, Grants, PAGE, virtual_memory};
use crate::state::ready;
use crate::{Result, lacks, valid};
use capsan_cuda_abi::*;
use std::fs::File;
use std::os::fd::{BorrowedFd, IntoRawFd};

pub(super) fn device_at(location: CUmemLocation) -> Result<usize> {
    match location.type_ {
        CU_MEM_LOCATION_TYPE_DEVICE => checked(location.id),
        CU_MEM_LOCATION_TYPE_INVALID => Err(CUresult::INVALID_VALUE),
        _ => lacks("a host location for mapped or pooled memory"),
    }
}

pub(super) fn grant(grants: &Grants, descriptions: &[CUmemAccessDesc]) -> Result {
    let flags = [CU_MEM_ACCESS_FLAGS_PROT_NONE, CU_MEM_ACCESS_FLAGS_PROT_READ, CU_MEM_ACCESS_FLAGS_PROT_READWRITE];
    for description in descriptions {
        valid(flags.contains(&description.flags))?;
        grants.set(device_at(description.location)?, description.flags);
    }
    Ok(())
}

pub fn cuMemGetAllocationGranularity(
    granularity: Ptr<usize>,
    properties: Ptr<CUmemAllocationProp>,
    option: u32,
) -> Result {
    device_at(properties.read()?.location)?;
    valid(option <= CU_MEM_ALLOC_GRANULARITY_RECOMMENDED)?;
    granularity.write(PAGE as usize)
}

pub fn cuMemAddressReserve(
    address: Ptr<CUdeviceptr>,
    len: usize,
    alignment: usize,
    hint: CUdeviceptr,
    flags: u64,
) -> Result {
    ready()?;
    valid(flags == 0)?;
    address.required()?.write(virtual_memory::reserve(hint, len as u64, alignment as u64)?)
}

pub fn cuMemAddressFree(address: CUdeviceptr, len: usize) -> Result {
    ready().and_then(|()| virtual_memory::unreserve(address, len as u64))
}

pub fn cuMemCreate(handle: Ptr<u64>, len: usize, properties: Ptr<CUmemAllocationProp>, flags: u64) -> Result {
    let properties = properties.read()?;
    let device = device_at(properties.location)?;
    valid(flags == 0 && properties.type_ == CU_MEM_ALLOCATION_TYPE_PINNED)?;
    if properties.requestedHandleTypes > CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR {
        return Err(CUresult::NOT_SUPPORTED);
    }
    handle.required()?.write(virtual_memory::create(device, len as u64, properties.requestedHandleTypes)?)
}

pub fn cuMemRelease(handle: u64) -> Result {
    ready().and_then(|()| virtual_memory::release(handle))
}

pub fn cuMemRetainAllocationHandle(handle: Ptr<u64>, address: Ptr<c_void>) -> Result {
    ready()?;
    handle.required()?.write(virtual_memory::retain_at(address.address())?)
}

pub fn cuMemGetAllocationPropertiesFromHandle(properties: Ptr<CUmemAllocationProp>, handle: u64) -> Result {
    ready()?;
    let (_, device, requestedHandleTypes) = virtual_memory::describe(handle)?;
    let (type_, location) = (CU_MEM_ALLOCATION_TYPE_PINNED, CUmemLocation::device(device as CUdevice));
    properties.write(CUmemAllocationProp { type_, requestedHandleTypes, location, ..Default::default() })
}

pub fn cuMemMap(address: CUdeviceptr, len: usize, offset: usize, handle: u64, flags: u64) -> Result {
    ready()?;
    valid(flags == 0)?;
    virtual_memory::map(address, len as u64, offset as u64, handle)
}

pub fn cuMemUnmap(address: CUdeviceptr, len: usize) -> Result {
    ready().and_then(|()| virtual_memory::unmap(address, len as u64))
}

pub fn cuMemSetAccess(address: CUdeviceptr, len: usize, descriptions: Ptr<CUmemAccessDesc>, count: usize) -> Result {
    ready()?;
    valid(count > 0)?;
    let descriptions = descriptions.slice(count)?;
    virtual_memory::grants_in(address, len as u64)?.iter().try_for_each(|grants| grant(grants, descriptions))
}

pub fn cuMemGetAccess(flags: Ptr<u64>, location: Ptr<CUmemLocation>, address: CUdeviceptr) -> Result {
    let device = device_at(location.read()?)?;
    flags.write(virtual_memory::grants_at(address)?.get(device).into())
}

pub fn cuMemExportToShareableHandle(descriptor: Ptr<c_void>, handle: u64, handle_type: u32, flags: u64) -> Result {
    ready()?;
    let (block, _, allowed) = virtual_memory::describe(handle)?;
    valid(flags == 0 && handle_type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && allowed == handle_type)?;
    let file = super::ipc::share(&block)?.try_clone().map_err(|_| CUresult::OPERATING_SYSTEM)?;
    descriptor.required()?.cast().write(file.into_raw_fd())
}

pub fn cuMemImportFromShareableHandle(handle: Ptr<u64>, descriptor: Ptr<c_void>, handle_type: u32) -> Result {
    ready()?;
    let descriptor = descriptor.address() as i32;
    valid(handle_type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && descriptor >= 0)?;
    // SAFETY: the program owns the descriptor for the length of this call.
    let own = unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned();
    let block = Block::import(File::from(own.map_err(|_| CUresult::OPERATING_SYSTEM)?))?;
    handle.required()?.write(virtual_memory::import(block))
}

//! Attributes and occupancy. The `cuFunc` calls refuse a `CUkernel`; the occupancy calls take either.

use super::device::checked;
use super::launch::shape_of;
use crate::code::{Function, LibraryKernel, describe, function_in, set_attribute};
use crate::context::current;
use crate::hardware::{MULTIPROCESSORS, THREADS_PER_MULTIPROCESSOR};
use crate::state::state;
use crate::{Result, valid};
use capsan_cpu_exec::Kernel;
use capsan_cuda_abi::*;
use std::sync::Arc;

fn function(handle: CUfunction) -> Result<Arc<Function>> {
    state()?.functions.get(handle).cloned()
}

fn kernel(handle: CUkernel) -> Result<Arc<LibraryKernel>> {
    state()?.kernels.get(handle).cloned()
}

pub fn cuFuncGetAttribute(value: Ptr<i32>, attribute: u32, handle: CUfunction) -> Result {
    value.write(function(handle)?.attribute(attribute)?)
}

pub fn cuKernelGetAttribute(value: Ptr<i32>, attribute: u32, handle: CUkernel, device: CUdevice) -> Result {
    value.write(kernel(handle)?.attribute(attribute, checked(device)?)?)
}

pub fn cuFuncSetAttribute(handle: CUfunction, attribute: u32, value: i32) -> Result {
    let function = function(handle)?;
    set_attribute(&function.kernel, &function.attributes, attribute, value)
}

pub fn cuKernelSetAttribute(attribute: u32, value: i32, handle: CUkernel, device: CUdevice) -> Result {
    let kernel = kernel(handle)?;
    set_attribute(&kernel.kernel, &kernel.attributes[checked(device)?], attribute, value)
}

pub fn cuFuncSetCacheConfig(handle: CUfunction, config: u32) -> Result {
    function(handle).and_then(|_| valid(config < 4))
}

pub fn cuKernelSetCacheConfig(handle: CUkernel, config: u32, device: CUdevice) -> Result {
    checked(device).and(kernel(handle)).and_then(|_| valid(config < 4))
}

pub fn cuFuncSetSharedMemConfig(handle: CUfunction, config: u32) -> Result {
    function(handle).and_then(|_| valid(config < 3))
}

pub fn cuFuncGetModule(module: Ptr<CUmodule>, handle: CUfunction) -> Result {
    module.write(function(handle)?.module)
}

pub fn cuFuncGetName(name: Ptr<*const c_char>, handle: CUfunction) -> Result {
    name.write(function(handle)?.name.as_ptr())
}

pub fn cuKernelGetName(name: Ptr<*const c_char>, handle: CUkernel) -> Result {
    name.write(kernel(handle)?.name.as_ptr())
}

fn parameter(kernel: &Kernel, index: usize, offset: Ptr<usize>, size: Ptr<usize>) -> Result {
    let parameter = describe(kernel)?.parameters.get(index).ok_or(CUresult::INVALID_VALUE)?;
    size.write_optional(parameter.size as usize);
    offset.write(parameter.offset as usize)
}

pub fn cuFuncGetParamInfo(handle: CUfunction, index: usize, offset: Ptr<usize>, size: Ptr<usize>) -> Result {
    parameter(&function(handle)?.kernel, index, offset, size)
}

pub fn cuKernelGetParamInfo(handle: CUkernel, index: usize, offset: Ptr<usize>, size: Ptr<usize>) -> Result {
    parameter(&kernel(handle)?.kernel, index, offset, size)
}

pub fn cuFuncIsLoaded(loaded: Ptr<u32>, handle: CUfunction) -> Result {
    function(handle).and_then(|_| loaded.write(1))
}

pub fn cuFuncLoad(handle: CUfunction) -> Result {
    function(handle)?.info().map(drop)
}

fn either(handle: CUfunction) -> Result<Arc<Function>> {
    function_in(handle, &current()?)
}

pub fn cuOccupancyMaxActiveBlocksPerMultiprocessor(
    blocks: Ptr<i32>,
    handle: CUfunction,
    threads: i32,
    shared: usize,
) -> Result {
    blocks.write(either(handle)?.resident_blocks(threads.max(0) as u32, shared)? as i32)
}

pub fn cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    blocks: Ptr<i32>,
    handle: CUfunction,
    threads: i32,
    shared: usize,
    _flags: u32,
) -> Result {
    cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks, handle, threads, shared)
}

/// The largest block among those that keep the most threads resident.
pub fn cuOccupancyMaxPotentialBlockSize(
    least_grid: Ptr<i32>,
    block: Ptr<i32>,
    handle: CUfunction,
    shared_for_block: CUoccupancyB2DSize,
    shared: usize,
    limit: i32,
) -> Result {
    let function = either(handle)?;
    valid(limit >= 0)?;
    let allowed = function.attribute(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?;
    let largest = if limit == 0 { allowed } else { limit.min(allowed) } as u32;
    let (mut best_threads, mut best_blocks) = (0, 0);
    for warps in (1..=largest.div_ceil(32)).rev() {
        let threads = largest.min(warps * 32);
        // SAFETY: the program gave this function to be called with a block size.
        let shared = shared_for_block.map_or(shared, |size| unsafe { size(threads as i32) });
        let blocks = function.resident_blocks(threads, shared)?;
        if blocks * threads > best_blocks * best_threads {
            (best_threads, best_blocks) = (threads, blocks);
        }
        if best_blocks * best_threads == THREADS_PER_MULTIPROCESSOR {
            break;
        }
    }
    least_grid.write((best_blocks * MULTIPROCESSORS) as i32)?;
    block.write(best_threads as i32)
}

pub fn cuOccupancyMaxPotentialBlockSizeWithFlags(
    least_grid: Ptr<i32>,
    block: Ptr<i32>,
    handle: CUfunction,
    shared_for_block: CUoccupancyB2DSize,
    shared: usize,
    limit: i32,
    _flags: u32,
) -> Result {
    cuOccupancyMaxPotentialBlockSize(least_grid, block, handle, shared_for_block, shared, limit)
}

pub fn cuOccupancyAvailableDynamicSMemPerBlock(
    shared: Ptr<usize>,
    handle: CUfunction,
    blocks: i32,
    threads: i32,
) -> Result {
    let function = either(handle)?;
    valid(blocks > 0 && threads > 0)?;
    let most = function.attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)? as usize;
    let fits = |bytes: &usize| function.resident_blocks(threads as u32, *bytes).is_ok_and(|fit| fit >= blocks as u32);
    shared.write((0..=most).rev().step_by(128).find(fits).ok_or(CUresult::INVALID_VALUE)?)
}

pub fn cuOccupancyMaxPotentialClusterSize(size: Ptr<i32>, handle: CUfunction, _config: Ptr<CUlaunchConfig>) -> Result {
    let function = either(handle)?;
    let required = function.required_cluster()?.map(|cluster| cluster.iter().product());
    size.write(required.unwrap_or(function.largest_cluster()?) as i32)
}

pub fn cuOccupancyMaxActiveClusters(clusters: Ptr<i32>, handle: CUfunction, config: Ptr<CUlaunchConfig>) -> Result {
    let (function, shape) = (either(handle)?, shape_of(&config.read()?)?);
    let count = |size: [u32; 3]| size.iter().fold(1u32, |product, size| product.saturating_mul(*size));
    let cluster = shape.cluster.or(function.required_cluster()?).map(count).filter(|blocks| *blocks > 0);
    let resident = function.resident_blocks(count(shape.block), shape.dynamic_shared as usize)?;
    clusters.write((resident * MULTIPROCESSORS / cluster.ok_or(CUresult::INVALID_CLUSTER_SIZE)?) as i32)
}

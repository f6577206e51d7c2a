//! Launching kernels.

use crate::Result;
use crate::code::function_in;
use crate::hardware::SETTINGS;
use crate::kernel::{KernelLaunch, Shape};
use crate::state::state;
use crate::work::Work;
use capsan_cuda_abi::*;

type Arguments = Ptr<*mut c_void>;

fn launch(handle: CUfunction, shape: Shape, stream: CUstream, arguments: Arguments, extra: Arguments) -> Result {
    let context = state()?.stream_context(stream)?;
    context.health()?;
    let function = function_in(handle, &context)?;
    if function.context.id != context.id {
        return Err(CUresult::INVALID_HANDLE);
    }
    let work = Work::Kernel(KernelLaunch::new(function, shape, arguments, extra)?);
    let Some(ticket) = state()?.submit(stream, work)? else { return Ok(()) };
    ticket.throttle();
    if SETTINGS.launch_blocking {
        ticket.wait();
        return context.health();
    }
    Ok(())
}

fn attributes<'call>(config: &CUlaunchConfig) -> Result<&'call [CUlaunchAttribute]> {
    // SAFETY: the configuration is the caller's, and says how many attributes it points to.
    unsafe { Ptr::new(config.attrs) }.slice(config.numAttrs as usize)
}

pub(super) fn shape_of(config: &CUlaunchConfig) -> Result<Shape> {
    let mut shape = Shape {
        grid: [config.gridDimX, config.gridDimY, config.gridDimZ],
        block: [config.blockDimX, config.blockDimY, config.blockDimZ],
        dynamic_shared: config.sharedMemBytes,
        ..Shape::default()
    };
    attributes(config)?.iter().for_each(|attribute| shape.apply(attribute.id, attribute.value));
    Ok(shape)
}

pub fn cuLaunchKernel(
    function: CUfunction,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    dynamic_shared: u32,
    stream: CUstream,
    arguments: Arguments,
    extra: Arguments,
) -> Result {
    let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
    launch(function, Shape { grid, block, dynamic_shared, ..Shape::default() }, stream, arguments, extra)
}

pub fn cuLaunchCooperativeKernel(
    function: CUfunction,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    dynamic_shared: u32,
    stream: CUstream,
    arguments: Arguments,
) -> Result {
    let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
    let shape = Shape { grid, block, dynamic_shared, cluster: None, cooperative: true };
    launch(function, shape, stream, arguments, Ptr::NULL)
}

pub fn cuLaunchKernelEx(
    config: Ptr<CUlaunchConfig>,
    function: CUfunction,
    arguments: Arguments,
    extra: Arguments,
) -> Result {
    let config = config.read()?;
    launch(function, shape_of(&config)?, config.hStream, arguments, extra)?;
    // These events may fire early, so the end of the kernel is always a right time for them.
    let with_event = [CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_EVENT, CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT];
    for attribute in attributes(&config)?.iter().filter(|attribute| with_event.contains(&attribute.id)) {
        // SAFETY: both attributes start with their event.
        super::cuEventRecord(unsafe { attribute.value.programmaticEvent }, config.hStream)?;
    }
    Ok(())
}

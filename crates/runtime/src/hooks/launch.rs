//! The calls that launch kernels, and that encode tensor maps for them.

use capsan_capability::tensor::{Dimension, Tensor};
use capsan_cuda_abi::*;

use crate::code::Given;
use crate::driver::{Call, Forward, Status};
use crate::memory::Map;
use crate::submit::{Request, Runtime};

const NOT_INTERLEAVED: u32 = 0;

hooks! { rt, call, forward;
    cuLaunchKernel | cuLaunchKernel_ptsz(
        function: CUfunction, x: u32, y: u32, z: u32, width: u32, height: u32, depth: u32, shared: u32,
        stream: CUstream, parameters: *mut *mut c_void, extra: *mut *mut c_void,
    ) => {
        let config = config([x, y, z], [width, height, depth], shared, stream);
        launch(rt, call, function, config, Given::new(parameters, extra), false, forward)
    };
    cuLaunchCooperativeKernel | cuLaunchCooperativeKernel_ptsz(
        function: CUfunction, x: u32, y: u32, z: u32, width: u32, height: u32, depth: u32, shared: u32,
        stream: CUstream, parameters: *mut *mut c_void,
    ) => {
        let config = config([x, y, z], [width, height, depth], shared, stream);
        launch(rt, call, function, config, Given::new(parameters, std::ptr::null_mut()), true, forward)
    };
    cuLaunchKernelEx | cuLaunchKernelEx_ptsz(
        config: *const CUlaunchConfig, function: CUfunction, parameters: *mut *mut c_void, extra: *mut *mut c_void,
    ) => match config.as_ref() {
        Some(config) => launch(rt, call, function, *config, Given::new(parameters, extra), false, forward),
        None => forward(),
    };
    cuLaunchCooperativeKernelMultiDevice(launches: *mut CUDA_LAUNCH_PARAMS, count: u32, flags: u32)
        => forward().map(|()| std::slice::from_raw_parts(launches, count as usize).iter().for_each(|launch| {
            rt.count_unseen(launch.function, call.stream(launch.hStream), "it spans several devices");
        }));
    // These take their arguments from `cuParamSetv` and its relatives.
    cuLaunch(function: CUfunction) => old_launch(rt, function, CUstream::LEGACY, forward);
    cuLaunchGrid(function: CUfunction, width: i32, height: i32) => old_launch(rt, function, CUstream::LEGACY, forward);
    cuLaunchGridAsync(function: CUfunction, width: i32, height: i32, stream: CUstream)
        => old_launch(rt, function, call.stream(stream), forward);

    cuTensorMapEncodeTiled(
        map: *mut CUtensorMap, kind: u32, rank: u32, base: *mut c_void, sizes: *const u64, strides: *const u64,
        tile: *const u32, steps: *const u32, interleave: u32, swizzle: u32, promotion: u32, fill: u32,
    ) => forward().map(|()| {
        let tensor = tiled(base, kind, interleave, rank, [sizes, strides], [tile, steps]);
        record(rt, map, tensor.unwrap_or(Tensor::unmodelled(base as u64)))
    });
    cuTensorMapEncodeIm2col(
        map: *mut CUtensorMap, kind: u32, rank: u32, base: *mut c_void, sizes: *const u64, strides: *const u64,
        lower: *const i32, upper: *const i32, channels: u32, pixels: u32, steps: *const u32, interleave: u32,
        swizzle: u32, promotion: u32, fill: u32,
    ) => forward().map(|()| {
        let pixel = tiled(base, kind, interleave, rank, [sizes, strides], [[channels, 1, 1, 1, 1].as_ptr(), steps]);
        // The width comes first, as CUTLASS passes it, although `cuda.h` lists the depth first.
        let corners = (0..rank as usize - 2).map(|axis| [*lower.add(axis), *upper.add(axis)]);
        record(rt, map, pixel.and_then(|it| it.im2col(pixels, corners)).unwrap_or(Tensor::unmodelled(base as u64)))
    });
    cuTensorMapEncodeIm2colWide(
        map: *mut CUtensorMap, kind: u32, rank: u32, base: *mut c_void, sizes: *const u64, strides: *const u64,
        lower: i32, upper: i32, channels: u32, pixels: u32, steps: *const u32, interleave: u32, mode: u32,
        swizzle: u32, promotion: u32, fill: u32,
    ) => forward().map(|()| record(rt, map, Tensor::unmodelled(base as u64)));
    cuTensorMapReplaceAddress(map: *mut CUtensorMap, base: *mut c_void) => replace(rt, map, base, forward);
}

/// # Safety
/// The attributes in `config` are as the driver would take them.
unsafe fn launch(
    rt: &'static Runtime,
    call: Call,
    function: CUfunction,
    config: CUlaunchConfig,
    given: Given,
    is_cooperative: bool,
    forward: impl Forward,
) -> Status {
    let attributes = if config.attrs.is_null() { 0 } else { config.numAttrs };
    let config = CUlaunchConfig { hStream: call.stream(config.hStream), numAttrs: attributes, ..config };
    rt.launch(&Request { function, config, given, is_cooperative }, forward)
}

fn old_launch(rt: &'static Runtime, function: CUfunction, stream: CUstream, forward: impl Forward) -> Status {
    forward().map(|()| rt.count_unseen(function, stream, "it was launched by a call from before CUDA 4"))
}

fn config(grid: [u32; 3], block: [u32; 3], shared: u32, stream: CUstream) -> CUlaunchConfig {
    let mut config = CUlaunchConfig { sharedMemBytes: shared, hStream: stream, ..CUlaunchConfig::default() };
    [config.gridDimX, config.gridDimY, config.gridDimZ] = grid;
    [config.blockDimX, config.blockDimY, config.blockDimZ] = block;
    config
}

/// # Safety
/// The driver has just written `map`.
unsafe fn record(rt: &Runtime, map: *mut CUtensorMap, tensor: Tensor) {
    // SAFETY: the caller vouches for it.
    rt.record_tensor(unsafe { &*map.cast() }, tensor);
}

/// # Safety
/// `map` is null or a map.
unsafe fn replace(rt: &Runtime, map: *mut CUtensorMap, base: *mut c_void, forward: impl Forward) -> Status {
    // SAFETY: the caller vouches for it.
    let known = unsafe { map.cast::<Map>().as_ref() }.and_then(|map| rt.tensor_of(map));
    forward()?;
    if let Some(tensor) = known {
        // SAFETY: the driver has just written it.
        unsafe { record(rt, map, Tensor { address: base as u64, ..tensor }) };
    }
    Ok(())
}

/// The size of an element, unless elements are packed or of a type that is new.
fn element_bytes(kind: u32) -> Option<u16> {
    match kind {
        CU_TENSOR_MAP_DATA_TYPE_UINT8 => Some(1),
        CU_TENSOR_MAP_DATA_TYPE_UINT16 | CU_TENSOR_MAP_DATA_TYPE_FLOAT16 | CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 => Some(2),
        CU_TENSOR_MAP_DATA_TYPE_UINT64 | CU_TENSOR_MAP_DATA_TYPE_INT64 | CU_TENSOR_MAP_DATA_TYPE_FLOAT64 => Some(8),
        CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN8B.. => None,
        _ => Some(4),
    }
}

/// The tensor of a map, unless its elements are packed or interleaved.
///
/// # Safety
/// The driver has accepted these arguments.
unsafe fn tiled(
    base: *mut c_void,
    kind: u32,
    interleave: u32,
    rank: u32,
    [sizes, strides]: [*const u64; 2],
    [tile, steps]: [*const u32; 2],
) -> Option<Tensor> {
    let element_bytes = element_bytes(kind).filter(|_| interleave == NOT_INTERLEAVED)?;
    // SAFETY: each array has an entry for each dimension, but `strides` has none for the innermost.
    let dimension = |index: usize| unsafe {
        let stride = index.checked_sub(1).map_or(0, |outer| *strides.add(outer));
        Dimension { size: *sizes.add(index), stride, width: *tile.add(index), step: *steps.add(index) }
    };
    Some(Tensor::tiled(base as u64, element_bytes, (0..rank as usize).map(dimension)))
}

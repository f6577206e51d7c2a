//! Devices, their limits and peers, and the way to the driver's own entry points.

use crate::cuda::Cuda;
use crate::{Result, ask};
use capsan_cuda_abi::*;

/// Set in the flags of every device, since mapping host memory is always allowed.
const MAP_HOST: u32 = 8;

unsafe fn entry_point(
    cuda: Cuda,
    name: *const c_char,
    out: *mut *mut c_void,
    version: u32,
    flags: u64,
    status: *mut u32,
) -> Result {
    let per_thread = u64::from(CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM);
    let flags = if flags == 0 && cuda.per_thread { per_thread } else { flags };
    cuda.cuGetProcAddress_v2(name, out, version as i32, flags, status).ok()
}

unsafe fn flags(cuda: Cuda) -> Result<u32> {
    let device = cuda.device()?;
    ask(|flags| cuda.cuDevicePrimaryCtxGetState(device, flags, &mut 0)).map(|flags| flags | MAP_HOST)
}

exports! {
    cuda needs Driver;
    cudaGetDevice(device: Ptr<CUdevice>) => device.write(cuda.device()?);
    cudaSetDevice(device: CUdevice) => cuda.set_device(device);
    cudaInitDevice(device: CUdevice, device_flags: u32, flags_are_valid: u32) => {
        if flags_are_valid != 0 {
            cuda.cuDevicePrimaryCtxSetFlags_v2(device, device_flags).ok()?;
        }
        cuda.primary(device).map(drop)
    };
    cudaChooseDevice(device: Ptr<CUdevice>, wanted: Ptr<c_void>) => wanted.required().and_then(|_| device.write(0));
    cudaSetValidDevices(devices: Ptr<CUdevice>, count: i32)
        => devices.slice(count.max(0) as usize)?.first().map_or(Ok(()), |first| cuda.set_device(*first));
    cudaGetDeviceFlags(out: Ptr<u32>) => out.write(flags(cuda)?);
    cudaSetDeviceFlags(flags: u32) => cuda.cuDevicePrimaryCtxSetFlags_v2(cuda.device()?, flags);
    cudaDeviceReset() => cuda.reset_device();
    cudaThreadExit() => cuda.reset_device();

    cudaGetDriverEntryPointByVersion | cudaGetDriverEntryPointByVersion_ptsz
        (name: *const c_char, out: *mut *mut c_void, version: u32, flags: u64, status: *mut u32)
        => entry_point(cuda, name, out, version, flags, status);
    cudaRuntimeGetVersion_12(version: Ptr<i32>) => version.write(12090);
    cudaRuntimeGetVersion_13(version: Ptr<i32>) => version.write(13000);
    cudaGetDriverEntryPoint_12 | cudaGetDriverEntryPoint_12_ptsz
        (name: *const c_char, out: *mut *mut c_void, flags: u64, status: *mut u32)
        => entry_point(cuda, name, out, 12000, flags, status);
    cudaGetDriverEntryPoint_13 | cudaGetDriverEntryPoint_13_ptsz
        (name: *const c_char, out: *mut *mut c_void, flags: u64, status: *mut u32)
        => entry_point(cuda, name, out, 13000, flags, status);
}

forwards! {
    Driver;
    cudaDriverGetVersion = cuDriverGetVersion(version: *mut i32);
    cudaLogsRegisterCallback = cuLogsRegisterCallback(callback: *mut c_void, data: *mut c_void, handle: *mut usize);
    cudaLogsUnregisterCallback = cuLogsUnregisterCallback(handle: usize);
    cudaGetDeviceCount = cuDeviceGetCount(count: *mut i32);
    cudaDeviceGetAttribute = cuDeviceGetAttribute(value: *mut i32, attribute: u32, device: CUdevice);
    cudaDeviceGetByPCIBusId = cuDeviceGetByPCIBusId(device: *mut CUdevice, id: *const c_char);
    cudaDeviceGetPCIBusId = cuDeviceGetPCIBusId(id: *mut c_char, capacity: i32, device: CUdevice);
    cudaDeviceCanAccessPeer = cuDeviceCanAccessPeer(can: *mut i32, device: CUdevice, peer: CUdevice);
    cudaDeviceGetP2PAttribute = cuDeviceGetP2PAttribute(value: *mut i32, attribute: u32, from: CUdevice, to: CUdevice);
}

exports! {
    cuda needs Context;
    cudaDeviceSynchronize() => cuda.cuCtxSynchronize_v2(cuda.context()?);
    cudaThreadSynchronize() => cuda.cuCtxSynchronize_v2(cuda.context()?);
    cudaDeviceEnablePeerAccess(peer: CUdevice, flags: u32) => cuda.cuCtxEnablePeerAccess(cuda.primary(peer)?, flags);
    cudaDeviceDisablePeerAccess(peer: CUdevice) => cuda.cuCtxDisablePeerAccess(cuda.primary(peer)?);
}

forwards! {
    Context;
    cudaDeviceSetLimit = cuCtxSetLimit(limit: u32, value: usize);
    cudaThreadSetLimit = cuCtxSetLimit(limit: u32, value: usize);
    cudaDeviceGetLimit = cuCtxGetLimit(value: *mut usize, limit: u32);
    cudaThreadGetLimit = cuCtxGetLimit(value: *mut usize, limit: u32);
    cudaDeviceGetCacheConfig = cuCtxGetCacheConfig(config: *mut u32);
    cudaThreadGetCacheConfig = cuCtxGetCacheConfig(config: *mut u32);
    cudaDeviceSetCacheConfig = cuCtxSetCacheConfig(config: u32);
    cudaThreadSetCacheConfig = cuCtxSetCacheConfig(config: u32);
    cudaDeviceGetSharedMemConfig = cuCtxGetSharedMemConfig(config: *mut u32);
    cudaDeviceSetSharedMemConfig = cuCtxSetSharedMemConfig(config: u32);
    cudaDeviceGetStreamPriorityRange = cuCtxGetStreamPriorityRange(least: *mut i32, greatest: *mut i32);
    cudaCtxResetPersistingL2Cache = cuCtxResetPersistingL2Cache();
    cudaProfilerStart = cuProfilerStart();
    cudaProfilerStop = cuProfilerStop();
}

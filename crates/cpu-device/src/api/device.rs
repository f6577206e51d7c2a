//! Initialisation, entry point lookup and device queries.

use crate::hardware::{self, DRIVER_VERSION, SETTINGS, device_index};
use crate::state::{self, ready};
use crate::{Result, complain, exports, valid};
use capsan_cuda_abi::*;
use std::ffi::CStr;

pub use cuDeviceGetUuid_v2 as cuDeviceGetUuid;

pub fn cuInit(flags: u32) -> Result {
    valid(flags == 0 && SETTINGS.valid)?;
    state::initialise()
}

pub fn cuDriverGetVersion(version: Ptr<i32>) -> Result {
    version.write(DRIVER_VERSION)
}

pub fn cuGetErrorName(error: CUresult, text: Ptr<*const c_char>) -> Result {
    text.write(error.name().map_or(std::ptr::null(), CStr::as_ptr))?;
    valid(error.name().is_some())
}

pub fn cuGetErrorString(error: CUresult, text: Ptr<*const c_char>) -> Result {
    cuGetErrorName(error, text)?;
    error.description().map_or(Ok(()), |description| text.write(description.as_ptr()))
}

pub fn cuGetProcAddress(symbol: Ptr<c_char>, function: Ptr<*mut c_void>, version: i32, flags: u64) -> Result {
    cuGetProcAddress_v2(symbol, function, version, flags, Ptr::NULL)?;
    if function.read()?.is_null() { Err(CUresult::NOT_FOUND) } else { Ok(()) }
}

/// A name that is not found is a success with a null address.
pub fn cuGetProcAddress_v2(
    symbol: Ptr<c_char>,
    function: Ptr<*mut c_void>,
    version: i32,
    flags: u64,
    status: Ptr<u32>,
) -> Result {
    valid(version <= DRIVER_VERSION)?;
    let symbol = symbol.c_str()?.to_string_lossy();
    let per_thread = flags & u64::from(CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) != 0;
    let found = resolve(&symbol, version, per_thread).map(exports::address_of);
    let address = found.unwrap_or_else(|_| super::lacking::address_of(&symbol));
    status.write_optional(found.err().filter(|_| address.is_none()).unwrap_or(CU_GET_PROC_ADDRESS_SUCCESS));
    function.write(address.unwrap_or(std::ptr::null_mut()))
}

pub fn cuGetExportTable(_table: Ptr<*const c_void>, _id: Ptr<CUuuid>) -> Result {
    static EXPLAINED: std::sync::Once = std::sync::Once::new();
    EXPLAINED.call_once(|| {
        complain(
            "the program asked for a private table of NVIDIA's driver (cuGetExportTable), as the static CUDA runtime \
             and libraries such as cuBLAS do. Link with `-cudart shared`, or run it on a GPU",
        );
    });
    Err(CUresult::NOT_SUPPORTED)
}

/// The index of a device, once the driver is initialised.
pub(super) fn checked(device: CUdevice) -> Result<usize> {
    ready().and_then(|()| device_index(device))
}

pub fn cuDeviceGetCount(count: Ptr<i32>) -> Result {
    ready().and_then(|()| count.write(SETTINGS.devices as i32))
}

pub fn cuDeviceGet(device: Ptr<CUdevice>, ordinal: i32) -> Result {
    checked(ordinal).and_then(|_| device.write(ordinal))
}

pub fn cuDeviceGetName(name: Ptr<c_char>, capacity: i32, device: CUdevice) -> Result {
    checked(device)?;
    name.write_text("capsan CPU device", capacity.max(0) as usize).map(drop)
}

pub fn cuDeviceGetUuid_v2(uuid: Ptr<CUuuid>, device: CUdevice) -> Result {
    let mut bytes = *b"capsan-cpu-dev-0";
    bytes[15] += checked(device)? as u8;
    uuid.write(CUuuid { bytes })
}

pub fn cuDeviceTotalMem_v2(bytes: Ptr<usize>, device: CUdevice) -> Result {
    checked(device).and_then(|_| bytes.write(SETTINGS.memory as usize))
}

pub fn cuDeviceGetAttribute(value: Ptr<i32>, attribute: u32, device: CUdevice) -> Result {
    value.write(hardware::attribute(attribute, checked(device)?)? as i32)
}

pub fn cuDeviceComputeCapability(major: Ptr<i32>, minor: Ptr<i32>, device: CUdevice) -> Result {
    cuDeviceGetAttribute(major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)?;
    cuDeviceGetAttribute(minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
}

fn bus_id(device: usize) -> String {
    format!("0000:{:02x}:00.0", device + 1)
}

pub fn cuDeviceGetPCIBusId(text: Ptr<c_char>, capacity: i32, device: CUdevice) -> Result {
    text.write_text(&bus_id(checked(device)?), capacity.max(0) as usize).map(drop)
}

pub fn cuDeviceGetByPCIBusId(device: Ptr<CUdevice>, text: Ptr<c_char>) -> Result {
    ready()?;
    let wanted = text.c_str()?.to_bytes();
    let found = (0..SETTINGS.devices).find(|device| bus_id(*device).as_bytes() == wanted);
    device.write(found.ok_or(CUresult::INVALID_DEVICE)? as CUdevice)
}

pub fn cuDeviceCanAccessPeer(can: Ptr<i32>, device: CUdevice, peer: CUdevice) -> Result {
    can.write((checked(device)? != checked(peer)?).into())
}

pub fn cuDeviceGetP2PAttribute(value: Ptr<i32>, attribute: u32, source: CUdevice, destination: CUdevice) -> Result {
    if checked(source)? == checked(destination)? {
        return Err(CUresult::INVALID_DEVICE);
    }
    // Performance rank, access, native atomics, access to arrays, only some atomics.
    let values = [0, 1, 1, 0, 0];
    value.write(*values.get((attribute as usize).wrapping_sub(1)).ok_or(CUresult::INVALID_VALUE)?)
}

/// The log stays empty, since what the device has to say goes to standard error.
pub fn cuLogsRegisterCallback(callback: Ptr<c_void>, _data: Ptr<c_void>, handle: Ptr<usize>) -> Result {
    callback.required().map(|callback| handle.write_optional(callback.raw() as usize))
}

pub fn cuLogsUnregisterCallback(handle: usize) -> Result {
    valid(handle != 0)
}

pub fn cuProfilerStart() -> Result {
    crate::context::current().map(drop)
}

pub use cuProfilerStart as cuProfilerStop;

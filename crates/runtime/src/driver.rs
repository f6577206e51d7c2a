//! The real driver.

use std::ffi::{CStr, CString};
use std::sync::LazyLock;

use capsan_cuda_abi::*;

/// What a call of the driver comes to.
pub type Status<T = ()> = Result<T, CUresult>;

/// Calls the driver on capsan's own account, and gives a [`Status`].
///
/// Pass only handles that the driver issued, plain values, and pointers to capsan's own memory of the size that
/// `cuda.h` asks for. A call that passes on the program's pointers is made in an `unsafe` block that says so.
macro_rules! cuda {
    ($name:ident($($argument:expr),* $(,)?)) => {{
        // SAFETY: the arguments are as the macro's documentation demands.
        #[allow(unused_unsafe)]
        unsafe { $crate::driver::real().$name($($argument),*) }.ok()
    }};
}

/// Like [`cuda`], for a call that stores its result through its first argument.
macro_rules! query {
    ($name:ident($($argument:expr),* $(,)?)) => {{
        let mut result = Default::default();
        cuda!($name(&raw mut result, $($argument),*)).map(|()| result)
    }};
}

/// The entry points of the driver behind this library.
pub fn real() -> &'static Driver {
    // SAFETY: the driver stays loaded, and its symbols are the driver API.
    static DRIVER: LazyLock<Driver> = LazyLock::new(|| unsafe { Driver::load(look_up) });
    &DRIVER
}

/// The address of one of the driver's symbols.
pub fn symbol(name: &str) -> Option<usize> {
    Some(look_up(&CString::new(name).ok()?) as usize).filter(|&address| address != 0)
}

/// Whether the driver is capsan's own.
pub fn is_cpu_device() -> bool {
    symbol("capsanCpuDeviceInstructions").is_some()
}

/// Every device that the process can see.
pub fn devices() -> std::ops::Range<CUdevice> {
    0..query!(cuDeviceGetCount()).unwrap_or(0)
}

/// The compute capability of a device.
pub fn arch(device: CUdevice) -> capsan_image::Arch {
    let part = |attribute| query!(cuDeviceGetAttribute(attribute, device)).unwrap_or(0).cast_unsigned();
    let major = part(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
    capsan_image::Arch(major * 10 + part(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR))
}

/// The list that a call gives when it is asked first for the count and then for the items.
pub fn list<T: Clone + Default>(mut ask: impl FnMut(*mut T, &mut usize) -> Status) -> Status<Vec<T>> {
    let mut count = 0;
    ask(std::ptr::null_mut(), &mut count)?;
    let mut items = vec![T::default(); count];
    if count > 0 {
        ask(items.as_mut_ptr(), &mut count)?;
    }
    Ok(items)
}

fn look_up(name: &CStr) -> *mut c_void {
    // SAFETY: this library depends on that one, so it is loaded already.
    static LIBRARY: LazyLock<usize> =
        LazyLock::new(
            || unsafe { libc::dlopen(c"libcapsan-driver.so".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) } as usize
        );
    if *LIBRARY == 0 {
        return std::ptr::null_mut();
    }
    // SAFETY: the handle is open. An older driver lacks some names, and the program must not find that error.
    unsafe {
        let address = libc::dlsym(*LIBRARY as *mut c_void, name.as_ptr());
        libc::dlerror();
        address
    }
}

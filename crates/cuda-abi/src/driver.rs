//! What is generated from the table: function pointers into a driver, and the rule that `cuGetProcAddress` follows.

use crate::*;
use std::ffi::CStr;

/// One exported name.
#[derive(Clone, Copy, Debug)]
pub struct EntryPoint {
    /// The name with its suffixes, such as `cuMemcpyHtoD_v2`.
    pub name: &'static str,
    /// The `_ptds` or `_ptsz` form, if there is one.
    pub per_thread: Option<&'static str>,
    /// The lowest `cudaVersion` for which `cuGetProcAddress` gives this form.
    pub version: i32,
}

impl EntryPoint {
    /// The name that `cuGetProcAddress` takes: no `_v2`.
    pub fn base_name(&self) -> &'static str {
        self.name.split_once('_').map_or(self.name, |(base, _)| base)
    }
}

/// The exported name that `cuGetProcAddress` picks, or the `CU_GET_PROC_ADDRESS_*` reason for there being none.
pub fn resolve(base_name: &str, version: i32, per_thread: bool) -> Result<&'static str, u32> {
    let mut forms = ENTRY_POINTS
        .iter()
        .filter(|entry| entry.name.starts_with(base_name) && entry.base_name() == base_name)
        .peekable();
    forms.peek().ok_or(CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND)?;
    let newest = forms.rfind(|entry| entry.version <= version).ok_or(CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT)?;
    Ok(newest.per_thread.filter(|_| per_thread).unwrap_or(newest.name))
}

macro_rules! first {
    ($first:expr $(, $rest:expr)?) => {
        $first
    };
}

macro_rules! declare_driver {
    ($($name:ident $(| $per_thread:ident)? @ $version:literal $arguments:tt;)*) => {
        /// Every entry point, oldest form first.
        pub static ENTRY_POINTS: &[EntryPoint] = &[$(EntryPoint {
            name: stringify!($name),
            per_thread: first!($(Some(stringify!($per_thread)),)? None),
            version: $version,
        }),*];

        declare_pointers!($($name $arguments $($per_thread $arguments)?)*);
    };
}

macro_rules! declare_pointers {
    ($($name:ident ($($argument:ident: $type:ty),*))*) => {
        /// A driver's entry points. A field is `None` if the driver lacks that name.
        ///
        /// The method of the same name calls it, or returns `NOT_SUPPORTED`. Each has the safety contract that
        /// `cuda.h` gives it.
        #[repr(C)]
        pub struct Driver {
            $(pub $name: Option<unsafe extern "C" fn($($type),*) -> CUresult>,)*
        }

        const FIELD_NAMES: &[&str] = &[$(concat!(stringify!($name), "\0")),*];

        #[allow(clippy::missing_safety_doc, clippy::too_many_arguments)]
        impl Driver {$(
            #[inline]
            pub unsafe fn $name(&self, $($argument: $type),*) -> CUresult {
                let Some(entry_point) = self.$name else { return CUresult::NOT_SUPPORTED };
                // SAFETY: the caller keeps the entry point's contract.
                unsafe { entry_point($($argument),*) }
            }
        )*}
    };
}

crate::entry_points!(declare_driver);

impl Driver {
    /// Asks `lookup` for each exported name. It returns null for a name that is missing.
    ///
    /// # Safety
    /// Every other address that `lookup` returns is the entry point of that name, and stays loaded.
    pub unsafe fn load(mut lookup: impl FnMut(&'static CStr) -> *mut c_void) -> Self {
        let addresses: [*mut c_void; FIELD_NAMES.len()] = std::array::from_fn(|index| {
            CStr::from_bytes_with_nul(FIELD_NAMES[index].as_bytes()).map_or(std::ptr::null_mut(), &mut lookup)
        });
        // SAFETY: the struct is one optional function pointer per name, in the same order.
        unsafe { std::mem::transmute(addresses) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_picks_the_newest_form_that_it_knows() {
        assert_eq!(resolve("cuGraphAddKernelNode", 11080, false), Ok("cuGraphAddKernelNode"));
        assert_eq!(resolve("cuGraphAddKernelNode", 12000, false), Ok("cuGraphAddKernelNode_v2"));
        assert_eq!(resolve("cuMemcpyHtoD", 13000, true), Ok("cuMemcpyHtoD_v2_ptds"));
        assert_eq!(resolve("cuMemAlloc", 13000, true), Ok("cuMemAlloc_v2"));
        assert_eq!(resolve("cuLaunchKernelEx", 11000, false), Err(CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT));
        assert_eq!(resolve("cuMemAlloc_v2", 13000, false), Err(CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND));
    }

    #[test]
    fn a_loaded_name_is_called_and_a_missing_one_is_not_supported() {
        extern "C" fn init(flags: u32) -> CUresult {
            CUresult(flags)
        }
        // SAFETY: `init` has the signature of `cuInit`, and neither call touches memory.
        unsafe {
            let driver =
                Driver::load(|name| if name == c"cuInit" { init as *mut c_void } else { std::ptr::null_mut() });
            assert_eq!(driver.cuInit(100), CUresult::NO_DEVICE);
            assert_eq!(driver.cuCtxSynchronize(), CUresult::NOT_SUPPORTED);
        }
    }
}

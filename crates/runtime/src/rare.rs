//! Calls whose arguments capsan never reads, but which it must not let pass unseen.

use capsan_cuda_abi::*;
use capsan_events::Event;

use crate::driver::{self, Status};
use crate::hook::{self, Hook};
use crate::{launch, memory, process, report};

/// Exports entry points that the table of the driver API leaves out. Each handler is given the program's call.
macro_rules! rare_hooks {
    ($($name:ident($($argument:ident: $type:ty),*) => $handler:expr;)*) => {
        $(
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($argument: $type),*) -> CUresult {
                let Some(real) = driver::symbol(stringify!($name)) else { return CUresult::NOT_SUPPORTED };
                // SAFETY: this is the driver's function of the same name, with the program's own arguments.
                let forward = || unsafe {
                    std::mem::transmute::<usize, unsafe extern "C" fn($($type),*) -> CUresult>(real)($($argument),*).ok()
                };
                if process::is_checking() { hook::barrier(|| $handler(&forward)) } else { forward().into() }
            }
        )*

        /// This module's entry points.
        pub const HOOKS: &[Hook] = &[$(|_| Some((driver::symbol(stringify!($name))?, $name as *const () as usize))),*];
    };
}

rare_hooks! {
    cuArrayCreate_v2(array: *mut c_void, shape: *const c_void) => memory::with_room;
    cuArray3DCreate_v2(array: *mut c_void, shape: *const c_void) => memory::with_room;
    cuMipmappedArrayCreate(array: *mut c_void, shape: *const c_void, levels: u32) => memory::with_room;
    cuLaunch(function: CUfunction) => |forward| old_launch(function, CUstream::NULL, forward);
    cuLaunchGrid(function: CUfunction, width: i32, height: i32) => |forward| old_launch(function, CUstream::NULL, forward);
    cuLaunchGridAsync(function: CUfunction, width: i32, height: i32, stream: CUstream)
        => |forward| old_launch(function, stream, forward);
}

/// A program that the CPU device turns away here goes on to launch nothing, and that must not pass for a clean run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuGetExportTable(table: *mut *const c_void, id: *const CUuuid) -> CUresult {
    // SAFETY: these are the program's own arguments.
    let status = unsafe { driver::real().cuGetExportTable(table, id) };
    if !status.is_ok() && driver::is_cpu_device() {
        let _ = hook::barrier(|| {
            process::start();
            if process::is_checking() {
                let cause = "a process links the CUDA runtime statically or uses a closed NVIDIA library, which the \
                             CPU device cannot run; link with -cudart shared";
                report::send(Event::InternalError(cause.to_owned()));
            }
            Ok(())
        });
    }
    status
}

/// These take their arguments from `cuParamSetv` and its relatives.
fn old_launch(function: CUfunction, stream: CUstream, forward: &dyn Fn() -> Status) -> Status {
    let stream = if stream.is_null() { CUstream::LEGACY } else { stream };
    forward().inspect(|()| launch::count_unseen(function, stream, "it was launched by a call from before CUDA 4"))
}

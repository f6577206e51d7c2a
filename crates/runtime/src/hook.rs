//! How a call gets from the program to a handler: by an exported name, or through `cuGetProcAddress`.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;
use std::thread::LocalKey;

use capsan_cuda_abi::*;
use rustc_hash::FxHashMap;

use crate::driver::{Status, real};
use crate::rare::cuGetExportTable;
use crate::{code, faults, graph, launch, lifecycle, limits, memory, process, rare, wait};

/// Exports entry points, and lists them in `HOOKS`.
///
/// The two names before the rows are bound in each handler: the [`Call`], and a closure that makes the program's call
/// as it was. A handler may rely on all that `cuda.h` demands of the caller, and so runs in an `unsafe` block. It
/// gives a [`Status`]. A second name after `|` is the form for per-thread default streams.
macro_rules! hooks {
    ($call:ident, $forward:ident; $($name:ident $(| $per_thread:ident)? ($($arguments:tt)*) => $handler:expr;)*) => {
        $(hooks!(@row $call $forward $name [$($per_thread)?] ($($arguments)*) $handler);)*

        pub(crate) const HOOKS: &[$crate::hook::Hook] = &[$(hooks!(@entry $name), $(hooks!(@entry $per_thread),)?)*];
    };
    (@row $call:ident $forward:ident $name:ident [$($per_thread:ident)?] $arguments:tt $handler:expr) => {
        hooks!(@export $call $forward false $name $arguments $handler);
        $(hooks!(@export $call $forward true $per_thread $arguments $handler);)?
    };
    (@entry $name:ident) => {
        |driver| driver.$name.map(|real| (real as usize, $name as *const () as usize))
    };
    (@export $call:ident $forward:ident $per_thread:literal $name:ident ($($argument:ident: $type:ty),* $(,)?)
        $handler:expr) => {
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, unused_variables, clippy::too_many_arguments)]
        unsafe extern "C" fn $name($($argument: $type),*) -> CUresult {
            // SAFETY: these are the program's own arguments.
            let pass_on = || unsafe { $crate::driver::real().$name($($argument),*) }.ok();
            if !$crate::process::is_checking() {
                return pass_on().into();
            }
            $crate::heap::pause_for_sweep();
            let $call = $crate::hook::Call { name: stringify!($name), per_thread: $per_thread };
            let $forward = || $crate::memory::with_room(pass_on);
            // SAFETY: the program keeps the entry point's contract.
            $crate::hook::barrier(|| unsafe { $handler })
        }
    };
}

/// A program that asks for a later version of the API may mean a form of a call that capsan does not know.
const NEWEST_VERSION: i32 = 13000;

/// The address of one of a driver's entry points, and of the function that stands in for it.
pub type Hook = fn(&Driver) -> Option<(usize, usize)>;

/// Makes the program's call as it was.
pub trait Forward: Fn() -> Status {}

impl<F: Fn() -> Status> Forward for F {}

/// The entry point that the program called.
#[derive(Clone, Copy)]
pub struct Call {
    /// Its exported name.
    pub name: &'static str,
    /// Whether a null stream means the calling thread's default stream.
    pub per_thread: bool,
}

impl Call {
    /// A stream argument in the form that means the same to every entry point.
    pub fn stream(self, stream: CUstream) -> CUstream {
        match stream {
            CUstream::NULL if self.per_thread => CUstream::PER_THREAD,
            CUstream::NULL => CUstream::LEGACY,
            _ => stream,
        }
    }
}

/// Runs a handler. A panic, which the panic hook has reported, becomes an error of the call.
pub fn barrier(handler: impl FnOnce() -> Status) -> CUresult {
    let outcome = catch_unwind(AssertUnwindSafe(|| handler().inspect_err(|&error| faults::notice(error))));
    outcome.map_or(CUresult::UNKNOWN, CUresult::from)
}

/// Lends a thread's own value. A program may call CUDA after its thread-locals are gone, and then gets a fresh one.
pub fn with_local<T: Default, R>(key: &'static LocalKey<RefCell<T>>, action: impl FnOnce(&mut T) -> R) -> R {
    let mut waiting = Some(action);
    let lent = key.try_with(|cell| {
        let mut value = cell.try_borrow_mut().ok()?;
        waiting.take().map(|action| action(&mut value))
    });
    match (lent, waiting) {
        (Ok(Some(result)), _) => result,
        (_, Some(action)) => action(&mut T::default()),
        (_, None) => unreachable!("an action that ran gave a result"),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuInit(flags: u32) -> CUresult {
    barrier(|| cuda!(cuInit(flags)).inspect(|()| process::start()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetProcAddress(
    name: *const c_char,
    found: *mut *mut c_void,
    version: i32,
    flags: u64,
) -> CUresult {
    // SAFETY: these are the program's own arguments.
    unsafe { replace(real().cuGetProcAddress(name, found, version, flags), found, (name, version, flags)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetProcAddress_v2(
    name: *const c_char,
    found: *mut *mut c_void,
    version: i32,
    flags: u64,
    status: *mut u32,
) -> CUresult {
    // SAFETY: these are the program's own arguments.
    unsafe { replace(real().cuGetProcAddress_v2(name, found, version, flags, status), found, (name, version, flags)) }
}

/// Goes by the address that the driver chose, which tells the `_v2` and `_ptsz` forms apart as the driver does.
///
/// A library between capsan and the driver may export other addresses than it gives here. Then the name decides.
unsafe fn replace(
    status: CUresult,
    found: *mut *mut c_void,
    (name, version, flags): (*const c_char, i32, u64),
) -> CUresult {
    static STAND_INS: LazyLock<FxHashMap<usize, usize>> = LazyLock::new(|| {
        let own: &[Hook] =
            &[hooks!(@entry cuInit), hooks!(@entry cuGetProcAddress), hooks!(@entry cuGetProcAddress_v2)];
        // NVIDIA's runtime must get that driver's own `cuGetExportTable`.
        let refusals: &[Hook] = if crate::driver::is_cpu_device() { &[hooks!(@entry cuGetExportTable)] } else { &[] };
        let lists = [own, refusals, rare::HOOKS, lifecycle::HOOKS, limits::HOOKS, wait::HOOKS, graph::HOOKS];
        let hooks = lists.iter().chain(code::HOOKS).chain(launch::ALL_HOOKS).chain(memory::HOOKS).copied().flatten();
        hooks.filter_map(|hook| hook(real())).collect()
    });
    if !status.is_ok() {
        return status;
    }
    // SAFETY: the driver has just written there.
    if let Some(found) = unsafe { found.as_mut() } {
        let by_name = || {
            // SAFETY: the driver has just read the name.
            let name = unsafe { std::ffi::CStr::from_ptr(name) }.to_str().ok().filter(|_| version <= NEWEST_VERSION)?;
            let per_thread = flags & u64::from(CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) != 0;
            STAND_INS.get(&crate::driver::symbol(resolve(name, version, per_thread).ok()?)?)
        };
        if !found.is_null()
            && let Some(&ours) = STAND_INS.get(&(*found as usize)).or_else(by_name)
        {
            *found = ours as *mut c_void;
        }
    }
    status
}

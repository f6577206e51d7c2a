//! PyTorch's caching allocator, which keeps working as it is.
//!
//! - It reports each block to the profiler, under its own lock, through a function that this library interposes.
//! - That report is rounded up, so `allocate` is wrapped in the allocator's vtable to learn the size that was asked.
//! - Reuse is delayed by the allocator's own means. Each tensor is recorded as used by a stream of ours, so a freed
//!   block waits for an event there, and we say that the event is pending while the block is within the quarantine
//!   budget. When memory runs short, or on `empty_cache`, the allocator waits for those events, which returns at once.
//!
//! Functions are found by their mangled names, so one whose signature has changed is missing rather than misused.

use crate::{End, Ledger, Part, blocks, enter};
use capsan_cuda_abi::{CUevent, CUresult, CUstream, c_char, c_void};
use object::{Object, ObjectSymbol};
use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::cell::Cell;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

const REPORT: &CStr = c"_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE";
const ALLOCATOR: &CStr = c"_ZN3c104cuda20CUDACachingAllocator9allocatorE";
const CURRENT_STREAM: &CStr = c"_ZN3c104cuda20getCurrentCUDAStreamEa";
const EXTERNAL_STREAM: &CStr = c"_ZN3c104cuda21getStreamFromExternalEP11CUstream_sta";
const STREAM_HANDLE: &CStr = c"_ZNK3c104cuda10CUDAStream6streamEv";
/// Not exported, so it is looked up in the file's own symbol table.
const RECORD_STREAM: &str =
    "_ZN3c104cuda20CUDACachingAllocator6Native22NativeCachingAllocator12recordStreamERKNS_7DataPtrENS0_10CUDAStreamE";

const CALL: &str = "PyTorch's allocator";
const CUDA: i8 = 1;
/// `allocate` is the first virtual function of `c10::Allocator`, after the two destructors.
const ALLOCATE_SLOT: usize = 2;
/// More than the allocator has.
const SLOTS: usize = 128;
/// What a small block counts for in the quarantine, since each one there holds an event.
const LEAST_CHARGE: u64 = 64 << 10;
const MOST_DEVICES: usize = 64;

/// `c10::Device`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Device {
    kind: i8,
    index: i8,
}

/// `c10::cuda::CUDAStream`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Stream {
    device: Device,
    id: i64,
}

/// `c10::DataPtr`. It can be moved by copying its bytes.
#[repr(C)]
struct DataPtr {
    data: u64,
    context_and_deleter: [usize; 2],
    device: Device,
}

type Report = unsafe extern "C-unwind" fn(u64, i64, usize, usize, Device);
type Allocate = unsafe extern "C-unwind" fn(*mut c_void, usize) -> DataPtr;
type RecordStream = unsafe extern "C-unwind" fn(*mut c_void, &DataPtr, Stream);

struct Library {
    allocate: Allocate,
    current_stream: unsafe extern "C-unwind" fn(i8) -> Stream,
    stream_handle: unsafe extern "C-unwind" fn(&Stream) -> CUstream,
    external_stream: unsafe extern "C-unwind" fn(CUstream, i8) -> Stream,
    record_stream: Option<RecordStream>,
}

/// `None` once the library has been seen and found not to fit.
static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
/// Our stream on each device.
static STREAMS: [AtomicUsize; MOST_DEVICES] = [const { AtomicUsize::new(0) }; MOST_DEVICES];
/// How much has been freed so far, and for each pending event how much had been when it was recorded.
static FREED: AtomicU64 = AtomicU64::new(0);
static PENDING: Mutex<FxHashMap<CUevent, u64>> = Mutex::new(FxHashMap::with_hasher(FxBuildHasher));

thread_local! {
    /// The size that the `allocate` under way was asked for, until its block is reported.
    static ASKED: Cell<Option<u64>> = const { Cell::new(None) };
}

/// Whether the record of an event is one that stands for a quarantined block, and so need not reach the driver.
pub fn takes_record(event: CUevent, stream: CUstream) -> bool {
    if LIBRARY.get().is_none() {
        return false;
    }
    let ours = !stream.is_null() && STREAMS.iter().any(|ours| ours.load(Ordering::Relaxed) == stream.0);
    let mut pending = PENDING.lock();
    if ours {
        pending.insert(event, FREED.load(Ordering::Relaxed))
    } else {
        pending.remove(&event)
    };
    ours
}

/// The answer to a query, if the event stands for a quarantined block. It is ready once the block may be reused.
pub fn answer_query(event: CUevent) -> Option<Result<(), CUresult>> {
    let recorded_at = LIBRARY.get().and_then(|_| PENDING.lock().get(&event).copied())?;
    let held = enter(|ledger| FREED.load(Ordering::Relaxed) - recorded_at < ledger.quarantine_budget());
    Some(if held { Err(CUresult::NOT_READY) } else { Ok(()) })
}

/// An event is gone, and its handle may come back as another.
pub fn forget_event(event: CUevent) {
    if LIBRARY.get().is_some() {
        PENDING.lock().remove(&event);
    }
}

/// Wraps the allocator, if PyTorch is loaded.
pub(crate) fn attach(ledger: &dyn Ledger) {
    library(ledger);
}

fn library(ledger: &dyn Ledger) -> Option<&'static Library> {
    if let Some(known) = LIBRARY.get() {
        return known.as_ref();
    }
    let handle = loaded(c"libc10_cuda.so")?;
    // SAFETY: the handle is that of PyTorch's library.
    let fit = || unsafe { Library::wrap(handle) }.inspect_err(|reason| ledger.not_hooked("PyTorch", reason));
    LIBRARY.get_or_init(|| fit().ok().flatten()).as_ref()
}

#[unsafe(export_name = "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE")]
unsafe extern "C-unwind" fn report(base: u64, change: i64, allocated: usize, reserved: usize, device: Device) {
    static NEXT: OnceLock<Option<Report>> = OnceLock::new();
    if device.kind == CUDA {
        enter(|ledger| library(ledger).map(|library| library.note(ledger, base, change, device)));
    }
    // SAFETY: the name gives the function's type, and these are its caller's arguments.
    unsafe {
        let next = NEXT.get_or_init(|| symbol(loaded(c"libc10.so").unwrap_or(libc::RTLD_NEXT), REPORT).ok());
        next.inspect(|next| next(base, change, allocated, reserved, device));
    }
}

/// Stands in the allocator's vtable. An out-of-memory exception passes through it.
unsafe extern "C-unwind" fn allocate(allocator: *mut c_void, size: usize) -> DataPtr {
    struct Asking;
    impl Drop for Asking {
        fn drop(&mut self) {
            ASKED.set(None);
        }
    }
    let library = LIBRARY.wait().as_ref().expect("the vtable is replaced only once all has been found");
    let _asking = Asking;
    ASKED.set(Some(size as u64));
    // SAFETY: these are the caller's arguments, for the function that it meant to call.
    let block = unsafe { (library.allocate)(allocator, size) };
    if block.data != 0 && ASKED.get().is_none() {
        // SAFETY: the block is this allocator's.
        unsafe { library.delay_reuse(allocator, &block) };
    } else if block.data != 0 && std::env::var_os("PYTORCH_NO_CUDA_MEMORY_CACHING").is_none() {
        enter(|ledger| ledger.not_hooked("PyTorch", "this version does not report its blocks to the profiler"));
    }
    block
}

impl Library {
    /// `None` if the allocator takes each block from the driver, and so needs no hook.
    unsafe fn wrap(handle: *mut c_void) -> Result<Option<Self>, String> {
        // SAFETY: each name gives its symbol's type. The allocator is a C++ object, so it starts with the address of a
        // vtable, which follows the offset and type information of its class, and has other data after it.
        unsafe {
            // An executable that names the variable has the copy that counts.
            let variable: Result<*const _, _> =
                symbol(libc::RTLD_DEFAULT, ALLOCATOR).or_else(|_| symbol(handle, ALLOCATOR));
            let allocator: *mut *const usize = *variable?;
            let vtable = *allocator.as_ref().ok_or("it has no allocator yet")?;
            let class = CStr::from_ptr(*(*vtable.sub(1) as *const *const c_char).add(1)).to_string_lossy();
            if class.contains("CudaMallocAsync") {
                return Ok(None);
            }
            if !class.contains("NativeCachingAllocator") {
                return Err("the program has replaced the caching allocator".into());
            }
            let library = Self {
                allocate: std::mem::transmute::<usize, Allocate>(*vtable.add(ALLOCATE_SLOT)),
                current_stream: symbol(handle, CURRENT_STREAM)?,
                stream_handle: symbol(handle, STREAM_HANDLE)?,
                external_stream: symbol(handle, EXTERNAL_STREAM)?,
                record_stream: private_symbol(vtable.cast(), RECORD_STREAM)
                    .map(|address| std::mem::transmute::<usize, RecordStream>(address)),
            };
            let copy = std::slice::from_raw_parts(vtable.sub(2), 2 + SLOTS).to_vec().leak();
            copy[2 + ALLOCATE_SLOT] = allocate as *const () as usize;
            AtomicUsize::from_ptr(allocator.cast()).store(copy[2..].as_ptr() as usize, Ordering::Release);
            Ok(Some(library))
        }
    }

    fn note(&self, ledger: &dyn Ledger, base: u64, change: i64, device: Device) {
        if change < 0 {
            FREED.fetch_add(change.unsigned_abs().max(LEAST_CHARGE), Ordering::Relaxed);
            return blocks::freed(ledger, CALL, base, End::Freed);
        }
        // A block that `allocate` did not ask for, such as a library's workspace, has its rounded size.
        let size = ASKED.take().unwrap_or(change.unsigned_abs());
        blocks::allocated(ledger, CALL, Part::Block, base, size, self.stream(device));
    }

    fn stream(&self, device: Device) -> CUstream {
        // SAFETY: the device is one that the allocator has just used.
        let stream = unsafe { (self.stream_handle)(&(self.current_stream)(device.index)) };
        if stream.is_null() { CUstream::LEGACY } else { stream }
    }

    /// Only on the default stream: blocks of other streams may be in a graph's pool, where PyTorch allows no events.
    unsafe fn delay_reuse(&self, allocator: *mut c_void, block: &DataPtr) {
        let (Some(record_stream), Some(ours)) = (self.record_stream, STREAMS.get(block.device.index as usize)) else {
            return;
        };
        if self.stream(block.device) != CUstream::LEGACY {
            return;
        }
        if ours.load(Ordering::Relaxed) == 0 {
            let Some(stream) = enter(|ledger| ledger.new_stream()) else { return };
            let _ = ours.compare_exchange(0, stream.0, Ordering::Relaxed, Ordering::Relaxed);
        }
        let stream = CUstream(ours.load(Ordering::Relaxed));
        // SAFETY: the caller vouches for the allocator and its block, and the stream is on the block's device.
        unsafe { record_stream(allocator, block, (self.external_stream)(stream, block.device.index)) };
    }
}

fn loaded(name: &CStr) -> Option<*mut c_void> {
    // SAFETY: with `RTLD_NOLOAD` nothing is loaded or run.
    Some(unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }).filter(|handle| !handle.is_null())
}

/// # Safety
/// `T` is a pointer to what the symbol is.
unsafe fn symbol<T>(handle: *mut c_void, name: &CStr) -> Result<T, String> {
    // SAFETY: passed on.
    unsafe { crate::lookup(handle, name) }.ok_or_else(|| format!("this version lacks {}", name.to_string_lossy()))
}

/// The address of a symbol that is not exported, in the library that holds `inside`.
fn private_symbol(inside: *const c_void, name: &str) -> Option<usize> {
    // SAFETY: `dladdr` fills in the struct, whose path lasts while the library is loaded.
    let (path, base) = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(inside, &raw mut info) != 0).then(|| (CStr::from_ptr(info.dli_fname), info.dli_fbase as usize))?
    };
    let bytes = std::fs::read(OsStr::from_bytes(path.to_bytes())).ok()?;
    let file = object::read::elf::ElfFile64::<object::Endianness>::parse(&*bytes).ok()?;
    file.symbols().find(|symbol| symbol.name() == Ok(name)).map(|symbol| base + symbol.address() as usize)
}

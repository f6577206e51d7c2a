//! Streams, and the two ways of knowing that their work has ended.
//!
//! A [`Point`] has ended once the program has waited for it. A [`Mark`] is a write that the stream makes to host
//! memory: it costs one call, and can then be tested with one load, by any thread, even during a capture.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};

use capsan_cuda_abi::*;
use capsan_order::Point;
use parking_lot::{Mutex, RwLock};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::context::{self, Context};
use crate::driver::Status;
use crate::hook::with_local;
use crate::memory::Lookers;

/// One stream of the program's.
pub struct Stream {
    /// Its handle, which is never null.
    pub handle: CUstream,
    /// Its context.
    pub context: Arc<Context>,
    /// Its place in the context's timeline.
    pub order: capsan_order::Stream,
    /// Its launches that read the range table.
    pub lookers: Lookers,
    key: Key,
    /// Whether a capture began here and is still open.
    is_origin: AtomicBool,
    cell: Option<Arc<Cell>>,
    /// Held while another thread uses the handle, so that the program cannot destroy it then.
    exists: Mutex<bool>,
}

/// A place in a stream, which the stream announces when it gets there.
#[derive(Clone)]
pub struct Mark {
    cell: Arc<Cell>,
    ticket: u64,
}

/// All that is known of the end of one operation.
#[derive(Clone)]
pub struct Fence {
    /// The operation.
    pub point: Point,
    /// A mark that comes after it.
    pub mark: Option<Mark>,
}

/// Operations that must all end before some memory may be reused.
pub struct Fences(pub Vec<Fence>);

/// The host-mapped words that a context's streams write their marks to.
pub struct Cells {
    words: &'static [AtomicU64],
    device_address: u64,
    free: Mutex<Vec<usize>>,
}

struct Cell {
    cells: Arc<Cells>,
    index: usize,
}

/// A handle, with the context and the thread that the default streams need to be told apart.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key(CUstream, CUcontext, libc::pid_t);

#[derive(Default)]
struct Recent {
    epoch: u64,
    streams: FxHashMap<(CUstream, CUcontext), Arc<Stream>>,
}

/// Retires a thread's default streams when the thread ends.
struct ThreadEnd;

static STREAMS: RwLock<FxHashMap<Key, Arc<Stream>>> = RwLock::new(FxHashMap::with_hasher(FxBuildHasher));
static OPEN_CAPTURES: AtomicUsize = AtomicUsize::new(0);
static SEVERAL: AtomicBool = AtomicBool::new(false);

thread_local! {
    static RECENT: RefCell<Recent> = RefCell::default();
    static THREAD_END: ThreadEnd = const { ThreadEnd };
}

/// The stream that a handle from [`Call::stream`](crate::hook::Call::stream) names.
pub fn get(handle: CUstream) -> Status<Arc<Stream>> {
    let is_default = handle == CUstream::LEGACY || handle == CUstream::PER_THREAD;
    let current = if is_default { query!(cuCtxGetCurrent())? } else { CUcontext::NULL };
    with_local(&RECENT, |recent| {
        let epoch = context::epoch();
        if recent.epoch != epoch {
            recent.streams.clear();
            recent.epoch = epoch;
        }
        if let Some(stream) = recent.streams.get(&(handle, current)) {
            return Ok(Arc::clone(stream));
        }
        let stream = Stream::open(Key(handle, current, if handle == CUstream::PER_THREAD { thread() } else { 0 }))?;
        recent.streams.insert((handle, current), Arc::clone(&stream));
        Ok(stream)
    })
}

/// Forgets a stream that the program is about to destroy. Its work goes on.
pub fn destroy(handle: CUstream) {
    retire(|stream| stream.handle == handle);
}

/// Forgets the streams of a context that is gone.
pub fn context_ended(context: &Context) {
    retire(|stream| stream.context.handle == context.handle);
}

/// Notes that the program has a stream besides the legacy one.
pub fn note_several() {
    SEVERAL.store(true, Ordering::Relaxed);
}

/// Whether one operation can overtake another at all.
pub fn are_several() -> bool {
    SEVERAL.load(Ordering::Relaxed)
}

/// The streams of a context.
pub fn of(context: &Context) -> Vec<Arc<Stream>> {
    STREAMS.read().values().filter(|stream| stream.context.handle == context.handle).cloned().collect()
}

/// How many captures have begun and not ended.
pub fn open_captures() -> usize {
    OPEN_CAPTURES.load(Ordering::Acquire)
}

/// Notes that a capture has begun in a stream, or that none is open there any more.
pub fn set_origin(stream: &Stream, is_origin: bool) {
    match (stream.is_origin.swap(is_origin, Ordering::AcqRel), is_origin) {
        (false, true) => _ = OPEN_CAPTURES.fetch_add(1, Ordering::AcqRel),
        (true, false) => _ = OPEN_CAPTURES.fetch_sub(1, Ordering::AcqRel),
        _ => {}
    }
}

/// Whether work given to a stream goes into a graph instead.
pub fn is_capturing(handle: CUstream) -> bool {
    let mut status = CU_STREAM_CAPTURE_STATUS_NONE;
    open_captures() > 0
        && cuda!(cuStreamIsCapturing(handle, &raw mut status)).is_ok()
        && status != CU_STREAM_CAPTURE_STATUS_NONE
}

impl Stream {
    /// Whether work given to the stream goes into a graph instead.
    pub fn is_capturing(&self) -> bool {
        is_capturing(self.handle)
    }

    /// The number of the stream's capture, and the node that it added last if that is the only open end.
    pub fn capture(&self) -> Option<(u64, Option<CUgraphNode>)> {
        let (mut status, mut id, mut graph, mut ends, mut count) = (0, 0, CUgraph::NULL, std::ptr::null(), 0);
        let (handle, mut edges) = (self.handle, std::ptr::null());
        let (status_at, id_at, graph_at, ends_at) = (&raw mut status, &raw mut id, &raw mut graph, &raw mut ends);
        cuda!(cuStreamGetCaptureInfo_v3(handle, status_at, id_at, graph_at, ends_at, &raw mut edges, &raw mut count))
            .or_else(|_| cuda!(cuStreamGetCaptureInfo_v2(handle, status_at, id_at, graph_at, ends_at, &raw mut count)))
            .ok()?;
        // SAFETY: the driver's array holds `count` nodes until the next call on the stream.
        (status == CU_STREAM_CAPTURE_STATUS_ACTIVE).then(|| (id, (count == 1).then(|| unsafe { *ends })))
    }

    /// A mark after all that has been queued, if the calling thread can reach the stream and it is not being captured.
    pub fn mark(&self) -> Option<Mark> {
        static TICKETS: AtomicU64 = AtomicU64::new(1);
        let cell = Arc::clone(self.cell.as_ref()?);
        // Whichever thread's write is seen, a ticket this high was drawn after the caller's work was queued.
        let ticket = TICKETS.fetch_add(1, Ordering::AcqRel);
        let address = cell.cells.device_address + (cell.index * size_of::<u64>()) as u64;
        self.with_handle(|handle| cuda!(cuStreamWriteValue64_v2(handle, address, ticket, 0)))?.ok()?;
        Some(Mark { cell, ticket })
    }

    /// Adds an operation that ends when all that has been queued has, with a mark if there can be one.
    pub fn fence(&self) -> Fence {
        let mark = self.mark();
        Fence { point: self.order.enqueue(), mark }
    }

    /// Whether the stream still has work, if the driver can be asked.
    pub fn is_busy(&self) -> Option<bool> {
        self.with_handle(|handle| cuda!(cuStreamQuery(handle)) == Err(CUresult::NOT_READY))
    }

    fn with_handle<T>(&self, action: impl FnOnce(CUstream) -> T) -> Option<T> {
        let exists = self.exists.lock();
        let Key(handle, _, owner) = self.key;
        if !*exists || (handle == CUstream::PER_THREAD && owner != thread()) {
            return None;
        }
        let _entered = self.context.enter();
        // The legacy stream answers with an error while a stream that it would wait for is being captured.
        let mut status = CU_STREAM_CAPTURE_STATUS_NONE;
        let is_free = open_captures() == 0 || cuda!(cuStreamIsCapturing(handle, &raw mut status)).is_ok();
        (is_free && status == CU_STREAM_CAPTURE_STATUS_NONE).then(|| action(handle))
    }

    fn open(key: Key) -> Status<Arc<Self>> {
        if let Some(stream) = STREAMS.read().get(&key) {
            return Ok(Arc::clone(stream));
        }
        let Key(handle, mut owner, _) = key;
        let mut flags = CU_STREAM_DEFAULT;
        if handle == CUstream::PER_THREAD {
            let _ = THREAD_END.try_with(|_| {});
        } else if handle != CUstream::LEGACY {
            cuda!(cuStreamGetCtx(handle, &raw mut owner))?;
            cuda!(cuStreamGetFlags(handle, &raw mut flags))?;
        }
        let context = context::get(owner)?;
        let order = if handle == CUstream::LEGACY {
            context.timeline.legacy().clone()
        } else {
            context.timeline.stream(flags & CU_STREAM_NON_BLOCKING == 0)
        };
        let cell =
            context.cells.free.lock().pop().map(|index| Arc::new(Cell { cells: Arc::clone(&context.cells), index }));
        let (lookers, is_origin) = Default::default();
        let stream = Self { handle, context, order, lookers, key, is_origin, cell, exists: Mutex::new(true) };
        let mut streams = STREAMS.write();
        if handle != CUstream::LEGACY || !streams.is_empty() {
            note_several();
        }
        Ok(Arc::clone(streams.entry(key).or_insert_with(|| Arc::new(stream))))
    }
}

impl Mark {
    /// Whether all that was queued before it has ended.
    pub fn is_reached(&self) -> bool {
        self.cell.cells.words[self.cell.index].load(Ordering::Acquire) >= self.ticket
    }
}

impl Fence {
    /// Whether the operation is known to have ended.
    pub fn has_passed(&self) -> bool {
        self.point.is_complete() || self.mark.as_ref().is_some_and(Mark::is_reached)
    }
}

impl capsan_heap::Fence for Fences {
    fn passed(&self) -> bool {
        self.0.iter().all(Fence::has_passed)
    }

    fn wait(&self) {
        while !self.passed() && context::all().iter().all(|context| context.usable().is_ok()) {
            if self.0.iter().any(|fence| fence.mark.is_none() && !fence.has_passed()) {
                context::all().iter().for_each(|context| _ = crate::wait::for_context(context));
            }
            std::thread::sleep(std::time::Duration::from_micros(100));
        }
    }
}

impl Cells {
    /// Cells in `words`, which the device reaches at `device_address`.
    pub fn new(words: &'static [AtomicU64], device_address: u64) -> Self {
        Self { words, device_address, free: Mutex::new((0..words.len()).rev().collect()) }
    }
}

impl Drop for Cell {
    fn drop(&mut self) {
        self.cells.free.lock().push(self.index);
    }
}

impl Drop for ThreadEnd {
    fn drop(&mut self) {
        let ending = thread();
        // The main thread's end comes before the exit handlers, which may still use its streams.
        if crate::process::is_checking() && ending.cast_unsigned() != std::process::id() {
            retire(|stream| stream.key.2 == ending);
        }
    }
}

fn retire(chosen: impl Fn(&Stream) -> bool) {
    let retired: Vec<_> = STREAMS.write().extract_if(|_, stream| chosen(stream)).collect();
    for (_, stream) in &retired {
        *stream.exists.lock() = false;
        set_origin(stream, false);
    }
    if !retired.is_empty() {
        context::invalidate_caches();
    }
}

fn thread() -> libc::pid_t {
    thread_local! {
        // SAFETY: the call has no arguments and cannot fail. Its wrapper needs a newer C library than wheels may.
        static ID: libc::pid_t = unsafe { libc::syscall(libc::SYS_gettid) } as libc::pid_t;
    }
    ID.with(|id| *id)
}

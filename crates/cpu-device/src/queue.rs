//! The asynchronous half of a stream: work waits here and runs in order on the queue's own thread.

use crate::context::Context;
use crate::state::IS_STREAM_THREAD;
use crate::work::Work;
use crate::{Result, complain, lock};
use capsan_cuda_abi::CUresult;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

/// A caller that gets this far ahead of a stream waits, as it does on a GPU.
const DEPTH: u64 = 4096;
/// How long a thread outlives its work, so that a thousand idle streams cost no threads.
const IDLE: Duration = Duration::from_millis(500);

pub struct Queue {
    pub context: Arc<Context>,
    /// Whether it synchronises with the legacy stream.
    pub blocking: bool,
    submitted: AtomicU64,
    completed: AtomicU64,
    shared: Mutex<Shared>,
    work_added: Condvar,
    work_done: Condvar,
}

struct Shared {
    waiting: VecDeque<(Vec<Ticket>, Work)>,
    thread: Thread,
    /// The earliest position that someone waits for.
    wake_at: u64,
    /// Its stream is gone, so the thread need not wait for more work.
    closed: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Thread {
    None,
    Asleep,
    Busy,
}

/// A position in a queue.
#[derive(Clone)]
pub struct Ticket {
    queue: Arc<Queue>,
    position: u64,
}

impl Queue {
    pub fn new(context: Arc<Context>, blocking: bool) -> Arc<Self> {
        Arc::new(Self {
            context,
            blocking,
            submitted: AtomicU64::new(0),
            completed: AtomicU64::new(0),
            shared: Mutex::new(Shared {
                waiting: VecDeque::new(),
                thread: Thread::None,
                wake_at: u64::MAX,
                closed: false,
            }),
            work_added: Condvar::new(),
            work_done: Condvar::new(),
        })
    }

    /// The last work submitted, unless it is done.
    pub fn tail(self: &Arc<Self>) -> Option<Ticket> {
        let position = self.submitted.load(Ordering::Acquire);
        (self.completed.load(Ordering::Acquire) < position).then(|| Ticket { queue: self.clone(), position })
    }

    /// Queues `work` to run after all earlier work here, and after each of `after`.
    pub fn push(self: &Arc<Self>, after: Vec<Ticket>, work: Work) -> Result<Ticket> {
        let mut shared = lock(&self.shared);
        match shared.thread {
            Thread::None => self.spawn()?,
            Thread::Asleep => self.work_added.notify_one(),
            Thread::Busy => {}
        }
        shared.thread = Thread::Busy;
        shared.waiting.push_back((after, work));
        Ok(Ticket { queue: self.clone(), position: self.submitted.fetch_add(1, Ordering::AcqRel) + 1 })
    }

    /// Lets the thread end as soon as the queued work has.
    pub fn close(&self) {
        lock(&self.shared).closed = true;
        self.work_added.notify_one();
    }

    fn spawn(self: &Arc<Self>) -> Result {
        let queue = self.clone();
        let thread = std::thread::Builder::new().name("capsan-stream".into()).stack_size(8 << 20);
        thread.spawn(move || queue.serve()).map(drop).map_err(|error| {
            complain(format_args!("cannot start a thread for a stream: {error}"));
            CUresult::OPERATING_SYSTEM
        })
    }

    fn serve(&self) {
        IS_STREAM_THREAD.set(true);
        leave_signals_to_the_program();
        while let Some((after, work)) = self.next() {
            after.iter().for_each(Ticket::wait);
            if catch_unwind(AssertUnwindSafe(move || work.run(&self.context))).is_err() {
                self.context.fail(CUresult::UNKNOWN);
            }
            let mut shared = lock(&self.shared);
            if self.completed.fetch_add(1, Ordering::AcqRel) + 1 >= shared.wake_at {
                shared.wake_at = u64::MAX;
                drop(shared);
                self.work_done.notify_all();
            }
        }
    }

    fn next(&self) -> Option<(Vec<Ticket>, Work)> {
        let mut shared = lock(&self.shared);
        if shared.waiting.is_empty() {
            shared.thread = Thread::Asleep;
            let is_idle = |shared: &mut Shared| shared.waiting.is_empty() && !shared.closed;
            let woken = self.work_added.wait_timeout_while(shared, IDLE, is_idle);
            shared = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
        let next = shared.waiting.pop_front();
        if next.is_none() {
            shared.thread = Thread::None;
        }
        next
    }

    fn wait_for(&self, position: u64) {
        let mut shared = lock(&self.shared);
        while self.completed.load(Ordering::Acquire) < position {
            shared.wake_at = shared.wake_at.min(position);
            shared = self.work_done.wait(shared).unwrap_or_else(PoisonError::into_inner);
        }
    }
}

impl Ticket {
    pub fn is_done(&self) -> bool {
        self.queue.completed.load(Ordering::Acquire) >= self.position
    }

    pub fn wait(&self) {
        if !self.is_done() {
            self.queue.wait_for(self.position);
        }
    }

    /// Lets a full queue empty by half.
    pub fn throttle(&self) {
        if self.position > self.queue.completed.load(Ordering::Acquire) + DEPTH {
            self.queue.wait_for(self.position - DEPTH / 2);
        }
    }
}

/// A program that blocks a signal in order to wait for it must not have it delivered here instead.
fn leave_signals_to_the_program() {
    use libc::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH};
    // SAFETY: the set is initialised before it is read.
    unsafe {
        let mut blocked = std::mem::zeroed();
        libc::sigemptyset(&raw mut blocked);
        for signal in [SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH] {
            libc::sigaddset(&raw mut blocked, signal);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const blocked, std::ptr::null_mut());
    }
}

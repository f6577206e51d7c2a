//! Threads that help with launches.
//!
//! The launching thread always works on its own launch, and never waits for a helper that has not joined. A launch so
//! goes on even when every helper is inside a kernel that spins for it. A work-stealing pool cannot promise that.

use std::sync::{Condvar, LazyLock, Mutex, MutexGuard, PoisonError};

type Job<'a> = dyn Fn() + Sync + 'a;

struct Offer {
    id: u64,
    job: &'static Job<'static>,
    /// How many more helpers may join.
    places: usize,
    /// How many are inside the job.
    working: usize,
}

struct State {
    offers: Vec<Offer>,
    next_id: u64,
    /// The process that started the helpers. A forked child has none of them.
    process: u32,
}

static STATE: Mutex<State> = Mutex::new(State { offers: Vec::new(), next_id: 0, process: 0 });
static OFFERED: Condvar = Condvar::new();
static LEFT: Condvar = Condvar::new();

/// How many threads a launch can use, its own included.
pub fn threads() -> usize {
    static THREADS: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    *THREADS
}

/// Runs `body`, giving it a function that invites up to `places` helpers to run `job`. Returns when all have left.
pub fn with_helpers(job: &Job, places: usize, body: impl FnOnce(&mut dyn FnMut())) {
    // SAFETY: `Invitation` withdraws the offer and waits for its helpers before this borrow ends, also on a panic.
    let job = unsafe { std::mem::transmute::<&Job, &'static Job<'static>>(job) };
    let mut invitation = Invitation(None);
    body(&mut || {
        invitation.0.get_or_insert_with(|| offer(job, places));
    });
}

struct Invitation(Option<u64>);

impl Drop for Invitation {
    fn drop(&mut self) {
        let Some(id) = self.0 else { return };
        let mut state = lock();
        while let Some(index) = state.offers.iter().position(|offer| offer.id == id) {
            state.offers[index].places = 0;
            if state.offers[index].working == 0 {
                state.offers.remove(index);
            } else {
                state = LEFT.wait(state).unwrap_or_else(PoisonError::into_inner);
            }
        }
    }
}

fn lock() -> MutexGuard<'static, State> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn offer(job: &'static Job<'static>, places: usize) -> u64 {
    let mut state = lock();
    if std::mem::replace(&mut state.process, std::process::id()) != state.process {
        state.offers.clear();
        for _ in 1..threads() {
            // With fewer helpers a launch is only slower.
            let _ = std::thread::Builder::new().name("capsan-exec".into()).spawn(help);
        }
    }
    let id = state.next_id;
    state.next_id += 1;
    state.offers.push(Offer { id, job, places, working: 0 });
    drop(state);
    OFFERED.notify_all();
    id
}

fn help() {
    let mut state = lock();
    loop {
        let Some(offer) = state.offers.iter_mut().filter(|offer| offer.places > 0).min_by_key(|offer| offer.working)
        else {
            state = OFFERED.wait(state).unwrap_or_else(PoisonError::into_inner);
            continue;
        };
        offer.places -= 1;
        offer.working += 1;
        let (id, job) = (offer.id, offer.job);
        drop(state);
        job();
        state = lock();
        if let Some(offer) = state.offers.iter_mut().find(|offer| offer.id == id) {
            // A job returns only when it has no work left to give.
            offer.places = 0;
            offer.working -= 1;
        }
        LEFT.notify_all();
    }
}

//! Frees that race with launches on other threads.
//!
//! A launch raises its thread's flag and then resolves its arguments. A free kills its object and then waits for the
//! flags that are up. So the launch either sees the object dead, or is in its stream before the free looks there.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// One thread's flag. It is odd during a launch.
#[derive(Clone)]
pub struct Launcher(Arc<AtomicU64>);

static FLAGS: Mutex<Vec<Arc<AtomicU64>>> = Mutex::new(Vec::new());

/// Waits for the launches that other threads are in the middle of. A launch can block, hence the `patience`.
pub fn await_launchers(patience: Duration) {
    let raised = |flag: &Arc<AtomicU64>| {
        Some(flag.load(Ordering::SeqCst)).filter(|value| value % 2 == 1).map(|value| (Arc::clone(flag), value))
    };
    let raised: Vec<_> = FLAGS.lock().iter().filter_map(raised).collect();
    let mut started = None;
    for (flag, value) in raised {
        while flag.load(Ordering::SeqCst) == value && started.get_or_insert_with(Instant::now).elapsed() < patience {
            std::thread::yield_now();
        }
    }
}

impl Launcher {
    /// Makes a launch with the flag up.
    #[inline]
    pub fn while_launching<T>(&self, launch: impl FnOnce() -> T) -> T {
        let raised = (self.0.load(Ordering::Relaxed) + 1) | 1;
        self.0.store(raised, Ordering::SeqCst);
        let result = launch();
        self.0.store(raised + 1, Ordering::Release);
        result
    }
}

impl Default for Launcher {
    fn default() -> Self {
        let flag = Arc::default();
        let mut flags = FLAGS.lock();
        flags.retain(|flag| Arc::strong_count(flag) > 1);
        flags.push(Arc::clone(&flag));
        Self(flag)
    }
}

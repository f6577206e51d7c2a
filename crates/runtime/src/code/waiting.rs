//! Loading a module waits for every running kernel, and a running kernel may be waiting for the host.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use capsan_events::Gap;

use crate::context::Context;
use crate::fence::Fence;
use crate::launch::{self, Entry};
use crate::watch;

/// The last launch that has been waited for in vain.
static GIVEN_UP_ON: AtomicU64 = AtomicU64::new(0);

/// Waits for those kernels of a context that could be waiting for something themselves.
///
/// # Errors
/// One is still running. The launch that needs a twin may be what it waits for, and so must go ahead without.
pub fn until_loading_is_safe(context: &Context) -> Result<(), Gap> {
    if context.is_idle() {
        return Ok(());
    }
    let may_block = |entry: &Entry| {
        let may_wait = entry.launch.in_graph || entry.launch.kernel.may_wait;
        may_wait && entry.stream.context.handle == context.handle && !entry.fence.has_passed()
    };
    let mut blockers = launch::entries(may_block);
    blockers.reverse();
    blockers.sort_by_key(|entry| entry.fence.point.stream());
    blockers.dedup_by_key(|entry| entry.fence.point.stream());

    let started = Instant::now();
    for Entry { launch, stream, fence } in blockers {
        // Without a mark there is no telling, and the driver does the waiting.
        let Some(mark) = fence.mark.or_else(|| stream.mark()) else { continue };
        let fence = Fence { mark: Some(mark), ..fence };
        let is_known = launch.number <= GIVEN_UP_ON.load(Ordering::Relaxed);
        while !fence.has_passed() && stream.is_busy() != Some(false) {
            if is_known || started.elapsed() > watch::patience() {
                GIVEN_UP_ON.fetch_max(launch.number, Ordering::Relaxed);
                return Err(Gap::NotLoaded(format!("{} was still running, and may wait for it", launch.kernel.name)));
            }
            std::thread::sleep(Duration::from_micros(100));
        }
    }
    Ok(())
}

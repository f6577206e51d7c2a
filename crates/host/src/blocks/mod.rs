//! The blocks of the host's heap.
//!
//! No symbol is preloaded, so the program keeps the allocator that it would have had. If that is neither glibc's, nor a
//! shared jemalloc, nor a sanitizer's, its memory is not known.

mod allocator;
mod functions;
mod shadow;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Once, OnceLock};

use capsan_events::Warning;

pub use self::allocator::{is_vacant, start};
pub use self::shadow::{Block, watch};
use crate::report;

/// Is given a watched block that is being freed, and says whether it must be kept.
type Watcher = Box<dyn Fn(Block) -> bool + Send + Sync>;

static WATCHER: OnceLock<Watcher> = OnceLock::new();
static HIDES_OWN: AtomicBool = AtomicBool::new(false);

/// Sets what is done when a watched block is freed.
pub fn on_free(watcher: Watcher) {
    let _ = WATCHER.set(watcher);
}

/// The block that holds an address, as far as the entries go. Coverage says if the program's `malloc` leaves none.
pub fn holding(address: u64) -> Option<Block> {
    static TRIED: Once = Once::new();
    // SAFETY: the block is freed once, and never used.
    TRIED.call_once(|| unsafe {
        let trial = std::hint::black_box(libc::malloc(1));
        shadow::holding(trial as usize).is_none().then(|| report::once(Warning::OtherAllocator));
        libc::free(trial);
    });
    shadow::holding(address as usize)
}

/// From now on, a block of capsan's own is not taken for one that the program has put in a freed block's place.
pub fn hide_own() {
    HIDES_OWN.store(true, Ordering::Relaxed);
}

/// The program's allocator, as capsan itself uses it. See [`hide_own`].
pub struct Own;

// SAFETY: each call is passed on.
unsafe impl GlobalAlloc for Own {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as the caller promises.
        hidden(unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as the caller promises.
        hidden(unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, base: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as the caller promises.
        hidden(unsafe { System.realloc(base, layout, size) })
    }

    unsafe fn dealloc(&self, base: *mut u8, layout: Layout) {
        // SAFETY: as the caller promises.
        unsafe { System.dealloc(base, layout) }
    }
}

fn hidden(base: *mut u8) -> *mut u8 {
    if HIDES_OWN.load(Ordering::Relaxed) && !shadow::remove_quickly(base as usize) {
        shadow::remove(base as usize);
    }
    base
}

/// Forgets a block that is being freed, and says whether that may go ahead.
fn forget(base: usize) -> bool {
    !matches!(shadow::remove(base), Some((block, true)) if must_be_kept(block))
}

#[cold]
fn must_be_kept(block: Block) -> bool {
    WATCHER.get().is_some_and(|watcher| watcher(block))
}

//! What takes the place of the functions of glibc's allocator or of jemalloc. Each passes its call on.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::allocator::real_size;
use super::shadow::{self, Block, insert};
use super::{forget, must_be_kept};

/// Defines a function for each name, in which `$real` is the allocator's, and lists them in `replacement`.
macro_rules! functions {
    ($real:ident; $($($name:ident)|+ => $arguments:tt $body:block)*) => {
        /// The function that takes the place of one of the allocator's.
        pub fn replacement(name: &str, address: usize) -> Option<usize> {
            let name = name.strip_prefix("__libc_").unwrap_or(name);
            $($(if name == stringify!($name) {
                functions!(@one $real address $arguments $body);
            })+)*
            None
        }
    };
    (@one $real:ident $address:ident ($($argument:ident),*) $body:block) => {
        static REAL: AtomicUsize = AtomicUsize::new(0);
        // `operator new` may throw.
        extern "C-unwind" fn function($($argument: usize),*) -> usize {
            type Real = extern "C-unwind" fn($($argument: usize),*) -> usize;
            // SAFETY: it was set before this function could be found, to one that takes these arguments or fewer.
            let $real = unsafe { std::mem::transmute::<usize, Real>(REAL.load(Ordering::Relaxed)) };
            $body
        }
        REAL.store($address, Ordering::Relaxed);
        return Some(function as *const () as usize);
    };
}

functions! { real;
    malloc | valloc => (size) { insert(real(size), size) }
    calloc => (count, size) { insert(real(count, size), count.wrapping_mul(size)) }
    memalign | aligned_alloc => (alignment, size) { insert(real(alignment, size), size) }
    pvalloc => (size) { insert(real(size), size.max(1).checked_next_multiple_of(page_bytes()).unwrap_or(0)) }
    posix_memalign => (place, alignment, size) {
        let status = real(place, alignment, size);
        // SAFETY: the call has just written there.
        insert(if status as u32 == 0 { unsafe { *(place as *const usize) } } else { 0 }, size);
        status
    }
    free => (base) {
        // Apart, so that the usual way saves no registers.
        #[cold]
        #[inline(never)]
        extern "C-unwind" fn rare(base: usize, real: extern "C-unwind" fn(usize) -> usize) -> usize {
            if forget(base) { real(base) } else { 0 }
        }
        if shadow::remove_quickly(base) { real(base) } else { rare(base, real) }
    }
    realloc => (base, size) { moved(base, size, || real(base, size)) }
    // A program that asks may use all that it is told of.
    malloc_usable_size => (base) { resized(base, real(base)) }

    // The rest are jemalloc's, but for C23's sized frees. `nallocx` tells a program how much its own calls give.
    mallocx => (size, flags) { insert(real(size, flags), real_size(size, flags)) }
    rallocx => (base, size, flags) { moved(base, real_size(size, flags).max(1), || real(base, size, flags)) }
    xallocx | sallocx => (base, a, b, c) { resized(base, real(base, a, b, c)) }
    // Its `operator new` and `operator delete` may not call `malloc` and `free`.
    _Znwm | _ZnwmRKSt9nothrow_t | _ZnwmSt11align_val_t | _ZnwmSt11align_val_tRKSt9nothrow_t
    | _Znam | _ZnamRKSt9nothrow_t | _ZnamSt11align_val_t | _ZnamSt11align_val_tRKSt9nothrow_t
    => (size, a, b) { insert(real(size, a, b), size) }
    free_sized | free_aligned_sized | dallocx | sdallocx
    | _ZdlPv | _ZdlPvm | _ZdlPvRKSt9nothrow_t
    | _ZdlPvSt11align_val_t | _ZdlPvmSt11align_val_t | _ZdlPvSt11align_val_tRKSt9nothrow_t
    | _ZdaPv | _ZdaPvm | _ZdaPvRKSt9nothrow_t
    | _ZdaPvSt11align_val_t | _ZdaPvmSt11align_val_t | _ZdaPvSt11align_val_tRKSt9nothrow_t
    => (base, a, b) { if shadow::remove_quickly(base) || forget(base) { real(base, a, b) } else { 0 } }
}

/// Follows a block through a call that gives it a size, and perhaps another place.
fn moved(base: usize, size: usize, call: impl FnOnce() -> usize) -> usize {
    let (old, new) = (shadow::remove(base), call());
    match old {
        Some((block, is_watched)) if new == 0 && size != 0 => restore(block, is_watched),
        Some((_, is_watched)) if new == base => restore(Block { base, size }, is_watched),
        Some((block, true)) => _ = (must_be_kept(block), insert(new, size)),
        _ => _ = insert(new, size),
    }
    new
}

fn resized(base: usize, size: usize) -> usize {
    shadow::remove(base).into_iter().for_each(|(_, is_watched)| restore(Block { base, size }, is_watched));
    size
}

/// Notes a block that has stayed where it was.
fn restore(block: Block, is_watched: bool) {
    insert(block.base, block.size);
    if is_watched {
        shadow::watch(block.base);
    }
}

pub fn page_bytes() -> usize {
    // SAFETY: the call only reads a setting.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

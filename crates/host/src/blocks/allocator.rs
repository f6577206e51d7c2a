//! Which allocator the program has, how its blocks come to be noted, and what it can say of them.
//!
//! Its answers only ever withhold a finding. One that cannot be had counts as "no".

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

use capsan_interpose::Loaded;

use super::functions::{page_bytes, replacement};
use super::shadow::{self, Block};

const WORD: usize = size_of::<usize>();

type Query<T> = extern "C" fn(usize) -> T;
type Control = unsafe extern "C" fn(*const c_char, *mut bool, *mut usize, *const c_void, usize) -> c_int;

enum Allocator {
    Glibc {
        /// Where its main arena starts.
        first_break: usize,
    },
    Jemalloc {
        usable_size: Query<usize>,
        real_size: extern "C" fn(usize, c_int) -> usize,
        control: Control,
    },
    /// It calls hooks, so its own reports keep their stacks.
    Sanitizer {
        owns: Query<c_int>,
        is_poisoned: Option<Query<c_int>>,
    },
}

static ALLOCATOR: OnceLock<Allocator> = OnceLock::new();

/// Starts to note blocks, before any constructor can have taken the address of `free`.
pub fn start() {
    ALLOCATOR.get_or_init(|| hook_sanitizer().unwrap_or_else(replace_library));
}

fn hook_sanitizer() -> Option<Allocator> {
    extern "C" fn allocated(base: usize, size: usize) {
        shadow::insert(base, size);
    }
    extern "C" fn freed(base: usize) {
        super::forget(base);
    }
    type Install = extern "C" fn(extern "C" fn(usize, usize), extern "C" fn(usize)) -> c_int;
    // SAFETY: these are the signatures in the sanitizers' public headers.
    let (owns, is_poisoned, install): (_, _, Install) = unsafe {
        (
            function(c"__sanitizer_get_ownership")?,
            function(c"__asan_address_is_poisoned"),
            function(c"__sanitizer_install_malloc_and_free_hooks")?,
        )
    };
    shadow::expect_dense_blocks();
    install(allocated, freed);
    Some(Allocator::Sanitizer { owns, is_poisoned })
}

/// The linker looks for `malloc` in the order in which it has loaded the files.
fn replace_library() -> Allocator {
    let library = Loaded::find(|file| ["libjemalloc.so", "libc.so", "libc-2."].iter().any(|name| file.is_named(name)));
    // SAFETY: these are the signatures in jemalloc's manual.
    let jemalloc = || unsafe {
        let (usable_size, real_size) = (function(c"malloc_usable_size")?, function(c"nallocx")?);
        Some(Allocator::Jemalloc { usable_size, real_size, control: function(c"mallctl")? })
    };
    let is_jemalloc = library.as_ref().is_some_and(|file| file.is_named("libjemalloc"));
    is_jemalloc.then(shadow::expect_dense_blocks);
    let glibc = || {
        // SAFETY: the calls only read the allocator's state.
        let (end, bytes) = unsafe { (libc::sbrk(0), libc::mallinfo().arena) };
        Allocator::Glibc { first_break: (end as usize).saturating_sub(bytes.cast_unsigned() as usize) }
    };
    let allocator = is_jemalloc.then(jemalloc).flatten().unwrap_or_else(glibc);
    // SAFETY: each function passes its call on.
    library.into_iter().for_each(|library| unsafe { library.replace(replacement) });
    allocator
}

/// What jemalloc's `mallocx` gives for a size.
pub fn real_size(size: usize, flags: usize) -> usize {
    match ALLOCATOR.get() {
        Some(Allocator::Jemalloc { real_size, .. }) if size != 0 => real_size(size, flags as c_int),
        _ => 0,
    }
}

impl Block {
    /// Whether the allocator agrees. If a free was somehow not seen, its block must not accuse anyone.
    pub fn is_confirmed(self) -> bool {
        match ALLOCATOR.get() {
            Some(Allocator::Glibc { .. }) => {
                const FLAGS: usize = 7;
                let header = read_word(self.base - WORD);
                // A block that has its own mapping is rounded to pages, and an aligned one may have more after it.
                let slack = if header & 2 == 0 { 128 } else { 4 << 20 };
                (header & !FLAGS).wrapping_sub(self.size) <= slack
            }
            // The flags of an alignment are its logarithm.
            Some(Allocator::Jemalloc { usable_size, .. }) => (0..=self.base.trailing_zeros() as usize)
                .any(|alignment| real_size(self.size, alignment) == usable_size(self.base)),
            Some(Allocator::Sanitizer { owns, .. }) => owns(self.base) != 0,
            None => false,
        }
    }
}

/// Whether an address that was in a block, and is in none now, is sure to be nobody's. Once the allocator has given its
/// page back, any mapping may be there.
pub fn is_vacant(address: usize) -> bool {
    // SAFETY: the call only reads the end of the main arena.
    let last_break = || unsafe { libc::sbrk(0) as usize };
    let is_still_its = match ALLOCATOR.get() {
        Some(Allocator::Glibc { first_break }) if (*first_break..last_break()).contains(&address) => true,
        Some(Allocator::Glibc { .. }) => {
            // Each heap of another arena starts with a pointer to the arena, which lies just inside its first heap.
            const HEAP: usize = 64 << 20;
            let arena = read_word(address - address % HEAP);
            (1..=8 * WORD).contains(&(arena % HEAP)) && read_word(arena - arena % HEAP) == arena
        }
        Some(Allocator::Jemalloc { control, .. }) => {
            let (mut retains, mut bytes) = (false, size_of::<bool>());
            // SAFETY: that option is a `bool`.
            unsafe { control(c"opt.retain".as_ptr(), &raw mut retains, &raw mut bytes, std::ptr::null(), 0) };
            retains
        }
        Some(Allocator::Sanitizer { is_poisoned, .. }) => is_poisoned.is_some_and(|query| query(address) != 0),
        None => false,
    };
    // SAFETY: it writes one byte for one page, and fails if that is not mapped.
    let is_unmapped = || unsafe {
        libc::mincore((address - address % page_bytes()) as *mut _, 1, &mut 0) != 0
            && *libc::__errno_location() == libc::ENOMEM
    };
    is_still_its || is_unmapped()
}

/// The word at an address, or 0 if it cannot be read.
fn read_word(address: usize) -> usize {
    let mut word = 0_usize;
    let part = |address: usize| libc::iovec { iov_base: address as *mut _, iov_len: WORD };
    let (here, there) = (part(&raw mut word as usize), part(address));
    // SAFETY: the call fails, and does not fault, if the word is not mapped.
    unsafe { libc::process_vm_readv(libc::getpid(), &raw const here, 1, &raw const there, 1, 0) };
    word
}

/// # Safety
/// `F` is a pointer to a function with that one's signature.
unsafe fn function<F>(name: &CStr) -> Option<F> {
    // SAFETY: as the caller promises. `dlerror` clears a failure that is not the program's.
    unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        libc::dlerror();
        (!address.is_null()).then(|| std::mem::transmute_copy(&address))
    }
}

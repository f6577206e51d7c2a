//! Where each block of the host's heap starts, and its exact size. Nothing here allocates or takes a lock.
//!
//! Blocks are in classes by size. Each class has one entry for each *granule*, in which no two of its blocks can start.
//! An entry is written only by the thread that owns its block. It holds the size, and below that the complement of the
//! base's low bits. A base is a multiple of 8, so that is never 0, and a watched block has its last bit cleared.
//!
//! Every `malloc` and `free` of the program comes here, so [`insert`] and [`remove_quickly`] are kept to a few instructions.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU16, AtomicU32, AtomicU64};

/// The bits of the granule of each class, which is its least size unless it is the first. The next one's is its limit.
const GRANULES: [u32; CLASSES + 1] = [5, 9, 16, 22, REGION, 36];
/// How many bits of its base an entry of each class holds.
const BASE_BITS: [u32; CLASSES] = [GRANULES[0], 32, REGION, REGION, REGION];
const CLASSES: usize = 5;
const REGION: u32 = 28;
const UNWATCHED: usize = 1;

/// The index of the first entry of a class. Those of the first class are narrow, and come after all the others.
const fn first_of(class: usize) -> usize {
    if class < 2 { 0 } else { first_of(class - 1) + (1 << (REGION - GRANULES[class - 1])) }
}

/// The entries of each region.
static REGIONS: [AtomicPtr<AtomicU64>; 1 << (48 - REGION)] = [const { AtomicPtr::new(std::ptr::null_mut()) }; _];
/// The bits of the first class's granule.
static LEAST_GRANULE: AtomicU32 = AtomicU32::new(GRANULES[0]);

/// One block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    /// Its first byte.
    pub base: usize,
    /// The bytes that were asked for.
    pub size: usize,
}

#[derive(Clone, Copy)]
struct Place {
    entries: *const AtomicU64,
    class: usize,
    address: usize,
}

impl Place {
    #[inline(always)]
    fn of(address: usize, class: usize) -> Option<Self> {
        let entries = REGIONS.get(address >> REGION)?.load(Acquire);
        (!entries.is_null()).then_some(Self { entries, class, address })
    }

    #[inline(always)]
    fn entry(self) -> Result<&'static AtomicU64, &'static AtomicU16> {
        const FIRST: [usize; CLASSES] = [first_of(CLASSES), 0, first_of(2), first_of(3), first_of(4)];
        let index = (self.address % (1 << REGION)) >> granule(self.class);
        // SAFETY: a region has an entry for each granule of each class, and is never unmapped.
        unsafe {
            let first = self.entries.add(FIRST[self.class]);
            if self.class == 0 { Err(&*first.cast::<AtomicU16>().add(index)) } else { Ok(&*first.add(index)) }
        }
    }

    #[inline(always)]
    fn get(self) -> usize {
        self.entry().map_or_else(|narrow| narrow.load(Relaxed).into(), |wide| wide.load(Relaxed) as usize)
    }

    #[inline(always)]
    fn set(self, entry: usize) {
        self.entry().map_or_else(|narrow| narrow.store(entry as u16, Relaxed), |wide| wide.store(entry as u64, Relaxed))
    }

    /// The bits of an entry that are its base's.
    #[inline(always)]
    fn mask(self) -> usize {
        (1 << BASE_BITS[self.class]) - 1
    }

    #[inline(always)]
    fn enter(self, size: usize) {
        self.set(size << BASE_BITS[self.class] | !self.address & self.mask());
    }

    /// Whether an entry is that of a block which starts at the address, and is not watched.
    #[inline(always)]
    fn is_start_of(self, entry: usize) -> bool {
        (entry ^ !self.address) & self.mask() == 0
    }

    fn block(self) -> Option<Block> {
        let entry = self.get();
        let base = self.address & !self.mask() | !(entry | UNWATCHED) & self.mask();
        (entry != 0).then_some(Block { base, size: entry >> BASE_BITS[self.class] })
    }
}

#[inline(always)]
fn granule(class: usize) -> u32 {
    if class == 0 { LEAST_GRANULE.load(Relaxed) } else { GRANULES[class] }
}

/// Makes room for blocks that are only 8 bytes apart, where glibc's are 32. No block has been noted yet.
pub fn expect_dense_blocks() {
    LEAST_GRANULE.store(3, Relaxed);
}

/// Notes a block, unless it is null, empty or enormous. Gives its base.
#[inline(always)]
pub fn insert(base: usize, size: usize) -> usize {
    // A failure may leave an entry for null, which `holding` ignores.
    match Place::of(base, 1) {
        Some(place) if is_in(1, size) => place.enter(size),
        Some(place) if (1..1 << GRANULES[1]).contains(&size) => Place { class: 0, ..place }.enter(size),
        _ => return insert_rare(base, size),
    }
    base
}

/// It has C's convention so that a hook can jump to it.
#[cold]
#[inline(never)]
extern "C" fn insert_rare(base: usize, size: usize) -> usize {
    let class = (1..CLASSES).find(|&class| is_in(class, size)).unwrap_or(0);
    if base != 0
        && (1..1 << GRANULES[CLASSES]).contains(&size)
        && let Some(place) = Place::of(base, class).or_else(|| open_region(base).and_then(|()| Place::of(base, class)))
    {
        place.enter(size);
    }
    base
}

#[inline(always)]
fn is_in(class: usize, size: usize) -> bool {
    (1 << GRANULES[class]..1 << GRANULES[class + 1]).contains(&size)
}

/// Forgets a block of a common size that is not watched. Returns whether [`remove`] is then left with nothing to do.
#[inline(always)]
pub fn remove_quickly(base: usize) -> bool {
    let Some(place) = Place::of(base, 1) else { return true };
    let clear = |place: Place| place.is_start_of(place.get()).then(|| place.set(0)).is_some();
    // The entries of the least class are the most spread out, so a larger block is found without touching them.
    clear(place) || clear(Place { class: 0, ..place })
}

/// Changes the entry of the block that starts at an address, and gives the block with whether it was watched.
fn change(base: usize, new: impl Fn(usize) -> usize) -> Option<(Block, bool)> {
    let any = Place::of(base, 0)?;
    [1, 0, 2, 3, 4].into_iter().find_map(|class| {
        let place = Place { class, ..any };
        let entry = Some(place.get()).filter(|&entry| place.is_start_of(entry | UNWATCHED))?;
        place.set(new(entry));
        Some((Block { base, size: entry >> BASE_BITS[class] }, entry & UNWATCHED == 0))
    })
}

/// Forgets a block, and gives it with whether it was watched.
pub fn remove(base: usize) -> Option<(Block, bool)> {
    change(base, |_| 0)
}

/// Has the free of a block heard of.
pub fn watch(base: usize) {
    change(base, |entry| entry & !UNWATCHED);
}

/// The block that holds an address.
pub fn holding(address: usize) -> Option<Block> {
    let holds = |block: &Block| block.base != 0 && address.wrapping_sub(block.base) < block.size;
    let in_class = |class: usize| {
        let granules = (0..=1_usize << (GRANULES[class + 1] - granule(class)))
            .map_while(|back| address.checked_sub(back << granule(class)));
        granules
            .filter_map(|granule| Place::of(granule, class)?.block())
            .find(|block| block.base <= address)
            .filter(holds)
    };
    // An address in a region that has no entries can only be in a block that began in another.
    let near = |class: usize| {
        [address, address.saturating_sub(1 << GRANULES[class + 1])].into_iter().any(|it| Place::of(it, 0).is_some())
    };
    (0..CLASSES).filter(|&class| class == CLASSES - 1 || near(class)).find_map(in_class)
}

#[cold]
fn open_region(address: usize) -> Option<()> {
    let (region, flags) =
        (REGIONS.get(address >> REGION)?, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE);
    let bytes = first_of(CLASSES) * size_of::<AtomicU64>() + (size_of::<AtomicU16>() << (REGION - granule(0)));
    // SAFETY: zeroed pages are empty entries, and are unmapped only if no other thread has seen them. The program is
    // promised that a call which succeeds leaves `errno` alone.
    unsafe {
        let errno = *libc::__errno_location();
        let pages = libc::mmap(std::ptr::null_mut(), bytes, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0);
        *libc::__errno_location() = errno;
        (pages != libc::MAP_FAILED).then_some(())?;
        libc::madvise(pages, bytes, libc::MADV_NOHUGEPAGE);
        if region.compare_exchange(std::ptr::null_mut(), pages.cast(), AcqRel, Acquire).is_err() {
            libc::munmap(pages, bytes);
        }
    }
    Some(())
}

//! Checking the addresses of a whole warp at once.

use fearless_simd::prelude::*;

use crate::code::{ALL_LANES, Ip, LANES, Plane, first_lane};
use crate::layout::LOCAL_END;
use crate::routines::vector::{Baseline, Chunks, U, chunk_of, compact, expand, ones, store};
use crate::run::{Context, Reach, Window};

/// No lane's offset from the first is larger, so sums of offsets cannot overflow.
const FARTHEST: u64 = 1 << 30;

/// The addresses of a whole warp, in which each chunk of eight lanes has one element or eight consecutive ones.
///
/// That covers broadcasts, coalesced accesses, and the rows and columns of two-dimensional blocks.
pub enum Regular {
    /// Where each chunk's one element is.
    Repeated(Chunks<*mut u8>),
    /// Where each chunk's first element is.
    Consecutive(Chunks<*mut u8>),
    /// The same local address in every lane.
    Stack(u32),
}

/// The addresses of a warp, all aligned and in one range.
pub struct Spread<S: Simd> {
    /// Around the first active lane's address.
    pub reach: Reach,
    /// Each lane's signed offset from that, or 0 for an idle lane.
    pub offsets: Chunks<U<S>>,
}

#[inline(always)]
fn any_bits<S: Simd>([a, b, c, d]: Chunks<U<S>>) -> U<S> {
    (a | b) | (c | d)
}

/// Whether every lane is zero.
#[inline(always)]
pub fn is_zero<S: Simd>(value: U<S>) -> bool {
    value.simd_eq(0).all_true()
}

/// The offsets of a chunk of consecutive elements.
#[inline(always)]
pub fn steps<S: Simd>(simd: S, size: usize) -> U<S> {
    U::load_array(simd, [0, 1, 2, 3, 4, 5, 6, 7]) * size as u32
}

/// The difference of each lane of a plane from the first active one, and that lane's value.
#[inline(always)]
fn differences<S: Simd>(simd: S, words: &[u32; LANES], mask: u32) -> (Chunks<U<S>>, u32) {
    let first = words[first_lane(mask)];
    let mut offsets = chunks!(chunk => chunk_of(simd, words, chunk) - first);
    if mask != ALL_LANES {
        offsets = chunks!(chunk => offsets[chunk] & ones(expand(simd, mask, chunk)));
    }
    (offsets, first)
}

/// The lanes whose word equals the last lane's, and those whose word is `step` more.
#[inline]
pub fn neighbours(words: &[u32; LANES], step: u32) -> [u32; 2] {
    // SAFETY: every processor of the architecture has it.
    let simd = unsafe { Baseline::assume_supported() };
    let earlier = chunks!(chunk => match chunk {
        0 => U::from_fn(simd, |lane| words[lane.saturating_sub(1)]),
        _ => U::from_slice(simd, &words[8 * chunk - 1..][..8]),
    });
    let gaps = chunks!(chunk => chunk_of(simd, words, chunk) - earlier[chunk]);
    [0, step].map(|gap| compact(chunks!(chunk => gaps[chunk].simd_eq(gap))))
}

/// The least and the greatest word among some lanes.
#[inline(never)]
pub fn extremes(words: &[u32; LANES], mask: u32) -> [u32; 2] {
    // SAFETY: every processor of the architecture has it.
    let simd = unsafe { Baseline::assume_supported() };
    let first = U::splat(simd, words[mask.trailing_zeros() as usize % LANES]);
    let [a, b, c, d] = chunks!(chunk => expand(simd, mask, chunk).select(chunk_of(simd, words, chunk), first));
    let (least, most): ([u32; 8], [u32; 8]) = (a.min(b).min(c.min(d)).into(), a.max(b).max(c.max(d)).into());
    [least.into_iter().fold(u32::MAX, u32::min), most.into_iter().fold(0, u32::max)]
}

/// The local address that a reach on the stack is around.
#[inline(always)]
pub fn stack_address(reach: &Reach) -> u32 {
    LOCAL_END - reach.above as u32
}

impl Regular {
    /// Checks an access by all 32 lanes, if it is regular and its range is at hand. This is the common case.
    #[inline(always)]
    pub fn check<S: Simd>(simd: S, cx: &mut Context, ip: Ip, size: usize, writes: bool) -> Option<Self> {
        let op = cx.op(ip);
        let (window, low) = (Window::from_form(op.form), cx.words(op.slots[1]));
        let firsts = chunks!(chunk => low[8 * chunk]);
        let offsets = chunks!(chunk => chunk_of(simd, low, chunk) - firsts[chunk]);
        let (mut address, mut strays) = (u64::from(firsts[0]), U::splat(simd, 0));
        if window.is_wide() {
            let (offsets, high) = differences(simd, cx.words(op.slots[1].plane(1)), ALL_LANES);
            (address, strays) = (address | u64::from(high) << 32, any_bits(offsets));
        }
        let is_repeated = is_zero(any_bits(offsets) | strays);
        if !is_repeated && !is_zero(any_bits(chunks!(chunk => offsets[chunk] ^ steps(simd, size))) | strays) {
            return None;
        }
        let address = address.wrapping_add_signed(op.immediate.into());
        let reach = cx.cached_reach(ip, window, address, writes)?;
        let [a, b, c, d] = firsts;
        let (lowest, highest) = (a.min(b).min(c.min(d)), a.max(b).max(c.max(d)));
        let span = if is_repeated { size } else { 8 * size } as u32;
        // A chunk whose low words wrap is not as consecutive as it seems.
        let end = highest.checked_add(span)?;
        let is_aligned = (address as u32 | (a ^ b) | (a ^ c) | (a ^ d)).is_multiple_of(size as u32);
        if !is_aligned || u64::from(a - lowest) > reach.below || u64::from(end - a) > reach.above {
            return None;
        }
        if reach.window == Window::Local {
            return (is_repeated && lowest == highest).then(|| Self::Stack(stack_address(&reach)));
        }
        let hosts = chunks!(chunk => reach.host.wrapping_sub(a as usize).wrapping_add(firsts[chunk] as usize));
        #[cfg(target_arch = "x86_64")]
        if window.is_wide() {
            super::host::prefetch_beyond(reach.host, size);
        }
        Some(if is_repeated { Self::Repeated(hosts) } else { Self::Consecutive(hosts) })
    }
}

impl<S: Simd> Spread<S> {
    /// Checks an access by the lanes of `mask`, if they all fall in one range.
    #[inline(always)]
    pub fn check(simd: S, cx: &mut Context, ip: Ip, mask: u32, size: usize, writes: bool) -> Option<Self> {
        let op = cx.op(ip);
        let window = Window::from_form(op.form);
        let (offsets, low) = differences(simd, cx.words(op.slots[1]), mask);
        let (mut address, mut floor, mut ceiling) = (u64::from(low), FARTHEST, FARTHEST);
        if window.is_wide() {
            let (strays, high) = differences(simd, cx.words(op.slots[1].plane(1)), mask);
            if !is_zero(any_bits(strays)) {
                return None;
            }
            address |= u64::from(high) << 32;
            // An offset that would carry into the high word is not what it seems.
            (floor, ceiling) = (floor.min(low.into()), ceiling.min((!low).into()));
        }
        address = address.wrapping_add_signed(op.immediate.into());
        let reach = cx.reach(ip, window, address, writes).filter(|_| address.is_multiple_of(size as u64))?;
        let ceiling = ceiling.min(reach.above.checked_sub(size as u64)?) as u32;

        let floor = floor.min(reach.below) as u32;
        let [a, b, c, d] = chunks!(chunk => offsets[chunk] + floor);
        let excess = a.max(b).max(c.max(d)).max(floor + ceiling) ^ (floor + ceiling);
        is_zero(excess | (any_bits(offsets) & (size as u32 - 1))).then_some(Self { reach, offsets })
    }

    /// Whether every lane has the same address.
    #[inline(always)]
    pub fn is_same(&self) -> bool {
        is_zero(any_bits(self.offsets))
    }

    /// Whether every lane's address is less than a power of two above the first's.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub fn is_ascending_within(&self, bytes: usize) -> bool {
        is_zero(any_bits(self.offsets) & !(bytes as u32 - 1))
    }

    /// Where lane 0's element is, if part of a warp has its places in a row of 32 that lies in the range.
    #[inline(always)]
    pub fn consecutive(&self, mask: u32, size: usize) -> Option<*mut u8> {
        if mask == ALL_LANES {
            return None;
        }
        let (simd, before) = (self.offsets[0].token(), first_lane(mask) * size);
        let fits = before as u64 <= self.reach.below && (LANES * size - before) as u64 <= self.reach.above;
        let place = chunks!(chunk => steps(simd, size) + (8 * chunk * size).wrapping_sub(before) as u32);
        let misplaced = chunks!(chunk => self.offsets[chunk] ^ (place[chunk] & ones(expand(simd, mask, chunk))));
        (is_zero(any_bits(misplaced)) && fits).then(|| self.reach.host.wrapping_sub(before))
    }

    /// The offsets, in memory.
    #[inline(always)]
    pub fn spilled(&self) -> Plane {
        let mut offsets = Plane::default();
        store(self.offsets, &mut offsets.0);
        offsets
    }

    /// The host address at one of the offsets.
    #[inline(always)]
    pub fn at(&self, offset: u32) -> *mut u8 {
        self.reach.host.wrapping_offset(offset as i32 as isize)
    }
}

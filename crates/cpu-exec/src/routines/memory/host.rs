//! Moving a lane's or a chunk's data between host memory and vectors.

use fearless_simd::prelude::*;
use fearless_simd::u32x4;

use crate::routines::vector::{Baseline, U, W};

/// Reads one lane's data with a single instruction.
///
/// # Safety
///
/// `host` is aligned to `size`, and that many bytes are mapped there.
#[inline(always)]
pub unsafe fn read_lane(host: *const u8, size: usize) -> [u32; 4] {
    // SAFETY: as the caller promises. Any bits make a vector of words.
    unsafe {
        match size {
            1 => [host.read_volatile().into(), 0, 0, 0],
            2 => [host.cast::<u16>().read_volatile().into(), 0, 0, 0],
            4 => [host.cast::<u32>().read_volatile(), 0, 0, 0],
            8 => {
                let value = host.cast::<u64>().read_volatile();
                [value as u32, (value >> 32) as u32, 0, 0]
            }
            _ => host.cast::<u32x4<Baseline>>().read_volatile().to_array(),
        }
    }
}

/// Writes one lane's data with a single instruction.
///
/// # Safety
///
/// `host` is aligned to `size`, and that many bytes are writable there.
#[inline(always)]
pub unsafe fn write_lane(host: *mut u8, size: usize, words: [u32; 4]) {
    // SAFETY: as the caller promises. Every processor of the architecture has the baseline.
    unsafe {
        match size {
            1 => host.write_volatile(words[0] as u8),
            2 => host.cast::<u16>().write_volatile(words[0] as u16),
            4 => host.cast::<u32>().write_volatile(words[0]),
            8 => host.cast::<u64>().write_volatile(u64::from(words[0]) | u64::from(words[1]) << 32),
            _ => host.cast::<u32x4<Baseline>>().write_volatile(u32x4::load_array(Baseline::assume_supported(), words)),
        }
    }
}

/// Reads eight consecutive elements, and gives each word of them its own vector.
///
/// # Safety
///
/// `8 * SIZE` bytes are mapped at `host`.
#[inline(always)]
pub unsafe fn read_chunk<S: Simd, const SIZE: usize>(simd: S, host: *const u8) -> [U<S>; 4] {
    let vector = |index: usize| host.wrapping_add(32 * index).cast::<[u32; 8]>();
    // SAFETY: as the caller promises.
    unsafe {
        let first = match SIZE {
            1 => U::from_fn(
                simd,
                #[inline(always)]
                |lane| host.add(lane).read().into(),
            ),
            2 => U::from_fn(
                simd,
                #[inline(always)]
                |lane| host.cast::<u16>().add(lane).read().into(),
            ),
            _ => U::load_array(simd, vector(0).read()),
        };
        if SIZE <= 4 {
            return [first; 4];
        }
        let (even, odd) = first.deinterleave(U::load_array(simd, vector(1).read()));
        if SIZE == 8 {
            return [even, odd, even, odd];
        }
        let (later_even, later_odd) =
            U::load_array(simd, vector(2).read()).deinterleave(U::load_array(simd, vector(3).read()));
        let ((x, z), (y, w)) = (even.deinterleave(later_even), odd.deinterleave(later_odd));
        [x, y, z, w]
    }
}

/// The inverse of [`read_chunk`].
///
/// # Safety
///
/// `8 * SIZE` bytes are writable at `host`.
#[inline(always)]
pub unsafe fn write_chunk<S: Simd, const SIZE: usize>(host: *mut u8, [x, y, z, w]: [U<S>; 4]) {
    let vectors = host.cast::<[u32; 8]>();
    // SAFETY: as the caller promises.
    unsafe {
        match SIZE {
            1 => (0..8).for_each(|lane| host.add(lane).write(x[lane] as u8)),
            2 => (0..8).for_each(|lane| host.cast::<u16>().add(lane).write(x[lane] as u16)),
            4 => vectors.write(x.to_array()),
            8 => {
                let (first, second) = W { low: x, high: y }.joined();
                host.cast::<[[u64; 4]; 2]>().write([first.to_array(), second.to_array()]);
            }
            _ => {
                let ((even, later_even), (odd, later_odd)) = (x.interleave(z), y.interleave(w));
                let ((a, b), (c, d)) = (even.interleave(odd), later_even.interleave(later_odd));
                vectors.write(a.to_array());
                vectors.add(1).write(b.to_array());
                vectors.add(2).write(c.to_array());
                vectors.add(3).write(d.to_array());
            }
        }
    }
}

/// Asks for the memory that a warp some way ahead will want, if warps go on taking consecutive elements of this size.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn prefetch_beyond(host: *const u8, size: usize) {
    use crate::code::LANES;
    const WARPS_AHEAD: usize = 16;
    for line in (0..LANES * size).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: a prefetch never faults, and every x86-64 processor has it.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(host.wrapping_add(WARPS_AHEAD * LANES * size + line).cast()) };
    }
}

/// The most that a warp's rows span, for [`prefetch_rows`].
#[cfg(target_arch = "x86_64")]
pub const ROWS_BYTES: usize = 4096;

/// The same if each lane walks a short row of its own. Each step asks for another eighth of what later warps will want.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn prefetch_rows(host: *const u8, size: usize) {
    let part = host.addr() / size % 8;
    for line in 0..ROWS_BYTES / 8 / 64 {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: a prefetch never faults, and every x86-64 processor has it.
        unsafe {
            _mm_prefetch::<_MM_HINT_T0>(host.wrapping_add(ROWS_BYTES + part * ROWS_BYTES / 8 + line * 64).cast())
        };
    }
}

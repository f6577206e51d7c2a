//! Loads, stores and the commonest atomic.
//!
//! Slot 1 is the address, to which the immediate is added, and the form is its [`Window`]. The data is in slots 0, 2, 3
//! and 4, a word to each. When all lanes fall in one range, the warp is checked and moved at once. Otherwise each lane
//! is on its own, which also finds the lane to blame.

use std::sync::atomic::{AtomicU32, Ordering};

use fearless_simd::prelude::*;
use fearless_simd::u32x4;

use super::vector::{Baseline, Chunks, U, Value, W, chunk_of, expand, merge, store as spill, write_plane};
use super::{Handlers, Routine};
use crate::code::{ALL_LANES, Class, Ip, LANES, Op, Plane, Slot, first_lane, lanes};
use crate::layout::LOCAL_END;
use crate::run::{Access, Context, Reach, Stop, Warp, Window};

/// Loads of 1, 2, 4, 8 and 16 bytes. The short ones extend with zeros.
pub static LOADS: [Handlers; 5] = [
    handlers!(load::<_, 1>),
    handlers!(load::<_, 2>),
    handlers!(load::<_, 4>),
    handlers!(load::<_, 8>),
    handlers!(load::<_, 16>),
];

/// Stores of 1, 2, 4, 8 and 16 bytes.
pub static STORES: [Handlers; 5] = [
    handlers!(store::<_, 1>),
    handlers!(store::<_, 2>),
    handlers!(store::<_, 4>),
    handlers!(store::<_, 8>),
    handlers!(store::<_, 16>),
];

/// Adds slot 2 to a word, and puts the old value in slot 0.
pub static ATOMIC_ADD: Handlers = handlers!(atomic_add);

/// The word of the stack frame at the immediate.
pub static LOAD_FRAME: Routine = Routine { handlers: handlers!(load_frame), result: Class::Word, sources: &[] };

/// Stores slot 0 in the word of the stack frame at the immediate.
pub static STORE_FRAME: Handlers = handlers!(store_frame);

/// The slot of each word of data.
pub const DATA_SLOTS: [usize; 4] = [0, 2, 3, 4];

/// No lane's offset from the first is larger, so sums of offsets cannot overflow.
const FARTHEST: u64 = 1 << 30;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Shape {
    /// Every lane has the same address.
    Same,
    /// All 32 lanes take part, each just after the one before.
    Consecutive,
    Scattered,
}

/// The addresses of a warp, all aligned and in one range.
struct Spread<S: Simd> {
    /// Around the first active lane's address.
    reach: Reach,
    /// Each lane's signed offset from that, or 0 for an idle lane.
    offsets: Chunks<U<S>>,
    shape: Shape,
}

/// The difference of each lane of a plane from the first active one, and that lane's value.
#[inline(always)]
fn differences<S: Simd>(simd: S, words: &[u32; LANES], mask: u32) -> (Chunks<U<S>>, u32) {
    let first = words[first_lane(mask)];
    let mut offsets = chunks!(chunk => chunk_of(simd, words, chunk) - first);
    if mask != ALL_LANES {
        offsets = chunks!(chunk => offsets[chunk] & super::vector::ones(expand(simd, mask, chunk)));
    }
    (offsets, first)
}

#[inline(always)]
fn any_bits<S: Simd>([a, b, c, d]: Chunks<U<S>>) -> U<S> {
    (a | b) | (c | d)
}

#[inline(always)]
fn is_zero<S: Simd>(value: U<S>) -> bool {
    value.simd_eq(0).all_true()
}

/// The offsets of a chunk of consecutive elements.
#[inline(always)]
fn steps<S: Simd>(simd: S, chunk: usize, size: usize) -> U<S> {
    (U::load_array(simd, [0, 1, 2, 3, 4, 5, 6, 7]) + chunk as u32 * 8) * size as u32
}

#[inline(always)]
fn spread<S: Simd>(simd: S, cx: &mut Context, ip: Ip, mask: u32, size: usize, writes: bool) -> Option<Spread<S>> {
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
    let all_offsets = any_bits(offsets);
    let shape = if is_zero(all_offsets) {
        Shape::Same
    } else if is_zero(any_bits(chunks!(chunk => offsets[chunk] ^ steps(simd, chunk, size)))) && mask == ALL_LANES {
        (ceiling as usize >= (LANES - 1) * size).then_some(Shape::Consecutive)?
    } else {
        let floor = floor.min(reach.below) as u32;
        let [a, b, c, d] = chunks!(chunk => offsets[chunk] + floor);
        let excess = a.max(b).max(c.max(d)).max(floor + ceiling) ^ (floor + ceiling);
        is_zero(excess | (all_offsets & (size as u32 - 1))).then_some(Shape::Scattered)?
    };
    Some(Spread { reach, offsets, shape })
}

impl<S: Simd> Spread<S> {
    #[inline(always)]
    fn spilled(&self) -> Plane {
        let mut offsets = Plane::default();
        spill(self.offsets, &mut offsets.0);
        offsets
    }

    #[inline(always)]
    fn at(&self, offset: u32) -> *mut u8 {
        self.reach.host.wrapping_offset(offset as i32 as isize)
    }

    /// The stack row of the first lane's address, and the bit at which that address starts in its word.
    #[inline(always)]
    fn stack_place(&self) -> (usize, u32) {
        let address = LOCAL_END - self.reach.above as u32;
        (Warp::stack_row(address), address % 4 * 8)
    }
}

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
unsafe fn read_chunk<S: Simd, const SIZE: usize>(simd: S, host: *const u8) -> [U<S>; 4] {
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
unsafe fn write_chunk<S: Simd, const SIZE: usize>(host: *mut u8, [x, y, z, w]: [U<S>; 4]) {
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

#[inline(always)]
fn data_slot(op: &Op, word: usize, size: usize) -> Slot {
    op.slots[DATA_SLOTS[word % size.div_ceil(4)]]
}

#[inline(always)]
fn load<S: Simd, const SIZE: usize>(simd: S, cx: &mut Context, ip: Ip, mask: u32) -> Ip {
    let Some(spread) = spread(simd, cx, ip, mask, SIZE, false) else { return each_lane(cx, ip, mask, SIZE, false) };
    let (op, words, host) = (cx.op(ip), SIZE.div_ceil(4), spread.reach.host);
    if spread.reach.window == Window::Local {
        if spread.shape != Shape::Same {
            return each_lane_on_stack(cx, ip, mask, SIZE, false, &spread.reach, &spread.spilled());
        }
        let (row, shift) = spread.stack_place();
        for word in 0..words {
            let mut values = chunks!(chunk => chunk_of(simd, &cx.warp.stack[row - word].0, chunk));
            if SIZE < 4 {
                values = chunks!(chunk => (values[chunk] >> shift) & short_mask(SIZE));
            }
            write_plane(values, cx, data_slot(op, word, SIZE), mask);
        }
        return ip.wrapping_add(1);
    }
    // SAFETY: `spread` has checked the range and alignment of every offset.
    let values = unsafe {
        match spread.shape {
            Shape::Same => {
                let value = read_lane(host, SIZE);
                [chunks!(word => U::splat(simd, value[word])); 4]
            }
            Shape::Consecutive => chunks!(chunk => read_chunk::<S, SIZE>(simd, host.add(chunk * 8 * SIZE))),
            Shape::Scattered => {
                let offsets = spread.spilled();
                chunks!(chunk => gather::<S, SIZE>(simd, &spread, chunk, &offsets.0.as_chunks().0[chunk]))
            }
        }
    };
    chunks!(word => if word < words {
        write_plane(chunks!(chunk => values[chunk][word]), cx, data_slot(op, word, SIZE), mask);
    });
    ip.wrapping_add(1)
}

/// Reads one chunk. Rows of a two-dimensional block often make a chunk regular when the warp is not.
///
/// # Safety
///
/// `offsets` are the chunk's in `spread`, which was checked for this size.
#[inline(always)]
unsafe fn gather<S: Simd, const SIZE: usize>(
    simd: S,
    spread: &Spread<S>,
    chunk: usize,
    offsets: &[u32; 8],
) -> [U<S>; 4] {
    let (from_first, first) = (spread.offsets[chunk] - offsets[0], spread.at(offsets[0]));
    // SAFETY: as the caller promises.
    unsafe {
        if is_zero(from_first) {
            let value = read_lane(first, SIZE);
            chunks!(word => U::splat(simd, value[word]))
        } else if is_zero(from_first ^ steps(simd, 0, SIZE)) {
            read_chunk::<S, SIZE>(simd, first)
        } else if SIZE <= 4 {
            [U::from_fn(
                simd,
                #[inline(always)]
                |lane| read_lane(spread.at(offsets[lane]), SIZE)[0],
            ); 4]
        } else {
            let mut staged = Plane::default();
            for (element, &offset) in staged.0.chunks_exact_mut(SIZE / 4).zip(offsets) {
                element.copy_from_slice(&read_lane(spread.at(offset), SIZE)[..SIZE / 4]);
            }
            read_chunk::<S, SIZE>(simd, staged.0.as_ptr().cast())
        }
    }
}

#[inline(always)]
fn store<S: Simd, const SIZE: usize>(simd: S, cx: &mut Context, ip: Ip, mask: u32) -> Ip {
    let Some(spread) = spread(simd, cx, ip, mask, SIZE, true) else { return each_lane(cx, ip, mask, SIZE, true) };
    let op = cx.op(ip);
    if spread.reach.window == Window::Local {
        if spread.shape != Shape::Same {
            return each_lane_on_stack(cx, ip, mask, SIZE, true, &spread.reach, &spread.spilled());
        }
        let (row, shift) = spread.stack_place();
        for word in 0..SIZE.div_ceil(4) {
            let mut values = chunks!(chunk => U::read(simd, cx, data_slot(op, word, SIZE), chunk));
            let target = &mut cx.warp.stack[row - word].0;
            if SIZE < 4 {
                let hole = short_mask(SIZE) << shift;
                values = chunks!(chunk => ((values[chunk] << shift) & hole) | (chunk_of(simd, target, chunk) & !hole));
            }
            merge(values, target, mask, cx.live);
        }
        return ip.wrapping_add(1);
    }
    let data = chunks!(word => cx.words(data_slot(op, word, SIZE)));
    if spread.shape == Shape::Consecutive {
        for chunk in 0..4 {
            let values = chunks!(word => chunk_of(simd, data[word], chunk));
            // SAFETY: `spread` has checked the whole range.
            unsafe { write_chunk::<S, SIZE>(spread.reach.host.add(chunk * 8 * SIZE), values) };
        }
        return ip.wrapping_add(1);
    }
    let offsets = spread.spilled();
    let mut left = if spread.shape == Shape::Same { 1 << first_lane(mask) } else { mask };
    for chunk in 0..4 {
        let (whole, first) = (0xff << (8 * chunk), offsets.0[chunk * 8]);
        if left & whole == whole && is_zero((chunk_of(simd, &offsets.0, chunk) - first) ^ steps(simd, 0, SIZE)) {
            // SAFETY: `spread` has checked each of the eight elements.
            unsafe { write_chunk::<S, SIZE>(spread.at(first), chunks!(word => chunk_of(simd, data[word], chunk))) };
            left &= !whole;
        }
    }
    for lane in lanes(left) {
        // SAFETY: `spread` has checked the range and alignment of every offset.
        unsafe { write_lane(spread.at(offsets.0[lane % LANES]), SIZE, chunks!(word => data[word][lane % LANES])) };
    }
    ip.wrapping_add(1)
}

#[inline(always)]
fn short_mask(size: usize) -> u32 {
    u32::MAX >> (32 - 8 * size.min(4))
}

/// Loads or stores at a different place on each lane's stack.
#[inline(never)]
fn each_lane_on_stack(
    cx: &mut Context,
    ip: Ip,
    mask: u32,
    size: usize,
    writes: bool,
    reach: &Reach,
    offsets: &Plane,
) -> Ip {
    let (first, kept) = (LOCAL_END - reach.above as u32, short_mask(size));
    for word in 0..size.div_ceil(4) {
        let slot = data_slot(cx.op(ip), word, size);
        let mut values = *cx.words(slot);
        for lane in lanes(mask).map(|lane| lane % LANES) {
            let address = first.wrapping_add(offsets.0[lane]);
            let (cell, shift) = (&mut cx.warp.stack[Warp::stack_row(address) - word].0[lane], address % 4 * 8);
            if writes {
                *cell = (*cell & !(kept << shift)) | (values[lane] & kept) << shift;
            } else {
                values[lane] = (*cell >> shift) & kept;
            }
        }
        if !writes {
            *cx.words_mut(slot) = values;
        }
    }
    ip.wrapping_add(1)
}

fn locate_lane(cx: &mut Context, ip: Ip, lane: usize, size: usize, writes: bool) -> Result<Reach, Stop> {
    let op = cx.op(ip);
    let window = Window::from_form(op.form);
    let low = cx.words(op.slots[1])[lane];
    let address = if window.is_wide() {
        (u64::from(cx.words(op.slots[1].plane(1))[lane]) << 32 | u64::from(low))
            .wrapping_add_signed(op.immediate.into())
    } else {
        low.wrapping_add_signed(op.immediate).into()
    };
    let access = Access { writes, ..Access::read(window, size as u32) };
    cx.locate(ip, access, address, lane).map_err(|kind| Stop::new(lane, kind))
}

#[inline(never)]
fn each_lane(cx: &mut Context, ip: Ip, mask: u32, size: usize, writes: bool) -> Ip {
    let slots = [0, 1, 2, 3].map(|word| data_slot(cx.op(ip), word, size));
    for lane in lanes(mask) {
        let reach = match locate_lane(cx, ip, lane, size, writes) {
            Ok(reach) => reach,
            Err(stop) => return cx.fail(ip, stop),
        };
        let piece = if reach.window == Window::Local { size.min(4) } else { size };
        for first in (0..size.div_ceil(4)).step_by(piece.div_ceil(4)) {
            let host = reach.host.wrapping_offset(reach.word_step() * first as isize);
            if writes {
                // SAFETY: `locate_lane` has checked the access, of which this is a contiguous part.
                unsafe { write_lane(host, piece, [0, 1, 2, 3].map(|word| cx.words(slots[(first + word) % 4])[lane])) };
            } else {
                // SAFETY: as above.
                let values = unsafe { read_lane(host, piece) };
                (0..piece.div_ceil(4)).for_each(|word| cx.words_mut(slots[first + word])[lane] = values[word]);
            }
        }
    }
    ip.wrapping_add(1)
}

#[inline(always)]
fn atomic_add<S: Simd>(simd: S, cx: &mut Context, ip: Ip, mask: u32) -> Ip {
    let op = cx.op(ip);
    let (addends, mut old) = (*cx.words(op.slots[2]), [0; LANES]);
    let add = |reach: &Reach, host: *mut u8, addend: u32| {
        // SAFETY: the word has been checked, and other threads reach it only by single instructions.
        let word = unsafe { AtomicU32::from_ptr(host.cast()) };
        if reach.window == Window::Global {
            return word.fetch_add(addend, Ordering::SeqCst);
        }
        let old = word.load(Ordering::Relaxed);
        word.store(old.wrapping_add(addend), Ordering::Relaxed);
        old
    };
    match spread(simd, cx, ip, mask, 4, true).filter(|spread| spread.reach.window != Window::Local) {
        Some(spread) if spread.shape == Shape::Same => {
            let total = lanes(mask).fold(0, |total: u32, lane| {
                old[lane % LANES] = total;
                total.wrapping_add(addends[lane % LANES])
            });
            let before = add(&spread.reach, spread.reach.host, total);
            old.iter_mut().for_each(|value| *value = value.wrapping_add(before));
        }
        Some(spread) => {
            let offsets = spread.spilled();
            for lane in lanes(mask).map(|lane| lane % LANES) {
                old[lane] = add(&spread.reach, spread.at(offsets.0[lane]), addends[lane]);
            }
        }
        None => {
            for lane in lanes(mask) {
                match locate_lane(cx, ip, lane, 4, true) {
                    Ok(reach) => old[lane] = add(&reach, reach.host, addends[lane]),
                    Err(stop) => return cx.fail(ip, stop),
                }
            }
        }
    }
    if addends[first_lane(mask)] == 0 {
        cx.poll(ip, cx.words(op.slots[1])[first_lane(mask)].into(), old[first_lane(mask)].into());
    }
    U::write(chunks!(chunk => chunk_of(simd, &old, chunk)), cx, op, mask);
    ip.wrapping_add(1)
}

#[inline(always)]
fn frame_row(cx: &Context, op: &Op) -> usize {
    Warp::stack_row(cx.frame_address.wrapping_add_signed(op.immediate))
}

#[inline(always)]
fn load_frame<S: Simd>(simd: S, cx: &mut Context, ip: Ip, mask: u32) -> Ip {
    let op = cx.op(ip);
    let row = &cx.warp.stack[frame_row(cx, op)].0;
    U::write(chunks!(chunk => chunk_of(simd, row, chunk)), cx, op, mask);
    ip.wrapping_add(1)
}

#[inline(always)]
fn store_frame<S: Simd>(simd: S, cx: &mut Context, ip: Ip, mask: u32) -> Ip {
    let op = cx.op(ip);
    let (values, row) = (chunks!(chunk => U::read(simd, cx, op.slots[0], chunk)), frame_row(cx, op));
    merge(values, &mut cx.warp.stack[row].0, mask, cx.live);
    ip.wrapping_add(1)
}

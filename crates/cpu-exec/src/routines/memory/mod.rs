//! Loads, stores and the commonest atomic.
//!
//! Slot 1 is the address, to which the immediate is added, and the form is its [`Window`]. The data is in slots 0, 2, 3
//! and 4, a word to each. An access is tried as [`Regular`], then as a [`Spread`], and last one lane at a time.

mod host;
mod lanes;
mod spread;

use std::sync::atomic::{AtomicU32, Ordering};

use fearless_simd::prelude::*;

use self::host::{read_chunk, write_chunk};
pub use self::host::{read_lane, write_lane};
use self::lanes::{each_lane, each_lane_on_stack, locate_lane};
use self::spread::{Regular, Spread, is_zero, stack_address, steps};
pub use self::spread::{extremes, neighbours};
use super::vector::{Chunks, U, Value, chunk_of, merge, write_plane};
use super::{Effect, Handlers, Routine};
use crate::code::{ALL_LANES, Class, Ip, LANES, Op, Plane, Slot, first_lane, lanes};
use crate::run::{Context, Reach, Warp, Window};

/// Makes handlers for each size that try `$regular` and otherwise jump to `$general`, whose frame is much larger.
macro_rules! sized {
    ($regular:ident, $general:ident) => { sized!($regular, $general: 1 2 4 8 16) };
    ($regular:ident, $general:ident: $($size:literal)*) => {
        [$({
            static GENERAL: Handlers = handlers!($general::<_, $size>);
            #[inline(always)]
            fn run<S: Simd>(simd: S, cx: &mut Context, ip: Ip, mask: u32) -> Ip {
                if mask == ALL_LANES && $regular::<S, $size>(simd, cx, ip).is_some() {
                    return ip.wrapping_add(1);
                }
                // SAFETY: it is a handler for the same operation, at the level that is running.
                unsafe { std::hint::black_box(&GENERAL).at(super::Level::of(simd))(cx, ip, mask) }
            }
            handlers!(run)
        }),*]
    };
}

/// Loads of 1, 2, 4, 8 and 16 bytes. The short ones extend with zeros.
pub static LOADS: [Handlers; 5] = sized!(load_regular, load);

/// Stores of 1, 2, 4, 8 and 16 bytes.
pub static STORES: [Handlers; 5] = sized!(store_regular, store);

/// Adds slot 2 to a word, and puts the old value in slot 0.
pub static ATOMIC_ADD: Handlers = handlers!(atomic_add);

/// The word of the stack frame at the immediate.
pub static LOAD_FRAME: Routine =
    Routine { handlers: handlers!(load_frame), result: Class::Word, sources: &[], effect: Effect::Varies };

/// Stores slot 0 in the word of the stack frame at the immediate.
pub static STORE_FRAME: Handlers = handlers!(store_frame);

/// The slot of each word of data.
const DATA_SLOTS: [usize; 4] = [0, 2, 3, 4];

#[inline(always)]
fn data_slot(op: &Op, word: usize, size: usize) -> Slot {
    op.slots[DATA_SLOTS[word % size.div_ceil(4)]]
}

#[inline(always)]
fn short_mask(size: usize) -> u32 {
    u32::MAX >> (32 - 8 * size.min(4))
}

/// Puts loaded data, by chunk and then by word, in its registers.
#[inline(always)]
fn deliver<S: Simd, const SIZE: usize>(values: Chunks<[U<S>; 4]>, cx: &mut Context, op: &Op, mask: u32) {
    chunks!(word => if word < SIZE.div_ceil(4) {
        write_plane(chunks!(chunk => values[chunk][word]), cx, data_slot(op, word, SIZE), mask);
    });
}

/// One element in all eight lanes.
///
/// # Safety
///
/// As for [`read_lane`].
#[inline(always)]
unsafe fn read_repeated<S: Simd, const SIZE: usize>(simd: S, host: *const u8) -> [U<S>; 4] {
    // SAFETY: as the caller promises.
    let value = unsafe { read_lane(host, SIZE) };
    chunks!(word => U::splat(simd, value[word]))
}

#[inline(always)]
fn load_regular<S: Simd, const SIZE: usize>(simd: S, cx: &mut Context, ip: Ip) -> Option<()> {
    // SAFETY: `check` has covered each chunk.
    let values = unsafe {
        match Regular::check(simd, cx, ip, SIZE, false)? {
            Regular::Repeated(hosts) => chunks!(chunk => read_repeated::<S, SIZE>(simd, hosts[chunk])),
            Regular::Consecutive(hosts) => chunks!(chunk => read_chunk::<S, SIZE>(simd, hosts[chunk])),
            Regular::Stack(address) => read_stack::<S, SIZE>(simd, cx, address),
        }
    };
    // Every lane is written, as `live` would have it.
    deliver::<S, SIZE>(values, cx, cx.op(ip), cx.live);
    Some(())
}

#[inline(always)]
fn load<S: Simd, const SIZE: usize>(simd: S, cx: &mut Context, ip: Ip, mask: u32) -> Ip {
    let Some(spread) = Spread::check(simd, cx, ip, mask, SIZE, false) else {
        return each_lane(cx, ip, mask, SIZE, false);
    };
    let values = match (spread.reach.window, spread.is_same()) {
        (Window::Local, true) => read_stack::<S, SIZE>(simd, cx, stack_address(&spread.reach)),
        (Window::Local, false) => {
            return each_lane_on_stack(cx, ip, mask, SIZE, false, stack_address(&spread.reach), &spread.spilled());
        }
        // SAFETY: `check` has covered every offset.
        (_, true) => [unsafe { read_repeated::<S, SIZE>(simd, spread.reach.host) }; 4],
        (_, false) => match spread.consecutive(mask, SIZE) {
            // SAFETY: `consecutive` has checked the elements of the idle lanes too.
            Some(host) => unsafe { chunks!(chunk => read_chunk::<S, SIZE>(simd, host.add(8 * chunk * SIZE))) },
            // SAFETY: `check` has covered every offset.
            None => unsafe { gather::<S, SIZE>(simd, &spread) },
        },
    };
    deliver::<S, SIZE>(values, cx, cx.op(ip), mask);
    ip.wrapping_add(1)
}

/// Reads each lane's element.
///
/// # Safety
///
/// The spread was checked for this size.
#[inline(always)]
unsafe fn gather<S: Simd, const SIZE: usize>(simd: S, spread: &Spread<S>) -> Chunks<[U<S>; 4]> {
    // Reading the offsets back from memory is faster than extracting them from vectors.
    let offsets = spread.spilled();
    let offsets = &std::hint::black_box(&offsets).0;
    #[cfg(target_arch = "x86_64")]
    if spread.reach.window == Window::Global && spread.is_ascending_within(host::ROWS_BYTES) {
        host::prefetch_rows(spread.reach.host, SIZE);
    }
    // SAFETY: as the caller promises.
    unsafe {
        if SIZE <= 4 {
            return chunks!(chunk => {
                let offsets = &offsets[8 * chunk..];
                [U::from_fn(simd, #[inline(always)] |lane| read_lane(spread.at(offsets[lane]), SIZE)[0]); 4]
            });
        }
        let mut staged = [Plane::default(); 4];
        let staged = staged.as_mut_ptr().cast::<u8>();
        for (lane, &offset) in offsets.iter().enumerate() {
            write_lane(staged.add(lane * SIZE), SIZE, read_lane(spread.at(offset), SIZE));
        }
        chunks!(chunk => read_chunk::<S, SIZE>(simd, staged.add(8 * chunk * SIZE)))
    }
}

/// Reads the same local address in every lane.
#[inline(always)]
fn read_stack<S: Simd, const SIZE: usize>(simd: S, cx: &Context, address: u32) -> Chunks<[U<S>; 4]> {
    let rows = chunks!(word => &cx.warp.stack[Warp::stack_row(address) - word % SIZE.div_ceil(4)].0);
    let shift = if SIZE < 4 { address % 4 * 8 } else { 0 };
    chunks!(chunk => chunks!(word => (chunk_of(simd, rows[word], chunk) >> shift) & short_mask(SIZE)))
}

/// Stores at the same local address in the lanes of `mask`.
#[inline(always)]
fn write_stack<S: Simd, const SIZE: usize>(simd: S, cx: &mut Context, op: &Op, address: u32, mask: u32) {
    for word in 0..SIZE.div_ceil(4) {
        let mut values = chunks!(chunk => U::read(simd, cx, data_slot(op, word, SIZE), chunk));
        let row = &mut cx.warp.stack[Warp::stack_row(address) - word].0;
        if SIZE < 4 {
            let (shift, hole) = (address % 4 * 8, short_mask(SIZE) << (address % 4 * 8));
            values = chunks!(chunk => ((values[chunk] << shift) & hole) | (chunk_of(simd, row, chunk) & !hole));
        }
        merge(values, row, mask, cx.live);
    }
}

#[inline(always)]
fn store_regular<S: Simd, const SIZE: usize>(simd: S, cx: &mut Context, ip: Ip) -> Option<()> {
    let op = cx.op(ip);
    match Regular::check(simd, cx, ip, SIZE, true)? {
        Regular::Repeated(_) => return None,
        Regular::Stack(address) => write_stack::<S, SIZE>(simd, cx, op, address, cx.live),
        Regular::Consecutive(hosts) => {
            let data = chunks!(word => cx.words(data_slot(op, word, SIZE)));
            // SAFETY: `check` has covered each chunk.
            unsafe {
                chunks!(chunk => write_chunk::<S, SIZE>(hosts[chunk], chunks!(word => chunk_of(simd, data[word], chunk))))
            };
        }
    }
    Some(())
}

#[inline(always)]
fn store<S: Simd, const SIZE: usize>(simd: S, cx: &mut Context, ip: Ip, mask: u32) -> Ip {
    let Some(spread) = Spread::check(simd, cx, ip, mask, SIZE, true) else {
        return each_lane(cx, ip, mask, SIZE, true);
    };
    let (op, offsets) = (cx.op(ip), spread.spilled());
    if spread.reach.window == Window::Local {
        if !spread.is_same() {
            return each_lane_on_stack(cx, ip, mask, SIZE, true, stack_address(&spread.reach), &offsets);
        }
        write_stack::<S, SIZE>(simd, cx, op, stack_address(&spread.reach), mask);
        return ip.wrapping_add(1);
    }
    let data = chunks!(word => cx.words(data_slot(op, word, SIZE)));
    let mut left = if spread.is_same() { 1 << first_lane(mask) } else { mask };
    for chunk in 0..4 {
        let (whole, first) = (0xff << (8 * chunk), offsets.0[chunk * 8]);
        if left & whole == whole && is_zero((chunk_of(simd, &offsets.0, chunk) - first) ^ steps(simd, SIZE)) {
            // SAFETY: `check` has checked each of the eight elements.
            unsafe { write_chunk::<S, SIZE>(spread.at(first), chunks!(word => chunk_of(simd, data[word], chunk))) };
            left &= !whole;
        }
    }
    for lane in lanes(left) {
        // SAFETY: `check` has checked the range and alignment of every offset.
        unsafe { write_lane(spread.at(offsets.0[lane % LANES]), SIZE, chunks!(word => data[word][lane % LANES])) };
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
    match Spread::check(simd, cx, ip, mask, 4, true).filter(|spread| spread.reach.window != Window::Local) {
        Some(spread) if spread.is_same() => {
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

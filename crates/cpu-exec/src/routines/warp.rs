//! Operations across the lanes of a warp, and values that come from the launch.
//!
//! An exchange takes its value in slot 1 and its member mask in slot 2. It first calls [`exchanged`].

use fearless_simd::prelude::*;

use super::vector::{U, Value, W, chunk_of, compact, ones, signed, write_plane};
use super::{Effect, Routine};
use crate::code::{Class, Ip, LANES, Plane, first_lane, lanes};
use crate::run::{Context, Scalar, Wait};

/// Makes a [`Routine`] whose result and sources are all words.
macro_rules! words {
    ($sources:literal, $effect:ident, $body:expr) => {
        Routine {
            handlers: handlers!($body),
            result: Class::Word,
            sources: &[Class::Word; $sources],
            effect: Effect::$effect,
        }
    };
}

/// The axis of `%tid` that the immediate names.
pub static THREAD_ID: Routine = words!(0, Varies, thread_id);

/// The block's [`Scalar`] that the immediate names.
pub static BLOCK_SCALAR: Routine = words!(0, Varies, block_scalar);

/// The address of the shared variable that the immediate names.
pub static SHARED_ADDRESS: Routine = words!(0, Varies, shared_address);

/// The local address of the stack frame, plus the immediate.
pub static FRAME_ADDRESS: Routine = words!(0, None, frame_address);

/// The word of the kernel's parameter space at the immediate.
pub static PARAMETER: Routine = words!(0, None, parameter);

/// Two words of the kernel's parameter space.
pub static PARAMETER_WIDE: Routine =
    Routine { handlers: handlers!(parameter_wide), result: Class::Wide, sources: &[], effect: Effect::None };

/// The lanes that run it.
pub static ACTIVE_MASK: Routine = words!(0, Varies, active_mask);

/// Waits for the members, and gives those that have not exited. The value is ignored.
pub static MEMBERS: Routine = words!(2, Waits, members);

/// The members whose value is not zero.
pub static BALLOT: Routine = words!(2, Waits, ballot);

/// The value of the lane that the third source names.
pub static SHUFFLE: Routine = words!(3, Waits, shuffle);

/// The members that have the same value.
pub static MATCH: Routine = words!(2, Waits, matching);

/// The members' values, combined by the [`Reduction`] in the immediate.
pub static REDUCE: Routine = words!(2, Waits, reduce);

/// The operations of `redux.sync`, as names and functions.
pub static REDUCTIONS: [(&str, Reduction); 8] = [
    ("add", u32::wrapping_add),
    ("and", |a, b| a & b),
    ("or", |a, b| a | b),
    ("xor", |a, b| a ^ b),
    ("min", u32::min),
    ("max", u32::max),
    ("min signed", |a, b| (a as i32).min(b as i32) as u32),
    ("max signed", |a, b| (a as i32).max(b as i32) as u32),
];

/// Combines two values.
pub type Reduction = fn(u32, u32) -> u32;

lanewise! {
    /// For `shfl.up`: the lane to read, and above it whether that was in range.
    SOURCE_UP(lane: U, b: U, c: U) -> W {
        let source = lane - (b & 31);
        source_lane(lane, source, ones(signed(source).simd_ge(signed(last_lane(lane, c)))))
    }
    /// For `shfl.down`.
    SOURCE_DOWN(lane: U, b: U, c: U) -> W { source_within(lane, lane + (b & 31), c) }
    /// For `shfl.bfly`.
    SOURCE_BUTTERFLY(lane: U, b: U, c: U) -> W { source_within(lane, lane ^ (b & 31), c) }
    /// For `shfl.idx`.
    SOURCE_INDEX(lane: U, b: U, c: U) -> W { source_within(lane, (lane & (c >> 8)) | (b & 31 & !(c >> 8)), c) }
}

/// `c` holds a mask of the bits that name the segment, and below it the clamp (ISA, `shfl.sync`).
#[inline(always)]
fn last_lane<S: Simd>(lane: U<S>, c: U<S>) -> U<S> {
    (lane & (c >> 8)) | (c & 31 & !(c >> 8))
}

#[inline(always)]
fn source_within<S: Simd>(lane: U<S>, source: U<S>, c: U<S>) -> W<S> {
    source_lane(lane, source, ones(signed(source).simd_le(signed(last_lane(lane, c)))))
}

#[inline(always)]
fn source_lane<S: Simd>(lane: U<S>, source: U<S>, in_range: U<S>) -> W<S> {
    W { low: (source & in_range) | (lane & !in_range), high: in_range }
}

#[inline(always)]
fn broadcast<S: Simd>(simd: S, cx: &mut Context, ip: Ip, mask: u32, value: u32) -> Ip {
    U::write([U::splat(simd, value); 4], cx, cx.op(ip), mask);
    ip.wrapping_add(1)
}

#[inline(always)]
fn copy<S: Simd>(simd: S, cx: &mut Context, ip: Ip, mask: u32, words: &[u32; LANES]) -> Ip {
    U::write(chunks!(chunk => chunk_of(simd, words, chunk)), cx, cx.op(ip), mask);
    ip.wrapping_add(1)
}

#[inline(always)]
fn thread_id<S: Simd>(simd: S, cx: &mut Context, ip: Ip, mask: u32) -> Ip {
    let ids = &cx.grid.thread_ids[cx.warp.index][cx.op(ip).immediate as usize];
    copy(simd, cx, ip, mask, &ids.0)
}

#[inline(always)]
fn block_scalar<S: Simd>(simd: S, cx: &mut Context, ip: Ip, mask: u32) -> Ip {
    let index = cx.op(ip).immediate as usize;
    let value = cx.block().scalars[index];
    broadcast(simd, cx, ip, mask, value)
}

#[inline(always)]
fn shared_address<S: Simd>(simd: S, cx: &mut Context, ip: Ip, mask: u32) -> Ip {
    let offset = cx.grid.plan.shared_offset(cx.op(ip).immediate as u32);
    let address = cx.block().scalars[Scalar::SharedBase as usize] + offset;
    broadcast(simd, cx, ip, mask, address)
}

#[inline(always)]
fn frame_address<S: Simd>(simd: S, cx: &mut Context, ip: Ip, mask: u32) -> Ip {
    broadcast(simd, cx, ip, mask, cx.frame_address.wrapping_add_signed(cx.op(ip).immediate))
}

#[inline(always)]
fn parameter_word(cx: &Context, word: usize) -> u32 {
    cx.grid.parameters[word / LANES].0[word % LANES]
}

#[inline(always)]
fn parameter<S: Simd>(simd: S, cx: &mut Context, ip: Ip, mask: u32) -> Ip {
    broadcast(simd, cx, ip, mask, parameter_word(cx, cx.op(ip).immediate as usize / 4))
}

#[inline(always)]
fn parameter_wide<S: Simd>(simd: S, cx: &mut Context, ip: Ip, mask: u32) -> Ip {
    let (op, word) = (cx.op(ip), cx.op(ip).immediate as usize / 4);
    let (low, high) = (parameter_word(cx, word), parameter_word(cx, word + 1));
    W::write([W { low: U::splat(simd, low), high: U::splat(simd, high) }; 4], cx, op, mask);
    ip.wrapping_add(1)
}

#[inline(always)]
fn active_mask<S: Simd>(simd: S, cx: &mut Context, ip: Ip, mask: u32) -> Ip {
    broadcast(simd, cx, ip, mask, mask)
}

/// Every member's value, or `None` if some members have yet to arrive.
#[inline(always)]
fn exchanged<S: Simd>(simd: S, cx: &Context, ip: Ip, mask: u32) -> Option<Plane> {
    let [_, value, members, ..] = cx.op(ip).slots;
    if let Some(exchange) = &cx.exchange {
        return Some(exchange.values);
    }
    let absent = cx.live & !mask;
    let is_complete = absent == 0
        || compact(chunks!(chunk => (U::read(simd, cx, members, chunk) & absent).simd_eq(0))) & mask == mask;
    is_complete.then(|| Plane(*cx.words(value)))
}

#[inline(always)]
fn members<S: Simd>(simd: S, cx: &mut Context, ip: Ip, mask: u32) -> Ip {
    if exchanged(simd, cx, ip, mask).is_none() {
        return cx.retry(ip, mask, Wait::Members);
    }
    among_members(simd, cx, ip, mask, u32::MAX)
}

#[inline(always)]
fn ballot<S: Simd>(simd: S, cx: &mut Context, ip: Ip, mask: u32) -> Ip {
    let Some(values) = exchanged(simd, cx, ip, mask) else { return cx.retry(ip, mask, Wait::Members) };
    among_members(simd, cx, ip, mask, !compact(chunks!(chunk => chunk_of(simd, &values.0, chunk).simd_eq(0))))
}

/// Gives each lane those of `set` that are its live members.
#[inline(always)]
fn among_members<S: Simd>(simd: S, cx: &mut Context, ip: Ip, mask: u32, set: u32) -> Ip {
    let [result, _, members, ..] = cx.op(ip).slots;
    let set = set & cx.present(mask);
    write_plane(chunks!(chunk => U::read(simd, cx, members, chunk) & set), cx, result, mask);
    ip.wrapping_add(1)
}

#[inline(always)]
fn shuffle<S: Simd>(simd: S, cx: &mut Context, ip: Ip, mask: u32) -> Ip {
    let Some(values) = exchanged(simd, cx, ip, mask) else { return cx.retry(ip, mask, Wait::Members) };
    let (op, sources) = (cx.op(ip), cx.words(cx.op(ip).slots[3]));
    let results = chunks!(chunk => {
        U::from_fn(simd, #[inline(always)] |lane| values.0[sources[chunk * 8 + lane] as usize % LANES])
    });
    U::write(results, cx, op, mask);
    ip.wrapping_add(1)
}

#[inline(always)]
fn matching<S: Simd>(simd: S, cx: &mut Context, ip: Ip, mask: u32) -> Ip {
    let Some(values) = exchanged(simd, cx, ip, mask) else { return cx.retry(ip, mask, Wait::Members) };
    let (members, present, mut results) = (cx.words(cx.op(ip).slots[2]), cx.present(mask), [0; LANES]);
    for lane in lanes(mask) {
        let same = compact(chunks!(chunk => chunk_of(simd, &values.0, chunk).simd_eq(values.0[lane])));
        results[lane] = same & members[lane] & present;
    }
    copy(simd, cx, ip, mask, &results)
}

#[inline(always)]
fn reduce<S: Simd>(simd: S, cx: &mut Context, ip: Ip, mask: u32) -> Ip {
    let Some(values) = exchanged(simd, cx, ip, mask) else { return cx.retry(ip, mask, Wait::Members) };
    let (members, combine) = (cx.words(cx.op(ip).slots[2]), REDUCTIONS[cx.op(ip).immediate as usize].1);
    let (mut results, mut left) = ([0; LANES], mask);
    while left != 0 {
        let group = (members[first_lane(left)] & cx.present(mask)) | 1 << first_lane(left);
        let total = lanes(group).map(|lane| values.0[lane]).reduce(combine).unwrap_or(0);
        lanes(group & left).for_each(|lane| results[lane] = total);
        left &= !group;
    }
    copy(simd, cx, ip, mask, &results)
}

//! Eight lanes of each kind of value, and the macros that turn functions of them into handlers.

use fearless_simd::prelude::*;
use fearless_simd::{f32x8, f64x8, i32x8, mask32x8, u32x8, u64x4};

use crate::code::{Class, LANES, Op, Slot};
use crate::run::Context;

/// The SIMD that needs no check.
#[cfg(target_arch = "x86_64")]
pub type Baseline = fearless_simd::Sse2;
/// The SIMD that needs no check.
#[cfg(target_arch = "aarch64")]
pub type Baseline = fearless_simd::Neon;

/// Unsigned words.
pub type U<S> = u32x8<S>;
/// Signed words.
pub type I<S> = i32x8<S>;
/// `f32`. Writing it to a register gives every NaN the bits that a GPU does.
pub type F<S> = f32x8<S>;
/// `f64`.
pub type D<S> = f64x8<S>;
/// Predicates.
pub type P<S> = mask32x8<S>;

/// 64-bit integers.
#[derive(Clone, Copy)]
pub struct W<S: Simd> {
    /// The low halves.
    pub low: U<S>,
    /// The high halves.
    pub high: U<S>,
}

/// A warp's worth, as four chunks of eight lanes.
pub type Chunks<T> = [T; 4];

/// Makes [`Handlers`](super::Handlers) from a function that is generic over the SIMD level.
macro_rules! handlers {
    ($body:expr) => {{
        use $crate::code::Ip;
        use $crate::run::Context;
        unsafe fn baseline(cx: &mut Context, ip: Ip, mask: u32) -> Ip {
            // SAFETY: every processor of the architecture has it.
            $body(unsafe { $crate::routines::vector::Baseline::assume_supported() }, cx, ip, mask)
        }
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx2,bmi1,bmi2,cmpxchg16b,f16c,fma,fxsr,lzcnt,movbe,popcnt,xsave")]
        unsafe fn avx2(cx: &mut Context, ip: Ip, mask: u32) -> Ip {
            $body(fearless_simd::Avx2::assume_supported(), cx, ip, mask)
        }
        $crate::routines::Handlers {
            baseline,
            #[cfg(target_arch = "x86_64")]
            avx2,
        }
    }};
}

/// Evaluates an expression for each chunk. A loop or closure might not be unrolled or inlined.
macro_rules! chunks {
    ($chunk:ident => $value:expr) => {
        [chunks!(@ $chunk 0 $value), chunks!(@ $chunk 1 $value), chunks!(@ $chunk 2 $value), chunks!(@ $chunk 3 $value)]
    };
    (@ $chunk:ident $index:literal $value:expr) => {{
        let $chunk: usize = $index;
        $value
    }};
}

/// Defines [`Routine`](super::Routine)s from functions of eight lanes.
macro_rules! lanewise {
    ($($(#[$doc:meta])* $name:ident($($source:ident: $kind:ident),+) -> $result:ident $body:block)*) => {$(
        $(#[$doc])*
        pub static $name: $crate::routines::Routine = {
            use $crate::code::Ip;
            use $crate::routines::vector::{Baseline, Value};
            #[inline(always)]
            fn apply<S: Simd>($($source: $kind<S>),+) -> $result<S> $body
            #[inline(always)]
            fn run<S: Simd>(simd: S, cx: &mut $crate::run::Context, ip: Ip, mask: u32) -> Ip {
                let op = cx.op(ip);
                let [_, $($source,)+ ..] = op.slots;
                let results = chunks!(chunk => apply($(<$kind<S>>::read(simd, cx, $source, chunk)),+));
                <$result<S>>::write(results, cx, op, mask);
                ip.wrapping_add(1)
            }
            $crate::routines::Routine {
                handlers: handlers!(run),
                result: <$result<Baseline>>::CLASS,
                sources: &[$(<$kind<Baseline>>::CLASS),+],
                effect: $crate::routines::Effect::None,
            }
        };
    )*};
}

/// Eight lanes of something that a register holds.
pub trait Value<S: Simd>: Copy {
    /// The register's class.
    const CLASS: Class;

    /// Reads one chunk of a slot.
    fn read(simd: S, cx: &Context, slot: Slot, chunk: usize) -> Self;

    /// Writes the lanes of `mask` to the operation's destination.
    fn write(values: Chunks<Self>, cx: &mut Context, op: &Op, mask: u32);
}

/// One chunk of a plane.
#[inline(always)]
pub fn chunk_of<S: Simd>(simd: S, words: &[u32; LANES], chunk: usize) -> U<S> {
    U::load_array(simd, words.as_chunks().0[chunk])
}

/// One chunk of a lane mask.
#[inline(always)]
pub fn expand<S: Simd>(simd: S, mask: u32, chunk: usize) -> P<S> {
    let bits = U::load_array(simd, [1, 2, 4, 8, 16, 32, 64, 128]) << (8 * chunk as u32);
    (U::splat(simd, mask) & bits).simd_eq(bits)
}

/// The lane mask of four chunks.
#[inline(always)]
pub fn compact<S: Simd>([a, b, c, d]: Chunks<P<S>>) -> u32 {
    (a.to_bitmask() | b.to_bitmask() << 8 | c.to_bitmask() << 16 | d.to_bitmask() << 24) as u32
}

/// Overwrites a plane.
#[inline(always)]
pub fn store<S: Simd>(values: Chunks<U<S>>, words: &mut [u32; LANES]) {
    let chunks = words.as_chunks_mut().0;
    chunks!(chunk => values[chunk].store_array(&mut chunks[chunk]));
}

/// Overwrites the lanes of `mask` in a plane, and perhaps those that are not `live`.
#[inline(always)]
pub fn merge<S: Simd>(mut values: Chunks<U<S>>, words: &mut [u32; LANES], mask: u32, live: u32) {
    if mask != live {
        let simd = values[0].token();
        values = chunks!(chunk => expand(simd, mask, chunk).select(values[chunk], chunk_of(simd, words, chunk)));
    }
    store(values, words);
}

/// Writes the lanes of `mask` to one plane of a register.
#[inline(always)]
pub fn write_plane<S: Simd>(values: Chunks<U<S>>, cx: &mut Context, slot: Slot, mask: u32) {
    let live = cx.live;
    merge(values, cx.words_mut(slot), mask, live);
}

/// The same number in each lane.
#[inline(always)]
pub fn splat_like<S: Simd>(like: U<S>, value: u32) -> U<S> {
    U::splat(like.token(), value)
}

/// All ones where the predicate is true, which is -1.
#[inline(always)]
pub fn ones<S: Simd>(predicate: P<S>) -> U<S> {
    predicate.to_vector().bitcast()
}

/// The same bits as signed words.
#[inline(always)]
pub fn signed<S: Simd>(value: U<S>) -> I<S> {
    value.bitcast()
}

/// The bits of signed words or floats.
#[inline(always)]
pub fn bits<S: Simd>(value: impl Bytes<Bytes = <U<S> as Bytes>::Bytes>) -> U<S> {
    value.bitcast()
}

impl<S: Simd> Value<S> for U<S> {
    const CLASS: Class = Class::Word;

    #[inline(always)]
    fn read(simd: S, cx: &Context, slot: Slot, chunk: usize) -> Self {
        chunk_of(simd, cx.words(slot), chunk)
    }

    #[inline(always)]
    fn write(values: Chunks<Self>, cx: &mut Context, op: &Op, mask: u32) {
        write_plane(values, cx, op.slots[0], mask);
    }
}

impl<S: Simd> Value<S> for I<S> {
    const CLASS: Class = Class::Word;

    #[inline(always)]
    fn read(simd: S, cx: &Context, slot: Slot, chunk: usize) -> Self {
        U::read(simd, cx, slot, chunk).bitcast()
    }

    #[inline(always)]
    fn write(values: Chunks<Self>, cx: &mut Context, op: &Op, mask: u32) {
        U::write(chunks!(chunk => bits(values[chunk])), cx, op, mask);
    }
}

impl<S: Simd> Value<S> for F<S> {
    const CLASS: Class = Class::Word;

    #[inline(always)]
    fn read(simd: S, cx: &Context, slot: Slot, chunk: usize) -> Self {
        U::read(simd, cx, slot, chunk).bitcast()
    }

    #[inline(always)]
    fn write(values: Chunks<Self>, cx: &mut Context, op: &Op, mask: u32) {
        let nan = U::splat(values[0].token(), 0x7fff_ffff);
        U::write(chunks!(chunk => values[chunk].is_nan().select(nan, bits(values[chunk]))), cx, op, mask);
    }
}

impl<S: Simd> Value<S> for P<S> {
    const CLASS: Class = Class::Flag;

    #[inline(always)]
    fn read(simd: S, cx: &Context, slot: Slot, chunk: usize) -> Self {
        expand(simd, cx.flag(slot), chunk)
    }

    #[inline(always)]
    fn write(values: Chunks<Self>, cx: &mut Context, op: &Op, mask: u32) {
        let flag = compact(values) ^ op.immediate as u32;
        let flag = match op.form {
            0 => flag,
            super::WITH_AND => flag & cx.flag(op.slots[3]),
            _ => flag | cx.flag(op.slots[3]),
        };
        cx.set_flag(op.slots[0], flag, mask);
    }
}

impl<S: Simd> Value<S> for W<S> {
    const CLASS: Class = Class::Wide;

    #[inline(always)]
    fn read(simd: S, cx: &Context, slot: Slot, chunk: usize) -> Self {
        // SAFETY: the decoder has checked that the slot holds two planes.
        let [low, high] = unsafe { &*cx.plane(slot).cast::<[[u32; LANES]; 2]>() };
        Self { low: chunk_of(simd, low, chunk), high: chunk_of(simd, high, chunk) }
    }

    #[inline(always)]
    fn write(values: Chunks<Self>, cx: &mut Context, op: &Op, mask: u32) {
        let live = cx.live;
        // SAFETY: the decoder has checked that the slot is a register of two planes.
        let [low, high] = unsafe { &mut *cx.register(op.slots[0]).cast::<[[u32; LANES]; 2]>() };
        merge(chunks!(chunk => values[chunk].low), low, mask, live);
        merge(chunks!(chunk => values[chunk].high), high, mask, live);
    }
}

impl<S: Simd> Value<S> for D<S> {
    const CLASS: Class = Class::Wide;

    #[inline(always)]
    fn read(simd: S, cx: &Context, slot: Slot, chunk: usize) -> Self {
        let (first, second) = W::read(simd, cx, slot, chunk).joined();
        first.combine(second).bitcast()
    }

    #[inline(always)]
    fn write(values: Chunks<Self>, cx: &mut Context, op: &Op, mask: u32) {
        let halves = chunks!(chunk => values[chunk].split());
        W::write(chunks!(chunk => W::parted(halves[chunk].0.bitcast(), halves[chunk].1.bitcast())), cx, op, mask);
    }
}

impl<S: Simd> W<S> {
    /// Lanes 0 to 3 and 4 to 7 as whole numbers.
    #[inline(always)]
    pub fn joined(self) -> (u64x4<S>, u64x4<S>) {
        let (first, second) = self.low.interleave(self.high);
        (first.bitcast(), second.bitcast())
    }

    /// The inverse of [`W::joined`].
    #[inline(always)]
    pub fn parted(first: u64x4<S>, second: u64x4<S>) -> Self {
        let (low, high) = bits(first).deinterleave(bits(second));
        Self { low, high }
    }
}

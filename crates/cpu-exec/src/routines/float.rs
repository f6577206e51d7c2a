//! Floating-point routines. They round to nearest unless their name says otherwise.

use fearless_simd::prelude::*;

use super::vector::{D, F, I, P, U, bits, ones, signed, splat_like};

const SIGN: u32 = 0x8000_0000;
const EXPONENT: u32 = 0x7f80_0000;

/// The one NaN that a GPU makes in both 16-bit formats.
const HALF_NAN: u32 = 0x7fff;

lanewise! {
    ADD(a: F, b: F) -> F { a + b }
    SUB(a: F, b: F) -> F { a - b }
    MUL(a: F, b: F) -> F { a * b }
    FMA(a: F, b: F, c: F) -> F { a.mul_add_precise(b, c) }
    DIV(a: F, b: F) -> F { a / b }
    SQRT(a: F) -> F { a.sqrt() }
    /// -0 is below +0, and a NaN loses to a number.
    MIN(a: F, b: F) -> F { a.simd_eq(b).select(float(bits(a) | bits(b)), quiet(a).min_precise(quiet(b))) }
    /// -0 is below +0, and a NaN loses to a number.
    MAX(a: F, b: F) -> F { a.simd_eq(b).select(float(bits(a) & bits(b)), quiet(a).max_precise(quiet(b))) }
    /// Subnormal numbers become zeros of the same sign.
    FLUSH(a: F) -> U { bits(flush(a)) }
    ADD_FLUSHED(a: F, b: F) -> F { flush(flush(a) + flush(b)) }
    MUL_FLUSHED(a: F, b: F) -> F { flush(flush(a) * flush(b)) }
    FMA_FLUSHED(a: F, b: F, c: F) -> F { flush(flush(a).mul_add_precise(flush(b), flush(c))) }
    /// Clamps to 0 to 1. NaN becomes 0.
    SATURATE(a: F) -> U { bits(a.min(1.0)) & ones(a.simd_gt(0.0)) }
    FMA_TOWARD_ZERO(a: F, b: F, c: F) -> F { float(Inexact::fma(a, b, c).truncated()) }
    FMA_UP(a: F, b: F, c: F) -> F { Inexact::fma(a, b, c).up() }
    FMA_DOWN(a: F, b: F, c: F) -> F { -Inexact::fma(-a, b, -c).up() }
    /// Rounds to odd, so that rounding again to a narrower format is the same as rounding once.
    FMA_TO_ODD(a: F, b: F, c: F) -> F {
        let result = Inexact::fma(a, b, c);
        float(result.truncated() | (ones(result.too_large | result.too_small) & 1))
    }
    /// Within one unit in the last place, and exact for integers.
    EXP2(a: F) -> F {
        let clamped = a.max_precise(-160.0).min(130.0);
        let whole = clamped.round_ties_even();
        let x = (clamped - whole) * std::f32::consts::LN_2;
        let mut series = F::splat(a.token(), 1.0 / 5040.0);
        for coefficient in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
            series = series.mul_add(x, coefficient);
        }
        // Two factors reach the subnormal numbers and infinity, which one could not.
        let exponent: I<S> = whole.to_int();
        let (first, second) = (exponent >> 1, exponent - (exponent >> 1));
        a.is_nan().select(a, series * float(bits((first + 127) << 23)) * float(bits((second + 127) << 23)))
    }
    EQUAL(a: F, b: F) -> P { a.simd_eq(b) }
    LESS(a: F, b: F) -> P { a.simd_lt(b) }
    AT_MOST(a: F, b: F) -> P { a.simd_le(b) }
    /// Unequal, with neither a NaN.
    DIFFERS(a: F, b: F) -> P { a.simd_lt(b) | b.simd_lt(a) }
    ORDERED(a: F, b: F) -> P { a.simd_eq(a) & b.simd_eq(b) }
    ROUND(a: F) -> F { a.round_ties_even() }
    TRUNCATE(a: F) -> F { a.trunc() }
    FLOOR(a: F) -> F { a.floor() }
    CEILING(a: F) -> F { a.ceil() }
    FROM_SIGNED(a: I) -> U { bits(a.to_float::<F<S>>()) }
    FROM_UNSIGNED(a: U) -> U { bits(a.to_float::<F<S>>()) }
    /// Truncates and saturates. NaN becomes 0.
    TO_SIGNED(a: F) -> I { a.to_int_precise() }
    /// Truncates and saturates. NaN becomes 0.
    TO_UNSIGNED(a: F) -> U { a.to_int_precise() }

    /// From the `f16` in the low half.
    FROM_HALF(a: U) -> F {
        let (magnitude, sign) = ((a & 0x7fff) << 13, (a & 0x8000) << 16);
        let subnormal = bits(float(magnitude + (113 << 23)) - f32::from_bits(113 << 23));
        let normal = (magnitude + (112 << 23)) | (ones(signed(magnitude).simd_ge(31 << 23)) & EXPONENT);
        float(signed(magnitude).simd_lt(1 << 23).select(subnormal, normal) | sign)
    }
    /// To an `f16` in the low half.
    TO_HALF(a: F) -> U {
        let magnitude = bits(a.abs());
        // Adding 0.5 leaves the bits of a subnormal `f16`, rounded, at the bottom.
        let subnormal = bits(a.abs() + 0.5) - 0.5_f32.to_bits();
        let normal = (round_off(magnitude, 13) - (112 << 10)).min(0x7c00);
        let finite = signed(magnitude).simd_lt(113 << 23).select(subnormal, normal) | (bits(a) & SIGN) >> 16;
        a.is_nan().select(splat_like(finite, HALF_NAN), finite)
    }
    /// To a `bf16` in the low half.
    TO_BRAIN(a: F) -> U { a.is_nan().select(splat_like(bits(a), HALF_NAN), round_off(bits(a), 16)) }

    ADD_DOUBLE(a: D, b: D) -> D { a + b }
    SUB_DOUBLE(a: D, b: D) -> D { a - b }
    MUL_DOUBLE(a: D, b: D) -> D { a * b }
    FMA_DOUBLE(a: D, b: D, c: D) -> D { a.mul_add_precise(b, c) }
    DIV_DOUBLE(a: D, b: D) -> D { a / b }
    SQRT_DOUBLE(a: D) -> D { a.sqrt() }
    MIN_DOUBLE(a: D, b: D) -> D { (a.simd_lt(b) | b.is_nan() | (a.simd_eq(b) & a.is_sign_negative())).select(a, b) }
    MAX_DOUBLE(a: D, b: D) -> D { (b.simd_lt(a) | b.is_nan() | (a.simd_eq(b) & b.is_sign_negative())).select(a, b) }
    EQUAL_DOUBLE(a: D, b: D) -> P { a.simd_eq(b).into() }
    LESS_DOUBLE(a: D, b: D) -> P { a.simd_lt(b).into() }
    AT_MOST_DOUBLE(a: D, b: D) -> P { a.simd_le(b).into() }
    DIFFERS_DOUBLE(a: D, b: D) -> P { (a.simd_lt(b) | b.simd_lt(a)).into() }
    ORDERED_DOUBLE(a: D, b: D) -> P { (a.simd_eq(a) & b.simd_eq(b)).into() }
    TO_DOUBLE(a: F) -> D { widen(a) }
    FROM_DOUBLE(a: D) -> F { narrow(a) }
    SIGNED_TO_DOUBLE(a: I) -> D { D::from_fn(a.token(), #[inline(always)] |lane| a[lane].into()) }
}

/// A result rounded to nearest, and how its magnitude compares with the exact one's.
struct Inexact<S: Simd> {
    nearest: U<S>,
    too_large: P<S>,
    too_small: P<S>,
}

impl<S: Simd> Inexact<S> {
    /// The product is exact in `f64`, and Knuth's two-sum recovers what the addition loses. The first rounding cannot
    /// cross an `f32`, so the result is one of the two that enclose the exact value.
    #[inline(always)]
    fn fma(a: F<S>, b: F<S>, c: F<S>) -> Self {
        let (product, addend) = (widen(a) * widen(b), widen(c));
        let sum = product + addend;
        let part = sum - product;
        let lost = (product - (sum - part)) + (addend - part);
        let nearest = narrow(sum);
        // Scaled, even the least error keeps its sign as an `f32`.
        let error = narrow(((sum - widen(nearest)) + lost) * 1e90);
        let outward = float(bits(error) ^ (bits(nearest) & SIGN));
        Self { nearest: bits(nearest), too_large: outward.simd_lt(0.0), too_small: outward.simd_gt(0.0) }
    }

    #[inline(always)]
    fn truncated(&self) -> U<S> {
        self.nearest + ones(self.too_large)
    }

    #[inline(always)]
    fn up(&self) -> F<S> {
        float(signed(self.nearest).simd_lt(0).select(self.truncated(), self.nearest - ones(self.too_small)))
    }
}

#[inline(always)]
fn float<S: Simd>(a: U<S>) -> F<S> {
    a.bitcast()
}

/// Some processors let a signalling NaN win a minimum.
#[inline(always)]
fn quiet<S: Simd>(a: F<S>) -> F<S> {
    float(bits(a) | ones(a.is_nan()))
}

#[inline(always)]
fn flush<S: Simd>(a: F<S>) -> F<S> {
    float(bits(a) & !(ones((bits(a) & EXPONENT).simd_eq(0)) >> 1))
}

/// Drops `count` low bits, rounding to nearest even.
#[inline(always)]
fn round_off<S: Simd>(a: U<S>, count: u32) -> U<S> {
    (a + ((1 << (count - 1)) - 1) + ((a >> count) & 1)) >> count
}

#[inline(always)]
fn widen<S: Simd>(a: F<S>) -> D<S> {
    let (first, second) = a.widen();
    first.combine(second)
}

#[inline(always)]
fn narrow<S: Simd>(a: D<S>) -> F<S> {
    let (first, second) = a.split();
    first.narrow(second)
}

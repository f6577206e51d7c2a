//! Binary floating-point formats narrower than `f64`, which holds each of their values exactly.

use capsan_ptx::Type;

use super::Rounding;

/// A format: a sign bit, then the exponent, then the fraction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format {
    exponent_bits: u32,
    fraction_bits: u32,
    /// Without infinities, only the largest magnitude is NaN.
    has_infinity: bool,
}

impl Format {
    /// `f32`.
    pub const SINGLE: Self = Self::ieee(8, 23);
    /// `tf32`, without the 13 zeros that follow it in a register.
    pub const TENSOR: Self = Self::ieee(8, 10);
    /// `f16`.
    pub const HALF: Self = Self::ieee(5, 10);
    /// `bf16`.
    pub const BRAIN: Self = Self::ieee(8, 7);
    /// `e5m2`.
    pub const E5M2: Self = Self::ieee(5, 2);
    /// `e4m3`.
    pub const E4M3: Self = Self { has_infinity: false, ..Self::ieee(4, 3) };

    const fn ieee(exponent_bits: u32, fraction_bits: u32) -> Self {
        Self { exponent_bits, fraction_bits, has_infinity: true }
    }

    /// The format of a type, or of each of its two elements.
    pub fn of(ty: Type) -> Option<Self> {
        Some(match ty {
            Type::F32 => Self::SINGLE,
            Type::Tf32 => Self::TENSOR,
            Type::F16 | Type::F16x2 => Self::HALF,
            Type::Bf16 | Type::Bf16x2 => Self::BRAIN,
            Type::E5m2 | Type::E5m2x2 => Self::E5M2,
            Type::E4m3 | Type::E4m3x2 => Self::E4M3,
            _ => return None,
        })
    }

    /// The width.
    pub fn bits(self) -> u32 {
        1 + self.exponent_bits + self.fraction_bits
    }

    /// The sign bit.
    pub fn sign(self) -> u32 {
        1 << (self.bits() - 1)
    }

    /// The NaN that a GPU makes.
    pub fn nan(self) -> u32 {
        self.sign() - 1
    }

    /// The bits of the largest finite value.
    fn largest(self) -> u32 {
        if self.has_infinity { (self.nan() >> self.fraction_bits << self.fraction_bits) - 1 } else { self.nan() - 1 }
    }

    /// The exponent of the smallest normal value.
    fn least_exponent(self) -> i32 {
        2 - (1 << (self.exponent_bits - 1))
    }

    /// A subnormal value as a zero of the same sign.
    pub fn flush(self, bits: u32) -> u32 {
        if (bits & self.nan()) >> self.fraction_bits == 0 { bits & self.sign() } else { bits }
    }

    /// The value of the low bits.
    pub fn decode(self, bits: u32) -> f64 {
        let magnitude = bits & self.nan();
        let value = if magnitude <= self.largest() {
            let binade = (magnitude >> self.fraction_bits).saturating_sub(1);
            let significand = magnitude - (binade << self.fraction_bits);
            f64::from(significand) * power_of_two(binade as i32 + self.least_exponent() - self.fraction_bits as i32)
        } else if self.has_infinity && magnitude == self.largest() + 1 {
            f64::INFINITY
        } else {
            f64::NAN
        };
        if bits & self.sign() == 0 { value } else { -value }
    }

    /// Rounds a value to the format.
    pub fn encode(self, value: f64, rounding: Rounding) -> u32 {
        self.encode_within(value, rounding, self.largest() + 1)
    }

    /// The same, but what is too large, infinity included, becomes the largest finite value.
    pub fn encode_finite(self, value: f64, rounding: Rounding) -> u32 {
        self.encode_within(value, rounding, self.largest())
    }

    fn encode_within(self, value: f64, rounding: Rounding, limit: u32) -> u32 {
        if value.is_nan() {
            return self.nan();
        }
        let sign = if value.is_sign_negative() { self.sign() } else { 0 };
        if value.is_infinite() {
            return sign | limit;
        }
        let exponent = ((value.abs().to_bits() >> 52) as i32 - 1023).max(self.least_exponent());
        let significand = rounding.to_integer(value * power_of_two(self.fraction_bits as i32 - exponent)).abs();
        // A significand that rounded up to the next binade carries into the exponent by itself.
        let magnitude = (((exponent - self.least_exponent()) as u64) << self.fraction_bits) + significand as u64;
        let limit = if rounding.shrinks(value) { self.largest() } else { limit };
        sign | magnitude.min(limit.into()) as u32
    }
}

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

#[cfg(test)]
mod tests {
    use rustc_apfloat::ieee::{BFloat, Double, Half, Single};
    use rustc_apfloat::{Float, FloatConvert};

    use super::*;

    fn agrees_with<T: Float>(format: Format)
    where
        Double: FloatConvert<T>,
    {
        let mut state = 1_u64;
        for round in 0..20_000 {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            // Few fraction bits make ties common.
            let fraction = (state >> 12) & !((1 << (round % 52)) - 1);
            let value = f64::from_bits(state << 63 | (870 + (state >> 8) % 290) << 52 | fraction);
            for rounding in [Rounding::Nearest, Rounding::Away, Rounding::Zero, Rounding::Down, Rounding::Up] {
                let expected: T =
                    Double::from_bits(value.to_bits().into()).convert_r(rounding.into(), &mut false).value;
                let bits = format.encode(value, rounding);
                assert_eq!(u128::from(bits), expected.to_bits(), "{value:e} {rounding:?}");
                assert_eq!(format.encode(format.decode(bits), rounding), bits);
            }
        }
    }

    #[test]
    fn rounding_agrees_with_apfloat() {
        agrees_with::<Single>(Format::SINGLE);
        agrees_with::<Half>(Format::HALF);
        agrees_with::<BFloat>(Format::BRAIN);
    }

    #[test]
    fn eight_bit_formats_saturate() {
        assert_eq!(Format::E4M3.decode(Format::E4M3.encode_finite(1e3, Rounding::Nearest)), 448.0);
        assert_eq!(Format::E5M2.decode(Format::E5M2.encode_finite(f64::NEG_INFINITY, Rounding::Nearest)), -57344.0);
        assert!(Format::E4M3.decode(0x7f).is_nan());
        assert_eq!(Format::E4M3.decode(1), 2f64.powi(-9));
    }
}

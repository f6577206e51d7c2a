//! The two floats of eight bits.

/// One of them.
pub struct Format {
    fraction_bits: u32,
    bias: i32,
    /// The code of the largest finite number. Those above it are not numbers, but for E5M2's infinity.
    largest: u8,
}

pub const E4M3: Format = Format { fraction_bits: 3, bias: 7, largest: 0x7e };
pub const E5M2: Format = Format { fraction_bits: 2, bias: 15, largest: 0x7b };

const SIGN: u8 = 0x80;
const INFINITY: u8 = 0x7c;
const NAN: u8 = 0x7f;

impl Format {
    pub fn decode(&self, code: u8) -> f64 {
        let size = match code & !SIGN {
            bits if bits <= self.largest => {
                // A subnormal number has the least exponent, and no leading 1.
                let exponent = (bits >> self.fraction_bits).max(1);
                f64::from(bits - ((exponent - 1) << self.fraction_bits)) * self.unit(exponent.into())
            }
            INFINITY => f64::INFINITY,
            _ => f64::NAN,
        };
        if code & SIGN == 0 { size } else { -size }
    }

    /// Rounds to the nearest finite number, with ties to even.
    pub fn encode(&self, value: f64) -> u8 {
        if value.is_nan() {
            return NAN;
        }
        let size = value.abs().min(self.decode(self.largest));
        let exponent = ((size.to_bits() >> (f64::MANTISSA_DIGITS - 1)) as i32 - (f64::MAX_EXP - 1) + self.bias).max(1);
        let units = (size / self.unit(exponent)).round_ties_even() as u8;
        (((exponent - 1) as u8) << self.fraction_bits) + units + if value.is_sign_negative() { SIGN } else { 0 }
    }

    /// The step between the numbers of a biased exponent.
    fn unit(&self, exponent: i32) -> f64 {
        2_f64.powi(exponent - self.bias - self.fraction_bits.cast_signed())
    }
}

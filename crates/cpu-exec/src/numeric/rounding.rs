//! Rounding modes, and `f64` arithmetic in each.

use std::cmp::Ordering;

use rustc_apfloat::{Float, Round, ieee};

/// Which of the two nearest values an inexact result becomes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    /// `.rn`: the nearer, or the even one.
    Nearest,
    /// `.rna`: the nearer, or the larger in magnitude.
    Away,
    /// `.rz`.
    Zero,
    /// `.rm`.
    Down,
    /// `.rp`.
    Up,
}

impl Rounding {
    /// Rounds to a whole number.
    pub fn to_integer(self, value: f64) -> f64 {
        match self {
            Self::Nearest => value.round_ties_even(),
            Self::Away => value.round(),
            Self::Zero => value.trunc(),
            Self::Down => value.floor(),
            Self::Up => value.ceil(),
        }
    }

    /// Whether it rounds a value of this sign toward zero.
    pub fn shrinks(self, value: f64) -> bool {
        self == Self::Zero || self == if value.is_sign_negative() { Self::Up } else { Self::Down }
    }

    /// Corrects a result that was rounded to nearest, given how the exact value compares with it.
    pub fn correct(self, nearest: f64, exact: Ordering) -> f64 {
        let goes_down = self == Self::Down || (self == Self::Zero && nearest > 0.0);
        let goes_up = self == Self::Up || (self == Self::Zero && nearest < 0.0);
        match exact {
            Ordering::Less if goes_down => nearest.next_down(),
            Ordering::Greater if goes_up => nearest.next_up(),
            _ => nearest,
        }
    }
}

impl From<Rounding> for Round {
    fn from(rounding: Rounding) -> Self {
        match rounding {
            Rounding::Nearest => Self::NearestTiesToEven,
            Rounding::Away => Self::NearestTiesToAway,
            Rounding::Zero => Self::TowardZero,
            Rounding::Down => Self::TowardNegative,
            Rounding::Up => Self::TowardPositive,
        }
    }
}

/// `f64` arithmetic, on bits, in one mode.
#[derive(Clone, Copy)]
pub struct Double(pub Rounding);

impl Double {
    /// `a * b + c`, rounded once.
    pub fn fma(self, a: u64, b: u64, c: u64) -> u64 {
        let [x, y, z] = [a, b, c].map(f64::from_bits);
        let (product, sum) = (x * y, x * y + z);
        if is_moderate(product) && is_moderate(sum) {
            // When only the product or only the sum is inexact, the host can tell which way it erred.
            let (product_error, part) = (x.mul_add(y, -product), sum - product);
            if product_error == 0.0 || z == 0.0 {
                return self.corrected(sum, product_error + ((product - (sum - part)) + (z - part)));
            }
        }
        soft(a).mul_add_r(soft(b), soft(c), self.0.into()).value.to_bits() as u64
    }

    /// `a / b`.
    pub fn divide(self, a: u64, b: u64) -> u64 {
        let (x, y) = (f64::from_bits(a), f64::from_bits(b));
        if is_moderate(x) && is_moderate(y) {
            return self.corrected(x / y, (-x / y).mul_add(y, x) * y.signum());
        }
        soft(a).div_r(soft(b), self.0.into()).value.to_bits() as u64
    }

    /// `error` has the sign of the exact result less `nearest`.
    fn corrected(self, nearest: f64, error: f64) -> u64 {
        self.0.correct(nearest, error.partial_cmp(&0.0).unwrap_or(Ordering::Equal)).to_bits()
    }

    /// The square root.
    pub fn sqrt(self, a: u64) -> u64 {
        let a = f64::from_bits(a);
        // Scaling by a power of four keeps the residual clear of underflow.
        let scale = if a < 1.0 { 2f64.powi(200) } else { 1.0 };
        let (root, scaled_root) = (a.sqrt(), a.sqrt() * scale);
        let residual = (-scaled_root).mul_add(scaled_root, a * scale * scale);
        self.corrected(root, residual)
    }
}

/// Whether a value is so far from overflow and underflow that the error of an operation on it is exact.
fn is_moderate(value: f64) -> bool {
    (1e-150..1e150).contains(&value.abs())
}

fn soft(bits: u64) -> ieee::Double {
    ieee::Double::from_bits(bits.into())
}

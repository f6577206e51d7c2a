//! A value as a sum of origins with coefficients, plus a rest that holds no pointer.

use capsan_ptx::Var;
use smallvec::{SmallVec, smallvec};

use crate::flow::Value;

/// The coefficient 1. Coefficients have a fraction, so that `(b - a) / 4 * 4` is `b - a` again.
pub(super) const ONE: i32 = 1 << 10;
/// More terms than any address has.
const MOST_TERMS: usize = 8;

/// A variable whose bounds the twin knows by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Static<'a> {
    /// An index into the program's variables.
    Module(usize),
    /// A whole stack variable or parameter of the function.
    Whole(Var),
    /// The object that starts so many bytes into a stack frame.
    Part(Var, u64),
    /// Shared memory that the driver reserves, at the address in this special register.
    Reserved(&'a str),
    /// The driver's workspace for a cooperative launch.
    GridWorkspace,
    /// From the kernel's lowest shared variable to the end of its highest.
    AllShared,
}

impl<'a> Static<'a> {
    /// The driver's object whose address, or half of it, a special register holds.
    pub fn in_special_register(name: &'a str) -> Option<Self> {
        match name.strip_prefix("%reserved_smem_offset_") {
            Some(which) => (which != "cap").then_some(Self::Reserved(name)),
            None => (name == "%envreg1").then_some(Self::GridWorkspace),
        }
    }
}

/// Something that may be a pointer, and that the analysis does not see behind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Origin<'a> {
    /// The 8 bytes at this offset in the kernel's arguments.
    Argument(u32),
    Static(Static<'a>),
    Value(Value),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Linear<'a> {
    /// Sorted, with no zero coefficient.
    pub terms: SmallVec<[(Origin<'a>, i32); 1]>,
    /// The rest, if it is a constant.
    pub rest: Option<i64>,
    /// The rest is a multiple of 2 to this power.
    pub zeros: u8,
    /// The rest may be as large as an address.
    pub wide: bool,
    /// The value is an address in shared, local or constant space, so 32 bits of it are all of it.
    pub short: bool,
    /// The rest may take this origin away again, as in `a + k * (b - a)`, so it cannot be trusted as the root.
    pub undone: Option<Origin<'a>>,
}

impl<'a> Linear<'a> {
    pub fn constant(value: i64) -> Self {
        let (zeros, wide) = (value.trailing_zeros() as u8, value.unsigned_abs() >> 32 != 0);
        Self { terms: SmallVec::new(), rest: Some(value), zeros, wide, short: false, undone: None }
    }

    pub fn integer(zeros: u8, wide: bool) -> Self {
        Self { terms: SmallVec::new(), rest: None, zeros: zeros.min(64), wide, short: false, undone: None }
    }

    pub fn origin(origin: Origin<'a>, short: bool) -> Self {
        Self { terms: smallvec![(origin, ONE)], short, ..Self::constant(0) }
    }

    pub fn as_constant(&self) -> Option<i64> {
        self.rest.filter(|_| self.terms.is_empty())
    }

    /// The origin, if there is just one and it is added once.
    pub fn sole(&self) -> Option<Origin<'a>> {
        if let [(origin, ONE)] = self.terms[..] { Some(origin) } else { None }
    }

    /// The whole value is a multiple of 2 to this power.
    pub fn all_zeros(&self) -> u8 {
        self.zeros_without(None)
    }

    /// The value, less one of its origins, is a multiple of 2 to this power.
    pub fn zeros_without(&self, left_out: Option<Origin<'a>>) -> u8 {
        let others = self.terms.iter().filter(|&&(origin, _)| Some(origin) != left_out);
        let zeros = others.map(|&(_, coefficient)| coefficient.trailing_zeros().saturating_sub(ONE.ilog2()) as u8);
        zeros.fold(self.zeros, u8::min)
    }

    /// Whether the value, taken as an integer, may be as large as an address.
    pub fn is_wide(&self) -> bool {
        self.wide || (!self.terms.is_empty() && !self.short)
    }

    /// The origin that a difference takes away.
    pub fn subtrahend(&self) -> Option<Origin<'a>> {
        let taken = self.terms.iter().find(|&&(_, coefficient)| coefficient < 0).filter(|_| self.is_difference());
        taken.map(|&(origin, _)| origin).or(self.undone)
    }

    /// The same value with its origins counted as integers.
    pub fn forgotten(&self) -> Self {
        if self.terms.is_empty() { self.clone() } else { Self::integer(self.all_zeros(), self.is_wide()) }
    }

    /// The same origins, with a rest that is only known to be a multiple of `2^zeros`.
    pub fn blurred(mut self, zeros: u8) -> Self {
        (self.rest, self.zeros) = (None, self.zeros.min(zeros));
        self
    }

    /// `self + sign * other`.
    pub fn plus(mut self, other: &Self, sign: i32) -> Self {
        for &(origin, coefficient) in &other.terms {
            match self.terms.binary_search_by_key(&origin, |&(origin, _)| origin) {
                Ok(index) => self.terms[index].1 = self.terms[index].1.saturating_add(sign.saturating_mul(coefficient)),
                Err(index) => self.terms.insert(index, (origin, sign.saturating_mul(coefficient))),
            }
        }
        self.terms.retain(|&mut (_, coefficient)| coefficient != 0);
        self.rest = self.rest.zip(other.rest).map(|(own, other)| own.wrapping_add(other.wrapping_mul(sign.into())));
        self.zeros = self.rest.map_or(self.zeros.min(other.zeros), |rest| rest.trailing_zeros() as u8);
        self.wide |= other.wide;
        self.undone = self.undone.or(other.undone);
        self.short = (self.short || other.short) && !self.terms.is_empty();
        if self.terms.len() > MOST_TERMS { self.forgotten() } else { self }
    }

    /// `self * factor`. A multiple of a pointer is an integer, but a multiple of a difference may be divided again.
    pub fn times(&self, factor: i64) -> Self {
        let scaled = |&(origin, coefficient): &(Origin<'a>, i32)| {
            Some((origin, coefficient.checked_mul(factor.try_into().ok()?).filter(|&product| product != 0)?))
        };
        let keeps_terms = factor.unsigned_abs() == 1 || self.is_difference();
        let terms = self.terms.iter().map(scaled).collect::<Option<_>>().filter(|_| keeps_terms);
        let base = if terms.is_some() { self.clone() } else { self.forgotten() };
        Self {
            terms: terms.unwrap_or_default(),
            rest: base.rest.map(|rest| rest.wrapping_mul(factor)),
            zeros: (base.zeros + factor.trailing_zeros() as u8).min(64),
            wide: base.wide || factor.unsigned_abs() >> 32 != 0,
            short: base.short,
            undone: self.undone,
        }
    }

    /// `self / divisor`, rounded either way.
    pub fn divided(&self, divisor: i64) -> Self {
        let divisor = i32::try_from(divisor).ok().filter(|&divisor| divisor > 0 && self.is_difference());
        let exact = |&(origin, coefficient): &(Origin<'a>, i32)| {
            divisor.filter(|divisor| coefficient % divisor == 0).map(|divisor| (origin, coefficient / divisor))
        };
        match self.terms.iter().map(exact).collect() {
            Some(terms) => Self { terms, ..self.clone() }.blurred(0),
            None => Self::integer(0, self.is_wide()),
        }
    }

    /// What holds for either of two values with the same terms.
    pub fn either(mut self, other: &Self) -> Self {
        self.rest = self.rest.filter(|_| self.rest == other.rest);
        self.zeros = self.zeros.min(other.zeros);
        self.wide |= other.wide;
        self.undone = self.undone.or(other.undone);
        self.short |= other.short;
        self
    }

    fn is_difference(&self) -> bool {
        self.terms.iter().map(|&(_, coefficient)| i64::from(coefficient)).sum::<i64>() == 0
    }
}

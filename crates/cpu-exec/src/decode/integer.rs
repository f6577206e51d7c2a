//! Integer arithmetic.

use capsan_ptx::Type;

use super::builder::Builder;
use super::place::{Place, wide, word};
use crate::code::Class;
use crate::routines::{Routine, integer};

/// The routine for a value's width.
pub fn by_width(value: Place, narrow: &'static Routine, broad: &'static Routine) -> &'static Routine {
    if value.class == Class::Wide { broad } else { narrow }
}

/// The number that the low bits of a value mean in an integer type.
pub fn number(value: u64, ty: Type) -> i128 {
    let spare = 64 - ty.bits().min(64);
    if ty.is_signed() { ((value << spare) as i64 >> spare).into() } else { (value << spare >> spare).into() }
}

/// The nearest number that an integer of some width holds.
pub fn saturate(value: i128, bits: u32, signed: bool) -> i128 {
    if signed { value.clamp(-(1 << (bits - 1)), (1 << (bits - 1)) - 1) } else { value.clamp(0, (1 << bits) - 1) }
}

/// The type of each half of a packed pair.
fn half_of(ty: Type) -> Option<Type> {
    match ty {
        Type::U16x2 => Some(Type::U16),
        Type::S16x2 => Some(Type::S16),
        _ => None,
    }
}

impl Builder<'_> {
    /// A sum, as wide as `a`.
    pub fn add(&mut self, a: Place, b: Place) -> Option<Place> {
        match (a.constant(), b.part(0, a.class)?.constant()) {
            (Some(x), Some(y)) => wide(x.wrapping_add(y)).part(0, a.class),
            (_, Some(0)) => Some(a),
            _ => self.op(by_width(a, &integer::ADD, &integer::ADD_WIDE), &[a, b]),
        }
    }

    /// A difference, as wide as `a`.
    pub fn subtract(&mut self, a: Place, b: Place) -> Option<Place> {
        self.op(by_width(a, &integer::SUB, &integer::SUB_WIDE), &[a, b])
    }

    /// `add`, `sub`, `addc` and `subc`.
    pub fn add_or_subtract(&mut self) -> Option<()> {
        let (ty, subtracts) = (self.modifiers.ty()?, self.instruction.opcode.starts_with("sub"));
        let [a, b] = self.inputs([ty; 2])?;
        let result = if let Some(half) = half_of(ty).filter(|_| !subtracts) {
            self.packed(half, [a, b], |builder, [a, b]| builder.add(a, b))?
        } else if !ty.is_integer() {
            return None;
        } else if ty == Type::S32 && self.modifiers.take("sat") {
            let sign = if subtracts { -1 } else { 1 };
            self.scalar(Class::Word, [a, b], move |[a, b]| {
                saturate(number(a, ty) + sign * number(b, ty), 32, true) as u64
            })?
        } else {
            self.add_in_chain(a, b, subtracts)?
        };
        self.finish(result)
    }

    /// Adds or subtracts, with the carry flag coming in and going out as the instruction says.
    fn add_in_chain(&mut self, a: Place, b: Place, subtracts: bool) -> Option<Place> {
        let (carries_in, carries_out) = (self.instruction.opcode.ends_with('c'), self.modifiers.take("cc"));
        if !carries_in && !carries_out {
            return if subtracts { self.subtract(a, b) } else { self.add(a, b) };
        }
        let flag = self.names.carry.unwrap_or_else(|| self.variable(Class::Word));
        self.names.carry = Some(flag);
        // A GPU adds the complement, so the flag is set when there is no borrow. The ISA does not say so, but nvcc's
        // 128-bit division follows `subc.cc` with `addc` and relies on it.
        let (routine, b) = (&integer::ADD_WITH_CARRY, if subtracts { self.invert(b)? } else { b });
        let mut step = self.op(routine, &[a, b, if carries_in { flag } else { word(subtracts.into()) }])?;
        let mut result = step.low()?;
        if a.class == Class::Wide {
            step = self.op(routine, &[a.high()?, b.high()?, step.high()?])?;
            result = self.op(&integer::PACK, &[result, step])?;
        }
        if carries_out {
            self.move_to(flag, step.high()?)?;
        }
        Some(result)
    }

    /// Applies `apply` to each half of packed pairs, extended to 32 bits.
    fn packed(
        &mut self,
        half: Type,
        [a, b]: [Place; 2],
        apply: impl Fn(&mut Self, [Place; 2]) -> Option<Place>,
    ) -> Option<Place> {
        let down = if half.is_signed() { &integer::SAR } else { &integer::SHR };
        let lows = [self.extend(a, half)?, self.extend(b, half)?];
        let highs = [self.op(down, &[a, word(16)])?, self.op(down, &[b, word(16)])?];
        let halves = [apply(self, lows)?, apply(self, highs)?];
        self.op(&integer::PACK_HALVES, &halves)
    }

    /// `mul`, `mad`, `madc`, `mul24` and `mad24`.
    pub fn multiply(&mut self) -> Option<()> {
        let (ty, part) = (self.modifiers.integer_type()?, self.modifiers.choose(&["lo", "hi", "wide"])?);
        let opcode = self.instruction.opcode;
        let (a, b) = (self.input(1, ty)?, self.input(2, ty)?);
        let addend_type = if part == "wide" && ty.bits() == 32 { Type::B64 } else { ty };
        let addend = if opcode.starts_with("mad") { Some(self.input(3, addend_type)?) } else { None };
        if let Some(addend) =
            addend.filter(|_| (opcode, part, a.class) == ("mad", "lo", Class::Word) && self.modifiers.is_empty())
        {
            let result = self.op(&integer::MAD, &[a, b, addend])?;
            return self.finish(result);
        }
        let product = if opcode.ends_with("24") {
            let field = move |x: u64| number(x << 8, ty) >> 8;
            let shift = if part == "hi" { 16 } else { 0 };
            self.scalar(Class::Word, [a, b], move |[a, b]| ((field(a) * field(b)) >> shift) as u64)?
        } else {
            self.product(ty, part, a, b)?
        };
        let result = match addend {
            None => product,
            Some(addend) if ty == Type::S32 && self.modifiers.take("sat") => {
                self.scalar(Class::Word, [product, addend], |[x, y]| (x as i32).saturating_add(y as i32) as u64)?
            }
            Some(addend) => self.add_in_chain(product, addend, false)?,
        };
        self.finish(result)
    }

    fn product(&mut self, ty: Type, part: &str, a: Place, b: Place) -> Option<Place> {
        match (part, ty.bits()) {
            ("lo", _) => self.op(by_width(a, &integer::MUL, &integer::MUL_WIDE), &[a, b]),
            ("hi", 64) if ty.is_signed() => {
                self.scalar(Class::Wide, [a, b], move |[a, b]| ((number(a, ty) * number(b, ty)) >> 64) as u64)
            }
            ("hi", 64) => self.scalar(Class::Wide, [a, b], |[a, b]| ((u128::from(a) * u128::from(b)) >> 64) as u64),
            (_, 32) => {
                let product = self.wide_product(a, b, ty.is_signed())?;
                if part == "hi" { product.high() } else { Some(product) }
            }
            (_, 16) => {
                let factors = [self.extend(a, ty)?, self.extend(b, ty)?];
                let product = self.op(&integer::MUL, &factors)?;
                if part == "hi" { self.op(&integer::SHR, &[product, word(16)]) } else { Some(product) }
            }
            _ => None,
        }
    }

    fn wide_product(&mut self, a: Place, b: Place, signed: bool) -> Option<Place> {
        match b.constant().filter(|&factor| factor.is_power_of_two() && factor < 1 << 31).map(u64::trailing_zeros) {
            Some(0) => self.widen(a, signed),
            Some(count) => self.scale(a, count, signed),
            None => self.op(if signed { &integer::MUL_WIDE_SIGNED } else { &integer::MUL_WIDE_UNSIGNED }, &[a, b]),
        }
    }

    /// `div` and `rem`. Dividing by zero gives all ones.
    pub fn divide(&mut self) -> Option<()> {
        let (ty, is_remainder) = (self.modifiers.integer_type()?, self.instruction.opcode == "rem");
        let [a, b] = self.extended_inputs([ty; 2])?;
        if a.class == Class::Wide {
            let result = self.scalar(Class::Wide, [a, b], move |[a, b]| match (ty.is_signed(), is_remainder) {
                _ if b == 0 => u64::MAX,
                (true, true) => (a as i64).wrapping_rem(b as i64) as u64,
                (true, false) => (a as i64).wrapping_div(b as i64) as u64,
                (false, true) => a % b,
                (false, false) => a / b,
            })?;
            return self.finish(result);
        }
        let routine = match (ty.is_signed(), is_remainder) {
            (true, true) => &integer::REMAINDER_SIGNED,
            (true, false) => &integer::DIVIDE_SIGNED,
            (false, true) => &integer::REMAINDER_UNSIGNED,
            (false, false) => &integer::DIVIDE_UNSIGNED,
        };
        let result = self.op(routine, &[a, b])?;
        self.finish(result)
    }

    /// The lesser or greater of two extended values.
    pub fn extreme(&mut self, [a, b]: [Place; 2], signed: bool, greater: bool) -> Option<Place> {
        if a.class == Class::Wide {
            let less = if signed { &integer::LESS_WIDE_SIGNED } else { &integer::LESS_WIDE_UNSIGNED };
            let takes_a = self.test(less, &[a, b], greater)?;
            return self.select(a, b, takes_a);
        }
        let routine = match (signed, greater) {
            (true, true) => &integer::MAX_SIGNED,
            (true, false) => &integer::MIN_SIGNED,
            (false, true) => &integer::MAX_UNSIGNED,
            (false, false) => &integer::MIN_UNSIGNED,
        };
        self.op(routine, &[a, b])
    }

    /// `abs`, `neg`, `min`, `max` and `sad`.
    pub fn magnitude(&mut self) -> Option<()> {
        let (ty, opcode) = (self.modifiers.ty()?, self.instruction.opcode);
        let element = half_of(ty).unwrap_or(ty);
        let (signed, zero) = (element.is_signed(), wide(0).part(0, Class::of_bits(ty.bits()))?);
        let result = match opcode {
            "min" | "max" => {
                let (sources, relu) = (self.extended_inputs([ty; 2])?, self.modifiers.take("relu"));
                let apply = |builder: &mut Self, sources| {
                    let result = builder.extreme(sources, signed, opcode == "max")?;
                    if relu { builder.extreme([result, zero], signed, true) } else { Some(result) }
                };
                if element == ty { apply(self, sources)? } else { self.packed(element, sources, apply)? }
            }
            _ if !ty.is_integer() => return None,
            "neg" => {
                let [a] = self.inputs([ty])?;
                self.subtract(zero, a)?
            }
            "abs" => match self.extended_inputs([ty])? {
                [a] if a.class == Class::Word => self.op(&integer::ABS, &[a])?,
                [a] => {
                    let negated = self.subtract(zero, a)?;
                    self.extreme([a, negated], true, true)?
                }
            },
            _ => {
                let [a, b, c] = self.extended_inputs([ty; 3])?;
                let (greater, lesser) = (self.extreme([a, b], signed, true)?, self.extreme([a, b], signed, false)?);
                let distance = self.subtract(greater, lesser)?;
                self.add(distance, c)?
            }
        };
        self.finish(result)
    }

    /// `dp4a` and `dp2a`.
    pub fn dot_product(&mut self) -> Option<()> {
        let (a_type, b_type) = (self.modifiers.integer_type()?, self.modifiers.integer_type()?);
        let [a, b, mut sum] = self.inputs([Type::B32; 3])?;
        let (count, first_byte) = match self.instruction.opcode {
            "dp4a" => (4, 0),
            _ => (2, if self.modifiers.choose(&["lo", "hi"])? == "hi" { 2 } else { 0 }),
        };
        for index in 0..count {
            let x = self.field(a, index * 32 / count, 32 / count, a_type.is_signed())?;
            let y = self.field(b, (first_byte + index) * 8, 8, b_type.is_signed())?;
            sum = self.op(&integer::MAD, &[x, y, sum])?;
        }
        self.finish(sum)
    }

    /// Some bits of a word, extended. They lie within it.
    pub fn field(&mut self, value: Place, start: u32, len: u32, signed: bool) -> Option<Place> {
        let at_top = if start + len == 32 { value } else { self.op(&integer::SHL, &[value, word(32 - start - len)])? };
        self.op(if signed { &integer::SAR } else { &integer::SHR }, &[at_top, word(32 - len)])
    }
}

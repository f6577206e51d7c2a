//! Comparison and selection.

use capsan_ptx::{Operand, Type};

use super::builder::Builder;
use super::float::{element_count, is_float};
use super::integer::by_width;
use super::place::{Place, single, word};
use crate::code::Class;
use crate::numeric::{Format, Rounding};
use crate::routines::{float, integer};

const COMPARISONS: [&str; 18] = [
    "eq", "ne", "lt", "le", "gt", "ge", "lo", "ls", "hi", "hs", "equ", "neu", "ltu", "leu", "gtu", "geu", "num", "nan",
];

/// The tests from which every comparison follows by swapping the operands or inverting the result.
#[derive(Clone, Copy)]
enum Test {
    Equal,
    Less,
    AtMost,
    Differs,
    Ordered,
}

impl Builder<'_> {
    /// `a` where the flag is set, and otherwise `b`.
    pub fn select(&mut self, a: Place, b: Place, flag: Place) -> Option<Place> {
        self.op(by_width(a, &integer::SELECT, &integer::SELECT_WIDE), &[a, b, flag])
    }

    /// Compares extended integers by the name of the comparison.
    pub fn compare_integers(&mut self, name: &str, signed: bool, a: Place, b: Place) -> Option<Place> {
        let less = match signed && !matches!(name, "lo" | "ls" | "hi" | "hs") {
            true => by_width(a, &integer::LESS_SIGNED, &integer::LESS_WIDE_SIGNED),
            false => by_width(a, &integer::LESS_UNSIGNED, &integer::LESS_WIDE_UNSIGNED),
        };
        match name {
            "eq" | "ne" => self.test(by_width(a, &integer::EQUAL, &integer::EQUAL_WIDE), &[a, b], name == "ne"),
            "lt" | "lo" => self.test(less, &[a, b], false),
            "ge" | "hs" => self.test(less, &[a, b], true),
            "gt" | "hi" => self.test(less, &[b, a], false),
            "le" | "ls" => self.test(less, &[b, a], true),
            _ => None,
        }
    }

    /// Compares `f32` or `f64` values by the name of the comparison.
    pub fn compare_floats(&mut self, name: &str, a: Place, b: Place) -> Option<Place> {
        let (test, sources, inverted) = match name {
            "eq" => (Test::Equal, [a, b], false),
            "neu" => (Test::Equal, [a, b], true),
            "ne" => (Test::Differs, [a, b], false),
            "equ" => (Test::Differs, [a, b], true),
            "lt" => (Test::Less, [a, b], false),
            "geu" => (Test::Less, [a, b], true),
            "gt" => (Test::Less, [b, a], false),
            "leu" => (Test::Less, [b, a], true),
            "le" => (Test::AtMost, [a, b], false),
            "gtu" => (Test::AtMost, [a, b], true),
            "ge" => (Test::AtMost, [b, a], false),
            "ltu" => (Test::AtMost, [b, a], true),
            "num" => (Test::Ordered, [a, b], false),
            "nan" => (Test::Ordered, [a, b], true),
            _ => return None,
        };
        let routine = match test {
            Test::Equal => by_width(a, &float::EQUAL, &float::EQUAL_DOUBLE),
            Test::Less => by_width(a, &float::LESS, &float::LESS_DOUBLE),
            Test::AtMost => by_width(a, &float::AT_MOST, &float::AT_MOST_DOUBLE),
            Test::Differs => by_width(a, &float::DIFFERS, &float::DIFFERS_DOUBLE),
            Test::Ordered => by_width(a, &float::ORDERED, &float::ORDERED_DOUBLE),
        };
        self.test(routine, &sources, inverted)
    }

    /// `setp` and `set`.
    pub fn comparison(&mut self) -> Option<()> {
        let name = self.modifiers.choose(&COMPARISONS)?;
        let result_type = if self.instruction.opcode == "set" { Some(self.modifiers.ty()?) } else { None };
        let (ty, flushes) = (self.modifiers.ty()?, self.modifiers.take("ftz"));
        let (a, b) = (self.input(1, ty)?, self.input(2, ty)?);
        let operation = self.modifiers.choose(&["and", "or", "xor"]);
        let other = if operation.is_some() { Some(self.input(3, Type::Pred)?) } else { None };
        let mut flags = Vec::new();
        for element in 0..element_count(ty) {
            flags.push(if is_float(ty) {
                let (a, b) = (self.unpack(a, ty, element, flushes)?, self.unpack(b, ty, element, flushes)?);
                self.compare_floats(name, a, b)?
            } else {
                let (a, b) = (self.extend(a, ty)?, self.extend(b, ty)?);
                self.compare_integers(name, ty.is_integer().then_some(ty.is_signed())?, a, b)?
            });
        }
        let is_needed_again = matches!(self.operand(0)?, Operand::Pair(_));
        let combine = |builder: &mut Self, flag: Place| match operation.zip(other) {
            None => Some(flag),
            Some((name @ ("and" | "or"), other))
                if !is_needed_again && builder.combine_in_place(flag, other, name == "and").is_some() =>
            {
                Some(flag)
            }
            Some((name, other)) => builder.bitwise(name, flag, other),
        };
        let first = combine(self, flags[0])?;
        let Some(result_type) = result_type else {
            return self.finish_pair(first, |builder| {
                let second = flags.get(1).copied().or_else(|| builder.invert(flags[0]))?;
                combine(builder, second)
            });
        };
        let truth = Format::of(result_type).map_or(u32::MAX, |format| format.encode(1.0, Rounding::Nearest));
        let mut result = self.select(word(truth), word(0), first)?;
        if let Some(&second) = flags.get(1) {
            let second = combine(self, second)?;
            let high = self.select(word(truth), word(0), second)?;
            result = self.op(&integer::PACK_HALVES, &[result, high])?;
        }
        self.finish(result)
    }

    /// `selp` and `slct`.
    pub fn selection(&mut self) -> Option<()> {
        let ty = self.modifiers.ty().filter(|&ty| Class::of_bits(ty.bits()) != Class::Quad)?;
        let chooser_type = if self.instruction.opcode == "selp" { Type::Pred } else { self.modifiers.ty()? };
        let [a, b, chooser] = self.inputs([ty, ty, chooser_type])?;
        let flag = match chooser_type {
            Type::Pred => chooser,
            Type::F32 => {
                let flushes = self.modifiers.take("ftz");
                let chooser = self.unpack(chooser, Type::F32, 0, flushes)?;
                self.compare_floats("ge", chooser, single(0.0))?
            }
            _ => self.compare_integers("ge", true, chooser, word(0))?,
        };
        let result = self.select(a, b, flag)?;
        self.finish(result)
    }
}

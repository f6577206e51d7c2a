//! Logic, shifts and bit fields.

use capsan_ptx::Type;

use super::builder::Builder;
use super::integer::{by_width, number};
use super::place::{Place, wide, word};
use crate::code::Class;
use crate::routines::integer;

/// For each mode of `prmt`, the selectors that each value of the low two bits stands for.
const PERMUTATIONS: [(&str, [u32; 4]); 6] = [
    ("f4e", [0x3210, 0x4321, 0x5432, 0x6543]),
    ("b4e", [0x5670, 0x6701, 0x7012, 0x0123]),
    ("rc8", [0x0000, 0x1111, 0x2222, 0x3333]),
    ("ecl", [0x3210, 0x3211, 0x3222, 0x3333]),
    ("ecr", [0x0000, 0x1110, 0x2210, 0x3210]),
    ("rc16", [0x1010, 0x3232, 0x1010, 0x3232]),
];

fn low_bits(count: u64) -> u64 {
    if count >= 64 { u64::MAX } else { (1 << count) - 1 }
}

impl Builder<'_> {
    /// Applies `and`, `or` or `xor`, by name, to values of any one class.
    pub fn bitwise(&mut self, name: &str, a: Place, b: Place) -> Option<Place> {
        let [flags, words, wides] = match name {
            "and" => [&integer::AND_FLAGS, &integer::AND, &integer::AND_WIDE],
            "or" => [&integer::OR_FLAGS, &integer::OR, &integer::OR_WIDE],
            "xor" => [&integer::XOR_FLAGS, &integer::XOR, &integer::XOR_WIDE],
            _ => return None,
        };
        self.op(if a.class == Class::Flag { flags } else { by_width(a, words, wides) }, &[a, b])
    }

    /// The complement of a value of any class.
    pub fn invert(&mut self, a: Place) -> Option<Place> {
        if a.class == Class::Flag {
            self.test(&integer::MOVE_FLAG, &[a], true)
        } else {
            self.bitwise("xor", a, wide(u64::MAX))
        }
    }

    /// `and`, `or`, `xor`, `not`, `cnot` and `lop3`.
    pub fn logic(&mut self) -> Option<()> {
        let ty = self.modifiers.ty().filter(|ty| ty.bits() <= 64)?;
        let result = match self.instruction.opcode {
            "not" => {
                let [a] = self.inputs([ty])?;
                self.invert(a)?
            }
            "cnot" => {
                let [a] = self.extended_inputs([ty])?;
                let is_zero = self.op(by_width(a, &integer::EQUAL, &integer::EQUAL_WIDE), &[a, wide(0)])?;
                self.select(wide(1).part(0, a.class)?, wide(0), is_zero)?
            }
            "lop3" => {
                let sources = [self.input(1, ty)?, self.input(2, ty)?, self.input(3, ty)?];
                let table = self.input(4, ty)?.constant()?;
                let result = self.truth_table(table as u32 & 0xff, &sources)?;
                let operation = self.modifiers.choose(&["and", "or"]);
                return self.finish_pair(result, |builder| {
                    let (is_set, other) =
                        (builder.test(&integer::EQUAL, &[result, word(0)], true)?, builder.input(5, Type::Pred)?);
                    builder.bitwise(operation?, is_set, other)
                });
            }
            name => {
                let [a, b] = self.inputs([ty; 2])?;
                self.bitwise(name, a, b)?
            }
        };
        self.finish(result)
    }

    /// A function of words given by its truth table, whose upper half is for a one in the first.
    fn truth_table(&mut self, table: u32, sources: &[Place]) -> Option<Place> {
        let Some((&first, rest)) = sources.split_first() else { return Some(word(table.wrapping_neg())) };
        let half = 1 << rest.len();
        let (upper, lower) = (table >> half, table & ((1 << half) - 1));
        let if_set = self.truth_table(upper, rest)?;
        if upper == lower {
            return Some(if_set);
        }
        let if_clear = self.truth_table(lower, rest)?;
        if (if_set, if_clear) == (word(u32::MAX), word(0)) {
            Some(first)
        } else {
            self.op(&integer::BLEND, &[if_set, if_clear, first])
        }
    }

    /// `shl`, `shr` and `shf`.
    pub fn shift(&mut self) -> Option<()> {
        let ty = self.modifiers.integer_type()?;
        let result = match self.instruction.opcode {
            "shl" => {
                let [a, count] = self.inputs([ty, Type::U32])?;
                self.op(by_width(a, &integer::SHL, &integer::SHL_WIDE), &[a, count])?
            }
            "shr" => match self.extended_inputs([ty, Type::U32])? {
                [a, count] if ty.is_signed() => self.op(by_width(a, &integer::SAR, &integer::SAR_WIDE), &[a, count])?,
                [a, count] => self.op(by_width(a, &integer::SHR, &integer::SHR_WIDE), &[a, count])?,
            },
            _ => {
                let [low, high, count] = self.inputs([ty, ty, Type::U32])?;
                let count = self.limit_count(count)?;
                let left = self.modifiers.choose(&["l", "r"])? == "l";
                self.op(if left { &integer::FUNNEL_LEFT } else { &integer::FUNNEL_RIGHT }, &[low, high, count])?
            }
        };
        self.finish(result)
    }

    /// Applies `.clamp` or `.wrap` to a count of bits.
    fn limit_count(&mut self, count: Place) -> Option<Place> {
        self.modifiers.ignore(&["clamp", "wrap"]);
        match (count.constant(), self.instruction.has("wrap")) {
            (Some(count), true) => Some(word(count as u32 % 32)),
            (Some(count), false) => Some(word(count.min(32) as u32)),
            (None, true) => self.op(&integer::AND, &[count, word(31)]),
            (None, false) => self.op(&integer::MIN_UNSIGNED, &[count, word(32)]),
        }
    }

    /// `popc`, `clz`, `brev`, `bfind` and `fns`.
    pub fn count_bits(&mut self) -> Option<()> {
        let ty = self.modifiers.integer_type().filter(|ty| ty.bits() >= 32)?;
        if self.instruction.opcode == "fns" {
            let sources = self.inputs([ty; 3])?;
            let result = self.scalar(Class::Word, sources, |[mask, base, offset]| {
                nth_set(mask as u32, base as u32, offset as i32)
            })?;
            return self.finish(result);
        }
        let [a] = self.inputs([ty])?;
        let result = match (self.instruction.opcode, a.class) {
            ("popc", Class::Word) => self.op(&integer::POPULATION, &[a])?,
            ("popc", _) => {
                let (low, high) = (self.op(&integer::POPULATION, &[a])?, self.op(&integer::POPULATION, &[a.high()?])?);
                self.add(low, high)?
            }
            ("brev", Class::Word) => self.op(&integer::REVERSE, &[a])?,
            ("brev", _) => {
                let halves = [self.op(&integer::REVERSE, &[a.high()?])?, self.op(&integer::REVERSE, &[a])?];
                self.op(&integer::PACK, &halves)?
            }
            ("clz", _) => self.leading_zeros(a)?,
            _ => self.highest_bit(a, ty)?,
        };
        self.finish(result)
    }

    fn leading_zeros(&mut self, a: Place) -> Option<Place> {
        let low = self.op(&integer::LEADING_ZEROS, &[a])?;
        let Some(high) = a.high() else { return Some(low) };
        let (is_short, in_low) = (self.op(&integer::EQUAL, &[high, word(0)])?, self.add(low, word(32))?);
        let in_high = self.op(&integer::LEADING_ZEROS, &[high])?;
        self.select(in_low, in_high, is_short)
    }

    fn highest_bit(&mut self, mut a: Place, ty: Type) -> Option<Place> {
        if ty.is_signed() {
            let sign = self.op(by_width(a, &integer::SAR, &integer::SAR_WIDE), &[a, word(63)])?;
            a = self.bitwise("xor", a, sign)?;
        }
        let zeros = self.leading_zeros(a)?;
        if !self.modifiers.take("shiftamt") {
            return self.subtract(word(ty.bits() - 1), zeros);
        }
        let is_empty = self.op(&integer::EQUAL, &[zeros, word(ty.bits())])?;
        self.select(word(u32::MAX), zeros, is_empty)
    }

    /// `bfe`, `bfi`, `bmsk`, `szext` and `prmt`.
    pub fn bit_field(&mut self) -> Option<()> {
        let ty = self.modifiers.integer_type().filter(|ty| ty.bits() >= 32)?;
        let result = match self.instruction.opcode {
            "bfe" => {
                let [a, start, len] = self.inputs([ty, Type::U32, Type::U32])?;
                self.extract(ty, a, start, len)?
            }
            "bfi" => match self.inputs([ty, ty, Type::U32, Type::U32])? {
                sources if ty.bits() == 32 => self.op(&integer::INSERT, &sources)?,
                sources => self.scalar(Class::Wide, sources, |[field, into, start, len]| {
                    let up = |value: u64| value.unbounded_shl(start as u32 & 0xff);
                    (up(field) & up(low_bits(len & 0xff))) | (into & !up(low_bits(len & 0xff)))
                })?,
            },
            "bmsk" => {
                let [start, len] = self.inputs([Type::U32; 2])?;
                let (start, len) = (self.limit_count(start)?, self.limit_count(len)?);
                self.op(&integer::INSERT, &[word(u32::MAX), word(0), start, len])?
            }
            "szext" => {
                let [a, len] = self.inputs([ty, Type::U32])?;
                let len = self.limit_count(len)?;
                self.extract(ty, a, word(0), len)?
            }
            _ => {
                let [a, b, mut selectors] = self.inputs([Type::B32; 3])?;
                if let Some(table) =
                    self.modifiers.take_with(|name| Some(PERMUTATIONS.iter().find(|mode| mode.0 == name)?.1))
                {
                    selectors =
                        self.scalar(Class::Word, [selectors], move |[index]| table[index as usize % 4].into())?;
                }
                self.op(&integer::PERMUTE, &[a, b, selectors])?
            }
        };
        self.finish(result)
    }

    fn extract(&mut self, ty: Type, a: Place, start: Place, len: Place) -> Option<Place> {
        match (ty, start.constant(), len.constant()) {
            (Type::U32, ..) => self.op(&integer::EXTRACT, &[a, start, len]),
            (Type::S32, Some(start), Some(len @ 1..)) if start + len <= 32 => {
                self.field(a, start as u32, len as u32, true)
            }
            _ => self.scalar(a.class, [a, start, len], move |[a, start, len]| {
                let (shifted, len) = (number(a, ty) >> (start & 0xff).min(64), (len & 0xff).min(64));
                let is_negative = ty.is_signed() && len != 0 && shifted >> (len - 1) & 1 == 1;
                if is_negative { shifted as u64 | !low_bits(len) } else { shifted as u64 & low_bits(len) }
            }),
        }
    }
}

/// `fns`: the position of the `offset`th set bit, counting up or down from `base`, or all ones.
fn nth_set(mask: u32, base: u32, offset: i32) -> u64 {
    let is_set = |position: &u32| mask.unbounded_shr(*position) & 1 == 1;
    let skipped = offset.unsigned_abs().saturating_sub(1) as usize;
    let position = match offset {
        0 => Some(base).filter(is_set),
        1.. => (base..32).filter(is_set).nth(skipped),
        _ => (0..=base.min(32)).rev().filter(is_set).nth(skipped),
    };
    position.map_or(u64::MAX, u64::from)
}

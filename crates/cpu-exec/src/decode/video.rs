//! The scalar and SIMD video instructions.

use std::cmp::Ordering;

use capsan_ptx::{Operand, Type};

use super::builder::Builder;
use super::integer::saturate;
use super::place::{Place, word};
use crate::code::Class;

type Operation = Box<dyn Fn(i128, i128) -> i128 + Send + Sync>;

/// A byte, half or whole word of a value.
#[derive(Clone, Copy)]
struct Field {
    start: u32,
    bits: u32,
}

impl Field {
    /// Reads `.b0` to `.b3`, `.h0` and `.h1`. No selector means the whole word.
    fn parse(selector: Option<&str>) -> Option<Self> {
        let Some(selector) = selector else { return Some(Self { start: 0, bits: 32 }) };
        let bits = if selector.starts_with('b') { 8 } else { 16 };
        let start = selector.get(1..)?.parse::<u32>().ok().filter(|&index| index < 32 / bits)? * bits;
        Some(Self { start, bits })
    }

    fn read(self, value: u64, signed: bool) -> i128 {
        let at_top = value << (64 - self.start - self.bits);
        if signed { (at_top as i64 >> (64 - self.bits)).into() } else { (at_top >> (64 - self.bits)).into() }
    }

    fn write(self, into: u64, value: i128) -> u64 {
        let hole = ((1 << self.bits) - 1) << self.start;
        (into & !hole) | ((value as u64) << self.start & hole)
    }
}

/// The digits of a selector such as `.b3210`, last first.
fn digits(selector: &str) -> Option<Vec<u32>> {
    selector
        .chars()
        .skip(1)
        .map(|digit| digit.to_digit(8))
        .collect::<Option<Vec<_>>>()
        .map(|list| list.into_iter().rev().collect())
}

impl<'a> Builder<'a> {
    /// An operand's word and selector.
    fn selected(&mut self, index: usize) -> Option<(Place, Option<&'a str>)> {
        match self.operand(index) {
            None => Some((word(0), None)),
            Some(&Operand::Part(reg, selector)) => Some((self.register(reg, 0)?.low()?, Some(selector))),
            Some(operand) => Some((self.source(operand, Type::B32)?, None)),
        }
    }

    fn video_operation(&mut self, name: &str) -> Option<Operation> {
        let wraps = name.starts_with("vsh") && self.modifiers.choose(&["clamp", "wrap"])? == "wrap";
        let count = move |b: i128| if wraps { b & 31 } else { b.clamp(0, 32) };
        Some(match name {
            "vadd" => Box::new(|a, b| a + b),
            "vsub" => Box::new(|a, b| a - b),
            "vavrg" => Box::new(|a, b| (a + b + i128::from(a + b >= 0)) >> 1),
            "vabsdiff" => Box::new(|a, b| (a - b).abs()),
            "vmin" => Box::new(Ord::min),
            "vmax" => Box::new(Ord::max),
            "vshl" => Box::new(move |a, b| a << count(b)),
            "vshr" => Box::new(move |a, b| a >> count(b)),
            "vset" => {
                let holds: fn(Ordering) -> bool = match self.modifiers.choose(&["eq", "ne", "lt", "le", "gt", "ge"])? {
                    "eq" => Ordering::is_eq,
                    "ne" => Ordering::is_ne,
                    "lt" => Ordering::is_lt,
                    "le" => Ordering::is_le,
                    "gt" => Ordering::is_gt,
                    _ => Ordering::is_ge,
                };
                Box::new(move |a, b| holds(a.cmp(&b)).into())
            }
            _ => return None,
        })
    }

    /// Every video instruction but `vmad`.
    pub fn video(&mut self) -> Option<()> {
        let name = self.instruction.opcode.trim_end_matches(['2', '4']);
        let count = self.instruction.opcode[name.len()..].parse().unwrap_or(1);
        let operation = self.video_operation(name)?;
        let signed = name != "vset" && self.modifiers.ty()?.is_signed();
        let (a_signed, b_signed) = (self.modifiers.ty()?.is_signed(), self.modifiers.ty()?.is_signed());
        let (saturates, secondary) = (self.modifiers.take("sat"), self.modifiers.choose(&["add", "min", "max"]));
        let secondary = secondary.map_or(Some(None), |name| self.video_operation(&format!("v{name}")).map(Some))?;
        let [(a, a_selector), (b, b_selector), (c, _)] = [self.selected(1)?, self.selected(2)?, self.selected(3)?];
        let (destination, selector) = match *self.operand(0)? {
            Operand::Part(reg, selector) => (Operand::Reg(reg), Some(selector)),
            ref whole => (whole.clone(), None),
        };
        // Each step reads two fields of `b:a`, and writes one field of the result or accumulates into it.
        let steps: Vec<[Field; 3]> = if count == 1 {
            let b = Field::parse(b_selector)?;
            vec![[Field::parse(a_selector)?, Field { start: b.start + 32, ..b }, Field::parse(selector)?]]
        } else {
            let list = |selector: Option<&str>, first| selector.map_or(Some((first..first + count).collect()), digits);
            let (from_a, from_b) = (list(a_selector, 0)?, list(b_selector, count)?);
            let field =
                |index: u32| (index < 2 * count).then_some(Field { start: index * 32 / count, bits: 32 / count });
            let step = |index: u32| {
                Some([field(*from_a.get(index as usize)?)?, field(*from_b.get(index as usize)?)?, field(index)?])
            };
            list(selector, 0)?.into_iter().map(step).collect::<Option<_>>()?
        };
        let result = self.scalar(Class::Word, [a, b, c], move |[a, b, c]| {
            steps.iter().fold(c, |result, [x, y, target]| {
                let value = operation(x.read(b << 32 | a, a_signed), y.read(b << 32 | a, b_signed));
                let value = if saturates { saturate(value, target.bits, signed) } else { value };
                match &secondary {
                    Some(combine) => combine(value, Field { start: 0, bits: 32 }.read(result, signed)) as u64,
                    None => target.write(result, value),
                }
            })
        })?;
        self.assign(&destination, result)
    }
}

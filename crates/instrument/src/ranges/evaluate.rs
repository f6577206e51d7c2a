//! What each instruction computes: a sum that equals its result in the result's bits, or the facts behind a predicate.

use capsan_ptx::{Address, Base, Instruction, Operand, Space, Symbol, Type};

use super::affine::Affine;
use super::arithmetic::equal;
use super::solver::Facts;
use super::{Known, Ranges};
use crate::flow::{At, Definition};
use crate::provenance::Static;

/// What is known when a predicate is false, and when it is true.
pub(super) type Condition = [Facts; 2];

/// An integer comparison.
pub(super) struct Comparison {
    pub left: Affine,
    pub right: Affine,
    pub relation: Relation,
    pub bits: u32,
    pub signed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Relation {
    Less,
    AtMost,
    Equal,
    Unequal,
}

impl Comparison {
    pub fn negated(self) -> Self {
        let relation = match self.relation {
            Relation::Less => Relation::AtMost,
            Relation::AtMost => Relation::Less,
            Relation::Equal => Relation::Unequal,
            Relation::Unequal => Relation::Equal,
        };
        Self { left: self.right, right: self.left, relation, ..self }
    }
}

/// Facts that cannot hold.
pub(super) fn impossible() -> Facts {
    vec![Affine::from(-1)]
}

impl<'a> Ranges<'a, '_> {
    /// The result of an instruction with one destination, if it is understood.
    pub(super) fn transfer(&mut self, at: At, instruction: &Instruction<'a>, facts: &[Affine]) -> Option<Known> {
        let ty = instruction.ty().filter(|_| instruction.is_known())?;
        if instruction.opcode == "setp" || ty == Type::Pred {
            return self.predicate(at, instruction, facts).map(Known::Condition);
        }
        if !instruction.types().all(Type::is_integer)
            || ty.bits() > 64
            || instruction.has("sat")
            || instruction.has("relu")
        {
            return None;
        }
        self.integer(at, instruction, ty, facts).map(Known::Number)
    }

    pub(super) fn number(&mut self, at: At, operand: &Operand<'a>) -> Option<Affine> {
        match *operand {
            Operand::Int(value) | Operand::Address(Address { base: Base::Absolute, offset: value }) => {
                Some(i128::from(value).into())
            }
            Operand::Reg(reg) => self.register_number(at, reg),
            Operand::Displaced(reg, offset) | Operand::Address(Address { base: Base::Reg(reg), offset }) => {
                self.register_number(at, reg)?.shifted(offset.into())
            }
            Operand::Symbol(symbol, offset) | Operand::Address(Address { base: Base::Symbol(symbol), offset }) => {
                let object = match symbol {
                    Symbol::Var(var) => Static::Whole(var),
                    Symbol::Module(_) => Static::Module(self.routine.program.variable(symbol)?),
                };
                self.object_start(object)?.shifted(offset.into())
            }
            Operand::Special(name) => self.special(name),
            _ => None,
        }
    }

    pub(super) fn condition(&self, at: At, operand: &Operand<'a>) -> Condition {
        let of = |reg| match self.routine.flow.values.read(at, reg).and_then(|value| self.known(value)) {
            Some(Known::Condition(condition)) => condition.clone(),
            _ => Condition::default(),
        };
        match *operand {
            Operand::Reg(reg) => of(reg),
            Operand::Not(reg) => negation(of(reg)),
            Operand::Int(0) => [Facts::new(), impossible()],
            Operand::Int(_) => [impossible(), Facts::new()],
            _ => Condition::default(),
        }
    }

    /// The conditions of the selects that would otherwise have made a number 0, as they do the size of a masked copy.
    pub(super) fn facts_unless_zero(&self, at: At, operand: &Operand<'a>) -> Facts {
        let flow = self.routine.flow;
        if let Some(value) = flow.operand(at, operand)
            && let &Definition::Instruction { at, kept: None, .. } = flow.values.definition(value)
            && let Some(select) = flow.instruction(at).filter(|one| one.opcode == "selp" && one.guard.is_none())
            && let [_, chosen, Operand::Int(0), predicate] = &select.operands[..]
        {
            let [_, when_true] = self.condition(at, predicate);
            return [self.facts_unless_zero(at, chosen), when_true].concat();
        }
        Facts::new()
    }

    pub(super) fn comparison(&mut self, at: At, setp: &Instruction<'a>) -> Option<Comparison> {
        let ty = setp.ty().filter(|ty| ty.is_integer())?;
        let (relation, swapped) = match setp.modifiers().next()? {
            "lt" | "lo" => (Relation::Less, false),
            "le" | "ls" => (Relation::AtMost, false),
            "gt" | "hi" => (Relation::Less, true),
            "ge" | "hs" => (Relation::AtMost, true),
            "eq" => (Relation::Equal, false),
            "ne" => (Relation::Unequal, false),
            _ => return None,
        };
        let (left, right) = (self.number(at, setp.operands.get(1)?)?, self.number(at, setp.operands.get(2)?)?);
        let (left, right) = if swapped { (right, left) } else { (left, right) };
        Some(Comparison { left, right, relation, bits: ty.bits(), signed: ty.is_signed() })
    }

    fn register_number(&self, at: At, reg: capsan_ptx::Reg) -> Option<Affine> {
        if let Known::Number(number) = self.known(self.routine.flow.values.read(at, reg)?)? {
            Some(number.clone())
        } else {
            None
        }
    }

    fn integer(&mut self, at: At, instruction: &Instruction<'a>, ty: Type, facts: &[Affine]) -> Option<Affine> {
        let (bits, signed) = (ty.bits(), ty.is_signed());
        if instruction.opcode == "ld" {
            return self.argument(at, instruction, 0);
        }
        let [a, b, c] =
            [1, 2, 3].map(|index| instruction.operands.get(index).and_then(|operand| self.number(at, operand)));
        let constant = |operand: &Option<Affine>| operand.as_ref()?.as_constant();
        let shift = constant(&b).filter(|shift| (0..bits.into()).contains(shift));
        let math = &mut self.arithmetic;
        match instruction.opcode {
            "mov" => a,
            "add" => Some(math.as_remainder(a?.plus(&b?)?)),
            "sub" => Some(math.as_remainder(a?.minus(&b?)?)),
            "neg" => a?.times(-1),
            "not" => Affine::from(-1).minus(&a?),
            "shl" => a?.times(1 << shift?),
            "cvta" => {
                let window = self.window(instruction.space())?;
                a?.plus_times(&window, if instruction.has("to") { -1 } else { 1 })
            }
            "cvt" => {
                let to = instruction.types().next()?;
                let source = if to.bits() > bits { math.exact(&a?, bits, signed, facts)? } else { a? };
                // The destination register may be wider than the type, and is then extended in turn.
                let register = self.routine.flow.values.writes(at).next().map(|value| self.routine.flow.bits(value))?;
                if register > to.bits() { math.exact(&source, to.bits(), to.is_signed(), facts) } else { Some(source) }
            }
            "mul" | "mad" => {
                let (mut a, mut b) = (a?.wrapped(bits), b?.wrapped(bits));
                if !instruction.has("lo") {
                    (a, b) = (math.exact(&a, bits, signed, facts)?, math.exact(&b, bits, signed, facts)?);
                }
                let mut product = math.product(&a, &b, facts)?;
                if instruction.has("hi") {
                    product = math.quotient(&product, 1 << bits, &[])?;
                }
                if instruction.opcode == "mad" { Some(math.as_remainder(product.plus(&c?)?)) } else { Some(product) }
            }
            "shr" => {
                let exact = math.exact(&a?, bits, signed, facts)?;
                match shift {
                    Some(shift) => math.quotient(&exact, 1 << shift, facts),
                    None => self.at_most(&exact, facts),
                }
            }
            "div" | "rem" => {
                let (a, b) =
                    (math.exact(&a?, bits, signed, facts)?, math.exact(&b?.wrapped(bits), bits, signed, facts)?);
                self.division(&a, &b, instruction.opcode == "rem", facts)
            }
            "and" => match (constant(&a), constant(&b)) {
                (_, Some(mask)) => math.and(&a?, mask as u64 & u64::MAX >> (64 - bits), bits),
                (Some(mask), _) => math.and(&b?, mask as u64 & u64::MAX >> (64 - bits), bits),
                _ => {
                    let (a, b) = (a?, b?);
                    let mask = [&a, &b]
                        .into_iter()
                        .find(|mask| math.is_uniform(mask))
                        .filter(|mask| math.solver.interval(mask).0 < 0 || math.solver.interval(mask).1 > 31);
                    let masked = mask.and_then(|mask| math.unwrapped(mask, bits - 1, false, facts));
                    match masked {
                        // A mask such as `-blockDim.x` or `~(n - 1)` is negative in every launch, and is not assumed not to be.
                        Some(mask) => self.at_most(&mask, facts),
                        None => math.within_bits(math.ones(&a, bits) & math.ones(&b, bits), &[&a, &b]),
                    }
                }
            },
            "or" | "xor" => match (constant(&a), constant(&b)) {
                (Some(a), Some(b)) => Some(if instruction.opcode == "or" { a | b } else { a ^ b }.into()),
                _ => math.combine(&a?, &b?, bits),
            },
            "bfe" => {
                let length = constant(&c)
                    .filter(|&length| length > 0 && shift.is_some_and(|start| start + length <= bits.into()))?;
                let above = math.divide(&a?, 1 << shift?, &[])?.0;
                // A high field is an index's sign, which launches seldom reach.
                match shift? + length {
                    ..16 => math.low_bits(&above, length as u32, signed),
                    _ => math.exact(&above, length as u32, signed, &[]),
                }
            }
            "bfi" => {
                let (start, length) = (constant(&c)?, constant(&self.number(at, instruction.operands.get(4)?))?);
                (start >= 0 && length > 0 && start + length <= bits.into()).then_some(())?;
                let (math, base) = (&mut self.arithmetic, b?);
                let above = math.divide(&base, 1 << start, &[])?.0;
                let [new, old] = [a?, above].map(|field| math.divide(&field, 1 << length, &[]));
                base.plus_times(&new?.1.minus(&old?.1)?, 1 << start)
            }
            "min" | "max" => {
                let (a, b) =
                    (math.exact(&a?, bits, signed, facts)?, math.exact(&b?.wrapped(bits), bits, signed, facts)?);
                math.extreme(&a, &b, instruction.opcode == "max", facts)
            }
            "abs" => {
                let a = math.exact(&a?, bits, true, facts)?;
                math.extreme(&a, &a.times(-1)?, true, facts)
            }
            "selp" => {
                let [when_false, when_true] = self.condition(at, instruction.operands.get(3)?);
                let mut arms = vec![(a?.wrapped(bits), when_true), (b?.wrapped(bits), when_false)];
                arms.retain(|(_, own)| !self.is_impossible(own));
                self.arithmetic.either(arms, facts)
            }
            "popc" | "clz" => Some(math.solver.between(0, bits.into())),
            _ => None,
        }
    }

    /// A number from 0 up to a non-negative one.
    fn at_most(&mut self, limit: &Affine, facts: &[Affine]) -> Option<Affine> {
        self.arithmetic.holds(&[Some(limit.clone())], facts).then_some(())?;
        let solver = &mut self.arithmetic.solver;
        let (_, high) = solver.bounds(limit, facts)?;
        let symbol = solver.input(0, high.max(0));
        solver.unknown_mut(symbol).definition = vec![limit.minus(&symbol.into())?];
        Some(symbol.into())
    }

    /// Division rounds towards zero, which is down only for a dividend that is not negative.
    fn division(&mut self, dividend: &Affine, divisor: &Affine, remainder: bool, facts: &[Affine]) -> Option<Affine> {
        let (math, below) = (&mut self.arithmetic, divisor.shifted(-1)?);
        if !math.holds(&[Some(dividend.clone()), Some(below.clone())], facts) {
            return None;
        }
        let pair = match divisor.as_constant() {
            Some(divisor) => math.divide(dividend, divisor, facts)?,
            None if math.is_uniform(divisor) => math.divide_by_launch(dividend, divisor)?,
            None => math.divide_by_variable(dividend, divisor)?,
        };
        Some(if remainder { pair.1 } else { pair.0 })
    }

    fn predicate(&mut self, at: At, instruction: &Instruction<'a>, facts: &[Affine]) -> Option<Condition> {
        let operand = |ranges: &Self, index: usize| Some(ranges.condition(at, instruction.operands.get(index)?));
        let (first, second, operation) = match instruction.opcode {
            "mov" => return operand(self, 1),
            "not" => return operand(self, 1).map(negation),
            "setp" => {
                let compared =
                    self.comparison(at, instruction).and_then(|one| self.decide(&one, facts)).unwrap_or_default();
                let Some(other) = operand(self, 3) else { return Some(compared) };
                (compared, other, instruction.modifiers().nth(1)?)
            }
            operation => (operand(self, 1)?, operand(self, 2)?, operation),
        };
        match operation {
            "and" => Some(self.conjunction(first, second)),
            "or" => Some(negation(self.conjunction(negation(first), negation(second)))),
            // nvcc writes a negation as an exclusive or with a constant.
            "xor" if self.is_impossible(&second[0]) => Some(negation(first)),
            "xor" if self.is_impossible(&second[1]) => Some(first),
            _ => None,
        }
    }

    fn conjunction(&self, [first_false, first_true]: Condition, [second_false, second_true]: Condition) -> Condition {
        let when_false = match (self.is_impossible(&first_false), self.is_impossible(&second_false)) {
            (true, _) => second_false,
            (_, true) => first_false,
            _ => Facts::new(),
        };
        [when_false, [first_true, second_true].concat()]
    }

    fn decide(&mut self, comparison: &Comparison, facts: &[Affine]) -> Option<Condition> {
        let Comparison { ref left, ref right, relation, bits, signed } = *comparison;
        let math = &mut self.arithmetic;
        if let Relation::Less | Relation::AtMost = relation {
            let (sides, strict) =
                ([left, right].map(|side| side.clone().wrapped(bits)), i128::from(relation == Relation::Less));
            let plain = sides.each_ref().map(|side| math.unwrapped(side, bits, signed, facts));
            // Compilers test both ends of a range at once, by comparing as unsigned a number that may be negative.
            if let (false, true, Some(index)) = (signed, math.is_for_launch, plain.iter().position(Option::is_none))
                && let Some(limit) = plain[1 - index].as_ref().filter(|limit| math.is_uniform(limit))
                && let Some(number) = math.unwrapped(&sides[index], bits, true, facts)
                && math.holds_between(limit, 0, (1 << (bits - 1)) - 1, facts)
            {
                let room = limit.minus(&number)?.shifted(if index == 0 { -strict } else { strict - 1 })?;
                let inside = [Facts::new(), vec![number, room]];
                return Some(if index == 0 { inside } else { negation(inside) });
            }
            let [left, right] =
                [0, 1].map(|index| plain[index].clone().or_else(|| math.exact(&sides[index], bits, signed, facts)));
            let room = right?.minus(&left?)?.shifted(-strict)?;
            return Some(
                [Affine::from(-1).minus(&room)?, room]
                    .map(|fact| math.of_dividend(&fact).into_iter().chain([fact]).collect()),
            );
        }
        // Two registers are equal when their difference is a multiple of the modulus, and the only one in reach is 0.
        let (mut difference, most) = (left.minus(right)?.wrapped(bits), (1 << bits) - 1);
        if !math.holds_between(&difference, -most, most, facts) {
            difference = math.exact(&difference, bits, true, &[])?;
        }
        let unequal =
            [difference.clone(), difference.times(-1)?].into_iter().find(|side| math.solver.proves(side, facts));
        let condition = [Vec::from_iter(unequal.and_then(|side| side.shifted(-1))), equal(&difference, &0.into())?];
        Some(if relation == Relation::Equal { condition } else { negation(condition) })
    }

    /// What `cvta` adds to an address in a space.
    pub(super) fn window(&mut self, space: Space) -> Option<Affine> {
        match space {
            Space::Generic | Space::Global => Some(0.into()),
            Space::Const if !self.routine.program.has_bank => Some(0.into()),
            Space::SharedCluster => None,
            // A window's place is the driver's choice, but it keeps the alignment of what is in it.
            _ => self.base(super::Named::Window(space), 1, 1 << 54).times(256),
        }
    }
}

pub(super) fn negation([when_false, when_true]: Condition) -> Condition {
    [when_true, when_false]
}

//! Keeps the code that seldom runs from sharing addresses and guards with the code that usually does.
//!
//! Natively `ptxas` folds `base + 512` into an access, and compares just before it needs a guard. If rare code named such
//! a value too, each thread would compute it ahead of the test and hold it. So rare code works it out again, from values
//! that have passed through a zero which `ptxas` can neither see nor hoist.

use capsan_ptx::{Instruction, Operand, Reg, Statement, Type};
use rustc_hash::FxHashMap;

use super::Writer;
use super::code::{compute, emit};
use crate::flow::{At, Value};

/// How many instructions are followed back.
const LONGEST_CHAIN: u32 = 6;

/// What one stretch of rare code has worked out.
#[derive(Default)]
pub(super) struct Rare<'a> {
    /// In 32 and in 64 bits.
    zeros: Option<[Operand<'a>; 2]>,
    copies: FxHashMap<Value, Reg>,
}

impl<'a> Writer<'a, '_> {
    /// Has `build` emit rare code.
    pub(super) fn rarely<T>(&mut self, build: impl FnOnce(&mut Self) -> T) -> T {
        let outer = self.rare.replace(Rare::default());
        let result = build(self);
        self.rare = outer;
        result
    }

    /// Makes the rare code that follows share nothing with what came before.
    pub(super) fn start_afresh(&mut self) {
        self.rare.iter_mut().for_each(|rare| *rare = Rare::default());
    }

    /// In rare code, emits a value again if that is cheap. It must have been computed already.
    pub(super) fn recomputed(&mut self, value: Value) -> Option<Reg> {
        self.rare.as_ref()?;
        self.recompute(value, LONGEST_CHAIN)
    }

    fn recompute(&mut self, value: Value, depth: u32) -> Option<Reg> {
        if let Some(&copy) = self.rare.as_ref()?.copies.get(&value) {
            return Some(copy);
        }
        let (flow, (at, instruction)) = (self.routine.flow, self.cheap_definition(value).filter(|_| depth > 0)?);
        let mut copy = Instruction { line: 0, ..instruction.clone() };
        for source in &mut copy.operands[1..] {
            source.rename(&mut |reg| {
                let input = flow.values.read(at, reg);
                input.and_then(|input| self.recompute(input, depth - 1).or_else(|| self.hidden(input))).unwrap_or(reg)
            });
        }
        let result = self.code.like(flow.values.definition(value).register()?);
        copy.operands[0] = Operand::Reg(result);
        self.adapt(at, &mut copy);
        self.code.push(Statement::Instruction(copy));
        Some(*self.rare.as_mut()?.copies.entry(value).or_insert(result))
    }

    /// The instruction behind a value, if holding its inputs takes no more registers than holding the value.
    fn cheap_definition(&self, value: Value) -> Option<(At, &'a Instruction<'a>)> {
        let (at, instruction) = self.routine.flow.writer(value).filter(|&(at, _)| self.routine.is_repeatable(at))?;
        let inputs: Vec<Value> = self.routine.flow.values.reads(at).collect();
        let varying = inputs.iter().filter(|&&input| !self.is_uniform(input, LONGEST_CHAIN)).count();
        let is_cheap = match instruction.opcode {
            _ if instruction.ty() == Some(Type::Pred) => varying > 0,
            _ if varying != 1 || !instruction.types().all(Type::is_integer) => false,
            "setp" => true,
            "mov" | "add" | "or" => inputs.len() == 1,
            _ => false,
        };
        (is_cheap && !inputs.contains(&Value::UNDEFINED)).then_some((at, instruction))
    }

    /// Whether a value is plainly the same in all threads, and so costs none of their registers.
    fn is_uniform(&self, value: Value, depth: u32) -> bool {
        let is_own = |operand: &Operand<'a>| matches!(operand, Operand::Special(name) if !name.starts_with("%n"));
        self.routine.flow.writer(value).is_some_and(|(at, one)| {
            let mut inputs = self.routine.flow.values.reads(at);
            self.routine.is_repeatable(at)
                && !one.operands.iter().any(is_own)
                && inputs.all(|input| depth > 0 && self.is_uniform(input, depth - 1))
        })
    }

    /// Emits a value that `ptxas` cannot tell is the same.
    fn hidden(&mut self, value: Value) -> Option<Reg> {
        let (Operand::Reg(source), bits) = (self.kept(value), self.routine.flow.bits(value)) else { return None };
        if !matches!(bits, 32 | 64) || self.is_uniform(value, LONGEST_CHAIN) {
            return Some(source);
        }
        let (rare, code) = (self.rare.as_mut()?, &mut self.code);
        let zeros = rare.zeros.get_or_insert_with(|| {
            let zero = code.unseen_zero();
            [zero.clone(), compute!(code, 64, "cvt.u64.u32", zero)]
        });
        let copy = code.like(source);
        emit!(code, format!("xor.b{bits}"), copy, source, zeros[usize::from(bits == 64)]);
        Some(*rare.copies.entry(value).or_insert(copy))
    }
}

//! Gives a test the value of a register before the function has computed it, or after it has overwritten it.

use capsan_ptx::{Guard, Instruction, Operand, Reg, Statement};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Writer;
use super::code::{Point, emit};
use crate::flow::{At, Block, Definition, Flow, Value};

pub(super) struct Early {
    /// For each register, how many values it has.
    definitions: Vec<u32>,
    /// The copies of values whose registers have others.
    copies: FxHashMap<Value, Reg>,
    /// The statements that have yet to run, and the loop whose phis have yet to change.
    pending: FxHashSet<At>,
    header: Option<Block>,
    /// What has been worked out from them.
    known: FxHashMap<Value, Reg>,
}

impl Early {
    pub fn new(flow: &Flow<'_>) -> Self {
        let mut definitions = vec![0; flow.function.register_count() as usize];
        flow.values
            .all()
            .filter_map(|value| flow.values.definition(value).register())
            .for_each(|reg| definitions[reg.0 as usize] += 1);
        let (copies, pending, header, known) = Default::default();
        Self { definitions, copies, pending, header, known }
    }

    pub fn forget_copies(&mut self) {
        self.copies.clear();
    }

    /// Says that the code which follows comes just before some statements, which may be the body of a loop.
    pub fn before(&mut self, statements: impl Iterator<Item = At>, header: Option<Block>) {
        (self.pending, self.header) = (statements.collect(), header);
        self.known.clear();
    }

    /// Takes what has been worked out, for [`Early::suppose`] to put back.
    pub fn set_aside(&mut self) -> Vec<(Value, Reg)> {
        self.known.drain().collect()
    }

    /// Says that some values are in these registers, as the loop's phis are for a later iteration.
    pub fn suppose(&mut self, phis: Vec<(Value, Reg)>) {
        self.known = phis.into_iter().collect();
    }
}

impl<'a> Writer<'a, '_> {
    /// A register that has a value wherever its definition dominates.
    pub(super) fn kept(&mut self, value: Value) -> Operand<'a> {
        let definition = self.routine.flow.values.definition(value);
        let Some(reg) = definition.register() else { return Operand::Int(0) };
        if self.early.definitions[reg.0 as usize] == 1 {
            return Operand::Reg(reg);
        } else if let Some(&copy) = self.early.copies.get(&value) {
            return Operand::Reg(copy);
        }
        let point = match *definition {
            Definition::Instruction { at, .. } => Point::Beside(at),
            Definition::Phi { block, .. } => Point::Start(block),
            Definition::Undefined | Definition::Parameter(_) => Point::Prologue,
        };
        let (copy, bits) = (self.code.like(reg), self.routine.flow.bits(value));
        let mnemonic = if bits == 1 { "mov.pred".to_owned() } else { format!("mov.b{bits}") };
        self.at_point(point, |writer| emit!(writer.code, mnemonic, copy, reg));
        self.early.copies.insert(value, copy);
        Operand::Reg(copy)
    }

    /// The same for an operand of a statement.
    pub(super) fn kept_operand(&mut self, at: At, index: usize) -> Operand<'a> {
        let operand = self.operand(at, index);
        self.routine.flow.operand(at, &operand).map_or(operand, |value| self.kept(value))
    }

    /// Emits a value ahead of the pending statements, which compute it from registers alone if they do at all.
    pub(super) fn early(&mut self, value: Value) -> Operand<'a> {
        self.work_out(value).map_or_else(|| self.kept(value), Operand::Reg)
    }

    /// The same for an operand of one of those statements.
    pub(super) fn early_operand(&mut self, at: At, mut operand: Operand<'a>) -> Operand<'a> {
        operand.rename(&mut |reg| self.early_register(at, reg));
        operand
    }

    /// The same for its guard.
    pub(super) fn early_guard(&mut self, at: At) -> Option<Guard> {
        let guard = self.instruction(at).guard?;
        Some(Guard { predicate: self.early_register(at, guard.predicate), ..guard })
    }

    /// In rare code, gives the copy of a pending access the addresses and guard that it would otherwise share.
    pub(super) fn unshare(&mut self, at: At, copy: &mut Instruction<'a>) {
        let flow = self.routine.flow;
        let mut rename = |reg| {
            let is_earlier = |&value: &Value| flow.writer(value).is_some_and(|it| !self.early.pending.contains(&it.0));
            flow.values.read(at, reg).filter(is_earlier).and_then(|value| self.recomputed(value)).unwrap_or(reg)
        };
        copy.guard.iter_mut().for_each(|guard| guard.predicate = rename(guard.predicate));
        copy.operands.iter_mut().filter(|it| matches!(it, Operand::Address(_))).for_each(|it| it.rename(&mut rename));
    }

    /// What a pending statement reads and none of them writes is in its register already.
    fn early_register(&mut self, at: At, reg: Reg) -> Reg {
        self.routine.flow.values.read(at, reg).and_then(|value| self.work_out(value)).unwrap_or(reg)
    }

    fn work_out(&mut self, value: Value) -> Option<Reg> {
        match *self.routine.flow.values.definition(value) {
            _ if let Some(&known) = self.early.known.get(&value) => Some(known),
            Definition::Phi { block, reg, .. } if self.early.header == Some(block) => Some(reg),
            Definition::Instruction { at, reg, .. } if self.early.pending.contains(&at) => {
                let mut copy = Instruction { line: 0, ..self.instruction(at).clone() };
                copy.operands[1..].iter_mut().for_each(|source| source.rename(&mut |reg| self.early_register(at, reg)));
                let result = self.code.like(reg);
                copy.operands[0] = Operand::Reg(result);
                self.adapt(at, &mut copy);
                self.code.push(Statement::Instruction(copy));
                Some(*self.early.known.entry(value).or_insert(result))
            }
            _ => self.recomputed(value),
        }
    }
}

//! A clean launch as a proof: finds the accesses that a launch with the same key must repeat exactly.

use std::ops::Range;

use capsan_ptx::Instruction;
use rustc_hash::FxHashSet;

use crate::flow::{At, Definition, Value};
use crate::plan::{Body, Check, Plan};
use crate::provenance::Root;
use crate::routine::Analysis;
use crate::taint::{Between, Taint};

struct Repeat<'a, 't> {
    kernel: &'t Analysis<'a>,
    taint: Taint<'a, 't>,
}

/// If a clean launch of a kernel proves all its checks, the argument bytes that they depend on by value.
pub(crate) fn key_bytes<'a>(kernel: &Analysis<'a>, plan: &Plan<'a>) -> Option<Vec<Range<u32>>> {
    let repeat = Repeat { kernel, taint: Taint::new(kernel, Between::Launches) };
    let checks = plan.checks.iter().filter(|check| check.fate.stays_in(Body::Full));
    // A callee that ends its thread is a branch that this analysis does not see.
    let is_whole = !kernel.callees_may_exit();
    checks
        .clone()
        .all(|check| is_whole && check.firm.is_some() && repeat.spares(check))
        .then(|| repeat.key_bytes(checks))
}

impl<'a> Repeat<'a, '_> {
    fn spares(&self, check: &Check<'a>) -> bool {
        let flow = self.kernel.flow;
        let mut inputs = check.operands(self.kernel).into_iter().chain(flow.guard(check.at).map(|(guard, _)| guard));
        !self.taint.is_decided(flow.graph.block_of(check.at)) && !inputs.any(|value| self.taint.is_tainted(value))
    }

    /// Follows the checks back to the arguments. A pointer that is only added to counts by its bounds, not its value.
    fn key_bytes<'c>(&self, checks: impl Iterator<Item = &'c Check<'a>>) -> Vec<Range<u32>>
    where
        'a: 'c,
    {
        let flow = self.kernel.flow;
        let (mut values, mut blocks, mut bytes) = (Vec::new(), Vec::new(), Vec::new());
        for check in checks {
            let has_own_root = |value| self.kernel.provenance.value(value).root == check.traced.root;
            let operands = check.operands(self.kernel).into_iter().enumerate();
            values.extend(operands.map(|(index, value)| (value, index == 0 && has_own_root(value))));
            values.extend(flow.guard(check.at).map(|(guard, _)| (guard, false)));
            blocks.push(flow.graph.block_of(check.at));
        }
        let (mut seen_values, mut seen_blocks) = (FxHashSet::default(), FxHashSet::default());
        while !values.is_empty() || !blocks.is_empty() {
            while let Some(block) = blocks.pop() {
                for decider in self.taint.deciders(block).filter(|&decider| seen_blocks.insert(decider)) {
                    blocks.push(decider);
                    values.extend(self.taint.branch(decider).map(|value| (value, false)));
                }
            }
            let Some((value, relative)) = values.pop().filter(|&entry| seen_values.insert(entry)) else { continue };
            blocks.push(flow.home(value));
            let Definition::Instruction { at, kept, .. } = *flow.values.definition(value) else {
                values.extend(flow.values.inputs(value).into_iter().map(|input| (input, relative)));
                continue;
            };
            let Some(instruction) = flow.instruction(at) else { continue };
            let is_root = relative && matches!(self.kernel.provenance.value(value).root, Root::Argument(_));
            if instruction.opcode == "ld" && !is_root {
                let length = instruction.ty().map_or(0, |ty| ty.bytes() * instruction.vector_len());
                bytes
                    .extend(self.kernel.provenance.argument_offset(at, instruction).map(|start| start..start + length));
            }
            let mut carriers =
                if relative && kept.is_none() { self.carriers(value, at, instruction) } else { Vec::new() };
            for input in flow.values.inputs(value) {
                let position = carriers.iter().position(|&carrier| carrier == input);
                values.push((input, position.map(|position| carriers.swap_remove(position)).is_some()));
            }
        }
        bytes.sort_by_key(|range| (range.start, range.end));
        bytes.dedup();
        bytes
    }

    /// The operands that bring an instruction's result its root, and that it passes on without looking at them.
    fn carriers(&self, value: Value, at: At, instruction: &Instruction<'a>) -> Vec<Value> {
        let operand = |index: &usize| self.kernel.flow.operand(at, instruction.operands.get(*index)?);
        let places: &[usize] = match instruction.opcode {
            "selp" => return [1, 2].iter().filter_map(operand).collect(),
            "mov" | "cvta" | "sub" => &[1],
            "add" => &[1, 2],
            "mad" => &[3],
            _ => &[],
        };
        let root = |value| self.kernel.provenance.value(value).root;
        places.iter().filter_map(operand).filter(|&input| root(input) == root(value)).take(1).collect()
    }
}

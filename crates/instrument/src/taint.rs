//! Finds the values that may differ between two runs of a kernel's code.
//!
//! A value is *tainted* if it comes from memory, a clock or the scheduler, from a tainted value, or from a block that
//! runs or not by a tainted branch. Too much taint only keeps a check.

use capsan_ptx::{Instruction, Operand, Symbol};
use rustc_hash::FxHashSet;

use crate::flow::{At, Block, Definition, Value};
use crate::routine::Analysis;

/// Which two runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Between {
    /// Those of one thread in two launches with the same key.
    Launches,
    /// Those of two lanes of a warp, in a block that is a whole number of warps wide.
    Lanes,
}

pub(crate) struct Taint<'a, 't> {
    kernel: &'t Analysis<'a>,
    /// The blocks whose branches decide each block. A block that no completed launch runs has none.
    deciders: Vec<Option<Vec<Block>>>,
    /// The edges that a completed launch can take.
    successors: Vec<Vec<Block>>,
    values: Vec<bool>,
    blocks: Vec<bool>,
}

impl<'a, 't> Taint<'a, 't> {
    pub fn new(kernel: &'t Analysis<'a>, between: Between) -> Self {
        let (flow, successors) = (kernel.flow, completing_edges(kernel));
        let deciders = flow.graph.control_dependences(&successors);
        let blocks = deciders.iter().map(Option::is_none).collect();
        let mut taint = Self { kernel, deciders, successors, values: vec![false; flow.values.len()], blocks };
        // Threads may meet at any two exchanges of the same form, so one tainted exchange taints all that are like it.
        let mut tainted_exchanges = FxHashSet::default();
        let mut changed = true;
        while std::mem::take(&mut changed) {
            for &block in &flow.graph.order {
                let is_tainted = |&decider: &Block| {
                    taint.blocks[decider.index()] || taint.branch(decider).any(|value| taint.is_tainted(value))
                };
                let decided = taint.deciders[block.index()].iter().flatten().any(is_tainted);
                changed |= decided && !std::mem::replace(&mut taint.blocks[block.index()], true);
            }
            for value in flow.values.all() {
                let tainted = match *flow.values.definition(value) {
                    Definition::Phi { .. } if taint.values[value.index()] => continue,
                    Definition::Undefined => false,
                    Definition::Parameter(_) => true,
                    Definition::Phi { ref inputs, .. } => inputs.iter().any(|(_, input)| taint.values[input.index()]),
                    Definition::Instruction { at, kept, .. } => flow.instruction(at).is_none_or(|instruction| {
                        let form = (instruction.opcode, instruction.modifiers);
                        let exchanges = matches!(instruction.opcode, "shfl" | "vote" | "redux" | "match")
                            && instruction.has("sync");
                        let is_decided = taint.blocks[flow.graph.block_of(at).index()]
                            || flow.guard(at).is_some_and(|(guard, _)| taint.is_tainted(guard));
                        let is_per_warp = between == Between::Lanes && taint.is_warp_index(at, instruction);
                        let tainted = is_decided
                            || !is_per_warp && flow.values.reads(at).any(|input| taint.is_tainted(input))
                            || kept.is_some_and(|kept| taint.values[kept.index()])
                            || if exchanges {
                                // Lanes that go one way meet at the same exchange, but may get different results.
                                tainted_exchanges.contains(&form)
                                    || between == Between::Lanes && !instruction.has("idx")
                            } else {
                                !taint.is_steady(at, instruction, between)
                            };
                        let spreads = if between == Between::Lanes { is_decided } else { tainted };
                        if spreads && exchanges {
                            changed |= tainted_exchanges.insert(form);
                        }
                        tainted
                    }),
                };
                changed |= tainted && !std::mem::replace(&mut taint.values[value.index()], true);
            }
        }
        taint
    }

    pub fn is_tainted(&self, value: Value) -> bool {
        value == Value::UNDEFINED || self.values[value.index()]
    }

    /// Whether a block runs or not by a tainted branch.
    pub fn is_decided(&self, block: Block) -> bool {
        self.blocks[block.index()]
    }

    /// The blocks whose branches decide directly whether a block runs.
    pub fn deciders(&self, block: Block) -> impl Iterator<Item = Block> {
        self.deciders[block.index()].iter().flatten().copied()
    }

    fn is_warp_index(&self, at: At, instruction: &Instruction<'a>) -> bool {
        let (flow, ("shr", None, [_, source, Operand::Int(5..)])) =
            (self.kernel.flow, (instruction.opcode, instruction.guard, &instruction.operands[..]))
        else {
            return false;
        };
        let writer = flow.operand(at, source).and_then(|source| self.kernel.integer_definition(source));
        writer.is_some_and(|(_, one)| one.opcode == "mov" && one.operands[1..] == [Operand::Special("%tid.x")])
    }

    fn is_steady(&self, at: At, instruction: &Instruction<'a>, between: Between) -> bool {
        let is_own = |operand: &Operand<'a>| match operand {
            Operand::Special(name) => !["%ntid", "%ctaid", "%nctaid"].iter().any(|shared| name.starts_with(shared)),
            // Each thread has its own stack.
            Operand::Symbol(Symbol::Var(_), _) => true,
            _ => false,
        };
        match instruction.opcode {
            _ if between == Between::Lanes && instruction.operands.iter().any(is_own) => false,
            "ld" => self.kernel.provenance.argument_offset(at, instruction).is_some(),
            _ => instruction.is_pure() && !instruction.reads_changing_register(),
        }
    }

    /// The values that choose among a block's successors.
    pub fn branch(&self, block: Block) -> impl Iterator<Item = Value> {
        let flow = self.kernel.flow;
        let last = flow.graph.statements(block).last().filter(|_| self.successors[block.index()].len() > 1);
        last.into_iter().flat_map(|at| flow.values.reads(at))
    }
}

/// The edges that a launch can take and still complete. One that traps or fails an assertion proves nothing.
fn completing_edges(kernel: &Analysis<'_>) -> Vec<Vec<Block>> {
    let (flow, graph) = (kernel.flow, &kernel.flow.graph);
    let (mut successors, mut doomed) = (graph.successors.clone(), vec![false; graph.len()]);
    for &block in graph.order.iter().rev().filter(|&&block| block != graph.exit()) {
        let edges = &mut successors[block.index()];
        for (_, instruction) in flow.block_instructions(block) {
            if instruction.opcode == "trap" {
                edges.remove(0);
            } else if instruction.guard.is_none() && kernel.program.external_callee(instruction) == Some("__assertfail")
            {
                edges.clear();
                break;
            }
        }
        edges.retain(|next| !doomed[next.index()]);
        doomed[block.index()] = edges.is_empty();
    }
    successors
}

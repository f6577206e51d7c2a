//! Frees registers for the large helpers, by keeping the thread's own values on its stack while they run.
//!
//! Before PTX 9.0, `ptxas` cannot be told that these calls are rare. Left to itself it makes room for them by
//! spilling in hot loops.

use capsan_ptx::{Function, Instruction, Operand, Reg, Space, Statement};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::flow::{At, Block, Flow};
use crate::insert::bytes;
use crate::insert::code::{Argument, Code, compute, emit, memory};

/// More than any helper needs.
const MOST_BYTES: usize = 128;

/// The registers to keep at each of some calls.
pub(super) struct Saves(FxHashMap<At, Vec<Reg>>);

impl Saves {
    pub fn new(function: &Function<'_>, calls: &[At]) -> Self {
        if calls.is_empty() {
            return Self(FxHashMap::default());
        }
        let flow = Flow::new(function);
        // With no loop, a spill costs as little as this would, and `ptxas` knows better which values it holds.
        let calls = if flow.graph.order.iter().any(|&block| flow.graph.is_in_loop(block)) { calls } else { &[] };
        let varying = varying(&flow);
        let live_out = live_out(&flow, &varying);
        let live_across = |&call: &At| {
            let block = flow.graph.block_of(call);
            let mut live = live_out[block.index()].clone();
            for instruction in (call + 1..flow.graph.statements(block).end).rev().filter_map(|at| flow.instruction(at))
            {
                instruction.writes(|reg| _ = instruction.guard.is_none() && live.remove(&reg));
                instruction.reads(|reg| live.extend(varying.get(&reg)));
            }
            flow.instruction(call).into_iter().for_each(|call| call.writes(|reg| _ = live.remove(&reg)));
            let mut live = Vec::from_iter(live);
            live.retain(|&reg| matches!(function.group(reg).ty.bits(), 32 | 64) && function.group(reg).vector_len == 1);
            live.sort_unstable_by_key(|&reg| (std::cmp::Reverse(function.group(reg).ty.bits()), reg.0));
            (call, live)
        };
        Self(calls.iter().map(live_across).collect())
    }

    /// Declares the place where they are kept, if any are.
    pub fn declare<'a>(&self, code: &mut Code<'a>) -> Option<Operand<'a>> {
        self.0.values().any(|live| !live.is_empty()).then(|| {
            let area = code.variable(bytes(Space::Local, "__capsan_saved", 8, MOST_BYTES));
            code.push(Statement::Variable(area));
            area.operand()
        })
    }

    /// Emits a call, between the stores and the loads.
    pub fn around<'a>(
        &self,
        code: &mut Code<'a>,
        area: Option<&Operand<'a>>,
        at: At,
        call: impl FnOnce(&mut Code<'a>),
    ) {
        let Some((area, live)) = area.zip(self.0.get(&at)) else { return call(code) };
        let place = |next: &mut usize, &reg: &Reg| {
            let bits = code.function.group(reg).ty.bits();
            let offset = std::mem::replace(next, *next + bits as usize / 8);
            (*next <= MOST_BYTES).then_some((reg, bits, offset))
        };
        let places: Vec<_> = live.iter().scan(0, place).collect();
        let start = compute!(code, 32, "mov.u32", area);
        for &(reg, bits, offset) in &places {
            emit!(code, format!("st.local.b{bits}"), memory(&start, offset), reg);
        }
        call(code);
        // If `ptxas` knew the place, it would keep the values in registers after all.
        let start = compute!(code, 32, "add.u32", code.unseen_zero(), start);
        for (reg, bits, offset) in places {
            emit!(code, format!("ld.local.b{bits}"), reg, memory(&start, offset));
        }
    }
}

/// The registers that may differ between threads. `ptxas` can compute the others again, or has other places for them.
fn varying(flow: &Flow<'_>) -> FxHashSet<Reg> {
    let is_source = |one: &Instruction<'_>| {
        let is_own = |operand: &Operand<'_>| matches!(operand, Operand::Special(name) if name.starts_with("%tid") || name.starts_with("%lane"));
        one.operands.iter().any(is_own) || !one.is_pure() && !matches!(one.space(), Space::Param | Space::Const)
    };
    let (mut readers, mut pending) = (FxHashMap::<Reg, Vec<&Instruction<'_>>>::default(), Vec::new());
    for (_, instruction) in flow.instructions() {
        instruction.reads(|reg| readers.entry(reg).or_default().push(instruction));
        pending.extend(is_source(instruction).then_some(instruction));
    }
    let mut varying = FxHashSet::default();
    while let Some(instruction) = pending.pop() {
        instruction.writes(|reg| {
            varying.insert(reg);
            pending.extend(readers.remove(&reg).unwrap_or_default());
        });
    }
    varying
}

/// For each block, those of some registers that are live at its end.
fn live_out(flow: &Flow<'_>, wanted: &FxHashSet<Reg>) -> Vec<FxHashSet<Reg>> {
    let (mut killed, mut pending) = (FxHashSet::<(Block, Reg)>::default(), Vec::new());
    for (at, instruction) in flow.instructions() {
        let block = flow.graph.block_of(at);
        instruction.reads(|reg| {
            pending.extend((wanted.contains(&reg) && !killed.contains(&(block, reg))).then_some((block, reg)))
        });
        instruction.writes(|reg| killed.extend(instruction.guard.is_none().then_some((block, reg))));
    }
    let mut live = vec![FxHashSet::default(); flow.graph.len()];
    while let Some((block, reg)) = pending.pop() {
        for &from in &flow.graph.predecessors[block.index()] {
            if live[from.index()].insert(reg) && !killed.contains(&(from, reg)) {
                pending.push((from, reg));
            }
        }
    }
    live
}

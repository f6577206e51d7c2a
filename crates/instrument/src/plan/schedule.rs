//! Orders the statements of each block into *regions*, whose accesses can all be tested before the first of them runs.
//!
//! A test that comes between two loads would keep the second from starting until the first is used. So loads move up
//! past whatever they do not depend on, and a block has only as many regions as it has loads that feed addresses.

use std::ops::Range;

use capsan_ptx::{Instruction, Reg, Statement};
use rustc_hash::{FxHashMap, FxHashSet};

use super::groups::{Group, groups};
use super::induction::{Stepping, Trips};
use super::{Body, Plan};
use crate::flow::{At, Block, Value};
use crate::provenance::Root;
use crate::routine::Analysis;

/// The most checks in one region. Each takes a bit in a mask, and room in the thread's stack.
pub(crate) const MOST_CHECKS: usize = 16;
/// A test before a loop costs about as much as the tests of so many iterations.
const LEAST_ITERATIONS: u32 = 5;
/// The most instructions that a test repeats to have one value early.
const LONGEST_CHAIN: u32 = 64;

/// What a body is made of.
pub(crate) enum Part {
    Plain(Vec<At>),
    Region(Region),
    Loop(Box<Hoisted>),
}

pub(crate) struct Region {
    pub statements: Vec<At>,
    /// Indices into the plan.
    pub checks: Vec<usize>,
    /// Those checks, by the tests that stand for them. With none, each is made exactly.
    pub groups: Vec<Group>,
    /// Whether all lanes of a warp run it together, and must go on doing so.
    pub is_converged: bool,
}

/// A loop of one block, whose accesses are tested before its first iteration.
pub(crate) struct Hoisted {
    pub block: Block,
    pub trips: Trips,
    pub checks: Vec<usize>,
    pub groups: Vec<Group>,
    /// The phis that those depend on.
    pub phis: Vec<Value>,
    /// The 32-bit values that must not wrap for addresses to step evenly, each with whether it is signed.
    pub extended: Vec<(Value, bool)>,
    /// What lies between its label and its jump.
    pub parts: Vec<Part>,
    pub is_converged: bool,
}

struct Scheduler<'a, 's> {
    plan: &'s Plan<'a>,
    routine: &'s Analysis<'a>,
    body: Body,
    /// Whether a store of a pointer needs that pointer's capability.
    follows_stores: bool,
}

/// The stage of a run in which each register and memory were last used.
#[derive(Default)]
struct Stages {
    written: FxHashMap<Reg, usize>,
    read: FxHashMap<Reg, usize>,
    last_load: usize,
    last_effect: usize,
    /// For each value, the first stage at whose top a test can have it, and how many instructions that takes.
    ready: FxHashMap<Value, (usize, u32)>,
    /// For each value, its own stage.
    defined: FxHashMap<Value, usize>,
}

/// The parts of one body of a function, in order.
pub(crate) fn schedule<'a>(plan: &Plan<'a>, routine: &Analysis<'a>, body: Body, follows_stores: bool) -> Vec<Part> {
    let (scheduler, graph, mut parts) =
        (Scheduler { plan, routine, body, follows_stores }, &routine.flow.graph, Vec::new());
    for block in (0..graph.len() as u32).map(Block) {
        match scheduler.hoist(block) {
            Some(hoisted) => parts.push(Part::Loop(Box::new(hoisted))),
            None => parts.extend(scheduler.parts(graph.statements(block), !routine.routine().debug)),
        }
    }
    parts
}

impl<'a> Scheduler<'a, '_> {
    fn checks(&self, at: At) -> impl Iterator<Item = usize> {
        self.plan.checks_at(at).filter(|&index| self.plan.is_checked(index, self.body))
    }

    fn parts(&self, statements: Range<At>, tests: bool) -> Vec<Part> {
        let (mut parts, mut start) = (Vec::new(), statements.start);
        for end in statements.clone().filter(|&at| !self.can_move(at)).chain([statements.end]) {
            let is_converged = self.is_converged(start..end);
            for stage in self.stages(start..end) {
                let (before, rest) = self.peel(stage.into_iter());
                let (after, inside) = self.peel(rest.into_iter().rev());
                parts.push(Part::Plain(before));
                if !inside.is_empty() {
                    parts.push(self.region(inside.into_iter().rev().collect(), tests, is_converged));
                }
                parts.push(Part::Plain(after.into_iter().rev().collect()));
            }
            if end < statements.end {
                let is_checked = self.checks(end).next().is_some();
                let is_alone = self.routine.flow.instruction(end).is_some_and(|one| !one.has("sync"));
                parts.push(if is_checked {
                    self.region(vec![end], tests && is_alone, false)
                } else {
                    Part::Plain(vec![end])
                });
            }
            start = end + 1;
        }
        parts
    }

    /// Parts the statements that can run ahead of every checked one from the rest, which a region must write twice.
    /// Given them backwards, it finds those that can wait.
    fn peel(&self, statements: impl Iterator<Item = At>) -> (Vec<At>, Vec<At>) {
        let (mut peeled, mut rest) = (Vec::new(), Vec::new());
        let (mut read, mut written) = (FxHashSet::default(), FxHashSet::default());
        for at in statements {
            let mut stays = self.checks(at).next().is_some() || !rest.is_empty() && !self.routine.is_repeatable(at);
            if let Some(instruction) = self.routine.flow.instruction(at) {
                instruction.reads(|reg| stays |= written.contains(&reg));
                instruction.writes(|reg| stays |= written.contains(&reg) || read.contains(&reg));
                instruction.reads(|reg| read.extend(stays.then_some(reg)));
                instruction.writes(|reg| written.extend(stays.then_some(reg)));
            }
            if stays { rest.push(at) } else { peeled.push(at) }
        }
        (peeled, rest)
    }

    fn region(&self, statements: Vec<At>, tests: bool, is_converged: bool) -> Part {
        let checks: Vec<usize> = statements.iter().flat_map(|&at| self.checks(at)).collect();
        let groups = tests.then(|| groups(self.plan, self.routine, &checks)).flatten().unwrap_or_default();
        Part::Region(Region { statements, checks, groups, is_converged })
    }

    fn is_converged(&self, statements: Range<At>) -> bool {
        statements.filter_map(|at| self.routine.flow.instruction(at)).any(is_warp_wide)
    }

    /// Whether a statement may be in a region with others, where it is written twice.
    fn can_move(&self, at: At) -> bool {
        let flow = self.routine.flow;
        match &flow.function.statements()[at] {
            Statement::Instruction(_) if !flow.graph.is_reachable(at) || self.routine.routine().debug => false,
            Statement::Instruction(instruction) => {
                let is_single = matches!(
                    instruction.opcode,
                    "bar"
                        | "barrier"
                        | "activemask"
                        | "shfl"
                        | "vote"
                        | "call"
                        | "bra"
                        | "brx"
                        | "ret"
                        | "exit"
                        | "trap"
                        | "alloca"
                        | "stackrestore"
                ) || ["sync", "aligned", "tensor"].iter().any(|name| instruction.has(name));
                let needs_fields = self.follows_stores && !self.routine.stored(instruction).is_empty()
                    || flow.values.writes(at).any(|value| self.routine.provenance.is_narrowed(value));
                (!is_single || is_warp_wide(instruction))
                    && !needs_fields
                    && self.checks(at).all(|index| self.plan.checks[index].can_be_grouped())
            }
            Statement::Location(_) | Statement::Registers(_) => true,
            Statement::Label(label) => !flow.graph.is_target(*label),
            Statement::Open | Statement::Close => !self.plan.has_parameters_in_scope(at),
            _ => false,
        }
    }

    /// Puts each statement of a run in the earliest stage that what it depends on allows.
    fn stages(&self, run: Range<At>) -> Vec<Vec<At>> {
        let (flow, mut last) = (self.routine.flow, Stages::default());
        if run.clone().all(|at| self.checks(at).next().is_none()) {
            return vec![run.collect()];
        }
        let mut stages: Vec<(Vec<At>, usize)> = Vec::new();
        for (at, instruction) in run.filter_map(|at| Some((at, flow.instruction(at)?))) {
            let is_pure = self.routine.is_repeatable(at) || instruction.is_pure() && !instruction.has("cc");
            let is_load = instruction.is_plain_load();
            let mut stage = if is_pure { 0 } else { last.last_effect.max(if is_load { 0 } else { last.last_load }) };
            let of = |stages: &FxHashMap<Reg, usize>, reg| stages.get(&reg).copied().unwrap_or(0);
            instruction.reads(|reg| stage = stage.max(of(&last.written, reg)));
            instruction.writes(|reg| stage = stage.max(of(&last.written, reg)).max(of(&last.read, reg)));
            let count = self.checks(at).count();
            for check in self.checks(at).map(|index| &self.plan.checks[index]) {
                let inputs = check.operands(self.routine).into_iter().chain(flow.guard(at).map(|(guard, _)| guard));
                stage =
                    inputs.filter_map(|value| last.ready.get(&value)).fold(stage, |stage, ready| stage.max(ready.0));
                if let Root::Value(root) = check.traced.root {
                    stage = stage.max(last.defined.get(&root).map_or(0, |own| own + 1));
                }
            }
            while count > 0 && stages.get(stage).is_some_and(|(_, taken)| taken + count > MOST_CHECKS) {
                stage += 1;
            }
            stages.resize(stages.len().max(stage + 1), Default::default());
            stages[stage].0.push(at);
            stages[stage].1 += count;

            instruction.reads(|reg| _ = last.read.insert(reg, stage.max(of(&last.read, reg))));
            instruction.writes(|reg| _ = last.written.insert(reg, stage));
            match (is_pure, is_load) {
                (true, _) => {}
                (_, true) => last.last_load = last.last_load.max(stage),
                _ => last.last_effect = stage,
            }
            let inputs = flow.values.reads(at).filter_map(|value| last.ready.get(&value));
            let (ready, chain) =
                inputs.fold((0, 1), |(ready, chain), input| (input.0.max(ready), chain.max(input.1 + 1)));
            let ready =
                if self.routine.is_repeatable(at) && chain <= LONGEST_CHAIN { (ready, chain) } else { (stage + 1, 0) };
            for value in flow.values.writes(at) {
                last.ready.insert(value, ready);
                last.defined.insert(value, stage);
            }
        }
        stages.into_iter().map(|(statements, _)| statements).collect()
    }

    fn hoist(&self, block: Block) -> Option<Hoisted> {
        let (flow, statements) = (self.routine.flow, self.routine.flow.graph.statements(block));
        let jump =
            flow.instruction(statements.clone().last()?).filter(|jump| jump.opcode == "bra" && jump.guard.is_some());
        jump.filter(|_| flow.graph.successors[block.index()].first() == Some(&block))?;
        let inside = statements.start + 1..statements.end - 1;
        let checks: Vec<usize> = inside.clone().flat_map(|at| self.checks(at)).collect();
        let is_steady = |&index: &usize| !matches!(self.plan.checks[index].traced.root, Root::Value(root) if flow.home(root) == block);
        let may_be_copied = |at| {
            self.can_move(at)
                || matches!(flow.function.statements()[at], Statement::Other(text) if text.starts_with(".pragma"))
        };
        let is_short = self.plan.most_iterations.get(&block).is_some_and(|&most| most < LEAST_ITERATIONS);
        if checks.is_empty() || is_short || !checks.iter().all(is_steady) || !inside.clone().all(may_be_copied) {
            return None;
        }
        let mut stepping = Stepping::new(self.routine, block);
        let (trips, groups) = (stepping.trips()?, groups(self.plan, self.routine, &checks)?);
        groups.iter().try_for_each(|group| stepping.varies(group.origin).map(drop))?;
        let (is_converged, Stepping { phis, extended, .. }) = (self.is_converged(inside.clone()), stepping);
        Some(Hoisted { block, trips, checks, groups, phis, extended, parts: self.parts(inside, false), is_converged })
    }
}

/// Whether an instruction is one that all lanes of a warp execute together, and that involves no other warp.
fn is_warp_wide(instruction: &Instruction<'_>) -> bool {
    matches!(instruction.opcode, "ldmatrix" | "stmatrix" | "movmatrix" | "mma" | "wmma") && instruction.guard.is_none()
}

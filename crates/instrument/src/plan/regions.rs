//! Finds runs of statements in which one test can stand for several checks.
//!
//! Such a *region* is written twice. The fast copy tests the span of each group of neighbouring accesses once, or in a
//! counted loop once before the loop. If the test fails, the thread goes on in the other copy, which has every check, so
//! the verdicts are those of the checks.

use std::ops::Range;

use capsan_ptx::{Address, Base, Instruction, Length, Operand, Statement, Threads};

use super::induction::{Trips, chase, step_of};
use super::{Check, Fate, Plan};
use crate::flow::{At, Block, Value};
use crate::provenance::Root;
use crate::routine::Analysis;

/// A region must save so many checks to be worth its second copy, unless it is a loop.
const LEAST_SAVED: usize = 3;
/// A test before a loop costs about as much as the checks of so many iterations.
const LEAST_ITERATIONS: u32 = 5;
/// No span is longer.
const LONGEST_SPAN: i64 = 1 << 24;

/// Consecutive statements of one block.
pub(crate) struct Region<'a> {
    pub statements: Range<At>,
    pub groups: Vec<Group<'a>>,
    /// Whether the region is a whole loop, from its label to its jump back.
    pub is_loop: bool,
    pub trips: Option<Trips<'a>>,
}

/// Accesses at constant distances from one value.
pub(crate) struct Group<'a> {
    /// The index of each check, with its address's distance from `origin`.
    pub members: Vec<(usize, i64)>,
    pub origin: Value,
    /// What each iteration adds to `origin`, if the group is tested before its loop.
    pub step: Option<&'a Operand<'a>>,
}

impl Group<'_> {
    /// The distances from the origin that the accesses cover.
    pub fn span(&self, plan: &Plan<'_>) -> Range<i64> {
        let starts = self
            .members
            .iter()
            .map(|&(index, offset)| (offset + i64::from(plan.checks[index].skip), plan.checks[index].demand.size));
        let ends = starts.clone().map(|(start, size)| start + size as i64);
        starts.map(|(start, _)| start).min().unwrap_or(0)..ends.max().unwrap_or(0)
    }
}

/// The regions of a function, in order.
pub(crate) fn find_regions<'a>(plan: &Plan<'a>, routine: &Analysis<'a>) -> Vec<Region<'a>> {
    let (flow, mut regions) = (routine.flow, Vec::new());
    let depths = depths(flow.function.statements());
    let mut blocks = flow.graph.order.clone();
    blocks.sort_unstable();
    for block in blocks {
        let statements = flow.graph.statements(block);
        for run in copyable_runs(routine, &depths, statements.clone()) {
            let is_loop =
                run.start == statements.start && run.end + 1 == statements.end && is_self_loop(routine, block);
            let may_be_long = plan.short_loops.get(&block).is_none_or(|&most| most >= LEAST_ITERATIONS);
            let trips = (is_loop && may_be_long).then(|| Trips::of(routine, block)).flatten();
            let mut groups = groups(plan, routine, &depths, run.clone());
            for group in groups.iter_mut().filter(|_| trips.is_some()) {
                let is_steady = !matches!(plan.checks[group.members[0].0].traced.root, Root::Value(root) if flow.home(root) == block);
                group.step = step_of(routine, group.origin, block).filter(|_| is_steady);
            }
            groups.retain(|group| group.step.is_some() || group.members.len() > 1);
            let saved: usize = groups.iter().map(|group| group.members.len() - usize::from(group.step.is_none())).sum();
            let places = groups.iter().flat_map(|group| &group.members).map(|&(index, _)| plan.checks[index].at);
            if let (Some(first), Some(last)) =
                (places.clone().min(), places.max().filter(|_| is_loop || saved >= LEAST_SAVED))
            {
                let trips = trips.filter(|_| groups.iter().any(|group| group.step.is_some()));
                regions.push(Region {
                    statements: if is_loop { statements.clone() } else { first..last + 1 },
                    groups,
                    is_loop,
                    trips,
                });
            }
        }
    }
    regions
}

fn is_self_loop(routine: &Analysis<'_>, block: Block) -> bool {
    let flow = routine.flow;
    let jump = flow.graph.statements(block).last().and_then(|last| flow.instruction(last));
    flow.graph.successors[block.index()].first() == Some(&block)
        && jump.is_some_and(|jump| jump.opcode == "bra" && jump.guard.is_some())
}

/// How many scopes are open around each statement, counting its own braces.
fn depths(statements: &[Statement<'_>]) -> Vec<u32> {
    let mut depth = 0_u32;
    let step = |statement: &Statement<'_>| {
        depth += u32::from(*statement == Statement::Open);
        let own = depth;
        depth = depth.saturating_sub(u32::from(*statement == Statement::Close));
        own
    };
    statements.iter().map(step).collect()
}

/// The longest runs that may be copied: whole scopes, with no declaration outside them and nothing that threads must
/// execute together.
fn copyable_runs(routine: &Analysis<'_>, depths: &[u32], block: Range<At>) -> Vec<Range<At>> {
    let statements = routine.flow.function.statements();
    let is_copyable = |at: At| match &statements[at] {
        Statement::Instruction(instruction) => !must_stay_single(instruction),
        Statement::Registers(_) | Statement::Variable(_) => depths[at] > 0,
        Statement::Prototype(..) | Statement::BranchTargets(..) | Statement::CallTargets(..) => false,
        _ => true,
    };
    let (mut runs, mut start) = (Vec::new(), block.start);
    for end in block.clone().filter(|&at| !is_copyable(at)).chain([block.end]) {
        let outside = |at: &At| depths[*at] == 0;
        let closes = |at: &At| depths[*at] == 0 || depths[*at] == 1 && statements[*at] == Statement::Close;
        runs.extend((start..end).find(outside).zip((start..end).rfind(closes)).map(|(first, last)| first..last + 1));
        start = end + 1;
    }
    runs
}

fn must_stay_single(instruction: &Instruction<'_>) -> bool {
    matches!(
        instruction.opcode,
        "bar" | "barrier" | "activemask" | "shfl" | "vote" | "call" | "bra" | "brx" | "ret" | "exit" | "trap"
    ) || instruction.has("sync")
        || instruction.has("aligned")
}

fn groups<'a>(plan: &Plan<'a>, routine: &Analysis<'a>, depths: &[u32], run: Range<At>) -> Vec<Group<'a>> {
    let first = plan.checks.partition_point(|check| check.at < run.start);
    let (mut groups, mut places) = (Vec::<Group<'a>>::new(), rustc_hash::FxHashMap::default());
    for (index, check) in plan.checks.iter().enumerate().skip(first).take_while(|(_, check)| check.at < run.end) {
        let Some((origin, offset)) = candidate(routine, check).filter(|_| depths[check.at] == 0) else { continue };
        // One test of the origin's alignment must serve the whole group.
        let style = check.firm.map(|firm| (firm.coordinates, firm.aligned_with_root));
        if offset.abs() < LONGEST_SPAN
            && (style.is_some_and(|(_, with_root)| with_root) || offset % check.demand.align as i64 == 0)
        {
            let place = *places.entry((origin, check.access.space, style, &check.traced.root)).or_insert(groups.len());
            groups.extend((place == groups.len()).then(|| Group { members: Vec::new(), origin, step: None }));
            groups[place].members.push((index, offset));
        }
    }
    groups
}

/// The value that an access's address is a constant away from, if the access always happens.
fn candidate(routine: &Analysis<'_>, check: &Check<'_>) -> Option<(Value, i64)> {
    let instruction = routine.flow.instruction(check.at).filter(|instruction| instruction.guard.is_none())?;
    let Operand::Address(Address { base: Base::Reg(reg), offset }) = instruction.operands[check.access.operand] else {
        return None;
    };
    let is_plain = matches!(check.access.length, Length::Fixed(_)) && check.access.threads == Threads::Each;
    let (origin, distance) =
        chase(routine.flow, routine.flow.values.read(check.at, reg)?, routine.flow.graph.block_of(check.at));
    let is_open = check.fate == Fate::Kept
        && check.traced.root != Root::Unknown
        && check.access.space != capsan_ptx::Space::SharedCluster;
    (is_plain && is_open).then_some((origin, distance.checked_add(offset)?))
}

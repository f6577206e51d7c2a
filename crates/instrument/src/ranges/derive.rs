//! Derives a kernel's precondition: for each access that ranges can bound, what a launch must satisfy.

use rustc_hash::FxHashSet;

use super::concrete::{Concrete, Thread};
use super::upper::{Sample, USUAL};
use super::{Assumptions, Ranges};
use crate::flow::{Definition, Loops, Value};
use crate::formula::{Node, Operation};
use crate::plan::{ArgumentRoots, Check, Fate, Plan};
use crate::precondition::{Accessed, Precondition, Requirement};
use crate::provenance::Root;
use crate::routine::Analysis;

/// How many of a root's accesses are asked whether a thread runs them.
const MOST_WITNESSES: usize = 8;

/// Gives the precondition, and marks the checks that it covers.
///
/// An access whose address comes from data is covered only if its bound follows the launch's sizes. Otherwise a legal
/// launch, such as one whose bytes index a table of 200, would fail the precondition for all its other accesses too.
pub(crate) fn derive<'a>(
    plan: &mut Plan<'a>,
    routine: &Analysis<'a>,
    roots: &ArgumentRoots,
    given: Assumptions,
) -> Precondition {
    let is_open = |check: &Check<'a>| match check.traced.root {
        _ if check.fate != Fate::Kept => false,
        // A launch that fails these needs another twin, which would have state of its own.
        Root::Static(_) => !routine.program.has_state,
        Root::Argument(ref terms) => terms.len() == 1,
        _ => false,
    };
    let open: Vec<_> = plan.checks.iter().filter(|check| is_open(check)).collect();
    if open.is_empty() {
        return Precondition::default();
    }
    let mut ranges = Ranges::new(routine, given, Some(roots), &open);
    let (loaded, mut precondition) = (loaded_values(routine, &ranges.broadcasts), Precondition::default());
    let mut covered = vec![Vec::new(); roots.roots.len()];
    let mut open: Vec<_> = (0..).zip(&mut plan.checks).filter(|(_, check)| is_open(check)).collect();
    // Accesses through arguments have one budget, and those to variables another.
    let is_variable = |check: &Check<'a>| matches!(check.traced.root, Root::Static(_));
    open.sort_by_key(|(_, check)| is_variable(check));
    let all_samples = [&[Sample::Least][..], &USUAL].concat();
    let first_variable = open.partition_point(|(_, check)| !is_variable(check));
    for (index, (site, check)) in open.into_iter().enumerate() {
        if index == first_variable {
            (ranges.arithmetic.visits_in_all, ranges.arithmetic.links_followed) = (0, 0);
        }
        let is_loaded = check.operands(routine).iter().any(|value| loaded[value.index()]);
        let samples = if is_loaded { &all_samples[..1] } else { &all_samples };
        let Some((requirements, unreached)) = ranges.requirements(check, samples) else { continue };
        match &check.traced.root {
            Root::Argument(terms) if let Some(root) = roots.find(terms) => {
                precondition.arguments.extend(requirements);
                covered[root].push((site, check.at, check.is_unconditional(), unreached));
                check.fate = Fate::InProvedBlocks;
            }
            Root::Static(_) => {
                precondition.variables.extend(requirements);
                check.fate = Fate::AtLaunch;
            }
            _ => {}
        }
    }
    let covers = |fate| plan.checks.iter().any(|check| check.fate == fate);
    if !covers(Fate::AtLaunch) && !covers(Fate::InProvedBlocks) {
        return Precondition::default();
    }

    let (mut draft, loops) = (ranges.arithmetic.draft, Loops::new(&routine.flow.graph));
    if covers(Fate::AtLaunch) && precondition.variables.is_empty() {
        // Those accesses still rest on the assumptions.
        precondition.variables.extend(ranges.arithmetic.assumed.first());
    }
    let loops = loops.as_ref().filter(|_| !routine.callees_may_exit());
    let follow =
        |loops| [Thread::First, Thread::Last].map(|thread| Concrete::following(routine, thread, loops, &mut draft));
    let mut threads: Vec<_> = loops.map(follow).into_iter().flatten().collect();
    for accesses in covered {
        let mut sites = Vec::new();
        let spacing = accesses.len().div_ceil(MOST_WITNESSES).max(1);
        for &(site, at, ..) in accesses.iter().filter(|access| access.2).step_by(spacing) {
            let runs: Vec<Node> = threads.iter_mut().filter_map(|thread| thread.runs(at, &mut draft)).collect();
            sites.extend(runs.into_iter().map(|runs| draft.sum(site, [(runs, 1)])));
        }
        let unreached = distinct(accesses.iter().map(|access| access.3).collect());
        precondition.roots.push(Accessed { site: draft.extreme(Operation::Least, sites), unreached });
    }
    let [assumptions, variables, arguments]: [Vec<Requirement>; 3] =
        [ranges.arithmetic.assumed, precondition.variables, precondition.arguments].map(distinct);
    Precondition { formula: draft.formula, assumptions, variables, arguments, ..precondition }.pruned()
}

fn distinct<T: Copy + Eq + std::hash::Hash>(mut list: Vec<T>) -> Vec<T> {
    let mut seen = FxHashSet::default();
    list.retain(|&one| seen.insert(one));
    list
}

/// For each value, whether it is computed from something that was read from memory.
fn loaded_values(routine: &Analysis<'_>, broadcasts: &FxHashSet<Value>) -> Vec<bool> {
    let (flow, mut changed) = (routine.flow, true);
    let is_load = |value: Value| match *flow.values.definition(value) {
        Definition::Instruction { at, .. } if !broadcasts.contains(&value) => flow
            .instruction(at)
            .is_some_and(|one| !one.is_pure() && routine.provenance.argument_offset(at, one).is_none()),
        _ => false,
    };
    let mut loaded: Vec<bool> = flow.values.all().map(is_load).collect();
    while std::mem::take(&mut changed) {
        for value in flow.values.all() {
            if !loaded[value.index()] && flow.values.inputs(value).iter().any(|input| loaded[input.index()]) {
                (loaded[value.index()], changed) = (true, true);
            }
        }
    }
    loaded
}

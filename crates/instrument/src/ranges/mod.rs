//! Proves that an access stays inside its object, from what is known of the launch.
//!
//! Each integer register is a sum of symbols that equals it *in the register's bits*. Only an extension, a comparison
//! or a division asks for the number itself, and gets the sum only if it is proved not to wrap. Each block has the
//! facts of the branches that lead to it. Whatever is not understood is a new symbol that may be anything, so the
//! analysis can fail to prove an access, but cannot prove a bad one.

mod affine;
mod arithmetic;
mod evaluate;
mod inputs;
mod loops;
mod solver;

use affine::Affine;
use arithmetic::Arithmetic;
use capsan_ptx::{Length, Operand, Space, Threads, Tile};
use evaluate::Condition;
pub(crate) use inputs::{Assumptions, Interval, Pointer, Slot};
use rustc_hash::FxHashMap;
use solver::{Facts, Solver};

use crate::flow::{At, Block, Definition, Value};
use crate::plan::Check;
use crate::provenance::{Root, Static};
use crate::routine::Analysis;

/// The rows that the solver may make for each statement, which keeps the analysis linear in time.
const FUEL_PER_STATEMENT: usize = 200;
/// The most facts that a block keeps, the nearest first.
const MOST_FACTS: usize = 32;

/// What is known of one value.
#[derive(Clone, Debug)]
enum Known {
    Number(Affine),
    Condition(Condition),
}

/// A number that is the same wherever the function reads it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Named<'a> {
    Special(&'a str),
    Object(Static<'a>),
    Window(Space),
    /// The block's rank in its cluster, which a shared address may hold above its offset.
    Rank,
    Argument(Slot),
}

/// The analysis of one function under some assumptions.
pub(crate) struct Ranges<'a, 'r> {
    routine: &'r Analysis<'a>,
    assumptions: &'r Assumptions<'r>,
    arithmetic: Arithmetic,
    values: Vec<Option<Known>>,
    /// Values of a loop's body that are being read ahead.
    ahead: FxHashMap<Value, Known>,
    named: FxHashMap<Named<'a>, Affine>,
    /// The phis of each block that matter.
    phis: Vec<Vec<Value>>,
    /// The number of the iteration, for each loop's header.
    iterations: Vec<(Block, affine::Symbol)>,
    /// `None` for a block that cannot run.
    facts: Vec<Option<Facts>>,
}

impl<'a, 'r> Ranges<'a, 'r> {
    /// Works out all that these checks depend on.
    pub fn new(routine: &'r Analysis<'a>, assumptions: &'r Assumptions<'r>, checks: &[&Check<'a>]) -> Self {
        let flow = routine.flow;
        let fuel = 20_000 + FUEL_PER_STATEMENT * flow.function.statements().len();
        let mut ranges = Self {
            routine,
            assumptions,
            arithmetic: Arithmetic::new(Solver::new(fuel)),
            values: vec![None; flow.values.len()],
            ahead: FxHashMap::default(),
            named: FxHashMap::default(),
            phis: vec![Vec::new(); flow.graph.len()],
            iterations: Vec::new(),
            facts: vec![None; flow.graph.len()],
        };
        let needed = needed_values(routine, checks);
        for value in flow.values.all().filter(|value| needed[value.index()]) {
            match *flow.values.definition(value) {
                Definition::Phi { block, .. } => ranges.phis[block.index()].push(value),
                Definition::Parameter(_) => ranges.values[value.index()] = Some(ranges.anything(value)),
                _ => {}
            }
        }
        for &block in &flow.graph.order {
            let Some(facts) = ranges.enter(block) else { continue };
            for at in flow.graph.statements(block) {
                for value in flow.values.writes(at).filter(|value| needed[value.index()]) {
                    ranges.values[value.index()] = Some(ranges.evaluate(value, at, &facts));
                }
            }
            ranges.facts[block.index()] = Some(facts);
        }
        ranges
    }

    /// Whether every execution of a check would pass.
    pub fn proves(&mut self, check: &Check<'a>) -> bool {
        let flow = self.routine.flow;
        let (Some(mut facts), Some(instruction)) =
            (self.facts[flow.graph.block_of(check.at).index()].clone(), flow.instruction(check.at))
        else {
            return true;
        };
        if let Some(guard) = instruction.guard {
            facts.extend_from_slice(
                &self.condition(check.at, &Operand::Reg(guard.predicate))[usize::from(!guard.negated)],
            );
        }
        self.is_impossible(&facts) || self.is_inside(check, &instruction.operands, facts).unwrap_or(false)
    }

    /// The header of each loop that has a bound on its iterations, with that bound.
    pub fn loop_bounds(&self) -> impl Iterator<Item = (Block, u32)> {
        let bound = |&(header, iteration): &(Block, _)| {
            Some((header, (self.arithmetic.solver.unknown(iteration).high + 1).try_into().ok()?))
        };
        self.iterations.iter().filter_map(bound)
    }

    /// The arguments whose values the analysis has used.
    pub fn slots_read(&self) -> Vec<Slot> {
        let mut slots: Vec<_> = self
            .named
            .keys()
            .filter_map(|name| if let Named::Argument(slot) = *name { Some(slot) } else { None })
            .collect();
        slots.sort_unstable();
        slots
    }

    fn is_inside(&mut self, check: &Check<'a>, operands: &[Operand<'a>], mut facts: Facts) -> Option<bool> {
        let mut address = self.number(check.at, &operands[check.access.operand])?;
        let mut size = Affine::from(i128::from(check.demand.size));
        let (mut start, reach) = self.reach(&check.traced.root, check.access.space)?;
        match check.access.length {
            Length::Fixed(_) => {}
            Length::Unless { index, .. } => facts.extend_from_slice(&self.condition(check.at, &operands[index])[0]),
            Length::Operand { index, .. } => {
                let length = self.number(check.at, &operands[index])?;
                size = self.arithmetic.exact(&length, 32, false, &facts)?;
                facts.push(size.shifted(-1)?);
            }
            Length::Strided { index, steps, row_bytes, element_bits } => {
                let stride = self.number(check.at, &operands[index])?.as_constant()? as u32;
                size = (i128::from(stride) * i128::from(steps * element_bits) / 8 + i128::from(row_bytes)).into();
            }
            Length::Described(tile) => {
                (address, size) = self.described(&address, tile)?;
                start = self.arithmetic.divide(&start, 1 << 18, &[])?.1;
            }
        }
        if let Threads::Warp(lanes @ ..32) = check.access.threads {
            facts.push(Affine::from(i128::from(lanes) - 1).minus(&self.special("%laneid")?)?);
        }
        let mut bits = 64;
        operands[check.access.operand].registers(&mut |reg| bits = self.routine.flow.function.group(reg).ty.bits());
        let offset = address.minus(&start)?.wrapped(bits).shifted(check.skip.into())?;

        let align = i128::from(check.demand.align);
        let with_root = check.firm.is_some_and(|firm| firm.aligned_with_root) && start.stride() % align == 0;
        let is_aligned = with_root
            || address.stride() % align == 0
            || self.arithmetic.expanded(&address, align)?.stride() % align == 0;
        let fits = |offset: Affine| {
            let goals = [Affine::from(reach.1).minus(&offset)?.minus(&size)?, offset.shifted(-reach.0)?];
            Some(goals.iter().all(|goal| self.arithmetic.solver.proves(goal, &facts)))
        };
        Some(is_aligned && self.arithmetic.forms(&offset, bits).any(|form| fits(form) == Some(true)))
    }

    /// A root's address in a space, and the offsets from it between which its object lies.
    fn reach(&mut self, root: &Root<'a>, space: Space) -> Option<(Affine, Interval)> {
        match *root {
            Root::Argument(ref terms) if matches!(space, Space::Generic | Space::Global) => {
                let [(offset, 1)] = terms[..] else { return None };
                let pointer = self.assumptions.pointers.iter().find(|pointer| pointer.offset == offset)?;
                Some((self.slot(Slot { offset, bytes: 8 })?, (-i128::from(pointer.before), pointer.after.into())))
            }
            Root::Static(object @ (Static::Module(_) | Static::Whole(_) | Static::Part(..))) => {
                let shape = self.routine.shape(object);
                let size = shape.size.or(self.assumptions.dynamic_shared.map(|(least, _)| least as u64))?;
                let window = match space {
                    Space::Generic => self.window(shape.space)?,
                    Space::SharedCluster if shape.space == Space::Shared => 0.into(),
                    _ => (space == shape.space).then(Affine::default)?,
                };
                Some((self.object_start(object)?.plus(&window)?, (0, size.into())))
            }
            _ => None,
        }
    }

    /// The start and size of the tile that a `wgmma` descriptor points to.
    fn described(&mut self, descriptor: &Affine, tile: Tile) -> Option<(Affine, Affine)> {
        let mut field = |start: u32, length: u32| {
            let above = self.arithmetic.divide(descriptor, 1 << start, &[])?.0;
            Some(self.arithmetic.divide(&above, 1 << length, &[])?.1)
        };
        let reach = tile.reach(field(62, 2)?.as_constant()? as u32);
        let size = Affine::from(i128::from(reach.bytes)).plus_times(&field(16, 14)?, 16 * i128::from(reach.leading))?;
        Some((field(0, 14)?.times(16)?, size.plus_times(&field(32, 14)?, 16 * i128::from(reach.stride))?))
    }

    fn known(&self, value: Value) -> Option<&Known> {
        self.values[value.index()].as_ref().or_else(|| self.ahead.get(&value))
    }

    fn is_impossible(&self, facts: &[Affine]) -> bool {
        facts.iter().any(|fact| self.arithmetic.solver.interval(fact).1 < 0)
    }

    fn anything(&mut self, value: Value) -> Known {
        match self.routine.flow.bits(value) {
            bits @ 8..=64 => Known::Number(self.arithmetic.solver.between(-(1 << (bits - 1)), (1 << (bits - 1)) - 1)),
            _ => Known::Condition(Condition::default()),
        }
    }

    fn evaluate(&mut self, value: Value, at: At, facts: &[Affine]) -> Known {
        let (flow, bits) = (self.routine.flow, self.routine.flow.bits(value));
        let known = flow.instruction(at).filter(|instruction| instruction.guard.is_none()).and_then(|instruction| {
            match &instruction.operands[0] {
                Operand::Reg(_) => self.transfer(at, instruction, facts),
                Operand::Vector(parts) if instruction.opcode == "ld" => {
                    let reg = flow.values.definition(value).register()?;
                    let element = parts.iter().position(|part| *part == Operand::Reg(reg))?;
                    self.argument(at, instruction, element as u32).map(Known::Number)
                }
                _ => None,
            }
        });
        match known {
            Some(Known::Number(number)) if (8..=64).contains(&bits) => Known::Number(number.wrapped(bits)),
            Some(condition @ Known::Condition(_)) if bits == 1 => condition,
            _ => self.anything(value),
        }
    }

    /// The predicate that decides whether an edge is taken, and the value that it has then.
    fn edge_predicate(&self, from: Block, to: Block) -> Option<(Value, bool)> {
        let flow = self.routine.flow;
        let last = flow.graph.statements(from).last()?;
        let &[taken, otherwise] = &flow.graph.successors[from.index()][..] else { return None };
        let (predicate, negated) = flow
            .guard(last)
            .filter(|_| taken != otherwise && flow.instruction(last).is_some_and(|jump| jump.opcode != "brx"))?;
        Some((predicate, (to == taken) != negated))
    }

    /// Gives a block's phis their values, and gives its facts, or `None` if it cannot run.
    fn enter(&mut self, block: Block) -> Option<Facts> {
        let graph = &self.routine.flow.graph;
        let Some(above) = graph.dominators.parent(block) else { return Some(Facts::new()) };
        let (latches, forward): (Vec<Block>, Vec<Block>) =
            graph.predecessors[block.index()].iter().partition(|&&from| graph.dominators.retreats(from, block));
        let common = self.facts[above.index()].clone()?;
        let edge = |from: Block| {
            let mut facts = self.facts[from.index()].clone()?;
            if let Some((predicate, holds)) = self.edge_predicate(from, block)
                && let Some(Known::Condition(condition)) = self.known(predicate)
            {
                facts.extend(
                    condition[usize::from(holds)]
                        .iter()
                        .filter(|fact| self.arithmetic.solver.interval(fact).0 < 0)
                        .cloned(),
                );
            }
            facts.drain(..facts.len().saturating_sub(MOST_FACTS));
            (!self.is_impossible(&facts)).then_some((from, facts))
        };
        let mut entries: Vec<(Block, Facts)> = forward.into_iter().filter_map(edge).collect();
        // A cycle that can be entered elsewhere may arrive here with anything.
        let is_natural = latches.iter().all(|&latch| graph.dominators.dominates(block, latch));
        let facts = match &entries[..] {
            _ if !is_natural => common,
            [] => return None,
            [(_, first), others @ ..] => {
                first.iter().filter(|fact| others.iter().all(|(_, own)| own.contains(fact))).cloned().collect()
            }
        };
        entries.iter_mut().for_each(|(_, own)| own.retain(|fact| !facts.contains(fact)));
        match latches[..] {
            [] => {
                for phi in self.phis[block.index()].clone() {
                    self.values[phi.index()] = self.joined(phi, &entries, &facts).map(Known::Number);
                }
            }
            [latch] if is_natural => self.enter_loop(block, latch, &entries, &facts),
            _ => {}
        }
        for phi in self.phis[block.index()].clone() {
            self.values[phi.index()] = Some(self.values[phi.index()].take().unwrap_or_else(|| self.anything(phi)));
        }
        Some(facts)
    }

    /// The value that a phi has when it is reached by one of these edges.
    fn joined(&mut self, phi: Value, entries: &[(Block, Facts)], facts: &[Affine]) -> Option<Affine> {
        let Definition::Phi { inputs, .. } = self.routine.flow.values.definition(phi) else { return None };
        let arm = |(from, own): &(Block, Facts)| match self.known(inputs.iter().find(|input| input.0 == *from)?.1)? {
            Known::Number(number) => Some((number.clone(), own.clone())),
            Known::Condition(_) => None,
        };
        let arms = entries.iter().map(arm).collect::<Option<_>>()?;
        self.arithmetic.either(arms, facts)
    }
}

/// The values that the checks' operands and all branches are computed from.
fn needed_values<'a>(routine: &Analysis<'a>, checks: &[&Check<'a>]) -> Vec<bool> {
    let flow = routine.flow;
    let jumps = flow.graph.order.iter().filter_map(|&block| flow.graph.statements(block).last());
    let mut pending: Vec<Value> =
        jumps.chain(checks.iter().map(|check| check.at)).filter_map(|at| Some(flow.guard(at)?.0)).collect();
    checks.iter().for_each(|check| pending.extend(check.operands(routine)));
    let mut needed = vec![false; flow.values.len()];
    while let Some(value) = pending.pop() {
        let is_computed = match *flow.values.definition(value) {
            Definition::Instruction { at, .. } => flow.instruction(at).is_some_and(|one| {
                one.types().all(|ty| ty.is_integer() || ty.bits() == 1) && !matches!(one.opcode, "ld" | "atom" | "call")
            }),
            _ => true,
        };
        if !std::mem::replace(&mut needed[value.index()], true) && is_computed {
            pending.extend(flow.values.inputs(value));
        }
    }
    needed
}

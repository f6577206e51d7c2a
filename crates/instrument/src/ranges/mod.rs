//! Proves that an access stays inside its object, from what is known of the launch.
//!
//! Each integer register is a sum of symbols that equals it *in the register's bits*. Only an extension, a comparison
//! or a division asks for the number itself, and gets the sum only if it is proved not to wrap. Each block has the
//! facts of the branches that lead to it. Whatever is not understood is a new symbol that may be anything, so the
//! analysis can fail to prove an access, but cannot prove a bad one.
//!
//! For a kernel it runs a second time, with the launch's numbers as symbols. What it then cannot prove but launches
//! usually satisfy becomes part of the kernel's precondition.

mod affine;
mod arithmetic;
mod broadcast;
mod concrete;
mod derive;
mod evaluate;
mod inputs;
mod loops;
mod polynomial;
mod solver;
mod upper;

use affine::Affine;
use arithmetic::Arithmetic;
use capsan_ptx::{Length, Operand, Space, Threads, Tile};
use concrete::Concrete;
pub(crate) use derive::derive;
use evaluate::Condition;
pub(crate) use inputs::Assumptions;
use rustc_hash::{FxHashMap, FxHashSet};
use solver::{Facts, Solver};
use upper::Sample;

use crate::flow::{At, Block, Definition, Value};
use crate::formula::{Input, Node, Operation, Slot};
use crate::kernel::MAX_ALIGNMENT;
use crate::plan::{ArgumentRoots, Check};
use crate::precondition::Requirement;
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
    Input(Input),
}

/// Where an access lies in its object.
struct Extent {
    /// From its root, in so many bits.
    offset: Affine,
    bits: u32,
    size: Affine,
    /// How far the object reaches below the root, and from there up.
    reach: [Affine; 2],
    /// The access is aligned if this is.
    misalignment: Affine,
}

impl Extent {
    /// Sums that are at least 0 if the access is inside its object, given a form of its offset.
    fn goals(&self, offset: &Affine) -> Option<[Affine; 2]> {
        Some([self.reach[1].minus(offset)?.minus(&self.size)?, offset.plus(&self.reach[0])?])
    }
}

/// The analysis of one function under some assumptions.
pub(crate) struct Ranges<'a, 'r> {
    routine: &'r Analysis<'a>,
    assumptions: Assumptions,
    /// Those of the kernel, if a precondition is being derived.
    roots: Option<&'r ArgumentRoots>,
    uniform: Concrete<'a, 'r>,
    arithmetic: Arithmetic,
    values: Vec<Option<Known>>,
    /// Values of a loop's body that are being read ahead.
    ahead: FxHashMap<Value, Known>,
    named: FxHashMap<Named<'a>, Affine>,
    broadcasts: FxHashSet<Value>,
    /// The phis of each block that matter.
    phis: Vec<Vec<Value>>,
    /// The number of the iteration, for each loop's header.
    iterations: Vec<(Block, affine::Symbol)>,
    /// `None` for a block that cannot run.
    facts: Vec<Option<Facts>>,
}

impl<'a, 'r> Ranges<'a, 'r> {
    /// Works out all that these checks depend on.
    pub fn new(
        routine: &'r Analysis<'a>,
        assumptions: Assumptions,
        roots: Option<&'r ArgumentRoots>,
        checks: &[&Check<'a>],
    ) -> Self {
        let flow = routine.flow;
        let fuel = 20_000 + FUEL_PER_STATEMENT * flow.function.statements().len();
        let mut ranges = Self {
            routine,
            assumptions,
            roots,
            uniform: Concrete::uniform(routine),
            arithmetic: Arithmetic::new(Solver::new(fuel), roots.is_some()),
            values: vec![None; flow.values.len()],
            ahead: FxHashMap::default(),
            named: FxHashMap::default(),
            broadcasts: broadcast::broadcasts(routine),
            phis: vec![Vec::new(); flow.graph.len()],
            iterations: Vec::new(),
            facts: vec![None; flow.graph.len()],
        };
        // Bounds are found by taking out the latest variable first, so these must be the earliest.
        for name in ["%ctaid.z", "%ctaid.y", "%ctaid.x", "%tid.z", "%tid.y", "%tid.x"] {
            ranges.special(name);
        }
        let needed = ranges.needed_values(checks);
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
        let Some(mut facts) = self.facts_at(check) else { return true };
        self.extent(check, &mut facts).is_some_and(|extent| {
            let mut forms = self.arithmetic.forms(&extent.offset, extent.bits);
            let fits = |goals: [Affine; 2]| goals.iter().all(|goal| self.arithmetic.solver.proves(goal, &facts));
            extent.misalignment.stride() % i128::from(check.demand.align) == 0
                && forms.any(|form| extent.goals(&form).is_some_and(fits))
        })
    }

    /// What a launch must satisfy for a check always to pass, if one of the samples does. With that comes a step that
    /// is at least 0 if no thread makes the access.
    fn requirements(&mut self, check: &Check<'a>, samples: &[Sample]) -> Option<(Vec<Requirement>, Node)> {
        let Some(mut facts) = self.facts_at(check) else {
            return Some((Vec::new(), self.arithmetic.draft.constant(0)));
        };
        let extent = self.extent(check, &mut facts)?;
        if self.is_impossible(&facts) {
            return Some((Vec::new(), self.arithmetic.draft.constant(0)));
        }
        let math = &mut self.arithmetic;
        let mut slacks = math.multiples(&extent.misalignment, check.demand.align.into())?;
        let forms: Vec<_> = math.forms(&extent.offset, extent.bits).filter_map(|form| extent.goals(&form)).collect();
        slacks.extend(forms.into_iter().find_map(|goals| {
            let slacks = goals.map(|goal| {
                let (varying, uniform) = math.partition(&goal, |_| true);
                let mut slacks = vec![math.least(&goal, &facts)];
                if matches!(check.traced.root, Root::Static(_)) {
                    let least =
                        math.solver.bounds(&varying, &facts).and_then(|(least, _)| math.node(&uniform.shifted(least)?));
                    let is_proved = math.solver.proves(&goal, &facts);
                    slacks = if is_proved {
                        vec![math.draft.constant(0)]
                    } else {
                        slacks.into_iter().chain(least).collect()
                    };
                }
                math.draft.extreme(Operation::Most, slacks)
            });
            slacks.iter().all(|&slack| math.is_likely(slack, samples)).then_some(slacks)
        })?);
        let is_hopeless = |&slack: &Node| math.draft.as_constant(slack).is_some_and(|slack| slack < 0);
        (!slacks.iter().any(is_hopeless)).then(|| (math.requirements(slacks, &facts), math.unreached(&facts)))
    }

    /// The header of each loop that has a bound on its iterations, with that bound.
    pub fn loop_bounds(&self) -> impl Iterator<Item = (Block, u32)> {
        let bound = |&(header, iteration): &(Block, _)| {
            Some((header, (self.arithmetic.solver.unknown(iteration).high + 1).try_into().ok()?))
        };
        self.iterations.iter().filter_map(bound)
    }

    /// What holds where a check is made, or `None` if it never is.
    fn facts_at(&self, check: &Check<'a>) -> Option<Facts> {
        let flow = self.routine.flow;
        let mut facts = self.facts[flow.graph.block_of(check.at).index()].clone()?;
        if let Some(guard) = flow.instruction(check.at)?.guard {
            facts.extend_from_slice(
                &self.condition(check.at, &Operand::Reg(guard.predicate))[usize::from(!guard.negated)],
            );
        }
        (!self.is_impossible(&facts)).then_some(facts)
    }

    /// Where an access lies. What follows from its touching anything at all is added to the facts.
    fn extent(&mut self, check: &Check<'a>, facts: &mut Facts) -> Option<Extent> {
        let operands = &self.routine.flow.instruction(check.at)?.operands;
        let mut address = self.number(check.at, &operands[check.access.operand])?;
        let mut size = Affine::from(i128::from(check.demand.size));
        let (mut start, reach) = self.reach(&check.traced.root, check.access.space)?;
        match check.access.length {
            Length::Fixed(_) => {}
            Length::Unless { index, .. } => facts.extend_from_slice(&self.condition(check.at, &operands[index])[0]),
            Length::Operand { index, .. } | Length::Masked { index, .. } => {
                facts.extend(self.facts_unless_zero(check.at, &operands[index]));
                let length = self.number(check.at, &operands[index])?;
                let bits = self
                    .routine
                    .flow
                    .operand(check.at, &operands[index])
                    .map_or(32, |value| self.routine.flow.bits(value));
                size = self.arithmetic.exact(&length, bits.max(32), false, facts)?;
                facts.push(size.shifted(-1)?);
            }
            Length::Strided { index, steps, row_bytes, element_bits } => {
                let stride = self.number(check.at, &operands[index])?.as_constant()? as u32;
                size = (i128::from(stride) * i128::from(steps * element_bits) / 8 + i128::from(row_bytes)).into();
            }
            Length::Box => {
                size = self.input(Input::BoxBytes(self.roots?.map_of(check.at)?), (1, u32::MAX.into()));
                size = size.times(self.routine.flow.instruction(check.at)?.tensor_copy()?.boxes().into())?;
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
        let misalignment = match check.traced.root {
            Root::Argument(ref terms) => {
                let low_bits = self.input(Input::LowBits(self.roots?.find(terms)?), (0, MAX_ALIGNMENT.into()));
                if check.is_aligned_with_root() { low_bits } else { address.minus(&start)?.plus(&low_bits)? }
            }
            _ if check.is_aligned_with_root() && start.stride() % align == 0 => 0.into(),
            _ if address.stride() % align == 0 => 0.into(),
            _ => self.arithmetic.expanded(&address, align)?,
        };
        Some(Extent { offset, bits, size, reach, misalignment })
    }

    /// A root's address in a space, and how far its object reaches below that and from there up.
    fn reach(&mut self, root: &Root<'a>, space: Space) -> Option<(Affine, [Affine; 2])> {
        match *root {
            Root::Argument(ref terms) if matches!(space, Space::Generic | Space::Global) => {
                let (&[(offset, 1)], index) = (&terms[..], self.roots?.find(terms)?) else { return None };
                let reach =
                    [Input::Below(index), Input::Above(index)].map(|input| self.input(input, (-(1 << 63), 1 << 63)));
                Some((self.slot(Slot { offset, bytes: 8 }), reach))
            }
            Root::Static(object @ (Static::Module(_) | Static::Whole(_) | Static::Part(..))) => {
                let shape = self.routine.shape(object);
                let size =
                    shape.size.map(|size| i128::from(size).into()).or_else(|| self.special("%dynamic_smem_size"))?;
                let window = match space {
                    Space::Generic => self.window(shape.space)?,
                    Space::SharedCluster if shape.space == Space::Shared => 0.into(),
                    _ => (space == shape.space).then(Affine::default)?,
                };
                Some((self.object_start(object)?.plus(&window)?, [0.into(), size]))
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
        if let Some(node) = self.opaque_uniform(value) {
            let half = 1_i128 << (bits - 1);
            let node = self.arithmetic.draft.wrap(node, bits, bits > 1);
            let number = self.arithmetic.launch_symbol(node, if bits == 1 { (0, 1) } else { (-half, half - 1) });
            let sides = || Some([vec![number.times(-1)?], vec![number.shifted(-1)?]]);
            return if bits == 1 { Known::Condition(sides().unwrap_or_default()) } else { Known::Number(number) };
        }
        let known = flow.instruction(at).filter(|instruction| instruction.guard.is_none()).and_then(|instruction| {
            match &instruction.operands[0] {
                _ if self.broadcasts.contains(&value) => self.broadcast(at, instruction, facts).map(Known::Number),
                Operand::Reg(_) => self.transfer(at, instruction, facts),
                Operand::Vector(parts) if instruction.opcode == "ld" && instruction.is_known() => {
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

    /// The step for a value that is the same in every thread, unless more is to be had from how it is computed.
    fn opaque_uniform(&mut self, value: Value) -> Option<Node> {
        let flow = self.routine.flow;
        let (at, instruction) = flow.writer(value).filter(|_| self.arithmetic.is_for_launch)?;
        let by_constant = matches!(instruction.operands.last(), Some(Operand::Int(_)));
        let is_clear = match instruction.opcode {
            _ if flow.bits(value) == 1 => false,
            "ld" | "mov" | "add" | "sub" | "neg" | "not" | "cvt" | "cvta" => true,
            "mul" | "mad" => !instruction.has("hi"),
            "shl" | "and" => by_constant,
            "shr" => {
                by_constant
                    && flow.operand(at, &instruction.operands[1]).is_some_and(|source| self.is_launch_size(source))
            }
            _ => false,
        };
        (!is_clear && (1..=64).contains(&flow.bits(value)))
            .then(|| self.uniform.value(value, &mut self.arithmetic.draft))?
    }

    fn is_launch_size(&self, value: Value) -> bool {
        self.routine.flow.writer(value).is_some_and(|(_, one)| matches!(one.operands[..], [_, Operand::Special(_)]))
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

    /// The values that the checks' operands and the branches that lead to them are computed from.
    fn needed_values(&mut self, checks: &[&Check<'a>]) -> Vec<bool> {
        let (routine, flow) = (self.routine, self.routine.flow);
        let (mut leads, mut blocks) =
            (vec![false; flow.graph.len()], Vec::from_iter(checks.iter().map(|check| flow.graph.block_of(check.at))));
        while let Some(block) = blocks.pop() {
            blocks.extend(
                flow.graph.predecessors[block.index()]
                    .iter()
                    .filter(|from| !std::mem::replace(&mut leads[from.index()], true)),
            );
        }
        let jumps = flow
            .graph
            .order
            .iter()
            .filter(|block| leads[block.index()])
            .filter_map(|&block| flow.graph.statements(block).last());
        let mut pending: Vec<Value> =
            jumps.chain(checks.iter().map(|check| check.at)).filter_map(|at| Some(flow.guard(at)?.0)).collect();
        checks.iter().for_each(|check| pending.extend(check.operands(routine)));
        let mut needed = vec![false; flow.values.len()];
        while let Some(value) = pending.pop() {
            let is_computed = match *flow.values.definition(value) {
                Definition::Instruction { at, .. } => flow.instruction(at).is_some_and(|one| {
                    one.types().all(|ty| ty.is_integer() || ty.bits() == 1)
                        && !matches!(one.opcode, "ld" | "atom" | "call")
                }),
                _ => true,
            };
            if !std::mem::replace(&mut needed[value.index()], true)
                && is_computed
                && self.opaque_uniform(value).is_none()
            {
                pending.extend(flow.values.inputs(value));
            }
        }
        needed
    }
}

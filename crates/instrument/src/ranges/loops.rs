//! The values that a loop carries.
//!
//! Each loop has a symbol for the number of its iteration. A value whose step is the same in every thread is a sum in
//! that symbol, and the tests that keep the loop going bound it. Any other value gets an interval, by guessing and checking.

use capsan_ptx::Operand;

use super::affine::{Affine, Symbol};
use super::arithmetic::equal;
use super::evaluate::{Comparison, Condition, Relation};
use super::solver::{Facts, HUGE};
use super::upper::USUAL;
use super::{Known, Ranges};
use crate::flow::{Block, Definition, Value};

/// How many instructions deep the loop's body is read ahead.
const LOOKAHEAD: usize = 24;
/// Enough for a stride that doubles up to a block's size.
const GUESSES: usize = 12;

/// A phi of a loop's header.
struct Carried {
    phi: Value,
    initial: Affine,
    next: Value,
}

impl Ranges<'_, '_> {
    /// Gives the phis of a header their values. `entries` are the live edges into the loop, with their own facts.
    pub(super) fn enter_loop(&mut self, header: Block, latch: Block, entries: &[(Block, Facts)], facts: &[Affine]) {
        let flow = self.routine.flow;
        let carried: Vec<Carried> = (self.phis[header.index()].clone().into_iter())
            .filter_map(|phi| {
                let Definition::Phi { inputs, .. } = flow.values.definition(phi) else { return None };
                let next = inputs.iter().find(|(from, _)| *from == latch)?.1;
                Some(Carried { phi, initial: self.joined(phi, entries, facts)?, next })
            })
            .collect();
        let iteration = self.arithmetic.solver.input(0, HUGE);
        self.iterations.push((header, iteration));
        let mut others = Vec::new();
        for one in carried {
            let step = self.step(&one, header, facts);
            match step.and_then(|step| one.initial.plus(&self.arithmetic.multiply(&iteration.into(), &step)?)) {
                Some(value) => self.values[one.phi.index()] = Some(Known::Number(value)),
                None => others.push(one),
            }
        }
        let tests = self.tests(header, latch);
        for &(predicate, holds) in &tests {
            let mut comparisons = Vec::new();
            self.comparisons(predicate, holds, header, facts, &mut comparisons);
            self.ahead.clear();
            comparisons.iter().for_each(|comparison| _ = self.bound_iterations(iteration, comparison, facts));
        }
        for one in others {
            let value =
                self.delayed(&one, header, iteration, facts).or_else(|| self.guess(&one, header, &tests, facts));
            self.values[one.phi.index()] = value.map(Known::Number);
        }
        for phi in self.phis[header.index()].clone().into_iter().filter(|&phi| flow.bits(phi) == 1) {
            let condition = self.delayed_condition(phi, (header, latch), entries, iteration, facts);
            self.values[phi.index()] = condition.map(Known::Condition);
        }
    }

    /// A value that each iteration computes for the next from counters alone, as in a software pipeline.
    fn delayed(&mut self, carried: &Carried, header: Block, iteration: Symbol, facts: &[Affine]) -> Option<Affine> {
        let next = self.number_ahead(carried.next, header, facts);
        self.ahead.clear();
        let [value, first] = self.one_iteration_later(&next?, iteration)?;
        (first.minus(&carried.initial)?.wrapped(self.routine.flow.bits(carried.phi)) == 0.into()).then_some(value)
    }

    /// The same for a predicate: those of its facts that its initial value has too.
    fn delayed_condition(
        &mut self,
        phi: Value,
        (header, latch): (Block, Block),
        entries: &[(Block, Facts)],
        iteration: Symbol,
        facts: &[Affine],
    ) -> Option<Condition> {
        let (Definition::Phi { inputs, .. }, [(entry, _)]) = (self.routine.flow.values.definition(phi), entries) else {
            return None;
        };
        let [initial, next] = [*entry, latch].map(|from| Some(inputs.iter().find(|input| input.0 == from)?.1));
        self.read_ahead(next?, header, facts, LOOKAHEAD);
        let conditions = [initial, next].map(|value| self.known(value?).cloned());
        self.ahead.clear();
        let [Some(Known::Condition(initial)), Some(Known::Condition(next))] = conditions else { return None };
        Some([0, 1].map(|side| {
            let given = [facts, &initial[side]].concat();
            let lasts = |fact| {
                let [fact, first] = self.one_iteration_later(fact, iteration)?;
                (given.contains(&first) || self.arithmetic.solver.proves(&first, &given)).then_some(fact)
            };
            next[side].iter().filter_map(lasts).collect()
        }))
    }

    /// What a sum was in the iteration before, and that as the first iteration would have it. It must depend on nothing
    /// else that changes in the loop.
    fn one_iteration_later(&mut self, sum: &Affine, iteration: Symbol) -> Option<[Affine; 2]> {
        let math = &mut self.arithmetic;
        let later = math.substitute(sum, iteration, &Affine::from(iteration).shifted(-1)?)?;
        let first = math.substitute(&later, iteration, &0.into())?;
        (first.terms.is_empty() || math.solver.newest_input(&first) < iteration.0).then_some([later, first])
    }

    /// What each iteration adds to a value, if that is always the same.
    fn step(&mut self, carried: &Carried, header: Block, facts: &[Affine]) -> Option<Affine> {
        let before = Affine::from(self.arithmetic.solver.input(-HUGE, HUGE));
        self.ahead.insert(carried.phi, Known::Number(before.clone()));
        let after = self.number_ahead(carried.next, header, facts);
        self.ahead.clear();
        Some(after?.minus(&before)?.wrapped(self.routine.flow.bits(carried.phi)))
            .filter(|step| self.arithmetic.is_uniform(step))
    }

    /// The predicates that every iteration must pass to reach the next, each with the value that it must have.
    fn tests(&self, header: Block, latch: Block) -> Vec<(Value, bool)> {
        let graph = &self.routine.flow.graph;
        let (mut tests, mut block) = (Vec::from_iter(self.edge_predicate(latch, header)), latch);
        while let Some(above) = graph.dominators.parent(block).filter(|_| block != header && tests.len() < 4) {
            tests.extend(self.edge_predicate(above, block).filter(|_| graph.predecessors[block.index()] == [above]));
            block = above;
        }
        tests
    }

    /// Gathers the comparisons that follow from a predicate's value.
    fn comparisons(
        &mut self,
        predicate: Value,
        holds: bool,
        header: Block,
        facts: &[Affine],
        found: &mut Vec<Comparison>,
    ) {
        let flow = self.routine.flow;
        let &Definition::Instruction { at, kept: None, .. } = flow.values.definition(predicate) else { return };
        let Some(instruction) =
            flow.instruction(at).filter(|_| self.values[predicate.index()].is_none() && found.len() < 4)
        else {
            return;
        };
        let sources = instruction.operands.iter().skip(1).filter_map(|operand| flow.operand(at, operand));
        match (instruction.opcode, holds) {
            ("not", _) => sources.for_each(|source| self.comparisons(source, !holds, header, facts, found)),
            ("and", true) | ("or", false) => {
                sources.for_each(|source| self.comparisons(source, holds, header, facts, found))
            }
            ("setp", _) if matches!(instruction.operands[..], [Operand::Reg(_), _, _]) => {
                sources.for_each(|source| self.read_ahead(source, header, facts, LOOKAHEAD));
                found.extend(self.comparison(at, instruction).map(|one| if holds { one } else { one.negated() }));
            }
            _ => {}
        }
    }

    /// Adds to the iteration's definition that the one before it, if there was one, passed a comparison.
    fn bound_iterations(&mut self, iteration: Symbol, test: &Comparison, facts: &[Affine]) -> Option<()> {
        let (left, right) = (test.left.clone().wrapped(test.bits), test.right.clone().wrapped(test.bits));
        let (first, previous) = (Affine::from(0), Affine::from(iteration).shifted(-1)?);
        let math = &mut self.arithmetic;
        for side in [&left, &right] {
            let start = math.substitute(side, iteration, &first)?;
            (start.terms.is_empty() || math.solver.newest_input(&start) < iteration.0).then_some(())?;
        }
        let mut room = right.minus(&left)?;
        if test.relation == Relation::Unequal {
            // The sides meet after a whole number of steps, whether or not they wrap on the way.
            room = room.wrapped(test.bits);
            let factor = math.factor_of(&room, iteration)?;
            room = room.times(-*math.likely_signs(&factor).first()?)?;
            let (start, step) =
                (math.substitute(&room, iteration, &first)?, math.factor_of(&room, iteration)?.times(-1)?);
            let Some(step) = step.as_constant() else {
                room = math.exact_quotient(&room, &step)?;
                let laps = math.substitute(&room, iteration, &first);
                return math
                    .holds(&[laps], facts)
                    .then(|| self.limit_iterations(iteration, vec![room], Vec::new(), facts));
            };
            let mut slacks = math.multiples(&start, step)?;
            slacks.retain(|&slack| math.draft.as_constant(slack) < Some(0));
            let is_whole = slacks.iter().all(|&slack| math.is_for_launch && math.is_likely(slack, &USUAL));
            (is_whole && math.holds(&[Some(start)], facts)).then_some(())?;
            let requirements = math.requirements(slacks, facts);
            math.assumed.extend(requirements);
            self.limit_iterations(iteration, vec![room], Vec::new(), facts);
            return Some(());
        }

        room = room.shifted(-i128::from(test.relation == Relation::Less))?;
        let factor = math.factor_of(&room, iteration)?;
        if test.relation == Relation::Equal || math.likely_signs(&factor)[..] != [-1] {
            return None;
        }
        // Neither side wraps in the first iteration, nor in one that follows an iteration in which neither did.
        let least = if test.signed { -(1 << (test.bits - 1)) } else { 0 };
        let most = least + (1 << test.bits) - 1;
        let mut passed = vec![previous.clone(), math.substitute(&room, iteration, &previous)?];
        for side in [&left, &right].into_iter().filter(|_| !math.is_for_launch) {
            let before = side.substitute(iteration, &previous)?;
            passed.extend([before.shifted(-least)?, Affine::from(most).minus(&before)?]);
        }
        let later = [facts, &passed].concat();
        for side in [&left, &right] {
            let start = math.substitute(side, iteration, &first)?;
            if !math.holds_between(&start, least, most, facts)
                || start != *side && !math.holds_between(side, least, most, &later)
            {
                return None;
            }
        }
        passed.truncate(2);
        passed.extend(math.counted(&passed[1], iteration));
        // The rows say the same, so one that holds in the first iteration speaks for both.
        let mut starts = passed[1..]
            .iter()
            .filter_map(|row| math.substitute(row, iteration, &first))
            .collect::<Vec<_>>()
            .into_iter();
        if starts.any(|start| math.solver.proves(&start, facts)) {
            self.limit_iterations(iteration, passed.split_off(1), Vec::new(), facts);
        } else {
            self.limit_iterations(iteration, Vec::new(), vec![equal(&iteration.into(), &first)?, passed], facts);
        }
        Some(())
    }

    fn limit_iterations(&mut self, iteration: Symbol, always: Facts, cases: Vec<Facts>, facts: &[Affine]) {
        // Those that were found without this limit would hide it.
        self.arithmetic.bounds.clear();
        let solver = &mut self.arithmetic.solver;
        let bounds = solver.bounds(&iteration.into(), &[facts, cases.last().unwrap_or(&always)].concat());
        let unknown = solver.unknown_mut(iteration);
        unknown.high = unknown.high.min(bounds.map_or(0, |(_, high)| high.max(0)));
        unknown.definition.extend(always);
        if unknown.cases.is_empty() {
            unknown.cases = cases;
        }
    }

    /// An interval that holds the initial value, and that no iteration leaves.
    fn guess(&mut self, carried: &Carried, header: Block, tests: &[(Value, bool)], facts: &[Affine]) -> Option<Affine> {
        let widest = (1 << (self.routine.flow.bits(carried.phi) - 1)) - 1;
        let (mut low, mut high) = self.arithmetic.solver.bounds(&carried.initial, facts)?;
        // An argument may be anything, but one that starts a stride is seldom negative.
        let is_assumed =
            self.arithmetic.is_for_launch && high - low > widest && self.arithmetic.is_uniform(&carried.initial);
        if is_assumed {
            (low, high) = (0, widest);
        }
        for _ in 0..GUESSES {
            if high - low > widest {
                break;
            }
            let before = self.arithmetic.solver.between(low, high);
            self.ahead.insert(carried.phi, Known::Number(before.clone()));
            let mut going = facts.to_vec();
            for &(predicate, holds) in tests {
                self.read_ahead(predicate, header, facts, LOOKAHEAD);
                if let Some(Known::Condition(condition)) = self.known(predicate) {
                    going.extend_from_slice(&condition[usize::from(holds)]);
                }
            }
            let after = self.number_ahead(carried.next, header, facts);
            self.ahead.clear();
            let after = after?;
            match self.arithmetic.solver.bounds(&after, &going) {
                Some((least, most)) if least < low || most > high => (low, high) = (low.min(least), high.max(most)),
                _ if is_assumed && !self.arithmetic.holds_between(&carried.initial, 0, widest, facts) => break,
                _ => {
                    self.relate(&before, &carried.initial, &after, &going[..facts.len()], &going[facts.len()..]);
                    return Some(before);
                }
            }
        }
        None
    }

    /// Adds to a value's definition that it only rises or only falls, and the limits that it is tested against.
    fn relate(
        &mut self,
        value: &Affine,
        initial: &Affine,
        next: &Affine,
        facts: &[Affine],
        tests: &[Affine],
    ) -> Option<()> {
        let (math, symbol, going) = (&mut self.arithmetic, value.symbols().next()?, [facts, tests].concat());
        let mut rows = Vec::new();
        for sign in [1, -1] {
            if math.solver.proves(&next.minus(value)?.times(sign)?, &going) {
                rows.push(value.minus(initial)?.times(sign)?);
            }
            for limit in tests.iter().filter_map(|test| test.plus_times(next, -sign)) {
                if math.is_uniform(&limit) && math.solver.proves(&limit.plus_times(initial, sign)?, facts) {
                    rows.push(limit.plus_times(value, sign)?);
                }
            }
        }
        math.solver.unknown_mut(symbol).definition.extend(rows);
        Some(())
    }

    fn number_ahead(&mut self, value: Value, header: Block, facts: &[Affine]) -> Option<Affine> {
        self.read_ahead(value, header, facts, LOOKAHEAD);
        if let Known::Number(number) = self.known(value)? { Some(number.clone()) } else { None }
    }

    /// Evaluates a value of the loop's body before its turn, from what is known at the header.
    fn read_ahead(&mut self, value: Value, header: Block, facts: &[Affine], depth: usize) {
        let flow = self.routine.flow;
        if self.known(value).is_some() || !flow.graph.dominators.dominates(header, flow.home(value)) {
            return;
        }
        let known = match *flow.values.definition(value) {
            Definition::Instruction { at, .. } if depth > 0 => {
                flow.values.reads(at).for_each(|input| self.read_ahead(input, header, facts, depth - 1));
                self.evaluate(value, at, facts)
            }
            _ => self.anything(value),
        };
        self.ahead.insert(value, known);
    }
}

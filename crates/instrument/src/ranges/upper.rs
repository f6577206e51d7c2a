//! The greatest value of a sum, as a formula in the numbers of a launch.
//!
//! Adding a multiple of a fact to a sum cannot lower it, so any choice of facts that cancels every variable gives a
//! bound. Which choice is tightest depends on the launch, so the formula takes the least of several.

use capsan_ptx::LEAST_BOX_BYTES;
use rustc_hash::FxHashSet;

use super::affine::{Affine, Symbol};
use super::arithmetic::Arithmetic;
use super::solver::{Facts, HUGE};
use crate::formula::{Input, Node, Operation};
use crate::precondition::Requirement;

/// The most steps that are written for one kernel.
const MOST_STEPS: usize = 200_000;
/// A search that has looked at so many sums takes the first bound that it finds, and at five times as many gives up.
const MOST_VISITS: usize = 400;
/// The most sums that all the searches of one kernel look at.
const MOST_VISITS_IN_ALL: usize = 40_000;
/// The most variables that they meet while finding which facts bear on a sum. An unrolled loop links thousands.
const MOST_LINKS: usize = 2_000_000;
const MOST_DEPTH: u32 = 24;
/// How many symbols one bound may split into their cases.
const MOST_SPLITS: usize = 3;
/// Less than any sum that matters, for a case that no thread is in.
const UNREACHED: i64 = -(1 << 56);

/// How far a search has gone.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Search {
    /// Whether it has used a fact to trade a variable for a later one.
    has_climbed: bool,
    split: Vec<Symbol>,
}

/// A launch that stands for those to come, when deciding whether a requirement is worth making.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Sample {
    /// One thread, and buffers of a few elements.
    Least,
    /// Each argument is this, and the buffers are large.
    Usual(i64),
    /// The same as 4,096, with blocks of many warps.
    Wide,
}

/// A product of large arguments may wrap, a quotient of small ones may be 0, and only an odd one has a remainder.
pub(super) const USUAL: [Sample; 4] = [Sample::Usual(64), Sample::Usual(4096), Sample::Usual(63), Sample::Wide];

impl Sample {
    fn read(self, input: Input) -> i64 {
        match (self, input) {
            (_, Input::FirstBlock(_) | Input::LowBits(_)) | (Self::Least, Input::LastBlock(_)) => 0,
            (_, Input::BoxBytes(_)) => LEAST_BOX_BYTES.into(),
            (Self::Least, Input::Below(_) | Input::Above(_) | Input::DynamicShared) => 64,
            (Self::Least, _) | (_, Input::LastBlock(_)) => 1,
            (Self::Usual(number), Input::Argument(_)) => number,
            (Self::Wide, Input::Argument(_)) => 4096,
            (Self::Wide, Input::Threads(0)) => 512,
            (_, Input::Threads(0)) => 32,
            (_, Input::Threads(_) | Input::Blocks(_)) => 2,
            (_, Input::DynamicShared) => 1 << 18,
            (_, Input::Below(_) | Input::Above(_)) => 1 << 30,
        }
    }
}

impl Arithmetic {
    /// Whether sums are at least 0 wherever the facts hold. If launches usually make them so, that is assumed.
    pub fn holds(&mut self, goals: &[Option<Affine>], facts: &[Affine]) -> bool {
        let mut slacks = Vec::new();
        for goal in goals {
            let Some(goal) = goal else { return false };
            let slack = self.is_for_launch.then(|| self.least(goal, facts));
            match slack.filter(|&slack| self.is_likely(slack, &USUAL)) {
                Some(slack) => slacks.push(slack),
                None if self.solver.proves(goal, facts) => {}
                None => return false,
            }
        }
        let requirements = self.requirements(slacks, facts);
        self.assumed.extend(requirements);
        true
    }

    /// The same for a sum that is to lie between two numbers, inclusive.
    pub fn holds_between(&mut self, sum: &Affine, low: i128, high: i128, facts: &[Affine]) -> bool {
        // A formula has only 64 bits.
        let cut = |limit: i128| limit.clamp(-(1 << 62), 1 << 62);
        let (least, most) = self.solver.interval(sum);
        let goals = |low: i128, high| [Affine::from(high).minus(sum), sum.shifted(-low)];
        (low <= least && most <= high)
            || self.is_for_launch && self.holds(&goals(cut(low), cut(high)), facts)
            || self.solver.proves_between(sum, low, high, facts)
    }

    /// A step that is never above a sum where the facts hold, or is 0 if that is plain.
    pub fn least(&mut self, sum: &Affine, facts: &[Affine]) -> Node {
        if self.solver.interval(sum).0 >= 0 {
            return self.draft.constant(0);
        }
        self.visits = 0;
        let most = sum.times(-1).and_then(|negated| self.most(&negated, facts, &Search::default(), 0));
        let most = most.unwrap_or_else(|| self.draft.nothing());
        self.draft.sum(0, [(most, -1)])
    }

    /// Steps that are all at least 0 only if a sum is always a multiple of a number.
    pub fn multiples(&mut self, sum: &Affine, of: i128) -> Option<Vec<Node>> {
        let sum = &self.expanded_by_launch(sum, of)?;
        let (_, rest) = self
            .expanded(sum, of)
            .filter(|it| it.terms.iter().all(|term| term.1 % of == 0))
            .as_ref()
            .unwrap_or(sum)
            .split(of);
        let variables: Vec<_> = self.variables(&rest).collect();
        let mut parts = vec![Some(self.partition(&rest, |_| true).1)];
        parts.extend(variables.into_iter().map(|variable| self.factor_of(&rest, variable)));
        parts.iter().map(|part| self.node(part.as_ref()?).map(|node| self.draft.is_multiple(node, of as i64))).collect()
    }

    pub fn is_likely(&mut self, slack: Node, samples: &[Sample]) -> bool {
        samples.iter().any(|&sample| {
            let values = self.samples.entry(sample).or_default();
            self.draft.formula.value(slack, values, |input| Some(sample.read(input))) >= Some(0)
        })
    }

    /// That some steps are at least 0, unless the facts never hold.
    pub fn requirements(&mut self, mut slacks: Vec<Node>, facts: &[Affine]) -> Vec<Requirement> {
        slacks.retain(|&slack| self.draft.as_constant(slack) < Some(0));
        let unreached = (!slacks.is_empty()).then(|| self.unreached(facts));
        unreached
            .into_iter()
            .flat_map(|unreached| slacks.iter().map(move |&slack| Requirement { slack, unreached }))
            .collect()
    }

    /// A step that is at least 0 only if the facts never all hold.
    pub fn unreached(&mut self, facts: &[Affine]) -> Node {
        let denials = (0..facts.len())
            .filter_map(|index| Some(self.least(&Affine::from(-1).minus(&facts[index])?, &facts[..index])));
        let denials = denials.collect();
        self.draft.extreme(Operation::Most, denials)
    }

    fn most(&mut self, sum: &Affine, facts: &[Affine], search: &Search, depth: u32) -> Option<Node> {
        let (mut varying, uniform) = self.partition(sum, |_| true);
        let mut terms = vec![(self.node(&uniform)?, 1)];
        while !varying.terms.is_empty() {
            if self.links_followed > MOST_LINKS {
                return None;
            }
            let (linked, facts) = self.linked(&varying, facts);
            let (part, rest) = self.partition(&varying, |variable| linked.contains(&variable));
            let step = part.step();
            let mut search = search.clone();
            search.split.retain(|symbol| linked.contains(symbol));
            let key = (part.split(step).0, facts, search);
            let bound = match self.bounds.get(&key) {
                Some(&bound) => bound,
                None => {
                    let bound = self.eliminate(&key.0, &key.1, &key.2, depth + 1)?;
                    // One that was cut short may do better when it is asked for by itself.
                    self.bounds.extend((self.visits < MOST_VISITS).then_some((key, bound)));
                    bound
                }
            };
            terms.push((bound, step.try_into().ok()?));
            varying = rest;
        }
        Some(self.draft.sum(0, terms))
    }

    /// The variables that facts and definitions link to a sum's latest, and those facts.
    fn linked(&mut self, sum: &Affine, facts: &[Affine]) -> (FxHashSet<Symbol>, Facts) {
        let beneath = |row: &Affine| {
            let (mut found, mut waiting) = (FxHashSet::default(), Vec::from_iter(self.variables(row)));
            while let Some(variable) = waiting.pop() {
                if found.insert(variable) {
                    let unknown = self.solver.unknown(variable);
                    let rows = unknown.definition.iter().chain(unknown.cases.iter().flatten());
                    waiting.extend(rows.flat_map(|row| self.variables(row)));
                }
            }
            found
        };
        let own = self.variables(sum).map(|variable| beneath(&variable.into()));
        let mut groups: Vec<_> = facts.iter().map(beneath).chain(own).collect();
        self.links_followed += groups.iter().map(FxHashSet::len).sum::<usize>();
        let mut linked = FxHashSet::from_iter(self.variables(sum).max());
        while let Some(index) = groups.iter().position(|group| !group.is_disjoint(&linked)) {
            linked.extend(groups.swap_remove(index));
        }
        let is_linked = |fact: &&Affine| self.variables(fact).any(|variable| linked.contains(&variable));
        let facts = facts.iter().filter(is_linked).cloned().collect();
        (linked, facts)
    }

    /// Bounds a sum by each way of being rid of its latest variable.
    fn eliminate(&mut self, sum: &Affine, facts: &[Affine], search: &Search, depth: u32) -> Option<Node> {
        let is_spent = self.visits > 5 * MOST_VISITS || self.visits_in_all > MOST_VISITS_IN_ALL;
        if is_spent || depth > MOST_DEPTH || self.draft.len() > MOST_STEPS {
            return None;
        }
        self.visits += 1;
        self.visits_in_all += 1;
        let variable = self.variables(sum).max()?;
        let (unknown, factor) = (self.solver.unknown(variable).clone(), self.factor_of(sum, variable)?);
        let mut bounds = Vec::new();
        if !unknown.cases.is_empty() && !search.split.contains(&variable) && search.split.len() < MOST_SPLITS {
            let search = Search { split: [&search.split[..], &[variable]].concat(), ..search.clone() };
            let bound = self.worst_case(sum, facts, &unknown.cases, &search, depth);
            if bound.is_some_and(|bound| bound != self.draft.nothing()) {
                return bound;
            }
        }
        for sign in self.likely_signs(&factor) {
            let weight = factor.times(sign)?;
            let mut has_own_limit = false;
            // A search that is cut short keeps its first bound, and a mask is the likeliest to be tight.
            for (index, row) in facts.iter().rev().chain(&unknown.definition).enumerate() {
                let (is_own, climbs) = (index >= facts.len(), self.variables(row).any(|other| other > variable));
                let row = self.rounded(row)?;
                let against = self.factor_of(&row, variable)?.times(-sign)?;
                let is_spent = self.visits >= MOST_VISITS && !bounds.is_empty();
                if self.likely_signs(&against)[..] != [1]
                    || climbs && (search.has_climbed || is_own && unknown.division.is_some())
                    || is_spent
                {
                    continue;
                }
                has_own_limit |= is_own && self.variables(&row).all(|other| other == variable);
                let search = Search { has_climbed: search.has_climbed || climbs, ..search.clone() };
                bounds.extend(self.cancel(sum, variable, [&weight, &against], &row, (facts, &search, depth)));
            }
            let limit = if sign > 0 { unknown.high } else { unknown.low };
            if !has_own_limit && limit.abs() < if bounds.is_empty() { HUGE } else { 1 << 30 } {
                let bound =
                    self.substitute(sum, variable, &limit.into()).and_then(|sum| self.most(&sum, facts, search, depth));
                bounds.extend(bound.and_then(|bound| self.given(&weight, bound)));
            }
        }
        Some(self.draft.extreme(Operation::Least, bounds))
    }

    /// Bounds a sum that rises by `weight` with a variable, using a row that falls by `against`.
    fn cancel(
        &mut self,
        sum: &Affine,
        variable: Symbol,
        [weight, against]: [&Affine; 2],
        row: &Affine,
        (facts, search, depth): (&[Affine], &Search, u32),
    ) -> Option<Node> {
        let [rest, room] = [sum, row].map(|it| self.partition(it, |other| other == variable).1);
        let (ratio, mut bounds) = (self.exact_quotient(weight, against), Vec::new());
        if let Some(ratio) = &ratio {
            let rest = sum.plus(&self.multiply(ratio, row)?)?;
            let bound = self.most(&rest, facts, search, depth).and_then(|bound| self.given(ratio, bound));
            if against.as_constant() == Some(1) {
                return bound;
            }
            bounds.extend(bound);
        }
        // Bounding the variable by itself rounds it to a whole number. Scaling keeps what the two sums share.
        let (divisor, scale) = (self.node(against)?, self.node(weight)?);
        let apart = self.most(&room, facts, search, depth).zip(self.most(&rest, facts, search, depth));
        bounds.extend(apart.map(|(room, rest)| {
            let limit = self.draft.apply(Operation::Floor, room, divisor);
            let reach = self.draft.apply(Operation::Product, limit, scale);
            self.draft.sum(0, [(reach, 1), (rest, 1)])
        }));
        if ratio.is_none() && !self.is_uniform(&room) && !self.is_uniform(&rest) {
            let scaled = self.multiply(against, &rest).zip(self.multiply(weight, &room));
            let bound = scaled.and_then(|(rest, room)| self.most(&rest.plus(&room)?, facts, search, depth));
            bounds.extend(bound.map(|bound| self.draft.apply(Operation::Floor, bound, divisor)));
        }
        let bound = self.draft.extreme(Operation::Least, bounds);
        self.given(weight, bound)
    }

    fn worst_case(
        &mut self,
        sum: &Affine,
        facts: &[Affine],
        cases: &[Facts],
        search: &Search,
        depth: u32,
    ) -> Option<Node> {
        let floor = self.draft.constant(UNREACHED);
        cases.iter().try_fold(floor, |worst, case| {
            let bound = self.most(sum, &[facts, case].concat(), search, depth)?;
            let mut denials = Vec::new();
            let is_about_split = |it: &Self, fact| it.variables(fact).max() == search.split.last().copied();
            for fact in case.iter().filter(|fact| !is_about_split(self, fact)).collect::<Vec<_>>() {
                denials.extend(self.most(fact, facts, search, depth).map(|most| self.draft.sum(-1, [(most, -1)])));
            }
            let unreached = self.draft.extreme(Operation::Most, denials);
            let bound = self.draft.choose(unreached, floor, bound);
            // The greater has no value unless both have.
            let [lead, either] =
                [self.draft.sum(0, [(bound, 0), (worst, 0)]), self.draft.apply(Operation::Most, worst, bound)];
            Some(if worst == floor { bound } else { self.draft.apply(Operation::Given, lead, either) })
        })
    }

    /// A bound that holds if a sum of launch symbols is not negative.
    fn given(&mut self, condition: &Affine, bound: Node) -> Option<Node> {
        if self.solver.interval(condition).0 >= 0 {
            return Some(bound);
        }
        let condition = self.node(condition)?;
        Some(self.draft.apply(Operation::Given, condition, bound))
    }

    /// The same fact in lowest terms. Variables are whole numbers, so the rest may be rounded down.
    fn rounded(&mut self, fact: &Affine) -> Option<Affine> {
        let (varying, uniform) = self.partition(fact, |_| true);
        match varying.step() {
            0 | 1 => Some(fact.clone()),
            step => varying.split(step).0.plus(&self.divide(&uniform, step, &[])?.0),
        }
    }
}

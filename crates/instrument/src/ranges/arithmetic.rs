//! The operations that are not linear, each as new symbols with what is known of them.

use rustc_hash::FxHashMap;

use super::affine::{Affine, Symbol, gcd};
use super::polynomial::Factors;
use super::solver::{Division, Facts, HUGE, Solver};
use super::upper::{Sample, Search};
use crate::formula::{Draft, Node, Operation};
use crate::precondition::Requirement;

/// Dividing by this much is a matter of wrapping, which is worth asking the facts about.
const WRAPS_FROM: i128 = 1 << 16;

#[derive(Default)]
pub(super) struct Arithmetic {
    pub solver: Solver,
    /// The quotient and remainder of each sum that has been divided, so that both come from one pair of symbols.
    divisions: FxHashMap<(Affine, i128), (Affine, Affine)>,
    /// The same for divisors that depend on the launch: the dividend, the divisor, the quotient and the remainder.
    launch_divisions: Vec<[Affine; 4]>,
    /// The same for divisors that differ between threads.
    variable_divisions: Vec<[Affine; 4]>,
    /// The smaller or the larger of each pair, with the facts that its bounds rest on.
    extremes: FxHashMap<(Affine, Affine, bool), (Affine, Facts)>,
    /// Whether the results may rest on a precondition. The other fields are empty if not.
    pub is_for_launch: bool,
    pub draft: Draft,
    pub assumed: Vec<Requirement>,
    pub launch_symbols: FxHashMap<Node, Symbol>,
    pub products: FxHashMap<Factors, Symbol>,
    /// The greatest value of each sum that has been asked about.
    pub bounds: FxHashMap<(Affine, Facts, Search), Node>,
    /// How many sums the present search has looked at, and all of them together.
    pub visits: usize,
    pub visits_in_all: usize,
    pub links_followed: usize,
    /// The values of the first steps in each sample launch.
    pub samples: FxHashMap<Sample, Vec<Option<i64>>>,
}

impl Arithmetic {
    pub fn new(solver: Solver, is_for_launch: bool) -> Self {
        Self { solver, is_for_launch, ..Self::default() }
    }

    /// The number that the low bits of a sum stand for. This is where a wrap is never proved away.
    pub fn exact(&mut self, sum: &Affine, bits: u32, signed: bool, facts: &[Affine]) -> Option<Affine> {
        if let Some(form) = self.unwrapped(sum, bits, signed, facts) {
            return Some(form);
        }
        let (mut sum, half) = (sum.clone(), 1 << (bits - 1));
        // One that may only be a little below 0 has two cases, if its interval says so.
        let is_vague = self.is_for_launch && !self.is_uniform(&sum) && self.solver.interval(&sum).1 >= half;
        if is_vague && !signed && self.holds_between(&sum, -half, half - 1, facts) {
            let same = self.solver.function_of(&[&sum], -half, half - 1);
            self.solver.unknown_mut(same).definition = equal(&sum, &same.into())?;
            sum = same.into();
        }
        self.low_bits(&sum, bits, signed)
    }

    /// The same for a field that is taken out on purpose, so that nothing is assumed of the bits above it.
    pub fn low_bits(&mut self, sum: &Affine, bits: u32, signed: bool) -> Option<Affine> {
        let least = if signed { -(1 << (bits - 1)) } else { 0 };
        self.divide(&sum.shifted(-least)?, 1 << bits, &[])?.1.shifted(least)
    }

    /// The sum itself, if it fits in so many bits.
    pub fn unwrapped(&mut self, sum: &Affine, bits: u32, signed: bool, facts: &[Affine]) -> Option<Affine> {
        let least = if signed { -(1 << (bits - 1)) } else { 0 };
        self.forms(sum, bits).find(|form| self.holds_between(form, least, least + (1 << bits) - 1, facts))
    }

    /// A sum, and then the same in so many bits with its symbols read as unsigned, if any has been read so before.
    pub fn forms(&self, sum: &Affine, bits: u32) -> impl Iterator<Item = Affine> + use<> {
        let unsigned =
            sum.symbols().try_fold(sum.clone(), |form, symbol| match self.divisions.get(&(symbol.into(), 1 << bits)) {
                Some((_, remainder)) => form.substitute(symbol, remainder),
                None => Some(form),
            });
        std::iter::once(sum.clone()).chain(unsigned.filter(|form| form != sum))
    }

    /// The quotient, rounded down, and the remainder. The divisor is positive.
    pub fn divide(&mut self, sum: &Affine, divisor: i128, facts: &[Affine]) -> Option<(Affine, Affine)> {
        let (whole, rest) = sum.split(divisor);
        let (low, high) = self.solver.interval(&rest);
        let (least, most) = (low.div_euclid(divisor), high.div_euclid(divisor));
        if least == most {
            return Some((whole.shifted(least)?, rest.shifted(-least * divisor)?));
        }
        // A descriptor has room for any address in dynamic shared memory, wherever that starts.
        let is_address = rest.symbols().any(|symbol| self.solver.unknown(symbol).is_base);
        if is_address && (least, most) == (0, 1) && self.holds_between(&rest, 0, divisor - 1, &[]) {
            return Some((whole, rest));
        }
        if divisor >= WRAPS_FROM && !facts.is_empty() && self.is_below(sum, divisor, facts) {
            return Some((0.into(), sum.clone()));
        }
        if let Some((quotient, remainder)) = self.divisions.get(&(rest.clone(), divisor)) {
            return Some((whole.plus(quotient)?, remainder.clone()));
        }
        // A common factor comes out, which keeps the remainder's alignment in sight.
        let factor = gcd(rest.step(), divisor);
        if factor > 1 {
            let (reduced, left) = rest.split(factor);
            let (quotient, remainder) = self.divide(&reduced, divisor / factor, &[])?;
            // A product with a reciprocal must still be seen for what it is.
            if let ([(symbol, 1)], 0, true) = (&quotient.terms[..], quotient.constant, divisor >= 1 << 32)
                && let Some(division @ Division::Quotient(..)) = &mut self.solver.unknown_mut(*symbol).division
                && reduced.symbols().all(|other| other != *symbol)
            {
                *division = Division::Quotient(rest, divisor);
            }
            return Some((whole.plus(&quotient)?, left.plus_times(&remainder, factor)?));
        }

        let limit = |bound: i128, quotient: i128| if bound.abs() == HUGE { bound } else { quotient };
        if let (Some(node), Ok(by)) = (self.node(&rest), i64::try_from(divisor)) {
            let by = self.draft.constant(by);
            let quotient = self.draft.apply(Operation::Floor, node, by);
            let quotient = self.launch_symbol(quotient, (limit(low, least), limit(high, most)));
            let expanded = rest.plus_times(&quotient, -divisor)?;
            let remainder = self.node(&expanded)?;
            let remainder = self.launch_symbol(remainder, (0, divisor - 1));
            if let Some(symbol) = remainder.symbols().next().filter(|&symbol| expanded.coefficient(symbol) == 0) {
                let unknown = self.solver.unknown_mut(symbol);
                (unknown.definition, unknown.division) =
                    (equal(&expanded, &remainder)?, Some(Division::Remainder(expanded)));
            }
            return Some((whole.plus(&quotient)?, remainder));
        }
        let quotient = self.solver.function_of(&[&rest], limit(low, least), limit(high, most));
        let remainder = self.solver.function_of(&[&rest], 0, divisor - 1);
        if divisor.count_ones() == 1 && divisor < 1 << 32 && low >= 0 && high < 1 << 63 {
            let ones = self.ones(&rest, 64);
            self.limit_bits(quotient, ones / divisor as u64);
            self.limit_bits(remainder, ones % divisor as u64);
        }
        let expanded = rest.plus_times(&quotient.into(), -divisor)?;
        let definition = equal(&expanded, &remainder.into())?;
        for (symbol, division) in
            [(quotient, Division::Quotient(rest.clone(), divisor)), (remainder, Division::Remainder(expanded.clone()))]
        {
            let unknown = self.solver.unknown_mut(symbol);
            (unknown.definition, unknown.division) = (definition.clone(), Some(division));
        }
        if self.is_for_launch {
            let own = [expanded.clone(), Affine::from(divisor - 1).minus(&expanded)?];
            self.solver.unknown_mut(quotient).definition.extend(own);
        }
        // With only two quotients, as when a number may have wrapped once, each is worth a look of its own.
        if most - least == 1 {
            let cases = [least, most].into_iter().map(|value| equal(&quotient.into(), &value.into()));
            self.solver.unknown_mut(quotient).cases = cases.collect::<Option<_>>()?;
        }
        self.divisions.insert((rest, divisor), (quotient.into(), remainder.into()));
        Some((whole.plus(&quotient.into())?, remainder.into()))
    }

    /// Launches are seldom so large that an index reaches its sign bit. They often reach the bits below, and a product
    /// with a reciprocal is meant to go beyond.
    fn is_below(&mut self, sum: &Affine, limit: i128, facts: &[Affine]) -> bool {
        if self.is_for_launch && limit >= 1 << 31 && sum.terms.iter().all(|term| term.1.abs() < 1 << 26) {
            !self.is_uniform(sum) && self.holds_between(sum, 0, limit - 1, facts)
        } else {
            self.solver.proves_between(sum, 0, limit - 1, facts)
        }
    }

    /// The quotient, rounded down. It sees the division in a product with a reciprocal, as compilers write it.
    pub fn quotient(&mut self, sum: &Affine, divisor: i128, facts: &[Affine]) -> Option<Affine> {
        let nested = self.unnested(sum, divisor).and_then(|(sum, by)| self.reciprocal(&sum, by, facts));
        let (dividend, divisor) =
            nested.or_else(|| self.reciprocal(sum, divisor, facts)).unwrap_or((sum.clone(), divisor));
        // A signed division by a constant adds the sign of its product.
        let is_sign = self.is_for_launch && dividend != *sum && divisor >= 1 << 28;
        if is_sign && self.holds_between(&dividend, 0, divisor - 1, facts) {
            return Some(0.into());
        }
        Some(self.divide(&dividend, divisor, facts)?.0)
    }

    /// The quotient and remainder of a sum that is not negative by a positive one that depends on the launch.
    pub fn divide_by_launch(&mut self, dividend: &Affine, divisor: &Affine) -> Option<(Affine, Affine)> {
        if let Some(known) = earlier(&self.launch_divisions, dividend, divisor) {
            return Some(known);
        }
        let last = divisor.minus(&self.common_factor(dividend, divisor)?)?;
        let [quotient, remainder] = [dividend, divisor]
            .map(|limit| self.solver.function_of(&[dividend], 0, self.solver.interval(limit).1.max(0)));
        let expanded = dividend.minus(&self.multiply(divisor, &quotient.into())?)?;
        self.solver.unknown_mut(quotient).definition = vec![last.minus(&expanded)?, expanded.clone()];
        let definition = [equal(&expanded, &remainder.into())?, vec![last.minus(&remainder.into())?]].concat();
        self.solver.unknown_mut(remainder).definition = definition;
        self.launch_divisions.push([dividend.clone(), divisor.clone(), quotient.into(), remainder.into()]);
        Some((quotient.into(), remainder.into()))
    }

    /// The same by one that differs between threads, as the size of a last group of tiles does.
    pub fn divide_by_variable(&mut self, dividend: &Affine, divisor: &Affine) -> Option<(Affine, Affine)> {
        if let Some(known) = earlier(&self.variable_divisions, dividend, divisor) {
            return Some(known);
        }
        let [quotient, remainder] = [dividend.clone(), divisor.shifted(-1)?].map(|limit| {
            let symbol = self.solver.function_of(&[dividend, divisor], 0, self.solver.interval(&limit).1.max(0));
            self.solver.unknown_mut(symbol).definition.extend(limit.minus(&symbol.into()));
            Affine::from(symbol)
        });
        self.variable_divisions.push([dividend.clone(), divisor.clone(), quotient.clone(), remainder.clone()]);
        Some((quotient, remainder))
    }

    /// The greatest power of two that always divides a sum, and divides a positive one that depends on the launch.
    fn common_factor(&mut self, sum: &Affine, divisor: &Affine) -> Option<Affine> {
        let most = 1 << sum.stride().trailing_zeros().min(8);
        if most == 1 {
            return Some(1.into());
        }
        let (divisor, limit) = (self.node(divisor)?, self.draft.constant(most));
        let bits = self.draft.apply(Operation::Or, divisor, limit);
        let negated = self.draft.sum(0, [(bits, -1)]);
        let lowest = self.draft.apply(Operation::And, bits, negated);
        Some(self.launch_symbol(lowest, (1, most.into())))
    }

    /// The sum with those remainders by launch symbols written out that would hide its being a multiple of a number.
    pub fn expanded_by_launch(&mut self, sum: &Affine, of: i128) -> Option<Affine> {
        let mut sum = sum.clone();
        for [dividend, divisor, quotient, remainder] in self.launch_divisions.clone().into_iter().rev() {
            let coefficient = sum.coefficient(remainder.symbols().next()?);
            if coefficient % of != 0 {
                let expansion = dividend.minus(&self.multiply(&divisor, &quotient)?)?;
                sum = sum.plus_times(&expansion.minus(&remainder)?, coefficient)?;
            }
        }
        Some(sum)
    }

    /// A sum, or the remainder that it spells out as `x - x / n * n`.
    pub fn as_remainder(&self, sum: Affine) -> Affine {
        let spells = |remainder: &&Affine| {
            let row = remainder.symbols().next().and_then(|symbol| self.solver.unknown(symbol).definition.first());
            row.and_then(|row| row.plus(remainder)).as_ref() == Some(&sum)
        };
        self.launch_divisions.iter().map(|[.., remainder]| remainder).find(spells).cloned().unwrap_or(sum)
    }

    /// What a fact that limits a quotient says of its dividend.
    pub fn of_dividend(&mut self, fact: &Affine) -> Option<Affine> {
        let quotient = self.variables(fact).max().filter(|&one| self.is_for_launch && fact.coefficient(one) == -1)?;
        let (dividend, divisor) = match &self.solver.unknown(quotient).division {
            Some(Division::Quotient(dividend, divisor)) => (dividend.clone(), Affine::from(*divisor)),
            _ => self
                .launch_divisions
                .iter()
                .find(|it| it[2] == quotient.into())
                .map(|it| (it[0].clone(), it[1].clone()))?,
        };
        self.multiply(&divisor, &fact.plus(&quotient.into())?.shifted(1)?)?.minus(&dividend)?.shifted(-1)
    }

    /// A fact about a loop's iteration, in terms of the quotient by which the compiler counted those iterations.
    ///
    /// An unrolled loop tests only its first index. The others are in range because it is left a whole number of laps.
    pub fn counted(&mut self, fact: &Affine, iteration: Symbol) -> Option<Affine> {
        let by_launch = self.launch_divisions.clone().into_iter().find_map(|[dividend, divisor, quotient, _]| {
            self.exact_quotient(&fact.minus(&dividend)?, &divisor)?.plus(&quotient)
        });
        let step = -fact.coefficient(iteration);
        let row = by_launch.or_else(|| {
            (0..6).filter(|laps| step > 0 && step % (1 << laps) == 0).find_map(|laps| {
                let (whole, rest) = fact.split(step >> laps);
                whole.plus(&self.divisions.get(&(rest, step >> laps))?.0)
            })
        });
        let (row, laps) =
            row.map(|row| (-row.coefficient(iteration), row)).map(|(laps, row)| (row, laps)).filter(|it| it.1 > 0)?;
        let whole = row.symbols().rev().find_map(|symbol| match &self.solver.unknown(symbol).division {
            Some(Division::Remainder(expansion)) => {
                row.substitute(symbol, expansion).filter(|it| it.step() % laps == 0)
            }
            _ => None,
        });
        Some(whole.unwrap_or(row).tightened())
    }

    /// The sum with each remainder written out, so that `n - n % 4` is seen to be a multiple of 4.
    pub fn expanded(&self, sum: &Affine, divisor: i128) -> Option<Affine> {
        let mut sum = sum.clone();
        loop {
            let remainder =
                sum.terms.iter().rev().find_map(|&(symbol, coefficient)| match &self.solver.unknown(symbol).division {
                    Some(Division::Remainder(expansion)) if coefficient % divisor != 0 => Some((symbol, expansion)),
                    _ => None,
                });
            let Some((symbol, expansion)) = remainder else { return Some(sum) };
            sum = sum.substitute(symbol, expansion)?;
        }
    }

    /// `sum & mask`, as one term for each run of ones.
    pub fn and(&mut self, sum: &Affine, mask: u64, bits: u32) -> Option<Affine> {
        if self.ones(sum, bits) & !mask == 0 {
            return Some(sum.clone());
        }
        let (mut left, mut result) = (u128::from(mask), Affine::default());
        while left != 0 {
            let start = left.trailing_zeros();
            let length = (left >> start).trailing_ones();
            left &= !0 << (start + length);
            let above = self.divide(sum, 1 << start, &[])?.0;
            let field = if start + length >= bits { above } else { self.divide(&above, 1 << length, &[])?.1 };
            result = result.plus_times(&field, 1 << start)?;
        }
        Some(result)
    }

    /// `first | second` or `first ^ second`. Where their bits cannot meet, both are sums.
    pub fn combine(&mut self, first: &Affine, second: &Affine, bits: u32) -> Option<Affine> {
        let ones = [self.ones(first, bits), self.ones(second, bits)];
        if ones[0] & ones[1] == 0 {
            return first.plus(second);
        }
        // Above the smaller operand's highest bit, the larger is unchanged.
        let (larger, smaller) = if ones[0] > ones[1] { (first, second) } else { (second, first) };
        let width = 64 - ones[0].min(ones[1]).leading_zeros();
        let (high, low) = if width < bits { self.divide(larger, 1 << width, &[])? } else { return None };
        let ones = self.ones(&low, bits) & (ones[0] | ones[1]) | ones[0].min(ones[1]);
        let mixed = self.within_bits(ones, &[larger, smaller])?;
        mixed.plus_times(&high, 1 << width)
    }

    /// A number that has no bits but these.
    pub fn within_bits(&mut self, ones: u64, operands: &[&Affine]) -> Option<Affine> {
        let Some(shift) = (ones != 0).then(|| ones.trailing_zeros()) else { return Some(0.into()) };
        let symbol = self.solver.function_of(operands, 0, (ones >> shift).into());
        self.limit_bits(symbol, ones >> shift);
        Affine::from(symbol).times(1 << shift)
    }

    /// Says that a symbol which is not negative has no bits but these. Swizzled addresses are bounded by such masks.
    fn limit_bits(&mut self, symbol: Symbol, ones: u64) {
        let unknown = self.solver.unknown_mut(symbol);
        unknown.high = unknown.high.min(ones.into());
        unknown.ones = Some(ones & up_to(unknown.high));
    }

    /// The bits that may be set in the low bits of a sum.
    pub fn ones(&self, sum: &Affine, bits: u32) -> u64 {
        let all = u64::MAX >> (64 - bits);
        let from_stride = u64::MAX.checked_shl(sum.stride().trailing_zeros()).unwrap_or(0);
        let (low, high) = self.solver.interval(sum);
        let blurred = from_stride & if low >= 0 { up_to(high) } else { u64::MAX };
        // Terms that lie side by side cannot carry into each other.
        let apart = sum.terms.iter().try_fold(sum.constant as u64 & all, |taken, &(symbol, coefficient)| {
            let unknown = self.solver.unknown(symbol);
            let own = if unknown.low >= 0 { unknown.ones.unwrap_or(up_to(unknown.high)) } else { u64::MAX };
            let is_plain = coefficient.count_ones() == 1 || own.count_ones() == 1;
            let own = own.wrapping_mul(coefficient as u64) & all;
            (is_plain && own & taken == 0).then_some(taken | own)
        });
        apart.unwrap_or(u64::MAX) & blurred & all
    }

    pub fn product(&mut self, first: &Affine, second: &Affine, facts: &[Affine]) -> Option<Affine> {
        match (first.as_constant(), second.as_constant()) {
            (Some(factor), _) => return second.times(factor),
            (_, Some(factor)) => return first.times(factor),
            _ => {}
        }
        if let Some(product) = self.multiply(first, second) {
            return Some(product);
        }
        let undoes = |it: &&[Affine; 4]| [(first, second), (second, first)].contains(&(&it[1], &it[2]));
        if let Some([dividend, .., remainder]) = self.variable_divisions.iter().find(undoes) {
            return dividend.minus(remainder);
        }
        let strides = [first.stride(), second.stride()];
        let (one, other) = (
            self.solver.bounds(&first.split(strides[0]).0, facts)?,
            self.solver.bounds(&second.split(strides[1]).0, facts)?,
        );
        let corner = |one: i128, other: i128| one.checked_mul(other).filter(|product| product.abs() < HUGE);
        let corners =
            [corner(one.0, other.0)?, corner(one.0, other.1)?, corner(one.1, other.0)?, corner(one.1, other.1)?];
        let symbol = self.solver.function_of(&[first, second], corners.into_iter().min()?, corners.into_iter().max()?);
        Affine::from(symbol).times(strides[0].checked_mul(strides[1])?)
    }

    /// A value that is one of several, each under facts of its own besides the common ones.
    pub fn either(&mut self, arms: Vec<(Affine, Facts)>, facts: &[Affine]) -> Option<Affine> {
        let first = &arms.first()?.0.clone();
        if arms.iter().all(|(arm, _)| arm == first) {
            return Some(first.clone());
        }
        if let Some(common) = arms.iter().find_map(|(arm, own)| {
            let candidate = self.reduced(arm, own)?;
            let agrees = |(other, own): &(Affine, Facts)| {
                candidate.minus(other).and_then(|gap| self.reduced(&gap, own)) == Some(0.into())
            };
            arms.iter().all(agrees).then_some(candidate)
        }) {
            return Some(common);
        }
        // The address of an object stays outside, so that it can cancel.
        let is_common = |&(symbol, coefficient): &(Symbol, i128)| {
            self.solver.unknown(symbol).is_base && arms.iter().all(|(arm, _)| arm.coefficient(symbol) == coefficient)
        };
        let common = Affine { terms: first.terms.iter().copied().filter(is_common).collect(), constant: 0 };
        let rests: Vec<Affine> = arms.iter().map(|(arm, _)| arm.minus(&common)).collect::<Option<_>>()?;
        let stride = rests.iter().fold(0, |stride, rest| gcd(stride, rest.stride())).max(1);
        let (mut low, mut high, mut live) = (HUGE, -HUGE, Vec::new());
        for (rest, (_, own)) in rests.iter().zip(arms) {
            let scaled = rest.split(stride).0;
            let Some(bounds) = self.solver.bounds(&scaled, &[facts, &own].concat()) else { continue };
            (low, high) = (low.min(bounds.0), high.max(bounds.1));
            live.push((scaled, own));
        }
        if let [(only, _)] = &live[..] {
            return common.plus_times(only, stride);
        }
        let symbol = (!live.is_empty()).then(|| self.solver.input(low, high))?;
        if low >= 0 && high < 1 << 63 {
            self.limit_bits(symbol, live.iter().fold(0, |ones, (scaled, _)| ones | self.ones(scaled, 64)));
        }
        let case = |(scaled, own): (Affine, Facts)| Some([own, equal(&scaled, &symbol.into())?].concat());
        self.solver.unknown_mut(symbol).cases = live.into_iter().map(case).collect::<Option<_>>()?;
        common.plus_times(&symbol.into(), stride)
    }

    /// The smaller or the larger of two numbers.
    pub fn extreme(&mut self, first: &Affine, second: &Affine, larger: bool, facts: &[Affine]) -> Option<Affine> {
        let lead = first.minus(second)?.times(if larger { 1 } else { -1 })?;
        let arms = vec![(first.clone(), vec![lead.clone()]), (second.clone(), vec![Affine::from(-1).minus(&lead)?])];
        match self.solver.interval(&lead) {
            (0.., _) => Some(first.clone()),
            (_, ..=0) => Some(second.clone()),
            _ => {
                // Compilers compute a loop's limit again in each of its copies.
                let key = (first.clone(), second.clone(), larger);
                let still_holds = |(_, then): &&(Affine, Facts)| then.iter().all(|fact| facts.contains(fact));
                if let Some((known, _)) = self.extremes.get(&key).filter(still_holds) {
                    return Some(known.clone());
                }
                let extreme = self.either(arms, facts)?;
                self.extremes.insert(key, (extreme.clone(), facts.to_vec()));
                Some(extreme)
            }
        }
    }

    /// A sum without the latest variable of each equation among some facts, such as the iteration in which a loop ended.
    fn reduced(&mut self, sum: &Affine, facts: &[Affine]) -> Option<Affine> {
        let mut sum = sum.clone();
        for fact in facts.iter().rev() {
            let is_equation = self.solver.interval(fact).1 == 0 || facts.contains(&fact.times(-1)?);
            let Some(variable) = self.variables(fact).max().filter(|_| is_equation) else { continue };
            let (factor, own) = (self.factor_of(&sum, variable)?, self.factor_of(fact, variable)?);
            if let Some(ratio) = self.exact_quotient(&factor, &own) {
                sum = sum.minus(&self.multiply(&ratio, fact)?)?;
            }
        }
        Some(sum)
    }

    /// `(sum + inner / a) / b` as one division by `a * b`.
    fn unnested(&self, sum: &Affine, divisor: i128) -> Option<(Affine, i128)> {
        sum.terms.iter().rev().find_map(|&(symbol, coefficient)| {
            let Some(Division::Quotient(inner, first)) = &self.solver.unknown(symbol).division else { return None };
            let others = sum.minus(&symbol.into()).filter(|_| coefficient == 1)?;
            Some((inner.plus_times(&others, *first)?, first.checked_mul(divisor)?))
        })
    }

    /// `x * m / 2^k` as `x / d`, when `m` is so near `2^k / d` that the two agree for every `x`.
    fn reciprocal(&mut self, sum: &Affine, power: i128, facts: &[Affine]) -> Option<(Affine, i128)> {
        let whole = sum.stride();
        // The dividend's own factors of 2 are not the multiplier's.
        (0..=whole.trailing_zeros().min(32)).map(|zeros| whole >> zeros).filter(|&magic| magic > 1).find_map(|magic| {
            let (dividend, divisor) = (sum.split(magic).0, (power + magic - 1) / magic);
            let (low, high) = self.solver.interval(&dividend);
            let excess = magic.checked_mul(divisor)? - power;
            let most = (power - 1).checked_div(excess).unwrap_or(HUGE);
            // A compiler's multiplier serves every index, and a mere factor does not.
            let is_assumed = self.is_for_launch && excess > 0 && most >= (1 << 31) - 1 && !self.is_uniform(&dividend);
            (low >= 0 && high <= most || is_assumed && self.holds_between(&dividend, 0, most, facts))
                .then_some((dividend, divisor))
        })
    }
}

/// The bits that a number from 0 to this may have.
fn up_to(high: i128) -> u64 {
    u64::try_from(high).map_or(u64::MAX, |high| u64::MAX.checked_shr(high.leading_zeros()).unwrap_or(0))
}

/// The quotient and remainder of a division that is in a list.
fn earlier(divisions: &[[Affine; 4]], dividend: &Affine, divisor: &Affine) -> Option<(Affine, Affine)> {
    let [.., quotient, remainder] = divisions.iter().find(|it| (&it[0], &it[1]) == (dividend, divisor))?;
    Some((quotient.clone(), remainder.clone()))
}

/// The facts that two sums are equal.
pub(super) fn equal(first: &Affine, second: &Affine) -> Option<Facts> {
    Some(vec![first.minus(second)?, second.minus(first)?])
}

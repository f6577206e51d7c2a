//! Writes a region twice: a fast copy with one test for each group of accesses, and a copy with every check.

use capsan_capability::Permissions;
use capsan_ptx::{Operand, Statement};

use super::Writer;
use super::check::Place;
use super::code::{Point, emit};
use super::fields::Field;
use crate::flow::At;
use crate::plan::{Fate, Firm, Group, Region, Trips};

/// No loop that is tested beforehand has so many iterations or so long a step, so their product cannot wrap.
const FAR: &str = "0x40000000";

/// The texts of a region's fast copy.
pub(super) struct FastCopy {
    /// The test before a loop.
    entry: String,
    statements: Vec<String>,
    /// The label in the other copy that each statement's test leads to.
    exits: Vec<Option<String>>,
    /// The tops of the fast and the slow copy, and the end of both.
    labels: [String; 3],
}

impl<'a> Writer<'a, '_> {
    /// Writes the fast copy, given the text that each statement of the function has with its checks.
    pub(super) fn fast_copy(&mut self, region: &Region<'a>, checked: &[String]) -> FastCopy {
        let (plan, range) = (self.plan, region.statements.clone());
        let members: rustc_hash::FxHashSet<usize> =
            region.groups.iter().flat_map(|group| &group.members).map(|member| member.0).collect();
        let is_spared = |index: usize| {
            members.contains(&index)
                || matches!(plan.checks[index].fate, Fate::Recurring(first) if members.contains(&first))
        };
        let labels = [(); 3].map(|()| self.code.label());
        let mut copy = FastCopy {
            entry: String::new(),
            statements: vec![String::new(); range.len()],
            exits: vec![None; range.len()],
            labels,
        };
        let last_iteration = region.trips.as_ref().map(|trips| self.count_trips(&mut copy.entry, trips));
        let mut refusals = Vec::from_iter(last_iteration.as_ref().map(|(_, uncounted)| uncounted.clone()));
        for group in &region.groups {
            if let (Some(step), Some((last, _))) = (group.step, &last_iteration) {
                refusals.push(self.test_loop(&mut copy.entry, group, step, last));
                continue;
            }
            let (first, distance) = group.members[0];
            let (check, place) = (&plan.checks[first], plan.checks[first].at - range.start);
            let text = &mut copy.statements[place];
            let address =
                self.place(text, &self.instruction(check.at).operands[check.access.operand], check.access.space);
            let bad = self.test_span(text, group, Place { offset: address.offset - distance, ..address });
            emit!(*text, "@{bad} bra {}", copy.exits[place].get_or_insert_with(|| self.code.label()));
        }
        if let Some(refused) = self.any(&mut copy.entry, refusals) {
            emit!(copy.entry, "@{refused} bra {}", copy.labels[1]);
        }

        for (at, text) in range.clone().zip(&mut copy.statements) {
            if !self.checks_at(at).any(is_spared) {
                text.push_str(&checked[at]);
                continue;
            }
            // Code after the region may use a verdict again, so this copy must give the same registers a value.
            let verdicts: Vec<_> = self.checks_at(at).map(|index| (index, self.verdicts[index].clone())).collect();
            self.statement(text, at, is_spared);
            for (index, verdict) in verdicts {
                let own = std::mem::replace(&mut self.verdicts[index], verdict.clone()).filter(|_| !is_spared(index));
                if let Some(verdict) = verdict.filter(|_| self.reused[index]) {
                    emit!(*text, "mov.pred {verdict}, {}", own.as_deref().unwrap_or("0"));
                }
            }
        }
        copy
    }

    /// Emits both copies.
    pub(super) fn write_region(&self, text: &mut String, region: &Region<'a>, copy: &FastCopy, checked: &[String]) {
        let (function, range) = (self.routine.flow.function, region.statements.clone());
        let [fast, slow, end] = &copy.labels;
        let is_label = |at: At| matches!(function.statements()[at], Statement::Label(_));
        if region.is_loop {
            text.push_str(&checked[range.start]);
        }
        text.push_str(&copy.entry);
        for (top, statements) in [(fast, &copy.statements[..]), (slow, &checked[range.clone()])] {
            let is_fast = top == fast;
            if region.is_loop {
                text.extend([top, ":\n"]);
                scoped(text, self.code.at(Point::Start(self.routine.flow.graph.block_of(range.start))));
            }
            for ((at, statement), exit) in
                range.clone().zip(statements).zip(&copy.exits).filter(|((at, _), _)| !is_label(*at))
            {
                text.extend(exit.iter().filter(|_| !is_fast).flat_map(|label| [label, ":\n"]));
                match self.routine.flow.instruction(at) {
                    Some(jump) if region.is_loop && at + 1 == range.end => {
                        scoped(text, self.flushes.get(&(at, false)).map_or("", String::as_str));
                        emit!(
                            *text,
                            "{} bra {top}",
                            jump.guard.map_or(String::new(), |guard| function.show(&guard).to_string())
                        );
                    }
                    Some(_) => scoped(text, statement),
                    None => text.push_str(statement),
                }
                scoped(text, self.code.at(Point::After(at)));
            }
            if is_fast {
                emit!(*text, "bra {end}");
            }
        }
        text.extend([end, ":\n"]);
    }

    /// Emits the number of the loop's last iteration, and the predicate that it could not be worked out.
    fn count_trips(&mut self, text: &mut String, trips: &Trips<'a>) -> (String, String) {
        let Trips { counter, offset, step, relation, bound, ty } = *trips;
        let (bits, ty, stride) = (ty.bits(), ty.name(), step.unsigned_abs());
        let bound = self.code.compute(
            text,
            bits,
            &format!("mov.b{bits}"),
            &[&self.routine.flow.function.show(bound).to_string()],
        );
        let first = self.sum(text, &Place { base: self.register_of(counter), offset, bits });
        let ends: [&str; 2] = if step > 0 { [&bound, &first] } else { [&first, &bound] };
        let mut distance = self.code.compute(text, bits, &format!("sub.s{bits}"), &ends);
        let misses = if relation == "ne" {
            let rest = self.code.compute(text, bits, &format!("rem.u{bits}"), &[&distance, &stride.to_string()]);
            self.code.compute(text, 1, &format!("setp.ne.u{bits}"), &[&rest, "0"])
        } else {
            let repeats = self.code.compute(text, 1, &format!("setp.{relation}.{ty}"), &[&first, &bound]);
            distance = self.code.compute(text, bits, &format!("selp.b{bits}"), &[&distance, "0", &repeats]);
            // The counter must not wrap on its way past the bound.
            let beyond = self.code.compute(text, bits, &format!("add.s{bits}"), &[&bound, &step.to_string()]);
            self.code.compute(text, 1, &format!("setp.{relation}.{ty}"), &[&beyond, &bound])
        };
        let uncounted = self.code.compute(text, 1, &format!("setp.ge.or.u{bits}"), &[&distance, FAR, &misses]);
        let round_up = match relation {
            "ne" => 0,
            "lt" | "gt" => stride - 1,
            _ => stride,
        };
        let distance = self.resize(text, distance, bits, 32);
        let distance = self.sum(text, &Place { base: distance, offset: round_up as i64, bits: 32 });
        (self.code.compute(text, 32, "div.u32", &[&distance, &stride.to_string()]), uncounted)
    }

    /// Emits the predicate that a group leaves its object in the loop's first or last iteration. The others lie between.
    fn test_loop(&mut self, text: &mut String, group: &Group<'a>, step: &Operand<'a>, last: &str) -> String {
        let (origin, bits) = (self.register_of(group.origin), self.routine.flow.bits(group.origin));
        let mut refusals = vec![self.test_span(text, group, Place { base: origin.clone(), offset: 0, bits })];
        if *step != Operand::Int(0) {
            let step = self.code.compute(
                text,
                bits,
                &format!("mov.b{bits}"),
                &[&self.routine.flow.function.show(step).to_string()],
            );
            let short = self.resize(text, step.clone(), bits, 32);
            let travel = self.code.compute(text, 64, "mul.wide.s32", &[&short, last]);
            // A 64-bit step must fit in 32 bits, and a 32-bit address must not go all the way round.
            let long = if bits == 64 { &step } else { &travel };
            let biased = self.code.compute(text, 64, "add.s64", &[long, FAR]);
            refusals.push(self.code.compute(text, 1, "setp.ge.u64", &[&biased, "0x80000000"]));
            refusals.extend(self.misaligned(text, &Place { base: step, offset: 0, bits }, self.alignment(group)));
            let travel = self.resize(text, travel, 64, bits);
            let base = self.code.compute(text, bits, &format!("add.s{bits}"), &[&origin, &travel]);
            refusals.push(self.test_span(text, group, Place { base, offset: 0, bits }));
        }
        self.any(text, refusals).unwrap_or_default()
    }

    /// Emits the predicate that some access of a group is bad when its origin is at a place.
    fn test_span(&mut self, text: &mut String, group: &Group<'a>, origin: Place) -> String {
        let (check, span, align) =
            (&self.plan.checks[group.members[0].0], group.span(self.plan), self.alignment(group));
        let (root, size) = (&check.traced.root, (span.end - span.start) as u64);
        let mut origin = self.widened(text, origin, check.firm.map_or(64, |firm| firm.coordinates.bits()));
        let [start, limit] = match check.firm {
            Some(Firm { coordinates, aligned_with_root, .. }) => {
                let align = if aligned_with_root { align } else { 1 };
                [
                    self.field(root, Field::Start(coordinates)),
                    self.field(root, Field::Limit { coordinates, size, align }),
                ]
            }
            None => {
                let needs = group
                    .members
                    .iter()
                    .fold(Permissions::NONE, |needs, member| needs | self.plan.checks[member.0].demand.needs);
                origin.base = self.generic(text, origin.base, check.access.space);
                [self.field(root, Field::Base), self.field(root, Field::Allowance { size, needs })]
            }
        };
        let offset = self.distance(text, &Place { offset: origin.offset + span.start, ..origin.clone() }, &start, 0);
        let outside = self.code.compute(text, 1, &format!("setp.ge.u{}", origin.bits), &[&offset, &limit]);
        let misaligned = self.misaligned(
            text,
            &origin,
            if check.firm.is_some_and(|firm| firm.aligned_with_root) { 1 } else { align },
        );
        self.any(text, [outside].into_iter().chain(misaligned).collect()).unwrap_or_default()
    }

    fn alignment(&self, group: &Group<'a>) -> u64 {
        group.members.iter().map(|&(index, _)| self.plan.checks[index].demand.align).max().unwrap_or(1)
    }
}

/// Labels are local to a scope, so a copy of inserted code needs one of its own.
fn scoped(text: &mut String, code: &str) {
    if code.contains(":\n") {
        text.extend(["\t{\n", code, "\t}\n"]);
    } else {
        text.push_str(code);
    }
}

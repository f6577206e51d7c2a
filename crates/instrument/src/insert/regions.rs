//! Emits a region: one test, the original instructions, and out of the way a copy that checks each access exactly.
//!
//! The test may fail for a legal thread, since it takes no account of guards. That only costs time.

use capsan_ptx::{Guard, Operand};

use super::Writer;
use super::code::{Point, compute, decide, emit, not};
use super::compare::Place;
use super::fields::Field;
use crate::flow::{At, Definition, Value};
use crate::kernel::Window;
use crate::plan::{Firm, Group, Hoisted, Part, Region, Trips};
use crate::provenance::{Derivation, Root};

/// No loop that is tested beforehand has so many iterations or so long a step, so their product cannot wrap.
const FAR: i64 = 0x4000_0000;

impl<'a> Writer<'a, '_> {
    pub(super) fn part(&mut self, part: &Part) {
        match part {
            Part::Plain(statements) => self.plain(statements),
            Part::Region(region) => self.region(region),
            Part::Loop(hoisted) => self.hoisted(hoisted),
        }
    }

    fn region(&mut self, region: &Region) {
        self.early.before(region.statements.iter().copied(), None);
        region.checks.iter().for_each(|&index| self.touch(index));
        let tests = region.groups.iter().map(|group| self.test_group(group)).collect::<Option<_>>();
        match tests.and_then(|tests| self.verdict(tests, &region.checks, region.is_converged)) {
            Some(fails) => self.unless(fails, |writer| writer.passed(region), |writer| writer.checked(region, false)),
            None => self.checked(region, false),
        }
        self.follow(&region.statements);
    }

    /// Emits the statements of a region whose test has passed.
    fn passed(&mut self, region: &Region) {
        if self.twin.options.audit {
            return self.checked(region, true);
        }
        let marked = self.mark_before_region(&region.checks);
        region.statements.iter().for_each(|&at| self.statement(at, &[]));
        self.marks.restore(marked);
    }

    /// Emits `usual`, and in its place `rare` for when a predicate is true.
    fn unless(&mut self, fails: Guard, usual: impl FnOnce(&mut Self), rare: impl FnOnce(&mut Self)) {
        let (cold, end) = (self.jump_unless(not(fails)), self.code.label());
        usual(self);
        let pieces = self.aside(|writer| {
            writer.code.place(cold);
            writer.code.seldom();
            writer.rarely(rare);
            emit!(writer.code, "bra", end);
        });
        if self.depth == 0 {
            self.cold.extend(pieces);
        } else {
            emit!(self.code, "bra", end);
            self.code.pieces.extend(pieces);
        }
        self.code.place(end);
    }

    /// Emits whether any test failed. Instructions that a whole warp must execute together need its lanes to agree.
    fn verdict(&mut self, tests: Vec<Guard>, checks: &[usize], is_converged: bool) -> Option<Guard> {
        let fails = self.code.any(tests)?;
        self.tested.note(fails, checks);
        Some(if is_converged { decide!(self.code, "vote.sync.any.pred", fails, -1) } else { fails })
    }

    /// Emits a loop twice: with no checks, for threads whose first and last iterations pass, and with all of them.
    fn hoisted(&mut self, hoisted: &Hoisted) {
        let statements = self.routine.flow.graph.statements(hoisted.block);
        self.statement(statements.start, &[]);
        self.early.before(statements.clone(), Some(hoisted.block));
        let fails =
            self.test_loop(hoisted).and_then(|tests| self.verdict(tests, &hoisted.checks, hoisted.is_converged));
        let rare =
            |writer: &mut Self| writer.lap(hoisted, |writer| hoisted.parts.iter().for_each(|part| writer.part(part)));
        let Some(fails) = fails else { return rare(self) };
        let usual = |writer: &mut Self| {
            writer.early.before(statements.clone(), Some(hoisted.block));
            let marked = writer.mark_before_loop(&hoisted.checks);
            writer.lap(hoisted, |writer| {
                for part in &hoisted.parts {
                    let Part::Region(region) = part else {
                        writer.part(part);
                        continue;
                    };
                    writer.early.before(region.statements.iter().copied(), None);
                    region.checks.iter().for_each(|&index| writer.touch(index));
                    writer.passed(region);
                    writer.follow(&region.statements);
                }
            });
            writer.marks.restore(marked);
        };
        self.unless(fails, usual, rare);
    }

    fn lap(&mut self, hoisted: &Hoisted, body: impl FnOnce(&mut Self)) {
        let (top, jump): (_, At) = (self.code.label(), self.routine.flow.graph.statements(hoisted.block).end - 1);
        self.code.place(top);
        self.code.mark(Point::Start(hoisted.block));
        body(self);
        let jump = self.instruction(jump);
        emit!(self.code, @jump.guard; format!("bra{}", jump.modifiers), top);
    }

    /// Emits the predicate that some access of a group may be bad, unless the parameters have no room for its bounds.
    fn test_group(&mut self, group: &Group) -> Option<Guard> {
        let origin = self.early(group.origin);
        let (offset, limit, bits, misaligned) = self.position_of(group, origin)?;
        let outside = decide!(self.code, format!("setp.ge.u{bits}"), offset, limit);
        self.code.any([outside].into_iter().chain(misaligned).collect())
    }

    /// Emits how far a group is from the lowest place that it may have, and how many such places there are. With those
    /// come their width, and the predicate that the group is misaligned.
    fn position_of(
        &mut self,
        group: &Group,
        origin: Operand<'a>,
    ) -> Option<(Operand<'a>, Operand<'a>, u32, Option<Guard>)> {
        let (check, flow) = (&self.plan.checks[group.check], self.routine.flow);
        let (root, size) = (&check.traced.root, (group.span.end - group.span.start) as u64);
        let align = if check.is_aligned_with_root() { group.align } else { 1 };
        if let (Some(index), Root::Argument(terms)) = (&group.index, root) {
            let root = self.arguments.find(terms)? as u32;
            let window =
                self.arguments.window(Window { root, span: group.span.clone(), align, index: Some(index.clone()) })?;
            let [first, count] =
                [0, 4].map(|field| compute!(self.code, 32, "ld.param.u32", self.appended(window + field)));
            return Some((compute!(self.code, 32, "sub.s32", origin, first), count, 32, None));
        }
        let origin = Place { base: origin, offset: 0, bits: flow.bits(group.origin) };
        let mut origin = self.widened(origin, check.firm.map_or(64, |firm| firm.coordinates.bits()));
        let [start, limit] = match check.firm {
            Some(Firm { coordinates, .. }) => [Field::Start(coordinates), Field::Limit { coordinates, size, align }],
            None => {
                origin.base = self.generic(origin.base, check.access.space);
                [Field::Base, Field::Allowance { size, needs: group.needs }]
            }
        };
        let [start, limit] = [start, limit].map(|field| self.field(root, field));
        let offset = self.distance(&Place { offset: group.span.start, ..origin.clone() }, &start);
        // Groups that are aligned with one loaded pointer share its test.
        let traced = self.routine.provenance.value(group.origin);
        if let Root::Value(pointer) = traced.root
            && traced.stride >= group.align
            && matches!(self.routine.provenance.derivation(pointer), Derivation::Lookup)
            && flow.bits(pointer) == origin.bits
            && traced.root == *root
        {
            origin = Place { base: self.kept(pointer), offset: 0, ..origin };
        }
        let misaligned = self.misaligned(&origin, group.align / align);
        Some((offset, limit, origin.bits, misaligned))
    }

    /// Emits predicates that are all false only if no group leaves its object in any iteration.
    fn test_loop(&mut self, hoisted: &Hoisted) -> Option<Vec<Guard>> {
        let (flow, trips) = (self.routine.flow, &hoisted.trips);
        let origins = hoisted.groups.iter().map(|group| group.origin);
        let values: Vec<Value> =
            [trips.counter].into_iter().chain(origins).chain(hoisted.extended.iter().map(|it| it.0)).collect();
        let firsts: Vec<_> = values.iter().map(|&value| self.early(value)).collect();
        let bound = self.early_operand(trips.test, self.operand(trips.test, trips.bound));
        let next_phis = hoisted.phis.iter().filter_map(|&phi| {
            let Definition::Phi { inputs, .. } = flow.values.definition(phi) else { return None };
            let next = self.early(inputs.iter().find(|(from, _)| *from == hoisted.block)?.1);
            if let Operand::Reg(next) = next { Some((phi, next)) } else { None }
        });
        let next_phis = next_phis.collect();
        self.early.suppose(next_phis);
        let mut lines = Vec::new();
        for (&value, first) in values.iter().zip(firsts) {
            let bits = flow.bits(value);
            lines.push((compute!(self.code, bits, format!("sub.s{bits}"), self.early(value), first), first, bits));
        }

        let (last, uncounted) = self.count_trips(trips, &lines[0].1, &lines[0].0, &bound);
        let mut fails = vec![uncounted];
        for (group, (step, first, bits)) in hoisted.groups.iter().zip(&lines[1..]) {
            let (offset, limit, width, misaligned) = self.position_of(group, first.clone())?;
            fails.extend(misaligned);
            fails.push(decide!(self.code, format!("setp.ge.u{width}"), offset, limit));
            if misaligned.is_some() {
                fails.extend(self.misaligned(&Place { base: step.clone(), offset: 0, bits: *bits }, group.align));
            }
            if *bits == 64 {
                fails.push(decide!(self.code, "setp.ge.u64", compute!(self.code, 64, "add.s64", step, FAR), 2 * FAR));
            }
            let [offset, limit] = [offset, limit].map(|number| self.code.resize(number, width, 64));
            let end = compute!(self.code, 64, "mad.wide.s32", self.code.resize(step.clone(), *bits, 32), last, offset);
            fails.push(decide!(self.code, "setp.ge.u64", end, limit));
        }
        for (&(_, signed), (step, first, _)) in hoisted.extended.iter().zip(&lines[1 + hoisted.groups.len()..]) {
            let from_least = self.code.plus(first.clone(), if signed { i32::MIN.into() } else { 0 }, 32);
            let end = compute!(self.code, 64, "mad.wide.s32", step, last, self.code.resize(from_least, 32, 64));
            fails.push(decide!(self.code, "setp.gt.u64", end, u32::MAX));
        }
        Some(fails)
    }

    /// Emits the number of the loop's last iteration, and the predicate that it could not be worked out.
    fn count_trips(
        &mut self,
        trips: &Trips,
        first: &Operand<'a>,
        step: &Operand<'a>,
        bound: &Operand<'a>,
    ) -> (Operand<'a>, Guard) {
        let (code, relation, bits, ty) = (&mut self.code, trips.relation, trips.ty.bits(), trips.ty.name());
        let bound = compute!(code, bits, format!("mov.b{bits}"), bound);
        let step = trips.step.map_or(step.clone(), Operand::Int);
        let stride = if trips.rises {
            compute!(code, bits, format!("mov.b{bits}"), step)
        } else {
            compute!(code, bits, format!("sub.s{bits}"), 0, step)
        };
        let (high, low) = if trips.rises { (&bound, first) } else { (first, &bound) };
        let mut distance = compute!(code, bits, format!("sub.s{bits}"), high, low);
        let (short, less) = (code.resize(stride.clone(), bits, 32), code.plus(stride, -1, bits));
        let mut fails = vec![decide!(code, format!("setp.ge.u{bits}"), less, FAR)];
        if relation != "ne" {
            let repeats = decide!(code, format!("setp.{relation}.{ty}"), first, bound);
            distance = compute!(code, bits, format!("selp.b{bits}"), distance, 0, repeats);
            // The counter must not wrap on its way past the bound.
            let beyond = compute!(code, bits, format!("add.s{bits}"), bound, step);
            fails.push(decide!(code, format!("setp.{relation}.{ty}"), beyond, bound));
        }
        fails.push(decide!(code, format!("setp.ge.u{bits}"), distance, FAR));
        let mut distance = code.resize(distance, bits, 32);
        if relation == "ne" {
            fails.push(decide!(code, "setp.ne.u32", compute!(code, 32, "rem.u32", distance, short), 0));
        } else {
            let round_up = code.plus(short.clone(), -i64::from(matches!(relation, "lt" | "gt")), 32);
            distance = compute!(code, 32, "add.s32", distance, round_up);
        }
        let last = compute!(code, 32, "div.u32", distance, short);
        (last, code.any(fails).unwrap_or_else(|| code.predicate()))
    }
}

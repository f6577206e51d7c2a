//! Tells pointers from integers among the origins, by what the function does with them.
//!
//! A wrong guess is harmless: an integer that is taken for a root names no object, so its accesses are checked by
//! address.

use capsan_ptx::{Operand, Parameter, Type};
use rustc_hash::{FxHashMap, FxHashSet};

use super::linear::{Linear, ONE, Origin};
use super::trace::{Birth, Trace};
use crate::flow::{Definition, Value};
use crate::signature::parameter_layout;

/// How likely an origin is to be a pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rank {
    Integer,
    Maybe,
    Pointer,
    /// It may be the distance between two objects, so a sum that holds it has no clear root.
    Distance,
}

pub(super) struct Ranks<'a>(FxHashMap<Origin<'a>, Rank>);

impl<'a> Ranks<'a> {
    pub fn new(trace: &Trace<'a>, merges: &[Value]) -> Self {
        let (pointers, integers) = evidence(trace);
        let mut ranks = Self(integers.iter().map(|&origin| (origin, Rank::Integer)).collect());
        ranks.0.extend(merges.iter().map(|&merge| (Origin::Value(merge), Rank::Integer)));
        ranks.0.extend(pointers.into_iter().map(|origin| (origin, Rank::Pointer)));
        for (&value, birth) in &trace.births {
            let rank = match birth {
                Birth::Muddled => Rank::Distance,
                Birth::Narrowed(_) | Birth::Permitted(_) | Birth::Allocated => Rank::Pointer,
                _ => continue,
            };
            ranks.0.insert(Origin::Value(value), rank);
        }
        let mut changed = true;
        while std::mem::take(&mut changed) {
            for &merge in merges {
                let origin = Origin::Value(merge);
                let best = merge_inputs(trace, merge).iter().map(|(_, form)| ranks.of_sum(form)).max();
                let best = best.filter(|&best| best != Rank::Maybe || !integers.contains(&origin));
                if let Some(best) = best.filter(|&best| best > ranks.of(origin)) {
                    ranks.0.insert(origin, best);
                    changed = true;
                }
            }
        }
        ranks
    }

    pub fn of(&self, origin: Origin<'a>) -> Rank {
        if let Origin::Static(_) = origin { Rank::Pointer } else { self.0.get(&origin).copied().unwrap_or(Rank::Maybe) }
    }

    /// The rank of a whole sum.
    pub fn of_sum(&self, form: &Linear<'a>) -> Rank {
        let ranked = |wanted: i32| {
            form.terms
                .iter()
                .filter(move |&&(_, coefficient)| coefficient == wanted)
                .map(|&(origin, _)| self.of(origin))
        };
        let added = ranked(ONE).filter(|&rank| rank > Rank::Integer).count();
        let taken = ranked(-ONE).filter(|&rank| rank == Rank::Pointer).count();
        let holds_distance = ranked(ONE).chain(ranked(-ONE)).any(|rank| rank == Rank::Distance);
        if holds_distance || (taken > 0 && added <= taken) {
            Rank::Distance
        } else {
            ranked(ONE).max().unwrap_or(Rank::Integer)
        }
    }
}

/// The inputs of a phi or a select, each with its value if it has one. Undefined inputs are left out.
pub(super) fn merge_inputs<'a>(trace: &Trace<'a>, merge: Value) -> Vec<(Option<Value>, Linear<'a>)> {
    match trace.flow.values.definition(merge) {
        Definition::Phi { inputs, .. } => {
            inputs.iter().filter_map(|&(_, input)| Some((Some(input), trace.forms[input.index()].clone()?))).collect()
        }
        &Definition::Instruction { at, .. } => {
            let operands =
                trace.flow.instruction(at).into_iter().flat_map(|select| select.operands.iter().skip(1).take(2));
            operands.map(|operand| (trace.flow.operand(at, operand), trace.operand(at, operand))).collect()
        }
        _ => Vec::new(),
    }
}

/// The origins that are used as pointers, and those that are used as integers.
fn evidence<'a>(trace: &Trace<'a>) -> (FxHashSet<Origin<'a>>, FxHashSet<Origin<'a>>) {
    let (mut pointers, mut integers) = (FxHashSet::default(), FxHashSet::default());
    let function = trace.flow.function;
    for (parameter, range) in function.parameters.iter().zip(parameter_layout(function)) {
        if matches!(*parameter, Parameter::Var(var) if function.variable(var).pointer.is_some()) {
            pointers.insert(Origin::Argument(range.start));
        }
    }
    for (at, instruction) in trace.flow.instructions() {
        let sole = |operand: &Operand<'a>| trace.operand(at, operand).sole();
        let sources = instruction.operands.iter().skip(1);
        let is_ordered = || !instruction.has("eq") && !instruction.has("ne");
        match instruction.opcode {
            "cvta" | "isspacep" => pointers.extend(sources.filter_map(sole)),
            "mul" | "mad" | "shl" | "div" if instruction.ty().is_some_and(|ty| ty.bits() == 64) => {
                integers.extend(sources.take(2).filter_map(sole));
            }
            "setp" if instruction.ty() == Some(Type::S64) && is_ordered() => integers.extend(sources.filter_map(sole)),
            _ => {
                let addresses = instruction.operands.iter().filter(|operand| matches!(operand, Operand::Address(_)));
                pointers.extend(addresses.filter_map(sole));
            }
        }
    }
    (pointers, integers)
}

//! Traces each address to its root: the pointer whose capability judges it.
//!
//! Each value is a sum of origins with coefficients (`trace`). Among the origins that are added once, use tells the
//! pointer from the integers (`rank`). Where it cannot, the choice is left to the launch or to the device, and where
//! that fails too the root is [`Root::Unknown`]. That costs a lookup by address. It never removes a check.

mod linear;
mod rank;
mod trace;

use capsan_ptx::{Instruction, Operand, Var};
pub(crate) use linear::Static;
use linear::{Linear, ONE, Origin};
use rank::{Rank, Ranks, merge_inputs};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;
use trace::{Birth, Trace};

use crate::flow::{At, Definition, Flow, Value};
use crate::program::Program;

/// Offsets in the kernel's arguments, with their coefficients.
pub(crate) type Terms = SmallVec<[(u32, i32); 2]>;

/// Where an address gets its capability.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Root<'a> {
    /// The null pointer.
    Null,
    /// The host resolves it at launch.
    Argument(Terms),
    /// It is known when rewriting.
    Static(Static<'a>),
    /// The device works it out where this value is defined, as [`Provenance::derivation`] says.
    Value(Value),
    /// There is no clear root.
    Unknown,
}

/// How the device gets the capability of a [`Root::Value`].
#[derive(Clone, Debug)]
pub(crate) enum Derivation<'a> {
    /// From the value itself, through its tag or the tables.
    Lookup,
    /// From the caller, in this slot.
    Incoming(usize),
    /// From the callee, in this slot.
    Returned(usize),
    /// From whichever input of a phi or select was taken.
    Merge(Vec<(Option<Value>, Root<'a>)>),
    /// From whichever of two added values is a pointer, and is not cancelled by the third.
    Pick([Root<'a>; 2], Option<Root<'a>>),
    /// By narrowing to the length in the move at this statement.
    Narrow(At),
    /// By keeping the permissions in the move at this statement.
    Permit(At),
    /// From the size given to `alloca`.
    Alloca,
}

/// What is known of one address or pointer.
#[derive(Clone, Debug)]
pub(crate) struct Traced<'a> {
    pub root: Root<'a>,
    /// The distance from the root, if it is a constant.
    pub offset: Option<i64>,
    /// The distance from the root is a multiple of this.
    pub stride: u64,
    /// Something as large as an address may be added to the root.
    pub wide: bool,
    /// The function uses the root as an integer, so it is a pointer only if this is accessed.
    pub doubtful: bool,
}

/// The roots of one function.
pub(crate) struct Provenance<'a> {
    trace: Trace<'a>,
    ranks: Ranks<'a>,
    /// The merges whose inputs all turn out to have one root.
    aliases: FxHashMap<Value, Root<'a>>,
    /// For each merge, the `zeros` and `wide` of its distance from its root.
    drift: FxHashMap<Value, (u8, bool)>,
    /// Where the objects of each stack frame start, in order.
    frame_starts: FxHashMap<Var, Vec<u64>>,
}

/// The origins of a sum that may be its pointer.
enum Choice<'a> {
    One(Origin<'a>),
    Arguments(Terms),
    Two([Origin<'a>; 2], Option<Origin<'a>>),
    None,
}

impl<'a> Provenance<'a> {
    pub fn new(flow: &'a Flow<'a>, program: &'a Program<'a>, host_resolves: bool) -> Self {
        let trace = Trace::new(flow, program, host_resolves);
        let is_merge = |value: &Value| trace.births.get(value) == Some(&Birth::Merged);
        let merges: Vec<Value> = flow.values.all().filter(is_merge).collect();
        let mut frame_starts = FxHashMap::<Var, Vec<u64>>::default();
        for origin in trace.forms.iter().flatten().filter_map(Linear::sole) {
            if let Origin::Static(Static::Part(var, start)) = origin {
                frame_starts.entry(var).or_default().push(start);
            }
        }
        frame_starts.values_mut().for_each(|starts| {
            starts.sort_unstable();
            starts.dedup();
        });
        let ranks = Ranks::new(&trace, &merges);
        let mut provenance =
            Self { trace, ranks, aliases: FxHashMap::default(), drift: FxHashMap::default(), frame_starts };
        provenance.see_through(&merges);
        provenance.measure_drift(&merges);
        provenance
    }

    /// Traces a register, symbol or memory operand.
    pub fn operand(&self, at: At, operand: &Operand<'a>) -> Traced<'a> {
        let mut value = None;
        operand.registers(&mut |reg| value = self.trace.flow.values.read(at, reg));
        self.traced(value, &self.trace.operand(at, operand))
    }

    pub fn value(&self, value: Value) -> Traced<'a> {
        self.traced(Some(value), &self.trace.form(value))
    }

    pub fn derivation(&self, value: Value) -> Derivation<'a> {
        let form = self.trace.form(value);
        match self.trace.births.get(&value).filter(|_| form.sole() == Some(Origin::Value(value))) {
            Some(Birth::Merged) => {
                let inputs = merge_inputs(&self.trace, value).into_iter();
                Derivation::Merge(inputs.map(|(input, form)| (input, self.input_root(input, &form))).collect())
            }
            Some(&Birth::Incoming(slot)) => Derivation::Incoming(slot),
            Some(&Birth::Returned(slot)) => Derivation::Returned(slot),
            Some(&Birth::Narrowed(at)) => Derivation::Narrow(at),
            Some(&Birth::Permitted(at)) => Derivation::Permit(at),
            Some(Birth::Allocated) => Derivation::Alloca,
            Some(Birth::Opaque | Birth::Muddled) => Derivation::Lookup,
            None => match self.choose(&form) {
                Choice::Two(added, taken) => {
                    Derivation::Pick(added.map(|one| self.origin_root(one)), taken.map(|one| self.origin_root(one)))
                }
                _ => Derivation::Lookup,
            },
        }
    }

    /// The roots that a root stands for once merges are opened.
    pub fn leaves(&self, root: &Root<'a>) -> Vec<Root<'a>> {
        let (mut leaves, mut pending, mut seen) = (Vec::new(), vec![root.clone()], FxHashSet::default());
        while let Some(root) = pending.pop() {
            match root {
                Root::Value(_) | Root::Argument(_) | Root::Static(_) if !seen.insert(root.clone()) => {}
                Root::Value(value) if let Derivation::Merge(inputs) = self.derivation(value) => {
                    pending.extend(inputs.into_iter().rev().map(|(_, root)| root));
                }
                leaf => leaves.push(leaf),
            }
        }
        leaves
    }

    /// The offset in the kernel's arguments that a load reads, if it is a constant one.
    pub fn argument_offset(&self, at: At, load: &Instruction<'a>) -> Option<u32> {
        self.trace.argument_offset(at, load)
    }

    /// Whether `capsan.h` narrows any pointer in the function.
    pub fn narrows(&self) -> bool {
        self.trace.has_marks
    }

    /// Whether `capsan.h` made this value.
    pub fn is_narrowed(&self, value: Value) -> bool {
        matches!(self.trace.births.get(&value), Some(Birth::Narrowed(_) | Birth::Permitted(_)))
    }

    /// Where the objects of a stack variable start.
    pub fn frame_starts(&self, var: Var) -> &[u64] {
        self.frame_starts.get(&var).map_or(&[], Vec::as_slice)
    }

    fn traced(&self, value: Option<Value>, form: &Linear<'a>) -> Traced<'a> {
        let unknown = Traced { root: Root::Unknown, offset: None, stride: 1, wide: true, doubtful: false };
        match self.choose(form) {
            Choice::One(origin) => {
                let drift = if let Origin::Value(merge) = origin { self.drift.get(&merge).copied() } else { None };
                let (zeros, wide) = drift.unwrap_or((u8::MAX, false));
                Traced {
                    root: self.origin_root(origin),
                    offset: form.rest.filter(|_| form.terms.len() == 1 && drift.is_none()),
                    stride: 1 << form.zeros_without(Some(origin)).min(zeros).min(32),
                    wide: wide || form.wide || form.terms.len() > 1,
                    doubtful: self.ranks.of(origin) == Rank::Integer,
                }
            }
            Choice::Arguments(terms) => Traced { root: Root::Argument(terms), ..unknown },
            Choice::Two(..) => Traced { root: value.map_or(Root::Unknown, Root::Value), ..unknown },
            Choice::None if form.as_constant() == Some(0) => {
                Traced { root: Root::Null, offset: Some(0), stride: 1 << 32, wide: false, doubtful: true }
            }
            Choice::None => unknown,
        }
    }

    fn choose(&self, form: &Linear<'a>) -> Choice<'a> {
        if form.terms.iter().any(|&(origin, coefficient)| form.undone == Some(origin) && coefficient == ONE) {
            return Choice::None;
        }
        if let Some(origin) = form.sole().filter(|&origin| self.ranks.of(origin) != Rank::Distance) {
            return Choice::One(origin);
        }
        let best = self.ranks.of_sum(form);
        let with = |wanted: i32, least: Rank| -> SmallVec<[Origin<'a>; 4]> {
            let chosen = |&&(origin, coefficient): &&_| coefficient == wanted && self.ranks.of(origin) >= least;
            form.terms.iter().filter(chosen).map(|&(origin, _)| origin).collect()
        };
        // What is taken away may cancel the likeliest pointer, and leave another.
        let taken = with(-ONE, Rank::Maybe);
        let added = with(ONE, if taken.is_empty() { best } else { Rank::Maybe });
        let argument =
            |origin: &Origin<'a>, sign| if let Origin::Argument(at) = *origin { Some((at, sign)) } else { None };
        let terms = added.iter().map(|one| argument(one, 1)).chain(taken.iter().map(|one| argument(one, -1)));
        match (&added[..], &taken[..]) {
            _ if best == Rank::Distance => Choice::None,
            ([], _) => Choice::None,
            (&[origin], _) => Choice::One(origin),
            _ if let Some(terms) = terms.collect() => Choice::Arguments(terms),
            (&[first, second], [] | [_]) if !form.short => Choice::Two([first, second], taken.first().copied()),
            _ => Choice::None,
        }
    }

    fn origin_root(&self, origin: Origin<'a>) -> Root<'a> {
        match origin {
            Origin::Argument(offset) => Root::Argument(Terms::from_slice(&[(offset, 1)])),
            Origin::Static(object) => Root::Static(object),
            Origin::Value(value) => self.aliases.get(&value).cloned().unwrap_or(Root::Value(value)),
        }
    }

    /// The root of an input of a merge. One with no clear root is looked up by its value, if that is a whole address.
    fn input_root(&self, input: Option<Value>, form: &Linear<'a>) -> Root<'a> {
        match (self.traced(input, form).root, input) {
            (Root::Unknown, Some(input)) if self.trace.flow.bits(input) == 64 && !form.short => Root::Value(input),
            (root, _) => root,
        }
    }

    /// Finds the merges that have one root after all, such as a pointer that steps by a 64-bit stride.
    fn see_through(&mut self, merges: &[Value]) {
        let mut open: FxHashSet<Value> = merges.iter().copied().collect();
        let mut changed = true;
        while std::mem::take(&mut changed) {
            // Each round assumes the best of every open merge, until one is found to be real.
            self.aliases.clear();
            let mut settled = false;
            while !std::mem::replace(&mut settled, true) {
                for &merge in merges.iter().filter(|merge| open.contains(merge)) {
                    let is_new = !self.aliases.contains_key(&merge);
                    if let Some(root) = is_new.then(|| self.known_inputs(merge, &open).next()).flatten() {
                        self.aliases.insert(merge, root);
                        settled = false;
                    }
                }
            }
            for &merge in merges {
                let Some(alias) = self.aliases.get(&merge).filter(|_| open.contains(&merge)) else { continue };
                if !self.known_inputs(merge, &open).all(|root| root == *alias) || !self.is_above(alias, merge) {
                    open.remove(&merge);
                    changed = true;
                }
            }
        }
    }

    fn known_inputs(&self, merge: Value, open: &FxHashSet<Value>) -> impl Iterator<Item = Root<'a>> {
        let roots = merge_inputs(&self.trace, merge).into_iter().map(|(input, form)| self.input_root(input, &form));
        roots.filter(|root| !matches!(root, Root::Value(value) if open.contains(value)))
    }

    /// Whether a root's capability is sure to have been worked out, and not replaced since, at a merge.
    fn is_above(&self, root: &Root<'a>, merge: Value) -> bool {
        let flow = self.trace.flow;
        let Root::Value(value) = *root else { return true };
        let is_phi = matches!(flow.values.definition(merge), Definition::Phi { .. });
        let (above, below) = (flow.home(value), flow.home(merge));
        flow.graph.dominators.dominates(above, below) && (above != below || !is_phi)
    }

    fn measure_drift(&mut self, merges: &[Value]) {
        self.drift = merges.iter().map(|&merge| (merge, (u8::MAX, false))).collect();
        let mut changed = true;
        while std::mem::take(&mut changed) {
            for &merge in merges {
                let inputs =
                    merge_inputs(&self.trace, merge).into_iter().map(|(input, form)| self.traced(input, &form));
                let drift = inputs.fold(self.drift[&merge], |(zeros, wide), input| {
                    (zeros.min(input.stride.trailing_zeros() as u8), wide || input.wide)
                });
                changed |= self.drift.insert(merge, drift) != Some(drift);
            }
        }
    }
}

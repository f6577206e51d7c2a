//! What each name means at a point in a function.
//!
//! Registers and variables are declared before use, and hide outer ones until their scope closes. A label is visible
//! in the whole of its scope, so its uses wait, and are resolved when that scope closes.

use foldhash::HashMap;

use crate::{Label, Reg, Var};

#[derive(Clone, Copy)]
pub(super) enum Meaning {
    Reg(Reg),
    /// `%r<count>`, declared under its prefix.
    Numbered {
        first: Reg,
        count: u32,
    },
    Var(Var),
}

/// An operand, or an entry of a target list, that may name a label.
#[derive(Clone, Copy)]
pub(super) struct Use {
    pub statement: usize,
    pub slot: usize,
}

struct Binding<'a> {
    name: &'a str,
    meaning: Meaning,
    hides: Option<usize>,
}

/// The lengths of the stacks when a scope opened.
struct Scope {
    bindings: usize,
    labels: usize,
    statement: usize,
}

#[derive(Default)]
pub(super) struct Scopes<'a> {
    open: Vec<Scope>,
    bindings: Vec<Binding<'a>>,
    whole_names: HashMap<&'a str, usize>,
    prefixes: HashMap<&'a str, usize>,
    labels: Vec<(&'a str, Label)>,
    /// For each name, its unresolved uses in the order of the text.
    waiting: HashMap<&'a str, Vec<Use>>,
}

impl<'a> Scopes<'a> {
    pub fn depth(&self) -> usize {
        self.open.len()
    }

    /// Opens a scope that starts at this index of the body.
    pub fn open(&mut self, statement: usize) {
        self.open.push(Scope { bindings: self.bindings.len(), labels: self.labels.len(), statement });
    }

    /// Closes the innermost scope, and reports each use of one of its labels.
    pub fn close(&mut self, mut resolve: impl FnMut(Use, Label)) {
        let Some(scope) = self.open.pop() else { return };
        for (name, label) in self.labels.drain(scope.labels..) {
            let Some(uses) = self.waiting.get_mut(name) else { continue };
            while let Some(found) = uses.pop_if(|found| found.statement >= scope.statement) {
                resolve(found, label);
            }
        }
        for Binding { name, meaning, hides } in self.bindings.split_off(scope.bindings).into_iter().rev() {
            match hides {
                Some(outer) => self.table(meaning).insert(name, outer),
                None => self.table(meaning).remove(name),
            };
        }
    }

    /// Returns false if the innermost scope already has the name.
    #[must_use]
    pub fn declare(&mut self, name: &'a str, meaning: Meaning) -> bool {
        let index = self.bindings.len();
        let hides = self.table(meaning).insert(name, index);
        self.bindings.push(Binding { name, meaning, hides });
        hides.is_none_or(|hidden| name == "_" || self.open.last().is_some_and(|scope| hidden < scope.bindings))
    }

    pub fn define_label(&mut self, name: &'a str, label: Label) {
        self.labels.push((name, label));
    }

    pub fn await_label(&mut self, name: &'a str, at: Use) {
        self.waiting.entry(name).or_default().push(at);
    }

    /// The uses that no label has claimed.
    pub fn unresolved(&self) -> impl Iterator<Item = (&'a str, Use)> {
        self.waiting.iter().flat_map(|(&name, uses)| uses.iter().map(move |&at| (name, at)))
    }

    /// A single register or a variable.
    pub fn lookup(&self, name: &str) -> Option<Meaning> {
        let whole = self.whole_names.get(name).copied();
        match self.numbered(name) {
            Some((index, reg)) if whole.is_none_or(|whole| whole < index) => Some(Meaning::Reg(reg)),
            _ => whole.map(|index| self.bindings[index].meaning),
        }
    }

    fn numbered(&self, name: &str) -> Option<(usize, Reg)> {
        let (prefix, digits) = name.split_at(name.bytes().rposition(|byte| !byte.is_ascii_digit())? + 1);
        let number: u32 = digits.parse().ok()?;
        let mut index = *self.prefixes.get(prefix)?;
        loop {
            match self.bindings[index].meaning {
                Meaning::Numbered { first, count } if number < count => return Some((index, Reg(first.0 + number))),
                _ => index = self.bindings[index].hides?,
            }
        }
    }

    fn table(&mut self, meaning: Meaning) -> &mut HashMap<&'a str, usize> {
        if matches!(meaning, Meaning::Numbered { .. }) { &mut self.prefixes } else { &mut self.whole_names }
    }
}

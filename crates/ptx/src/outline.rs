//! The items of a module, found without parsing their bodies, so that a big library pays only for the kernels it runs.

use std::ops::Range;

use crate::parse::{Detail, Scanner};
use crate::{Header, Item, ParseError};

/// Where each item of a text is. It does not borrow the text, so it can be stored beside it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outline {
    /// The opening directives.
    pub header: Header,
    /// One for each of [`crate::Module::items`], in the same order.
    pub entries: Vec<Entry>,
}

/// One item, not yet parsed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// What it is.
    pub kind: EntryKind,
    /// The bytes of its name. It is empty for [`EntryKind::File`] and [`EntryKind::Other`].
    pub name: Range<usize>,
    /// The bytes of the whole directive. Variables that are declared together share one span.
    pub span: Range<usize>,
    /// The line that the span starts on, from 1.
    pub line: u32,
}

/// The kinds of item.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum EntryKind {
    /// `.entry` with a body.
    Kernel,
    /// `.func` with a body.
    Function,
    /// `.entry` or `.func` without a body.
    Declaration,
    /// A module variable.
    Variable,
    /// `.file`.
    File,
    /// `.alias`.
    Alias,
    /// `.section`.
    Section,
    /// Any other directive.
    Other,
}

impl Outline {
    /// Skims a module. A mistake inside a body or an initialiser is found only when that entry is parsed.
    pub fn new(text: &str) -> Result<Self, ParseError> {
        let (mut scanner, header) = Scanner::module(text).map_err(|error| *error)?;
        let (mut entries, mut items) = (Vec::new(), Vec::new());
        while !scanner.at_end() {
            let (start, line) = (scanner.at, scanner.line);
            scanner.item(Detail::Skim, &mut items).map_err(|error| *error)?;
            for item in items.drain(..) {
                let (kind, name) = classify(&item);
                let name_start = if name.is_empty() { start } else { scanner.offset_of(name) };
                entries.push(Entry { kind, name: name_start..name_start + name.len(), span: start..scanner.end, line });
            }
        }
        Ok(Self { header, entries })
    }
}

impl Entry {
    /// Parses this item of the text that was outlined.
    pub fn parse<'a>(&self, text: &'a str) -> Result<Item<'a>, ParseError> {
        let wrong_text = || ParseError { line: self.line, column: 1, cause: "the outline is of another text".into() };
        text.get(self.span.clone()).ok_or_else(wrong_text)?;
        let mut scanner = Scanner::new(text, self.span.start, self.line);
        let mut items = Vec::with_capacity(1);
        scanner.item(Detail::Full, &mut items).map_err(|error| *error)?;
        let is_this = |item: &Item<'_>| self.name.is_empty() || scanner.offset_of(classify(item).1) == self.name.start;
        items.into_iter().find(is_this).ok_or_else(wrong_text)
    }
}

fn classify<'a>(item: &Item<'a>) -> (EntryKind, &'a str) {
    match item {
        Item::Function(function) if function.body.is_none() => (EntryKind::Declaration, function.name),
        Item::Function(function) if function.is_kernel => (EntryKind::Kernel, function.name),
        Item::Function(function) => (EntryKind::Function, function.name),
        Item::Variable(variable) => (EntryKind::Variable, variable.name),
        Item::File { .. } => (EntryKind::File, ""),
        Item::Alias { alias, .. } => (EntryKind::Alias, alias),
        Item::Section { name, .. } => (EntryKind::Section, name),
        Item::Other(_) => (EntryKind::Other, ""),
    }
}

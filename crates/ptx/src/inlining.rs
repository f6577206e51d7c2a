//! The inlined calls of a `-G` build. Its `.loc` lines have no `inlined_at`, so they come from the DWARF tree in
//! `.debug_info`, where each runs between two labels. A tree that cannot be read gives fewer calls, never an error.

use std::ops::Range;

use foldhash::HashMap;

use crate::section::Assembled;
use crate::{Function, MAX_NESTING, Position, Statement};

const TAG_INLINED_SUBROUTINE: u64 = 0x1d;
const TAG_SUBPROGRAM: u64 = 0x2e;

const AT_NAME: u64 = 0x03;
const AT_LOW_PC: u64 = 0x11;
const AT_HIGH_PC: u64 = 0x12;
const AT_ABSTRACT_ORIGIN: u64 = 0x31;
const AT_SPECIFICATION: u64 = 0x47;
const AT_CALL_COLUMN: u64 = 0x57;
const AT_CALL_FILE: u64 = 0x58;
const AT_CALL_LINE: u64 = 0x59;
const AT_LINKAGE_NAME: u64 = 0x6e;
const AT_MIPS_LINKAGE_NAME: u64 = 0x2007;

/// Every inlined call of a module.
#[derive(Clone, Debug, Default)]
pub struct InlinedCalls {
    /// Outer calls come before the calls inside them.
    calls: Vec<InlinedCall>,
    starting_at: HashMap<String, Vec<usize>>,
    /// The functions, by the offset of their entries.
    subprograms: HashMap<usize, Subprogram>,
}

#[derive(Clone, Debug)]
struct InlinedCall {
    end_label: String,
    callee: Option<usize>,
    at: Position,
    inside: Option<usize>,
}

#[derive(Clone, Debug)]
struct Subprogram {
    name: String,
    /// The entry that has the name, if this one has none.
    declaration: Option<usize>,
}

/// The inlined calls of one function.
pub struct Inlining<'c> {
    module: &'c InlinedCalls,
    /// Each call's statements, and the index of the span round it. They are in order of their starts.
    spans: Vec<(Range<usize>, &'c InlinedCall, Option<usize>)>,
}

impl InlinedCalls {
    /// Reads the bodies of `.debug_abbrev` and `.debug_info`.
    pub fn new(abbreviations: &str, info: &str) -> Self {
        let (mut calls, info) = (Self::default(), Assembled::new(info));
        let shapes = shapes(Cursor { bytes: &Assembled::new(abbreviations).bytes, at: 0 });
        let mut cursor = Cursor { bytes: &info.bytes, at: 0 };
        while calls.read_unit(&mut cursor, &shapes, &info.references).is_some() {}
        calls
    }

    /// Finds the statements of each call that was inlined into a function.
    pub fn within<'c>(&'c self, function: &Function<'_>) -> Inlining<'c> {
        let statements = if self.calls.is_empty() { &[] } else { function.statements() };
        let labels = statements.iter().enumerate().filter_map(|(at, statement)| match statement {
            Statement::Label(label) => Some((function.labels[label.0 as usize], at)),
            _ => None,
        });
        let places: HashMap<_, _> = labels.clone().collect();
        let (mut spans, mut span_of) = (Vec::new(), HashMap::default());
        for (label, start) in labels.filter(|(label, at)| places[label] == *at) {
            for &index in self.starting_at.get(label).into_iter().flatten() {
                let call = &self.calls[index];
                let Some(&end) = places.get(&*call.end_label) else { continue };
                spans.push((start..end, call, call.inside.and_then(|outer| span_of.get(&outer).copied())));
                span_of.insert(index, spans.len() - 1);
            }
        }
        Inlining { module: self, spans }
    }

    fn read_unit(&mut self, cursor: &mut Cursor, shapes: &Shapes, references: &HashMap<usize, &str>) -> Option<()> {
        let unit = cursor.at;
        let end = cursor.fixed(4)? as usize + cursor.at;
        let (version, _abbreviations, address_size) = (cursor.fixed(2)?, cursor.fixed(4)?, cursor.fixed(1)?);
        let sizes = Sizes {
            unit,
            address: address_size as usize,
            reference: if version == 2 { address_size as usize } else { 4 },
        };
        // For each open entry, the innermost call that it is or lies in.
        let mut open: Vec<Option<usize>> = Vec::new();
        while cursor.at < end {
            let (offset, code) = (cursor.at, cursor.uleb()?);
            if code == 0 {
                open.pop();
                continue;
            }
            let shape = shapes.get(&code)?;
            let (mut name, mut labels, mut origin) = (&[][..], [""; 2], None);
            let mut at = Position { file: 0, line: 0, column: 0 };
            for &(attribute, form) in &shape.attributes {
                let start = cursor.at;
                let value = cursor.value(form, &sizes)?;
                let label = || references.get(&start).copied().unwrap_or_default();
                match attribute {
                    AT_NAME if !name.is_empty() => {}
                    AT_NAME | AT_LINKAGE_NAME | AT_MIPS_LINKAGE_NAME if form == FORM_STRING => {
                        name = &cursor.bytes[start..cursor.at - 1]
                    }
                    AT_LOW_PC => labels[0] = label(),
                    AT_HIGH_PC => labels[1] = label(),
                    AT_ABSTRACT_ORIGIN | AT_SPECIFICATION => origin = Some(value as usize),
                    AT_CALL_FILE => at.file = value as u32,
                    AT_CALL_LINE => at.line = value as u32,
                    AT_CALL_COLUMN => at.column = value as u32,
                    _ => {}
                }
            }
            let mut inside = open.last().copied().flatten();
            if shape.tag == TAG_SUBPROGRAM {
                self.subprograms
                    .insert(offset, Subprogram { name: String::from_utf8_lossy(name).into(), declaration: origin });
            } else if shape.tag == TAG_INLINED_SUBROUTINE {
                self.starting_at.entry(labels[0].into()).or_default().push(self.calls.len());
                self.calls.push(InlinedCall { end_label: labels[1].into(), callee: origin, at, inside });
                inside = Some(self.calls.len() - 1);
            }
            if shape.has_children {
                open.push(inside);
            }
        }
        Some(())
    }

    fn name(&self, call: &InlinedCall) -> &str {
        let callee = call.callee.and_then(|entry| self.subprograms.get(&entry));
        let entries = std::iter::successors(callee, |entry| self.subprograms.get(&entry.declaration?));
        entries.take(MAX_NESTING).map(|entry| &*entry.name).find(|name| !name.is_empty()).unwrap_or_default()
    }
}

impl<'c> Inlining<'c> {
    /// The calls round a statement, innermost first: each callee's name, mangled if it is C++, and where it was called.
    pub fn at(&self, statement: usize) -> impl Iterator<Item = (&'c str, Position)> {
        let latest = self.spans[..self.spans.partition_point(|(span, ..)| span.start < statement)].last();
        let outwards = std::iter::successors(latest, |(.., outer)| Some(&self.spans[(*outer)?])).take(MAX_NESTING);
        outwards
            .filter(move |(span, ..)| span.contains(&statement))
            .map(|(_, call, _)| (self.module.name(call), call.at))
    }
}

/// One abbreviation: what an entry with its code is, and the name and form of each of its attributes.
struct Shape {
    tag: u64,
    has_children: bool,
    attributes: Vec<(u64, u64)>,
}

type Shapes = HashMap<u64, Shape>;

fn shapes(mut cursor: Cursor) -> Shapes {
    let shape = || {
        let (code, tag, children) = (cursor.uleb().filter(|&code| code != 0)?, cursor.uleb()?, cursor.fixed(1)?);
        let pairs = std::iter::from_fn(|| Some((cursor.uleb()?, cursor.uleb()?)).filter(|&pair| pair != (0, 0)));
        // A flag that takes no bytes says nothing that is needed here.
        let attributes = pairs.filter(|&(_, form)| form != FORM_FLAG_PRESENT).collect();
        Some((code, Shape { tag, has_children: children != 0, attributes }))
    };
    std::iter::from_fn(shape).collect()
}

const FORM_STRING: u64 = 0x08;
const FORM_FLAG_PRESENT: u64 = 0x19;

struct Sizes {
    /// Where the unit starts, which its references count from.
    unit: usize,
    address: usize,
    reference: usize,
}

struct Cursor<'b> {
    bytes: &'b [u8],
    at: usize,
}

impl Cursor<'_> {
    /// Reads an attribute of any form in DWARF 4, section 7.5.4. Strings and blocks give 0.
    fn value(&mut self, form: u64, sizes: &Sizes) -> Option<u64> {
        let block_length = match form {
            0x01 => return self.fixed(sizes.address),
            0x0b | 0x0c => return self.fixed(1),
            0x05 => return self.fixed(2),
            0x06 | 0x0e | 0x17 => return self.fixed(4),
            0x07 => return self.fixed(8),
            0x0d | 0x0f => return self.uleb(),
            0x10 => return self.fixed(sizes.reference),
            0x11..=0x14 => return self.fixed(1 << (form - 0x11))?.checked_add(sizes.unit as u64),
            0x15 => return self.uleb()?.checked_add(sizes.unit as u64),
            FORM_STRING => self.bytes.get(self.at..)?.iter().position(|&byte| byte == 0)? as u64 + 1,
            0x0a => self.fixed(1)?,
            0x03 => self.fixed(2)?,
            0x04 => self.fixed(4)?,
            0x09 | 0x18 => self.uleb()?,
            _ => return None,
        };
        self.at = self.at.checked_add(block_length as usize)?;
        Some(0)
    }

    fn fixed(&mut self, size: usize) -> Option<u64> {
        let field = self.bytes.get(self.at..)?.get(..size).filter(|field| !field.is_empty())?;
        self.at += size;
        Some(field.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    fn uleb(&mut self) -> Option<u64> {
        let mut value = 0;
        for shift in (0..u64::BITS).step_by(7) {
            let byte = self.fixed(1)?;
            value |= (byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(value);
            }
        }
        None
    }
}

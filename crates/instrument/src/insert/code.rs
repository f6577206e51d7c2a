//! Text that is being inserted, and the registers and labels that it uses.

use std::fmt::Write;

use rustc_hash::FxHashMap;

use crate::flow::{At, Block};

/// Appends one formatted instruction, with its semicolon, to a `String`.
macro_rules! emit {
    ($text:expr, $($format:tt)*) => {{
        let text: &mut String = &mut $text;
        text.push('\t');
        // Writing to a string cannot fail.
        let _ = std::fmt::Write::write_fmt(text, format_args!($($format)*));
        text.push_str(";\n");
    }};
}
pub(super) use emit;

/// A place for code that defines something for later instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Point {
    /// Before the first statement.
    Prologue,
    /// At the top of a block.
    Start(Block),
    /// After a statement.
    After(At),
}

/// The inserted names of one function. Each register is written in one place, unless it stands for a phi.
#[derive(Default)]
pub(super) struct Code {
    counts: [u32; 4],
    points: FxHashMap<Point, String>,
}

const KINDS: [(&str, &str); 3] = [("pred", "%__p"), ("b32", "%__w"), ("b64", "%__d")];

impl Code {
    pub fn predicate(&mut self) -> String {
        self.name(0, KINDS[0].1)
    }

    /// A register of 32 or 64 bits.
    pub fn register(&mut self, bits: u32) -> String {
        let kind = if bits == 64 { 2 } else { 1 };
        self.name(kind, KINDS[kind].1)
    }

    pub fn label(&mut self) -> String {
        self.name(3, "__capsan_")
    }

    /// Emits `operation` into a new register and gives its name. The operands follow the destination.
    pub fn compute(&mut self, text: &mut String, bits: u32, operation: &str, operands: &[&str]) -> String {
        let result = if bits == 1 { self.predicate() } else { self.register(bits) };
        text.extend(["\t", operation, " ", &result]);
        operands.iter().for_each(|operand| text.extend([", ", operand]));
        text.push_str(";\n");
        result
    }

    pub fn append(&mut self, point: Point, text: &str) {
        self.points.entry(point).or_default().push_str(text);
    }

    pub fn at(&self, point: Point) -> &str {
        self.points.get(&point).map_or("", String::as_str)
    }

    pub fn declarations(&self) -> String {
        let mut text = String::new();
        for ((ty, prefix), count) in KINDS.into_iter().zip(self.counts).filter(|&(_, count)| count > 0) {
            emit!(text, ".reg .{ty} {prefix}<{count}>");
        }
        text
    }

    fn name(&mut self, kind: usize, prefix: &str) -> String {
        let mut name = String::from(prefix);
        let _ = write!(name, "{}", self.counts[kind]);
        self.counts[kind] += 1;
        name
    }
}

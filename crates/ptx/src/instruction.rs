//! One instruction: guard, opcode, modifiers and operands. Any opcode parses; users decode the ones they know.

use crate::{Label, Reg, Space, Symbol, Type};

/// An instruction, with every name already resolved to what it means in its scope.
#[derive(Clone, Debug, PartialEq)]
pub struct Instruction<'a> {
    /// `@p` or `@!p`.
    pub guard: Option<Guard>,
    /// The text before the first dot: `ld`.
    pub opcode: &'a str,
    /// The rest of the mnemonic, each part with its dot: `.global.v4.f32`. Inline assembly may put spaces between parts.
    pub modifiers: &'a str,
    /// Destinations and sources, as written.
    pub operands: Vec<Operand<'a>>,
    /// The line of the PTX text, from 1.
    pub line: u32,
}

/// The predicate that an instruction runs under.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Guard {
    /// The predicate register.
    pub predicate: Reg,
    /// Whether the instruction runs when the predicate is false.
    pub negated: bool,
}

/// An operand. Constant expressions are folded.
#[derive(Clone, Debug, PartialEq)]
pub enum Operand<'a> {
    /// A declared register.
    Reg(Reg),
    /// `!p`.
    Not(Reg),
    /// `-r`, in video instructions.
    Negated(Box<Operand<'a>>),
    /// `r+4`, outside brackets.
    Displaced(Reg, i64),
    /// A register with a selector, given without its dot: `v.x`, `r.b0`.
    Part(Reg, &'a str),
    /// `d|p`.
    Pair(Box<[Operand<'a>; 2]>),
    /// A special register, whole: `%tid.x`.
    Special(&'a str),
    /// An integer, in two's complement. `WARP_SZ` is 32.
    Int(i64),
    /// The bits of a `0f` literal.
    F32(u32),
    /// The bits of a `0d` or decimal literal.
    F64(u64),
    /// The address of a variable or function, plus bytes.
    Symbol(Symbol<'a>, i64),
    /// A branch target, or the name of a prototype or target list.
    Label(Label),
    /// `_`.
    Sink,
    /// `{a, b}`.
    Vector(Vec<Operand<'a>>),
    /// `(a, b)`, in calls.
    List(Vec<Operand<'a>>),
    /// `[base+offset]`.
    Address(Address<'a>),
    /// `[handle, {x, y}]`: a texture, surface or tensor map with its coordinates.
    Indexed(Vec<Operand<'a>>),
}

/// A memory operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Address<'a> {
    /// What the offset is added to.
    pub base: Base<'a>,
    /// Bytes.
    pub offset: i64,
}

impl<'a> Address<'a> {
    /// The address that an operand stands for between brackets, if it can stand there.
    pub fn of(operand: &Operand<'a>) -> Option<Self> {
        let (base, offset) = match *operand {
            Operand::Reg(reg) => (Base::Reg(reg), 0),
            Operand::Displaced(reg, offset) => (Base::Reg(reg), offset),
            Operand::Symbol(symbol, offset) => (Base::Symbol(symbol), offset),
            Operand::Int(address) => (Base::Absolute, address),
            _ => return None,
        };
        Some(Self { base, offset })
    }
}

/// The variable part of a memory operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Base<'a> {
    /// A register of 32 or 64 bits.
    Reg(Reg),
    /// A variable.
    Symbol(Symbol<'a>),
    /// Nothing: the offset is the address.
    Absolute,
}

impl<'a> Instruction<'a> {
    /// The modifiers in order, without their dots.
    pub fn modifiers(&self) -> impl DoubleEndedIterator<Item = &'a str> + Clone + use<'a> {
        self.modifiers.split('.').map(str::trim_ascii_end).filter(|part| !part.is_empty())
    }

    /// Whether a modifier, given without its dot, is present.
    pub fn has(&self, modifier: &str) -> bool {
        self.modifiers().any(|part| part == modifier)
    }

    /// The type modifiers in order: `cvt` gives its destination's and then its source's.
    pub fn types(&self) -> impl DoubleEndedIterator<Item = Type> + Clone + use<'a> {
        self.modifiers().filter_map(Type::from_name)
    }

    /// The last type modifier.
    pub fn ty(&self) -> Option<Type> {
        self.types().next_back()
    }

    /// The state-space modifiers in order: a copy gives its destination's and then its source's.
    pub fn spaces(&self) -> impl Iterator<Item = Space> + Clone + use<'a> {
        self.modifiers().filter_map(Space::from_name)
    }

    /// The first state-space modifier, or [`Space::Generic`].
    pub fn space(&self) -> Space {
        self.spaces().next().unwrap_or(Space::Generic)
    }

    /// The element count from `.v2`, `.v4` or `.v8`, or 1.
    pub fn vector_len(&self) -> u32 {
        let count = |part| match part {
            "v2" => Some(2),
            "v4" => Some(4),
            "v8" => Some(8),
            _ => None,
        };
        self.modifiers().find_map(count).unwrap_or(1)
    }
}

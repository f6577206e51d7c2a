//! How a matrix is spread over a warp's registers.
//!
//! A matrix is cut into tiles of eight rows (for B, columns), and each group of four lanes holds one row of each tile.
//! That is the layout that the ISA gives for `mma` and `wgmma`. It leaves that of `wmma` open, and we use the same.

use capsan_ptx::{Operand, Type};

use crate::decode::builder::Builder;
use crate::decode::place::{Place, word};
use crate::numeric::Format;
use crate::routines::{float, integer};

/// D is `m` by `n`, and each of its elements is a sum of `k` products.
#[derive(Clone, Copy)]
pub struct Shape {
    pub m: usize,
    pub n: usize,
    pub k: usize,
}

/// Which operand a fragment belongs to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    A,
    B,
    /// C or D.
    Sum,
}

/// The type of a matrix's elements.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Element {
    Float(Type),
    Integer { bits: u32, signed: bool },
}

/// A lane's share of one operand.
#[derive(Clone, Copy)]
pub struct Fragment {
    pub shape: Shape,
    pub role: Role,
    pub element: Element,
}

impl Shape {
    /// Reads a modifier such as `m16n8k16`.
    pub fn parse(name: &str) -> Option<Self> {
        let (m, rest) = name.strip_prefix('m')?.split_once('n')?;
        let (n, k) = rest.split_once('k')?;
        let size = |text: &str, unit: usize| {
            text.parse().ok().filter(|&size: &usize| (1..=256).contains(&size) && size.is_multiple_of(unit))
        };
        Some(Self { m: size(m, 8)?, n: size(n, 8)?, k: size(k, 4)? })
    }
}

impl Element {
    /// Reads a modifier.
    pub fn parse(name: &str) -> Option<Self> {
        match name {
            "b1" | "s4" | "u4" | "s8" | "u8" | "s32" => {
                Some(Self::Integer { bits: name[1..].parse().ok()?, signed: name.starts_with('s') })
            }
            "f16" | "bf16" | "tf32" | "f32" | "f64" | "e4m3" | "e5m2" => Type::from_name(name).map(Self::Float),
            _ => None,
        }
    }

    pub fn bits(self) -> u32 {
        match self {
            Self::Float(ty) => ty.bits(),
            Self::Integer { bits, .. } => bits,
        }
    }

    /// The value of an element of up to 16 bits.
    pub fn decode(self, value: u32) -> f32 {
        match self {
            Self::Float(ty) => Format::of(ty).map_or(f32::NAN, |format| format.decode(value) as f32),
            Self::Integer { bits, signed: true } => ((value << (32 - bits)) as i32 >> (32 - bits)) as f32,
            Self::Integer { signed: false, .. } => value as f32,
        }
    }
}

impl Fragment {
    /// Checks that the elements divide evenly among lanes and registers.
    pub fn new(shape: Shape, role: Role, element: Element) -> Option<Self> {
        let fragment = Self { shape, role, element };
        let is_even = if role == Role::Sum {
            fragment.per_register() <= 2
        } else {
            shape.k.is_multiple_of(4 * fragment.per_register())
        };
        is_even.then_some(fragment)
    }

    /// How many elements one register holds.
    pub fn per_register(self) -> usize {
        (32 / self.element.bits()).max(1) as usize
    }

    /// How many elements each lane holds.
    pub fn len(self) -> usize {
        let Shape { m, n, k } = self.shape;
        match self.role {
            Role::A => m * k / 32,
            Role::B => k * n / 32,
            Role::Sum => m * n / 32,
        }
    }

    /// The type of its registers.
    pub fn register_type(self) -> Type {
        if self.element.bits() == 64 { Type::B64 } else { Type::B32 }
    }

    /// The row and column of a lane's element. An index past the end names a copy, as `wmma` has for `f16`.
    pub fn position(self, lane: usize, index: usize) -> (usize, usize) {
        let run = if self.role == Role::Sum { 2 } else { self.per_register() };
        let (tile, across) = (index % self.len() / run, lane % 4 * run + index % run);
        let (tiles_down, tiles_along_k) = (self.shape.m / 8, self.shape.k / (4 * run));
        match self.role {
            Role::A | Role::Sum => (tile % tiles_down * 8 + lane / 4, tile / tiles_down * 4 * run + across),
            Role::B => (tile % tiles_along_k * 4 * run + across, tile / tiles_along_k * 8 + lane / 4),
        }
    }
}

impl<'a> Builder<'a> {
    /// The registers of a vector operand of any length.
    pub(super) fn fragment_registers(&self, index: usize) -> Option<Vec<Operand<'a>>> {
        let operand = self.operand(index)?;
        let len = if let Operand::Vector(parts) = operand { parts.len() } else { 1 };
        [len as u32, 2, 4].into_iter().find_map(|len| self.elements(operand, len))
    }

    /// Each element of an operand, as `f32`, or as `f64` if it is that or an integer.
    pub(super) fn read_fragment(&mut self, index: usize, fragment: Fragment) -> Option<Vec<Place>> {
        let (registers, mut values) = (self.fragment_registers(index)?, Vec::new());
        for register in registers.get(..fragment.len() / fragment.per_register())? {
            let packed = self.source(register, fragment.register_type())?;
            for part in 0..fragment.per_register() as u32 {
                values.push(match fragment.element {
                    Element::Float(Type::Tf32) => self.op(&integer::AND, &[packed, word(!0x1fff)])?,
                    Element::Float(Type::Bf16) => self.unpack(packed, Type::Bf16x2, part, false)?,
                    Element::Float(ty) => self.unpack(packed, ty, part, false)?,
                    Element::Integer { bits, signed } => {
                        let value = self.field(packed, part * bits, bits, signed)?;
                        self.op(&float::SIGNED_TO_DOUBLE, &[value])?
                    }
                });
            }
        }
        Some(values)
    }

    /// The inverse of [`Builder::read_fragment`], for the destination.
    pub(super) fn write_fragment(&mut self, element: Element, values: &[Place]) -> Option<()> {
        let saturates = self.modifiers.take("satfinite");
        let mut registers = Vec::new();
        for &value in values {
            registers.push(match element {
                Element::Float(_) if saturates => return None,
                Element::Float(ty) => self.round_to(value, ty, false)?,
                Element::Integer { .. } => self.scalar(crate::code::Class::Word, [value], move |[bits]| {
                    if saturates { f64::from_bits(bits) as i32 as u64 } else { f64::from_bits(bits) as i64 as u64 }
                })?,
            });
        }
        if element.bits() == 16 {
            registers = self.join(&registers, 16)?;
        }
        self.assign_all(&self.fragment_registers(0)?, &registers)
    }
}

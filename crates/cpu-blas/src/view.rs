//! Reading and writing the elements of one operand.

use std::cell::Cell;
use std::ops::Range;

use capsan_routines::{Element, Fill, Layout, Operand, Work};
use half::{bf16, f16};
use num_complex::Complex64;

use crate::float8;

/// Every element is computed with as one of these.
pub type Number = Complex64;

/// Device memory.
pub trait Memory {
    /// The range that holds an address. It stays mapped while this lives.
    fn translate(&self, address: u64) -> Option<Piece>;

    /// Hears of some addresses, all or some of which have been written.
    fn wrote(&self, addresses: Range<u64>);
}

/// A range of device addresses, and the host's memory behind it.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Piece {
    /// The first device address.
    pub start: u64,
    /// Bytes.
    pub len: u64,
    /// The host address of `start`.
    pub host: usize,
    /// Whether it may be written.
    pub is_writable: bool,
}

/// An element is unmapped, misaligned or read-only.
pub struct Fault;

/// The operands of one item of a batch.
pub struct Operands<'a> {
    pub work: &'a Work,
    pub memory: &'a dyn Memory,
    pub item: u64,
}

/// One matrix, as the routine uses it.
pub struct View<'a> {
    pub operand: Operand,
    memory: &'a dyn Memory,
    /// The elements from its pointer to this item's.
    skipped: i64,
    bytes: u64,
    /// The range that was used last.
    piece: Cell<Piece>,
    /// The lowest and the highest address that it has written at.
    written: Cell<(u64, u64)>,
}

impl Drop for View<'_> {
    fn drop(&mut self) {
        if let (first, last @ 1..) = self.written.get() {
            self.memory.wrote(first..last + self.bytes);
        }
    }
}

pub fn is_supported(element: Element) -> bool {
    use Element as E;
    matches!(element, E::F16 | E::BF16 | E::F32 | E::F64 | E::C32 | E::C64 | E::I8 | E::U8 | E::I32 | E::I64 | E::BIT)
}

impl<'a> Operands<'a> {
    /// The operand of this name, if the work has one.
    pub fn find(&self, name: &str) -> Result<Option<View<'a>>, Fault> {
        let Some(&operand) = self.work.operand(name) else { return Ok(None) };
        let piece = Piece { start: 0, len: if operand.on_host { u64::MAX } else { 0 }, host: 0, is_writable: true };
        let skipped = operand.batch.stride.unwrap_or(0).wrapping_mul(self.item as i64);
        let mut view = View {
            operand,
            memory: self.memory,
            skipped,
            bytes: operand.element.bytes(),
            piece: piece.into(),
            written: (u64::MAX, 0).into(),
        };
        if operand.batch.stride.is_none() {
            // SAFETY: `host` has checked the word.
            view.operand.pointer = unsafe { *view.host(operand.pointer.wrapping_add(8 * self.item), 8, false)?.cast() };
        }
        Ok(Some(view))
    }

    pub fn get(&self, name: &str) -> Result<View<'a>, Fault> {
        Ok(self.find(name)?.expect("the table gives the routine this operand"))
    }

    pub fn scalar(&self, name: &str) -> Result<Number, Fault> {
        self.get(name)?.get(0, 0)
    }
}

impl View<'_> {
    /// The length of a vector.
    pub fn len(&self) -> u64 {
        self.operand.shape[0]
    }

    /// The elements of a vector.
    pub fn all(&self) -> Result<Vec<Number>, Fault> {
        (0..self.len()).map(|index| self.get(index, 0)).collect()
    }

    /// An element, with the transpose and the conjugate taken, whether or not it is stored.
    #[inline]
    pub fn get(&self, row: u64, column: u64) -> Result<Number, Fault> {
        let Operand { fill, is_transposed, is_conjugated, .. } = self.operand;
        let (row, column) = if is_transposed { (column, row) } else { (row, column) };
        let is_stored = |row, column| self.operand.rows_of(column).contains(&row);
        let value = match fill {
            Fill::Hermitian if row == column => self.read(row, column)?.re.into(),
            _ if is_stored(row, column) => self.read(row, column)?,
            Fill::UnitDiagonal if row == column => Number::ONE,
            Fill::Symmetric if is_stored(column, row) => self.read(column, row)?,
            Fill::Hermitian if is_stored(column, row) => self.read(column, row)?.conj(),
            _ => Number::ZERO,
        };
        Ok(if is_conjugated { value.conj() } else { value })
    }

    /// The same times a factor. With a factor of 0 it is not read.
    #[inline]
    pub fn scaled(&self, factor: Number, row: u64, column: u64) -> Result<Number, Fault> {
        if factor == Number::ZERO { Ok(factor) } else { self.get(row, column).map(|value| times(factor, value)) }
    }

    #[inline]
    fn read(&self, row: u64, column: u64) -> Result<Number, Fault> {
        let (host, bit) = self.place(row, column, false)?;
        // SAFETY: `place` has checked the element.
        Ok(Number::from(unsafe {
            match self.operand.element {
                Element::F32 => (*host.cast::<f32>()).into(),
                Element::F64 => *host.cast::<f64>(),
                Element::F16 => (*host.cast::<f16>()).to_f64(),
                Element::BF16 => (*host.cast::<bf16>()).to_f64(),
                Element::E4M3 => float8::E4M3.decode(*host),
                Element::E5M2 => float8::E5M2.decode(*host),
                Element::I32 => (*host.cast::<i32>()).into(),
                Element::I8 => (*host.cast::<i8>()).into(),
                Element::C32 => {
                    return Ok(Number::new((*host.cast::<f32>()).into(), (*host.cast::<f32>().add(1)).into()));
                }
                Element::C64 => return Ok(*host.cast()),
                Element::BIT => (*host >> bit & 1).into(),
                _ => (*host).into(),
            }
        }))
    }

    /// Sets a stored element.
    #[inline]
    pub fn set(&self, row: u64, column: u64, value: Number) -> Result<(), Fault> {
        let ((host, bit), real) = (self.place(row, column, true)?, value.re);
        // SAFETY: `place` has checked the element.
        unsafe {
            match self.operand.element {
                Element::F32 => *host.cast() = real as f32,
                Element::F64 => *host.cast() = real,
                Element::F16 => *host.cast() = f16::from_f64(real),
                Element::BF16 => *host.cast() = bf16::from_f64(real),
                Element::E4M3 => *host = float8::E4M3.encode(real),
                Element::E5M2 => *host = float8::E5M2.encode(real),
                Element::I64 => *host.cast() = real as i64,
                Element::I32 => *host.cast() = real as i64 as i32,
                Element::I8 => *host.cast() = real.round_ties_even() as i8,
                Element::C32 => *host.cast() = [real as f32, value.im as f32],
                Element::C64 => *host.cast() = value,
                Element::BIT => *host = *host & !(1 << bit) | u8::from(real != 0.0) << bit,
                _ => *host = real.round_ties_even() as u8,
            }
        }
        Ok(())
    }

    /// The host address of a stored element, and its bit if it is one.
    #[inline]
    fn place(&self, row: u64, column: u64, writes: bool) -> Result<(*mut u8, u32), Fault> {
        let index = match self.operand.layout {
            Layout::Strided([down, across]) if down >= 0 && across >= 0 => {
                (row as i64).wrapping_mul(down).wrapping_add((column as i64).wrapping_mul(across))
            }
            _ => self.operand.index(row, column) as i64,
        };
        let index = index.wrapping_add(self.skipped);
        let offset =
            if self.operand.element == Element::BIT { index >> 3 } else { index.wrapping_mul(self.bytes as i64) };
        Ok((self.host(self.operand.pointer.wrapping_add_signed(offset), self.bytes, writes)?, index as u32 % 8))
    }

    #[inline]
    fn host(&self, address: u64, bytes: u64, writes: bool) -> Result<*mut u8, Fault> {
        if address.wrapping_sub(self.piece.get().start) >= self.piece.get().len {
            self.piece.set(self.memory.translate(address).ok_or(Fault)?);
        }
        let (Piece { start, len, host, is_writable }, alignment) =
            (self.piece.get(), if self.operand.on_host { 2 } else { bytes });
        let is_legal = len - (address - start) >= bytes && address & (alignment - 1) == 0 && (is_writable || !writes);
        if writes && is_legal {
            self.written.update(|(first, last)| (first.min(address), last.max(address)));
        }
        if is_legal { Ok((host + (address - start) as usize) as *mut u8) } else { Err(Fault) }
    }
}

/// A product in which real infinities do not make the imaginary part, and through it later products, a NaN.
#[inline]
pub fn times(a: Number, b: Number) -> Number {
    if a.im == 0.0 && b.im == 0.0 { (a.re * b.re).into() } else { a * b }
}

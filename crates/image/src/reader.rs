//! Little-endian fields from untrusted bytes.

use crate::error::{Error, Result};

#[derive(Clone, Copy)]
pub(crate) struct Reader<'a> {
    pub rest: &'a [u8],
    what: &'static str,
}

impl<'a> Reader<'a> {
    /// `what` names the bytes in errors.
    pub fn new(rest: &'a [u8], what: &'static str) -> Self {
        Self { rest, what }
    }

    pub fn is_empty(&self) -> bool {
        self.rest.is_empty()
    }

    /// Consumes `length` bytes, and gives a reader of them.
    pub fn take(&mut self, length: impl Into<u64>) -> Result<Self> {
        let needed = length.into();
        let split = usize::try_from(needed).ok().and_then(|length| self.rest.split_at_checked(length));
        let (taken, rest) = split.ok_or(Error::Truncated { what: self.what, needed, left: self.rest.len() })?;
        self.rest = rest;
        Ok(Self::new(taken, self.what))
    }

    /// A reader that starts `offset` bytes later.
    pub fn at(mut self, offset: u64) -> Result<Self> {
        self.take(offset).map(|_| self)
    }

    pub fn u8(&mut self) -> Result<u8> {
        self.array().map(u8::from_le_bytes)
    }

    pub fn u16(&mut self) -> Result<u16> {
        self.array().map(u16::from_le_bytes)
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    /// An unsigned LEB128 number.
    pub fn uleb(&mut self) -> Result<u64> {
        self.leb().map(|(value, _)| value)
    }

    /// A signed LEB128 number.
    pub fn sleb(&mut self) -> Result<i64> {
        let (value, bits) = self.leb()?;
        let unused = u64::BITS.saturating_sub(bits);
        Ok(value.cast_signed().wrapping_shl(unused).wrapping_shr(unused))
    }

    /// The bytes before the next NUL.
    pub fn string(&mut self) -> Result<&'a [u8]> {
        let length = self.rest.iter().position(|&byte| byte == 0).unwrap_or(self.rest.len());
        let string = self.take(length as u64)?.rest;
        self.u8().map(|_| string)
    }

    fn leb(&mut self) -> Result<(u64, u32)> {
        let mut value = 0;
        for shift in (0..u64::BITS).step_by(7) {
            let byte = self.u8()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok((value, shift.saturating_add(7)));
            }
        }
        Err(Error::malformed(self.what, "a number is longer than 64 bits"))
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut array = [0; N];
        array.copy_from_slice(self.take(N as u64)?.rest);
        Ok(array)
    }
}

//! Pointer arguments as an implementation of the API sees them.

use crate::CUresult;
use std::ffi::{CStr, c_char};

/// A pointer that a C caller passed in. Null is an `INVALID_VALUE`; anything else is as valid as the API demands.
///
/// Making one is the unsafe step, so that the body of an entry point is ordinary code.
#[derive(Debug)]
#[repr(transparent)]
pub struct Ptr<T>(*mut T);

impl<T> Clone for Ptr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Ptr<T> {}

impl<T> Ptr<T> {
    pub const NULL: Self = Self(std::ptr::null_mut());

    /// # Safety
    /// `raw` is null, or valid for all that the entry point is documented to do with it until that call returns, and
    /// the result is used for nothing else.
    pub unsafe fn new(raw: *const T) -> Self {
        Self(raw.cast_mut())
    }

    pub fn raw(self) -> *mut T {
        self.0
    }

    pub fn address(self) -> u64 {
        self.0 as u64
    }

    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    pub fn cast<U>(self) -> Ptr<U> {
        Ptr(self.0.cast())
    }

    /// The element `index` of an array. Null stays null.
    pub fn at(self, index: usize) -> Self {
        if self.is_null() { self } else { Self(self.0.wrapping_add(index)) }
    }

    /// Fails on null, for use before a call has any effect.
    pub fn required(self) -> Result<Self, CUresult> {
        if self.is_null() { Err(CUresult::INVALID_VALUE) } else { Ok(self) }
    }

    pub fn write(self, value: T) -> Result<(), CUresult> {
        // SAFETY: the contract of `new`.
        self.required().map(|pointer| unsafe { pointer.0.write_unaligned(value) })
    }

    /// Writes an output that the caller may leave out.
    pub fn write_optional(self, value: T) {
        let _ = self.write(value);
    }
}

impl<T: Copy> Ptr<T> {
    pub fn read(self) -> Result<T, CUresult> {
        // SAFETY: the contract of `new`.
        self.required().map(|pointer| unsafe { pointer.0.read_unaligned() })
    }

    /// An array whose length the caller gave. An empty one may be null.
    pub fn slice<'call>(self, len: usize) -> Result<&'call [T], CUresult> {
        if len == 0 {
            return Ok(&[]);
        }
        // SAFETY: the contract of `new`.
        self.required().map(|pointer| unsafe { std::slice::from_raw_parts(pointer.0, len) })
    }

    /// Fills an array that the caller made long enough.
    pub fn write_all(self, values: &[T]) -> Result<(), CUresult> {
        values.iter().enumerate().try_for_each(|(index, value)| self.at(index).write(*value))
    }
}

impl<T> Ptr<*mut T> {
    /// The pointer that this one points to, which the caller vouches for in the same way.
    pub fn follow(self) -> Result<Ptr<T>, CUresult> {
        self.read().map(Ptr)
    }
}

impl Ptr<c_char> {
    pub fn c_str<'call>(self) -> Result<&'call CStr, CUresult> {
        // SAFETY: the contract of `new`.
        self.required().map(|pointer| unsafe { CStr::from_ptr(pointer.0) })
    }

    /// Writes as much of `text` as fits in `capacity` bytes with its NUL, and returns how much that was.
    pub fn write_text(self, text: &str, capacity: usize) -> Result<usize, CUresult> {
        let len = text.len().min(capacity.checked_sub(1).ok_or(CUresult::INVALID_VALUE)?);
        self.cast().write_all(&text.as_bytes()[..len])?;
        self.at(len).write(0).map(|()| len)
    }
}

/// Turns a C argument into the type that an implementation takes: itself, or a [`Ptr`].
pub trait FromC<C> {
    /// # Safety
    /// A pointer must meet the contract of [`Ptr::new`].
    unsafe fn from_c(argument: C) -> Self;
}

impl<T> FromC<T> for T {
    unsafe fn from_c(argument: T) -> T {
        argument
    }
}

impl<T> FromC<*mut T> for Ptr<T> {
    unsafe fn from_c(argument: *mut T) -> Self {
        Self(argument)
    }
}

impl<T> FromC<*const T> for Ptr<T> {
    unsafe fn from_c(argument: *const T) -> Self {
        Self(argument.cast_mut())
    }
}

//! Why a text is refused, and the limits past which it is.

use std::fmt;

/// The longest text, in bytes. The largest real modules are a tenth of this.
pub const MAX_TEXT_BYTES: usize = 1 << 30;
/// The deepest nesting of scopes, operands, initialisers or constant expressions.
pub const MAX_NESTING: usize = 128;
/// The most registers in one function.
pub const MAX_REGISTERS: u32 = 1 << 23;
/// The most names in one declaration of variables.
pub const MAX_NAMES: usize = 256;

/// A text that is not PTX, or is past a limit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ParseError {
    /// From 1.
    pub line: u32,
    /// In characters, from 1.
    pub column: u32,
    /// What is wrong there.
    pub cause: String,
}

impl fmt::Display for ParseError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}, column {}: {}", self.line, self.column, self.cause)
    }
}

impl std::error::Error for ParseError {}

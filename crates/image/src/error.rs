//! Why an image cannot be read.

use std::fmt;

/// The most that one compressed entry may unpack to. The largest real ones are a tenth of this.
pub const MAX_UNPACKED_BYTES: usize = 1 << 30;

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// A damaged image, or one past a limit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Error {
    /// The bytes end too soon.
    Truncated {
        /// What was being read.
        what: &'static str,
        /// How many bytes were needed.
        needed: u64,
        /// How many were left.
        left: usize,
    },
    /// An entry says that it unpacks to this many bytes, which is more than [`MAX_UNPACKED_BYTES`].
    TooLarge(u64),
    /// The bytes make no sense.
    Malformed {
        /// What was being read.
        what: &'static str,
        /// What is wrong with it.
        cause: String,
    },
}

impl Error {
    pub(crate) fn malformed(what: &'static str, cause: impl fmt::Display) -> Self {
        Self::Malformed { what, cause: cause.to_string() }
    }
}

impl From<object::Error> for Error {
    fn from(error: object::Error) -> Self {
        Self::malformed("ELF file", error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Truncated { what, needed, left } => {
                write!(f, "the {what} is truncated: {needed} more bytes were expected, and {left} are left")
            }
            Self::TooLarge(size) => {
                write!(f, "a fatbin entry unpacks to {size} bytes, and the limit is {MAX_UNPACKED_BYTES}")
            }
            Self::Malformed { what, cause } => write!(f, "the {what} is malformed: {cause}"),
        }
    }
}

impl std::error::Error for Error {}

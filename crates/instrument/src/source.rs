//! The PTX of one module, indexed so that a kernel can be rewritten without reading the others.

use crate::{Options, Twin};

/// Why a kernel has no twin.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The text is not valid PTX.
    #[error("malformed PTX: {0}")]
    Malformed(String),
    /// The text has no such kernel.
    #[error("the PTX has no kernel named {0}")]
    NoSuchKernel(String),
    /// The PTX is valid, but capsan cannot rewrite it.
    #[error("{0}")]
    Unsupported(String),
}

/// A variable in global or constant memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModuleVariable {
    /// The name that the driver knows it by.
    pub name: String,
    /// Bytes.
    pub size: u64,
    /// Whether it is `__constant__`.
    pub constant: bool,
}

/// The PTX of one module: one text, or the several that separate compilation linked.
#[derive(Debug)]
pub struct Source {}

impl Source {
    /// Indexes the texts without parsing any function's body.
    pub fn new(_texts: Vec<String>) -> Result<Self, Error> {
        Ok(Self {})
    }

    /// The names of the kernels.
    pub fn kernels(&self) -> impl Iterator<Item = &str> {
        std::iter::empty()
    }

    /// The module's variables. Pointers to them can be stored, so they belong in the range table.
    pub fn variables(&self) -> Result<Vec<ModuleVariable>, Error> {
        Ok(Vec::new())
    }

    /// Whether the module calls through function pointers, and so must be replaced whole by [`Source::whole`].
    pub fn needs_whole(&self) -> bool {
        false
    }

    /// The twin of one kernel. It reaches the module's variables at the original's addresses.
    pub fn twin(&self, kernel: &str, _options: &Options) -> Result<Twin, Error> {
        Err(Error::NoSuchKernel(kernel.to_owned()))
    }

    /// The twin of every kernel, with variables of its own. It suits every launch, unresolved roots included.
    pub fn whole(&self, _options: &Options) -> Result<Twin, Error> {
        Err(Error::Unsupported("not yet".to_owned()))
    }
}

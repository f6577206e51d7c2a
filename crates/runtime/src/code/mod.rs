//! From the program's images to loaded twins, and the cheapest sound way to run each launch.
//!
//! The program keeps its own modules and handles. A [`Function`](function::Function) is one of its kernels, an
//! [`Instance`](function::Instance) is that kernel in one context, and [`Twins`](twins::Twins) are the checked copies
//! that may run in its place.

pub mod arguments;
mod choice;
pub mod function;
pub mod jit;
mod library;
mod link;
mod module;
mod program;
mod proof;
mod ranges;
mod static_libraries;
mod suppressed;
mod twins;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use capsan_cuda_abi::*;
use parking_lot::Mutex;

use self::function::Functions;
use self::library::Library;
use self::link::Links;
use self::module::Module;
use self::program::Identities;
use crate::memory::Memory;

pub use self::arguments::{Arguments, Given};
pub use self::choice::{Choice, Shape, Usage};
pub use self::function::{CACHE_CONFIG, Instance, Plan, Unchecked};
pub use self::module::{Handle, Input};
pub use self::twins::{Loaded, Twins};

/// The state of this layer.
#[derive(Default)]
pub struct Code {
    below: Memory,
    /// Every handle of every module. A library has one more for each context in which the program asks for its module.
    modules: Mutex<BTreeMap<Handle, Arc<Module>>>,
    libraries: Mutex<BTreeMap<CUlibrary, Arc<Library>>>,
    functions: Mutex<Functions>,
    links: Mutex<Links>,
    identities: Mutex<Identities>,
    /// The files that have been searched for NVIDIA's libraries.
    searched_files: Mutex<BTreeSet<PathBuf>>,
    /// How much PTX has been unpacked.
    unpacked_bytes: AtomicU64,
}

impl Deref for Code {
    type Target = Memory;

    fn deref(&self) -> &Memory {
        &self.below
    }
}

//! Runs PTX on the CPU: the engine of capsan's CPU device.
//!
//! [`Program::parse`] reads PTX texts and lists their variables. The caller finds each variable a place in device
//! memory, and [`Program::place`] gives a [`Module`], whose kernels [`Kernel::launch`] runs against a [`Device`].
//!
//! Invariant: this crate knows nothing of checks or of the driver API. Checkers are [`observer`]s.

mod code;
mod decode;
mod device;
mod fault;
mod heap;
mod kernel;
mod launch;
mod layout;
mod module;
mod numeric;
pub mod observer;
mod routines;
mod run;
mod tensor_map;
mod texture;

pub use device::{Device, Mapping};
pub use fault::{Fault, FaultKind};
pub use heap::Heap;
pub use kernel::{Kernel, KernelInfo, Parameter};
pub use launch::{Counters, LaunchConfig, block_id};
pub use layout::GENERIC_WINDOWS;
pub use module::{LoadError, Module, Program, Variable};
pub use tensor_map::{Im2col, TensorMap};
pub use texture::{Channel, Edge, Texture, TextureLevel};

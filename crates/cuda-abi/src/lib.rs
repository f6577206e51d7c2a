//! The C types and entry points of the CUDA driver API, under the names that `cuda.h` gives them.
//!
//! Invariant: this crate has no behaviour. It opens no library and calls nothing.
//!
//! Handles and status codes are transparent integers and C enums are plain `u32`, so a value from a newer driver is
//! never undefined behaviour. A test checks every size, offset, constant and signature against the toolkit's header.

// The items mirror `cuda.h`, which documents them.
#![allow(non_camel_case_types, non_snake_case, missing_docs)]

#[macro_use]
mod declare;

mod argument;
mod constants;
mod device_attributes;
mod driver;
mod handles;
#[cfg(test)]
mod header_test;
mod status;
mod structs;
mod table;

pub use argument::{FromC, Ptr};
pub use constants::*;
pub use device_attributes::*;
pub use driver::{Driver, ENTRY_POINTS, EntryPoint, resolve};
pub use handles::*;
pub use status::CUresult;
pub use std::ffi::{c_char, c_void};
pub use structs::*;

//! The engine, driven by PTX written here. `tests/test_exec.py` in the repository's root covers what nvcc emits.

mod faults;
mod float;
mod garbled;
mod integer;
mod matrix;
mod memory;
mod modules;
mod scheduling;
mod support;

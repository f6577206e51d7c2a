//! The library that capsan preloads as `libcuda.so.1`. It tracks modules, memory, streams, graphs and launches.
//!
//! | Layer | Its job | Its state |
//! |---|---|---|
//! | `hooks` | The entry points: decode the call, and hand it on | |
//! | `submit` | One path for a launch, a graph and a copy, and one for a free | `Runtime` |
//! | `faults` | From fault records and the ledger's verdicts to findings | |
//! | `code` | From an image to a loaded twin, and the cheapest sound way to run it | `Code` |
//! | `memory` | Allocating, the tagged heap, the quarantine and the sweep | `Memory` |
//! | `context` | Contexts and streams, what each owns, and the ledger | `Contexts` |
//! | `driver` | The real driver, and what has been given up for its refusals | |
//!
//! A layer names only those below it. Its state holds that of the next, and dereferences to it.
//!
//! Invariants: only symbols are looked at before `cuInit`, since every child process loads the library; no panic reaches
//! the program; and this crate holds none of the words that users read.

#[macro_use]
mod driver;

mod code;
mod context;
mod faults;
mod hooks;
mod memory;
mod submit;

#[global_allocator]
static ALLOCATOR: capsan_host::blocks::Own = capsan_host::blocks::Own;

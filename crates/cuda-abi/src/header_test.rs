//! Restates this crate as C++ static assertions and compiles them against the toolkit's headers.

use crate::*;
use std::io::Write;
use std::process::{Command, Stdio};

pub(crate) struct Layout {
    pub name: &'static str,
    pub size: usize,
    pub offsets: &'static [(&'static str, usize)],
}

macro_rules! argument_sizes {
    ($($name:ident $(| $per_thread:ident)? @ $version:literal ($($argument:ident: $type:ty),*);)*) => {
        const ARGUMENT_SIZES: &[&[usize]] = &[$(&[$(size_of::<$type>()),*]),*];
    };
}

crate::entry_points!(argument_sizes);

const PRELUDE: &str = "
#define __CUDA_API_VERSION_INTERNAL
#include <cuda.h>
#if CUDA_VERSION >= 13000
#include <cudaTypedefs.h>
#include <cstddef>
#include <utility>
using CUstreamMemOpWaitValueParams_st = CUstreamBatchMemOpParams::CUstreamMemOpWaitValueParams_st;
template <size_t... N> using Sizes = std::index_sequence<N...>;
template <class... A> Sizes<sizeof(A)...> sizes(CUresult (*)(A...));
";

fn assertions() -> Vec<String> {
    let mut facts = Vec::new();
    for (name, value) in [constants::VALUES, device_attributes::VALUES, status::NAMES].concat() {
        facts.push(format!("{} == {value}", name.trim_end_matches('\0')));
    }
    for Layout { name, size, offsets } in structs::LAYOUTS.iter().filter(|layout| layout.name.starts_with("CU")) {
        facts.push(format!("sizeof({name}) == {size}"));
        for (field, offset) in *offsets {
            let field = if *field == "params" { "kernel" } else { field.trim_end_matches('_') };
            facts.push(format!("offsetof({name}, {field}) == {offset}"));
        }
    }
    // The profiler has a header of its own, which the compiler wheels leave out.
    for (entry, sizes) in ENTRY_POINTS.iter().zip(ARGUMENT_SIZES).filter(|(entry, _)| !entry.name.contains("Profiler"))
    {
        let sizes = sizes.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
        for function in [entry.name.to_owned(), format!("PFN_{}_v{}()", entry.base_name(), entry.version)] {
            facts.push(format!("std::is_same_v<decltype(sizes({function})), Sizes<{sizes}>>"));
        }
    }
    facts
}

#[test]
fn everything_agrees_with_cuda_h() {
    let compiler = Command::new("nvcc")
        .args(["-std=c++17", "-w", "-x", "c++", "-c", "-o", "/dev/null", "/dev/stdin"])
        .stdin(Stdio::piped())
        .spawn();
    let Ok(mut compiler) = compiler else {
        eprintln!("skipped: nvcc is not on PATH");
        return;
    };
    let body: String = assertions().iter().map(|fact| format!("static_assert({fact}, \"{fact}\");\n")).collect();
    writeln!(compiler.stdin.take().unwrap(), "{PRELUDE}{body}#endif").unwrap();
    assert!(compiler.wait().unwrap().success());
}

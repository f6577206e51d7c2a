//! Turns the return addresses of host stacks into frames.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use addr2line::Loader;
use capsan_report::{Address, Frame, names};

/// capsan's runtime, the driver, and the system libraries in which threads start.
const UNREAD_MODULES: [&str; 8] = [
    "libcapsan_runtime",
    "libcapsan_cpu_device",
    "libcapsan-driver",
    "libcuda.so",
    "libc.so",
    "libpthread.so",
    "ld-linux",
    "linux-vdso",
];
/// The shared CUDA runtime. Its frames are dropped, once they have given the name of the user's call.
const CUDART_MODULES: [&str; 2] = ["libcudart", "libcapsan_cpu_cudart"];
/// The static CUDA runtime's internals, and the stubs that nvcc generates for each launch.
const PLUMBING_FUNCTIONS: [&str; 3] = ["libcudart_static", "__cuda", "__device_stub_"];

/// Reads each module's debug information once.
#[derive(Default)]
pub struct Symbolizer {
    modules: HashMap<PathBuf, Option<Loader>>,
    known: HashMap<(PathBuf, u64), Vec<Frame>>,
}

/// A stack in the user's terms.
pub struct Stack {
    /// Innermost first, inlined frames included.
    pub frames: Vec<Frame>,
    /// The CUDA runtime function that the user called, if the stack passes through one.
    pub call: Option<String>,
}

impl Symbolizer {
    /// Symbolises return addresses, each given as a module and the address in its file, innermost first.
    pub fn stack<'a>(&mut self, addresses: impl Iterator<Item = (&'a Path, u64)>) -> Stack {
        let mut stack = Stack { frames: Vec::new(), call: None };
        for (module, address) in addresses.filter(|(module, _)| !is_named(module, &UNREAD_MODULES)) {
            let in_cudart = is_named(module, &CUDART_MODULES);
            for frame in self.frames(module, address) {
                let function = frame.function.as_deref().unwrap_or_default();
                if is_runtime_api(function) && (in_cudart || !is_users(&frame)) {
                    let name = names::without_templates(function);
                    stack.call = Some(name.trim_end_matches("_ptsz").trim_end_matches("_ptds").to_owned());
                    stack.frames.clear();
                } else if in_cudart || PLUMBING_FUNCTIONS.iter().any(|part| function.contains(part)) {
                    stack.frames.clear();
                } else if function == "main" {
                    stack.frames.push(frame);
                    return stack;
                } else if function != "_start" {
                    stack.frames.push(frame);
                }
            }
        }
        stack
    }

    fn frames(&mut self, module: &Path, return_address: u64) -> Vec<Frame> {
        let modules = &mut self.modules;
        let frames = self.known.entry((module.to_owned(), return_address)).or_insert_with(|| {
            let loader = modules.entry(module.to_owned()).or_insert_with(|| Loader::new(module).ok());
            let bare = Frame {
                module: Some(module.to_string_lossy().into_owned()),
                offset: Some(Address(return_address)),
                ..Frame::default()
            };
            // The call itself ends just before the return address, and may be on an earlier line.
            loader
                .as_ref()
                .map_or_else(|| vec![bare.clone()], |loader| look_up(loader, return_address.saturating_sub(1), &bare))
        });
        frames.clone()
    }
}

fn look_up(loader: &Loader, address: u64, bare: &Frame) -> Vec<Frame> {
    let mut frames = Vec::new();
    if let Ok(mut inlined) = loader.find_frames(address) {
        while let Ok(Some(found)) = inlined.next() {
            let function = found.function.as_ref().and_then(|function| function.raw_name().ok());
            let location = found.location.as_ref();
            frames.push(Frame {
                function: function.map(|name| names::short(&name)),
                file: location.and_then(|location| location.file).map(str::to_owned),
                line: location.and_then(|location| location.line).filter(|line| *line > 0),
                // Columns are left out: nvcc rewrites host code before compiling it, and keeps only its lines.
                ..bare.clone()
            });
        }
    }
    if frames.is_empty() {
        frames.push(bare.clone());
    }
    if let Some(outermost) = frames.last_mut().filter(|frame| frame.function.is_none()) {
        outermost.function = loader.find_symbol(address).map(names::short);
    }
    frames
}

fn is_runtime_api(function: &str) -> bool {
    function.strip_prefix("cuda").is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_uppercase()))
}

/// Tells a helper that the user named `cudaSomething` from the runtime's own function.
fn is_users(frame: &Frame) -> bool {
    frame.file.as_deref().is_some_and(|file| !file.ends_with("/cuda_runtime.h"))
}

fn is_named(module: &Path, prefixes: &[&str]) -> bool {
    let name = module.file_name().unwrap_or_default().to_string_lossy();
    prefixes.iter().any(|prefix| name.starts_with(prefix))
}

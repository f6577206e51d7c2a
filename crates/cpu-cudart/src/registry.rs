//! What nvcc's start-up code registers: fatbins, and the host symbols that stand for their kernels and variables.
//!
//! A fatbin becomes a library when something in it is first used.

use crate::cuda::Cuda;
use crate::export::{Needs, enter};
use crate::{Result, ask, errors};
use capsan_cuda_abi::*;
use std::collections::HashMap;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

/// All keys and values are addresses in the program.
#[derive(Default)]
struct Registry {
    binaries: HashMap<usize, Binary>,
    symbols: HashMap<usize, Symbol>,
}

#[derive(Default)]
struct Binary {
    /// Holds the address of the fatbin's wrapper. Its own address is the handle that the program keeps.
    image: Box<usize>,
    library: CUlibrary,
    /// For each managed variable, the host pointer that must be aimed at it, and its name.
    managed: Vec<(usize, usize)>,
}

#[derive(Clone, Copy)]
struct Symbol {
    binary: usize,
    name: usize,
    kernel: CUkernel,
}

fn registry() -> MutexGuard<'static, Registry> {
    static REGISTRY: LazyLock<Mutex<Registry>> = LazyLock::new(Mutex::default);
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Registry {
    /// A template instantiated in several files has one host symbol, and any of its copies will do.
    fn add(&mut self, binary: usize, symbol: usize, name: usize) {
        self.symbols.entry(symbol).or_insert(Symbol { binary, name, kernel: CUkernel::NULL });
    }

    unsafe fn library(&mut self, cuda: Cuda, handle: usize) -> Result<CUlibrary> {
        let binary = self.binaries.get_mut(&handle).ok_or(CUresult::INVALID_HANDLE)?;
        if !binary.library.is_null() {
            return Ok(binary.library);
        }
        let (image, none) = (*binary.image as *const c_void, std::ptr::null_mut());
        let (mut option, mut value) = (CU_LIBRARY_BINARY_IS_PRESERVED, std::ptr::without_provenance_mut(1));
        let library = ask(|out| cuda.cuLibraryLoadData(out, image, none, none.cast(), 0, &mut option, &mut value, 1))?;
        binary.library = library;
        for (pointer, name) in binary.managed.clone() {
            let address = ask(|out| cuda.cuLibraryGetManaged(out, &mut 0, library, name as *const c_char))?;
            (pointer as *mut u64).write(address);
            self.add(handle, address as usize, name);
        }
        Ok(library)
    }
}

/// The kernel that a host function stands for. Anything else is taken to be a driver handle already.
pub unsafe fn kernel(cuda: Cuda, function: usize) -> Result<CUkernel> {
    let mut registry = registry();
    let Some(mut symbol) = registry.symbols.get(&function).copied() else {
        return if function == 0 { Err(errors::INVALID_FUNCTION) } else { Ok(CUkernel(function)) };
    };
    if symbol.kernel.is_null() {
        let library = registry.library(cuda, symbol.binary)?;
        symbol.kernel = ask(|out| cuda.cuLibraryGetKernel(out, library, symbol.name as *const c_char))?;
        registry.symbols.insert(function, symbol);
    }
    Ok(symbol.kernel)
}

/// The same, loaded in the current context.
pub unsafe fn function(cuda: Cuda, function: usize) -> Result<CUfunction> {
    let kernel = kernel(cuda, function)?;
    ask(|out| cuda.cuKernelGetFunction(out, kernel)).or_else(|status| match status {
        CUresult::INVALID_HANDLE => {
            let is_function = ask(|module| cuda.cuFuncGetModule(module, CUfunction(function))).is_ok();
            if is_function { Ok(CUfunction(function)) } else { Err(errors::INVALID_FUNCTION) }
        }
        _ => Err(status),
    })
}

/// The host function that stands for a kernel.
pub fn host_function(kernel: CUkernel) -> Option<usize> {
    let registry = registry();
    registry.symbols.iter().find(|(_, symbol)| symbol.kernel == kernel && !kernel.is_null()).map(|(host, _)| *host)
}

/// A variable's address in the current context, and its size.
pub unsafe fn variable(cuda: Cuda, host: usize) -> Result<(CUdeviceptr, usize)> {
    let mut registry = registry();
    let symbol = *registry.symbols.get(&host).ok_or(errors::INVALID_SYMBOL)?;
    let library = registry.library(cuda, symbol.binary)?;
    drop(registry);
    let (mut address, mut size) = (0, 0);
    match cuda.cuLibraryGetGlobal(&mut address, &mut size, library, symbol.name as *const c_char) {
        CUresult::NOT_FOUND => Err(errors::INVALID_SYMBOL),
        status => status.ok().map(|()| (address, size)),
    }
}

// These take more arguments than are declared here, which a C function may ignore.

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFatBinary(wrapper: usize) -> usize {
    let image = Box::new(wrapper);
    let handle = &raw const *image as usize;
    registry().binaries.insert(handle, Binary { image, ..Binary::default() });
    handle
}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFatBinaryEnd(_binary: usize) {}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFunction(binary: usize, host: usize, _device: usize, name: usize) {
    registry().add(binary, host, name);
}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterVar(binary: usize, host: usize, _device: usize, name: usize) {
    registry().add(binary, host, name);
}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterManagedVar(binary: usize, pointer: usize, _device: usize, name: usize) {
    if let Some(binary) = registry().binaries.get_mut(&binary) {
        binary.managed.push((pointer, name));
    }
}

/// Called before the host first touches a managed variable.
#[unsafe(no_mangle)]
unsafe extern "C" fn __cudaInitModule(binary: usize) -> c_char {
    enter(Needs::Context, false, &mut |cuda| registry().library(cuda, binary).map(drop)).is_ok() as c_char
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __cudaUnregisterFatBinary(binary: usize) {
    let mut registry = registry();
    registry.symbols.retain(|_, symbol| symbol.binary != binary);
    let library = registry.binaries.remove(&binary).map(|binary| binary.library);
    drop(registry);
    if let Some(library) = library.filter(|library| !library.is_null()) {
        let _ = Cuda::get(false).map(|cuda| cuda.cuLibraryUnload(library));
    }
}

//! Loading modules and libraries, and finding what is in them.

use crate::code::{Code, Library, function_in, library_module};
use crate::context::{current, drain};
use crate::source::Source;
use crate::state::{ready, state};
use crate::{Result, valid};
use capsan_cuda_abi::*;
use std::ffi::CString;

pub use cuModuleLoadData as cuModuleLoadFatBinary;

type Values = Ptr<*mut c_void>;

/// Loading waits for every kernel in the context, and does not disturb a capture.
fn load_module(module: Ptr<CUmodule>, source: impl FnOnce() -> Result<Source>) -> Result {
    let context = current()?;
    module.required()?;
    let code = Code::new(source()?, None)?;
    drain(&context)?;
    module.write(state()?.add_module(&context, code, None))
}

/// Fills in the options that are outputs. Nothing is compiled, so the logs are empty.
pub(super) fn answer_jit_options(count: u32, options: Ptr<u32>, values: Values) -> Result {
    let options = options.slice(count as usize)?;
    let find = |wanted| options.iter().position(|option| *option == wanted).map(|index| values.at(index));
    let logs = [
        (CU_JIT_INFO_LOG_BUFFER, CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES),
        (CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES),
    ];
    for (buffer, size) in logs {
        if let (Some(buffer), Some(size)) = (find(buffer), find(size))
            && size.read()? as usize as u32 > 0
        {
            buffer.follow()?.cast().write_optional(0u8);
            size.write(std::ptr::null_mut())?;
        }
    }
    find(CU_JIT_WALL_TIME).map_or(Ok(()), |time| time.cast().write(0f32))
}

pub fn cuModuleLoad(module: Ptr<CUmodule>, path: Ptr<c_char>) -> Result {
    load_module(module, || Source::in_file(path))
}

pub fn cuModuleLoadData(module: Ptr<CUmodule>, image: Ptr<c_void>) -> Result {
    load_module(module, || Source::at(image))
}

pub fn cuModuleLoadDataEx(
    module: Ptr<CUmodule>,
    image: Ptr<c_void>,
    count: u32,
    options: Ptr<u32>,
    values: Values,
) -> Result {
    answer_jit_options(count, options, values)?;
    cuModuleLoadData(module, image)
}

pub fn cuModuleUnload(module: CUmodule) -> Result {
    let (context, library) = state()?.modules.get(module).map(|module| (module.context.clone(), module.library))?;
    if library.is_some() {
        return Err(CUresult::NOT_PERMITTED);
    }
    drain(&context)?;
    state()?.remove_module(module)
}

pub fn cuModuleGetLoadingMode(mode: Ptr<u32>) -> Result {
    mode.write(CU_MODULE_LAZY_LOADING)
}

pub fn cuModuleGetFunction(function: Ptr<CUfunction>, module: CUmodule, name: Ptr<c_char>) -> Result {
    function.write(state()?.module_function(module, name.c_str()?)?.handle)
}

fn module_kernels(module: CUmodule) -> Result<Vec<CString>> {
    Ok(state()?.modules.get(module)?.code.kernel_names())
}

pub fn cuModuleGetFunctionCount(count: Ptr<u32>, module: CUmodule) -> Result {
    count.write(module_kernels(module)?.len() as u32)
}

pub fn cuModuleEnumerateFunctions(functions: Ptr<CUfunction>, capacity: u32, module: CUmodule) -> Result {
    for (index, name) in module_kernels(module)?.iter().take(capacity as usize).enumerate() {
        functions.at(index).write(state()?.module_function(module, name)?.handle)?;
    }
    Ok(())
}

pub fn cuModuleGetGlobal_v2(
    address: Ptr<CUdeviceptr>,
    size: Ptr<usize>,
    module: CUmodule,
    name: Ptr<c_char>,
) -> Result {
    valid(!address.is_null() || !size.is_null())?;
    let (start, len, _) = state()?.modules.get(module)?.code.variable(name.c_str()?)?;
    address.write_optional(start);
    size.write_optional(len);
    Ok(())
}

fn load_library(library: Ptr<CUlibrary>, source: impl FnOnce() -> Result<Source>) -> Result {
    ready()?;
    library.required()?;
    let loaded = Library::new(source()?)?;
    library.write(state()?.libraries.insert(loaded))
}

pub fn cuLibraryLoadData(
    library: Ptr<CUlibrary>,
    image: Ptr<c_void>,
    jit_options: Ptr<u32>,
    jit_values: Values,
    jit_count: u32,
    _options: Ptr<u32>,
    _values: Values,
    _count: u32,
) -> Result {
    answer_jit_options(jit_count, jit_options, jit_values)?;
    load_library(library, || Source::at(image))
}

pub fn cuLibraryLoadFromFile(
    library: Ptr<CUlibrary>,
    path: Ptr<c_char>,
    jit_options: Ptr<u32>,
    jit_values: Values,
    jit_count: u32,
    _options: Ptr<u32>,
    _values: Values,
    _count: u32,
) -> Result {
    answer_jit_options(jit_count, jit_options, jit_values)?;
    load_library(library, || Source::in_file(path))
}

pub fn cuLibraryUnload(library: CUlibrary) -> Result {
    let modules = state()?.libraries.get(library)?.modules();
    for module in modules {
        let context = state()?.modules.get(module)?.context.clone();
        // A library belongs to no context, so a fault in one does not keep it loaded.
        let _ = drain(&context);
        state()?.remove_module(module)?;
    }
    let mut state = state()?;
    state.libraries.remove(library)?.kernels.into_values().try_for_each(|kernel| state.kernels.remove(kernel).map(drop))
}

pub fn cuLibraryGetKernel(kernel: Ptr<CUkernel>, library: CUlibrary, name: Ptr<c_char>) -> Result {
    kernel.write(state()?.library_kernel(library, name.c_str()?)?.handle)
}

fn library_kernels(library: CUlibrary) -> Result<Vec<CString>> {
    Ok(state()?.libraries.get(library)?.code.kernel_names())
}

pub fn cuLibraryGetKernelCount(count: Ptr<u32>, library: CUlibrary) -> Result {
    count.write(library_kernels(library)?.len() as u32)
}

pub fn cuLibraryEnumerateKernels(kernels: Ptr<CUkernel>, capacity: u32, library: CUlibrary) -> Result {
    for (index, name) in library_kernels(library)?.iter().take(capacity as usize).enumerate() {
        kernels.at(index).write(state()?.library_kernel(library, name)?.handle)?;
    }
    Ok(())
}

pub fn cuLibraryGetModule(module: Ptr<CUmodule>, library: CUlibrary) -> Result {
    module.write(library_module(library, &current()?)?)
}

pub fn cuLibraryGetGlobal(
    address: Ptr<CUdeviceptr>,
    size: Ptr<usize>,
    library: CUlibrary,
    name: Ptr<c_char>,
) -> Result {
    cuModuleGetGlobal_v2(address, size, library_module(library, &current()?)?, name)
}

pub fn cuLibraryGetManaged(
    address: Ptr<CUdeviceptr>,
    size: Ptr<usize>,
    library: CUlibrary,
    name: Ptr<c_char>,
) -> Result {
    let (_, _, managed) = state()?.libraries.get(library)?.code.variable(name.c_str()?)?;
    if managed { cuLibraryGetGlobal(address, size, library, name) } else { Err(CUresult::NOT_FOUND) }
}

pub fn cuKernelGetFunction(function: Ptr<CUfunction>, kernel: CUkernel) -> Result {
    state()?.kernels.get(kernel)?;
    function.write(function_in(CUfunction(kernel.0), &current()?)?.handle)
}

pub fn cuKernelGetLibrary(library: Ptr<CUlibrary>, kernel: CUkernel) -> Result {
    library.write(state()?.kernels.get(kernel)?.library)
}

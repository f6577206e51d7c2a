//! From a twin's PTX to a module, by the driver's compiler or, if the PTX is too new for that, the toolkit's.

use std::ffi::{CStr, CString};
use std::io::Write;
use std::process::{Command, Stdio};

use capsan_cuda_abi::*;
use capsan_events::Gap;
use capsan_image::Arch;

use super::cache;
use crate::driver::Status;
use crate::{memory, report};

const LOG_BYTES: usize = 2048;

/// Loads PTX in the current context.
pub fn load_module(ptx: &str, arch: Arch) -> Result<CUmodule, Gap> {
    let mut log = [0_u8; LOG_BYTES];
    let log_at = log.as_mut_ptr();
    let loaded = load(ptx, arch, |image| {
        let mut options = [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
        let mut values = [log_at.cast(), (LOG_BYTES - 1) as *mut c_void];
        query!(cuModuleLoadDataEx(
            image.as_ptr().cast(),
            options.len() as u32,
            options.as_mut_ptr(),
            values.as_mut_ptr()
        ))
    });
    let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
    loaded.map(|(module, _)| module).map_err(|cause| {
        Gap::NotLoaded(log.lines().next().map_or_else(|| cause.clone(), |line| format!("{cause}: {line}")))
    })
}

/// Gives `load` the PTX, and then machine code if the driver cannot compile that. Returns the image that it took.
pub fn load<T>(ptx: &str, arch: Arch, load: impl Fn(&[u8]) -> Status<T>) -> Result<(T, Vec<u8>), String> {
    let text = CString::new(ptx).map_err(|error| error.to_string())?.into_bytes_with_nul();
    let (loaded, image) = match memory::with_room(|| load(&text)) {
        Err(
            CUresult::UNSUPPORTED_PTX_VERSION | CUresult::JIT_COMPILER_NOT_FOUND | CUresult::JIT_COMPILATION_DISABLED,
        ) => {
            let key = cache::key(&("cubin", arch.0), [ptx.as_bytes()]);
            let cubin: Vec<u8> = cache::get_or_make(&key, || assemble(ptx, arch))?;
            (memory::with_room(|| load(&cubin)), cubin)
        }
        loaded => (loaded, text),
    };
    loaded.map(|loaded| (loaded, image)).map_err(|error| error.to_string())
}

/// Compiles PTX for the current context without loading it, which would wait for every running kernel.
pub fn without_loading(ptx: &str, arch: Arch) -> Option<Vec<u8>> {
    let linked = load(ptx, arch, |image| {
        let (mut state, none) = (CUlinkState::NULL, std::ptr::null_mut::<u32>());
        cuda!(cuLinkCreate_v2(0, none, none.cast(), &raw mut state))?;
        let kind = if image.starts_with(b"\x7fELF") { CU_JIT_INPUT_CUBIN } else { CU_JIT_INPUT_PTX };
        let (data, name) = (image.as_ptr().cast_mut().cast(), c"twin".as_ptr());
        let (mut output, mut size) = (std::ptr::null_mut(), 0);
        let linked = cuda!(cuLinkAddData_v2(state, kind, data, image.len(), name, 0, none, none.cast()))
            .and_then(|()| cuda!(cuLinkComplete(state, &raw mut output, &raw mut size)))
            // SAFETY: the driver keeps its output until the state is destroyed.
            .map(|()| [unsafe { std::slice::from_raw_parts(output.cast::<u8>(), size) }, &[0]].concat());
        let _ = cuda!(cuLinkDestroy(state));
        linked
    });
    linked.ok().map(|(image, _)| image)
}

fn assemble(ptx: &str, arch: Arch) -> Result<Vec<u8>, String> {
    let program = report::settings().ptxas.clone().unwrap_or_else(|| "ptxas".into());
    // PTX for `sm_90a` or `sm_100f` assembles only for a target with the same letter.
    let target =
        ptx.lines().find_map(|line| line.trim().strip_prefix(".target")?.split(',').next()).unwrap_or_default();
    let letter = target.trim().trim_start_matches("sm_").trim_start_matches(|digit: char| digit.is_ascii_digit());
    let run = || {
        let (mut input, output) =
            (tempfile::Builder::new().suffix(".ptx").tempfile()?, tempfile::NamedTempFile::new()?);
        input.write_all(ptx.as_bytes())?;
        let mut ptxas = Command::new(&program);
        ptxas.arg(format!("-arch=sm_{}{letter}", arch.0));
        let ran = ptxas
            .arg(input.path())
            .arg("-o")
            .arg(output.path())
            .env_remove("LD_PRELOAD")
            .stdin(Stdio::null())
            .output()?;
        if !ran.status.success() {
            return Err(std::io::Error::other(String::from_utf8_lossy(&ran.stderr).lines().next().unwrap_or_default()));
        }
        std::fs::read(output.path())
    };
    run().map_err(|error| format!("the driver cannot compile this PTX, and {} failed: {error}", program.display()))
}

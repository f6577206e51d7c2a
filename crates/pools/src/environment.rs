//! What a program's environment needs so that its kernels have PTX and its pools are heard.

use std::env::var_os;
use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::{fs, io};

/// Writes what Python should run at start-up into `folder`, and returns the variables to set.
///
/// `runtime` is the path of the preloaded library. What the user has set is kept.
pub fn prepare(folder: &Path, runtime: &Path) -> io::Result<Vec<(&'static str, OsString)>> {
    let python = folder.join("python");
    fs::create_dir(&python)?;
    fs::write(python.join("sitecustomize.py"), include_str!("../python/sitecustomize.py"))?;
    fs::write(python.join("capsan_frameworks.py"), include_str!("../python/capsan_frameworks.py"))?;
    Ok(vec![
        ("NVTX_INJECTION64_PATH", var_os("NVTX_INJECTION64_PATH").unwrap_or_else(|| runtime.into())),
        before("PYTHONPATH", python.as_os_str(), ":"),
        // With line information the compilers put the PTX inside each cubin.
        before("NVCC_APPEND_FLAGS", "-lineinfo".as_ref(), " "),
        before("XLA_FLAGS", "--xla_gpu_generate_line_info=true".as_ref(), " "),
        ("TRITON_DISABLE_LINE_INFO", "0".into()),
    ])
}

fn before(name: &'static str, ours: &OsStr, separator: &str) -> (&'static str, OsString) {
    let theirs = var_os(name).filter(|theirs| !theirs.is_empty());
    (name, [Some(ours), theirs.as_deref()].into_iter().flatten().collect::<Vec<_>>().join(separator.as_ref()))
}

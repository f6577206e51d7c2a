//! capsan's three shared libraries: embedded in the command, and unpacked into the cache when first needed.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, bail};

use crate::cache::{self, Cache, Entry};

/// One of the shared libraries.
#[derive(Clone, Copy)]
pub struct Library {
    pub file_name: &'static str,
    bytes: &'static [u8],
}

macro_rules! embedded {
    ($name:literal) => {
        Library { file_name: $name, bytes: include_bytes!(concat!(env!("OUT_DIR"), "/", $name)) }
    };
}

/// The sanitizer, preloaded as `libcuda.so.1`.
pub static RUNTIME: Library = embedded!("libcapsan_runtime.so");
/// The driver API on the CPU.
pub static CPU_DEVICE: Library = embedded!("libcapsan_cpu_device.so");
/// The runtime API for the CPU device.
pub static CPU_CUDART: Library = embedded!("libcapsan_cpu_cudart.so");

/// A place from which the libraries can be loaded.
pub struct Libraries {
    entry: Entry,
}

impl Libraries {
    pub fn open(cache: &Cache) -> Result<Self> {
        let entry = cache.libraries(env!("CAPSAN_LIBRARIES_ID"));
        Ok(Self { entry: entry.with_context(|| format!("cannot write to {}", cache.root().display()))? })
    }

    /// The path of an intact copy of `library`. A file in `CAPSAN_LIB_DIR` wins over the embedded one.
    pub fn path(&self, library: &Library) -> Result<PathBuf> {
        let overriding = env::var_os("CAPSAN_LIB_DIR").map(|folder| Path::new(&folder).join(library.file_name));
        if let Some(path) = overriding.and_then(|path| path.canonicalize().ok()) {
            return Ok(path);
        }
        if library.bytes.is_empty() {
            let beside = env::current_exe()?.with_file_name(library.file_name);
            if !beside.exists() {
                bail!("this capsan was built without its libraries, and {} does not exist", beside.display());
            }
            return Ok(beside);
        }
        let path = self.entry.folder.join(library.file_name);
        if !fs::read(&path).is_ok_and(|bytes| bytes == library.bytes) {
            cache::write_atomically(&path, library.bytes, 0o700)
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        let c_path = CString::new(path.as_os_str().as_bytes())?;
        // SAFETY: `c_path` is a C string. The call fails on a file system mounted `noexec`, as loading would.
        if unsafe { libc::access(c_path.as_ptr(), libc::X_OK) } != 0 {
            bail!("code cannot be run from {}", self.entry.folder.display());
        }
        Ok(path)
    }
}

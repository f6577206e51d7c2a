//! NVIDIA's libraries that have been linked into another file.
//!
//! That file calls them directly. A check would have to overwrite the start of each routine and still run the rest of
//! it, which takes a disassembler, so their calls are only named in coverage.

use capsan_events::Warning;
use capsan_host::binary::Binary;
use capsan_host::report;
use capsan_interpose::Loaded;

use super::Code;

/// The name of each library, how that of its shared form starts, and a function that each of its users needs.
const LIBRARIES: [(&str, &str, &str); 4] = [
    ("cuBLAS", "libcublas", "cublasCreate_v2"),
    ("cuBLAS", "libcublas", "cublasLtMatmul"),
    ("cuRAND", "libcurand", "curandCreateGenerator"),
    ("NCCL", "libnccl", "ncclCommCount"),
];

impl Code {
    /// Has coverage name those that are in a file whose kernels are being loaded.
    pub(super) fn name_static_libraries(&self, holder: &Binary) {
        if !self.searched_files.lock().insert(holder.path.clone()) {
            return;
        }
        let Some(file) = Loaded::find(|file| file.address_of(0) == holder.bias) else { return };
        let defined = file.defines(LIBRARIES.map(|(.., function)| function));
        // Beside the shared library, a function of the same name most likely leads to it.
        let is_static = |shared: &str| Loaded::find(|file| file.is_named(shared)).is_none();
        for ((name, shared, _), is_defined) in LIBRARIES.into_iter().zip(defined) {
            if is_defined && is_static(shared) {
                let file = holder.path.file_name().unwrap_or_default().to_string_lossy();
                report::once(Warning::StaticLibrary(format!("{name} in {file}")));
            }
        }
    }
}

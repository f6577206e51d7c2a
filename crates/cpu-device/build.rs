//! Links the library as NVIDIA's driver is linked.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // With -Bsymbolic the addresses that `cuGetProcAddress` gives are our own, never those of a library in front.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so.1,-Bsymbolic,-z,nodelete");
}

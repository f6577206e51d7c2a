//! Links the library so that it can stand in for either of NVIDIA's.

use std::env::var;
use std::error::Error;
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=versions.map");
    // GNU ld cannot combine named versions with the version script that rustc writes. The lld that comes with Rust can.
    let sysroot = String::from_utf8(Command::new(var("RUSTC")?).args(["--print", "sysroot"]).output()?.stdout)?;
    let arguments = [
        format!("-B{}/lib/rustlib/{}/bin/gcc-ld", sysroot.trim_end(), var("HOST")?),
        "-fuse-ld=lld".into(),
        format!("-Wl,--version-script={}/versions.map", var("CARGO_MANIFEST_DIR")?),
        "-Wl,-soname,libcudart.so.13,-Bsymbolic,-z,nodelete".into(),
    ];
    arguments.iter().for_each(|argument| println!("cargo::rustc-cdylib-link-arg={argument}"));
    Ok(())
}

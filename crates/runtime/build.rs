//! Links the library so that it stands in front of a driver.
//!
//! It takes the driver's SONAME and depends on `libcapsan-driver.so`, which the command links to the real driver. So
//! every symbol that it does not define resolves to the driver.

use std::env;
use std::path::Path;
use std::process::Command;

const DRIVER: &str = "libcapsan-driver.so";

fn main() {
    let variable = |name| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"));
    let out = variable("OUT_DIR");
    let (source, stub) = (Path::new(&out).join("empty.rs"), Path::new(&out).join(DRIVER));

    // The linker records a dependency only on a library that it can read.
    std::fs::write(&source, "").expect("OUT_DIR is writable");
    let mut rustc = Command::new(variable("RUSTC"));
    rustc.arg(&source).arg("-o").arg(&stub).args(["--crate-type=cdylib", "--target", &variable("TARGET")]);
    rustc.arg(format!("-Clink-arg=-Wl,-soname,{DRIVER}"));
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    assert!(rustc.status().expect("rustc starts").success(), "the stand-in for the driver did not build");

    println!("cargo::rerun-if-changed=build.rs");
    let own = "-Wl,-soname,libcuda.so.1,-Bsymbolic,--build-id=sha1,-z,nodelete,-rpath,$ORIGIN";
    for argument in [own, "-Wl,--no-as-needed", &format!("-L{out}"), "-lcapsan-driver", "-Wl,--as-needed"] {
        println!("cargo::rustc-cdylib-link-arg={argument}");
    }
}

//! The built command on its own. The tests that run CUDA programs are in `tests/` at the repository's root.

use std::process::Command;

#[test]
fn the_embedded_libraries_load_and_start_cuda() {
    let output = Command::new(env!("CARGO_BIN_EXE_capsan"))
        .args(["doctor", "--cache-dir", concat!(env!("CARGO_TARGET_TMPDIR"), "/cache")])
        .output()
        .unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(text.contains("ok    CPU device"), "{text}");
}

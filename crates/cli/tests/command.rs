//! The built command on its own. The tests that run CUDA programs are in `tests/` at the repository's root.

use std::process::Command;
use std::time::Duration;

use capsan_events::{Event, Sender, Settings};

fn capsan() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_capsan"));
    command.env("CAPSAN_CACHE_DIR", concat!(env!("CARGO_TARGET_TMPDIR"), "/cache"));
    command
}

#[test]
fn the_embedded_libraries_load_and_start_cuda() {
    let text = String::from_utf8(capsan().arg("doctor").output().unwrap().stdout).unwrap();
    assert!(text.contains("ok    CPU device"), "{text}");
}

/// The test runs itself under capsan, and there plays a runtime with one quick kernel and one slow one.
#[test]
fn slow_rewriting_gets_one_progress_line() {
    if let Some(settings) = Settings::from_env() {
        let sender = Sender::connect(&settings.listener).unwrap();
        for (kernel, milliseconds) in [("_Z5quickv", 0), ("_Z4slowv", 1800)] {
            sender.send(Event::Rewriting { kernel: kernel.to_owned() });
            std::thread::sleep(Duration::from_millis(milliseconds));
            sender.send(Event::Rewritten);
        }
        return;
    }
    let output = capsan().arg(std::env::current_exe().unwrap()).arg("slow_rewriting").output().unwrap();
    let text = String::from_utf8(output.stderr).unwrap();
    let lines: Vec<_> = text.lines().filter(|line| line.contains("rewriting")).collect();
    assert!(matches!(lines[..], [line] if line.starts_with("capsan: rewriting `slow` (2 kernels in ")), "{text}");
}

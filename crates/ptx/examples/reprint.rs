//! Parses a PTX file and prints it again. With `--speed` after the file, prints how fast each step is instead.

use std::error::Error;
use std::io::Write;
use std::time::Duration;

use capsan_ptx::{Outline, parse};
use cpu_time::ThreadTime;

fn main() -> Result<(), Box<dyn Error>> {
    let text = std::fs::read_to_string(std::env::args_os().nth(1).ok_or("usage: reprint FILE.ptx [--speed]")?)?;
    let module = parse(&text)?;
    if std::env::args_os().nth(2).is_none() {
        return Ok(std::io::stdout().write_all(module.to_string().as_bytes())?);
    }
    let speed = |step: &dyn Fn()| text.len() as f64 / 1e6 / fastest(step).as_secs_f64();
    println!("outline {:.0} MB/s", speed(&|| drop(Outline::new(&text))));
    println!("parse {:.0} MB/s", speed(&|| drop(parse(&text))));
    println!("print {:.0} MB/s", speed(&|| drop(module.to_string())));
    Ok(())
}

/// The least CPU time of five runs, which other load on the machine does not add to.
fn fastest(step: &dyn Fn()) -> Duration {
    let time = |_| {
        let start = ThreadTime::now();
        step();
        start.elapsed()
    };
    (0..5).map(time).min().unwrap_or_default()
}

//! Parses a PTX file and prints it again. The speed of each step goes to stderr.

use std::error::Error;
use std::io::Write;
use std::time::{Duration, Instant};

use capsan_ptx::{Outline, parse};

fn main() -> Result<(), Box<dyn Error>> {
    let text = std::fs::read_to_string(std::env::args_os().nth(1).ok_or("usage: reprint FILE.ptx")?)?;
    let module = parse(&text)?;
    let speed = |step: &dyn Fn()| text.len() as f64 / 1e6 / fastest(step).as_secs_f64();
    eprintln!("outline {:.0} MB/s", speed(&|| drop(Outline::new(&text))));
    eprintln!("parse {:.0} MB/s", speed(&|| drop(parse(&text))));
    eprintln!("print {:.0} MB/s", speed(&|| drop(module.to_string())));
    Ok(std::io::stdout().write_all(module.to_string().as_bytes())?)
}

fn fastest(step: &dyn Fn()) -> Duration {
    let time = |_| {
        let start = Instant::now();
        step();
        start.elapsed()
    };
    (0..5).map(time).min().unwrap_or_default()
}

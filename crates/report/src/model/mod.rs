//! The cost of safety: two idealised budgets, set beside what a real run measured.
//!
//! One tag bit for every `g` bytes costs `1/(8g)` of memory. Memory freed at `r` bytes a second that waits `W` seconds
//! for reuse fills a quarantine of `r x W`. The first leaves out padding and wider metadata, and the second holds only
//! for a steady flow that the sweep keeps up with, so three simulated flows show how far it can be off.
//! Sizes here are decimal: 1 MB is a million bytes.

mod chart;
mod tables;

pub use chart::svg;
pub use tables::{csv, text};

use crate::HeapCost;

const GRANULES: [u32; 7] = [4, 8, 16, 32, 64, 128, 256];
/// The rates and waits tabulated, as multiples of the chosen ones.
const SCALES: [f64; 4] = [0.1, 1.0, 10.0, 100.0];
/// A burst frees in one wait what the steady flow frees in this many.
const BURST_PERIOD: usize = 20;
/// The simulation's length in waits, and its steps in each.
const WAITS: usize = 5 * BURST_PERIOD;
const STEPS_PER_WAIT: usize = 10;
/// How much faster than the sweep the overloading flow frees.
const OVERLOAD: f64 = 1.25;

/// The model's inputs.
#[derive(Clone, Debug)]
pub struct Model {
    /// `r`: bytes freed in a second, on average.
    pub rate: f64,
    /// `W`: the seconds that freed memory waits before it can be reclaimed.
    pub wait: f64,
    /// The most bytes that sweeps reclaim in a second.
    pub sweep_rate: f64,
    /// What real processes measured.
    pub measured: Vec<HeapCost>,
}

/// The quarantine over time under one pattern of frees.
#[derive(Clone, Debug)]
pub struct Flow {
    /// `steady`, `burst` or `overload`.
    pub name: &'static str,
    /// Its mean rate of frees, in bytes a second.
    pub rate: f64,
    /// Seconds, and the bytes in quarantine then.
    pub backlog: Vec<(f64, f64)>,
}

/// The raw cost of one tag bit for every `granule` bytes, as a fraction of the data.
pub fn tag_ratio(granule: u32) -> f64 {
    1.0 / (8.0 * f64::from(granule))
}

impl Model {
    /// Frees at a steady `r`; the same mean in bursts; and frees that outrun the sweep.
    pub fn flows(&self) -> [Flow; 3] {
        let in_burst = |step: usize| (step / STEPS_PER_WAIT).is_multiple_of(BURST_PERIOD);
        [
            self.simulate("steady", self.rate, |_| 1.0),
            self.simulate("burst", self.rate, |step| if in_burst(step) { BURST_PERIOD as f64 } else { 0.0 }),
            self.simulate("overload", OVERLOAD * self.sweep_rate, |_| 1.0),
        ]
    }

    /// Each byte waits `W`, and then queues for the sweep. `shape` gives each step's frees as a multiple of `rate`.
    fn simulate(&self, name: &'static str, rate: f64, shape: impl Fn(usize) -> f64) -> Flow {
        let tick = self.wait / STEPS_PER_WAIT as f64;
        let (mut held, mut ripe) = (0.0, 0.0);
        let backlog = (0..WAITS * STEPS_PER_WAIT).map(|step| {
            ripe += step.checked_sub(STEPS_PER_WAIT).map_or(0.0, |then| rate * shape(then) * tick);
            let reclaimed = f64::min(ripe, self.sweep_rate * tick);
            ripe -= reclaimed;
            held = f64::max(held + rate * shape(step) * tick - reclaimed, 0.0);
            ((step + 1) as f64 * tick, held)
        });
        Flow { name, rate, backlog: backlog.collect() }
    }
}

impl Flow {
    /// The most bytes held.
    pub fn peak(&self) -> f64 {
        self.backlog.iter().map(|(_, bytes)| *bytes).fold(0.0, f64::max)
    }

    /// The bytes held, averaged over time.
    pub fn mean(&self) -> f64 {
        self.backlog.iter().map(|(_, bytes)| bytes).sum::<f64>() / self.backlog.len() as f64
    }
}

impl HeapCost {
    /// `r`: the bytes freed in a second, on average.
    pub fn free_rate(&self) -> f64 {
        ratio(self.freed_bytes as f64, self.seconds)
    }

    /// The `W` that would explain the mean quarantine.
    pub fn implied_wait(&self) -> f64 {
        ratio(self.mean_quarantine_bytes as f64, self.free_rate())
    }

    /// `bytes` as a fraction of the program's own peak.
    pub fn share(&self, bytes: u64) -> f64 {
        ratio(bytes as f64, self.peak_live_bytes as f64)
    }
}

fn ratio(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { part / whole } else { 0.0 }
}

/// A number to at most six significant digits, with no exponent and no trailing zeros.
fn plain(number: f64) -> String {
    let rounded: f64 = format!("{number:.5e}").parse().unwrap_or(number);
    rounded.to_string()
}

//! The model as tables for people, and as CSV.

use std::fmt::Write;

use super::{GRANULES, Model, SCALES, plain, tag_ratio};
use crate::HeapCost;

const MB: f64 = 1e6;
const MS: f64 = 1e-3;

/// The predictions, and beside them each process's measurements.
pub fn text(model: &Model) -> String {
    let row = |first: &str, cells: &[String]| {
        cells.iter().fold(format!("  {first:<30}"), |line, cell| line + &format!("{cell:>11}")) + "\n"
    };
    let mut text = "Raw tag ratio, 1/(8g), for one bit per g bytes (predicted)\n".to_owned();
    text += &row("g (bytes)", &GRANULES.map(|granule| granule.to_string()));
    text += &row("ratio (%)", &GRANULES.map(|granule| plain(100.0 * tag_ratio(granule))));

    text += "\nSteady quarantine, r x W, in MB (predicted)\n";
    text += &row("r (MB/s) \\ W (ms)", &SCALES.map(|scale| plain(scale * model.wait / MS)));
    for rate in SCALES.map(|scale| scale * model.rate) {
        text += &row(&plain(rate / MB), &SCALES.map(|scale| plain(rate * scale * model.wait / MB)));
    }

    let (wait, sweep) = (plain(model.wait / MS), plain(model.sweep_rate / MB));
    let _ = writeln!(text, "\nQuarantine in MB, with W = {wait} ms and a sweep that reclaims {sweep} MB/s (simulated)");
    text += &row("flow", &["r (MB/s)", "r x W", "mean", "peak", "at end"].map(str::to_owned));
    for flow in model.flows() {
        let last = flow.backlog.last().map_or(0.0, |(_, bytes)| *bytes);
        let figures = [flow.rate, flow.rate * model.wait, flow.mean(), flow.peak(), last];
        text += &row(flow.name, &figures.map(|bytes| format!("{:.2}", bytes / MB)));
    }
    text += "  Bursts peak far above r x W. When frees outrun the sweep there is no steady state: the backlog only grows.\n  \
             capsan bounds its own instead, by making the allocation wait while it sweeps.\n";

    if model.measured.is_empty() {
        return text + "\nTo set a real run beside these: capsan --json run.json ./app && capsan model run.json\n";
    }
    text += "\nMeasured, by process\n";
    let columns: Vec<_> = model.measured.iter().map(|cost| measurements(cost, model)).collect();
    for (index, (name, _, unit)) in columns[0].iter().enumerate() {
        let cells: Vec<_> = columns.iter().map(|column| plain((column[index].1 * 1e3).round() / 1e3)).collect();
        text += &row(&if unit.is_empty() { (*name).to_owned() } else { format!("{name} ({unit})") }, &cells);
    }
    text
}

/// Every figure, one to a row.
pub fn csv(model: &Model) -> String {
    let mut csv = "source,quantity,series,x,x_unit,value,unit\n".to_owned();
    let mut add = |source: &str, quantity: &str, series: &str, x: Option<(f64, &str)>, value: f64, unit: &str| {
        let (x, x_unit) = x.map(|(x, unit)| (plain(x), unit)).unwrap_or_default();
        let _ = writeln!(csv, "{source},{quantity},{series},{x},{x_unit},{},{unit}", plain(value));
    };
    for granule in GRANULES {
        add("predicted", "tag ratio", "", Some((granule.into(), "bytes")), 100.0 * tag_ratio(granule), "%");
    }
    for wait in SCALES.map(|scale| scale * model.wait) {
        let series = format!("W = {} ms", plain(wait / MS));
        for rate in SCALES.map(|scale| scale * model.rate) {
            add("predicted", "steady quarantine", &series, Some((rate / MB, "MB/s")), rate * wait / MB, "MB");
        }
    }
    for flow in model.flows() {
        for (time, bytes) in flow.backlog {
            // Rounding to whole bytes drops the crumbs that floating point leaves in an empty quarantine.
            add("simulated", "quarantine", flow.name, Some((time / MS, "ms")), bytes.round() / MB, "MB");
        }
    }
    for (index, cost) in model.measured.iter().enumerate() {
        for (name, value, unit) in measurements(cost, model) {
            add("measured", name, &format!("process {}", index + 1), None, value, unit);
        }
    }
    csv
}

fn measurements(cost: &HeapCost, model: &Model) -> [(&'static str, f64, &'static str); 17] {
    let megabytes = |bytes: u64| bytes as f64 / MB;
    [
        ("run time", cost.seconds, "s"),
        ("allocations", cost.allocations as f64, ""),
        ("peak live memory", megabytes(cost.peak_live_bytes), "MB"),
        ("metadata", megabytes(cost.metadata_bytes), "MB"),
        ("metadata ratio", 100.0 * cost.share(cost.metadata_bytes), "%"),
        ("padding", megabytes(cost.padding_bytes), "MB"),
        ("padding ratio", 100.0 * cost.share(cost.padding_bytes), "%"),
        ("free rate r", cost.free_rate() / MB, "MB/s"),
        ("r x W at the model's W", cost.free_rate() * model.wait / MB, "MB"),
        ("mean quarantine", megabytes(cost.mean_quarantine_bytes), "MB"),
        ("peak quarantine", megabytes(cost.peak_quarantine_bytes), "MB"),
        ("implied W", cost.implied_wait() / MS, "ms"),
        ("sweeps", cost.sweeps as f64, ""),
        ("all sweep pauses", cost.sweep_seconds / MS, "ms"),
        ("longest sweep pause", cost.longest_sweep_seconds / MS, "ms"),
        ("mean allocation", cost.mean_allocation_seconds * 1e6, "us"),
        ("longest allocation", cost.longest_allocation_seconds * 1e6, "us"),
    ]
}

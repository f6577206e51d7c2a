//! Tests of the report crate. `data/` holds files in the first release's formats: they are never edited, since every
//! later release must read them whole.

mod fuzz;
mod merging;
mod model;
mod names;
mod rendering;
mod suppressions;

use capsan_report::Report;
use capsan_report::render::Style;

const REPORT: &str = include_str!("../data/schema-1.json");
const TOML: &str = include_str!("../data/suppressions.toml");
const XML: &str = include_str!("../data/suppressions.xml");

/// A report with every kind of finding, warning and caveat.
fn sample() -> Report {
    Report::from_json(REPORT).unwrap()
}

fn style() -> Style {
    Style { color: false, base: Some("/src".to_owned()) }
}

//! The model as one SVG of three charts.

use std::fmt::Write;

use super::{GRANULES, Model, SCALES, plain, tag_ratio};

const COLORS: [&str; 6] = ["#2462c4", "#17753a", "#8a5a00", "#7a3fb0", "#c3202c", "#1c2128"];
/// The colours from here on are for measurements.
const MEASURED: usize = 4;
const PANEL_WIDTH: f64 = 400.0;
/// The plotting area within a panel.
const LEFT: f64 = 70.0;
const TOP: f64 = 44.0;
const WIDTH: f64 = 305.0;
const HEIGHT: f64 = 220.0;

struct Chart {
    title: &'static str,
    labels: [&'static str; 2],
    logarithmic: bool,
    series: Vec<Series>,
}

struct Series {
    name: String,
    color: usize,
    mark: Mark,
    points: Vec<(f64, f64)>,
}

#[derive(PartialEq)]
enum Mark {
    Line,
    Dashes,
    Dots,
}

/// An axis from one round number to another.
struct Axis {
    ticks: Vec<f64>,
    logarithmic: bool,
}

/// Tag ratio by granule, steady quarantine by rate, and the simulated flows, with measurements where they fit.
pub fn svg(model: &Model) -> String {
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {0} 372" width="{0}" font-family="sans-serif" font-size="12" fill="#1c2128">
<rect width="100%" height="100%" fill="#fff"/>
"##,
        3.0 * PANEL_WIDTH
    );
    for (index, chart) in [tags(model), steady(model), flows(model)].iter().enumerate() {
        let _ = writeln!(svg, r#"<g transform="translate({})">{}</g>"#, index as f64 * PANEL_WIDTH, chart.draw());
    }
    svg + "</svg>\n"
}

fn tags(model: &Model) -> Chart {
    let granules = GRANULES.map(f64::from);
    let points = GRANULES.map(|granule| (granule.into(), 100.0 * tag_ratio(granule))).into();
    let mut series = vec![Series { name: "1/(8g)".to_owned(), color: 0, mark: Mark::Line, points }];
    if let Some(cost) = model.measured.iter().max_by_key(|cost| cost.peak_live_bytes) {
        for (index, (name, bytes)) in
            [("metadata", cost.metadata_bytes), ("padding", cost.padding_bytes)].into_iter().enumerate()
        {
            let points = granules.map(|granule| (granule, 100.0 * cost.share(bytes))).into();
            series.push(Series {
                name: format!("measured {name}"),
                color: MEASURED + index,
                mark: Mark::Dashes,
                points,
            });
        }
    }
    Chart { title: "Raw tag ratio (predicted)", labels: ["granule g (bytes)", "% of data"], logarithmic: true, series }
}

fn steady(model: &Model) -> Chart {
    let line = |(color, wait): (usize, f64)| {
        let points = SCALES.map(|scale| scale * model.rate / 1e6).map(|rate| (rate, rate * wait)).into();
        Series { name: format!("W = {} ms", plain(wait * 1e3)), color, mark: Mark::Line, points }
    };
    let mut series: Vec<_> = SCALES.map(|scale| scale * model.wait).into_iter().enumerate().map(line).collect();
    for (index, name) in ["measured peak", "measured mean"].into_iter().enumerate() {
        let points = model.measured.iter().map(|cost| {
            (cost.free_rate() / 1e6, [cost.peak_quarantine_bytes, cost.mean_quarantine_bytes][index] as f64 / 1e6)
        });
        series.push(Series {
            name: name.to_owned(),
            color: MEASURED + index,
            mark: Mark::Dots,
            points: points.collect(),
        });
    }
    let labels = ["free rate r (MB/s)", "quarantine (MB)"];
    Chart { title: "Steady quarantine, r x W (predicted)", labels, logarithmic: true, series }
}

fn flows(model: &Model) -> Chart {
    let series = model.flows().into_iter().enumerate().map(|(color, flow)| Series {
        name: format!("{}, {} MB/s", flow.name, plain(flow.rate / 1e6)),
        color,
        mark: Mark::Line,
        points: flow.backlog.iter().map(|(time, bytes)| (time * 1e3, bytes / 1e6)).collect(),
    });
    let labels = ["time (ms)", "quarantine (MB)"];
    Chart { title: "Bursts and overload (simulated)", labels, logarithmic: false, series: series.collect() }
}

impl Chart {
    fn draw(&self) -> String {
        let drawable = |(x, y): &(f64, f64)| (x + y).is_finite() && (!self.logarithmic || x.min(*y) > 0.0);
        let all = || self.series.iter().flat_map(|series| series.points.iter().copied().filter(drawable));
        let across = Axis::new(all().map(|(x, _)| x), self.logarithmic);
        let up = Axis::new(all().map(|(_, y)| y), self.logarithmic);
        let (x_of, y_of) = (|x| LEFT + WIDTH * across.fraction(x), |y| TOP + HEIGHT * (1.0 - up.fraction(y)));
        let (middle, bottom) = (LEFT + WIDTH / 2.0, TOP + HEIGHT);

        let mut svg = String::new();
        let mut text = |x: f64, y: f64, style: &str, words: &str| {
            let _ = write!(svg, r#"<text x="{x:.1}" y="{y:.1}" {style}>{words}</text>"#);
        };
        let centred = r#"text-anchor="middle""#;
        text(middle, 24.0, r#"text-anchor="middle" font-size="14" font-weight="bold""#, self.title);
        text(middle, bottom + 34.0, centred, self.labels[0]);
        text(-(TOP + HEIGHT / 2.0), 14.0, r#"text-anchor="middle" transform="rotate(-90)""#, self.labels[1]);
        across.ticks.iter().for_each(|tick| text(x_of(*tick), bottom + 16.0, centred, &plain(*tick)));
        up.ticks.iter().for_each(|tick| text(LEFT - 6.0, y_of(*tick) + 4.0, r#"text-anchor="end""#, &plain(*tick)));
        let verticals = across.ticks.iter().map(|tick| format!("M{:.1} {TOP}v{HEIGHT}", x_of(*tick)));
        let grid: String =
            verticals.chain(up.ticks.iter().map(|tick| format!("M{LEFT} {:.1}h{WIDTH}", y_of(*tick)))).collect();
        let _ = write!(svg, r##"<path d="{grid}" stroke="#d5dae0"/>"##);

        for (index, series) in self.series.iter().filter(|series| series.points.iter().any(drawable)).enumerate() {
            let color = COLORS[series.color];
            let points = series.points.iter().filter(|point| drawable(point)).map(|(x, y)| (x_of(*x), y_of(*y)));
            if series.mark == Mark::Dots {
                svg.extend(points.map(|(x, y)| format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="4" fill="{color}"/>"#)));
            } else {
                let points: String = points.map(|(x, y)| format!("{x:.1},{y:.1} ")).collect();
                let dashes = if series.mark == Mark::Dashes { "6 4" } else { "none" };
                let _ = write!(
                    svg,
                    r#"<polyline points="{points}" fill="none" stroke="{color}" stroke-width="2" stroke-dasharray="{dashes}"/>"#
                );
            }
            let (x, y) = (LEFT + 160.0 * (index % 2) as f64, bottom + 58.0 + 17.0 * (index / 2) as f64);
            let _ = write!(svg, r#"<text x="{x}" y="{y}" fill="{color}">● {}</text>"#, series.name);
        }
        svg
    }
}

impl Axis {
    fn new(values: impl Iterator<Item = f64>, logarithmic: bool) -> Self {
        let (least, most) = values.fold((f64::MAX, f64::MIN_POSITIVE), |(a, b), value| (a.min(value), b.max(value)));
        let ticks = if logarithmic {
            let first = (least.min(most).log10() + 1e-9).floor() as i32;
            let last = ((most.log10() - 1e-9).ceil() as i32).max(first + 1);
            let stride = (last - first + 7) / 8;
            (first..last + stride).step_by(stride as usize).map(|power| 10_f64.powi(power)).collect()
        } else {
            let decade = 10_f64.powf((most / 5.0).log10().floor());
            let step = [1.0, 2.0, 5.0].map(|lead| lead * decade).into_iter().find(|step| most / step <= 6.0);
            let step = step.unwrap_or(10.0 * decade);
            (0..=((most / step - 1e-9).ceil() as u32).clamp(1, 6)).map(|index| f64::from(index) * step).collect()
        };
        Self { ticks, logarithmic }
    }

    /// How far along the axis `value` lies.
    fn fraction(&self, value: f64) -> f64 {
        let place = |value: f64| if self.logarithmic { value.ln() } else { value };
        let (start, end) = (place(self.ticks[0]), place(self.ticks[self.ticks.len() - 1]));
        (place(value) - start) / (end - start)
    }
}

use capsan_report::model::{self, Model};

use crate::sample;

fn usual() -> Model {
    Model { rate: 100e6, wait: 0.01, sweep_rate: 200e6, measured: sample().heaps }
}

#[test]
fn the_formulas_give_their_textbook_values() {
    let csv = model::csv(&usual());
    assert!(csv.contains("predicted,tag ratio,,16,bytes,0.78125,%\n"));
    assert!(csv.contains("predicted,steady quarantine,W = 10 ms,100,MB/s,1,MB\n"));
    assert!(csv.contains("measured,r x W at the model's W,process 1,,,5,MB\n"));
    assert!(csv.lines().all(|line| line.split(',').count() == 7));
    insta::assert_snapshot!("model", model::text(&usual()));
}

#[test]
fn only_a_steady_flow_holds_r_times_w() {
    let [steady, burst, overload] = usual().flows();
    assert!((steady.peak() - 1e6).abs() < 1.0);
    assert_eq!(burst.rate, steady.rate);
    assert!((burst.peak() - 20e6).abs() < 1.0);
    assert!(overload.backlog.is_sorted_by(|earlier, later| earlier.1 < later.1));
}

#[test]
fn the_chart_is_well_formed_with_or_without_measurements() {
    for measured in [sample().heaps, Vec::new(), vec![Default::default()]] {
        let svg = model::svg(&Model { measured, ..usual() });
        roxmltree::Document::parse(&svg).unwrap();
        assert!(!svg.contains("NaN") && !svg.contains("inf"), "{svg}");
    }
}

//! Feeds events and a correction to the dataflow, and prints what each step changes.
//!
//! Run it with `cargo run -p clicktally-dataflow --example changes`.

use std::error::Error;
use std::sync::Arc;

use clicktally_dataflow::{
    Action, By, Correction, Dataflow, Dimension, Event, Id, Input, Key, Kind, Options, Query, Records,
};

/// A larger answer is an error, and is never cut short.
const MAX_ROWS: usize = 100;

fn main() -> Result<(), Box<dyn Error>> {
    steps()?.iter().for_each(|change| println!("{change}"));
    Ok(())
}

fn steps() -> Result<Vec<String>, Box<dyn Error>> {
    let clicks = |clicks: &[(&str, &str, i64)]| {
        let mut records = Records::default();
        clicks
            .iter()
            .try_for_each(|&(id, ad, ts_ms)| records.push(&Event::click(Id::Text(id), ad, ts_ms)))?;
        Ok::<_, Box<dyn Error>>(Input { events: vec![records], ..Input::default() })
    };
    let void = Arc::new(Correction {
        actions: vec![(Key::new(Kind::Click, Id::Text("c1"))?, Action::Void)],
        ..Correction::default()
    });
    let inputs = [
        clicks(&[("c1", "shoes", 1000), ("c2", "shoes", 2000)])?,
        // A retry changes nothing. An earlier copy wins, and moves its click.
        clicks(&[("c1", "shoes", 1000), ("c2", "tents", 1500)])?,
        // A correction has a number, by which it is reverted; the higher number prevails.
        Input { applied: vec![(1, Arc::clone(&void))], ..Input::default() },
        Input { reverted: vec![(1, void)], ..Input::default() },
    ];

    let (mut dataflow, mut changes) =
        (Dataflow::start(Options { workers: 2, ..Options::default() })?, Vec::new());
    let by_ad = Query { by: vec![By::Dimension(Dimension::AdId)], ..Query::default() };
    for (step, input) in (1..).zip(inputs) {
        // `counts`, beside `changes`, has the sums so far. Both can be kept, and read on any thread.
        let table = dataflow.step(input)?.changes.table(&by_ad, MAX_ROWS)?;
        changes.extend(
            table.rows().map(|row| format!("step {step}: {} {:+}", row.labels.first(), row.metrics.clicks)),
        );
    }
    Ok(changes)
}

#[test]
fn each_step_gives_its_changes() {
    let expected =
        ["step 1: shoes +2", "step 2: shoes -1", "step 2: tents +1", "step 3: shoes -1", "step 4: shoes +1"];
    assert_eq!(steps().unwrap(), expected);
}

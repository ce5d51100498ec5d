//! `bench peers`: times DuckDB, dbsp and Flink on one file, and Kafka Streams on one topic, each beside clicktally.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::SystemTime;

use serde_json::{Value, json};

use super::stats::aggregate;
use super::table::table;
use crate::bench::aggregate::{hash, write_workload};
use crate::bench::options::{Bench, BenchError};
use crate::bench::process::{Cost, measure, measure_with};
use crate::bench::{duckdb, kafka_streams};
use crate::workload::Workload;

const FLINK: &str = include_str!("../../../flink/flink.py");

pub(in crate::bench) fn run(
    bench: &Bench,
    clicktally: &Path,
    scratch: &Path,
    out: &mut dyn Write,
) -> Result<(), BenchError> {
    let (workload, input) =
        (Workload { clicks: bench.rows(), ..Workload::default() }, scratch.join("standard.jsonl"));
    write_workload(&workload, &input)?;
    writeln!(
        out,
        "{} rows from a file, with equal output.\n\n{}",
        workload.clicks,
        table(&from_file(bench, clicktally, &input, scratch)?)
    )?;
    match kafka_streams::compare(bench, clicktally, &workload, &scratch.join("counts.csv"), scratch) {
        Err(BenchError::Io(error)) if error.kind() == io::ErrorKind::NotFound => {
            Ok(writeln!(out, "Kafka Streams needs Java and Maven.")?)
        }
        seconds => {
            let [ours, theirs] = seconds?;
            Ok(writeln!(
                out,
                "From one topic, with equal output: `serve` {ours:.1} s, Kafka Streams {theirs:.1} s, {:.1} times as long.",
                theirs / ours
            )?)
        }
    }
}

/// Times each system on the same file, and checks that all write the same CSV. A system that is not installed is listed
/// as such.
pub(super) fn from_file(
    bench: &Bench,
    clicktally: &Path,
    input: &Path,
    scratch: &Path,
) -> Result<Vec<Value>, BenchError> {
    let (theirs, workers) = (scratch.join("peer.csv"), bench.workers.to_string());
    let has = |module: &str| {
        Command::new(&bench.python)
            .args(["-c", &format!("import {module}")])
            .output()
            .is_ok_and(|it| it.status.success())
    };
    let mut costs = [
        ("clicktally", true),
        ("DuckDB", has("duckdb")),
        ("dbsp", bench.dbsp.is_some()),
        ("Flink", has("pyflink")),
    ]
    .map(|(name, is_there)| (name, is_there, Vec::new()));
    for run in 0..bench.runs {
        for (name, _, costs) in costs.iter_mut().filter(|(_, is_there, _)| *is_there) {
            let (mut ours, _, output) = aggregate(clicktally, input, bench.workers, scratch);
            costs.push(match (*name, &bench.dbsp) {
                ("clicktally", _) => measure(name, ours.stdout(File::create(&output)?))?,
                ("DuckDB", _) => measure(name, &mut duckdb::count(bench, duckdb::JSON, input, &theirs))?,
                ("dbsp", Some(dbsp)) => measure(
                    name,
                    Command::new(dbsp).arg(input).args([&workers, "100000"]).stdout(File::create(&theirs)?),
                )?,
                // Flink takes minutes, so it runs only once.
                _ if run > 0 => continue,
                _ => flink(
                    Command::new(&bench.python)
                        .args(["-c", FLINK, "bench"])
                        .arg(input)
                        .arg(&workers)
                        .stdout(File::create(&theirs)?),
                )?,
            });
            if *name != "clicktally" && hash(&output)? != hash(&theirs)? {
                return Err(BenchError::Differ(format!("clicktally and {name} wrote different CSV")));
            }
        }
    }
    let seconds = |costs: &Vec<Cost>| (!costs.is_empty()).then(|| Cost::typical(costs.clone()).seconds);
    let ours = seconds(&costs[0].2).unwrap_or(f64::NAN);
    let row = |(name, _, costs): &(&str, bool, Vec<Cost>)| {
        let figure = |of: &dyn Fn(f64) -> f64| {
            seconds(costs).map_or("not installed".into(), |it| Value::from((of(it) * 100.0).round() / 100.0))
        };
        json!({"system": name, "seconds": figure(&|it| it), "times_ours": figure(&|it| it / ours)})
    };
    Ok(costs.iter().map(row).collect())
}

/// Measures Flink up to the end of its job. Summing the changelog afterwards, in Python, is not Flink's work.
fn flink(command: &mut Command) -> Result<Cost, BenchError> {
    let start = SystemTime::UNIX_EPOCH.elapsed().map_err(io::Error::other)?.as_secs_f64();
    let (cost, stderr) = measure_with("Flink", command.stdin(Stdio::null()))?;
    let done = stderr.lines().find_map(|line| line.strip_prefix("done ")?.parse::<f64>().ok());
    Ok(Cost { seconds: done.map_or(cost.seconds, |done| done - start), ..cost })
}

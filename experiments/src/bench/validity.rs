//! `bench validity`: measures the cost of the validity rules by running `aggregate` with all of them and with none.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use super::aggregate::write_workload;
use super::options::{Bench, BenchError};
use super::process::{Cost, measure};
use crate::workload::Workload;

pub(super) fn run(
    bench: &Bench,
    clicktally: &Path,
    scratch: &Path,
    out: &mut dyn Write,
) -> Result<(), BenchError> {
    let billed = Workload { clicks: bench.rows(), prices: true, agents: true, ..Workload::default() };
    // All clicks of this workload fall in one minute, and arrive in random time order.
    let flood = Workload {
        flood: 1.0,
        start: billed.start + 59_999,
        span: Some(Duration::ZERO),
        late: 1.0,
        lateness: Duration::from_secs(59),
        ..billed.clone()
    };
    let workloads = [
        (
            "prices, user agents and invalid traffic",
            Workload { farms: 0.02, bots: 0.015, doubles: 0.015, ..billed },
        ),
        ("one ip and user flood one ad's minute", Workload { clicks: bench.rows() / 10, ..flood.clone() }),
        ("the same, ten times as many", flood),
    ];
    writeln!(
        out,
        "{} workers, median of {} runs. `clicks` is the same with and without the rules.\n",
        bench.workers, bench.runs
    )?;
    writeln!(
        out,
        "| workload | rows | invalid | rules off | rules on | peak | throughput on/off |\n|---|--:|--:|--:|--:|--:|--:|"
    )?;
    let (input, output) = (scratch.join("clicks.jsonl"), scratch.join("counts.csv"));
    for (name, workload) in workloads {
        write_workload(&workload, &input)?;
        let (mut costs, mut totals) = ([Vec::new(), Vec::new()], [[0u64; 2]; 2]);
        for is_on in (0..bench.runs).flat_map(|_| [false, true]) {
            let mut command = Command::new(clicktally);
            command.arg("aggregate").arg(&input).args([
                "--metrics",
                "clicks,invalid_clicks,cost",
                "--workers",
                &bench.workers.to_string(),
            ]);
            costs[usize::from(is_on)].push(measure(
                "clicktally",
                command.args(is_on.then_some("--fraud")).stdout(File::create(&output)?),
            )?);
            let csv = fs::read_to_string(&output)?;
            let sum = |column| {
                csv.lines().filter_map(|line| line.split(',').nth(column)?.parse::<u64>().ok()).sum()
            };
            totals[usize::from(is_on)] = [sum(3), sum(4)];
        }
        let [[plain_clicks, _], [clicks, invalid]] = totals;
        if clicks != plain_clicks {
            return Err(BenchError::Differ(format!(
                "{clicks} clicks with the rules, and {plain_clicks} without"
            )));
        }
        let [off, on] = costs.map(Cost::typical);
        write!(out, "| {name} | {} | {:.1}% ", workload.clicks, invalid as f64 * 100.0 / clicks as f64)?;
        writeln!(
            out,
            "| {:.2} s | {:.2} s | {:.0} MB | {:.2} |",
            off.seconds,
            on.seconds,
            on.peak_mb,
            off.seconds / on.seconds
        )?;
    }
    Ok(())
}

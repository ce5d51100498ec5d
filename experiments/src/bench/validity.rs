//! `bench validity`: measures the cost of the validity rules by running `aggregate` with none, with all of them, and
//! with all of them in little memory.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use super::aggregate::write_workload;
use super::options::{Bench, BenchError, same};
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
        ("standard", Workload { clicks: bench.rows(), ..Workload::default() }),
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
        "| workload | rows | invalid | rules off | rules on | peak | on/off | on, in 512 MiB | peak | in 512 MiB/on |\n|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|"
    )?;
    let (input, output) = (scratch.join("clicks.jsonl"), scratch.join("counts.csv"));
    for (name, workload) in workloads {
        write_workload(&workload, &input)?;
        let modes: &[&[&str]] = &[&[], &["--fraud"], &["--fraud", "--memory", "512MiB"]];
        // A flood within a budget is a case of `bench limits`.
        let modes = &modes[..if workload.flood > 0.0 { 2 } else { 3 }];
        let (mut costs, mut totals) = ([(); 3].map(|()| Vec::new()), [[0u64; 2]; 3]);
        for (mode, flags) in (0..bench.runs).flat_map(|_| modes.iter().enumerate()) {
            let mut command = Command::new(clicktally);
            command.arg("aggregate").arg(&input).args(["--metrics", "clicks,invalid_clicks,cost"]);
            command.args(["--workers", &bench.workers.to_string()]).args(*flags);
            costs[mode].push(measure("clicktally", command.stdout(File::create(&output)?))?);
            let csv = fs::read_to_string(&output)?;
            let sum = |column| {
                csv.lines().filter_map(|line| line.split(',').nth(column)?.parse::<u64>().ok()).sum()
            };
            totals[mode] = [sum(3), sum(4)];
        }
        let [clicks, invalid] = totals[1];
        same("the clicks without the rules", totals[0][0], clicks)?;
        same("the clicks and invalid clicks in 512 MiB", totals[modes.len() - 1], totals[1])?;
        let [off, on, within] = costs;
        let (off, on) = (Cost::typical(off), Cost::typical(on));
        write!(out, "| {name} | {} | {:.1}% ", workload.clicks, invalid as f64 * 100.0 / clicks as f64)?;
        write!(
            out,
            "| {:.2} s | {:.2} s | {:.0} MB | {:.2} ",
            off.seconds,
            on.seconds,
            on.peak_mb,
            on.seconds / off.seconds
        )?;
        match (!within.is_empty()).then(|| Cost::typical(within)) {
            Some(Cost { seconds, peak_mb }) => {
                writeln!(out, "| {seconds:.2} s | {peak_mb:.0} MB | {:.2} |", seconds / on.seconds)?
            }
            None => writeln!(out, "| | | |")?,
        }
    }
    Ok(())
}

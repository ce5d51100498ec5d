//! `bench research`: runs the whole study. It compares clicktally with DuckDB, dbsp and Flink, sweeps epoch size,
//! workers, skew and state size, and times corrections against recomputing from scratch.

pub(super) mod peers;
mod plot;
mod stats;
mod table;

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use serde_json::{Value, json};

use self::stats::{aggregate, epoch_ms};
use self::table::table;
use super::aggregate::{hash, write_workload};
use super::options::{Bench, BenchError};
use super::process::{measure, measure_with};
use crate::workload::Workload;

pub(super) fn run(
    bench: &Bench,
    clicktally: &Path,
    scratch: &Path,
    out: &mut dyn Write,
) -> Result<(), BenchError> {
    fs::create_dir_all(&bench.out)?;
    let (standard, input) =
        (Workload { clicks: bench.rows(), ..Workload::default() }, scratch.join("standard.jsonl"));
    write_workload(&standard, &input)?;
    let mut results = json!({
        "version": env!("CARGO_PKG_VERSION"), "rows": standard.clicks, "workers": bench.workers, "runs": bench.runs,
    });
    let mut keep = |name: &str, rows: Vec<Value>| {
        writeln!(out, "\n{name}\n\n{}", table(&rows))?;
        plot::draw(name, &rows, &bench.out)?;
        results[name] = rows.into();
        fs::write(bench.out.join("results.json"), format!("{results:#}\n"))
    };
    keep("peers", peers::from_file(bench, clicktally, &input, scratch)?)?;

    let sweep = |input: &Path, rows: u64, workers: u16, epoch_size: u64| {
        let (mut command, stats, output) = aggregate(clicktally, input, workers, scratch);
        let cost = measure(
            "clicktally",
            command.args(["--epoch-size", &epoch_size.to_string()]).stdout(File::create(&output)?),
        )?;
        let mut times = epoch_ms(&stats)?;
        times.sort_by(f64::total_cmp);
        let [p50, p99] = [50, 99].map(|share| times.get(times.len() * share / 100).copied());
        let figures = json!({
            "rows_per_second": (rows as f64 / cost.seconds).round(), "epoch_p50_ms": p50, "epoch_p99_ms": p99,
            "peak_mb": cost.peak_mb.round(),
        });
        Ok::<_, BenchError>((figures, hash(&output)?))
    };
    let behind = |knob: &str, value: Value, figures: Value| -> Value {
        [(knob.to_owned(), value)]
            .into_iter()
            .chain(figures.as_object().cloned().unwrap_or_default())
            .collect()
    };
    let expected = hash(&scratch.join("counts.csv"))?;
    let same = |knob: &str, value: u64, workers, epoch_size| match sweep(
        &input,
        standard.clicks,
        workers,
        epoch_size,
    )? {
        (figures, hash) if hash == expected => Ok(behind(knob, value.into(), figures)),
        _ => Err(BenchError::Differ(format!("with {knob} {value}, the CSV is another"))),
    };
    let sizes = [1000, 10_000, 100_000, 1_000_000].map(|size| same("epoch_size", size, bench.workers, size));
    keep("epoch_size", sizes.into_iter().collect::<Result<_, _>>()?)?;
    let workers =
        (0..=bench.workers.ilog2() + 1).map(|power| same("workers", 1 << power, 1 << power, 100_000));
    keep("workers", workers.collect::<Result<_, _>>()?)?;
    let other = |knob: &str, value: Value, workload: Workload| {
        write_workload(&workload, &input)?;
        sweep(&input, workload.clicks, bench.workers, 100_000)
            .map(|(figures, _)| behind(knob, value, figures))
    };
    let skews = [0.0, 0.5, 1.0, 1.5, 2.0]
        .map(|skew| other("skew", skew.into(), Workload { skew, ..standard.clone() }));
    keep("skew", skews.into_iter().collect::<Result<_, _>>()?)?;
    let states = [standard.clicks / 5, standard.clicks, standard.clicks * 5]
        .map(|clicks| other("rows", clicks.into(), Workload { clicks, ..standard.clone() }));
    keep("state_size", states.into_iter().collect::<Result<_, _>>()?)?;

    let mut rows = Vec::new();
    for clicks in [standard.clicks / 5, standard.clicks * 2, standard.clicks * 20] {
        rows.push(corrections(
            bench,
            clicktally,
            &Workload { clicks, ..standard.clone() },
            standard.clicks / 5,
            scratch,
        )?);
    }
    keep("corrections", rows)?;
    Ok(writeln!(out, "The figures and their plots are in {}.", bench.out.display())?)
}

/// Counts a workload in memory, and then times corrections that void 1, 1,000 and about `most` clicks spread over it.
fn corrections(
    bench: &Bench,
    clicktally: &Path,
    workload: &Workload,
    most: u64,
    scratch: &Path,
) -> Result<Value, BenchError> {
    // The two small corrections are each timed as the median of this many. No click is voided twice.
    const SINGLES: usize = 5;
    let mut files = vec![String::from("click_id,diff\n"); 2 * SINGLES + 1];
    let (mut left, mut voided, stride) =
        (0, 0, (workload.clicks / (most + 1000 * SINGLES as u64)).max(1) as usize);
    let apart = (most as usize / 1100).max(SINGLES + 1);
    for (index, (id, _, _, ts_ms)) in workload.originals().enumerate() {
        let (turn, place) = (index / stride % apart, index / stride / apart);
        let file = match (index % stride, turn) {
            (1.., _) => {
                left += u64::from(ts_ms < workload.start + 60_000);
                continue;
            }
            (_, 0..SINGLES) if place == 0 => turn,
            (_, 0..SINGLES) if place <= 1000 => SINGLES + turn,
            _ => 2 * SINGLES,
        };
        voided += u64::from(file == 2 * SINGLES);
        files[file] += &format!("{id},-1\n");
    }
    let (mut command, stats, output) = aggregate(clicktally, Path::new("-"), bench.workers, scratch);
    for (index, rows) in files.iter().enumerate() {
        let path = scratch.join(format!("diff-{index}.csv"));
        fs::write(&path, rows)?;
        command.arg("--diff").arg(path);
    }
    // The input goes through a pipe, because the largest would take 17 GB as a file.
    let (reader, writer) = io::pipe()?;
    command
        .args(["--to", &(workload.start + 60_000).to_string()])
        .stdin(reader)
        .stdout(File::create(&output)?);
    std::thread::scope(|scope| {
        scope.spawn(|| workload.write(writer));
        let outcome = measure_with("clicktally", &mut command);
        drop(command);
        outcome
    })?;
    let counted: u64 = fs::read_to_string(&output)?
        .lines()
        .filter_map(|row| row.rsplit(',').next()?.parse::<u64>().ok())
        .sum();
    if counted != left {
        return Err(BenchError::Differ(format!(
            "after the voids the first minute has {counted} clicks, not {left}"
        )));
    }
    let mut times = epoch_ms(&stats)?;
    let mut voids = times.split_off(times.len().saturating_sub(files.len()));
    let medians: Vec<_> = voids
        .chunks_mut(SINGLES)
        .map(|times| *times.select_nth_unstable_by(times.len() / 2, f64::total_cmp).1)
        .collect();
    Ok(json!({
        "rows": workload.clicks, "recompute_ms": times.iter().sum::<f64>().round(), "void_1_ms": medians.first(),
        "void_1000_ms": medians.get(1), "void_many_ms": medians.get(2), "many": voided,
    }))
}

//! `bench aggregate`: compares `aggregate` with one DuckDB query. Both turn the same JSON lines into sorted CSV, and
//! their outputs must be equal byte for byte.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use super::duckdb;
use super::options::{Bench, BenchError};
use super::process::{Cost, measure};
use crate::workload::Workload;

struct Case {
    name: &'static str,
    workload: Workload,
    input: PathBuf,
    ours: Vec<Cost>,
    theirs: Vec<Cost>,
}

pub(super) fn run(
    bench: &Bench,
    clicktally: &Path,
    scratch: &Path,
    out: &mut dyn Write,
) -> Result<(), BenchError> {
    let version = duckdb::version(bench)?;

    let standard = Workload { clicks: bench.rows(), ..Workload::default() };
    let workloads = [
        ("standard", standard.clone()),
        // Ad 1 already gets 7% of the clicks from its popularity, so 25% more brings it to about 30%.
        ("one ad at 30%", Workload { hot: 0.25, ..standard.clone() }),
        ("a tenth of the clicks", Workload { clicks: bench.rows() / 10, ..standard }),
    ];
    let mut cases = Vec::new();
    for (index, (name, workload)) in workloads.into_iter().enumerate() {
        let input = scratch.join(format!("clicks-{index}.jsonl"));
        write_workload(&workload, &input)?;
        cases.push(Case { name, workload, input, ours: Vec::new(), theirs: Vec::new() });
    }

    let (ours, theirs) = (scratch.join("clicktally.csv"), scratch.join("duckdb.csv"));
    for _ in 0..bench.runs {
        for case in &mut cases {
            let mut aggregate = Command::new(clicktally);
            aggregate.arg("aggregate").arg(&case.input).args(["--workers", &bench.workers.to_string()]);
            case.ours.push(measure("clicktally", aggregate.stdout(File::create(&ours)?))?);
            case.theirs
                .push(measure("DuckDB", &mut duckdb::count(bench, duckdb::JSON, &case.input, &theirs))?);
            if hash(&ours)? != hash(&theirs)? {
                return Err(BenchError::Differ(format!(
                    "clicktally and DuckDB wrote different CSV for {}",
                    case.name
                )));
            }
        }
    }

    writeln!(
        out,
        "{} workers, DuckDB {}, median of {} runs. The outputs are equal, byte for byte.\n",
        bench.workers, version, bench.runs
    )?;
    writeln!(
        out,
        "| workload | rows | clicktally | rows/s | peak | DuckDB | peak | speed-up |\n|---|--:|--:|--:|--:|--:|--:|--:|"
    )?;
    for Case { name, workload: Workload { clicks, .. }, ours, theirs, .. } in cases {
        let (ours, theirs) = (Cost::typical(ours), Cost::typical(theirs));
        let (rate, ratio) = (clicks as f64 / ours.seconds / 1e6, theirs.seconds / ours.seconds);
        write!(out, "| {name} | {clicks} | {:.2} s | {rate:.2} M | {:.0} MB ", ours.seconds, ours.peak_mb)?;
        writeln!(out, "| {:.2} s | {:.0} MB | {ratio:.2}× |", theirs.seconds, theirs.peak_mb)?;
    }
    Ok(())
}

pub(super) fn write_workload(workload: &Workload, path: &Path) -> io::Result<()> {
    let file = File::create(path)?;
    workload.write(&file)?;
    // Sync the file, or the kernel would write it back during a timed run.
    file.sync_all()
}

pub(super) fn hash(path: &Path) -> io::Result<blake3::Hash> {
    Ok(blake3::Hasher::new().update_reader(File::open(path)?)?.finalize())
}

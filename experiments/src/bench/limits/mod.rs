//! `bench limits`: the heaviest requests that a server takes, and the costs that could grow with its age.

mod age;
mod clicks;
mod memory;
mod reads;

use std::io::Write;
use std::path::Path;

use clap::ValueEnum;

use super::options::{Bench, BenchError, Case};

pub(super) fn run(
    bench: &Bench,
    clicktally: &Path,
    scratch: &Path,
    out: &mut dyn Write,
) -> Result<(), BenchError> {
    writeln!(out, "| case | result |\n|---|---|")?;
    for case in if bench.case.is_empty() { Case::value_variants() } else { &bench.case } {
        let folder = tempfile::tempdir_in(scratch)?;
        let subject = memory::Subject { bench, clicktally, data: &folder.path().join("data") };
        let (name, result) = match case {
            Case::Block => subject.block(),
            Case::Diff => subject.diff(),
            Case::Flood => subject.flood(),
            Case::Subscribers => subject.subscribers(),
            Case::Unread => subject.unread(),
            Case::Gzip => subject.gzip(),
            Case::Reads => reads::run(bench, clicktally, folder.path()),
            Case::Years => age::years(bench, clicktally, folder.path()),
            Case::Checkpoint => age::checkpoint(folder.path()),
        }?;
        writeln!(out, "| {name} | {result} |")?;
    }
    Ok(())
}

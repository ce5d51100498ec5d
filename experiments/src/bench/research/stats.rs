//! Runs `aggregate` with `--stats`, and reads how long each epoch took.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Returns an `aggregate` command, the path of its stats file, and the path that the caller should send its output to.
pub(super) fn aggregate(
    clicktally: &Path,
    input: &Path,
    workers: u16,
    scratch: &Path,
) -> (Command, PathBuf, PathBuf) {
    let (mut command, stats) = (Command::new(clicktally), scratch.join("stats.jsonl"));
    command.arg("aggregate").arg(input).args(["--workers", &workers.to_string(), "--stats"]).arg(&stats);
    (command, stats, scratch.join("counts.csv"))
}

/// Returns each epoch's time in the dataflow, in milliseconds and in epoch order.
pub(super) fn epoch_ms(stats: &Path) -> io::Result<Vec<f64>> {
    let time = |line| {
        Ok(serde_json::from_str::<serde_json::Value>(line)?["micros"]
            .as_f64()
            .ok_or(io::ErrorKind::InvalidData)?
            / 1000.0)
    };
    std::fs::read_to_string(stats)?.lines().map(time).collect()
}

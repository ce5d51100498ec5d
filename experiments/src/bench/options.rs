//! The flags and the errors of `clicktally bench`.

use std::io;
use std::path::PathBuf;

/// A benchmark could not be run, or its results differ.
#[derive(Debug, thiserror::Error)]
pub enum BenchError {
    /// A file or a process could not be made.
    #[error("the benchmark could not run: {0}")]
    Io(#[from] io::Error),
    /// DuckDB is not installed.
    #[error(
        "{0} cannot import duckdb; run `{0} -m pip install duckdb`, or name another Python with --python"
    )]
    NoDuckDb(String),
    /// A contestant failed.
    #[error("{name} failed: {stderr}")]
    Failed {
        /// Which.
        name: String,
        /// What it said.
        stderr: String,
    },
    /// Two contestants disagree.
    #[error("the results differ: {0}")]
    Differ(String),
}

/// What to measure.
#[derive(Debug, Clone, clap::Args)]
pub struct Bench {
    /// What to measure
    #[arg(value_enum, default_value_t = Subject::Aggregate)]
    pub(super) subject: Subject,
    /// How long each of `serve`'s two loads lasts
    #[arg(long, default_value_t = 60, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=600))]
    pub(super) seconds: u64,
    /// Rows of the standard workload [default: 5000000; for `history`, 100000000]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(10..))]
    pub(super) clicks: Option<u64>,
    /// A server's --memory
    #[arg(long, default_value = "2GiB", value_name = "SIZE")]
    pub(super) memory: String,
    /// Workers, and DuckDB's threads
    #[arg(long, default_value_t = 2, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    pub(super) workers: u16,
    /// Runs of each contestant; the median is reported
    #[arg(long, default_value_t = 3, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    pub(super) runs: u16,
    /// A Python that has the package duckdb, and for `research` apache-flink
    #[arg(long, default_value = "python3", value_name = "PATH")]
    pub(super) python: PathBuf,
    /// For `research`: the program that experiments/dbsp builds
    #[arg(long, value_name = "PATH")]
    pub(super) dbsp: Option<PathBuf>,
    /// For `research`: the folder for results.json and the plots
    #[arg(long, default_value = "results", value_name = "DIR")]
    pub(super) out: PathBuf,
    /// Where the data is written, and deleted again [default: the system's temporary folder]
    #[arg(long, value_name = "DIR")]
    pub(super) scratch: Option<PathBuf>,
}

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
pub(super) enum Subject {
    /// Files in and CSV out, beside DuckDB
    Aggregate,
    /// `aggregate` with every validity rule on, beside the same with none
    Validity,
    /// Durable ingest and live queries over HTTP on loopback, beside a server that only writes and syncs
    Serve,
    /// A server with 30 days of clicks that do not fit in its memory: ingest, restart, reads and a correction
    History,
    /// Ingest by two processes of one worker, beside one process of two
    Cluster,
    /// Catching up on a topic of librdkafka's mock cluster, beside a bare consumer
    Kafka,
    /// Beside DuckDB, dbsp and Flink; by epoch size, workers, skew and state size; corrections against recomputing
    Research,
}

impl Bench {
    pub(super) fn rows(&self) -> u64 {
        self.clicks.unwrap_or(5_000_000)
    }
}

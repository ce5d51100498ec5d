//! The flags and the errors of `clicktally bench`.

use std::io;
use std::path::PathBuf;

/// A benchmark could not be run, or its results differ.
#[derive(Debug, thiserror::Error)]
pub enum BenchError {
    /// An operation on a file, a process or a connection failed.
    #[error("the benchmark could not run: {0}")]
    Io(#[from] io::Error),
    /// DuckDB is not installed.
    #[error(
        "{0} cannot import duckdb; run `{0} -m pip install duckdb`, or name another Python with --python"
    )]
    NoDuckDb(String),
    /// One of the measured programs failed.
    #[error("{name} failed: {stderr}")]
    Failed {
        /// The program's name.
        name: String,
        /// The program's output on stderr.
        stderr: String,
    },
    /// A result differs from the other program's, or from the expected value.
    #[error("the results differ: {0}")]
    Differ(String),
}

/// The flags of `clicktally bench`.
#[derive(Debug, Clone, clap::Args)]
pub struct Bench {
    /// What to measure
    #[arg(value_enum, default_value_t = Subject::Aggregate)]
    pub(super) subject: Subject,
    /// How many seconds each of `serve`'s two loads lasts
    #[arg(long, default_value_t = 60, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=600))]
    pub(super) seconds: u64,
    /// Rows of the standard workload [default: 5000000; for `history`, `catalog` and `resize`, 100000000; for `limits`, 20000000]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(10..))]
    pub(super) clicks: Option<u64>,
    /// The --memory to start each server with
    #[arg(long, default_value = "2GiB", value_name = "SIZE")]
    pub(super) memory: String,
    /// For `limits`: run only these cases [default: all]
    #[arg(long, value_enum, value_delimiter = ',')]
    pub(super) case: Vec<Case>,
    /// Number of workers, and of DuckDB's threads
    #[arg(long, default_value_t = 2, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    pub(super) workers: u16,
    /// Runs of each program; the median is reported
    #[arg(long, default_value_t = 3, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    pub(super) runs: u16,
    /// A Python interpreter with the package duckdb, and for `peers` and `research` also apache-flink
    #[arg(long, default_value = "python3", value_name = "PATH")]
    pub(super) python: PathBuf,
    /// For `peers` and `research`: the program that experiments/dbsp builds
    #[arg(long, value_name = "PATH")]
    pub(super) dbsp: Option<PathBuf>,
    /// For `research`: the folder for results.json and the plots
    #[arg(long, default_value = "results", value_name = "DIR")]
    pub(super) out: PathBuf,
    /// The folder for temporary data, which is deleted afterwards [default: the system's temporary folder]
    #[arg(long, value_name = "DIR")]
    pub(super) scratch: Option<PathBuf>,
}

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
pub(super) enum Subject {
    /// Files in and CSV out, compared with DuckDB
    Aggregate,
    /// `aggregate` on each input format, compared with DuckDB, and the time that a row takes in each stage
    Formats,
    /// `aggregate` with every validity rule on, compared with all rules off
    Validity,
    /// Durable ingest and live queries over HTTP on loopback, compared with a server that only writes and syncs
    Serve,
    /// A server with 30 days of clicks that do not fit in its memory: ingest, restart, reads and a correction
    History,
    /// A catalog of a million ads and three declared dimensions: what they cost ingest, and repricing a month
    Catalog,
    /// Ingest by two processes with one worker each, compared with one process with two
    Cluster,
    /// Ingest with a shared log, compared with a local one; needs an S3 server in AWS_ENDPOINT, with the bucket `bench`
    SharedLog,
    /// A new standby, and a cluster that grows, compared with a replay; needs the same S3 server
    Resize,
    /// Signed links at 20,000 a second and as fast as they go, compared with the server's cheapest route
    Links,
    /// The fraud model on generated farms: its precision and recall, and its speed in a file and in a server
    Model,
    /// Catching up on JSON and Avro topics of Apache Kafka, which needs Java and Maven, compared with a bare consumer
    Kafka,
    /// The heaviest requests: the memory that each takes under --memory 512MiB, and what they and age cost ingest
    Limits,
    /// DuckDB, dbsp and Flink on one file, and Kafka Streams on one topic, with equal output
    Peers,
    /// The whole study: DuckDB, dbsp and Flink; sweeps of epoch size, workers, skew and state size; and corrections
    /// compared with recomputing
    Research,
}

/// One part of `bench limits`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Case {
    Block,
    Diff,
    Flood,
    Subscribers,
    Unread,
    Gzip,
    Reads,
    Years,
    Checkpoint,
}

impl Bench {
    pub(super) fn rows(&self) -> u64 {
        self.clicks.unwrap_or(5_000_000)
    }
}

/// Fails unless a result is the expected one.
pub(super) fn same<T: PartialEq + std::fmt::Debug>(
    what: &str,
    got: T,
    expected: T,
) -> Result<(), BenchError> {
    if got == expected {
        Ok(())
    } else {
        Err(BenchError::Differ(format!("{what} is {got:?}, not {expected:?}")))
    }
}

pub(super) fn number(value: &serde_json::Value) -> u64 {
    value.as_u64().unwrap_or(0)
}

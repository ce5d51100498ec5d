//! The result and error types of every command, their exit codes, and messages on stderr.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clicktally_app::AgainstError;
use clicktally_connectors::{BadFlag, BadQuery, ClientError, Problem, ReadError};
use clicktally_dataflow::{DataflowError, QueryError};
use clicktally_engine::service::Refusal;
#[cfg(feature = "bench")]
use clicktally_experiments::bench::BenchError;
use clicktally_serve::{BadAccess, ServeError};

pub(crate) const EXIT_CODES: &str =
    "Exit codes: 0 done; 1 failed; 2 wrong usage; 3 finished, but rows were rejected or differences remain.";

pub(crate) type Outcome = Result<Finished, Error>;

/// How a command that ran to its end went: exit code 0 or 3.
#[derive(PartialEq, Eq)]
pub(crate) enum Finished {
    Clean,
    /// Rows were rejected, or differences remain.
    WithFindings,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("{0}")]
    Usage(String),

    #[error("{0}")]
    Against(#[from] AgainstError),
    #[error("{0}")]
    Flag(#[from] BadFlag),
    #[error("--{0}")]
    Question(#[from] BadQuery),
    #[error("{0}")]
    Read(#[from] ReadError),
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error("cannot write the results: {0}")]
    Stdout(#[from] io::Error),
    #[error("{0}")]
    Correction(#[from] Refusal),
    #[error("{0}")]
    Unanswered(#[from] QueryError),
    #[error("the costs are in {}, which cannot be added up; add currency to --by, or give --filter currency={}", .0.0.join(" and "), .0.0[0])]
    Currencies(#[from] clicktally_engine::MixedCurrency),
    #[error("{0}")]
    Open(#[from] clicktally_engine::service::OpenError),
    #[error("the archive: {0}")]
    Archive(#[from] clicktally_engine::ArchiveError),
    #[error("{0} does not fit in --memory; give it more")]
    Memory(&'static str),
    #[error("unique_users is counted over at most {0} clicks; ask for a shorter range or a filter")]
    TooManyClicks(usize),
    #[error(
        "{0} event(s) have a price and no pricing, so they cost nothing; say what it is paid for with --set pricing=cpc (or cpm, cpa)"
    )]
    Unpriced(u64),
    #[error("{0}")]
    Stopped(#[from] DataflowError),
    #[cfg(feature = "bench")]
    #[error("{0}")]
    Bench(#[from] BenchError),
    #[error("{0}")]
    Score(#[from] clicktally_experiments::ScoreError),
    #[error("{0}")]
    Adapter(#[from] clicktally_experiments::AdapterError),
    #[error("{0}")]
    Training(#[from] clicktally_fraud::TrainingError),
    #[error("{0}")]
    Access(#[from] BadAccess),
    #[error("{0}")]
    Serve(#[from] ServeError),
    #[error("{0}")]
    Client(#[from] ClientError),
    #[error("Kafka: {0}")]
    Kafka(#[from] clicktally_connectors::kafka::KafkaProblem),
}

impl Error {
    /// Returns a function for `map_err` that attaches `path` to an I/O error.
    pub(crate) fn at(path: &Path) -> impl Fn(io::Error) -> Self {
        |cause| Self::File { path: path.to_owned(), cause }
    }
}

/// Returns the exit code for an outcome, after printing its error, if any.
pub(crate) fn exit_code(outcome: Outcome) -> ExitCode {
    ExitCode::from(match outcome {
        Ok(Finished::Clean) => 0,
        Ok(Finished::WithFindings) => 3,
        // A closed pipe is not a failure: the reader has all it wants, as with `| head`.
        Err(Error::Stdout(error)) if error.kind() == io::ErrorKind::BrokenPipe => 0,
        Err(error) => {
            say(format_args!("error: {error}"));
            if matches!(
                error,
                Error::Usage(_)
                    | Error::Flag(_)
                    | Error::Against(AgainstError::Usage(_) | AgainstError::Flag(_))
                    | Error::Question(_)
                    | Error::Access(_)
                    | Error::Read(ReadError { problem: Problem::NoSourceId, .. })
            ) {
                2
            } else {
                1
            }
        }
    })
}

/// Prints a line on stderr. Unlike `eprintln!`, it does not panic if stderr is closed.
pub(crate) fn say(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

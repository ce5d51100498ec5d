//! What goes wrong in reading: with one row, or with a whole file.

use clicktally_dataflow::{DeadLetter, Rejection};

/// How much of a rejected row is kept.
const KEPT_ROW_BYTES: usize = 4096;

/// A file that could not be read to its end.
#[derive(Debug, thiserror::Error)]
#[error("{file}: {problem}")]
pub struct ReadError {
    /// The file's name.
    pub file: String,
    /// What is wrong with it.
    pub problem: Problem,
}

/// Why a file could not be read.
#[derive(Debug, thiserror::Error)]
pub enum Problem {
    /// The system refused to open or read it.
    #[error("{0}")]
    Io(#[from] std::io::Error),
    /// It is cut short or corrupt, so any total would be wrong.
    #[error("the file is cut short or damaged ({0}); get a whole copy")]
    Damaged(String),
    /// It is in no format that is read.
    #[error("{0}")]
    Format(String),
    /// A column that every row needs is not there.
    #[error("{wanted}; the columns found are: {found}. {cure}")]
    MissingColumn {
        /// What was looked for.
        wanted: String,
        /// The file's columns.
        found: String,
        /// The flag that would help.
        cure: String,
    },
    /// The header of one of several files that were joined cannot be used.
    #[error("line {line} starts another file: {problem}")]
    Joined {
        /// The header's line.
        line: u64,
        /// What is wrong with it.
        problem: Box<Problem>,
    },
    /// `--id-from row` on something that can be read only once.
    #[error("--id-from row cannot take the hash of a stream; name it with --source-id")]
    NoSourceId,
    /// A row of a diff file is bad, so none applies.
    #[error("line {line}: {message}; nothing in the diff file was applied")]
    Refused {
        /// The line at fault.
        line: u64,
        /// What is wrong with it.
        message: String,
    },
}

/// What is wrong with a row.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Fault {
    pub(super) reason: Rejection,
    pub(super) message: String,
}

impl Fault {
    #[cold]
    pub(super) fn new(reason: Rejection, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }

    /// A field whose value cannot be read, with the start of the value.
    #[cold]
    pub(super) fn value(reason: Rejection, field: &str, value: &str, cause: impl std::fmt::Display) -> Self {
        Self::new(reason, format!("{field} {:?} {cause}", &value[..value.floor_char_boundary(60)]))
    }

    pub(super) fn reject(self, line: u64, row: &str) -> DeadLetter {
        let row = row[..row.floor_char_boundary(KEPT_ROW_BYTES)].to_owned();
        DeadLetter { line, reason: self.reason, message: self.message, row }
    }
}

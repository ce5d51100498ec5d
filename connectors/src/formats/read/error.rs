//! The errors of reading: a [`Fault`] rejects one row, and a [`ReadError`] fails a whole file.

use clicktally_dataflow::{DeadLetter, Rejection};

/// The number of bytes of a rejected row that its dead letter keeps.
const KEPT_ROW_BYTES: usize = 4096;

/// The error for a file that could not be read to its end.
#[derive(Debug, thiserror::Error)]
#[error("{file}: {problem}")]
pub struct ReadError {
    /// The file's name.
    pub file: String,
    /// The reason that reading failed.
    pub problem: Problem,
}

/// Why a file could not be read.
#[derive(Debug, thiserror::Error)]
pub enum Problem {
    /// Opening or reading the file failed with an I/O error.
    #[error("{0}")]
    Io(#[from] std::io::Error),
    /// The file is truncated or corrupt, so any total computed from it would be wrong.
    #[error("the file is cut short or damaged ({0}); get a whole copy")]
    Damaged(String),
    /// The file's format or structure is not supported. The message says why.
    #[error("{0}")]
    Format(String),
    /// A column that every row needs is not there.
    #[error("{wanted}; the columns found are: {found}. {cure}")]
    MissingColumn {
        /// A description of the missing columns.
        wanted: String,
        /// The names of the columns that the file does have, separated by commas.
        found: String,
        /// Advice on which flags would make the file readable.
        cure: String,
    },
    /// The input is several CSV files concatenated, and the header of a later one cannot be used.
    #[error("line {line} starts another file: {problem}")]
    Joined {
        /// The line number of that header in the concatenated input.
        line: u64,
        /// The reason that the header cannot be used.
        problem: Box<Problem>,
    },
    /// `--id-from row` was used without `--source-id` on a stream, which can be read only once and so cannot be hashed.
    #[error("--id-from row cannot take the hash of a stream; name it with --source-id")]
    NoSourceId,
    /// A row of a diff file or a catalog is invalid, so none of the file's rows is applied.
    #[error("line {line}: {message}; nothing in the file was applied")]
    Refused {
        /// The line number of the invalid row.
        line: u64,
        /// The reason that the row is invalid.
        message: String,
    },
}

/// The reason that one row is rejected.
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

    /// Creates the fault for a field with an invalid value. The message quotes up to 60 bytes of the value.
    #[cold]
    pub(super) fn value(reason: Rejection, field: &str, value: &str, cause: impl std::fmt::Display) -> Self {
        Self::new(reason, format!("{field} {:?} {cause}", &value[..value.floor_char_boundary(60)]))
    }

    #[cold]
    pub(super) fn given_twice(name: &str) -> Self {
        Self::new(Rejection::Malformed, format!("{name} is given twice, with different values"))
    }

    /// Converts the fault into a dead letter that keeps the start of the row.
    pub(super) fn reject(self, line: u64, row: &str) -> DeadLetter {
        let row = row[..row.floor_char_boundary(KEPT_ROW_BYTES)].to_owned();
        DeadLetter { line, reason: self.reason, message: self.message, row }
    }
}

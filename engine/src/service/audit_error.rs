//! The error type for reading raw events and for the reports that are built from them.

use std::io;

use clicktally_dataflow::QueryError;

use super::receipt::Unavailable;
use crate::billing::BillingError;
use crate::env::{ArchiveError, FileError};

/// Why a report cannot be made.
#[derive(Debug, thiserror::Error)]
pub enum AuditError {
    /// The report needs data that the horizon or retention has deleted.
    #[error("{what} only from {from}; start the range there or later")]
    Forgotten {
        /// The start of the error message, which names the kind of data.
        what: &'static str,
        /// The earliest time for which that data is kept.
        from: jiff::Timestamp,
    },
    /// The report would have more events than this limit.
    #[error("the range has over {0} events; ask for a shorter one, or explain one ad")]
    TooMany(usize),
    /// Attribution would have to scan too many events.
    #[error("the range and its window have too many events; shorten them, or raise scanned_clicks")]
    WindowTooLarge,
    /// The archive cannot be read.
    #[error("the archive: {0}")]
    Archive(#[from] ArchiveError),
    /// The log cannot be read.
    #[error(transparent)]
    File(#[from] FileError),
    /// The counts cannot be read.
    #[error(transparent)]
    Counts(#[from] QueryError),
    /// The service did not carry out a request that the report needs.
    #[error(transparent)]
    Service(#[from] Unavailable),
    /// A temporary file or the consumer of the results failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<BillingError> for AuditError {
    fn from(error: BillingError) -> Self {
        match error {
            BillingError::Counts(error) => error.into(),
            BillingError::File(error) => error.into(),
            BillingError::Io(error) => error.into(),
        }
    }
}

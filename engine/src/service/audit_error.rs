//! Why the raw events, or a report from them, cannot be had.

use std::io;

use clicktally_dataflow::QueryError;

use super::receipt::Unavailable;
use crate::billing::BillingError;
use crate::env::{ArchiveError, FileError};

/// Why a report cannot be made.
#[derive(Debug, thiserror::Error)]
pub enum AuditError {
    /// It needs what the horizon or retention has given up.
    #[error("{what} only from {from}; start the range there or later")]
    Forgotten {
        /// What.
        what: &'static str,
        /// From when that is kept.
        from: jiff::Timestamp,
    },
    /// It would hold too many events.
    #[error("the range has over {0} events; ask for a shorter one, or explain one ad")]
    TooMany(usize),
    /// Attribution would pass over too many events.
    #[error("the range and its window have too many events; shorten them, or raise scanned_clicks")]
    WindowTooLarge,
    /// The archive cannot be read.
    #[error("the archive: {0}")]
    Archive(#[from] ArchiveError),
    /// The log cannot be.
    #[error(transparent)]
    File(#[from] FileError),
    /// The counts cannot be.
    #[error(transparent)]
    Counts(#[from] QueryError),
    /// The service takes no requests.
    #[error(transparent)]
    Service(#[from] Unavailable),
    /// A temporary file failed, or whoever takes the results.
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

//! The reasons why a shared log cannot be used.

use crate::env::{ArchiveError, FileError, Location};

/// Why a server cannot join, read or write a shared log.
#[derive(Debug, thiserror::Error)]
pub enum SharedLogError {
    /// The store refused a request or could not be reached.
    #[error(transparent)]
    Store(#[from] ArchiveError),
    /// An object or a local file cannot be used.
    #[error(transparent)]
    File(#[from] FileError),
    /// The store overwrote an object that it was told to create only if absent.
    #[error(
        "the store ignores the condition If-None-Match, so it cannot keep out a second writer; use one that honours it"
    )]
    Unconditional,
    /// The data folder has epochs that are not those of this log.
    #[error("it has another history than this data folder; give an empty data folder, or another --log")]
    Foreign,
    /// The data folder belongs to the log at this location.
    #[error("this data folder belongs to the log at {0}; leave that one first, with --log local")]
    Elsewhere(Location),
    /// The log that the data folder belongs to is not in the store.
    #[error(
        "the log that this data folder belongs to is not there; put it back or, if it is lost for good, delete the folder's file `shared-log`"
    )]
    Missing,
    /// The log's archive is at this location, and the settings name another.
    #[error("its archive is {0}; leave out --archive, or give that")]
    OtherArchive(Location),
    /// The log starts after epochs that only the first server's folder has so far.
    #[error(
        "its first server has not uploaded a checkpoint yet; start this one once `shared_log.checkpoint_epoch` in that one's /v1/status is over 0"
    )]
    NoCheckpoint,
    /// The objects that this server was to read next have been deleted.
    #[error(
        "this server has fallen behind the part of the log that is kept; its next start takes a checkpoint"
    )]
    Trimmed,
    /// A server has moved the history back into its own folder.
    #[error("it has ended, because a server was started with --log local; use that server's data folder")]
    Ended,
    /// The log was to be ended, and the server at this address is writing it.
    #[error(
        "the server at {0} is writing it, and --log local would end it for all; stop every other server first"
    )]
    InUse(String),
    /// The settings cannot be used with a shared log, for this reason.
    #[error("{0}")]
    Settings(&'static str),
}

impl SharedLogError {
    /// Returns whether the store may answer a later request.
    pub(crate) fn may_pass(&self) -> bool {
        matches!(
            self,
            Self::Store(ArchiveError::Store(_) | ArchiveError::Silent(_) | ArchiveError::Unmounted(_))
        )
    }
}

impl From<std::io::Error> for SharedLogError {
    fn from(error: std::io::Error) -> Self {
        Self::Store(error.into())
    }
}

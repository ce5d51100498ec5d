//! Second opinions and explanations, from the raw records and by `clicktally-batch`.
//!
//! None of it runs in the dataflow or holds up an epoch for long. What may not fit in memory goes through a
//! [`Spool`].

mod attribution;
mod bridge;
mod doubts;
mod explain;
mod recount;
mod settling;
mod spool;

use std::io;

use clicktally_dataflow::QueryError;

pub use self::attribution::Credit;
pub use self::bridge::{Bridge, Funnel, Stage, Unmatched};
pub use self::explain::{Explained, Explanation, Subject};
pub use self::recount::{Drift, Reconciled};
pub use self::settling::{DELAYS, Settling};
pub use self::spool::{Lot, Spool, bucket};

use crate::archive::ArchiveError;
use crate::files::FileError;
use crate::service::Unavailable;

/// How far outside a range its events' other copies, and its auctions' other events, are looked for, in minutes.
const MARGIN: u32 = 60;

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

//! What a service answers a request with.

use clicktally_dataflow::{Records, Warnings};
use tokio::sync::oneshot;

use super::history::Published;
use super::registry::Refusal;

/// Why a request was not carried out. Unless it is `Unarchived`, none of it was logged.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Unavailable {
    /// The queue is full.
    #[error("the ingest queue is full; retry shortly")]
    Full,
    /// The queue is half full, and the batch has only deliveries.
    #[error("the ingest queue is keeping its room for billable events; retry shortly")]
    Shed,
    /// The log or the sealed state cannot be written.
    #[error("the data folder cannot be written ({0}); free some disk space, then retry")]
    Disk(String),
    /// The service is closing.
    #[error("the server is shutting down; retry when it is back")]
    Closed,
    /// The ledger refuses the correction.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The events of the range are no longer kept.
    #[error(
        "single events, which unique_users, explain and attribution read, are kept only from {0}, the horizon; start the range there or later"
    )]
    Forgotten(jiff::Timestamp),
    /// The day has minutes of one that is closed.
    #[error("the day overlaps {0}, which was closed in another time zone")]
    Overlap(String),
    /// Each takes memory.
    #[error("at most {} campaigns can have a budget; delete those that have ended", MAX_BUDGETS)]
    TooManyBudgets,
    /// The request is in the log, and not yet in the archive.
    #[error(
        "it is done here, but the archive does not have it yet ({0}); repeat the request until it succeeds"
    )]
    Unarchived(String),
    /// There is nothing to revert.
    #[error("there is no correction {0:?}")]
    NoSuchCorrection(String),
}

/// What became of a request.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    /// It is durable and visible.
    #[default]
    Applied,
    /// It was only tried.
    DryRun,
    /// The correction was in force before.
    AlreadyApplied,
    /// The correction is out of force.
    Reverted,
}

/// The answer to a request.
#[derive(Default)]
pub struct Receipt {
    /// What became of it.
    pub status: Status,
    /// An epoch in which it is visible, with the changes that it made or would make.
    pub published: Published,
    /// For a scan, the events that it found, unless they were too many.
    pub events: Option<Vec<Records>>,
    /// For a batch, how many of its events the horizon passed on their way, which are rejected after all.
    pub expired: u64,
    /// For a correction, its id.
    pub id: String,
    /// For a correction, the others in force that have the same rows.
    pub same_as: Vec<String>,
    /// What was doubtful in the batch or the correction, as it was read and as it was applied.
    pub warnings: Warnings,
}

/// A [`Receipt`] to come. The request is carried out whether or not anybody waits.
pub struct Pending(pub(super) oneshot::Receiver<Result<Receipt, Unavailable>>);

impl Pending {
    /// Waits, in async code.
    pub async fn receipt(self) -> Result<Receipt, Unavailable> {
        self.0.await.unwrap_or(Err(Unavailable::Closed))
    }

    /// Waits, outside async code.
    pub fn wait(self) -> Result<Receipt, Unavailable> {
        self.0.blocking_recv().unwrap_or(Err(Unavailable::Closed))
    }
}

pub(super) const MAX_BUDGETS: usize = 100_000;

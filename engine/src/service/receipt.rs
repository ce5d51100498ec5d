//! The replies of a service: a [`Receipt`] for a request that it carried out, and [`Unavailable`] otherwise.

use clicktally_dataflow::Warnings;
use tokio::sync::oneshot;
use tokio::sync::oneshot::error::TryRecvError;

use super::history::Published;
use super::registry::Refusal;
use crate::cluster::ClusterEvents;

/// Why a request was not carried out. Except with `Unarchived` and `SharedLog`, nothing of the request was logged.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Unavailable {
    /// The ingest queue has no room for the request.
    #[error("the ingest queue is full; retry shortly")]
    Full,
    /// The batch has only deliveries, which may use just half of the queue, and that half is full.
    #[error("the ingest queue is keeping its room for billable events; retry shortly")]
    Shed,
    /// The log or the sealed state cannot be written.
    #[error("the data folder cannot be written ({0}); free some disk space or lift the limit, then retry")]
    Disk(String),
    /// The shared log cannot be written, for this reason. The request may have been logged all the same.
    #[error(
        "the shared log cannot be written ({0}); the request may have been logged, and is safe to repeat"
    )]
    SharedLog(String),
    /// The service is shutting down.
    #[error("the server is shutting down; retry when it is back")]
    Closed,
    /// The correction registry refused the correction or the revert.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The range starts before the horizon, given here, so its individual events are not kept.
    #[error(
        "single events, which unique_users, explain and attribution read, are kept only from {0}, the horizon; start the range there or later"
    )]
    Forgotten(jiff::Timestamp),
    /// The day overlaps the closed day with this date.
    #[error("the day overlaps {0}, which was closed in another time zone")]
    Overlap(String),
    /// The number of campaign budgets is at its limit, which exists because each budget takes memory.
    #[error("at most {} campaigns can have a budget; delete those that have ended", MAX_BUDGETS)]
    TooManyBudgets,
    /// The request is in the log but not yet in the archive, for the given reason.
    #[error(
        "it is done here, but the archive does not have it yet ({0}); repeat the request until it succeeds"
    )]
    Unarchived(String),
    /// The correction has more rows than this limit.
    #[error(
        "a correction may have {0} rows, which is one for each KiB of --memory; split the file, or give more memory"
    )]
    TooManyRows(usize),
    /// A day's statement, or an invoice, has more bytes than this limit.
    #[error(
        "the statement or the invoice is over {0} bytes, which is a thirty-second of --memory; give the server more memory"
    )]
    StatementTooLarge(usize),
    /// The date that should confirm a jump of the clock is not the wall clock's date, which is given here.
    #[error(
        "this machine's clock says that it is {0} in UTC; if that is right, give that date, and otherwise set the clock"
    )]
    WrongDate(String),
    /// The catalog would have more bytes than this limit.
    #[error(
        "the catalog would be over {0} bytes, which is a sixteenth of --memory; give the server more memory"
    )]
    CatalogTooLarge(usize),
    /// The number of erased values is at its limit, which exists because each takes memory.
    #[error("at most {} values can be erased", MAX_ERASED)]
    TooManyErased,
    /// An erasure needs the sealed state, which only the tuned plan has.
    #[error("the reference plan cannot erase; start the server with the tuned plan")]
    ReferencePlan,
    /// A correction was logged while the request was prepared.
    #[error("a correction has come first; retry")]
    Overtaken,
    /// The correction to revert or replace does not exist.
    #[error("there is no correction {0:?}")]
    NoSuchCorrection(String),
}

/// The outcome of a request that succeeded.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    /// The request is durable and visible to readers.
    #[default]
    Applied,
    /// The correction was only previewed, and nothing changed.
    DryRun,
    /// The correction was already in force, or the day was already closed.
    AlreadyApplied,
    /// The correction is reverted, by this request or by an earlier one.
    Reverted,
}

/// The reply to a request that succeeded.
#[derive(Default)]
pub struct Receipt {
    /// Whether the request was applied, previewed, a repeat or a revert.
    pub status: Status,
    /// An epoch in which the request is visible, with the changes that it made or, in a dry run, would make.
    pub published: Published,
    /// For a request to scan, the events of that epoch.
    pub(super) events: Option<ClusterEvents>,
    /// For a batch, how many events were rejected because the horizon passed them while the batch was queued.
    pub expired: u64,
    /// For a correction or a revert, the correction's id.
    pub id: String,
    /// For a correction, the ids of the other corrections in force that have the same rows.
    pub same_as: Vec<String>,
    /// For a change of the catalog, the number of ads whose rows change.
    pub changed_ads: usize,
    /// For a change of the catalog, the number of ads whose rows were to change behind the horizon too.
    pub frozen_ads: usize,
    /// The warnings from reading and from applying the batch or the correction.
    pub warnings: Warnings,
}

/// A [`Receipt`] that is still to come. The request is carried out whether or not anybody waits for it.
pub struct Pending(pub(super) oneshot::Receiver<Result<Receipt, Unavailable>>);

impl Pending {
    /// Waits asynchronously for the receipt.
    pub async fn receipt(self) -> Result<Receipt, Unavailable> {
        self.0.await.unwrap_or(Err(Unavailable::Closed))
    }

    /// Blocks until the receipt arrives. Must not be called from async code.
    pub fn wait(mut self) -> Result<Receipt, Unavailable> {
        let mut early = Err(TryRecvError::Empty);
        crate::env::block_on(|| {
            early = self.0.try_recv();
            !matches!(early, Err(TryRecvError::Empty))
        });
        let outcome =
            if matches!(early, Err(TryRecvError::Empty)) { self.0.blocking_recv().ok() } else { early.ok() };
        outcome.unwrap_or(Err(Unavailable::Closed))
    }
}

/// The most campaigns that may have a budget.
pub(super) const MAX_BUDGETS: usize = 100_000;
/// The most values that may be erased.
pub(super) const MAX_ERASED: usize = 1_000_000;

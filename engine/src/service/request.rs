//! The requests that callers send to the sequencer.

use clicktally_dataflow::{Catalog, Correction, ErasedValue, Warnings};

use super::job::Waiter;
use crate::format::{Batch, Day, Item, Lines, Mark};
use crate::shared_log::Logged;

/// A request to apply or preview a correction.
#[derive(Debug, Default)]
pub struct CorrectionRequest {
    /// The id to apply the correction under. Without an id, rows that equal those of a correction in force are not
    /// applied again.
    pub id: Option<String>,
    /// The rows to apply.
    pub correction: Correction,
    /// The id of a correction to revert in the same epoch.
    pub replaces: Option<String>,
    /// Whether to only report the changes that the correction would make.
    pub dry_run: bool,
    /// The name of the source that sent the correction, such as `http`.
    pub source: String,
    /// The warnings from parsing the correction.
    pub warnings: Warnings,
    /// The source's read position after this correction, if it has one.
    pub mark: Option<Mark>,
    /// The name of the token that sent the correction.
    pub by: Option<String>,
}

/// A request to change the catalog, or to preview the change.
#[derive(Debug)]
pub struct CatalogRequest {
    /// The new rows of each ad that it lists.
    pub rows: Catalog,
    /// Whether the ads that `rows` does not list are removed.
    pub is_whole: bool,
    /// Whether to only report what would change.
    pub dry_run: bool,
}

/// A request that is answered with a receipt.
pub(super) enum Work {
    Ingest(Batch, Option<Mark>),
    Correct(CorrectionRequest),
    Revert {
        id: String,
    },
    Scan,
    Checkpoint,
    ConfirmClock,
    /// Closes a billing day with this statement.
    CloseDay(Day, Lines),
    /// Logs an item that needs no check, such as a budget, in an epoch of its own.
    Log(Vec<Item>),
    Catalog(CatalogRequest),
    /// Starts an erasure of each text. If `corrections` is given, the values were made for that many corrections.
    Erase {
        values: Vec<(String, ErasedValue)>,
        corrections: Option<usize>,
    },
}

#[expect(clippy::large_enum_variant, reason = "nearly all requests are work")]
pub(super) enum Request {
    Work(Work, Waiter),
    /// Closes the log's segment now, so that the archiver takes it.
    Roll,
    /// Logs an epoch with these items, for which nobody waits.
    Log(Vec<Item>),
    /// Applies an epoch that the shared log's writer has logged.
    Replicate(Logged, Waiter),
    /// Says that this server has taken over the shared log, and that every earlier epoch has been passed on.
    Lead,
    /// Shuts the sequencer down.
    Shutdown,
}

//! What callers ask of the sequencer.

use clicktally_dataflow::{Correction, Warnings};

use super::scanner::Scan;
use super::state_machine::Waiter;
use crate::format::{Batch, CampaignBudget, Day, Lines, Mark};

/// A correction to apply, or only to try.
#[derive(Debug, Default)]
pub struct CorrectionRequest {
    /// Its name. Without one, the same rows as those of any correction in force are not applied again.
    pub id: Option<String>,
    /// Its rows.
    pub correction: Correction,
    /// A correction to revert in the same epoch.
    pub replaces: Option<String>,
    /// Whether only to say what would move.
    pub dry_run: bool,
    /// Where it came from, such as `http`.
    pub source: String,
    /// What was doubtful as it was read.
    pub warnings: Warnings,
    /// How far it takes its source.
    pub mark: Option<Mark>,
}

pub(super) enum Work {
    Ingest(Batch, Option<Mark>),
    Correct(CorrectionRequest),
    Revert { id: String },
    Scan(Scan),
    Close(Day, Lines),
    Budget(String, Option<CampaignBudget>),
}

#[expect(clippy::large_enum_variant, reason = "nearly all requests are work")]
pub(super) enum Request {
    Work(Work, Waiter),
    /// Closes the log's segment now, so that the archiver takes it.
    Roll,
    Close,
}

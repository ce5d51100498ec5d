//! Corrections: facts about an id, and ledger entries on a count.
//!
//! A void is a keyed fact and not a weight of −1, so it holds however many copies come, before or after.

use serde::{Deserialize, Serialize};

use super::blocks::Block;
use super::event::{Event, Score};
use super::findings::{Diagnostic, Finding};
use super::money::Money;
use super::record::{Key, OwnedRecord, Record};
use super::time::Minute;

/// What a correction says about one id.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Action {
    /// The event is not counted.
    Void,
    /// This version is the event.
    Assert(OwnedRecord),
    /// The click has this score, until a later score or assert.
    Score(Score),
}

/// A signed ledger entry on `clicks` and `cost`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Adjustment {
    /// The minute it is entered under.
    pub minute: Minute,
    /// The values of all six dimensions.
    pub dimensions: [String; 6],
    /// Added to `clicks`.
    pub clicks: i64,
    /// Added to `cost`.
    pub cost: Money,
}

/// The rows of one diff file, which apply together.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Correction {
    /// For each id, at most one void or assert, and at most one score.
    pub actions: Vec<(Key, Action)>,
    /// The rows without an id.
    pub adjustments: Vec<Adjustment>,
    /// Entries for the block lists.
    pub blocks: Vec<Block>,
}

/// An action in force, behind the number of its correction. Rulings sort in the order they apply.
pub type Ruling = (u64, Action);

/// What an id counts as, given the winner of its copies and its rulings in order, and what to note of it.
pub(crate) fn decide<'a>(
    key: &Key,
    winner: Option<Record<'a>>,
    rulings: impl IntoIterator<Item = &'a Ruling>,
    mut report: impl FnMut(Finding),
) -> Option<OwnedRecord> {
    let (mut version, mut score, mut known) = (winner, None, winner.is_some());
    let mut is_voided = false;
    for (correction, action) in rulings {
        match action {
            Action::Void => {
                if !known {
                    report(Finding::Diagnostic(Diagnostic::UnknownVoid {
                        correction: *correction,
                        key: key.clone(),
                    }));
                }
                (version, is_voided) = (None, true);
            }
            Action::Assert(asserted) => {
                if std::mem::take(&mut is_voided) {
                    report(Finding::Revived(*correction, key.clone()));
                }
                (version, score, known) = (Some(asserted.record()), None, true);
            }
            Action::Score(given) => score = Some(*given),
        }
    }
    let version = version?;
    let scored = score.and_then(|_| OwnedRecord::new(&Event { fraud_score: score, ..version.event() }).ok());
    Some(scored.unwrap_or_else(|| version.to_owned()))
}

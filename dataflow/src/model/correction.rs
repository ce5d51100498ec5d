//! Corrections, which void, replace or score events by id, adjust counts directly, or add to the block lists.
//!
//! A void is a fact keyed by id rather than a weight of −1. It therefore holds however many copies of the event arrive,
//! before or after it.

use serde::{Deserialize, Serialize};

use super::blocks::Block;
use super::bytes::utf8;
use super::event::{Event, Score};
use super::extras::{FullEvent, Pairs};
use super::findings::{Diagnostic, Finding};
use super::money::Money;
use super::record::{Key, OwnedRecord, Record};
use super::time::Minute;

/// What a correction does to the event with one id.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Action {
    /// Removes the event from the counts.
    Void,
    /// Makes this record the event, in place of any copy received or earlier assert. It also undoes an earlier void.
    Assert(OwnedRecord),
    /// Sets the click's fraud score, until a later score or assert replaces it.
    Score(Score),
}

/// A signed amount that is added directly to `clicks` and `cost`, without reference to any event.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Adjustment {
    /// The minute that the adjustment is counted in.
    pub minute: Minute,
    /// The values of all six dimensions that the adjustment is counted under. Any extra dimensions follow the last
    /// value after a NUL, so read these through [`Self::values`] and [`Self::extras`].
    pub dimensions: [String; 6],
    /// The number to add to `clicks`, which may be negative.
    pub clicks: i64,
    /// The amount to add to `cost`, which is negative for a refund.
    pub cost: Money,
}

impl Adjustment {
    /// Returns the values of the six built-in dimensions.
    pub fn values(&self) -> [&str; 6] {
        self.dimensions.each_ref().map(|text| text.split_once('\0').map_or(&text[..], |(value, _)| value))
    }

    /// Returns the currency and the declared dimensions.
    pub fn extras(&self) -> Pairs<'_> {
        Pairs(self.dimensions[5].split_once('\0').map_or("", |(_, extras)| extras).as_bytes())
    }

    /// Returns the adjustment with these extra dimensions in place of its own.
    pub fn with_extras(mut self, extras: Pairs<'_>) -> Self {
        let device = self.values()[5];
        self.dimensions[5] =
            if extras.is_empty() { device.into() } else { [device, utf8(extras.0)].join("\0") };
        self
    }

    /// Returns the labels of the adjustment's count: the six built-in values, then each extra name and its value.
    pub fn labels(&self) -> impl Iterator<Item = &[u8]> + Clone {
        self.values().map(str::as_bytes).into_iter().chain(self.extras().parts())
    }
}

/// The rows of one diff file, which are applied together.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Correction {
    /// The actions on single events. Each id has at most one void or assert, and at most one score.
    pub actions: Vec<(Key, Action)>,
    /// The rows that name no id and change the counts directly.
    pub adjustments: Vec<Adjustment>,
    /// The entries to add to the block lists.
    pub blocks: Vec<Block>,
}

/// An action in force, preceded by the number of its correction. Rulings sort in the order in which they apply.
pub type Ruling = (u64, Action);

/// Applies an id's sorted `rulings` to the `winner` of its copies, and returns the event that counts, if there is one.
/// Passes `report` each void of an unknown id, and each assert that revives a voided one.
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
    let scored = score.and_then(|_| {
        let event = Event { fraud_score: score, ..version.event() };
        OwnedRecord::from_full(&FullEvent { event, ..version.full() }).ok()
    });
    Some(scored.unwrap_or_else(|| version.to_owned()))
}

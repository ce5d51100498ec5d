//! What a step reports about its input apart from the counts: conflicts, revived events and [`Diagnostic`]s.

use std::collections::BTreeMap;
use std::hash::Hash;

use serde::{Deserialize, Serialize};

use super::record::{Key, Record};

/// The conflicts and revived events that one step found in this process.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Findings {
    /// How many conflicts the step added. An id has one for each distinct combination of dimensions and price among
    /// its copies beyond the first, up to [`MAX_CONFLICTS`](crate::MAX_CONFLICTS).
    pub conflicts: u64,
    /// The ids that gained a conflict, each with its total number of conflicts.
    pub conflicting_ids: Vec<(Key, u32)>,
    /// The voided events that an assert brought back, each preceded by the number of the assert's correction.
    pub revived: Vec<(u64, Key)>,
}

impl Findings {
    /// Adds the findings of another worker or process for the same step.
    pub fn merge(&mut self, other: Self) {
        self.conflicts += other.conflicts;
        self.conflicting_ids.extend(other.conflicting_ids);
        self.revived.extend(other.revived);
    }
}

/// An element of the side collection that deduplication produces along with its events.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Finding {
    /// A fact about the input, of which only the number of occurrences is kept.
    Diagnostic(Diagnostic),
    /// An id, and how many conflicts it has.
    Conflicts(Key, u32),
    /// A correction's number, and the voided id that its assert brings back.
    Revived(u64, Key),
}

/// Splits one step's changes to the findings collection into the change in each diagnostic's count, and the step's
/// conflicts and revived events.
pub(crate) fn split(findings_by_diff: BTreeMap<Finding, i64>) -> (BTreeMap<Diagnostic, i64>, Findings) {
    let (mut notes, mut findings, mut conflicts) = (BTreeMap::new(), Findings::default(), 0);
    for (report, diff) in findings_by_diff {
        match report {
            Finding::Diagnostic(note) => _ = notes.insert(note, diff),
            Finding::Conflicts(key, count) => {
                conflicts += i64::from(count) * diff;
                findings.conflicting_ids.extend((diff > 0).then_some((key, count)));
            }
            Finding::Revived(number, key) => findings.revived.extend((diff > 0).then_some((number, key))),
        }
    }
    findings.conflicts = conflicts.try_into().expect("a conflict is never taken back");
    (notes, findings)
}

/// A fact about the input that the dataflow counts separately from the metrics.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Diagnostic {
    /// An id has at least one copy. Corrections do not change this.
    Counted,
    /// The winner of an id's copies arrived late. Corrections do not change this.
    Late,
    /// An event has a price and no pricing, so it costs nothing.
    Unpriced,
    /// A correction voids an id that has no copy and no earlier assert.
    UnknownVoid {
        /// The number that the correction was applied under.
        correction: u64,
        /// The kind and id of the event that the correction voids.
        key: Key,
    },
}

impl Diagnostic {
    /// Returns the diagnostics for the winning copy of an id, before corrections.
    pub(crate) fn of_winner(winner: Record<'_>) -> impl Iterator<Item = Self> + use<> {
        [Some(Self::Counted), winner.late().then_some(Self::Late)].into_iter().flatten()
    }

    /// Returns the diagnostic, if any, for an event that remains after corrections.
    #[inline]
    pub(crate) fn of_event(event: Record<'_>) -> Option<Self> {
        matches!(event.price(), (Some(_), None)).then_some(Self::Unpriced)
    }
}

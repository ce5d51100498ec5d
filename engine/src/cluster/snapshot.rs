//! The [`Snapshot`], an immutable value with the counts, top lists and totals as of one epoch.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use clicktally_dataflow::{Catalog, Counts, Key, Minute, Policy, TopK, WarningKind, Warnings};

/// How many of the ids with the most conflicts are kept, to name them in a warning.
pub const WORST_IDS: usize = 5;

/// Running totals of all events so far. Corrections change only `unpriced`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Totals {
    /// The number of distinct events.
    pub counted: u64,
    /// The number of copies beyond the first of each event.
    pub duplicates: u64,
    /// Distinct events that arrived after their minute had settled.
    pub late: u64,
    /// Events that cost nothing because they have a price and no pricing.
    pub unpriced: u64,
    /// Distinct versions of events beyond the first of each id, where copies differ in a dimension or in price.
    pub conflicts: u64,
}

/// The engine's results as of one epoch. A snapshot never changes, and any thread may read it.
#[derive(Clone, Default)]
pub struct Snapshot {
    /// The number of the epoch.
    pub epoch: u64,
    /// The current minute, according to the engine's clock.
    pub now: Minute,
    /// The minute before which ids are forgotten and counts frozen.
    pub horizon: Minute,
    /// All counts as of this epoch.
    pub counts: Counts,
    /// The catalog that the counts are joined with.
    pub catalog: Catalog,
    /// The validity rules and the block lists.
    pub policy: Arc<Policy>,
    /// Every currency that an event, a correction or the catalog has ever named.
    pub currencies: Arc<BTreeSet<String>>,
    /// This epoch's changes to the counts.
    pub changes: Counts,
    /// Whether `changes` was too large for memory, and is the difference between two snapshots of the sealed state. It
    /// then keeps the older snapshot's files and caches alive.
    pub changes_are_sealed: bool,
    /// The minutes whose counts this epoch changed, in ascending order.
    pub minutes: Vec<Minute>,
    /// The top list of each of the engine's rankings.
    pub leaders: Vec<TopK>,
    /// The running totals of all events up to this epoch.
    pub totals: Totals,
    /// The ids that this epoch's corrections voided although no such event is known.
    pub unknown_voids: Vec<Key>,
    /// The voided events that this epoch's asserts brought back.
    pub revived: Vec<Key>,
    /// The ids that gained a conflict in this epoch, each with its total number of conflicts, highest first.
    pub conflicting_ids: Vec<(Key, u32)>,
    /// The ids with the most conflicts so far, each with its number of conflicts, highest first.
    pub worst_ids: Vec<(Key, u32)>,
}

impl Snapshot {
    /// Returns whether this epoch has changed the counts of any of `minutes`.
    pub(crate) fn has_changed(&self, minutes: &Range<Minute>) -> bool {
        self.minutes
            .get(self.minutes.partition_point(|it| *it < minutes.start))
            .is_some_and(|it| *it < minutes.end)
    }

    /// Returns whether any count may be in another currency than `default`.
    pub fn has_other_currency(&self, default: &str) -> bool {
        self.currencies.iter().any(|currency| currency != default)
    }

    /// Returns the warnings about what this epoch's corrections did.
    pub fn correction_warnings(&self) -> Warnings {
        let mut warnings = Warnings::default();
        let unknown =
            if self.horizon > 0 { WarningKind::VoidBehindHorizon } else { WarningKind::UnknownVoid };
        for (kind, keys) in [(unknown, &self.unknown_voids), (WarningKind::Revived, &self.revived)] {
            warnings.add_many(kind, "", keys.len() as u64, keys.iter().map(|key| key.id().to_string()));
        }
        warnings
    }

    /// Returns the warning about all conflicts so far, which names the ids that have the most.
    pub fn conflict_warning(&self) -> Warnings {
        conflict_warning(self.totals.conflicts, &self.worst_ids)
    }
}

/// Returns the warning about `count` conflicts, which names the first of these ids.
pub fn conflict_warning<'a>(count: u64, ids: impl IntoIterator<Item = &'a (Key, u32)>) -> Warnings {
    let mut warnings = Warnings::default();
    warnings.add_many(WarningKind::Conflict, "", count, ids.into_iter().map(|(key, _)| key.id().to_string()));
    warnings
}

/// Sorts ids by their number of conflicts, highest first.
pub fn sort_worst_first(ids: &mut [(Key, u32)]) {
    ids.sort_unstable_by(|(a, a_count), (b, b_count)| (b_count, a).cmp(&(a_count, b)));
}

//! The commands that an epoch consists of.

use std::collections::BTreeSet;
use std::sync::Arc;

use clicktally_dataflow::{
    Action, CURRENCY, Catalog, Correction, Eraser, ExtraRules, Minute, Pairs, Records, Rules,
};

/// An input to the engine that can change an answer.
#[derive(Debug, Clone)]
pub enum Command {
    /// Adds events, which may include duplicates.
    Events(Records),
    /// Applies a correction under the number that the [`CorrectionRegistry`](crate::service::CorrectionRegistry) gave
    /// it.
    Apply(u64, Arc<Correction>),
    /// Reverts the correction with this number, which must be in force.
    Revert(u64),
    /// Sets the current minute.
    Clock(Minute),
    /// Puts validity rules in force from a minute on.
    Rules(Minute, Rules),
    /// Puts extra validity rules in force from a minute on, after the epoch's other commands.
    ExtraRules(Minute, ExtraRules),
    /// Forgets ids and freezes counts before a minute.
    Horizon(Minute),
    /// Applies a patch of the catalog after the epoch's other commands. It comes from
    /// [`CorrectionRegistry::patch_catalog`](crate::service::CorrectionRegistry::patch_catalog), which lists the
    /// corrections in force that have adjustments.
    Catalog(Catalog, Vec<u64>),
    /// Replaces erased values in all state. It takes an engine with a disk, and an epoch without other changes.
    Erase(Eraser),
}

impl Command {
    /// Adds the currencies that the command names to `known`.
    pub(super) fn note_currencies(&self, known: &mut Arc<BTreeSet<String>>) {
        let mut note = |extras: Pairs<'_>| {
            let currency = extras.get(CURRENCY);
            if !currency.is_empty() && !known.contains(currency) {
                Arc::make_mut(known).insert(currency.to_owned());
            }
        };
        match self {
            Self::Events(records) => records.iter().for_each(|record| note(record.extras())),
            Self::Catalog(patch, _) => {
                patch.ads().flat_map(|(_, rows)| rows.iter()).for_each(|row| note(row.extras))
            }
            Self::Apply(_, correction) => {
                for (_, action) in &correction.actions {
                    if let Action::Assert(version) = action {
                        note(version.record().extras());
                    }
                }
                correction.adjustments.iter().for_each(|adjustment| note(adjustment.extras()));
            }
            _ => {}
        }
    }
}

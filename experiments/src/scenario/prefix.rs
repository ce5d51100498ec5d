//! Accumulates a prefix of a scenario's input, and computes the correct answers for it with the batch oracle.

use clicktally_batch::Truth;
use clicktally_dataflow::{Catalog, Correction, Record, Records, Schedule};

use super::script::Epoch;

/// The events, the corrections in force, the rule changes and the catalog, up to some point in a scenario.
#[derive(Default)]
pub(crate) struct Prefix<'a> {
    pub(crate) copies: Vec<Record<'a>>,
    corrections: Vec<(&'a str, &'a Correction)>,
    schedule: Schedule,
    catalog: Catalog,
}

impl<'a> Prefix<'a> {
    pub(crate) fn add(&mut self, epoch: &'a Epoch) {
        self.copies.extend(epoch.events.iter().flat_map(Records::iter));
        self.add_commands(epoch);
    }

    /// Adds an epoch's correction, revert, rule change and catalog, but not its events.
    pub(crate) fn add_commands(&mut self, epoch: &'a Epoch) {
        self.corrections.extend(epoch.applied.iter().map(|(id, correction)| (id.as_str(), &**correction)));
        self.corrections.retain(|(id, _)| epoch.reverted.as_deref() != Some(id));
        epoch.rules.inspect(|(from, rules)| self.schedule.set(*from, *rules));
        epoch.extra_rules.iter().for_each(|(from, rules)| self.schedule.set_extra(*from, rules.clone()));
        epoch.catalog.iter().for_each(|catalog| self.catalog = catalog.clone());
    }

    pub(crate) fn truth(&self) -> Truth<'a> {
        Truth::new(
            self.copies.iter().map(|copy| copy.full()),
            self.corrections.iter().map(|it| it.1),
            &self.schedule,
        )
        .with_catalog(&self.catalog)
    }
}

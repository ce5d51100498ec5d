//! Logs the changes that a start, or a takeover of the shared log, brings.

use clicktally_dataflow::{DataflowError, ExtraRules, Metrics};

use super::job::{Job, Waiter};
use super::recovery::OpenError;
use super::rules;
use super::sequencer::Sequencer;
use super::settings::Settings;
use crate::format::Item;

impl Sequencer {
    /// Logs and applies the current clock, so that the first read does not see a stale one, and any change of the validity
    /// rules. Returns once every epoch is published.
    pub(super) fn log_startup_changes(&mut self) -> Result<(), OpenError> {
        self.tick();
        let (caught_up, receipt) = Waiter::unlimited();
        self.send(Job::Answer(caught_up));
        let before = receipt.wait().map_err(|_| DataflowError::Panic)?.published.snapshot;
        let Settings { rules, rules_from, budget, .. } = self.settings;
        let extra = self.settings.extra_rules.clone();
        let change = rules::change(&self.state.read().schedule, (rules, &extra), rules_from, &before);
        let Some(from) = change else { return Ok(()) };
        let (steps, mut moved) = (rules::steps(from, &before, budget)?, None::<Metrics>);
        let has_extra = extra != *ExtraRules::NONE || !before.policy.schedule().extra_changes().is_empty();
        drop(before);
        for from in steps {
            let (waiter, receipt) = Waiter::unlimited();
            let extra = has_extra.then(|| Item::ExtraRules { from, rules: extra.clone() });
            self.commit([Item::Rules { from, rules }].into_iter().chain(extra).collect(), vec![waiter]);
            let after = receipt.wait().map_err(OpenError::Rules)?.published.snapshot;
            if !after.minutes.is_empty() {
                *moved.get_or_insert_default() += rules::moved(&after);
            }
        }
        rules::report(from, (rules, &extra), moved);
        Ok(())
    }
}

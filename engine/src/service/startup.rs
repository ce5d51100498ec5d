//! Logs the changes that a start, or a takeover of the shared log, brings.

use clicktally_dataflow::{DataflowError, Metrics};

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
        let change = rules::change(&self.state.read().schedule, rules, rules_from, &before);
        let Some(from) = change else { return Ok(()) };
        let (steps, mut moved) = (rules::steps(from, &before, budget)?, None::<Metrics>);
        drop(before);
        for from in steps {
            let (waiter, receipt) = Waiter::unlimited();
            self.commit(vec![Item::Rules { from, rules }], vec![waiter]);
            let after = receipt.wait().map_err(OpenError::Rules)?.published.snapshot;
            if !after.minutes.is_empty() {
                *moved.get_or_insert_default() += rules::moved(&after);
            }
        }
        rules::report(from, rules, moved);
        Ok(())
    }
}

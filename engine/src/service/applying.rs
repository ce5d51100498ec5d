//! The state machine's thread, which takes jobs from the sequencer. It acknowledges an epoch only once it is published.

use std::sync::Arc;
use std::time::Duration;

use clicktally_dataflow::{DataflowError, Key, Records, Warnings};
use crossbeam_channel::{Receiver, RecvTimeoutError};

use super::history::Published;
use super::job::{Job, Waiter};
use super::receipt::Status;
use super::state_machine::StateMachine;
use crate::cluster::{Command, Snapshot, conflict_warning};
use crate::env::{self, fatal};
use crate::format::Entry;

impl StateMachine {
    pub(super) fn run(mut self, jobs: Receiver<Job>) {
        loop {
            let idle_ms = if self.scans.is_empty() { 1000 } else { 10 };
            let outcome = match env::receive(&jobs, Duration::from_millis(idle_ms)) {
                Ok(job) => self.work(job),
                // Even while idle, free the memory of a finished checkpoint.
                Err(RecvTimeoutError::Timeout) => self.engine.make_room_everywhere(),
                Err(RecvTimeoutError::Disconnected) => return,
            };
            self.retry_billing();
            let outcome = outcome.and_then(|()| self.seal_if_due()).and_then(|()| self.serve_scans());
            outcome.unwrap_or_else(|error| fatal(&error));
        }
    }

    fn work(&mut self, job: Job) -> Result<(), DataflowError> {
        match job {
            Job::Epoch(entry, commands, waiters, logging) => {
                self.acknowledge(entry, commands, waiters, logging)?
            }
            Job::Preview(commands, waiter) => {
                let cause = Some("a preview that changes nothing".to_owned());
                let snapshot = self.reporting(cause, |engine| engine.preview(commands))?;
                waiter.with(Status::DryRun).answer(Published { snapshot, ..self.latest() });
            }
            Job::Scan(waiter) => self.scans.push(waiter),
            Job::Checkpoint(waiter) => waiter.send(self.checkpoint()),
            Job::Answer(waiter) => {
                let unchanged = Snapshot {
                    changes: Default::default(),
                    minutes: Vec::new(),
                    unknown_voids: Vec::new(),
                    revived: Vec::new(),
                    ..(**self.engine.latest()).clone()
                };
                waiter.answer(Published { snapshot: Arc::new(unchanged), ..self.latest() });
            }
        }
        Ok(())
    }

    /// Applies an epoch that took the time `logging` to log, and answers the callers who wait for it.
    fn acknowledge(
        &mut self,
        entry: Entry,
        commands: Vec<Command>,
        mut waiters: Vec<Waiter>,
        logging: Duration,
    ) -> Result<(), DataflowError> {
        let (start, conflicts_before) = (env::now(), self.engine.latest().totals.conflicts);
        // When requests share an epoch, each is told only of the conflicts among its own ids.
        let batches: Vec<_> =
            entry.batches().filter(|_| waiters.len() > 1).map(|it| it.events.clone()).collect();
        self.apply(entry, commands)?;
        self.seal_if_due()?;
        let Snapshot { totals, conflicting_ids, .. } = &**self.engine.latest();
        for (index, waiter) in waiters.iter_mut().enumerate().filter(|_| !conflicting_ids.is_empty()) {
            let warning = match batches.get(index) {
                Some(events) => conflicts_among(events, conflicting_ids),
                None => conflict_warning(totals.conflicts - conflicts_before, conflicting_ids),
            };
            waiter.receipt.warnings.extend(warning.iter());
        }
        let (applying, slowest) = (env::elapsed(start), &self.meters.slowest_epoch_seconds);
        self.meters.dataflow_seconds.observe(applying.as_secs_f64());
        slowest.set(slowest.get().max((logging + applying).as_secs_f64()));
        waiters.into_iter().for_each(|waiter| waiter.answer(self.latest()));
        Ok(())
    }
}

/// Returns the warning about those of an epoch's conflicting ids that occur among `events`.
fn conflicts_among(events: &[Records], conflicting_ids: &[(Key, u32)]) -> Warnings {
    let keys: hashbrown::HashSet<_> =
        events.iter().flat_map(Records::iter).map(|event| event.key()).collect();
    let own = || conflicting_ids.iter().filter(|(key, _)| keys.contains(key.bytes()));
    conflict_warning(own().map(|(_, count)| u64::from(*count)).sum(), own())
}

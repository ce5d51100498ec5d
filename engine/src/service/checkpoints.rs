//! Decides when the state machine writes a checkpoint, and serves the requests that wait for one.

use std::time::Duration;

use clicktally_dataflow::DataflowError;

use super::receipt::{Receipt, Unavailable};
use super::state_machine::StateMachine;
use crate::env;
use crate::lsm::Health;

/// A checkpoint is due once a restart would have to replay this many bytes, even if memory is not full.
const MAX_REPLAY_BYTES: usize = 128 << 20;
/// A checkpoint is also due once this much time has passed since the previous one, or since the start.
const MAX_REPLAY_AGE: Duration = Duration::from_secs(3600);
/// A server that has had no input for this long seals any sizable state, so that its memory falls.
const IDLE: Duration = Duration::from_secs(10);
/// The most unsealed state that is copied for a scan. More is frozen instead, which takes no time but starts a seal.
const MAX_COPIED_BYTES: usize = 32 << 20;

impl StateMachine {
    /// Writes the latest epoch as a checkpoint, and blocks until it is durable.
    pub(super) fn seal_now(&mut self) -> Result<(), DataflowError> {
        if let Some(problem) = self.status.lock().billing_problem.clone() {
            return Err(std::io::Error::other(problem).into());
        }
        self.engine.finish_sealing()?;
        self.seal()?;
        self.engine.finish_sealing()
    }

    /// Starts a checkpoint if memory is full or could be freed, retention has counts to delete, or a replay would take too
    /// long.
    pub(super) fn seal_if_due(&mut self) -> Result<(), DataflowError> {
        let Some(Health { is_full, rollups, unsealed_bytes, has_stale_files, checkpoint_epoch, .. }) =
            self.engine.health()
        else {
            return Ok(());
        };
        let gives_up_more =
            self.retention.rollups_at(self.engine.latest()).iter().zip(rollups).any(|(due, it)| *due > it);
        // An erasure ends only once checkpoints have replaced every file from before it. A standby may do that later
        // than the writer, which ends the erasure.
        let is_erasing = env::elapsed(self.sealed) >= Duration::from_millis(500)
            && self
                .state
                .read()
                .erasures
                .last()
                .is_some_and(|it| has_stale_files || checkpoint_epoch < it.epoch);
        let is_large = unsealed_bytes > MAX_COPIED_BYTES.min(self.budget.unsealed() / 4);
        let is_idle = unsealed_bytes > self.budget.unsealed() / 32 && env::elapsed(self.last_input) >= IDLE;
        if is_full
            || is_idle
            || is_erasing
            || gives_up_more
            || checkpoint_epoch < self.status.lock().wanted_checkpoint
            || self.engine.has_spilled
            || (is_large && !self.scans.is_empty())
            || self.logged_bytes >= MAX_REPLAY_BYTES
            || env::elapsed(self.sealed) >= MAX_REPLAY_AGE
        {
            self.seal()?;
        }
        self.status.lock().health = self.engine.health().unwrap_or_default();
        Ok(())
    }

    /// Gives each waiting scan the latest epoch's events, unless they are too many to copy and will soon be frozen.
    pub(super) fn serve_scans(&mut self) -> Result<(), DataflowError> {
        let Health { unsealed_bytes, is_sealing, failure, .. } = self.engine.health().unwrap_or_default();
        if is_sealing
            && failure.is_none()
            && unsealed_bytes > MAX_COPIED_BYTES.min(self.budget.unsealed() / 4)
        {
            return Ok(());
        }
        for waiter in std::mem::take(&mut self.scans) {
            let events = Some(self.engine.events()?);
            waiter.send(Ok(Receipt { published: self.latest(), events, ..Receipt::default() }));
        }
        Ok(())
    }

    /// Writes a checkpoint for a caller who asked for one. A disk that refuses it does not stop the state machine.
    pub(super) fn checkpoint(&mut self) -> Result<Receipt, Unavailable> {
        let outcome = self.seal_now().map_err(|error| Unavailable::Disk(error.to_string()));
        outcome.map(|()| Receipt { published: self.latest(), ..Receipt::default() })
    }

    /// Starts a checkpoint, unless a day's file lacks pages, whose length the checkpoint would record.
    fn seal(&mut self) -> Result<(), DataflowError> {
        let rollups = self.retention.rollups_at(self.engine.latest());
        let filter_bytes = self.engine.health().map_or(0, |health| health.usage.loaded_filter_bytes);
        self.state.write().history.lent_bytes = self.budget.rows() - self.budget.beside(filter_bytes).rows();
        let own = || {
            let records = self.state.write().take_records();
            (self.state.read().encode(), records)
        };
        let may_seal = self.status.lock().billing_problem.is_none();
        if may_seal && self.engine.seal(rollups, own)? {
            (self.logged_bytes, self.sealed) = (0, env::now());
        }
        Ok(())
    }
}

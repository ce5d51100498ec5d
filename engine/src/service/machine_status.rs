//! What the state machine reports about itself to the other threads, apart from the epochs that it publishes.

use std::time::{Duration, Instant};

use crate::env;
use crate::lsm::Health;

#[derive(Default)]
pub(super) struct MachineStatus {
    /// The engine's health, refreshed after each epoch and once a second while idle.
    pub(super) health: Health,
    /// Why a closed day's file cannot be written, while it cannot.
    pub(super) billing_problem: Option<String>,
    /// The epoch from which a checkpoint is wanted, for the shared log's store.
    pub(super) wanted_checkpoint: u64,
    /// What the state machine is working on, unless that is only events, and since when.
    pub(super) work: Option<(String, Instant)>,
    /// The share of that work that is done, once it has turned out to take several steps.
    pub(super) done: Option<f64>,
}

/// How far a long correction, revert or change of the rules has come. Writes wait until it is done.
#[derive(Debug, Clone)]
pub struct Applying {
    /// The work, such as `correction fix-1`.
    pub cause: String,
    /// The share that is done, from 0 to 1.
    pub done: f64,
    /// How long the work has taken so far.
    pub elapsed: Duration,
}

impl Applying {
    /// Estimates how much longer writes will wait, from the pace so far.
    pub fn time_left(&self) -> Duration {
        self.elapsed.mul_f64((1.0 - self.done) / self.done.max(0.001))
    }
}

impl MachineStatus {
    /// Returns why writes are refused, if they are: what they would add can be neither written nor kept in memory.
    pub(super) fn refusal(&self) -> Option<String> {
        self.billing_problem.clone().or(self.health.failure.clone().filter(|_| self.health.is_full))
    }

    pub(super) fn applying(&self) -> Option<Applying> {
        let (cause, since) = self.work.clone()?;
        Some(Applying { cause, done: self.done?, elapsed: env::elapsed(since) })
    }
}

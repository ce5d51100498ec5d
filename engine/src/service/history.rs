//! The latest epoch, and the changes that lead back from it. An older epoch is the latest less those.

use std::collections::VecDeque;
use std::sync::Arc;

use clicktally_dataflow::{ALL_TIME, Counts, Minute};

use crate::cluster::Snapshot;
use crate::format::Times;

/// About what an epoch takes in memory beside its changes.
const EPOCH_BYTES: usize = 1024;

/// An epoch that cannot be read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum NoEpoch {
    /// It is too old.
    #[error("that epoch is no longer kept; the oldest is {oldest}")]
    Gone {
        /// The oldest that can be read.
        oldest: u64,
    },
    /// It has not happened.
    #[error("that epoch has not happened; the latest is {latest}")]
    Ahead {
        /// The latest.
        latest: u64,
    },
}

/// An epoch as readers see it.
#[derive(Clone, Default)]
pub struct Published {
    /// Its counts. Only the latest epoch has top lists and totals.
    pub snapshot: Arc<Snapshot>,
    /// Its clock and watermarks.
    pub times: Times,
}

/// What one epoch changed.
#[derive(Clone, Default)]
pub struct Step {
    /// The epoch.
    pub epoch: u64,
    /// Its current minute.
    pub now: Minute,
    /// Its clock and watermarks.
    pub times: Times,
    /// Its changes to the counts.
    pub changes: Counts,
    /// The minutes that those are in.
    pub minutes: Vec<Minute>,
    /// What made them, such as `correction fix-1`; `None` for events.
    pub cause: Option<String>,
}

impl Step {
    fn size_bytes(&self) -> usize {
        EPOCH_BYTES + self.changes.size_bytes()
    }
}

/// The epochs that can be read.
#[derive(Default)]
pub struct History {
    latest: Published,
    /// One for each epoch that can be read, so never none.
    steps: VecDeque<Arc<Step>>,
    size_bytes: usize,
    max_bytes: usize,
}

impl History {
    pub(super) fn new(latest: Published, max_bytes: usize) -> Self {
        let Snapshot { epoch, now, .. } = *latest.snapshot;
        let step = Step { epoch, now, times: latest.times, ..Step::default() };
        Self { latest, steps: [Arc::new(step)].into(), size_bytes: EPOCH_BYTES, max_bytes }
    }

    /// Returns what was the latest.
    pub(super) fn push(&mut self, latest: Published, cause: Option<String>) -> Published {
        let Snapshot { epoch, now, changes, minutes, .. } = &*latest.snapshot;
        let step = Step {
            epoch: *epoch,
            now: *now,
            times: latest.times,
            changes: changes.clone(),
            minutes: minutes.clone(),
            cause,
        };
        self.size_bytes += step.size_bytes();
        self.steps.push_back(Arc::new(step));
        // Two at least, so that a subscriber who keeps up can follow an epoch of any size.
        while self.size_bytes > self.max_bytes && self.steps.len() > 2 {
            self.size_bytes -= self.steps.pop_front().map_or(0, |step| step.size_bytes());
        }
        std::mem::replace(&mut self.latest, latest)
    }

    /// The latest epoch.
    pub fn latest(&self) -> &Published {
        &self.latest
    }

    /// The oldest epoch that can be read.
    pub fn oldest(&self) -> u64 {
        self.steps[0].epoch
    }

    /// The way from `epoch` to the latest. It is cheap, so that the work can be done without the lock.
    pub fn since(&self, epoch: u64) -> Result<Trail, NoEpoch> {
        let (oldest, latest) = (self.oldest(), self.latest.snapshot.epoch);
        if epoch > latest {
            return Err(NoEpoch::Ahead { latest });
        }
        let index = epoch.checked_sub(oldest).ok_or(NoEpoch::Gone { oldest })? as usize;
        Ok(Trail { steps: self.steps.range(index..).cloned().collect(), latest: self.latest.clone() })
    }
}

/// Some epoch, and all after it.
pub struct Trail {
    steps: Vec<Arc<Step>>,
    latest: Published,
}

impl Trail {
    /// The epochs after the first.
    pub fn steps(&self) -> &[Arc<Step>] {
        &self.steps[1..]
    }

    /// The first epoch.
    pub fn first(&self) -> Published {
        self.after(0)
    }

    /// The epoch that is reached after so many of [`Self::steps`].
    pub fn after(&self, steps: usize) -> Published {
        let [step, later @ ..] = &self.steps[steps.min(self.steps.len() - 1)..] else {
            return self.latest.clone();
        };
        if later.is_empty() {
            return self.latest.clone();
        }
        let mut counts = self.latest.snapshot.counts.clone();
        later.iter().for_each(|step| counts.subtract(&step.changes, ALL_TIME));
        let snapshot = Snapshot { epoch: step.epoch, now: step.now, counts, ..Snapshot::default() };
        Published { snapshot: Arc::new(snapshot), times: step.times }
    }
}

//! The latest epoch and the changes of recent epochs, within a memory limit. A past epoch is read by subtracting the
//! later changes from the latest counts.

use std::collections::VecDeque;
use std::sync::Arc;

use clicktally_dataflow::{ALL_TIME, Counts, Minute};

use crate::cluster::Snapshot;
use crate::format::Times;

/// Roughly how much memory an epoch takes apart from its changes.
const EPOCH_BYTES: usize = 1024;

/// Why an epoch cannot be read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum NoEpoch {
    /// The epoch is older than the history that is kept.
    #[error("that epoch is no longer kept; the oldest is {oldest}")]
    Gone {
        /// The oldest epoch that can be read.
        oldest: u64,
    },
    /// The epoch has not been published yet.
    #[error("that epoch has not happened; the latest is {latest}")]
    Ahead {
        /// The latest published epoch.
        latest: u64,
    },
}

/// An epoch as readers see it.
#[derive(Clone, Default)]
pub struct Published {
    /// The epoch's counts. Only the latest epoch has top lists and totals.
    pub snapshot: Arc<Snapshot>,
    /// The epoch's clock and watermarks.
    pub times: Times,
}

/// The changes that one epoch made.
#[derive(Clone, Default)]
pub struct Step {
    /// The epoch's number.
    pub epoch: u64,
    /// The current minute as of the epoch.
    pub now: Minute,
    /// The epoch's clock and watermarks.
    pub times: Times,
    /// The epoch's changes to the counts.
    pub changes: Counts,
    /// The minutes whose counts changed, in ascending order.
    pub minutes: Vec<Minute>,
    /// What caused the changes, such as `correction fix-1`, or `None` for ordinary events.
    pub cause: Option<String>,
    /// The memory that keeping this step costs.
    size_bytes: usize,
}

/// The latest epoch and the recent epochs that can still be read.
#[derive(Default)]
pub struct History {
    latest: Published,
    /// One step for each readable epoch, oldest first. `new` and `push` never leave it empty.
    steps: VecDeque<Arc<Step>>,
    size_bytes: usize,
    max_bytes: usize,
    /// The part of `max_bytes` that the Bloom filters have taken.
    pub(super) lent_bytes: usize,
}

impl History {
    pub(super) fn new(latest: Published, max_bytes: usize) -> Self {
        let Snapshot { epoch, now, .. } = *latest.snapshot;
        let step = Step { epoch, now, times: latest.times, size_bytes: EPOCH_BYTES, ..Step::default() };
        Self { latest, steps: [Arc::new(step)].into(), size_bytes: EPOCH_BYTES, max_bytes, lent_bytes: 0 }
    }

    /// Adds an epoch, evicts the oldest ones beyond the memory limit, and returns the previous latest epoch.
    pub(super) fn push(&mut self, latest: Published, cause: Option<String>) -> Published {
        let Snapshot { epoch, now, changes, changes_are_sealed, minutes, .. } = &*latest.snapshot;
        let step = Step {
            epoch: *epoch,
            now: *now,
            times: latest.times,
            changes: changes.clone(),
            minutes: minutes.clone(),
            cause,
            size_bytes: EPOCH_BYTES + if *changes_are_sealed { self.max_bytes } else { changes.size_bytes() },
        };
        self.size_bytes += step.size_bytes;
        self.steps.push_back(Arc::new(step));
        // Keep at least two steps, so that a subscriber who keeps up can follow an epoch of any size.
        while self.size_bytes + self.lent_bytes > self.max_bytes && self.steps.len() > 2 {
            self.size_bytes -= self.steps.pop_front().map_or(0, |step| step.size_bytes);
        }
        std::mem::replace(&mut self.latest, latest)
    }

    /// Returns the latest published epoch.
    pub fn latest(&self) -> &Published {
        &self.latest
    }

    /// Returns the number of the oldest epoch that can be read.
    pub fn oldest(&self) -> u64 {
        self.steps[0].epoch
    }

    /// Returns the epochs from `epoch` to the latest. The call is cheap, so the caller can release the state lock
    /// before it does the real work on the trail.
    pub fn since(&self, epoch: u64) -> Result<Trail, NoEpoch> {
        let (oldest, latest) = (self.oldest(), self.latest.snapshot.epoch);
        if epoch > latest {
            return Err(NoEpoch::Ahead { latest });
        }
        let index = epoch.checked_sub(oldest).ok_or(NoEpoch::Gone { oldest })? as usize;
        Ok(Trail { steps: self.steps.range(index..).cloned().collect(), latest: self.latest.clone() })
    }
}

/// A run of consecutive epochs that ends with the latest one.
pub struct Trail {
    steps: Vec<Arc<Step>>,
    latest: Published,
}

impl Trail {
    /// Returns the changes of each epoch after the first, oldest first.
    pub fn steps(&self) -> &[Arc<Step>] {
        &self.steps[1..]
    }

    /// Returns the last epoch of the trail.
    pub fn latest(&self) -> &Published {
        &self.latest
    }

    /// Returns the clock and the watermarks after the first `steps` of [`Self::steps`].
    pub fn times_after(&self, steps: usize) -> Times {
        self.steps[steps.min(self.steps.len() - 1)].times
    }

    /// Reconstructs the first epoch of the trail.
    pub fn first(&self) -> Published {
        self.after(0)
    }

    /// Reconstructs the epoch reached after the first `steps` of [`Self::steps`], or the latest if there are fewer.
    pub fn after(&self, steps: usize) -> Published {
        let [step, later @ ..] = &self.steps[steps.min(self.steps.len() - 1)..] else {
            return self.latest.clone();
        };
        if later.is_empty() {
            return self.latest.clone();
        }
        let mut counts = self.latest.snapshot.counts.clone();
        later.iter().for_each(|step| counts.subtract(&step.changes, ALL_TIME));
        let currencies = Arc::clone(&self.latest.snapshot.currencies);
        let snapshot =
            Snapshot { epoch: step.epoch, now: step.now, counts, currencies, ..Snapshot::default() };
        Published { snapshot: Arc::new(snapshot), times: step.times }
    }
}

//! How long things are kept.

use std::time::Duration;

use clicktally_dataflow::{DAY, Minute};

use crate::cluster::Snapshot;

/// How far behind the clock each thing is given up; `None` is never. Nothing goes before the horizon passes it.
#[derive(Debug, Clone, Copy, Default)]
pub struct Retention {
    /// Ids, and with them the right to change a count.
    pub horizon: Option<Duration>,
    /// The archive's events.
    pub raw: Option<Duration>,
    /// Counts by the minute, the hour and the day. Each outlasts the one before, whatever is given here.
    pub rollups: [Option<Duration>; 3],
}

impl Retention {
    /// Where the horizon is due while the current minute is `now`.
    pub(super) fn horizon_at(&self, now: Minute) -> Minute {
        before(self.horizon, now)
    }

    pub(super) fn first_kept(keep: Option<Duration>, at: &Snapshot) -> Minute {
        before(keep, at.now).min(at.horizon)
    }

    /// The first minute of each rollup that is kept. Whole days go, and never the one that the last hour is in.
    pub(super) fn rollups_at(&self, at: &Snapshot) -> [Minute; 3] {
        let mut finer = at.now.saturating_sub(DAY);
        self.rollups.map(|keep| {
            finer = finer.min(Self::first_kept(keep, at)) / DAY * DAY;
            finer
        })
    }
}

fn before(keep: Option<Duration>, now: Minute) -> Minute {
    keep.map_or(0, |keep| u64::from(now).saturating_sub(keep.as_secs().div_ceil(60)) as Minute)
}

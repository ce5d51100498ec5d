//! The retention settings, and the cutoff minutes that follow from them.

use std::time::Duration;

use clicktally_dataflow::{DAY, Minute};

use crate::cluster::Snapshot;

/// How far behind the clock each kind of data is kept, where `None` means forever. Nothing is deleted before the
/// horizon has passed it.
#[derive(Debug, Clone, Copy, Default)]
pub struct Retention {
    /// How long event ids are kept. Behind the horizon, events can no longer change a count.
    pub horizon: Option<Duration>,
    /// How long the archive keeps raw events.
    pub raw: Option<Duration>,
    /// How long counts are kept by the minute, the hour and the day. Whatever is set here, each rollup is kept at least
    /// as long as the finer one before it.
    pub rollups: [Option<Duration>; 3],
}

impl Retention {
    /// Returns where the horizon should be when the current minute is `now`.
    pub(super) fn horizon_at(&self, now: Minute) -> Minute {
        before(self.horizon, now)
    }

    /// Returns the first minute that the period `keep` retains, which is never after the horizon.
    pub(super) fn first_kept(keep: Option<Duration>, at: &Snapshot) -> Minute {
        before(keep, at.now).min(at.horizon)
    }

    /// Returns the first minute to keep of each rollup. Only whole UTC days are deleted, and the last 24 hours are
    /// always kept.
    pub(super) fn rollups_at(&self, at: &Snapshot) -> [Minute; 3] {
        let mut finer = at.now.saturating_sub(DAY);
        self.rollups.map(|keep| {
            finer = finer.min(Self::first_kept(keep, at)) / DAY * DAY;
            finer
        })
    }
}

/// Returns the minute that is `keep` before `now`, or 0 if there is no limit.
fn before(keep: Option<Duration>, now: Minute) -> Minute {
    keep.map_or(0, |keep| u64::from(now).saturating_sub(keep.as_secs().div_ceil(60)) as Minute)
}

//! A change of the validity rules, which a service makes when it starts with other rules than it logged.

use clicktally_dataflow::{ALL_TIME, Buckets, DataflowError, Metrics, Minute, Query, Rules, Schedule};

use crate::cluster::Snapshot;
use crate::env::MemoryBudget;

/// About what a click takes in memory while it is judged again.
const CLICK_BYTES: usize = 600;

/// The minute from which `rules` have to be put in force, unless they are.
pub(super) fn change(
    schedule: &Schedule,
    rules: Rules,
    from: Option<Minute>,
    latest: &Snapshot,
) -> Option<Minute> {
    let Some(from) = from else {
        // Not after the newest event: one that is stamped ahead of the clock would hold the rules off.
        let from = latest.counts.last_minute().map_or(0, |last| latest.now + u32::from(last >= latest.now));
        return (schedule.at(Minute::MAX) != rules).then_some(from.max(unfrozen(latest)));
    };
    let (from, mut wanted) = (from.max(unfrozen(latest)), schedule.clone());
    wanted.set(from, rules);
    (wanted != *schedule).then_some(from)
}

/// The first minute whose rules may change: `repeat` reads the one before it.
fn unfrozen(latest: &Snapshot) -> Minute {
    latest.horizon + u32::from(latest.horizon > 0)
}

/// The minutes to put the rules in force from, an epoch for each, going back to `from`. Each epoch then
/// judges about as many clicks as the budget has room for, however long the history.
pub(super) fn steps(
    from: Minute,
    latest: &Snapshot,
    budget: MemoryBudget,
) -> Result<Vec<Minute>, DataflowError> {
    let buckets = Buckets::Every(std::num::NonZeroU32::MIN, jiff::tz::TimeZone::UTC);
    let table =
        latest.counts.table(&Query { minutes: from..ALL_TIME.end, buckets, ..Query::default() }, usize::MAX);
    let minutes: Vec<_> =
        table.map_err(std::io::Error::other)?.rows().map(|it| (it.time, it.metrics.clicks)).collect();
    let (mut steps, mut clicks) = (Vec::new(), 0);
    for (minute, more) in minutes.into_iter().rev().filter(|(minute, _)| *minute > from) {
        clicks = more.max(0).saturating_add(clicks);
        if clicks as usize > (budget.unsealed() / CLICK_BYTES).max(1000) {
            steps.push(minute);
            clicks = 0;
        }
    }
    steps.push(from);
    Ok(steps)
}

/// What an epoch changed, in all.
pub(super) fn moved(epoch: &Snapshot) -> Metrics {
    let table = epoch.changes.table(&Query::default(), 1).ok();
    table.and_then(|table| table.rows().next()).map(|row| row.metrics).unwrap_or_default()
}

/// Says what a change did. `moved` is `None` if it changed no count.
pub(super) fn report(from: Minute, rules: Rules, moved: Option<Metrics>) {
    let from =
        if from > 0 { clicktally_dataflow::minute_start(from).to_string() } else { "the start".into() };
    let Some(Metrics { invalid_clicks, cost, .. }) = moved else {
        return tracing::info!(from, %rules, "the validity rules change; no click that is counted changes its verdict");
    };
    tracing::warn!(from, %rules, invalid_clicks, %cost, "the validity rules change, and restate counted clicks by");
}

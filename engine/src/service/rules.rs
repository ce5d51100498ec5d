//! Plans and reports a change of the validity rules. A service makes such a change when it starts with rules that
//! differ from those in its log.

use clicktally_dataflow::{
    ALL_TIME, Buckets, DataflowError, ExtraRules, Metrics, Minute, Query, Rules, Schedule,
};

use crate::cluster::Snapshot;
use crate::env::MemoryBudget;

/// Roughly how much memory a click takes while its validity is evaluated again.
const CLICK_BYTES: usize = 600;

/// Returns the minute from which `rules` must be put in force, or `None` if they already are. Without `from`, the
/// change leaves the counts up to the current minute as they are.
pub(super) fn change(
    schedule: &Schedule,
    (rules, extra): (Rules, &ExtraRules),
    from: Option<Minute>,
    latest: &Snapshot,
) -> Option<Minute> {
    let Some(from) = from else {
        // Start in the next minute at the latest. Starting after the newest event would let a timestamp that is ahead
        // of the clock delay the rules.
        let from = latest.counts.last_minute().map_or(0, |last| latest.now + u32::from(last >= latest.now));
        return (schedule.at(Minute::MAX) != rules || schedule.extra_at(Minute::MAX) != extra)
            .then_some(from.max(unfrozen(latest)));
    };
    let (from, mut wanted) = (from.max(unfrozen(latest)), schedule.clone());
    wanted.set(from, rules);
    wanted.set_extra(from, extra.clone());
    (wanted != *schedule).then_some(from)
}

/// Returns the first minute whose rules may change. It is the one after the horizon, because the `repeat` rule also
/// reads the preceding minute.
fn unfrozen(latest: &Snapshot) -> Minute {
    latest.horizon + u32::from(latest.horizon > 0)
}

/// Splits a rule change into epochs, and returns the minute from which each epoch applies the rules, going back in time
/// to `from`. Each epoch then evaluates about as many clicks as fit in the budget, however long the history is.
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

/// Returns the sum of an epoch's changes to the counts.
pub(super) fn moved(epoch: &Snapshot) -> Metrics {
    let table = epoch.changes.table(&Query::default(), 1).ok();
    table.and_then(|table| table.rows().next()).map(|row| row.metrics).unwrap_or_default()
}

/// Logs a message about the effect of a rule change. `moved` is `None` if no count changed.
pub(super) fn report(from: Minute, (rules, extra): (Rules, &ExtraRules), moved: Option<Metrics>) {
    let rules = if extra == ExtraRules::NONE { rules.to_string() } else { format!("{rules}; {extra}") };
    let from =
        if from > 0 { clicktally_dataflow::minute_start(from).to_string() } else { "the start".into() };
    let Some(Metrics { invalid_clicks, cost, .. }) = moved else {
        return tracing::info!(from, %rules, "the validity rules change; no click that is counted changes its verdict");
    };
    tracing::warn!(from, %rules, invalid_clicks, %cost, "the validity rules change, and restate counted clicks by");
}

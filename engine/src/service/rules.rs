//! A change of the validity rules, which a service makes when it starts with other rules than it logged.

use clicktally_dataflow::{Metrics, Minute, Query, Rules, Schedule};

use crate::Snapshot;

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
        return (schedule.at(Minute::MAX) != rules).then_some(from);
    };
    let mut wanted = schedule.clone();
    wanted.set(from, rules);
    (wanted != *schedule).then_some(from)
}

/// Says what the epoch of a change did.
pub(super) fn report(from: Minute, rules: Rules, after: &Snapshot) {
    let from = jiff::Timestamp::from_second(i64::from(from) * 60).ok().filter(|_| from > 0);
    let from = from.map_or("the start".into(), |time| time.to_string());
    if after.changes.entries() == 0 {
        return tracing::info!(from, %rules, "the validity rules change; no click that is counted changes its verdict");
    }
    let moved = after.changes.table(&Query::default(), 1).ok().and_then(|table| table.rows().next());
    let Metrics { invalid_clicks, cost, .. } = moved.map(|row| row.metrics).unwrap_or_default();
    tracing::warn!(from, %rules, invalid_clicks, %cost, "the validity rules change, and restate counted clicks by");
}

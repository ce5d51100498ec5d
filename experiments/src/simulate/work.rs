//! The requests that a simulated client makes, in order, which are taken from the correctness scenarios.

use std::sync::Arc;

use clicktally_dataflow::{
    Action, Correction, DAY, Event, Id, Key, Minute, OwnedRecord, Record, Records, minute_start,
};
use clicktally_engine::Day;
use rand::RngExt;

use crate::random::Random;
use crate::scenario::{FIRST_MINUTE, Scenario};

/// The time between the two periods of traffic. It is longer than the horizon, where there is one.
pub(super) const PAUSE: Minute = 3 * DAY;
/// The most epochs of a scenario that one period takes.
const EPOCHS: usize = 9;

#[derive(Clone)]
pub(super) enum Request {
    /// Batches that are sent at once, so that they may share an epoch.
    Ingest(Vec<Records>),
    Correct(String, Arc<Correction>),
    Revert(String),
    Close(Day),
    /// Lets [`PAUSE`] pass.
    Pause,
}

/// Returns two periods of traffic, with corrections, reverts and the closing of each period's day.
pub(super) fn requests(random: &mut Random) -> Vec<Request> {
    let mut all = period(random, 0);
    all.push(Request::Pause);
    all.extend(period(random, PAUSE));
    all
}

fn period(random: &mut Random, later: Minute) -> Vec<Request> {
    let scenario = if random.random_bool(0.5) { Scenario::InvalidTraffic } else { Scenario::Mixed };
    let (mut requests, mut in_force) = (Vec::new(), Vec::new());
    for epoch in scenario.script(random.random()).epochs.iter().take(EPOCHS) {
        let events: Vec<_> = epoch.events.iter().flat_map(Records::iter).map(|it| moved(it, later)).collect();
        let batches =
            events.chunks(events.len() / 2 + 1).map(|part| part.iter().map(OwnedRecord::record).collect());
        requests.extend((!events.is_empty()).then(|| Request::Ingest(batches.collect())));
        if let Some((id, correction)) = &epoch.applied {
            in_force.push(format!("{later}-{id}"));
            requests.push(Request::Correct(
                format!("{later}-{id}"),
                Arc::new(moved_correction(correction, later)),
            ));
        }
        if epoch.reverted.is_some() && !in_force.is_empty() {
            requests.push(Request::Revert(in_force.swap_remove(random.random_range(0..in_force.len()))));
        }
    }
    let start = (FIRST_MINUTE + later) / DAY * DAY;
    let day = Day {
        date: minute_start(start).strftime("%Y-%m-%d").to_string(),
        tz: "UTC".into(),
        minutes: start..start + DAY,
        currency: "USD".into(),
        epoch: 0,
        is_forced: true,
        doubts: Default::default(),
    };
    requests.insert(random.random_range(0..=requests.len()), Request::Close(day));
    requests
}

/// Returns an id of a period's own, because the oracle has no horizon that would make it forget the earlier ones.
fn id_in(id: Id<'_>, later: Minute) -> String {
    format!("{later}-{id:?}")
}

fn moved(record: Record<'_>, later: Minute) -> OwnedRecord {
    let (event, later_ms) = (record.event(), i64::from(later) * 60_000);
    let id = id_in(event.id, later);
    OwnedRecord::new(&Event { id: Id::Text(&id), ts_ms: event.ts_ms + later_ms, ..event })
        .expect("it was valid before")
}

fn moved_correction(correction: &Correction, later: Minute) -> Correction {
    let (mut correction, later_ms) = (correction.clone(), i64::from(later) * 60_000);
    for (key, action) in &mut correction.actions {
        *key = Key::new(key.kind(), Id::Text(&id_in(key.id(), later))).expect("it was valid before");
        if let Action::Assert(version) = action {
            *version = moved(version.record(), later);
        }
    }
    correction.adjustments.iter_mut().for_each(|adjustment| adjustment.minute += later);
    for block in &mut correction.blocks {
        (block.from_ms, block.to_ms) = (block.from_ms + later_ms, block.to_ms.saturating_add(later_ms));
    }
    correction
}

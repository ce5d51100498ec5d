//! Measures how long after their event time the events of a range first arrived.

use std::collections::HashMap;
use std::ops::Range;

use clicktally_dataflow::{Filter, Key, Kind, Minute, Record, Records, Selection};
use clicktally_engine::service::{AuditError, RawEventReader};

use super::margin::MARGIN;
use super::spool::{Spool, bucket};

/// The most ids in one lookup. It is kept small because the next epoch waits for the lookup.
const KEYS_AT_ONCE: usize = 2000;

/// The delays at which the arrival curve is sampled, each as a label and a number of minutes.
pub const DELAYS: [(&str, u32); 5] = [("1m", 1), ("5m", 5), ("1h", 60), ("6h", 360), ("1d", 1440)];

/// The arrival curve of a range. It counts distinct events, including voided ones.
#[derive(Debug, Clone, Default)]
pub struct Settling {
    /// The number of events that arrived within each of [`DELAYS`] of their event time.
    pub known: [u64; 5],
    /// The number of events that have arrived so far.
    pub now: u64,
    /// The number of events that first arrived at or after the `since_ms` of the request.
    pub recent: u64,
    /// The latest time at which one of the events first arrived, in Unix milliseconds.
    pub last_ms: i64,
}

/// Computes the arrival curve of the events in `minutes` that have the type `kind` and pass `filter`.
pub fn settling(
    raw: &RawEventReader<'_>,
    minutes: Range<Minute>,
    kind: Kind,
    filter: &Filter,
    since_ms: i64,
) -> Result<Settling, AuditError> {
    let mut curve = Settling::default();
    for day in raw.days(&minutes)? {
        let mut by_id = Spool::new(raw.folder, raw.max_bytes)?;
        raw.copies(&day, day.start.saturating_sub(MARGIN)..day.end + MARGIN, |copy| {
            if copy.record.kind() == kind {
                by_id.push(bucket(copy.record.key()), copy.record, copy.arrival_ms)
            } else {
                Ok(())
            }
        })?;
        by_id.drain(|lot| {
            let mut firsts = HashMap::<Key, (Record<'_>, i64)>::new();
            for (copy, &arrival_ms) in lot.iter() {
                let first = firsts.entry(copy.to_key()).or_insert((copy, arrival_ms));
                *first = (first.0.min(copy), first.1.min(arrival_ms));
            }
            firsts.retain(|_, (it, _)| {
                day.contains(&it.minute())
                    && filter.passes(raw.at.snapshot.catalog.fill_into(*it, &mut Vec::new()).labels())
            });
            // An id's winning copy may be arbitrarily earlier, so ask the dataflow in which minute each id counts.
            for keys in Vec::from_iter(firsts.keys().cloned()).chunks(KEYS_AT_ONCE) {
                let found = raw
                    .service
                    .scanner()?
                    .select(&Selection::Keys(keys.iter().cloned().collect()), keys.len())?;
                let earlier = found.iter().flat_map(Records::iter).filter(|it| it.minute() < day.start);
                earlier.for_each(|event| _ = firsts.remove(event.key()));
            }
            for (event, arrival_ms) in firsts.into_values() {
                for (known, (_, delay)) in curve.known.iter_mut().zip(DELAYS) {
                    *known += u64::from(arrival_ms - event.ts_ms() <= i64::from(delay) * 60_000);
                }
                curve.now += 1;
                curve.recent += u64::from(arrival_ms >= since_ms);
                curve.last_ms = curve.last_ms.max(arrival_ms);
            }
            Ok::<(), AuditError>(())
        })?;
    }
    Ok(curve)
}

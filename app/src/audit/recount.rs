//! Recounts a range from its raw records, a day at a time, and compares the result with the served counts.
//!
//! ```text
//! raw records → by id: dedup and corrections → by minute: validity and counts → compare
//! ```
//!
//! Both stages hand small lots of records to `clicktally-batch`, on all cores.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::ops::Range;

use clicktally_batch::Truth;
use clicktally_dataflow::{
    Action, Buckets, By, Correction, DAY, Dimension, Extra, FullEvent, Key, Labels, Metrics, Minute, Query,
    Record, Records, Row, Schedule,
};
use clicktally_engine::service::{AuditError, RawEventReader};
use parking_lot::Mutex;

use super::margin::MARGIN;
use super::spool::{Lot, Spool, bucket};
use crate::model_scores::corrections_near;

/// The most differing rows that a result lists.
const LISTED: usize = 10_000;

/// A row whose served metrics differ from a recount of its raw records.
#[derive(Debug, Clone)]
pub struct Drift {
    /// The values of the row's six dimensions, and then those of the extra dimensions that were compared.
    pub labels: Labels,
    /// The minute of event time that the row counts.
    pub time: Minute,
    /// The metrics that the service returns.
    pub served: Metrics,
    /// The metrics that the raw records and the corrections give.
    pub recounted: Metrics,
}

impl Drift {
    /// Returns a description of which processing stage went wrong, inferred from the metrics that differ.
    pub fn cause(&self) -> &'static str {
        let events = |it: &Metrics| [it.clicks, it.impressions, it.deliveries, it.conversions];
        let pairs = || events(&self.served).into_iter().zip(events(&self.recounted));
        if pairs().any(|(served, due)| served < due) {
            "archived events are not counted"
        } else if pairs().any(|(served, due)| served > due) {
            "counted events are not in the archive"
        } else if (self.served.invalid_clicks, self.served.invalid_impressions)
            != (self.recounted.invalid_clicks, self.recounted.invalid_impressions)
        {
            "clicks are judged otherwise than the rules say"
        } else {
            "the cost is not that of the events"
        }
    }
}

/// The result of comparing a range's served counts with a recount.
#[derive(Debug, Clone, Default)]
pub struct Reconciled {
    /// The epoch that was checked.
    pub epoch: u64,
    /// The range that was checked.
    pub minutes: Range<Minute>,
    /// When the check ended, in Unix milliseconds.
    pub finished_ms: i64,
    /// The number of clicks in the range, according to the recount.
    pub clicks: i64,
    /// The number of rows that differ.
    pub drift_rows: u64,
    /// The sum of the absolute differences in clicks over those rows.
    pub drift_clicks: u64,
    /// The first rows that differ, up to a limit.
    pub drift: Vec<Drift>,
    /// The number of events that first arrived after an adjustment to their ad and minute. The adjustment may already
    /// have accounted for them.
    pub after_adjustments: u64,
}

/// A correction's action on one event id.
type Ruled = (Key, Action);

/// The corrections in force, with their per-id actions partitioned by spool bucket.
pub(super) struct BucketedCorrections<'a> {
    /// The actions in each bucket, each with the index of its correction.
    actions: BTreeMap<u32, Vec<(usize, &'a Ruled)>>,
    /// The rows of all the corrections that name no id: the adjustments and the blocks.
    pub(super) rest: Correction,
}

impl<'a> BucketedCorrections<'a> {
    pub(super) fn new(corrections: impl IntoIterator<Item = &'a Correction>) -> Self {
        let mut dealt = Self { actions: BTreeMap::new(), rest: Correction::default() };
        for (index, correction) in corrections.into_iter().enumerate() {
            correction
                .actions
                .iter()
                .for_each(|it| dealt.actions.entry(bucket(it.0.bytes())).or_default().push((index, it)));
            dealt.rest.adjustments.extend_from_slice(&correction.adjustments);
            dealt.rest.blocks.extend_from_slice(&correction.blocks);
        }
        dealt
    }

    /// Returns the corrections, oldest first, each reduced to its actions on the ids in `buckets`.
    pub(super) fn of(&self, buckets: Range<u32>) -> Vec<Correction> {
        let mut parts = BTreeMap::<usize, Correction>::new();
        for (index, action) in self.actions.range(buckets).flat_map(|(_, actions)| actions) {
            parts.entry(*index).or_default().actions.push((*action).clone());
        }
        parts.into_values().collect()
    }
}

/// Compares the served counts in `minutes` with a recount from the raw records and the corrections.
pub(crate) fn recount(
    raw: &RawEventReader<'_>,
    minutes: Range<Minute>,
    extras: &[Extra],
) -> Result<Reconciled, AuditError> {
    check_horizon(raw, &minutes)?;
    // A copy that arrives after its click was scored may move the click to an earlier minute.
    let (corrections, mut all) = (corrections_near(raw, &minutes, DAY)?, Reconciled::default());
    let dealt = BucketedCorrections::new(corrections.iter().map(|it| &*it.rows));
    let mut adjusted = HashMap::new();
    for correction in corrections.iter() {
        adjusted.extend(
            correction
                .rows
                .adjustments
                .iter()
                .map(|it| ((it.minute, it.dimensions[0].as_str()), correction.epoch)),
        );
    }
    for day in raw.days(&minutes)? {
        // An id's winning copy may be arbitrarily earlier than the day. Most copies are close together, so the margin
        // is widened only if there is drift to explain.
        let mut found = Reconciled::default();
        for margin in [MARGIN, 2 * DAY, Minute::MAX] {
            found = reconcile_day(raw, &day, margin, &dealt, &adjusted, extras)?;
            if found.drift_rows == 0 || !raw.has_before(day.start.saturating_sub(margin))? {
                break;
            }
        }
        all.add(found);
    }
    Ok(all)
}

/// Visits the events in `minutes` that remain after deduplication and corrections, in no particular order.
pub fn counted_events(
    raw: &RawEventReader<'_>,
    minutes: Range<Minute>,
    mut visit: impl FnMut(&FullEvent<'_>) -> io::Result<()>,
) -> Result<(), AuditError> {
    check_horizon(raw, &minutes)?;
    let corrections = corrections_near(raw, &minutes, DAY)?;
    let dealt = BucketedCorrections::new(corrections.iter().map(|it| &*it.rows));
    for day in raw.days(&minutes)? {
        decide(raw, &day, 2 * DAY, &dealt, &|_| None, |event| visit(&event.full()))?;
    }
    Ok(())
}

/// Recounts and compares one day, searching `margin` minutes before it for earlier copies. `adjusted` maps a minute and
/// an ad to the epoch of their latest adjustment.
fn reconcile_day(
    raw: &RawEventReader<'_>,
    day: &Range<Minute>,
    margin: Minute,
    dealt: &BucketedCorrections<'_>,
    adjusted: &HashMap<(Minute, &str), u64>,
    extras: &[Extra],
) -> Result<Reconciled, AuditError> {
    let mut by_minute = Spool::new(raw.folder, raw.max_bytes / 2)?;
    let adjusted = |event: Record<'_>| {
        let minute = Some(event.minute()).filter(|it| day.contains(it) && !adjusted.is_empty())?;
        adjusted.get(&(minute, event.event().dimensions[0])).copied()
    };
    // Start a minute early, because the `repeat` rule looks at the previous minute.
    let minutes = day.start.saturating_sub(1)..day.end;
    let after_adjustments =
        decide(raw, &minutes, margin, dealt, &adjusted, |event| by_minute.push(event.minute(), event, ()))?;
    let by = Dimension::ALL.iter().copied().map(By::Dimension).chain(extras.iter().copied().map(By::Extra));
    let buckets = Buckets::Every(std::num::NonZeroU32::MIN, jiff::tz::TimeZone::UTC);
    let query = Query { by: by.collect(), buckets, ..Query::default() };
    let (schedule, snapshot) = (&raw.schedule, &raw.at.snapshot);
    let compare = |spool: &Spool<()>, lot: Lot<()>| {
        let Range { start, end } = lot.buckets;
        let looks_back = schedule.at(start).repeat_ms.is_some();
        let before = spool.load(start.saturating_sub(looks_back.into())..start)?;
        let mut records = Vec::from_iter(before.iter().chain(lot.iter()).map(|(record, _)| record));
        // `Truth` keeps its events in a tree, which fills fastest in the order of their ids.
        records.sort_unstable();
        let events = records.into_iter().map(Record::full);
        let query = Query { minutes: start.max(day.start)..end.min(day.end), ..query.clone() };
        let recounted =
            Truth::new(events, [&dealt.rest], schedule).with_catalog(&snapshot.catalog).rows(&query);
        Ok::<_, AuditError>(Reconciled::compare(snapshot.counts.table(&query, usize::MAX)?.rows(), recounted))
    };
    let mut found = Reconciled { after_adjustments, ..Reconciled::default() };
    by_minute.map(compare, |more| {
        found.add(more);
        Ok(())
    })?;
    Ok(found)
}

/// Deduplicates the raw records, applies the corrections, and visits each remaining event in `minutes`.
///
/// `adjusted` gives the epoch of the latest adjustment to an event's ad and minute. Returns the number of events whose
/// first copy arrived after that epoch.
fn decide(
    raw: &RawEventReader<'_>,
    minutes: &Range<Minute>,
    margin: Minute,
    dealt: &BucketedCorrections<'_>,
    adjusted: &(dyn Fn(Record<'_>) -> Option<u64> + Sync),
    mut visit: impl FnMut(Record<'_>) -> io::Result<()>,
) -> Result<u64, AuditError> {
    let by_id = Mutex::new(Spool::new(raw.folder, raw.max_bytes / 2)?);
    let around = minutes.start.saturating_sub(margin)..minutes.end;
    // Unless the margin is wide, spooling all its copies takes less time than picking out those that may matter.
    if around.len() <= minutes.len() * 2 {
        raw.scan_in_parallel(&around, |copies, epochs| {
            let by_id = &mut by_id.lock();
            copies
                .iter()
                .zip(epochs)
                .try_for_each(|(copy, &epoch)| by_id.push(bucket(copy.key()), copy, epoch))
        })?;
    } else {
        raw.copies(minutes, around, |copy| {
            by_id.lock().push(bucket(copy.record.key()), copy.record, copy.epoch)
        })?;
    }
    let decide = |_: &Spool<u64>, lot: Lot<u64>| {
        let corrections = dealt.of(lot.buckets.clone());
        let corrected = HashSet::<_>::from_iter(
            corrections.iter().flat_map(|it| &it.actions).map(|(key, _)| key.bytes()),
        );
        // For each id, the first epoch that had a copy of it, and whether it has several copies or a correction.
        let mut ids = hashbrown::HashMap::new();
        for (copy, &epoch) in lot.iter() {
            let id = ids
                .entry(copy.key())
                .and_modify(|(first, is_open)| (*first, *is_open) = (epoch.min(*first), true));
            id.or_insert_with(|| (epoch, corrected.contains(copy.key())));
        }
        // An id with one copy and no correction leaves nothing to decide.
        let (open, single): (Vec<_>, Vec<_>) =
            lot.iter().map(|(copy, _)| copy).partition(|copy| ids[copy.key()].1);
        let (truth, mut decided) = (
            Truth::new(open.into_iter().map(Record::full), &corrections, &Schedule::default()),
            Records::default(),
        );
        truth.events().try_for_each(|(event, _)| decided.push_full(event)).map_err(io::Error::other)?;
        let events = Records::from_iter(
            decided.iter().chain(single).filter(|event| minutes.contains(&event.minute())),
        );
        let is_after = |event: &Record<'_>| {
            adjusted(*event).is_some_and(|epoch| ids.get(event.key()).is_some_and(|id| id.0 > epoch))
        };
        let after_adjustments = events.iter().filter(is_after).count() as u64;
        io::Result::Ok((events, after_adjustments))
    };
    let mut after_adjustments = 0;
    by_id.into_inner().map(decide, |(events, more)| {
        after_adjustments += more;
        events.iter().try_for_each(&mut visit)
    })?;
    Ok(after_adjustments)
}

fn check_horizon(raw: &RawEventReader<'_>, minutes: &Range<Minute>) -> Result<(), AuditError> {
    let horizon = raw.at.snapshot.horizon;
    let forgotten = AuditError::Forgotten {
        what: "the horizon leaves counts open to reconciliation",
        from: clicktally_dataflow::minute_start(horizon),
    };
    if minutes.start < horizon { Err(forgotten) } else { Ok(()) }
}

impl Reconciled {
    /// Adds what was found in a later range.
    fn add(&mut self, later: Self) {
        self.clicks += later.clicks;
        self.drift_rows += later.drift_rows;
        self.drift_clicks += later.drift_clicks;
        self.after_adjustments += later.after_adjustments;
        self.drift.extend(later.drift.into_iter().take(LISTED - self.drift.len()));
    }

    /// Merges the served and recounted rows, and returns the differences. Both must be sorted by labels and time.
    fn compare(served: impl Iterator<Item = Row>, recounted: Vec<Row>) -> Self {
        let mut found = Self::default();
        let (mut served, mut recounted) = (served.peekable(), recounted.into_iter().peekable());
        let key = |row: &Row| (row.labels.clone(), row.time);
        while let Some((labels, time)) = served.peek().into_iter().chain(recounted.peek()).map(key).min() {
            let is_it = |row: &Row| row.time == time && row.labels == labels;
            let [served, recounted] = [served.next_if(is_it), recounted.next_if(is_it)]
                .map(|row| Metrics { unique_users: 0, ..row.map(|row| row.metrics).unwrap_or_default() });
            found.clicks += recounted.clicks;
            if served != recounted {
                found.drift_rows += 1;
                found.drift_clicks += served.clicks.abs_diff(recounted.clicks);
                found.drift.extend((found.drift.len() < LISTED).then_some(Drift {
                    labels,
                    time,
                    served,
                    recounted,
                }));
            }
        }
        found
    }
}

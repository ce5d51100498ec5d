//! Counts a range again from its raw records, a day at a time, and compares that with what is served.
//!
//! ```text
//! raw records → by id: dedup and corrections → by minute: validity and counts → compare
//! ```

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::ops::Range;

use clicktally_batch::Truth;
use clicktally_dataflow::{
    Action, Buckets, By, Correction, DAY, Dimension, Event, Key, Labels, Metrics, Minute, OwnedRecord, Query,
    Record, Records, Row, Schedule,
};
use clicktally_engine::service::{AuditError, RawEventReader};

use super::margin::MARGIN;
use super::spool::{Spool, bucket};

/// How many of the rows that differ are listed.
const LISTED: usize = 10_000;

/// A row that is served otherwise than its raw records give.
#[derive(Debug, Clone)]
pub struct Drift {
    /// Its six dimensions.
    pub labels: Labels,
    /// Its minute.
    pub time: Minute,
    /// What is served.
    pub served: Metrics,
    /// What should be.
    pub recounted: Metrics,
}

impl Drift {
    /// Which stage has gone wrong.
    pub fn cause(&self) -> &'static str {
        let events = |it: &Metrics| [it.clicks, it.impressions, it.deliveries, it.conversions];
        let pairs = || events(&self.served).into_iter().zip(events(&self.recounted));
        if pairs().any(|(served, due)| served < due) {
            "archived events are not counted"
        } else if pairs().any(|(served, due)| served > due) {
            "counted events are not in the archive"
        } else if self.served.invalid_clicks != self.recounted.invalid_clicks {
            "clicks are judged otherwise than the rules say"
        } else {
            "the cost is not that of the events"
        }
    }
}

/// What a reconciliation found.
#[derive(Debug, Clone, Default)]
pub struct Reconciled {
    /// The epoch that was checked.
    pub epoch: u64,
    /// The range that was checked.
    pub minutes: Range<Minute>,
    /// When the check ended, in Unix milliseconds.
    pub finished_ms: i64,
    /// The clicks of the range, as recounted.
    pub clicks: i64,
    /// How many rows differ,
    pub drift_rows: u64,
    /// and by how many clicks, up or down.
    pub drift_clicks: u64,
    /// The first of them.
    pub drift: Vec<Drift>,
    /// How many events first came after an adjustment of their ad and minute, which may have stood for them.
    pub after_adjustments: u64,
}

type Ruled = (Key, Action);

/// The corrections in force, ready to be dealt out by bucket.
pub(super) struct Dealt<'a> {
    actions: BTreeMap<u32, Vec<(usize, &'a Ruled)>>,
    /// All their rows that name no id.
    pub(super) rest: Correction,
}

impl<'a> Dealt<'a> {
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

    /// What each says of the ids in these buckets, oldest first.
    pub(super) fn of(&self, buckets: Range<u32>) -> Vec<Correction> {
        let mut parts = BTreeMap::<usize, Correction>::new();
        for (index, action) in self.actions.range(buckets).flat_map(|(_, actions)| actions) {
            parts.entry(*index).or_default().actions.push((*action).clone());
        }
        parts.into_values().collect()
    }
}

/// Compares what is served with what the raw records and the corrections give.
pub(crate) fn recount(raw: &RawEventReader<'_>, minutes: Range<Minute>) -> Result<Reconciled, AuditError> {
    check_horizon(raw, &minutes)?;
    let (corrections, mut all) = (raw.corrections()?, Reconciled::default());
    let dealt = Dealt::new(corrections.iter().map(|it| &*it.rows));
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
        // A copy that beats one of the day's may be of any time before. Most are near, so look far only to explain drift.
        let mut found = Reconciled::default();
        for margin in [MARGIN, 2 * DAY, Minute::MAX] {
            found = reconcile_day(raw, &day, margin, &dealt, &adjusted)?;
            if found.drift_rows == 0 || !raw.has_before(day.start.saturating_sub(margin))? {
                break;
            }
        }
        all.clicks += found.clicks;
        all.drift_rows += found.drift_rows;
        all.drift_clicks += found.drift_clicks;
        all.after_adjustments += found.after_adjustments;
        all.drift.extend(found.drift.into_iter().take(LISTED - all.drift.len()));
    }
    Ok(all)
}

/// Visits the events that are left after dedup and corrections, in no order.
pub fn counted_events(
    raw: &RawEventReader<'_>,
    minutes: Range<Minute>,
    mut visit: impl FnMut(&Event<'_>) -> io::Result<()>,
) -> Result<(), AuditError> {
    check_horizon(raw, &minutes)?;
    let corrections = raw.corrections()?;
    let dealt = Dealt::new(corrections.iter().map(|it| &*it.rows));
    raw.days(&minutes)?.iter().try_for_each(|day| decide(raw, day, 2 * DAY, &dealt, |event, _| visit(event)))
}

fn reconcile_day(
    raw: &RawEventReader<'_>,
    day: &Range<Minute>,
    margin: Minute,
    dealt: &Dealt<'_>,
    adjusted: &HashMap<(Minute, &str), u64>,
) -> Result<Reconciled, AuditError> {
    let (mut found, mut by_minute) = (Reconciled::default(), Spool::new(raw.folder, raw.max_bytes / 2)?);
    // The `repeat` rule reads the minute before.
    decide(raw, &(day.start.saturating_sub(1)..day.end), margin, dealt, |event, first_epoch| {
        let record = OwnedRecord::new(event).map_err(io::Error::other)?;
        let minute = record.record().minute();
        let adjustment = adjusted.get(&(minute, event.dimensions[0])).filter(|_| day.contains(&minute));
        found.after_adjustments += u64::from(adjustment.is_some_and(|epoch| first_epoch() > *epoch));
        by_minute.push(minute, record.record(), ())
    })?;
    let mut before = Records::default();
    by_minute.drain(|lot| {
        let minutes = lot.buckets.start.max(day.start)..lot.buckets.end.min(day.end);
        let events = before.iter().chain(lot.iter().map(|(record, _)| record)).map(Record::event);
        let by = Dimension::ALL.iter().copied().map(By::Dimension).collect();
        let buckets = Buckets::Every(std::num::NonZeroU32::MIN, jiff::tz::TimeZone::UTC);
        let query = Query { minutes, by, buckets, ..Query::default() };
        let recounted = Truth::new(events, [&dealt.rest], &raw.schedule).rows(&query);
        found.compare(raw.at.snapshot.counts.table(&query, usize::MAX)?.rows(), recounted);
        before = lot
            .iter()
            .map(|(record, _)| record)
            .filter(|record| record.minute() + 1 == lot.buckets.end)
            .collect();
        Ok::<(), AuditError>(())
    })?;
    Ok(found)
}

/// Visits each event in `minutes`, with a way to find the epoch that its first copy came in.
fn decide(
    raw: &RawEventReader<'_>,
    minutes: &Range<Minute>,
    margin: Minute,
    dealt: &Dealt<'_>,
    mut visit: impl FnMut(&Event<'_>, &dyn Fn() -> u64) -> io::Result<()>,
) -> Result<(), AuditError> {
    let mut by_id = Spool::new(raw.folder, raw.max_bytes / 2)?;
    raw.copies(minutes, minutes.start.saturating_sub(margin)..minutes.end, |copy| {
        by_id.push(bucket(copy.record.key()), copy.record, copy.epoch)
    })?;
    by_id.drain(|lot| {
        let (corrections, firsts) = (dealt.of(lot.buckets.clone()), std::cell::OnceCell::new());
        let first_epochs = || {
            let mut firsts = HashMap::new();
            for (event, &epoch) in lot.iter().map(|(record, epoch)| (record.event(), epoch)) {
                firsts
                    .entry((event.kind, event.id))
                    .and_modify(|first| *first = epoch.min(*first))
                    .or_insert(epoch);
            }
            firsts
        };
        let truth =
            Truth::new(lot.iter().map(|(record, _)| record.event()), &corrections, &Schedule::default());
        let mut events = truth
            .events()
            .map(|(event, _)| event)
            .filter(|event| minutes.contains(&((event.ts_ms / 60_000) as Minute)));
        Ok(events.try_for_each(|it| {
            visit(it, &|| firsts.get_or_init(first_epochs).get(&(it.kind, it.id)).copied().unwrap_or(0))
        })?)
    })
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
    /// Both are in the order of their labels and times.
    fn compare(&mut self, served: impl Iterator<Item = Row>, recounted: Vec<Row>) {
        let (mut served, mut recounted) = (served.peekable(), recounted.into_iter().peekable());
        let key = |row: &Row| (row.labels.clone(), row.time);
        while let Some((labels, time)) = served.peek().into_iter().chain(recounted.peek()).map(key).min() {
            let is_it = |row: &Row| row.time == time && row.labels == labels;
            let [served, recounted] = [served.next_if(is_it), recounted.next_if(is_it)]
                .map(|row| Metrics { unique_users: 0, ..row.map(|row| row.metrics).unwrap_or_default() });
            self.clicks += recounted.clicks;
            if served != recounted {
                self.drift_rows += 1;
                self.drift_clicks += served.clicks.abs_diff(recounted.clicks);
                self.drift.extend((self.drift.len() < LISTED).then_some(Drift {
                    labels,
                    time,
                    served,
                    recounted,
                }));
            }
        }
    }
}

//! What a simulated client knows that the service has, and the comparison of the service's answers with the batch oracle.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU32;
use std::sync::Arc;

use clicktally_batch::Truth;
use clicktally_dataflow::{
    ALL_TIME, Buckets, By, Correction, DAY, Dimension, Kind, Metrics, Minute, Money, Query, Records, Rules,
    Schedule,
};
use clicktally_engine::service::{Published, Service};
use clicktally_engine::{BillingError, Day};

/// The source under which each batch's number is logged, as if it were a partition of a topic.
pub(super) const SOURCE: &str = "simulation";

/// A statement's clicks, invalid clicks and cost, by advertiser, campaign and ad.
type Statement = BTreeMap<Vec<String>, (i64, i64, Money)>;

/// A write that has been sent.
#[derive(Clone)]
pub(super) enum Write {
    Batch(i32, Records),
    Correct(String, Arc<Correction>),
    Revert(String),
    Close(Day, Statement),
}

#[derive(Clone, Default)]
pub(super) struct Model {
    /// The writes that were acknowledged, or seen after a restart. None may ever be lost.
    pub(super) known: Vec<Write>,
    /// The writes that have had no answer. Each may have been logged or not.
    pub(super) unanswered: Vec<Write>,
    pub(super) rules: Rules,
    /// The first minute whose counts by the minute, and whose raw events, retention cannot have deleted.
    pub(super) kept_from: Minute,
    watermark_ms: i64,
}

/// Why the service's answers could not be confirmed.
pub(super) enum Mismatch {
    /// A read failed, which is right only if a file is damaged.
    Unreadable(String),
    Wrong(String),
    /// A restored backup was rightly refused, because it has an unacknowledged epoch that the original then lost.
    Forked,
}

pub(super) fn expect<T: PartialEq + std::fmt::Debug>(
    what: &str,
    served: T,
    expected: T,
) -> Result<(), Mismatch> {
    let brief = |value: T| format!("{value:?}").chars().take(400).collect::<String>();
    if served == expected {
        return Ok(());
    }
    Err(Mismatch::Wrong(format!("{what}: expected {}, and found {}", brief(expected), brief(served))))
}

pub(super) fn unreadable(error: impl ToString) -> Mismatch {
    Mismatch::Unreadable(error.to_string())
}

impl Model {
    /// Finds out which of the unanswered writes a restarted service has.
    pub(super) fn resolve(&mut self, service: &Service) {
        let state = service.state();
        self.known.extend(self.unanswered.drain(..).filter(|write| match write {
            Write::Batch(number, _) => {
                state.offsets.get(SOURCE).is_some_and(|it| it.next.contains_key(number))
            }
            Write::Correct(id, _) => state.corrections.iter().any(|it| it.id == *id),
            Write::Revert(id) => {
                state.corrections.iter().any(|it| it.id == *id && it.reverted_epoch.is_some())
            }
            Write::Close(day, _) => state.days.contains_key(&day.date),
        }));
    }

    /// Checks that the service has exactly the known writes, each once, and that its answers are the oracle's.
    pub(super) fn compare(&mut self, service: &Service) -> Result<(), Mismatch> {
        let (Published { snapshot, times }, days, numbers) = {
            let state = service.state();
            let numbers = state.offsets.get(SOURCE).map(|it| BTreeSet::from_iter(it.next.keys().copied()));
            (state.history.latest().clone(), state.days.clone(), numbers.unwrap_or_default())
        };
        let watermark_ms = times.watermark_ms(Kind::Click);
        expect("the watermark has kept up", watermark_ms >= self.watermark_ms, true)?;
        self.watermark_ms = watermark_ms;
        expect("the batches", numbers, self.batches().map(|(number, _)| number).collect())?;
        let (truth, received) = (self.truth(), self.received());
        let totals = (snapshot.totals.counted, snapshot.totals.duplicates);
        expect(
            "the counted and duplicates",
            totals,
            (truth.distinct() as u64, received - truth.distinct() as u64),
        )?;
        let by = Vec::from_iter(Dimension::ALL.iter().copied().map(By::Dimension).chain([By::Reason]));
        for (minutes, step) in [(self.kept_from..ALL_TIME.end, 1), (ALL_TIME, DAY)] {
            let buckets =
                Buckets::Every(NonZeroU32::new(step).expect("a step is not 0"), jiff::tz::TimeZone::UTC);
            let query = Query { minutes, by: by.clone(), buckets, ..Query::default() };
            let table = snapshot.counts.table(&query, usize::MAX).map_err(unreadable)?;
            let served: Vec<_> = table.rows().filter(|row| row.metrics != Metrics::default()).collect();
            let mut expected = truth.rows(&query);
            expected.iter_mut().for_each(|row| row.metrics.unique_users = 0);
            expected.retain(|row| row.metrics != Metrics::default());
            let same = served.iter().zip(&expected).take_while(|(a, b)| a == b).count();
            expect("a row of the counts", served.get(same), expected.get(same))?;
        }
        let closed = self
            .known
            .iter()
            .filter_map(|it| if let Write::Close(day, it) = it { Some((day, it)) } else { None });
        expect(
            "the closed days",
            Vec::from_iter(days.keys()),
            closed.clone().map(|(day, _)| &day.date).collect(),
        )?;
        for (day, frozen) in closed {
            let (mut first, mut sum) = (None, Statement::new());
            let read = service.read_day::<BillingError>(&days[&day.date], |page| {
                for line in page.lines.iter() {
                    let total = sum.entry(line.labels.map(String::from).into()).or_default();
                    (total.0, total.1) = (total.0 + line.clicks, total.1 + line.invalid_clicks);
                    total.2 += line.cost;
                }
                first.get_or_insert_with(|| sum.clone());
                Ok(())
            });
            read.map_err(unreadable)?;
            sum.retain(|_, line| *line != Default::default());
            expect("a statement", first.as_ref(), Some(frozen))?;
            expect("a statement with its restatements", sum, statement(&truth, day))?;
        }
        Ok(())
    }

    /// Returns the number of raw events that retention cannot have deleted, copies included.
    pub(super) fn kept_copies(&self) -> usize {
        self.batches().flat_map(|(_, it)| it.iter()).filter(|it| it.minute() >= self.kept_from).count()
    }

    /// Forgets how far the watermark has come, since a restore may lose the last ticks of the clock.
    pub(super) fn forget_watermark(&mut self) {
        self.watermark_ms = 0;
    }

    pub(super) fn statement(&self, day: &Day) -> Statement {
        statement(&self.truth(), day)
    }

    fn received(&self) -> u64 {
        self.batches().map(|(_, records)| records.len() as u64).sum()
    }

    fn batches(&self) -> impl Iterator<Item = (i32, &Records)> {
        self.known
            .iter()
            .filter_map(|it| if let Write::Batch(number, it) = it { Some((*number, it)) } else { None })
    }

    fn truth(&self) -> Truth<'_> {
        let (mut corrections, mut schedule) = (Vec::new(), Schedule::default());
        for write in &self.known {
            match write {
                Write::Correct(id, rows) if corrections.iter().all(|(other, _)| *other != id) => {
                    corrections.push((id, &**rows))
                }
                Write::Revert(id) => corrections.retain(|(other, _)| *other != id),
                _ => {}
            }
        }
        schedule.set(0, self.rules);
        let copies = self.batches().flat_map(|(_, records)| records.iter()).map(|record| record.event());
        Truth::new(copies, corrections.into_iter().map(|(_, rows)| rows), &schedule)
    }
}

fn statement(truth: &Truth<'_>, day: &Day) -> Statement {
    let by = [Dimension::AdvertiserId, Dimension::CampaignId, Dimension::AdId].map(By::Dimension).into();
    let rows =
        truth.rows(&Query { minutes: day.minutes.clone(), by, ..Query::default() }).into_iter().map(|row| {
            let labels = row.labels.texts().chain(["", "", ""]).take(3).map(String::from).collect();
            (labels, (row.metrics.clicks, row.metrics.invalid_clicks, row.metrics.cost))
        });
    rows.filter(|(_, line)| *line != Default::default()).collect()
}

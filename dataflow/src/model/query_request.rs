//! A user's question, and the rows that answer it.

use std::ops::Range;

use super::event::Dimension;
use super::labels::Labels;
use super::metrics::{Metric, Metrics};
use super::query::{By, Filter, Query, Ranking, Row, TopK, Window, leaders};
use super::time::{ALL_TIME, Buckets, Minute};

/// What a user asks: a [`Query`] whose range may move with the clock, and what to show of its rows.
#[derive(Debug, Clone)]
pub struct QueryRequest {
    /// The range of time.
    pub window: Window,
    /// Only these values of the dimensions.
    pub filter: Filter,
    /// A row for each combination of these,
    pub by: Vec<By>,
    /// and each of these.
    pub buckets: Buckets,
    /// The numbers to show.
    pub metrics: Vec<Metric>,
    /// Whether each series has a row for every bucket, rather than only for those that are not zero.
    pub fill_zero: bool,
}

impl QueryRequest {
    /// The query that it is while the current minute is `now`.
    pub fn at(&self, now: Minute) -> Query {
        Query {
            minutes: self.window.at(now),
            filter: self.filter.clone(),
            by: self.by.clone(),
            buckets: self.buckets.clone(),
        }
    }

    /// The dimensions that it reads.
    pub fn dimensions(&self) -> impl Iterator<Item = Dimension> {
        let by = self
            .by
            .iter()
            .filter_map(|by| if let By::Dimension(dimension) = by { Some(*dimension) } else { None });
        by.chain(self.filter.dimensions())
    }

    /// Whether it asks for `unique_users`, which takes a scan of the clicks beside the counts.
    pub fn counts_users(&self) -> bool {
        self.metrics.contains(&Metric::UniqueUsers)
    }

    /// Whether it asks about invalid clicks, of which there are none without rules.
    pub fn asks_validity(&self) -> bool {
        self.by.contains(&By::Reason)
            || self.metrics.iter().any(|it| matches!(it, Metric::InvalidClicks | Metric::BillableClicks))
    }

    /// Returns a warning if it asks for `cost`, and the billable events in `total` cost nothing at all.
    pub fn cost_warning(&self, total: &Metrics) -> Option<&'static str> {
        let billable = total.clicks - total.invalid_clicks + total.impressions + total.conversions;
        (self.metrics.contains(&Metric::Cost) && billable > 0 && total.cost.nanos() == 0).then_some(
            "the cost is 0, as it is when no event has a price; a price is read from the columns price and pricing, \
             or from those that --map price=COLUMN and --set pricing=cpc name",
        )
    }

    /// The rows to show, of `all` that answer [`Self::at`] `now`. With `fill_zero` there may be very many.
    pub fn rows<'a, I: Iterator<Item = Row> + 'a>(
        &'a self,
        all: impl Fn() -> I,
        now: Minute,
    ) -> Box<dyn Iterator<Item = Row> + 'a> {
        let shown = || all().filter(|row| !row.metrics.is_zero(&self.metrics));
        if !self.fill_zero {
            return Box::new(shown());
        }
        // An open end of the range is filled only as far as the rows go.
        let Range { start, end } = self.window.at(now);
        let start = if start > ALL_TIME.start { Some(start) } else { shown().map(|row| row.time).min() };
        let end = if end < ALL_TIME.end {
            Some(end)
        } else {
            shown().map(|row| row.time).max().map(|time| self.buckets.end(time))
        };
        let minutes = match (&self.buckets, start.zip(end)) {
            (Buckets::All, _) => 0..1,
            (_, Some((start, end))) => start..end,
            (_, None) => 0..0,
        };
        let mut rows = shown().peekable();
        let mut series =
            self.by.is_empty().then(Labels::default).or_else(|| rows.peek().map(|row| row.labels.clone()));
        let mut times = self.buckets.starts(minutes.clone());
        Box::new(std::iter::from_fn(move || {
            let time = match times.next() {
                Some(time) => time,
                None => {
                    series = Some(rows.peek()?.labels.clone());
                    times = self.buckets.starts(minutes.clone());
                    times.next()?
                }
            };
            let labels = series.clone()?;
            let row = rows.next_if(|row| row.labels == labels && row.time == time);
            Some(row.unwrap_or(Row { labels, time, metrics: Metrics::default() }))
        }))
    }

    /// The list that the dataflow can keep of this question's top, if it ranks ads by clicks.
    pub fn ranking(&self, depth: usize) -> Option<Ranking> {
        let is_kept = self.by == [By::Dimension(Dimension::AdId)] && self.metrics == [Metric::Clicks];
        is_kept.then(|| Ranking { window: self.window.clone(), filter: self.filter.clone(), depth })
    }

    /// The `depth` rows that are highest in the first metric.
    pub fn top(&self, rows: impl Iterator<Item = Row>, depth: usize) -> TopK {
        let metric = self.metrics.first().copied().unwrap_or(Metric::Clicks);
        leaders(rows.map(|row| (row.labels, row.metrics.get(metric))), depth)
    }
}

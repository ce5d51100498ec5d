//! A query as a user states it, and the shaping of its result rows: dropping zeros, filling gaps and ranking.

use std::collections::BTreeMap;
use std::ops::Range;

use super::event::Dimension;
use super::extras::Extra;
use super::labels::Labels;
use super::measure::Measure;
use super::metrics::{Metric, Metrics};
use super::query::{By, Filter, Query, Ranking, Row, TopK, Window, leaders};
use super::time::{ALL_TIME, Buckets, Minute};

/// A user's request: a [`Query`] whose time range may move with the clock, and what to show of its rows.
#[derive(Debug, Clone)]
pub struct QueryRequest {
    /// The time range to read.
    pub window: Window,
    /// The dimension values that an event must have to be counted.
    pub filter: Filter,
    /// The columns to group by. Each combination of their values is one series of rows.
    pub by: Vec<By>,
    /// The time buckets that divide each series into rows.
    pub buckets: Buckets,
    /// The metrics to show.
    pub shown: Vec<Measure>,
    /// The sums that `shown` is computed from.
    pub metrics: Vec<Metric>,
    /// Whether there is a top list for each value of the first column of `by`, rather than one for all rows.
    pub is_per_value: bool,
    /// The currency dimension, with the deployment's currency as its default.
    pub currency: Extra,
    /// Whether each series has a row for every bucket, rather than only for the buckets that are not zero.
    pub fill_zero: bool,
}

impl QueryRequest {
    /// Returns the query that this request stands for when the current minute is `now`.
    pub fn at(&self, now: Minute) -> Query {
        Query {
            minutes: self.window.at(now),
            filter: self.filter.clone(),
            by: self.by.clone(),
            buckets: self.buckets.clone(),
        }
    }

    /// Returns the built-in dimensions that the request groups or filters by. A dimension may appear twice.
    pub fn dimensions(&self) -> impl Iterator<Item = Dimension> {
        let by = self
            .by
            .iter()
            .filter_map(|by| if let By::Dimension(dimension) = by { Some(*dimension) } else { None });
        by.chain(self.filter.dimensions())
    }

    /// Returns whether the answer may depend on a currency or a declared dimension.
    pub fn reads_extras(&self) -> bool {
        self.filter.has_extras()
            || self.metrics.contains(&Metric::Cost)
            || self.by.iter().any(|by| matches!(by, By::Extra(_)))
    }

    /// Returns whether the request asks for `unique_users`, which needs a scan of the clicks as well as the counts.
    pub fn counts_users(&self) -> bool {
        self.metrics.contains(&Metric::UniqueUsers)
    }

    /// Returns whether the request asks about invalid clicks, which exist only if validity rules are on.
    pub fn asks_validity(&self) -> bool {
        self.by.contains(&By::Reason)
            || self.metrics.iter().any(|it| {
                matches!(it, Metric::InvalidClicks | Metric::BillableClicks | Metric::InvalidImpressions)
            })
    }

    /// Returns a warning if the request asks for `cost`, and `total` has billable events but a cost of zero.
    pub fn cost_warning(&self, total: &Metrics) -> Option<&'static str> {
        let billable = total.clicks - total.invalid_clicks + total.impressions - total.invalid_impressions
            + total.conversions;
        (self.metrics.contains(&Metric::Cost) && billable > 0 && total.cost.nanos() == 0).then_some(
            "the cost is 0, as it is when no event has a price; a price is read from the columns price and pricing, \
             or from those that --map price=COLUMN and --set pricing=cpc name",
        )
    }

    /// Returns the rows to show. `all` yields the sorted result of [`Self::at`] for `now`, and may be called several
    /// times. Rows that are zero in every requested metric are dropped, unless `fill_zero` is set: then each series
    /// that remains gets a row for every bucket, so there may be very many.
    pub fn rows<'a, I: Iterator<Item = Row> + 'a>(
        &'a self,
        all: impl Fn() -> I,
        now: Minute,
    ) -> Box<dyn Iterator<Item = Row> + 'a> {
        let shown = || all().filter(|row| !row.metrics.is_zero(&self.metrics));
        if !self.fill_zero {
            return Box::new(shown());
        }
        // Where the range is unbounded, zeros are filled in only as far as the first or last row.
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

    /// Returns the top-k list that the dataflow can maintain for this request, or `None` unless the request ranks ads
    /// by clicks.
    pub fn ranking(&self, depth: usize) -> Option<Ranking> {
        let is_kept =
            self.by == [By::Dimension(Dimension::AdId)] && self.shown == [Measure::Sum(Metric::Clicks)];
        is_kept.then(|| Ranking { window: self.window.clone(), filter: self.filter.clone(), depth })
    }

    /// Returns at most `depth` of the rows that are highest in the first metric, of those where it is above zero. With
    /// `is_per_value`, returns such a list for each value in turn.
    pub fn top(&self, rows: impl Iterator<Item = Row>, depth: usize) -> TopK {
        let totals =
            rows.map(|row| (self.rank(&row.metrics), row.labels)).map(|(value, labels)| (labels, value));
        if !self.is_per_value {
            return leaders(totals, depth);
        }
        let mut lists = BTreeMap::<Labels, TopK>::new();
        for total in totals.filter(|(_, value)| *value > 0) {
            let list = lists.entry(Labels::new([total.0.first()])).or_default();
            list.push(total);
            if list.len() > depth.saturating_mul(2) {
                *list = leaders(std::mem::take(list), depth);
            }
        }
        lists.into_values().flat_map(|list| leaders(list, depth)).collect()
    }

    /// Returns the value that a top list ranks a row by, which is 0 for a missing ratio.
    #[inline]
    pub fn rank(&self, metrics: &Metrics) -> i128 {
        self.shown.first().and_then(|measure| measure.of(metrics)).unwrap_or(0)
    }
}

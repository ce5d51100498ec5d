//! Maintains a query's result from epoch to epoch, and reports the changes as diffs of its rows.

use std::ops::Range;

use clicktally_dataflow::{Counts, Labels, Metrics, Minute, Query, QueryError, QueryRequest, Row, TopK};
use hashbrown::HashMap;

use super::currencies::{CurrencyCheck, MixedCurrency};

/// The memory for the rows of a check of the currencies.
const CHECK_BYTES: usize = 16 << 20;

/// A row that leaves a result (−1) or enters it (+1).
pub type Change<T> = (T, i8);

/// The result of a query, maintained incrementally so that an update costs in proportion to what changed.
pub struct View {
    question: QueryRequest,
    max_rows: usize,
    /// The range of minutes that `rows` covers, which is empty at first.
    minutes: Range<Minute>,
    rows: HashMap<(Labels, Minute), Metrics>,
    /// The currencies of the rows' costs, once there may be several.
    currencies: Option<CurrencyCheck>,
}

impl View {
    /// Creates an empty view. The first call of [`Self::advance`] fills it.
    pub fn new(question: QueryRequest, max_rows: usize) -> Self {
        Self { question, max_rows, minutes: 0..0, rows: HashMap::new(), currencies: None }
    }

    /// Tells the view that from now on a cost may be in another currency than the deployment's.
    pub fn expect_currencies(&mut self) {
        if self.currencies.is_none() && CurrencyCheck::applies_to(&self.question) {
            let (mut check, default) = (CurrencyCheck::default(), self.question.currency.default_value());
            self.rows().for_each(|row| check.add_row(default, &row, 0..self.question.by.len()));
            self.currencies = Some(check);
        }
    }

    /// Fails if the rows add up costs in several currencies.
    pub fn check_currency(&self) -> Result<(), MixedCurrency> {
        self.currencies.as_ref().map_or(Ok(()), CurrencyCheck::verdict)
    }

    /// Updates the view to `counts`, which differ by `changes` from the counts of the previous call. Returns the diffs
    /// in row order, each old row before its replacement. Fails if the view would exceed `max_rows`.
    pub fn advance(
        &mut self,
        counts: &Counts,
        changes: &Counts,
        now: Minute,
    ) -> Result<Vec<Change<Row>>, QueryError> {
        let query = self.question.at(now);
        let before = std::mem::replace(&mut self.minutes, query.minutes.clone());
        let moved = counts.moved(changes, before, query.minutes.clone());
        let query = Query { minutes: clicktally_dataflow::ALL_TIME, ..query };
        if let Some(check) = &mut self.currencies {
            check.add(&moved, &query, self.question.currency, CHECK_BYTES)?;
        }
        let shown = &self.question.metrics;
        let mut diffs = Vec::new();
        let table = moved.table(&query, self.max_rows.saturating_mul(2)).map_err(|error| match error {
            QueryError::TooManyRows(_) => QueryError::TooManyRows(self.max_rows),
            other => other,
        })?;
        for delta in table.rows().filter(|delta| !delta.metrics.is_zero(shown)) {
            let key = (delta.labels.clone(), delta.time);
            let old = self.rows.remove(&key);
            let mut new = old.unwrap_or_default();
            new += delta.metrics;
            let new = Some(new).filter(|new| !new.is_zero(shown));
            self.rows.extend(new.map(|new| (key, new)));
            let versions = [(old, -1), (new, 1)].into_iter();
            diffs.extend(
                versions
                    .filter_map(|(metrics, diff)| Some((Row { metrics: metrics?, ..delta.clone() }, diff))),
            );
        }
        if self.rows.len() > self.max_rows { Err(QueryError::TooManyRows(self.max_rows)) } else { Ok(diffs) }
    }

    /// Returns whether the query's range at `now` differs from the range that the view covers. Only then does
    /// [`Self::advance`] read `counts`.
    pub fn moves(&self, now: Minute) -> bool {
        self.minutes != self.question.window.at(now)
    }

    /// Returns the memory that the view's table of rows takes.
    pub fn size_bytes(&self) -> usize {
        self.rows.allocation_size()
    }

    /// Returns the current rows, in no particular order.
    pub fn rows(&self) -> impl Iterator<Item = Row> {
        self.rows.iter().map(|((labels, time), metrics)| Row {
            labels: labels.clone(),
            time: *time,
            metrics: *metrics,
        })
    }

    /// Returns the `depth` rows that are highest in the query's first metric.
    pub fn top(&self, depth: usize) -> TopK {
        self.question.top(self.rows(), depth)
    }

    /// Returns the same list as [`Self::top`], computed from the list `before` and the `diffs` since. It scans all rows
    /// only if the value of a listed row fell.
    pub fn top_after(&self, before: &TopK, diffs: &[Change<Row>], depth: usize) -> TopK {
        let mut candidates: HashMap<&Labels, i128> =
            before.iter().map(|(labels, value)| (labels, *value)).collect();
        for (row, diff) in diffs {
            candidates.insert(&row.labels, if *diff > 0 { self.question.rank(&row.metrics) } else { 0 });
        }
        if self.question.is_per_value || before.iter().any(|(labels, value)| candidates[labels] < *value) {
            return self.top(depth);
        }
        clicktally_dataflow::leaders(
            candidates.into_iter().map(|(labels, value)| (labels.clone(), value)),
            depth,
        )
    }
}

/// Returns the diffs from one top list to the next, ordered by labels, each old row before its replacement.
pub fn changes_between(old: &TopK, new: &TopK) -> Vec<Change<(Labels, i128)>> {
    let mut diffs: HashMap<&(Labels, i128), i8> = old.iter().map(|row| (row, -1)).collect();
    new.iter().for_each(|row| *diffs.entry(row).or_default() += 1);
    let mut diffs: Vec<_> =
        diffs.into_iter().filter(|(_, diff)| *diff != 0).map(|(row, diff)| (row.clone(), diff)).collect();
    diffs.sort_by(|((a, _), a_diff), ((b, _), b_diff)| (a, a_diff).cmp(&(b, b_diff)));
    diffs
}

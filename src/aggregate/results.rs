//! Prints the output of `aggregate`: rows or a top list, either once at the end or as each epoch's diffs.

use std::io;

use clicktally_connectors::{
    Cell, Column, Format, Lines, Sheet, map_in_order, query_cells, query_columns, top_list_cells,
};
use clicktally_dataflow::{
    Buckets, By, Metric, Minute, Piece, Query, QueryError, QueryRequest, Ranking, Records, Selection, TopK,
    WarningKind,
};
use clicktally_engine::{
    Engine, MemoryBudget, Rows, Snapshot, View, ads_without_rows, changes_between, check_currency,
};

use super::printer::Printer;
use crate::outcome::Error;
use crate::summary::{Summary, count};

/// The most clicks that `unique_users` is counted over.
const MAX_SCANNED_CLICKS: usize = 100_000_000;
/// The approximate memory that `--changes` needs to track one row.
const ROW_BYTES: usize = 256;

/// The number of formatted pieces of the answer that may wait to be printed.
const PIECES_AHEAD: usize = 32;

pub(super) struct Results {
    question: QueryRequest,
    top: Option<usize>,
    budget: Option<MemoryBudget>,
    /// The number of threads that sort and format the rows.
    threads: usize,
    sheet: Sheet<Printer>,
    /// With `--changes`: the rows, and the top list, as printed so far.
    printed: Option<(View, TopK)>,
    /// How many rows of the current result have a negative click count.
    negative_rows: i64,
}

impl Results {
    pub(super) fn new(
        question: QueryRequest,
        top: Option<usize>,
        changes: bool,
        format: Format,
        budget: Option<MemoryBudget>,
        threads: usize,
    ) -> Result<Self, Error> {
        let can_rank =
            matches!(question.buckets, Buckets::All) && question.shown.len() == 1 && !question.by.is_empty();
        if top.is_some() && !can_rank {
            return Err(Error::Usage("--top ranks a dimension by one metric over the whole range; check --by, --metrics and --step".into()));
        }
        if changes && question.counts_users() {
            return Err(Error::Usage("unique_users takes a scan, so --changes cannot follow it".into()));
        }
        let [epoch, diff] = ["epoch", "diff"].map(|name| changes.then_some(Column::Number(name)));
        let sheet = Sheet::new(
            Printer::new(io::stdout())?,
            format,
            epoch.into_iter().chain(query_columns(&question)).chain(diff).collect(),
        )?;
        let max_rows =
            budget.map_or(usize::MAX, |budget| budget.0.max(MemoryBudget::LEAST.0) / 4 / ROW_BYTES);
        let printed = changes.then(|| (View::new(question.clone(), max_rows), TopK::new()));
        Ok(Self { question, top, budget, threads, sheet, printed, negative_rows: 0 })
    }

    /// Returns the top list for the dataflow to maintain, or `None` if `--top` is absent or it cannot maintain that
    /// list.
    pub(super) fn ranking(&self) -> Option<Ranking> {
        // A maintained list holds a total for each ad, which may not fit in a memory budget.
        self.question.ranking(self.top?).filter(|_| self.budget.is_none())
    }

    /// Prints the diffs of one epoch with `--changes`, and does nothing otherwise.
    pub(super) fn epoch(&mut self, snapshot: &Snapshot) -> Result<(), Error> {
        if self.printed.is_some() {
            self.check_prices(snapshot)?;
        }
        let Some((view, listed)) = &mut self.printed else { return Ok(()) };
        let epoch = [Cell::Number(snapshot.epoch.cast_signed())];
        if snapshot.has_other_currency(self.question.currency.default_value()) {
            view.expect_currencies();
        }
        let mut advance = || {
            let diffs =
                view.advance(&snapshot.counts, &snapshot.changes, snapshot.now).map_err(
                    |error| match error {
                        QueryError::TooManyRows(_) => Error::Memory("the answer that --changes follows"),
                        other => other.into(),
                    },
                )?;
            Ok::<_, Error>(view.check_currency().map(|()| diffs)?)
        };
        if let Some(depth) = self.top {
            let leaders = match snapshot.leaders.first() {
                Some(leaders) => leaders.clone(),
                None => advance().map(|diffs| view.top_after(listed, &diffs, depth))?,
            };
            for (leader, diff) in changes_between(&std::mem::replace(listed, leaders), listed) {
                self.sheet.row(
                    epoch
                        .into_iter()
                        .chain(top_list_cells(&self.question, &leader))
                        .chain([Cell::Number(diff.into())]),
                )?;
            }
        } else {
            for (row, diff) in advance()? {
                self.negative_rows += i64::from(row.metrics.clicks < 0) * i64::from(diff);
                self.sheet.row(
                    epoch
                        .into_iter()
                        .chain(query_cells(&self.question, &row))
                        .chain([Cell::Number(diff.into())]),
                )?;
            }
        }
        Ok(self.sheet.flush()?)
    }

    /// Returns the clicks that `unique_users` is counted over, or none if the query does not ask for that metric.
    pub(super) fn clicks(&self, engine: &mut Engine) -> Result<Vec<Records>, Error> {
        if !self.question.counts_users() {
            return Ok(Vec::new());
        }
        let max_clicks = self.budget.map_or(MAX_SCANNED_CLICKS, MemoryBudget::scanned_clicks);
        engine
            .select(&Selection::Users(self.question.at(engine.latest().now)), max_clicks)?
            .ok_or(Error::TooManyClicks(max_clicks))
    }

    pub(super) fn finish(
        mut self,
        snapshot: &Snapshot,
        clicks: &[Records],
        summary: &mut Summary,
    ) -> Result<(), Error> {
        self.check_prices(snapshot)?;
        if snapshot.totals.unpriced > 0 && !summary.has_warning(WarningKind::Unpriced) {
            summary.warn(Error::Unpriced(snapshot.totals.unpriced).to_string());
        }
        if self.question.metrics.contains(&Metric::Cost) {
            let query = Query { by: Vec::new(), buckets: Buckets::All, ..self.question.at(snapshot.now) };
            let total = snapshot.counts.table(&query, 1)?.rows().next().unwrap_or_default().metrics;
            self.question.cost_warning(&total).into_iter().for_each(|warning| summary.warn(warning.into()));
        }
        self.warn_of_empty_dimensions(snapshot, summary);
        if !snapshot.catalog.is_empty() {
            let ads = ads_without_rows(
                snapshot,
                self.budget.map_or(usize::MAX, |it| it.0 / 4),
                &std::env::temp_dir(),
            )?;
            if ads.count > 0 {
                summary.warn(format!(
                    "the catalog has no row for {} with events, such as {:?}",
                    count(ads.count, "ad"),
                    ads.examples[0]
                ));
            }
        }
        if self.printed.is_none() {
            check_currency::<Error>(&self.question, snapshot)?;
            self.print(snapshot, clicks)?;
        }
        if self.negative_rows > 0 {
            summary.warn(format!(
                "adjustments take the clicks of {} below zero",
                count(self.negative_rows as u64, "row")
            ));
        }
        Ok(self.sheet.finish()?)
    }

    /// Warns of each declared dimension that the query groups by and no event has, as happens when its name is misspelt.
    fn warn_of_empty_dimensions(&self, snapshot: &Snapshot, summary: &mut Summary) {
        for &by in &self.question.by {
            let By::Extra(extra) = by else { continue };
            // A second value ends the read at once, since the table may have only one row.
            let table = snapshot.counts.table(&Query { by: vec![by], ..Query::default() }, 1);
            if table.is_ok_and(|table| table.rows().any(|row| row.labels.first().is_empty())) {
                summary.warn(format!(
                    "no event has a {0}; check the name, or give its column with --map {0}=COLUMN",
                    extra.name()
                ));
            }
        }
    }

    /// Fails if the query asks for cost while some events have a price but no pricing, because the partial cost would
    /// be mistaken for the total.
    fn check_prices(&self, snapshot: &Snapshot) -> Result<(), Error> {
        let unpriced = snapshot.totals.unpriced;
        if unpriced > 0 && self.question.metrics.contains(&Metric::Cost) {
            Err(Error::Unpriced(unpriced))
        } else {
            Ok(())
        }
    }

    fn print(&mut self, snapshot: &Snapshot, clicks: &[Records]) -> Result<(), Error> {
        let query = self.question.at(snapshot.now);
        // Filling in zeros and counting users need the whole answer, and one ad's rows may not fit a memory budget.
        if self.top.is_none()
            && self.budget.is_none()
            && !self.question.fill_zero
            && !self.question.counts_users()
            && let Some((pieces, blank)) = snapshot.counts.pieces(&query).zip(self.sheet.blank_lines())
        {
            return self.print_pieces(pieces, &blank, snapshot.now);
        }
        let read = || {
            let mut rows = match self.budget {
                Some(budget) => Rows::within(&snapshot.counts, &query, budget.0 / 4, &std::env::temp_dir())?,
                None => Rows::whole(&snapshot.counts, &query)?,
            };
            rows.count_users(&query, clicks);
            Ok::<_, Error>(rows)
        };
        let leaders = match (self.top, snapshot.leaders.first()) {
            (_, Some(leaders)) => leaders.clone(),
            (Some(depth), None) => {
                let rows = read()?;
                let leaders = self.question.top(rows.iter(), depth);
                rows.finish().map(|()| leaders)?
            }
            (None, None) => {
                let rows = read()?;
                for row in self.question.rows(|| rows.iter(), snapshot.now) {
                    self.negative_rows += i64::from(row.metrics.clicks < 0);
                    self.sheet.row(query_cells(&self.question, &row))?;
                }
                return Ok(rows.finish()?);
            }
        };
        Ok(leaders.iter().try_for_each(|leader| self.sheet.row(top_list_cells(&self.question, leader)))?)
    }

    /// Sorts and formats the pieces of the answer on all threads, and prints them in order.
    fn print_pieces(&mut self, pieces: Vec<Piece<'_>>, blank: &Lines, now: Minute) -> Result<(), Error> {
        let format = |piece: Piece<'_>| {
            let (table, mut lines, mut negative_rows) = (piece.table(), blank.clone(), 0);
            for row in self.question.rows(|| table.rows(), now) {
                negative_rows += i64::from(row.metrics.clicks < 0);
                lines.row(query_cells(&self.question, &row))?;
            }
            io::Result::Ok((lines, negative_rows))
        };
        map_in_order(pieces.into_iter(), (self.threads, PIECES_AHEAD), format, |formatted| {
            let (lines, negative_rows) = formatted?;
            self.negative_rows += negative_rows;
            Ok(self.sheet.append(&lines)?)
        })
    }
}

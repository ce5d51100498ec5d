//! Renders the rows of queries as JSON lines or CSV.

use clicktally_connectors::{Cell, Column, Format, Sheet, query_cells, query_columns, top_list_cells};
use clicktally_dataflow::{Kind, Labels, Metric, Minute, QueryRequest, Row};
use clicktally_engine::Times;

use super::error::ApiError;

/// Returns the bytes of a file in `format` with these columns and the rows that `write` adds.
pub(crate) fn sheet(
    format: Format,
    columns: impl IntoIterator<Item = Column>,
    write: impl FnOnce(&mut Sheet<&mut Vec<u8>>) -> Result<(), ApiError>,
) -> Result<Vec<u8>, ApiError> {
    let mut bytes = Vec::new();
    let mut sheet = Sheet::new(&mut bytes, format, columns.into_iter().collect())?;
    write(&mut sheet)?;
    sheet.finish()?;
    Ok(bytes)
}

/// Renders the rows of a top list in `format`.
pub(crate) fn leaders(
    format: Format,
    question: &QueryRequest,
    leaders: &[(Labels, i128)],
) -> Result<Vec<u8>, ApiError> {
    sheet(format, query_columns(question), |sheet| {
        Ok(leaders.iter().try_for_each(|leader| sheet.row(top_list_cells(question, leader)))?)
    })
}

/// Returns the columns of a time series: the query's own, then `settled`.
pub(crate) fn series_columns(question: &QueryRequest) -> impl Iterator<Item = Column> {
    query_columns(question).chain([Column::Flag("settled")])
}

/// Returns the cells of a time series row, in the order of [`series_columns`].
pub(crate) fn series_cells<'a>(
    question: &'a QueryRequest,
    row: &'a Row,
    settling: Settling,
) -> impl Iterator<Item = Cell<'a>> {
    query_cells(question, row).chain([Cell::Flag(settling.covers(row))])
}

/// The boundary between the settled and the open rows of a query. A row is settled once the watermark has passed all
/// its minutes, for every event type that the query's metrics count.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Settling {
    /// The start of the first bucket that has not settled, or `None` if the whole range has.
    first_open: Option<Minute>,
}

impl Settling {
    pub(crate) fn new(question: &QueryRequest, now: Minute, times: &Times) -> Self {
        let kinds = question.metrics.iter().flat_map(|metric| match metric {
            Metric::Impressions => &[Kind::Impression][..],
            Metric::Deliveries => &[Kind::Delivery],
            Metric::Conversions => &[Kind::Conversion],
            Metric::Cost => &[Kind::Click, Kind::Impression, Kind::Conversion],
            _ => &[Kind::Click],
        });
        let open = kinds.map(|&kind| times.first_open(kind)).min().unwrap_or(0);
        Self { first_open: (open < question.window.at(now).end).then(|| question.buckets.start(open)) }
    }

    /// Returns whether `row` has settled.
    pub(crate) fn covers(self, row: &Row) -> bool {
        self.first_open.is_none_or(|first_open| row.time < first_open)
    }
}

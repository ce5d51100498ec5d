//! The formats, columns and cells of a result.

use clicktally_dataflow::{Buckets, Labels, Metric, Minute, Money, QueryRequest, Row};

/// A format of results.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    /// With a header. Text that a spreadsheet would run as a formula gets a leading `'`.
    Csv,
    /// With a header, and all text as it is.
    RawCsv,
    /// One object a line. Money is a string.
    JsonLines,
    /// Times are UTC timestamps, and money is `DECIMAL(38, 9)`.
    Parquet,
}

/// A column's name and type.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Column {
    /// Holds [`Cell::Text`].
    Text(&'static str),
    /// Holds [`Cell::Time`].
    Time(&'static str),
    /// Holds [`Cell::Number`].
    Number(&'static str),
    /// Holds [`Cell::Money`].
    Money(&'static str),
    /// Holds [`Cell::Flag`].
    Flag(&'static str),
}

impl Column {
    /// The column of a metric.
    pub fn of(metric: Metric) -> Self {
        if metric == Metric::Cost { Self::Money(metric.word()) } else { Self::Number(metric.word()) }
    }

    /// Its name.
    pub fn name(self) -> &'static str {
        let (Self::Text(name) | Self::Time(name) | Self::Number(name) | Self::Money(name) | Self::Flag(name)) =
            self;
        name
    }
}

/// One value.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cell<'a> {
    /// UTF-8.
    Text(&'a [u8]),
    /// The start of a minute.
    Time(Minute),
    /// A count.
    Number(i64),
    /// An amount.
    Money(Money),
    /// True or false.
    Flag(bool),
}

impl Cell<'_> {
    /// The cell of a value that [`clicktally_dataflow::Metrics::get`] gave.
    pub fn of(metric: Metric, value: i128) -> Self {
        if metric == Metric::Cost {
            Self::Money(Money::from_nanos(value))
        } else {
            Self::Number(value as i64)
        }
    }
}

/// The columns of a question's answer: its `by`, then `time` unless it has one bucket, then its metrics.
pub fn query_columns(question: &QueryRequest) -> impl Iterator<Item = Column> {
    let time = matches!(question.buckets, Buckets::Every(..)).then_some(Column::Time("time"));
    let by = question.by.iter().map(|by| Column::Text(by.word()));
    by.chain(time).chain(question.metrics.iter().copied().map(Column::of))
}

/// A row's cells, under [`query_columns`].
#[inline]
pub fn query_cells<'a>(question: &'a QueryRequest, row: &'a Row) -> impl Iterator<Item = Cell<'a>> {
    let time = matches!(question.buckets, Buckets::Every(..)).then_some(Cell::Time(row.time));
    let metrics = question.metrics.iter().map(|&metric| Cell::of(metric, row.metrics.get(metric)));
    row.labels.parts().take(question.by.len()).map(Cell::Text).chain(time).chain(metrics)
}

/// The cells of a row of a top list, under [`query_columns`].
pub fn leader_cells<'a>(
    question: &QueryRequest,
    (labels, value): &'a (Labels, i128),
) -> impl Iterator<Item = Cell<'a>> {
    let value = question.metrics.first().map(|&metric| Cell::of(metric, *value));
    labels.parts().take(question.by.len()).map(Cell::Text).chain(value)
}

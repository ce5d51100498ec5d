//! Defines the output formats and the columns and cells of a result, and converts query results to them.

use clicktally_dataflow::{Buckets, Labels, Measure, Metric, Minute, Money, QueryRequest, Row};

/// An output format for results.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    /// CSV with a header. Text that a spreadsheet would run as a formula gets a leading `'`.
    Csv,
    /// CSV with a header, without the leading `'` that guards against formulas.
    RawCsv,
    /// One JSON object per line. Money is written as a string.
    JsonLines,
    /// Parquet, in which times are UTC timestamps and money is `DECIMAL(38, 9)`.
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
    /// Holds [`Cell::Fraction`] or [`Cell::Price`], which may be missing.
    Decimal(&'static str),
    /// Holds [`Cell::Instant`].
    Instant(&'static str),
}

impl Column {
    /// Returns the column for a metric: a money column for the cost, and a number column for any other.
    pub fn of(metric: Metric) -> Self {
        if metric == Metric::Cost { Self::Money(metric.word()) } else { Self::Number(metric.word()) }
    }

    /// Returns the column's name, which is its CSV header, JSON key or Parquet field name.
    pub fn name(self) -> &'static str {
        let (Self::Text(name)
        | Self::Time(name)
        | Self::Number(name)
        | Self::Money(name)
        | Self::Flag(name)
        | Self::Decimal(name)
        | Self::Instant(name)) = self;
        name
    }
}

/// One value in a row of results.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cell<'a> {
    /// Text, as UTF-8 bytes.
    Text(&'a [u8]),
    /// The start of a minute.
    Time(Minute),
    /// A count.
    Number(i64),
    /// An amount of money.
    Money(Money),
    /// A boolean, written as `true` or `false` in the text formats.
    Flag(bool),
    /// A number with up to nine places that is not money, which JSON has as a number.
    Fraction(Option<Money>),
    /// An amount of money that may be missing.
    Price(Option<Money>),
    /// A time in Unix milliseconds.
    Instant(i64),
}

impl Cell<'_> {
    /// Returns the cell for a value that [`Measure::of`] has returned.
    #[inline]
    pub fn of_measure(measure: Measure, value: Option<i128>) -> Self {
        match measure {
            Measure::Sum(metric) => Self::of(metric, value.unwrap_or(0)),
            Measure::Ratio(ratio) if ratio.is_money() => Self::Price(value.map(Money::from_nanos)),
            Measure::Ratio(_) => Self::Fraction(value.map(Money::from_nanos)),
        }
    }

    /// Returns the cell for a metric's value, as returned by [`clicktally_dataflow::Metrics::get`].
    pub fn of(metric: Metric, value: i128) -> Self {
        if metric == Metric::Cost {
            Self::Money(Money::from_nanos(value))
        } else {
            Self::Number(value as i64)
        }
    }
}

/// Returns the columns of a query's result: its `by` columns, then `time` if it has time buckets, then its metrics.
pub fn query_columns(question: &QueryRequest) -> impl Iterator<Item = Column> {
    let time = (!matches!(question.buckets, Buckets::All)).then_some(Column::Time("time"));
    let by = question.by.iter().map(|by| Column::Text(by.word()));
    by.chain(time).chain(question.shown.iter().map(|measure| match *measure {
        Measure::Sum(metric) => Column::of(metric),
        Measure::Ratio(ratio) => Column::Decimal(ratio.word()),
    }))
}

/// Returns the cells of a result row, in the order of [`query_columns`].
#[inline]
pub fn query_cells<'a>(question: &'a QueryRequest, row: &'a Row) -> impl Iterator<Item = Cell<'a>> {
    let time = (!matches!(question.buckets, Buckets::All)).then_some(Cell::Time(row.time));
    let metrics = question.shown.iter().map(|&measure| Cell::of_measure(measure, measure.of(&row.metrics)));
    row.labels.parts().take(question.by.len()).map(Cell::Text).chain(time).chain(metrics)
}

/// Returns the cells of one entry of a top list: its labels, then the value of the query's first metric. They are in
/// the order of [`query_columns`].
pub fn top_list_cells<'a>(
    question: &QueryRequest,
    (labels, value): &'a (Labels, i128),
) -> impl Iterator<Item = Cell<'a>> {
    let value = question.shown.first().map(|&measure| Cell::of_measure(measure, Some(*value)));
    labels.parts().take(question.by.len()).map(Cell::Text).chain(value)
}

//! Spells answers.

use std::ops::Range;

use clicktally_connectors::{
    Cell, Column, Format, Sheet, format_minute, leader_cells, query_cells, query_columns,
};
use clicktally_dataflow::{ALL_TIME, Kind, Labels, Metric, Metrics, Minute, QueryRequest, Row};
use clicktally_engine::Times;
use serde_json::{Value, json};
use warp::http::HeaderValue;
use warp::http::header::CONTENT_TYPE;
use warp::reply::Response;

use crate::error::ApiError;

pub(crate) fn response(content_type: &'static str, body: Vec<u8>) -> Response {
    let mut response = Response::new(body.into());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

pub(crate) fn json_response(body: &Value) -> Response {
    response("application/json", body.to_string().into_bytes())
}

pub(crate) fn format_instant(unix_ms: i64) -> Option<String> {
    jiff::Timestamp::from_millisecond(unix_ms).ok().filter(|_| unix_ms > 0).map(|time| time.to_string())
}

/// What every answer over a range starts with. An open end is null.
pub(crate) fn heading(epoch: u64, minutes: &Range<Minute>) -> Value {
    let edge = |minute, open| (minute != open).then(|| format_minute(minute));
    json!({"epoch": epoch, "from": edge(minutes.start, ALL_TIME.start), "to": edge(minutes.end, ALL_TIME.end)})
}

pub(crate) fn metrics(shown: &[Metric], metrics: &Metrics) -> Value {
    let value = |metric: Metric| match metric {
        Metric::Cost => Value::from(metrics.cost.to_string()),
        _ => Value::from(metrics.get(metric) as i64),
    };
    shown.iter().map(|&metric| (metric.word(), value(metric))).collect()
}

/// The rows that `write` gives, as a file.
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

/// The rows of a top list, as a file.
pub(crate) fn leaders(
    format: Format,
    question: &QueryRequest,
    leaders: &[(Labels, i128)],
) -> Result<Vec<u8>, ApiError> {
    sheet(format, query_columns(question), |sheet| {
        Ok(leaders.iter().try_for_each(|leader| sheet.row(leader_cells(question, leader)))?)
    })
}

/// A JSON object with one more member, `rows`, made of JSON lines. There may be too many for a `Value`.
pub(crate) fn with_rows(heading: &Value, lines: &[u8]) -> Vec<u8> {
    let mut body = heading.to_string().into_bytes();
    body.pop();
    body.extend(b",\"rows\":[");
    body.extend(lines.trim_ascii_end().iter().map(|&byte| if byte == b'\n' { b',' } else { byte }));
    body.extend(b"]}");
    body
}

pub(crate) fn series_columns(question: &QueryRequest) -> impl Iterator<Item = Column> {
    query_columns(question).chain([Column::Flag("settled")])
}

pub(crate) fn series_cells<'a>(
    question: &'a QueryRequest,
    row: &'a Row,
    settling: Settling,
) -> impl Iterator<Item = Cell<'a>> {
    query_cells(question, row).chain([Cell::Flag(settling.covers(row))])
}

/// Which rows of an answer have settled: those whose minutes all have, for each type that is shown.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Settling {
    /// The first bucket that has not, if any.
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

    pub(crate) fn covers(self, row: &Row) -> bool {
        self.first_open.is_none_or(|first_open| row.time < first_open)
    }
}

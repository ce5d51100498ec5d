//! The types that route handlers return. The OpenAPI document is generated from these types.

use std::marker::PhantomData;
use std::ops::Range;

use clicktally_connectors::{Format, format_minute};
use clicktally_dataflow::{ALL_TIME, Minute};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use warp::http::HeaderValue;
use warp::http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use warp::reply::Response;

use super::error::ApiError;

/// The parameter type of a route that has no parameters of its own.
#[derive(Deserialize, IntoParams)]
pub(crate) struct NoParams {}

/// An HTTP response whose JSON body, if it has one, has the schema of `T`.
pub(crate) struct Reply<T>(pub(crate) Response, PhantomData<fn() -> T>);

/// The result of a route handler.
pub(crate) type Answer<T> = Result<Reply<T>, ApiError>;

/// A placeholder for rows that are already rendered as JSON lines, which [`splice`] inserts. It must be the last field
/// of its response. The rows may be too many to hold in memory a second time as values.
pub(crate) type Spliced = [(); 0];

impl<T> From<Response> for Reply<T> {
    fn from(response: Response) -> Self {
        Self(response, PhantomData)
    }
}

impl<T: Serialize> Reply<T> {
    pub(crate) fn json(answer: &T) -> Self {
        response("application/json", to_json(answer)).into()
    }

    /// Builds a response from rendered `rows`: a download, or else `answer` as JSON with the rows in place of its
    /// [`Spliced`] field.
    pub(crate) fn with_rows(
        format: Format,
        epoch: u64,
        warnings: &[String],
        answer: &T,
        rows: Vec<u8>,
    ) -> Self {
        if format == Format::JsonLines {
            return response("application/json", splice(answer, &rows)).into();
        }
        Self::download(Response::new(rows.into()), format, epoch, warnings)
    }
}

impl<T> Reply<T> {
    /// Builds the response for a download of rows in `format`.
    pub(crate) fn download(mut response: Response, format: Format, epoch: u64, warnings: &[String]) -> Self {
        let (content_type, disposition) = match format {
            Format::JsonLines => ("application/x-ndjson", None),
            Format::Csv | Format::RawCsv => {
                ("text/csv; charset=utf-8", Some("attachment; filename=\"clicktally.csv\""))
            }
            Format::Parquet => {
                ("application/vnd.apache.parquet", Some("attachment; filename=\"clicktally.parquet\""))
            }
        };
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        response
            .headers_mut()
            .extend(disposition.map(|it| (CONTENT_DISPOSITION, HeaderValue::from_static(it))));
        Self::file(response, epoch, warnings)
    }

    /// Builds the response for a file download, with the epoch and the warnings in headers.
    pub(crate) fn file(mut response: Response, epoch: u64, warnings: &[String]) -> Self {
        response.headers_mut().insert("clicktally-epoch", epoch.into());
        for warning in warnings {
            // A header value must be ASCII, and a warning may quote any text.
            let escaped =
                percent_encoding::utf8_percent_encode(warning, percent_encoding::CONTROLS).to_string();
            response
                .headers_mut()
                .append("clicktally-warning", escaped.try_into().expect("it is printable ASCII"));
        }
        response.into()
    }
}

/// The epoch that a response reflects, and the time range that it covers. An open end of the range is null.
#[derive(Serialize, ToSchema)]
pub(crate) struct Heading {
    pub(crate) epoch: u64,
    from: Option<String>,
    to: Option<String>,
}

impl Heading {
    pub(crate) fn new(epoch: u64, minutes: &Range<Minute>) -> Self {
        let edge = |minute, open| (minute != open).then(|| format_minute(minute));
        Self { epoch, from: edge(minutes.start, ALL_TIME.start), to: edge(minutes.end, ALL_TIME.end) }
    }
}

/// The format of a response that has rows.
#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Output {
    Json,
    Csv,
    Parquet,
}

/// The direction in which a list is sorted.
#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Order {
    Asc,
    Desc,
}

impl Order {
    /// Returns the items of an ascending list that follow the item at `after` in this direction, each with its index.
    /// `after` is the empty range at which that item would be if the list lacks it.
    pub(crate) fn following<T>(
        self,
        list: &[T],
        after: Option<Range<usize>>,
    ) -> impl Iterator<Item = (usize, &T)> {
        let mut indexes = match self {
            Self::Asc => after.map_or(0, |it| it.end)..list.len(),
            Self::Desc => 0..after.map_or(list.len(), |it| it.start.min(list.len())),
        };
        std::iter::from_fn(move || if self == Self::Asc { indexes.next() } else { indexes.next_back() })
            .map(|index| (index, &list[index]))
    }
}

/// Returns the format that the parameters `format` and `raw_csv` ask for.
pub(crate) fn sheet_format(output: Option<Output>, raw_csv: Option<bool>) -> Format {
    match (output, raw_csv) {
        (None | Some(Output::Json), _) => Format::JsonLines,
        (Some(Output::Parquet), _) => Format::Parquet,
        (_, Some(true)) => Format::RawCsv,
        _ => Format::Csv,
    }
}

pub(crate) fn response(content_type: &'static str, body: Vec<u8>) -> Response {
    let mut response = Response::new(body.into());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

pub(crate) fn to_json(answer: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(answer).expect("an answer has only text keys, and a Vec takes any bytes")
}

/// Serializes `answer` as JSON, with the JSON `lines` as the array in its [`Spliced`] field.
pub(crate) fn splice(answer: &impl Serialize, lines: &[u8]) -> Vec<u8> {
    let mut body = to_json(answer);
    assert!(body.ends_with(b"[]}"), "the rows are the last member");
    body.truncate(body.len() - 2);
    body.extend(lines.trim_ascii_end().iter().map(|&byte| if byte == b'\n' { b',' } else { byte }));
    body.extend(b"]}");
    body
}

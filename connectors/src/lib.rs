//! Connects clicktally to the outside. It reads files and Kafka topics, writes result files, Kafka topics and
//! databases, parses query parameters, and has an HTTP client for a clicktally server.

// A build without the `kafka` or `databases` feature leaves some of the code that they share without a caller.
#![cfg_attr(not(all(feature = "kafka", feature = "databases")), allow(unused))]

mod client;
mod formats;
mod http;
pub mod kafka;
pub mod sink;
pub mod source;

pub use self::client::{Client, ClientError, ServerFields};
pub use self::formats::{
    Agents, BadFlag, BadLink, BadQuery, CatalogFile, Cell, Column, ColumnReport, Declarations, Diff, Epochs,
    EventTable, Format, Inspection, Lines, Link, LinkKind, LinkSecrets, Parsed, Problem, QueryParams,
    ReadError, Reading, ReadingFlags, Sheet, Source, Trial, check_correction_id, format_correction,
    format_event, format_id, format_instant, format_minute, inspect, is_diff_file, is_plain_name,
    is_reserved, map_in_order, parse_currency, parse_duration, parse_money, parse_time, parse_zone,
    query_cells, query_columns, read_catalog, read_diff, read_events, read_networks, top_list_cells,
    write_catalog,
};
pub use self::http::Webhook;

/// The fuzz targets decode messages through these.
#[cfg(feature = "kafka")]
#[doc(hidden)]
pub use self::formats::{MessageSchema, SchemaText};

/// Aliases that keep the names of the first release compiling.
#[doc(hidden)]
pub use self::formats::{
    BadQuery as BadQuestion, QueryParams as QuestionWords, format_correction as spell_correction,
    format_event as spell_event, format_id as spell_id, format_minute as spell_minute,
    query_cells as question_cells, query_columns as question_columns,
};

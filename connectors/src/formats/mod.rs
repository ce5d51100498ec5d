//! Reads and writes CSV, JSON and Parquet, and parses the parameters of a query.
//!
//! This module depends only on the value types of `clicktally-dataflow`, and knows nothing about the server.

mod formula;
mod in_order;
mod link;
mod names;
mod query_params;
mod read;
mod write;

pub use self::in_order::map_in_order;
pub use self::link::{BadLink, Link, LinkKind, LinkSecrets};
pub use self::names::{check_correction_id, is_plain_name};
pub use self::query_params::{BadQuery, QueryParams, parse_duration};
pub use self::read::{
    Agents, BadFlag, CatalogFile, ColumnReport, Declarations, Diff, Epochs, Inspection, Parsed, Problem,
    ReadError, Reading, ReadingFlags, Source, Trial, inspect, is_diff_file, is_reserved, parse_currency,
    parse_money, parse_time, parse_zone, read_catalog, read_diff, read_events, read_networks,
};
#[cfg(feature = "kafka")]
pub use self::read::{MessageSchema, SchemaText};
pub(crate) use self::read::{Messages, files_in, read_messages};
pub use self::write::{
    Cell, Column, EventTable, Format, Lines, Sheet, format_correction, format_event, format_id,
    format_instant, format_minute, query_cells, query_columns, top_list_cells, write_catalog,
};

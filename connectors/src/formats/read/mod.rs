//! Reads event files, diff files and catalogs.
//!
//! ```text
//! source: bytes, decompressed → chunks: whole rows → json, csv, logs, parquet: cells → rewrite → fields: an event
//! ```
//!
//! Threads take turns at cutting a chunk from the input, and each parses its chunk while that is in its cache. A file is
//! never held in memory whole.

mod avro;
mod avro_datum;
mod bots;
mod catalog;
mod chunks;
mod compression;
mod content_ids;
mod csv;
mod currency;
mod declarations;
mod diff;
mod doubts;
mod error;
mod events;
mod field;
mod fields;
mod flags;
mod guard;
mod ids;
mod inspect;
mod joined;
mod json;
mod json_rows;
mod json_scan;
mod json_shape;
mod json_text;
mod json_tokens;
mod layout;
mod logs;
mod marks;
mod messages;
mod named;
mod networks;
mod numbers;
mod parquet;
mod parquet_columns;
mod parquet_records;
mod paths;
#[cfg(feature = "kafka")]
mod protobuf;
mod respell;
mod rewrite;
mod row;
#[cfg(feature = "kafka")]
mod schema;
mod source;
mod syntax;
mod text;
mod time;
mod translations;
mod typed;
mod values;
mod wrappers;

pub use self::bots::Agents;
pub use self::catalog::{CatalogFile, read_catalog};
pub(crate) use self::currency::UNKNOWN_CURRENCY;
pub use self::currency::parse_currency;
pub use self::declarations::{Declarations, is_reserved};
pub use self::diff::{Diff, read_diff};
pub use self::error::{Problem, ReadError};
pub use self::events::{Epochs, Parsed, is_diff_file, read_events};
pub use self::flags::{BadFlag, Reading, ReadingFlags};
pub use self::inspect::{ColumnReport, Inspection, Trial, inspect};
pub(crate) use self::messages::{Messages, read_messages};
pub use self::networks::read_networks;
pub use self::numbers::parse_money;
#[cfg(feature = "kafka")]
pub use self::schema::{MessageSchema, SchemaText};
pub use self::source::Source;
pub(crate) use self::source::files_in;
pub use self::time::{parse_time, parse_zone};
pub(crate) use self::values::normalize_dimension;

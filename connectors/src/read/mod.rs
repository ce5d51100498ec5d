//! Reads event files and diff files.
//!
//! ```text
//! source: bytes, decompressed → chunks: whole rows → json, csv, parquet: cells → fields: an event
//! ```
//!
//! One thread cuts chunks and any number parse them, so a file is never held whole.

mod bots;
mod chunks;
mod csv;
mod diff;
mod doubts;
mod error;
mod events;
mod fields;
mod flags;
mod joined;
mod json;
mod json_rows;
mod layout;
mod messages;
mod numbers;
mod parquet;
mod respell;
mod source;
mod time;
mod values;

pub use self::bots::Agents;
pub use self::diff::{Diff, read_diff};
pub use self::error::{Problem, ReadError};
pub use self::events::{Epochs, Parsed, is_diff_file, read_events};
pub(crate) use self::fields::normalize_dimension;
pub use self::flags::{BadFlag, Reading, ReadingFlags};
pub(crate) use self::messages::{Messages, read_messages};
pub use self::numbers::parse_money;
pub use self::source::Source;
pub(crate) use self::source::files_in;
pub use self::time::parse_time;

/// The most bytes in one row.
const MAX_ROW_BYTES: usize = 1 << 20;
/// The most bytes in a field that is kept.
const MAX_FIELD_BYTES: usize = 1024;
/// How deep a JSON row may nest.
const MAX_DEPTH: usize = 64;

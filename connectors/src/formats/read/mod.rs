//! Reads event files and diff files.
//!
//! ```text
//! source: bytes, decompressed → chunks: whole rows → json, csv, parquet: cells → fields: an event
//! ```
//!
//! One thread cuts the input into chunks and any number parse them, so a file is never held in memory whole.

mod bots;
mod chunks;
mod csv;
mod diff;
mod doubts;
mod error;
mod events;
mod field;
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
mod row;
mod source;
mod time;
mod values;

pub use self::bots::Agents;
pub use self::diff::{Diff, read_diff};
pub use self::error::{Problem, ReadError};
pub use self::events::{Epochs, Parsed, is_diff_file, read_events};
pub use self::flags::{BadFlag, Reading, ReadingFlags};
pub(crate) use self::messages::{Messages, read_messages};
pub use self::numbers::parse_money;
pub use self::source::Source;
pub(crate) use self::source::files_in;
pub use self::time::{parse_time, parse_zone};
pub(crate) use self::values::normalize_dimension;

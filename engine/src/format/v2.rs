//! Version 2 of the engine's stored values: warnings, conflicts, and which corrections came from watched files.
//!
//! Each type of additions follows the bytes of the version-1 value that it is named for.

use clicktally_dataflow::format::v1::Key;
use serde::{Deserialize, Serialize};

/// A warning. `kind` is the kind's word.
#[derive(Serialize, Deserialize)]
pub(crate) struct Warning {
    pub(crate) kind: String,
    pub(crate) column: String,
    pub(crate) count: u64,
    pub(crate) examples: Vec<String>,
}

/// The further items of an entry. They follow a [`super::v1::Entry`] or a [`super::v1::Command`].
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct EntryAdditions {
    pub(crate) items: Vec<Item>,
}

/// `Doubts` belongs to the day that the entry closes. `Watched` ties a correction in force to a file with its rows.
#[derive(Serialize, Deserialize)]
pub(crate) enum Item {
    Warnings { source: String, warnings: Vec<Warning> },
    Doubts(Vec<Warning>),
    Watched { id: String, file: String },
}

/// The number of conflicts, and the packed keys of the ids that have the most, each with its number.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct NotesAdditions {
    pub(crate) conflicts: u64,
    pub(crate) worst_ids: Vec<(Key, u32)>,
}

/// The further state of the service. `watched` has the id and the file of each correction from a watched file.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct BooksAdditions {
    pub(crate) warnings: Vec<SourceWarnings>,
    pub(crate) watched: Option<Vec<(String, String)>>,
    pub(crate) days: Vec<Closed>,
}

/// The warnings about one source, and when the last case arrived.
#[derive(Serialize, Deserialize)]
pub(crate) struct SourceWarnings {
    pub(crate) source: String,
    pub(crate) arrival_ms: i64,
    pub(crate) warnings: Vec<Warning>,
}

/// The epoch that closed a day, and what made the day doubtful.
#[derive(Serialize, Deserialize)]
pub(crate) struct Closed {
    pub(crate) date: String,
    pub(crate) epoch: u64,
    pub(crate) doubts: Vec<Warning>,
}

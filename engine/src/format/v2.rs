//! Version 2 of the engine's stored values: warnings, conflicts, Kafka's leader epochs, and which corrections came from
//! watched files.
//!
//! Each `…Additions` type is stored directly after the bytes of the version-1 value that it is named for.

use clicktally_dataflow::format::v1::Key;
use serde::{Deserialize, Serialize};

/// A warning. `kind` is the name of the warning's kind, as `WarningKind::word` returns it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Warning {
    pub(crate) kind: String,
    pub(crate) column: String,
    pub(crate) count: u64,
    pub(crate) examples: Vec<String>,
}

/// The version-2 items of a log entry. They follow a [`super::v1::Entry`] or a [`super::v1::Command`].
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct EntryAdditions {
    pub(crate) items: Vec<Item>,
}

/// A version-2 item of a log entry. `Doubts` holds the warnings about the day that the entry closes. `Watched` links a
/// correction that was already applied to a watched file that has the same rows. `LeaderEpochs` belongs to the offsets
/// that are the version-1 item with this index.
#[derive(Serialize, Deserialize)]
pub(crate) enum Item {
    Warnings { source: String, warnings: Vec<Warning> },
    Doubts(Vec<Warning>),
    Watched { id: String, file: String },
    LeaderEpochs { item: u32, epochs: LeaderEpochs },
}

/// By partition: the offset and leader epoch of the last message read, and the last epoch before a truncation. In a
/// checkpoint, a list of these by source follows the [`BooksAdditions`], unless it is empty and nothing follows it.
#[derive(Serialize, Deserialize)]
pub(crate) struct LeaderEpochs {
    pub(crate) last_read: Vec<(i32, (i64, i32))>,
    pub(crate) truncated_after: Vec<(i32, i32)>,
}

/// The total number of conflicts, and the packed key and conflict count of each of the ids that have the most.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct NotesAdditions {
    pub(crate) conflicts: u64,
    pub(crate) worst_ids: Vec<(Key, u32)>,
}

/// The version-2 state of the service. `watched` has the id and the file of each correction from a watched file.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct BooksAdditions {
    pub(crate) warnings: Vec<SourceWarnings>,
    pub(crate) watched: Option<Vec<(String, String)>>,
    pub(crate) days: Vec<Closed>,
}

/// The warnings about one source, and the arrival time of the latest row that caused one.
#[derive(Serialize, Deserialize)]
pub(crate) struct SourceWarnings {
    pub(crate) source: String,
    pub(crate) arrival_ms: i64,
    pub(crate) warnings: Vec<Warning>,
}

/// The epoch that closed a day, and the warnings that applied to the day then.
#[derive(Serialize, Deserialize)]
pub(crate) struct Closed {
    pub(crate) date: String,
    pub(crate) epoch: u64,
    pub(crate) doubts: Vec<Warning>,
}

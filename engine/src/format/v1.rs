//! Version 1 of the engine's stored values. These types are frozen, and tests pin their bytes.
//!
//! Times are Unix milliseconds, minutes count from 1970, and money is in billionths. A map is stored as its pairs.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

pub(crate) use clicktally_dataflow::format::v1::Adjustment;
pub(crate) use clicktally_dataflow::format::v1::Correction;
pub(crate) use clicktally_dataflow::format::v1::Kept;
pub(crate) use clicktally_dataflow::format::v1::Memo;
pub(crate) use clicktally_dataflow::format::v1::Partition;
pub(crate) use clicktally_dataflow::format::v1::Records;
pub(crate) use clicktally_dataflow::format::v1::Rules;
pub(crate) use clicktally_dataflow::format::v1::Schedule;

/// One epoch: the payload of a frame of the log.
#[derive(Serialize, Deserialize)]
pub(crate) struct Entry<'a> {
    pub(crate) epoch: u64,
    pub(crate) arrival_ms: i64,
    pub(crate) times: Times,
    #[serde(borrow)]
    pub(crate) items: Vec<Item<'a>>,
}

/// The clock, and the watermark of each type of event.
#[derive(Serialize, Deserialize)]
pub(crate) struct Times {
    pub(crate) clock_ms: i64,
    pub(crate) watermarks_ms: [i64; 6],
}

/// A part of an epoch. `Life` is the random number of one start of the server.
#[derive(Serialize, Deserialize)]
pub(crate) enum Item<'a> {
    #[serde(borrow)]
    Batch(Batch<'a>),
    Correct {
        id: String,
        correction: Correction,
    },
    Revert {
        id: String,
    },
    File(FileMark),
    Rules {
        from: u32,
        rules: Rules,
    },
    Horizon(u32),
    Offsets {
        source: String,
        offsets: Offsets,
    },
    Incarnation(u64),
    Refused {
        source: String,
        rows: u64,
    },
    Close {
        day: Day,
        statement: &'a serde_bytes::Bytes,
    },
    Budget {
        campaign_id: String,
        limits: Option<Limits>,
    },
}

/// The accepted and the rejected rows of one request, file or partition.
#[derive(Serialize, Deserialize)]
pub(crate) struct Batch<'a> {
    pub(crate) source: String,
    #[serde(borrow)]
    pub(crate) events: Vec<Records<'a>>,
    pub(crate) rejected: Vec<(Rejection, u64)>,
    pub(crate) dead_letters: Vec<DeadLetter>,
}

/// Why a row was rejected.
#[derive(Serialize, Deserialize)]
pub(crate) enum Rejection {
    Malformed,
    MissingField,
    BadField,
    BadTimestamp,
    FutureTimestamp,
    Expired,
    TooLarge,
}

/// A rejected row.
#[derive(Serialize, Deserialize)]
pub(crate) struct DeadLetter {
    pub(crate) line: u64,
    pub(crate) reason: Rejection,
    pub(crate) message: String,
    pub(crate) row: String,
}

/// How far each partition of a Kafka topic has been read.
#[derive(Serialize, Deserialize)]
pub(crate) struct Offsets {
    pub(crate) topic_id: u128,
    pub(crate) next: BTreeMap<i32, i64>,
    pub(crate) skipped: u64,
    pub(crate) gaps: u64,
    pub(crate) lost: u64,
}

/// How far a watched file has been applied.
#[derive(Serialize, Deserialize)]
pub(crate) struct FileMark {
    pub(crate) hash: [u8; 32],
    pub(crate) name: String,
    pub(crate) size_bytes: u64,
    pub(crate) modified_ns: u128,
    pub(crate) rows: u64,
    pub(crate) is_done: bool,
}

/// A closed day. `epoch` is the one that its statement was taken from.
#[derive(Serialize, Deserialize)]
pub(crate) struct Day {
    pub(crate) date: String,
    pub(crate) tz: String,
    pub(crate) minutes: Range<u32>,
    pub(crate) currency: String,
    pub(crate) epoch: u64,
    pub(crate) is_forced: bool,
}

/// A campaign's budget.
#[derive(Serialize, Deserialize)]
pub(crate) struct Limits {
    pub(crate) advertiser_id: Option<String>,
    pub(crate) daily: Option<i128>,
    pub(crate) total: Option<i128>,
}

/// A cell of the archive's `entry` column: an entry without its events, and how many each of its batches had.
#[derive(Serialize, Deserialize)]
pub(crate) struct Command<'a> {
    #[serde(borrow)]
    pub(crate) entry: Entry<'a>,
    pub(crate) accepted: Vec<u64>,
}

/// A frame of a closed day's file. The statement has no cause, and a restatement has one. `lines` holds [`Line`]s.
#[derive(Serialize, Deserialize)]
pub(crate) struct Page<'a> {
    pub(crate) epoch: u64,
    pub(crate) arrival_ms: i64,
    pub(crate) cause: Option<String>,
    #[serde(with = "serde_bytes")]
    pub(crate) lines: &'a [u8],
}

/// A row of a statement. Unlike all other values, it is in bincode's varint encoding.
#[derive(Serialize, Deserialize)]
pub(crate) struct Line<'a> {
    #[serde(borrow)]
    pub(crate) labels: [&'a str; 3],
    pub(crate) clicks: i64,
    pub(crate) invalid_clicks: i64,
    pub(crate) cost: i128,
}

/// The footer of a layer. `root` has the last key and the place of each block of index.
#[derive(Serialize, Deserialize)]
pub(crate) struct Footer {
    pub(crate) entries: u64,
    pub(crate) spans: [Range<u32>; 6],
    pub(crate) root: Vec<(Vec<u8>, Extent)>,
    pub(crate) filter_blocks: u64,
    pub(crate) filter_chunks: Vec<Extent>,
}

/// The place of some bytes in a layer.
#[derive(Serialize, Deserialize)]
pub(crate) struct Extent {
    pub(crate) offset: u64,
    pub(crate) length: u64,
}

/// The payload of a checkpoint file. `rest` holds a [`Rest`].
#[derive(Serialize, Deserialize)]
pub(crate) struct Checkpoint<'a> {
    pub(crate) stamp: Stamp,
    pub(crate) sstables: Vec<(Partition, u64)>,
    pub(crate) kept: Kept,
    #[serde(with = "serde_bytes")]
    pub(crate) rest: &'a [u8],
}

/// Which checkpoint a file belongs to, and which process's part of it the file is.
#[derive(Serialize, Deserialize)]
pub(crate) struct Stamp {
    pub(crate) epoch: u64,
    pub(crate) id: u64,
    pub(crate) process: usize,
    pub(crate) processes: usize,
}

/// What a process checkpoints beside its layers. In process 0, `notes` holds [`Notes`].
#[derive(Serialize, Deserialize)]
pub(crate) struct Rest<'a> {
    pub(crate) policy_state: Memo,
    #[serde(with = "serde_bytes")]
    pub(crate) notes: &'a [u8],
}

/// The state of the engine. In a server, `callers` holds [`Books`].
#[derive(Serialize, Deserialize)]
pub(crate) struct Notes<'a> {
    pub(crate) epoch: u64,
    pub(crate) now: u32,
    pub(crate) horizon: u32,
    pub(crate) totals: Totals,
    #[serde(with = "serde_bytes")]
    pub(crate) callers: &'a [u8],
}

/// What became of all events so far.
#[derive(Serialize, Deserialize)]
pub(crate) struct Totals {
    pub(crate) counted: u64,
    pub(crate) duplicates: u64,
    pub(crate) late: u64,
    pub(crate) unpriced: u64,
}

/// The state of the service. `incarnations` has the first epoch and the random number of each recent start.
#[derive(Serialize, Deserialize)]
pub(crate) struct Books {
    pub(crate) rejected: Vec<(Rejection, u64)>,
    pub(crate) sources: Vec<(String, SourceTotals)>,
    pub(crate) dead_letters: Vec<KeptLetter>,
    pub(crate) corrections: Vec<Listed>,
    pub(crate) files: Vec<([u8; 32], FileMark)>,
    pub(crate) schedule: Schedule,
    pub(crate) offsets: Vec<(String, Offsets)>,
    pub(crate) changed_minutes: Touched,
    pub(crate) days: Vec<(String, Closed)>,
    pub(crate) budgets: Vec<(String, Limits)>,
    pub(crate) seams: Vec<((u32, String), Seam)>,
    pub(crate) origin: u64,
    pub(crate) incarnations: Vec<(u64, u64)>,
    pub(crate) arrival_ms: i64,
    pub(crate) times: Times,
}

/// What one source has sent.
#[derive(Serialize, Deserialize)]
pub(crate) struct SourceTotals {
    pub(crate) received: u64,
    pub(crate) rejected: u64,
    pub(crate) arrival_ms: i64,
}

/// A rejected row, and where it came from.
#[derive(Serialize, Deserialize)]
pub(crate) struct KeptLetter {
    pub(crate) letter: DeadLetter,
    pub(crate) source: String,
    pub(crate) file: Option<String>,
    pub(crate) partition: Option<i32>,
    pub(crate) epoch: u64,
    pub(crate) arrival_ms: i64,
}

/// A correction that was applied. `reaches` is the earliest minute that reverting it would change.
#[derive(Serialize, Deserialize)]
pub(crate) struct Listed {
    pub(crate) id: String,
    pub(crate) epoch: u64,
    pub(crate) arrival_ms: i64,
    pub(crate) reverted_epoch: Option<u64>,
    pub(crate) contents: Contents,
    pub(crate) rows: Fingerprint,
    pub(crate) reaches: Option<u32>,
}

/// How many rows of each kind a correction has.
#[derive(Serialize, Deserialize)]
pub(crate) struct Contents {
    pub(crate) voids: usize,
    pub(crate) asserts: usize,
    pub(crate) scores: usize,
    pub(crate) adjustments: usize,
    pub(crate) blocks: usize,
}

/// The BLAKE3 hash of a [`Correction`], and by how many clicks its adjustments move counts, up or down.
#[derive(Serialize, Deserialize)]
pub(crate) struct Fingerprint {
    pub(crate) digest: [u8; 32],
    pub(crate) adjusted_clicks: u128,
}

/// The last epoch that changed each recent minute, and each older hour.
#[derive(Serialize, Deserialize)]
pub(crate) struct Touched {
    pub(crate) minutes: BTreeMap<u32, u64>,
    pub(crate) hours: BTreeMap<u32, u64>,
}

/// A closed day, and the length of its file.
#[derive(Serialize, Deserialize)]
pub(crate) struct Closed {
    pub(crate) day: Day,
    pub(crate) arrival_ms: i64,
    pub(crate) restatements: u64,
    pub(crate) length: u64,
}

/// What became of the rows that one source sent in one hour, and the first and last epoch that logged any.
#[derive(Serialize, Deserialize)]
pub(crate) struct Seam {
    pub(crate) refused: u64,
    pub(crate) rejected: u64,
    pub(crate) logged: u64,
    pub(crate) counted: u64,
    pub(crate) lost: u64,
    pub(crate) epochs: Option<(u64, u64)>,
}

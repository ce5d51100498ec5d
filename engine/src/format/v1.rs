//! Version 1 of the engine's stored values. These types are frozen, and tests pin their bytes.
//!
//! Times are in Unix milliseconds, minutes count from 1970, and money is in billionths of the currency unit. A map is
//! stored as a list of key-value pairs.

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

/// One epoch, stored as the payload of one frame of the write-ahead log.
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

/// One input of an epoch. `Incarnation` is a random number that identifies one start of the server.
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

/// The read position in each partition of a Kafka topic, with totals of skipped messages, gaps and lost offsets.
#[derive(Serialize, Deserialize)]
pub(crate) struct Offsets {
    pub(crate) topic_id: u128,
    pub(crate) next: BTreeMap<i32, i64>,
    pub(crate) skipped: u64,
    pub(crate) gaps: u64,
    pub(crate) lost: u64,
}

/// The identity of a watched file, and how many of its rows have been applied.
#[derive(Serialize, Deserialize)]
pub(crate) struct FileMark {
    pub(crate) hash: [u8; 32],
    pub(crate) name: String,
    pub(crate) size_bytes: u64,
    pub(crate) modified_ns: u128,
    pub(crate) rows: u64,
    pub(crate) is_done: bool,
}

/// A closed billing day. `epoch` is the epoch from whose counts its statement was taken.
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

/// A value of the archive's `entry` column: an entry without its events, and the number of events in each batch.
#[derive(Serialize, Deserialize)]
pub(crate) struct Command<'a> {
    #[serde(borrow)]
    pub(crate) entry: Entry<'a>,
    pub(crate) accepted: Vec<u64>,
}

/// One frame of a closed day's file: the statement if `cause` is `None`, and otherwise a restatement. `lines` holds
/// encoded [`Line`]s.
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

/// The footer of an SSTable. `root` has the last key and the extent of each index block.
#[derive(Serialize, Deserialize)]
pub(crate) struct Footer {
    pub(crate) entries: u64,
    pub(crate) spans: [Range<u32>; 6],
    pub(crate) root: Vec<(Vec<u8>, Extent)>,
    pub(crate) filter_blocks: u64,
    pub(crate) filter_chunks: Vec<Extent>,
}

/// A range of bytes within an SSTable.
#[derive(Serialize, Deserialize)]
pub(crate) struct Extent {
    pub(crate) offset: u64,
    pub(crate) length: u64,
}

/// The payload of a checkpoint file. `rest` holds an encoded [`Rest`].
#[derive(Serialize, Deserialize)]
pub(crate) struct Checkpoint<'a> {
    pub(crate) stamp: Stamp,
    pub(crate) sstables: Vec<(Partition, u64)>,
    pub(crate) kept: Kept,
    #[serde(with = "serde_bytes")]
    pub(crate) rest: &'a [u8],
}

/// Identifies a checkpoint, and the process of the cluster that wrote this part of it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Stamp {
    pub(crate) epoch: u64,
    pub(crate) id: u64,
    pub(crate) process: usize,
    pub(crate) processes: usize,
}

/// The state that a process checkpoints besides its SSTables. In process 0, `notes` holds encoded [`Notes`].
#[derive(Serialize, Deserialize)]
pub(crate) struct Rest<'a> {
    pub(crate) policy_state: Memo,
    #[serde(with = "serde_bytes")]
    pub(crate) notes: &'a [u8],
}

/// The checkpointed state of the engine. `callers` belongs to the engine's caller: a server stores [`Books`] in it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Notes<'a> {
    pub(crate) epoch: u64,
    pub(crate) now: u32,
    pub(crate) horizon: u32,
    pub(crate) totals: Totals,
    #[serde(with = "serde_bytes")]
    pub(crate) callers: &'a [u8],
}

/// Running totals of the events that the engine has processed, by outcome.
#[derive(Serialize, Deserialize)]
pub(crate) struct Totals {
    pub(crate) counted: u64,
    pub(crate) duplicates: u64,
    pub(crate) late: u64,
    pub(crate) unpriced: u64,
}

/// The checkpointed state of the service (`ServiceState`). `incarnations` has the first epoch and the random number of
/// each recent start of the server.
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

/// The numbers of rows received and rejected from one source, and the time of its latest arrival.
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

/// The number of rows of each kind in a correction.
#[derive(Serialize, Deserialize)]
pub(crate) struct Contents {
    pub(crate) voids: usize,
    pub(crate) asserts: usize,
    pub(crate) scores: usize,
    pub(crate) adjustments: usize,
    pub(crate) blocks: usize,
}

/// The BLAKE3 hash of a [`Correction`], and the total clicks by which its adjustments move counts, up or down.
#[derive(Serialize, Deserialize)]
pub(crate) struct Fingerprint {
    pub(crate) digest: [u8; 32],
    pub(crate) adjusted_clicks: u128,
}

/// The last epoch that changed each recent minute and each older hour (`ChangedMinutes`).
#[derive(Serialize, Deserialize)]
pub(crate) struct Touched {
    pub(crate) minutes: BTreeMap<u32, u64>,
    pub(crate) hours: BTreeMap<u32, u64>,
}

/// A closed billing day, with the number of its restatements and the length of its file.
#[derive(Serialize, Deserialize)]
pub(crate) struct Closed {
    pub(crate) day: Day,
    pub(crate) arrival_ms: i64,
    pub(crate) restatements: u64,
    pub(crate) length: u64,
}

/// The ingest counters for the rows that one source sent in one hour (`IngestCounters`). `epochs` has the first and the
/// last epoch that logged any of those rows.
#[derive(Serialize, Deserialize)]
pub(crate) struct Seam {
    pub(crate) refused: u64,
    pub(crate) rejected: u64,
    pub(crate) logged: u64,
    pub(crate) counted: u64,
    pub(crate) lost: u64,
    pub(crate) epochs: Option<(u64, u64)>,
}

//! What the log holds: one [`Entry`] for each epoch.

use std::collections::BTreeMap;
use std::sync::Arc;

use clicktally_dataflow::{
    Correction, DeadLetter, Kind, Minute, Money, Record, Records, Rejection, Rules, Warnings, minute_of,
};
use serde::{Deserialize, Serialize};

use super::statement::{Day, Lines};

/// One epoch: everything that decides its answers, so that replay needs no clock and no settings.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Entry {
    pub(crate) epoch: u64,
    /// When it was logged, by the wall clock, in Unix milliseconds.
    pub(crate) arrival_ms: i64,
    pub(crate) times: Times,
    /// None in an epoch that only moves the clock.
    pub(crate) items: Vec<Item>,
}

impl Entry {
    pub(crate) fn batches(&self) -> impl Iterator<Item = &Batch> {
        self.items.iter().filter_map(|item| if let Item::Batch(batch) = item { Some(batch) } else { None })
    }

    /// What changes counts in it, if that is not events.
    pub(crate) fn cause(&self) -> Option<String> {
        let cause = |item: &Item| match item {
            Item::Correct { id, .. } => Some(format!("correction {id}")),
            Item::Revert { id } => Some(format!("revert of {id}")),
            Item::Rules { .. } => Some("change of the rules".into()),
            _ => None,
        };
        self.items.iter().rev().filter_map(cause).reduce(|all, next| format!("{all}, and {next}"))
    }

    /// Returns the source of the entry's events or of its correction.
    pub(crate) fn source(&self) -> Option<&str> {
        self.items.iter().find_map(|item| match item {
            Item::Batch(Batch { source, .. }) | Item::Warnings { source, .. } => Some(source.as_str()),
            _ => None,
        })
    }

    pub(crate) fn arrivals(&self) -> impl Iterator<Item = Arrival<'_>> {
        let Self { epoch, arrival_ms, .. } = *self;
        self.batches().flat_map(move |Batch { events, source, .. }| {
            events.iter().flat_map(Records::iter).map(move |record| Arrival {
                record,
                epoch,
                arrival_ms,
                source,
            })
        })
    }

    /// Takes the events out, and says how many each batch had.
    pub(crate) fn take_events(&mut self) -> (Vec<Records>, Vec<u64>) {
        let (mut events, accepted) = (Vec::new(), self.batches().map(Batch::accepted).collect());
        for item in &mut self.items {
            if let Item::Batch(batch) = item {
                events.append(&mut batch.events);
            }
        }
        (events, accepted)
    }
}

/// One copy of an event, and how it came.
pub struct Arrival<'a> {
    pub record: Record<'a>,
    pub epoch: u64,
    pub arrival_ms: i64,
    pub source: &'a str,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Item {
    Batch(Batch),
    Correct {
        id: String,
        correction: Arc<Correction>,
    },
    Revert {
        id: String,
    },
    File(FileMark),
    Rules {
        from: Minute,
        rules: Rules,
    },
    Horizon(Minute),
    Offsets {
        source: String,
        offsets: Offsets,
    },
    /// A random number, in the first epoch after each start.
    Incarnation(u64),
    /// Rows that were turned away since the epoch before.
    Refused {
        source: String,
        rows: u64,
    },
    Close {
        day: Day,
        statement: Lines,
    },
    /// `None` takes it away.
    Budget {
        campaign_id: String,
        limits: Option<CampaignBudget>,
    },
    /// What was doubtful in the rows of this epoch. Every correction has one, which names its source.
    Warnings {
        source: String,
        warnings: Warnings,
    },
    /// A watched file has the rows of a correction that was already in force.
    Watched {
        id: String,
        file: String,
    },
}

/// The server's clock and watermarks, in Unix milliseconds. None ever goes back.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Times {
    /// The time that sliding windows end with.
    pub clock_ms: i64,
    pub(crate) watermarks_ms: [i64; 6],
}

impl Times {
    /// The watermark of a type of event.
    pub fn watermark_ms(&self, kind: Kind) -> i64 {
        self.watermarks_ms[kind as usize]
    }

    /// The first minute that has not settled for a type of event.
    pub fn first_open(&self, kind: Kind) -> Minute {
        minute_of(self.watermark_ms(kind))
    }
}

/// Rows from one source that are logged, and acknowledged, together.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    /// Where they came from, such as `http`.
    pub source: String,
    /// The accepted rows, copies included.
    pub events: Vec<Records>,
    /// How many rows were rejected, for each reason.
    pub rejected: BTreeMap<Rejection, u64>,
    /// The first of the rejected rows.
    pub dead_letters: Vec<DeadLetter>,
    /// What was doubtful in the accepted rows. The sequencer moves these to an item of their own.
    pub warnings: Warnings,
}

impl Batch {
    /// The most dead letters that a batch carries, and that a service lists.
    pub(crate) const MAX_DEAD_LETTERS: usize = 1000;

    /// How many rows were accepted.
    pub fn accepted(&self) -> u64 {
        self.events.iter().map(|records| records.len() as u64).sum()
    }

    /// How many were accepted or rejected.
    pub fn rows(&self) -> u64 {
        self.accepted() + self.rejected.values().sum::<u64>()
    }

    /// Counts a rejected row, and keeps it if there is room.
    pub fn reject(&mut self, letter: DeadLetter) {
        *self.rejected.entry(letter.reason).or_default() += 1;
        if self.dead_letters.len() < Self::MAX_DEAD_LETTERS {
            self.dead_letters.push(letter);
        }
    }

    /// Rejects the events before the horizon, and says how many there were.
    pub(crate) fn expire(&mut self, horizon: Minute) -> u64 {
        let is_expired = |record: &Record<'_>| record.minute() < horizon;
        if horizon == 0 || !self.events.iter().flat_map(Records::iter).any(|record| is_expired(&record)) {
            return 0;
        }
        let (all, before) =
            (std::mem::take(&mut self.events), self.rejected.get(&Rejection::Expired).copied());
        self.events.push(all.iter().flat_map(Records::iter).filter(|record| !is_expired(record)).collect());
        for event in all.iter().flat_map(Records::iter).filter(is_expired).map(Record::event) {
            let row = format!("{} {} on {} at {}", event.kind, event.id, event.dimensions[0], event.ts_ms);
            let (row, message) = (row.chars().take(1000).collect(), Rejection::why_expired(horizon));
            self.reject(DeadLetter { line: 0, reason: Rejection::Expired, message, row });
        }
        self.rejected[&Rejection::Expired] - before.unwrap_or(0)
    }

    pub(crate) fn size_bytes(&self) -> usize {
        let letters = self.dead_letters.iter().map(|letter| letter.row.len() + letter.message.len());
        self.events.iter().map(Records::size_bytes).chain(letters).sum()
    }
}

/// How far a source has come. It is logged in the epoch of the rows that it covers.
#[derive(Debug, Clone)]
pub enum Mark {
    /// In a watched file.
    File(FileMark),
    /// In the topic that is the source of this name.
    Offsets(String, Offsets),
}

impl From<Mark> for Item {
    fn from(mark: Mark) -> Self {
        match mark {
            Mark::File(mark) => Self::File(mark),
            Mark::Offsets(source, offsets) => Self::Offsets { source, offsets },
        }
    }
}

/// How far a topic has been read; or in a [`Mark`], what to add to that.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Offsets {
    /// Kafka's id of the topic, or 0 if it gives none.
    pub topic_id: u128,
    /// For each partition, the first offset that has not been read.
    pub next: BTreeMap<i32, i64>,
    /// How many messages `--where` has skipped.
    pub skipped: u64,
    /// How many gaps have been accepted,
    pub gaps: u64,
    /// and how many offsets are known to have been in them.
    pub lost: u64,
}

impl Offsets {
    pub(crate) fn add(&mut self, more: Self) {
        if self.topic_id != 0 && self.topic_id != more.topic_id {
            self.next.clear();
        }
        self.next.extend(more.next);
        self.topic_id = more.topic_id;
        self.skipped += more.skipped;
        self.gaps += more.gaps;
        self.lost += more.lost;
    }
}

/// How far a watched file has been applied. It is logged in the epoch of the rows that it covers.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FileMark {
    /// A BLAKE3 hash of the file's bytes, which is what identifies it.
    pub hash: [u8; 32],
    /// Its path within the folder.
    pub name: String,
    /// Its size.
    pub size_bytes: u64,
    /// When it was last modified, in Unix nanoseconds. With the name and size, this saves hashing it again.
    pub modified_ns: u128,
    /// How many of its rows are applied.
    pub rows: u64,
    /// Whether that is all of them.
    pub is_done: bool,
}

/// A campaign's budget.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct CampaignBudget {
    /// Whose it is. Only that advertiser's events are then its spend.
    pub advertiser_id: Option<String>,
    /// For each day of the billing time zone.
    pub daily: Option<Money>,
    /// For all time.
    pub total: Option<Money>,
}

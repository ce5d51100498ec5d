//! The in-memory form of the write-ahead log's contents: one [`Entry`] for each epoch.

use std::collections::BTreeMap;
use std::sync::Arc;

use clicktally_dataflow::{
    Catalog, Correction, DeadLetter, ErasedValue, ExtraRules, Kind, Minute, Money, Record, Records,
    Rejection, Rules, Warnings, minute_of,
};
use serde::{Deserialize, Serialize};

use super::invoice::{Invoice, InvoiceBody};
use super::statement::{Day, Lines};

/// The log's record of one epoch. It holds everything that decides the epoch's results, so that replay needs no clock
/// and no settings.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Entry {
    pub(crate) epoch: u64,
    /// The wall-clock time at which the entry was logged, in Unix milliseconds.
    pub(crate) arrival_ms: i64,
    pub(crate) times: Times,
    /// The epoch's inputs. This is empty in an epoch that only advances the clock.
    pub(crate) items: Vec<Item>,
}

impl Entry {
    pub(crate) fn batches(&self) -> impl Iterator<Item = &Batch> {
        self.items.iter().filter_map(|item| if let Item::Batch(batch) = item { Some(batch) } else { None })
    }

    /// Describes whatever in the entry changes counts, other than events: corrections, reverts, and changes of the rules
    /// or the catalog. Returns `None` if there are none.
    pub(crate) fn cause(&self) -> Option<String> {
        let cause = |item: &Item| match item {
            Item::Correct { id, .. } => Some(format!("correction {id}")),
            Item::Revert { id } => Some(format!("revert of {id}")),
            Item::Rules { .. } | Item::ExtraRules { .. } => Some("change of the rules".into()),
            Item::Catalog(_) => Some("change of the catalog".into()),
            _ => None,
        };
        let mut causes = Vec::from_iter(self.items.iter().rev().filter_map(cause));
        causes.dedup();
        (!causes.is_empty()).then(|| causes.join(", and "))
    }

    /// Describes what in the entry has changed counts that were already billed.
    pub(crate) fn cause_of_restatement(&self) -> String {
        self.cause().unwrap_or("late events".into())
    }

    /// Returns the source of the entry's events or of its correction.
    pub(crate) fn source(&self) -> Option<&str> {
        self.items.iter().find_map(|item| match item {
            Item::Batch(Batch { source, .. }) | Item::Warnings { source, .. } => Some(source.as_str()),
            _ => None,
        })
    }

    /// Returns each accepted event with its epoch, arrival time and source.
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

    /// Removes the events from the entry. Returns them, and the number of events that each batch had.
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

/// One received copy of an event, with when and from where it arrived.
pub struct Arrival<'a> {
    /// The event, as a packed record.
    pub record: Record<'a>,
    /// The epoch that logged this copy.
    pub epoch: u64,
    /// The wall-clock time at which that epoch was logged, in Unix milliseconds.
    pub arrival_ms: i64,
    /// The name of the source that sent this copy, such as `http`.
    pub source: &'a str,
}

/// One input of an epoch.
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
    /// A change of the validity rules, which applies from the minute `from`.
    Rules {
        from: Minute,
        rules: Rules,
    },
    /// The same for the extra validity rules.
    ExtraRules {
        from: Minute,
        rules: ExtraRules,
    },
    /// An advance of the horizon. Events before this minute are rejected as expired.
    Horizon(Minute),
    Offsets {
        source: String,
        offsets: Offsets,
    },
    /// A random number that identifies one start of the server. It is logged in the first epoch after that start.
    Incarnation(u64),
    /// The number of a source's rows that were refused for lack of room since the previous epoch.
    Refused {
        source: String,
        rows: u64,
    },
    /// The closing of a billing day, with its statement.
    Close {
        day: Day,
        statement: Lines,
    },
    /// A change of a campaign's budget. If `limits` is `None`, the budget is removed.
    Budget {
        campaign_id: String,
        limits: Option<CampaignBudget>,
    },
    /// Warnings about the rows of this epoch. Every correction has such an item, which records its source.
    Warnings {
        source: String,
        warnings: Warnings,
    },
    /// Records that a watched file has the same rows as the correction `id`, which had already been applied.
    Watched {
        id: String,
        file: String,
    },
    /// A patch of the catalog.
    Catalog(Catalog),
    Invoice(Invoice, InvoiceBody),
    /// The start of an erasure. No later entry has these values.
    Erase(Vec<ErasedValue>),
    /// The end of the erasure of `epoch`. `remaining` is the number of events whose id or dimensions hold a value.
    Erased {
        epoch: u64,
        remaining: u64,
    },
    /// The name of the token that made the entry's change.
    By(String),
    /// The currency of the budget that the same entry sets.
    BudgetCurrency {
        /// The campaign.
        campaign_id: String,
        /// The ISO 4217 code.
        currency: String,
    },
}

/// The server's clock and its watermark for each type of event, in Unix milliseconds. They never decrease.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Times {
    /// The time at which sliding windows end.
    pub clock_ms: i64,
    pub(crate) watermarks_ms: [i64; 6],
}

impl Times {
    /// Returns the watermark of a type of event.
    pub fn watermark_ms(&self, kind: Kind) -> i64 {
        self.watermarks_ms[kind as usize]
    }

    /// Returns the first minute that has not settled for a type of event: the minute that contains its watermark.
    pub fn first_open(&self, kind: Kind) -> Minute {
        minute_of(self.watermark_ms(kind))
    }
}

/// Rows from one source that are logged, and acknowledged, together.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    /// The name of the source, such as `http`.
    pub source: String,
    /// The accepted rows, including duplicates.
    pub events: Vec<Records>,
    /// The number of rejected rows for each reason.
    pub rejected: BTreeMap<Rejection, u64>,
    /// The first rejected rows, up to a limit. Any others are only counted in `rejected`.
    pub dead_letters: Vec<DeadLetter>,
    /// Warnings about the accepted rows. The sequencer moves these to a separate item of the log entry.
    pub warnings: Warnings,
    /// Who sent the rows, such as a token's name and an address. It is logged only with dead letters.
    pub sender: Option<String>,
}

impl Batch {
    /// The most dead letters that a batch carries, and that a service lists.
    pub(crate) const MAX_DEAD_LETTERS: usize = 1000;

    /// Returns the number of accepted rows.
    pub fn accepted(&self) -> u64 {
        self.events.iter().map(|records| records.len() as u64).sum()
    }

    /// Returns the number of rows, both accepted and rejected.
    pub fn rows(&self) -> u64 {
        self.accepted() + self.rejected.values().sum::<u64>()
    }

    /// Counts a rejected row, and keeps it as a dead letter unless the batch already has the most that it may.
    pub fn reject(&mut self, letter: DeadLetter) {
        *self.rejected.entry(letter.reason).or_default() += 1;
        if self.dead_letters.len() < Self::MAX_DEAD_LETTERS {
            self.dead_letters.push(letter);
        }
    }

    /// Rejects the events that are earlier than `horizon`, and returns their number.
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

/// A source's read position. It is logged in the same epoch as the rows that it covers, so the two commit together.
#[derive(Debug, Clone)]
pub enum Mark {
    /// A position in a watched file.
    File(FileMark),
    /// A source's name, and its position in the Kafka topic that it reads.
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

/// The read position in a Kafka topic, with totals of what was skipped. In a [`Mark`] it is an increment: only the
/// partitions that advanced, and the amounts to add to the totals.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Offsets {
    /// Kafka's id for the topic, or 0 if the broker reports none.
    pub topic_id: u128,
    /// For each partition, the first offset that has not been read.
    pub next: BTreeMap<i32, i64>,
    /// The number of messages that the `--where` filter has skipped.
    pub skipped: u64,
    /// The number of gaps in the offsets that have been accepted.
    pub gaps: u64,
    /// The number of offsets that are known to have been lost in those gaps.
    pub lost: u64,
    /// For each partition, the offset and the leader epoch of the last message that was read. A log that no longer has
    /// this message may have been truncated.
    pub last_read: BTreeMap<i32, (i64, i32)>,
    /// For each partition whose log was truncated, the last leader epoch that was read before the first truncation.
    /// Messages of later epochs may reuse offsets.
    pub truncated_after: BTreeMap<i32, i32>,
}

impl Offsets {
    /// Applies an increment. If the topic's id has changed, the positions in the old topic are forgotten.
    pub(crate) fn add(&mut self, more: Self) {
        if self.topic_id != 0 && self.topic_id != more.topic_id {
            (self.next, self.last_read, self.truncated_after) = Default::default();
        }
        self.next.extend(more.next);
        self.last_read.extend(more.last_read);
        self.last_read
            .retain(|partition, (offset, _)| self.next.get(partition).is_some_and(|next| *offset < *next));
        for (partition, epoch) in more.truncated_after {
            self.truncated_after.entry(partition).or_insert(epoch);
        }
        self.topic_id = more.topic_id;
        self.skipped += more.skipped;
        self.gaps += more.gaps;
        self.lost += more.lost;
    }
}

/// The read position in a watched file. It is logged in the same epoch as the rows that it covers.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FileMark {
    /// The BLAKE3 hash of the file's contents, which identifies the file.
    pub hash: [u8; 32],
    /// The file's path within the watched folder.
    pub name: String,
    /// The file's size when it was hashed.
    pub size_bytes: u64,
    /// The file's modification time, in Unix nanoseconds. A file with the same name, size and time is not hashed again.
    pub modified_ns: u128,
    /// The number of the file's rows that have been applied.
    pub rows: u64,
    /// Whether all of the file's rows have been applied.
    pub is_done: bool,
}

/// The limits on a campaign's spend.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct CampaignBudget {
    /// The campaign's advertiser. If this is set, only that advertiser's events count as spend.
    pub advertiser_id: Option<String>,
    /// The limit for each day in the billing time zone.
    pub daily: Option<Money>,
    /// The limit over all time.
    pub total: Option<Money>,
}

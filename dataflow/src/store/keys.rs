//! How the keys of the store are divided into partitions and keyspaces, and how their values combine.

use serde::{Deserialize, Serialize};

use crate::format::v1;
use crate::model::{Minute, Reader, Record, hash};

/// A key in a day starts with its shelf and its minute.
pub(super) const HEAD_BYTES: usize = 5;

/// Entries that are sorted and merged among themselves.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Partition {
    /// What is known of each id, behind its hash.
    Ids,
    /// Everything about the day that starts at this minute. An empty value is no entry.
    Day(Minute),
    /// The rows of corrections, which the dataflow does not read.
    Corrections,
}

/// A sort of entry that belongs to a minute.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Keyspace {
    /// The events that are left after dedup and corrections.
    Events,
    /// The clicks of one ad in one minute, with their verdicts.
    Cells,
    /// Counts by the minute,
    Minutes,
    /// by the hour,
    Hours,
    /// and by the day.
    Days,
    /// In [`Partition::Ids`], where an id's event is.
    Places,
}

/// The first minute of each sort of state that is still wanted.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RetentionBounds {
    /// Of ids and events.
    pub horizon: Minute,
    /// Of counts by the minute, the hour and the day. Each starts a day, and none is after the one before.
    pub rollups: [Minute; 3],
}

impl RetentionBounds {
    /// The first minute that is wanted of a shelf.
    pub fn first(&self, keyspace: Keyspace) -> Minute {
        match keyspace {
            Keyspace::Events | Keyspace::Places => self.horizon,
            // The `repeat` rule looks back into the minute before.
            Keyspace::Cells => self.horizon.saturating_sub(1),
            Keyspace::Minutes => self.rollups[0],
            Keyspace::Hours => self.rollups[1],
            Keyspace::Days => self.rollups[2],
        }
    }
}

impl Keyspace {
    /// Every shelf, in the order of their numbers.
    pub const ALL: [Self; 6] =
        [Self::Events, Self::Cells, Self::Minutes, Self::Hours, Self::Days, Self::Places];

    /// Makes `key` the start of this shelf's keys in a minute.
    #[inline]
    pub(crate) fn start(self, minute: Minute, key: &mut Vec<u8>) {
        key.clear();
        key.push(self as u8);
        key.extend_from_slice(&minute.to_be_bytes());
    }
}

impl Partition {
    /// The shelf and minute of a key. One that has none is kept for good.
    #[inline]
    pub fn date(self, key: &[u8]) -> Option<(Keyspace, Minute)> {
        match self {
            Self::Day(_) => Some((Keyspace::ALL[usize::from(key[0])], minute_of_key(key))),
            Self::Ids => Place::of_id_key(key).map(|place| (Keyspace::Places, place.minute())),
            Self::Corrections => None,
        }
    }

    /// Makes a key's value take in that of an older layer. Counts add up; otherwise the newer prevails.
    #[inline]
    pub fn combine(self, key: &[u8], value: &mut Vec<u8>, older: &[u8]) {
        if matches!(self, Self::Day(_)) && key[0] >= Keyspace::Minutes as u8 {
            super::values::add(value, older);
        }
    }
}

#[inline]
pub(super) fn minute_of_key(key: &[u8]) -> Minute {
    Minute::from_be_bytes(Reader(&key[1..]).array())
}

impl From<&Partition> for v1::Partition {
    fn from(partition: &Partition) -> Self {
        match *partition {
            Partition::Ids => Self::Ids,
            Partition::Day(day) => Self::Day(day),
            Partition::Corrections => Self::Corrections,
        }
    }
}

impl From<v1::Partition> for Partition {
    fn from(partition: v1::Partition) -> Self {
        match partition {
            v1::Partition::Ids => Self::Ids,
            v1::Partition::Day(day) => Self::Day(day),
            v1::Partition::Corrections => Self::Corrections,
        }
    }
}

impl From<&RetentionBounds> for v1::Kept {
    fn from(&RetentionBounds { horizon, rollups }: &RetentionBounds) -> Self {
        Self { horizon, rollups }
    }
}

impl From<v1::Kept> for RetentionBounds {
    fn from(v1::Kept { horizon, rollups }: v1::Kept) -> Self {
        Self { horizon, rollups }
    }
}

pub(super) const RULED: u8 = 1;

/// An event's minute, and 32 bits of its ad's hash.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place(u64);

impl Place {
    #[inline]
    pub(crate) fn of(event: Record<'_>) -> Self {
        Self(u64::from(event.minute()) << 32 | hash(event.ad()) >> 32)
    }

    #[inline]
    pub(super) fn of_id_key(key: &[u8]) -> Option<Self> {
        (key[8] == PLACED).then(|| Self(u64::from_be_bytes(Reader(&key[9..]).array())))
    }

    #[inline]
    pub(crate) fn minute(self) -> Minute {
        (self.0 >> 32) as Minute
    }

    #[inline]
    pub(crate) fn id_key(self, hash: u64, key: &mut Vec<u8>) {
        key.clear();
        key.extend_from_slice(&hash.to_be_bytes());
        key.push(PLACED);
        key.extend_from_slice(&self.0.to_be_bytes());
    }

    /// The value under this key is the rest of the record.
    #[inline]
    pub(crate) fn event_key(self, id: &[u8], key: &mut Vec<u8>) {
        Keyspace::Events.start(self.minute(), key);
        key.extend_from_slice(&(self.0 as u32).to_be_bytes());
        key.extend_from_slice(id);
    }
}

/// After its hash, a key of [`Partition::Ids`](super::Partition::Ids) has one of these.
pub(super) const PLACED: u8 = 0;

//! How the keys of the store are divided into partitions and keyspaces, and how their values combine.

use serde::{Deserialize, Serialize};

use crate::format::v1;
use crate::model::{Minute, Reader, Record, hash};

/// The length of the prefix of every key in a day's partition: one byte for the keyspace and four for the minute.
pub(super) const HEAD_BYTES: usize = 5;

/// The first byte of a cell's value whose clicks follow those in older SSTables, instead of replacing them.
pub(crate) const APPENDED: u8 = 0xfe;

/// A part of the store with its own SSTables, which are sorted and compacted independently of other partitions.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Partition {
    /// The state of each id, or a pointer to its event, keyed by the id's hash.
    Ids,
    /// The events, cells and counts of the UTC day that starts at this minute. An empty value is a tombstone.
    Day(Minute),
    /// The rows of corrections, which the dataflow does not read.
    Corrections,
}

/// A class of entries that each belong to a minute. In a day's partition, the keyspace is the first byte of the key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Keyspace {
    /// The events that remain after deduplication and corrections.
    Events,
    /// The clicks of one ad in one minute, with their validity verdicts.
    Cells,
    /// Counts by the minute.
    Minutes,
    /// Counts rolled up by the hour.
    Hours,
    /// Counts rolled up by the day.
    Days,
    /// The entries of [`Partition::Ids`] that point from an id's hash to where its event is stored.
    Places,
}

/// The first minute that retention keeps of each kind of state. Compaction drops earlier entries.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RetentionBounds {
    /// The first minute for which ids and events are kept.
    pub horizon: Minute,
    /// The first minute for which counts by the minute, the hour and the day are kept. Each bound is the start of a
    /// day, and a coarser rollup goes back at least as far as a finer one.
    pub rollups: [Minute; 3],
}

impl RetentionBounds {
    /// Returns the first minute for which the entries of `keyspace` are kept.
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
    /// Every keyspace, in the order of their stored numbers.
    pub const ALL: [Self; 6] =
        [Self::Events, Self::Cells, Self::Minutes, Self::Hours, Self::Days, Self::Places];

    /// Overwrites `key` with the prefix that this keyspace's keys have in `minute`.
    #[inline]
    pub(crate) fn start(self, minute: Minute, key: &mut Vec<u8>) {
        key.clear();
        key.push(self as u8);
        key.extend_from_slice(&minute.to_be_bytes());
    }
}

impl Partition {
    /// Returns the keyspace and minute of a key, or `None` for a key that retention never drops.
    #[inline]
    pub fn date(self, key: &[u8]) -> Option<(Keyspace, Minute)> {
        match self {
            Self::Day(_) => Some((Keyspace::ALL[usize::from(key[0])], minute_of_key(key))),
            Self::Ids => Place::of_id_key(key).map(|place| (Keyspace::Places, place.minute())),
            Self::Corrections => None,
        }
    }

    /// Returns the number that decides which worker, and so which process, owns an entry: the low 32 bits of the hash of
    /// its id or its ad. The entries of [`Self::Corrections`] have neither, and get 0.
    pub fn owner_hash(self, key: &[u8]) -> u32 {
        match self {
            Self::Ids => u32::from_be_bytes(Reader(&key[4..]).array()),
            Self::Day(_) if key[0] == Keyspace::Events as u8 => hash(&key[HEAD_BYTES + 4..]) as u32,
            Self::Day(_) => {
                hash(key[HEAD_BYTES..].split(|&byte| byte == 0).next().unwrap_or_default()) as u32
            }
            Self::Corrections => 0,
        }
    }

    /// Merges `older`, the key's value in an older SSTable, into `value`. Counts are added up, and a cell's appended
    /// clicks follow its older ones. For any other entry the newer value wins.
    #[inline]
    pub fn combine(self, key: &[u8], value: &mut Vec<u8>, older: &[u8]) {
        let Self::Day(_) = self else { return };
        if key[0] >= Keyspace::Minutes as u8 {
            super::values::add(value, older);
        } else if key[0] == Keyspace::Cells as u8
            && value.first() == Some(&APPENDED)
            && !key[HEAD_BYTES..].contains(&0)
        {
            *value = [older, &value[1..]].concat();
        }
    }
}

#[inline]
pub(crate) fn minute_of_key(key: &[u8]) -> Minute {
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

/// Returns the 16 bytes after the kind in a packed [`Key`](crate::Key), padded with zeros, as a number. For ids that start
/// with their time, as a UUIDv7 or a ULID does, it grows with that time.
#[inline]
pub fn id_prefix(key: &[u8]) -> u128 {
    match key[1..].first_chunk() {
        Some(bytes) => u128::from_be_bytes(*bytes),
        None => {
            key[1..].iter().zip((0..16).rev()).fold(0, |all, (&byte, at)| all | u128::from(byte) << (at * 8))
        }
    }
}

/// The tag after the hash in a key of [`Partition::Ids`] whose value is the id's whole `IdState`.
pub(super) const RULED: u8 = 1;

/// A pointer to where an event is stored: its minute, then the top 32 bits of its ad's hash.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place(u64);

impl Place {
    #[inline]
    pub(crate) fn of(event: Record<'_>) -> Self {
        Self(u64::from(event.minute()) << 32 | hash(event.ad()) >> 32)
    }

    /// Returns the place in a key of [`Partition::Ids`], or `None` if the key is tagged `RULED`.
    #[inline]
    pub(super) fn of_id_key(key: &[u8]) -> Option<Self> {
        (key[8] == PLACED).then(|| Self(u64::from_be_bytes(Reader(&key[9..]).array())))
    }

    #[inline]
    pub(crate) fn minute(self) -> Minute {
        (self.0 >> 32) as Minute
    }

    /// Returns the minute, with the ad's hash as its fraction. Places are thus spread evenly over their minute.
    pub(crate) fn as_minutes(self) -> f64 {
        self.0 as f64 / (1u64 << 32) as f64
    }

    /// Overwrites `key` with the key of [`Partition::Ids`] that points from an id's `hash` to this place.
    #[inline]
    pub(crate) fn id_key(self, hash: u64, key: &mut Vec<u8>) {
        key.clear();
        key.extend_from_slice(&hash.to_be_bytes());
        key.push(PLACED);
        key.extend_from_slice(&self.0.to_be_bytes());
    }

    /// Overwrites `key` with the key of the event that has the packed `id` at this place. The value under that key is
    /// the rest of the record, after the id.
    #[inline]
    pub(crate) fn event_key(self, id: &[u8], key: &mut Vec<u8>) {
        Keyspace::Events.start(self.minute(), key);
        key.extend_from_slice(&(self.0 as u32).to_be_bytes());
        key.extend_from_slice(id);
    }
}

/// The tag after the hash in a key of [`Partition::Ids`] that ends in a [`Place`].
pub(super) const PLACED: u8 = 0;

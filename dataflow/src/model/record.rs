//! Events packed into bytes, the form in which they are exchanged, held and stored.
//!
//! A record needs no dictionary, so it crosses processes as it is. Records of one key sort bytewise as
//! their [`Event`]s do, so the winner rule is a `memcmp`. Numbers are big-endian, texts end in NUL, and
//! an optional value starts with a byte that is 0 when it is missing. `docs/storage.md` has the layout.

use serde::{Deserialize, Serialize};

use super::event::{Event, Id, Ip, Kind, Pricing, Score};
use super::packing::{InvalidEvent, Reader, TS_BYTES, put_event, put_key};
use super::time::{Minute, minute_of};

/// The late mark and the length of the dimensions close every record.
const TRAILER_BYTES: usize = 3;

/// An event's kind and id, packed: the start of each of its records.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Key(#[serde(with = "serde_bytes")] pub(crate) Box<[u8]>);

impl Key {
    /// Packs an identity.
    pub fn new(kind: Kind, id: Id<'_>) -> Result<Self, InvalidEvent> {
        let mut bytes = Vec::new();
        put_key(&mut bytes, kind, id)?;
        Ok(Self(bytes.into()))
    }

    /// The packed form, equal to [`Record::key`] of the event's records.
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// The event's kind.
    pub fn kind(&self) -> Kind {
        Reader(&self.0).key().0
    }

    /// The event's id.
    pub fn id(&self) -> Id<'_> {
        Reader(&self.0).key().1
    }
}

impl std::borrow::Borrow<[u8]> for Key {
    fn borrow(&self) -> &[u8] {
        &self.0
    }
}

/// One packed event.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Record<'a>(pub(crate) &'a [u8]);

impl<'a> Record<'a> {
    /// The packed kind and id.
    #[inline]
    pub fn key(self) -> &'a [u8] {
        let id_bytes = match self.0[1] {
            0 => 16,
            _ => 2 + usize::from(u16::from_be_bytes([self.0[2], self.0[3]])),
        };
        &self.0[..2 + id_bytes]
    }

    /// The packed kind and id, to keep.
    pub fn to_key(self) -> Key {
        Key(self.key().into())
    }

    /// The event's kind.
    #[inline]
    pub fn kind(self) -> Kind {
        Kind::ALL[usize::from(self.0[0])]
    }

    /// When it happened, in Unix milliseconds.
    #[inline]
    pub fn ts_ms(self) -> i64 {
        // The two bytes before the time belong to the key; one load and a mask beat six loads.
        let bytes = Reader(&self.0[self.key().len() - 2..]).array();
        i64::from_be_bytes(bytes) & 0xffff_ffff_ffff
    }

    /// The minute it happened in.
    #[inline]
    pub fn minute(self) -> Minute {
        minute_of(self.ts_ms())
    }

    /// Whether it arrived after its minute had settled.
    pub fn late(self) -> bool {
        self.0[self.0.len() - TRAILER_BYTES] != 0
    }

    /// The dimensions, each ending in NUL, and the fields after them.
    #[inline]
    pub(crate) fn dimensions_and_rest(self) -> (&'a [u8], &'a [u8]) {
        let length = u16::from_be_bytes(Reader(&self.0[self.0.len() - 2..]).array());
        self.0[self.key().len() + TS_BYTES..].split_at(length.into())
    }

    /// Whether this copy and another of the same id differ in a dimension or in price.
    #[inline]
    pub fn conflicts_with(self, other: Record<'_>) -> bool {
        self.version() != other.version()
    }

    /// The packed dimensions, price and pricing, which copies of one event should agree on.
    #[inline]
    pub(crate) fn version(self) -> &'a [u8] {
        let (dimensions, rest) = self.dimensions_and_rest();
        let price_bytes = if rest[0] == 0 { 2 } else { 10 };
        &self.0[self.key().len() + TS_BYTES..][..dimensions.len() + price_bytes]
    }

    /// The price in millionths, and what it is paid for.
    #[inline]
    pub(crate) fn price(self) -> (Option<u64>, Option<Pricing>) {
        Reader(self.dimensions_and_rest().1).price()
    }

    #[inline]
    pub(crate) fn ad(self) -> &'a [u8] {
        Reader(&self.0[self.key().len() + TS_BYTES..]).text_bytes()
    }

    /// The values of the dimensions.
    #[inline]
    pub fn dimensions(self) -> impl Iterator<Item = &'a [u8]> {
        self.dimensions_and_rest().0.split(|&byte| byte == 0).take(6)
    }

    #[inline]
    pub(crate) fn visitor(self) -> Visitor<'a> {
        let mut reader = Reader(self.dimensions_and_rest().1);
        reader.price();
        Visitor {
            user: reader.text_bytes(),
            ip: reader.ip(),
            bot: reader.flag(),
            fraud_score: reader.number().map(Score),
        }
    }

    /// Sorts the records of one minute by time and then as their [`Id`]s, which the key does not: it has
    /// the length first. The number holds the time, the id's form and its start; the bytes are the rest.
    pub(crate) fn order_in_minute(self) -> (u128, Box<[u8]>) {
        let key = self.key();
        let id = &key[if key[1] == 0 { 2 } else { 4 }..];
        let (start, rest) = id.split_at(id.len().min(12));
        let mut number = [0; 16];
        number[..2].copy_from_slice(&((self.ts_ms() % 60_000) as u16).to_be_bytes());
        number[2] = key[1];
        number[3..3 + start.len()].copy_from_slice(start);
        number[15] = start.len() as u8;
        (u128::from_be_bytes(number), rest.into())
    }

    /// Unpacks every field.
    pub fn event(self) -> Event<'a> {
        let mut reader = Reader(self.0);
        let (kind, id) = reader.key();
        reader.take(TS_BYTES);
        let dimensions = std::array::from_fn(|_| reader.text());
        let (price_micros, pricing) = reader.price();
        Event {
            kind,
            id,
            ts_ms: self.ts_ms(),
            dimensions,
            price_micros,
            pricing,
            user_id: reader.text(),
            ip: reader.ip(),
            bot: reader.flag(),
            fraud_score: reader.number().map(Score),
            auction: reader.flag().then(|| std::array::from_fn(|_| reader.text())),
            click_id: match reader.byte() {
                0 => None,
                1 => Some(Id::Uuid(reader.array())),
                _ => Some(Id::Text(reader.text())),
            },
            late: reader.flag(),
        }
    }

    /// A copy to keep.
    pub fn to_owned(self) -> OwnedRecord {
        OwnedRecord(self.0.into())
    }
}

/// The fields that validity rules read.
pub(crate) struct Visitor<'a> {
    pub(crate) user: &'a [u8],
    pub(crate) ip: Option<Ip<'a>>,
    pub(crate) bot: bool,
    pub(crate) fraud_score: Option<Score>,
}

/// A [`Record`] that owns its bytes.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct OwnedRecord(#[serde(with = "serde_bytes")] Box<[u8]>);

impl OwnedRecord {
    /// Packs an event.
    pub fn new(event: &Event<'_>) -> Result<Self, InvalidEvent> {
        let mut bytes = Vec::with_capacity(256);
        put_event(&mut bytes, event)?;
        Ok(Self(bytes.as_slice().into()))
    }

    /// The borrowed form, which has the accessors.
    pub fn record(&self) -> Record<'_> {
        Record(&self.0)
    }
}

/// Many records in one buffer, each behind its length.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Records {
    #[serde(with = "serde_bytes")]
    pub(crate) bytes: Vec<u8>,
    pub(crate) count: usize,
}

impl Records {
    /// An empty buffer with room for so many bytes.
    pub fn with_capacity(bytes: usize) -> Self {
        Self { bytes: Vec::with_capacity(bytes), count: 0 }
    }

    /// Packs and appends an event.
    pub fn push(&mut self, event: &Event<'_>) -> Result<(), InvalidEvent> {
        let start = self.bytes.len();
        self.bytes.extend([0, 0]);
        let length = put_event(&mut self.bytes, event).inspect_err(|_| self.bytes.truncate(start))?;
        self.bytes[start..start + 2].copy_from_slice(&length.to_be_bytes());
        self.count += 1;
        Ok(())
    }

    /// Appends a record.
    #[inline]
    pub fn push_record(&mut self, record: Record<'_>) {
        self.bytes.reserve(2 + record.0.len());
        self.bytes.extend_from_slice(&(record.0.len() as u16).to_be_bytes());
        self.bytes.extend_from_slice(record.0);
        self.count += 1;
    }

    /// The records, in the order they were appended.
    pub fn iter(&self) -> impl Iterator<Item = Record<'_>> {
        let mut offset = 0;
        (0..self.count).map(move |_| {
            let record = self.at(offset);
            offset += 2 + record.0.len();
            record
        })
    }

    /// How many records there are.
    pub fn len(&self) -> usize {
        self.count
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// How many bytes they take.
    pub fn size_bytes(&self) -> usize {
        self.bytes.len()
    }

    /// Sets the late mark of each record for which `is_late` holds.
    pub fn mark_late(&mut self, mut is_late: impl FnMut(Record<'_>) -> bool) {
        let mut offset = 0;
        while offset < self.bytes.len() {
            let record = self.at(offset);
            offset += 2 + record.0.len();
            if is_late(record) {
                self.bytes[offset - TRAILER_BYTES] = 1;
            }
        }
    }

    #[inline]
    pub(crate) fn last_byte(&self) -> u8 {
        self.bytes.last().copied().unwrap_or(0)
    }

    /// The record that was appended when `size_bytes` was `offset`.
    #[inline]
    pub(crate) fn at(&self, offset: usize) -> Record<'_> {
        let mut reader = Reader(&self.bytes[offset..]);
        let length = u16::from_be_bytes(reader.array());
        Record(reader.take(length.into()))
    }
}

impl<'a> FromIterator<Record<'a>> for Records {
    fn from_iter<I: IntoIterator<Item = Record<'a>>>(records: I) -> Self {
        let mut all = Self::default();
        records.into_iter().for_each(|record| all.push_record(record));
        all
    }
}

//! Events packed into bytes, the form in which they are exchanged, held in memory and stored.
//!
//! A record needs no dictionary, so it crosses processes unchanged. Records with the same key sort as their
//! [`FullEvent`]s do, and without extra fields that is bytewise, so picking the winning copy is a `memcmp`. Numbers are
//! big-endian, strings end in NUL, and an optional value starts with a byte that is 0 when it is missing.
//! `docs/storage.md` has the layout.

use std::cmp::Ordering;

use serde::{Deserialize, Serialize};

use super::bytes::utf8;
use super::event::{Event, Id, Ip, Kind, Pricing, Score};
use super::extras::{FullEvent, PREFETCH, Pairs};
use super::packing::{HAS_PAIRS, InvalidEvent, LATE, Reader, TS_BYTES, pack_key, put_event};
use super::time::{Minute, minute_of};

/// The size of the trailer that ends every record: the flags, then the 16-bit length of the dimensions.
const TRAILER_BYTES: usize = 3;
/// The size of the length that precedes each record in [`Records`].
pub(crate) const LENGTH_BYTES: usize = 2;

/// An event's kind and id in packed form. Every record of the event starts with these bytes.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Key(#[serde(with = "serde_bytes")] pub(crate) Box<[u8]>);

impl Key {
    /// Packs a kind and an id. Fails if the id's length does not fit in 16 bits.
    pub fn new(kind: Kind, id: Id<'_>) -> Result<Self, InvalidEvent> {
        pack_key(kind, id).map(Self)
    }

    /// Returns the packed bytes, which equal [`Record::key`] of the event's records.
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// Returns the event's kind.
    pub fn kind(&self) -> Kind {
        Reader(&self.0).key().0
    }

    /// Returns the event's id.
    pub fn id(&self) -> Id<'_> {
        Reader(&self.0).key().1
    }
}

impl std::borrow::Borrow<[u8]> for Key {
    fn borrow(&self) -> &[u8] {
        &self.0
    }
}

/// A borrowed view of one packed event.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Record<'a>(pub(crate) &'a [u8]);

impl Ord for Record<'_> {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        if !self.has_pairs() && !other.has_pairs() {
            return self.0.cmp(other.0);
        }
        (self.split_pairs(), self.late()).cmp(&(other.split_pairs(), other.late()))
    }
}

impl PartialOrd for Record<'_> {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<'a> Record<'a> {
    /// Returns the record whose length is at `offset` of `bytes`, which are laid out as in [`Records`].
    #[inline]
    pub(crate) fn at(bytes: &'a [u8], offset: usize) -> Self {
        let mut reader = Reader(&bytes[offset..]);
        let length = u16::from_be_bytes(reader.array());
        Self(reader.take(length.into()))
    }

    /// Returns the offsets at which [`Self::at`] finds the records of `bytes`.
    pub(crate) fn offsets(bytes: &[u8]) -> impl Iterator<Item = usize> {
        let next = |&offset: &usize| {
            (offset < bytes.len()).then(|| offset + LENGTH_BYTES + Record::at(bytes, offset).0.len())
        };
        std::iter::successors(Some(0), next).take_while(|&offset| offset < bytes.len())
    }

    /// Returns the packed kind and id, which start the record.
    #[inline]
    pub fn key(self) -> &'a [u8] {
        let id_bytes = match self.0[1] {
            0 => 16,
            _ => 2 + usize::from(u16::from_be_bytes([self.0[2], self.0[3]])),
        };
        &self.0[..2 + id_bytes]
    }

    /// Returns an owned copy of the packed kind and id.
    pub fn to_key(self) -> Key {
        Key(self.key().into())
    }

    /// Returns the event's kind.
    #[inline]
    pub fn kind(self) -> Kind {
        Kind::ALL[usize::from(self.0[0])]
    }

    /// Returns the event time in Unix milliseconds.
    #[inline]
    pub fn ts_ms(self) -> i64 {
        // The time takes six bytes. Loading it with the key's last two bytes and masking those off is faster than six
        // one-byte loads.
        let bytes = Reader(&self.0[self.key().len() - 2..]).array();
        i64::from_be_bytes(bytes) & 0xffff_ffff_ffff
    }

    /// Returns the minute that the event happened in.
    #[inline]
    pub fn minute(self) -> Minute {
        minute_of(self.ts_ms())
    }

    /// Returns whether this copy arrived after its minute had settled, that is, after the watermark had passed it.
    pub fn late(self) -> bool {
        self.0[self.0.len() - TRAILER_BYTES] & LATE != 0
    }

    #[inline]
    pub(crate) fn has_pairs(self) -> bool {
        self.0[self.0.len() - TRAILER_BYTES] & HAS_PAIRS != 0
    }

    /// Returns the packed built-in fields, and the extra dimensions and kept fields that follow them.
    #[inline]
    pub(crate) fn split_pairs(self) -> (&'a [u8], [Pairs<'a>; 2]) {
        let bytes = &self.0[..self.0.len() - TRAILER_BYTES];
        let Some((bytes, &[a, b, c, d])) = bytes.split_last_chunk().filter(|_| self.has_pairs()) else {
            return (bytes, Default::default());
        };
        let (bytes, kept) = bytes.split_at(bytes.len() - usize::from(u16::from_be_bytes([c, d])));
        let (bytes, extras) = bytes.split_at(bytes.len() - usize::from(u16::from_be_bytes([a, b])));
        (bytes, [Pairs(extras), Pairs(kept)])
    }

    /// Returns the currency and the declared dimensions.
    #[inline]
    pub fn extras(self) -> Pairs<'a> {
        self.split_pairs().1[0]
    }

    /// Returns the kept fields.
    #[inline]
    pub fn kept(self) -> Pairs<'a> {
        self.split_pairs().1[1]
    }

    /// Returns the labels of the event's count: the six built-in values, then each extra name and its value.
    #[inline]
    pub fn labels(self) -> impl Iterator<Item = &'a [u8]> + Clone {
        self.dimensions_and_rest().0.split(|&byte| byte == 0).take(6).chain(self.extras().parts())
    }

    /// Returns the packed dimensions, each ending in NUL, and the rest of the record after them.
    #[inline(always)]
    pub(crate) fn dimensions_and_rest(self) -> (&'a [u8], &'a [u8]) {
        let length = u16::from_be_bytes(Reader(&self.0[self.0.len() - 2..]).array());
        self.0[self.key().len() + TS_BYTES..].split_at(length.into())
    }

    /// Returns whether this copy and `other`, a copy of the same id, differ in a dimension, the price or the pricing. An
    /// extra dimension that only one of them has is no difference.
    #[inline]
    pub fn conflicts_with(self, other: Record<'_>) -> bool {
        let differs = |(name, value)| other.extras().pairs().any(|it| it.0 == name && it.1 != value);
        self.version() != other.version() || self.extras().pairs().any(differs)
    }

    /// Returns whether `other`, a copy of the same id, has no dimension, price or pricing that this copy lacks.
    #[inline]
    pub(crate) fn covers(self, other: Record<'_>) -> bool {
        self.version() == other.version() && self.extras().cover(other.extras())
    }

    /// Returns the packed built-in dimensions, price and pricing, on which all copies of one event should agree.
    #[inline]
    pub(crate) fn version(self) -> &'a [u8] {
        let (dimensions, rest) = self.dimensions_and_rest();
        let price_bytes = if rest[0] == 0 { 2 } else { 10 };
        &self.0[self.key().len() + TS_BYTES..][..dimensions.len() + price_bytes]
    }

    /// Returns the price in millionths, and the pricing model.
    #[inline]
    pub(crate) fn price(self) -> (Option<u64>, Option<Pricing>) {
        Reader(self.dimensions_and_rest().1).price()
    }

    #[inline]
    pub(crate) fn ad(self) -> &'a [u8] {
        Reader(&self.0[self.key().len() + TS_BYTES..]).text_bytes()
    }

    /// Returns the values of the six dimensions, in the order of `Dimension::ALL`.
    #[inline]
    pub fn dimensions(self) -> impl Iterator<Item = &'a [u8]> {
        self.dimensions_and_rest().0.split(|&byte| byte == 0).take(6)
    }

    #[inline(always)]
    pub(crate) fn visitor(self) -> Visitor<'a> {
        let mut reader = Reader(self.dimensions_and_rest().1);
        reader.price();
        Visitor {
            user: reader.text_bytes(),
            ip: reader.ip(),
            bot: reader.flag(),
            fraud_score: reader.number().map(Score),
            is_prefetch: self.has_pairs() && !self.kept().get(PREFETCH).is_empty(),
        }
    }

    /// Returns a sort key that orders the records of one minute by time and then by [`Id`]. The packed key cannot
    /// serve, because it puts the id's length before its bytes. The number holds the time within the minute, the id's
    /// variant and up to 12 bytes of the id; the slice holds the rest of the id.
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

    /// Unpacks every field, with the extra dimensions and the kept fields.
    pub fn full(self) -> FullEvent<'a> {
        let [extras, kept] = self.split_pairs().1;
        FullEvent { event: self.event(), extras, kept }
    }

    /// Unpacks the built-in fields.
    pub fn event(self) -> Event<'a> {
        let mut reader = Reader(self.0);
        let (kind, id) = reader.key();
        reader.take(TS_BYTES);
        // Checking the six texts together is faster than checking each.
        let mut texts = utf8(self.dimensions_and_rest().0);
        let dimensions = std::array::from_fn(|_| {
            let (text, rest) = texts.split_at(reader.text_bytes().len());
            texts = &rest[1..];
            text
        });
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
            late: self.late(),
        }
    }

    /// Copies the bytes into an [`OwnedRecord`].
    pub fn to_owned(self) -> OwnedRecord {
        OwnedRecord(self.0.into())
    }
}

/// The fields of a click that the validity rules read, which describe who made it.
pub(crate) struct Visitor<'a> {
    pub(crate) user: &'a [u8],
    pub(crate) ip: Option<Ip<'a>>,
    pub(crate) bot: bool,
    pub(crate) fraud_score: Option<Score>,
    pub(crate) is_prefetch: bool,
}

/// A [`Record`] that owns its bytes.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct OwnedRecord(#[serde(with = "serde_bytes")] Box<[u8]>);

impl Ord for OwnedRecord {
    fn cmp(&self, other: &Self) -> Ordering {
        self.record().cmp(&other.record())
    }
}

impl PartialOrd for OwnedRecord {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl OwnedRecord {
    /// Packs an event.
    pub fn new(event: &Event<'_>) -> Result<Self, InvalidEvent> {
        Self::from_full(&(*event).into())
    }

    /// Packs an event with its extra dimensions and kept fields.
    pub fn from_full(event: &FullEvent<'_>) -> Result<Self, InvalidEvent> {
        let mut bytes = Vec::with_capacity(256);
        put_event(&mut bytes, event, [event.extras, event.kept])?;
        Ok(Self(bytes.as_slice().into()))
    }

    /// Returns the borrowed view, which has the field accessors.
    pub fn record(&self) -> Record<'_> {
        Record(&self.0)
    }
}

/// A sequence of records in one buffer, each preceded by its 16-bit length.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Records {
    #[serde(with = "serde_bytes")]
    pub(crate) bytes: Vec<u8>,
    pub(crate) count: usize,
}

impl Records {
    /// Returns an empty buffer with room for `bytes` bytes.
    pub fn with_capacity(bytes: usize) -> Self {
        Self { bytes: Vec::with_capacity(bytes), count: 0 }
    }

    /// Packs and appends an event. On an error, the buffer is left unchanged.
    pub fn push(&mut self, event: &Event<'_>) -> Result<(), InvalidEvent> {
        self.push_full(&(*event).into())
    }

    /// Works like [`Self::push`] for an event with extra dimensions or kept fields.
    #[inline(always)]
    pub fn push_full(&mut self, event: &FullEvent<'_>) -> Result<(), InvalidEvent> {
        let (start, more) = (self.bytes.len(), [event.extras, event.kept]);
        self.bytes.extend([0, 0]);
        let length = put_event(&mut self.bytes, event, more).inspect_err(|_| self.bytes.truncate(start))?;
        self.bytes[start..start + 2].copy_from_slice(&length.to_be_bytes());
        self.count += 1;
        Ok(())
    }

    /// Appends a record that is already packed.
    #[inline(always)]
    pub fn push_record(&mut self, record: Record<'_>) {
        self.bytes.reserve(LENGTH_BYTES + record.0.len());
        self.bytes.extend_from_slice(&(record.0.len() as u16).to_be_bytes());
        self.bytes.extend_from_slice(record.0);
        self.count += 1;
    }

    /// Iterates over the records in the order in which they were appended.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = Record<'_>> {
        let mut offset = 0;
        (0..self.count).map(move |_| {
            let record = Record::at(&self.bytes, offset);
            offset += LENGTH_BYTES + record.0.len();
            record
        })
    }

    /// Returns the number of records.
    pub fn len(&self) -> usize {
        self.count
    }

    /// Returns whether the buffer holds no records.
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Returns the size of the records in bytes, including their length prefixes.
    pub fn size_bytes(&self) -> usize {
        self.bytes.len()
    }

    /// Sets the late flag of each record for which `is_late` returns true.
    pub fn mark_late(&mut self, mut is_late: impl FnMut(Record<'_>) -> bool) {
        let mut offset = 0;
        while offset < self.bytes.len() {
            let record = Record::at(&self.bytes, offset);
            offset += LENGTH_BYTES + record.0.len();
            if is_late(record) {
                self.bytes[offset - TRAILER_BYTES] |= LATE;
            }
        }
    }
}

impl<'a> FromIterator<Record<'a>> for Records {
    fn from_iter<I: IntoIterator<Item = Record<'a>>>(records: I) -> Self {
        let mut all = Self::default();
        records.into_iter().for_each(|record| all.push_record(record));
        all
    }
}

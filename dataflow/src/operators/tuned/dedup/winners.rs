//! The winning copy of each id, which is the one with the earliest time, or the smallest other fields at equal
//! times. Records are appended to pages, which validity shares, and found through a hash index.

use std::hash::BuildHasher;
use std::ops::Range;

use bytes::{BufMut, Bytes, BytesMut};

use super::slots::{PLACE_BITS, Slots, Tag};
use crate::model::{ALL_TIME, LENGTH_BYTES, LOOKAHEAD, Minute, Record};
use crate::operators::tuned::paged::PagedChanges;

/// The size of the buffers that pages are cut from. It is a little under 256 KiB, so that the allocator does not round it
/// up to its next size.
const BUFFER_BYTES: usize = (1 << 18) - 6144;

/// The position of a record, in bytes, if all pages are taken end to end.
pub(super) type Place = u64;

/// How many copies ahead a slot is prefetched.
const AHEAD: usize = 12;

/// The outcome of comparing a new copy with its id's current winner.
pub(super) enum Offer<'a> {
    /// The id had no winner, so the copy becomes the winner.
    First,
    /// The copy replaced the given winner.
    Beat(Record<'a>),
    /// The copy is a duplicate, and the given winner stays.
    Lost(Record<'a>),
}

#[derive(Clone, Default)]
pub(super) struct Winners {
    /// The pages that are complete, in the order of their places.
    closed: Vec<Page<Bytes>>,
    /// The page that records are appended to. It follows the closed ones.
    open: Page<BytesMut>,
    /// The index from an id to its winner's place.
    slots: Slots,
    hasher: foldhash::quality::RandomState,
}

#[derive(Clone)]
struct Page<B> {
    start: Place,
    records: B,
    /// A range that covers the minutes of all records in the page, so that a scan can skip most pages.
    minutes: Range<Minute>,
    /// The offsets of the records that a better copy has replaced.
    beaten: Vec<u32>,
}

impl Winners {
    pub(super) fn len(&self) -> usize {
        self.slots.len()
    }

    pub(super) fn size_bytes(&self) -> usize {
        self.end() as usize + self.closed.len() * size_of::<Page<Bytes>>() + self.slots.size_bytes()
    }

    /// Yields `keys` in small chunks, each with the index of its first key. A chunk's slots are prefetched before it is
    /// yielded.
    pub(super) fn touched<'a, 'k>(
        &self,
        keys: &'a [&'k [u8]],
    ) -> impl Iterator<Item = (&'a [&'k [u8]], usize)> {
        keys.chunks(LOOKAHEAD).zip((0..).step_by(LOOKAHEAD)).inspect(|(keys, _)| {
            keys.iter().for_each(|key| self.slots.prefetch(self.tag(key)));
        })
    }

    #[inline]
    pub(super) fn get(&self, key: &[u8]) -> Option<Record<'_>> {
        self.find(self.tag(key), key).ok().map(|(_, place)| self.record(place))
    }

    /// Stores each copy that is the first of its id or beats the id's winner, and reports every result to `outcome`, with
    /// the place of the copy if it is stored. No copy may be older than `horizon`. A winner that is older is replaced as if it were absent, and stays in its page,
    /// where no scan looks.
    pub(super) fn offer_all<'a>(
        &mut self,
        copies: impl Iterator<Item = Record<'a>>,
        horizon: Minute,
        mut outcome: impl FnMut(Record<'_>, Offer<'_>, Place),
    ) {
        let mut tagged = Vec::with_capacity(copies.size_hint().1.unwrap_or(0));
        tagged.extend(copies.map(|copy| (self.tag(copy.key()), copy)));
        tagged.iter().take(AHEAD).for_each(|(tag, _)| self.slots.prefetch(*tag));
        for (index, &(tag, copy)) in tagged.iter().enumerate() {
            tagged.get(index + AHEAD).into_iter().for_each(|(tag, _)| self.slots.prefetch(*tag));
            let place = self.end();
            outcome(copy, self.offer(tag, copy, horizon), place);
        }
    }

    /// Returns the winners in `minutes`.
    pub(super) fn within(&self, minutes: &Range<Minute>) -> impl Iterator<Item = Record<'_>> {
        self.closed.iter().flat_map(|page| page.winners(minutes)).chain(self.open.winners(minutes))
    }

    /// Returns parcels that add the records at `places`, which must be ascending.
    pub(super) fn share(&mut self, mut places: &[Place]) -> Vec<PagedChanges> {
        if places.last() >= Some(&self.open.start) {
            self.close_page();
        }
        let mut parcels = Vec::new();
        while let Some(&first) = places.first() {
            let Page { start, records, .. } = &self.closed[self.closed_index(first)];
            let own;
            (own, places) =
                places.split_at(places.partition_point(|place| place - start < records.len() as u64));
            let added = own.iter().map(|place| (place - start) as usize).collect();
            parcels.push(PagedChanges {
                page: records.clone(),
                added,
                is_shared: true,
                ..Default::default()
            });
        }
        parcels
    }

    #[inline(always)]
    fn offer(&mut self, tag: Tag, copy: Record<'_>, horizon: Minute) -> Offer<'_> {
        let (index, beaten) = match self.find(tag, copy.key()) {
            Err(free) => (free, None),
            Ok((index, place)) if copy < self.record(place) => (index, Some(place)),
            Ok((index, place)) if horizon > 0 && self.record(place).minute() < horizon => (index, None),
            Ok((_, place)) => return Offer::Lost(self.record(place)),
        };
        let place = self.append(copy);
        self.slots.set(tag, index, place);
        let Some(beaten) = beaten else { return Offer::First };
        if beaten >= self.open.start {
            self.open.beat(beaten);
        } else {
            let index = self.closed_index(beaten);
            self.closed[index].beat(beaten);
        }
        Offer::Beat(self.record(beaten))
    }

    #[inline(always)]
    fn find(&self, tag: Tag, key: &[u8]) -> Result<(usize, u64), usize> {
        self.slots.find(tag, |place| self.record(place).key() == key)
    }

    #[inline(always)]
    fn append(&mut self, record: Record<'_>) -> Place {
        if self.open.records.len() + LENGTH_BYTES + record.0.len() > self.open.records.capacity() {
            self.add_buffer();
        }
        let (place, page, minute) = (self.end(), &mut self.open, record.minute());
        page.minutes = page.minutes.start.min(minute)..page.minutes.end.max(minute + 1);
        page.records.put_u16(record.0.len() as u16);
        page.records.extend_from_slice(record.0);
        place
    }

    #[cold]
    fn add_buffer(&mut self) {
        assert!(
            self.end() + (BUFFER_BYTES as u64) < 1 << PLACE_BITS,
            "a worker holds at most 64 GiB of events"
        );
        self.close_page();
        self.open.records = BytesMut::with_capacity(BUFFER_BYTES);
    }

    /// Closes the open page. The next one continues in the same buffer, so a small page wastes no memory.
    fn close_page(&mut self) {
        if self.open.records.is_empty() {
            return;
        }
        let (start, records) = (self.end(), self.open.records.split_off(self.open.records.len()));
        let Page { start, records, minutes, beaten } =
            std::mem::replace(&mut self.open, Page { start, records, ..Page::default() });
        self.closed.push(Page { start, records: records.freeze(), minutes, beaten });
    }

    /// Returns the place of the next record to be stored.
    #[inline(always)]
    fn end(&self) -> Place {
        self.open.start + self.open.records.len() as u64
    }

    #[inline(always)]
    fn tag(&self, key: &[u8]) -> Tag {
        Tag::of(self.hasher.hash_one(key))
    }

    fn closed_index(&self, place: Place) -> usize {
        self.closed.partition_point(|page| page.start <= place) - 1
    }

    fn record(&self, place: Place) -> Record<'_> {
        if place >= self.open.start {
            self.open.record(place)
        } else {
            self.closed[self.closed_index(place)].record(place)
        }
    }
}

impl Default for Page<BytesMut> {
    fn default() -> Self {
        Self {
            start: 0,
            records: BytesMut::new(),
            minutes: Range { start: ALL_TIME.end, end: 0 },
            beaten: Vec::new(),
        }
    }
}

impl<B: AsRef<[u8]>> Page<B> {
    fn record(&self, place: Place) -> Record<'_> {
        Record::at(self.records.as_ref(), (place - self.start) as usize)
    }

    fn beat(&mut self, place: Place) {
        self.beaten.push((place - self.start) as u32);
    }

    fn winners(&self, minutes: &Range<Minute>) -> impl Iterator<Item = Record<'_>> {
        let overlaps = self.minutes.start < minutes.end && minutes.start < self.minutes.end;
        let (records, mut beaten) =
            if overlaps { (self.records.as_ref(), self.beaten.clone()) } else { Default::default() };
        beaten.sort_unstable();
        Record::offsets(records)
            .filter(move |&offset| beaten.binary_search(&(offset as u32)).is_err())
            .map(|offset| Record::at(records, offset))
            .filter(|winner| minutes.contains(&winner.minute()))
    }
}

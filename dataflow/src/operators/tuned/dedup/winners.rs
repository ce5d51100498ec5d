//! The winning copy of each id, which is the one with the earliest time, or the smallest other fields at equal
//! times. Records are appended to pages and found through a hash index.

use std::hash::BuildHasher;
use std::ops::Range;

use super::slots::{PLACE_BITS, Slots, Tag};
use crate::model::{ALL_TIME, LOOKAHEAD, Minute, Record, Records};

const PAGE_BITS: u32 = 18;
/// The bytes in which a page stores each record's length.
const LENGTH_BYTES: usize = 2;
/// The capacity of a page. It is a little under 256 KiB, so that the allocator does not round it up to its next size.
const PAGE_BYTES: usize = (1 << PAGE_BITS) - 6144;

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
    pages: Vec<Page>,
    /// The index from an id to its winner's place: the page number in the high bits, and the offset in the low bits.
    slots: Slots,
    hasher: foldhash::quality::RandomState,
}

#[derive(Clone)]
struct Page {
    records: Records,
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
        self.pages.iter().map(|page| page.records.size_bytes()).sum::<usize>() + self.slots.size_bytes()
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

    /// Stores each copy that is the first of its id or beats the id's winner, and reports every result to `outcome`. No
    /// copy may be older than `horizon`. A winner that is older is replaced as if it were absent, and stays in its page,
    /// where no scan looks.
    pub(super) fn offer_all<'a>(
        &mut self,
        copies: impl Iterator<Item = Record<'a>>,
        horizon: Minute,
        mut outcome: impl FnMut(Record<'_>, Offer<'_>),
    ) {
        let mut tagged = Vec::with_capacity(copies.size_hint().1.unwrap_or(0));
        tagged.extend(copies.map(|copy| (self.tag(copy.key()), copy)));
        tagged.iter().take(AHEAD).for_each(|(tag, _)| self.slots.prefetch(*tag));
        for (index, &(tag, copy)) in tagged.iter().enumerate() {
            tagged.get(index + AHEAD).into_iter().for_each(|(tag, _)| self.slots.prefetch(*tag));
            outcome(copy, self.offer(tag, copy, horizon));
        }
    }

    /// Returns the winners in `minutes`.
    pub(super) fn within(&self, minutes: &Range<Minute>) -> impl Iterator<Item = Record<'_>> {
        let pages = self
            .pages
            .iter()
            .filter(|page| page.minutes.start < minutes.end && minutes.start < page.minutes.end);
        pages.flat_map(Page::winners).filter(|winner| minutes.contains(&winner.minute()))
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
        let (page, offset) = locate(beaten);
        self.pages[page].beaten.push(offset as u32);
        Offer::Beat(self.record(beaten))
    }

    #[inline(always)]
    fn find(&self, tag: Tag, key: &[u8]) -> Result<(usize, u64), usize> {
        self.slots.find(tag, |place| self.record(place).key() == key)
    }

    #[inline(always)]
    fn append(&mut self, record: Record<'_>) -> u64 {
        let size_bytes = record.0.len() + LENGTH_BYTES;
        if self.pages.last().is_none_or(|page| page.records.size_bytes() + size_bytes > PAGE_BYTES) {
            self.add_page();
        }
        let index = self.pages.len() - 1;
        let (page, minute) = (&mut self.pages[index], record.minute());
        page.minutes = page.minutes.start.min(minute)..page.minutes.end.max(minute + 1);
        let place = (index << PAGE_BITS | page.records.size_bytes()) as u64;
        page.records.push_record(record);
        place
    }

    #[cold]
    fn add_page(&mut self) {
        assert!(self.pages.len() < 1 << (PLACE_BITS - PAGE_BITS), "a worker holds at most 64 GiB of events");
        let minutes = Range { start: ALL_TIME.end, end: 0 };
        self.pages.push(Page { records: Records::with_capacity(PAGE_BYTES), minutes, beaten: Vec::new() });
    }

    #[inline(always)]
    fn tag(&self, key: &[u8]) -> Tag {
        Tag::of(self.hasher.hash_one(key))
    }

    #[inline]
    fn record(&self, place: u64) -> Record<'_> {
        let (page, offset) = locate(place);
        self.pages[page].records.at(offset)
    }
}

/// Splits a place into its page number and its offset in that page.
#[inline]
fn locate(place: u64) -> (usize, usize) {
    let place = place as usize;
    (place >> PAGE_BITS, place & ((1 << PAGE_BITS) - 1))
}

impl Page {
    fn winners(&self) -> impl Iterator<Item = Record<'_>> {
        let mut beaten = self.beaten.clone();
        beaten.sort_unstable();
        let mut next = 0;
        self.records.iter().filter(move |record| {
            let offset = next;
            next += (record.0.len() + LENGTH_BYTES) as u32;
            beaten.binary_search(&offset).is_err()
        })
    }
}

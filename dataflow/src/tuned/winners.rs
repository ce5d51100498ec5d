//! The winning copy of each id: records laid end to end in pages, and a hash index into them.
//!
//! Nearly every copy is new, so the cost of an id is the cache miss on its slot. The index is a flat
//! open-addressed table because that lets a batch touch all its slots first and overlap those misses.

use std::hash::BuildHasher;
use std::ops::Range;

use crate::{ALL_TIME, Minute, Record, Records};

const PAGE_BITS: u32 = 18;
/// Leaves room for the allocator's header.
const PAGE_BYTES: usize = (1 << PAGE_BITS) - 6144;
/// A slot is the top bits of the key's hash, then the record's page and offset; 0 if it is free.
const PLACE_BITS: u32 = 36;
const PLACE_MASK: u64 = (1 << PLACE_BITS) - 1;
const LOOKAHEAD: usize = 64;

/// What became of a copy.
pub(super) enum Offer<'a> {
    /// Its id is new.
    First,
    /// It took the place of this winner.
    Beat(Record<'a>),
    /// It is a duplicate.
    Lost,
}

#[derive(Default)]
pub(super) struct Winners {
    pages: Vec<Page>,
    /// A power of two long. A slot's home follows from its top bits, so growing needs no record.
    slots: Vec<u64>,
    len: usize,
    hasher: foldhash::quality::RandomState,
}

struct Page {
    records: Records,
    /// Covers the records' minutes, so that a scan skips most pages.
    minutes: Range<Minute>,
    /// The offsets of records that have been beaten.
    beaten: Vec<u32>,
}

impl Winners {
    pub(super) fn get(&self, key: &[u8]) -> Option<Record<'_>> {
        let index = self.find(self.tag(key), key).ok()?;
        Some(self.record(self.slots[index]))
    }

    /// Keeps each copy that beats its id's winner, and tells `outcome`.
    pub(super) fn offer_all(&mut self, copies: &Records, mut outcome: impl FnMut(Record<'_>, Offer<'_>)) {
        self.reserve(copies.len());
        let mut copies = copies.iter().peekable();
        let mut batch = Vec::with_capacity(LOOKAHEAD);
        while copies.peek().is_some() {
            batch.extend(copies.by_ref().take(LOOKAHEAD).map(|copy| (self.tag(copy.key()), copy)));
            std::hint::black_box(batch.iter().fold(0, |seen, (tag, _)| seen | self.slots[self.home(*tag)]));
            for (tag, copy) in batch.drain(..) {
                outcome(copy, self.offer(tag, copy));
            }
        }
    }

    /// The winners in `minutes`.
    pub(super) fn within(&self, minutes: &Range<Minute>) -> impl Iterator<Item = Record<'_>> {
        let pages = self
            .pages
            .iter()
            .filter(|page| page.minutes.start < minutes.end && minutes.start < page.minutes.end);
        pages.flat_map(Page::winners).filter(|winner| minutes.contains(&winner.minute()))
    }

    /// Takes out the winners of the chosen minutes, and frees their memory.
    pub(super) fn remove(&mut self, chosen: &dyn Fn(Minute) -> bool) -> Records {
        let mut removed = Records::default();
        for page in std::mem::take(self).pages {
            let mut kept = Records::default();
            for winner in page.winners() {
                (if chosen(winner.minute()) { &mut removed } else { &mut kept }).push_record(winner);
            }
            self.offer_all(&kept, |_, _| {});
        }
        removed
    }

    #[inline]
    fn offer(&mut self, tag: u64, copy: Record<'_>) -> Offer<'_> {
        match self.find(tag, copy.key()) {
            Err(free) => {
                self.slots[free] = tag | self.append(copy);
                self.len += 1;
                Offer::First
            }
            Ok(index) if copy < self.record(self.slots[index]) => {
                let place = self.append(copy);
                let beaten = std::mem::replace(&mut self.slots[index], tag | place);
                let (page, offset) = locate(beaten);
                self.pages[page].beaten.push(offset as u32);
                Offer::Beat(self.record(beaten))
            }
            Ok(_) => Offer::Lost,
        }
    }

    /// The slot that holds `key`, or else the free one where it belongs.
    #[inline]
    fn find(&self, tag: u64, key: &[u8]) -> Result<usize, usize> {
        let mut index = self.home(tag);
        loop {
            match self.slots.get(index) {
                None | Some(0) => return Err(index),
                Some(&slot) if slot & !PLACE_MASK == tag && self.record(slot).key() == key => {
                    return Ok(index);
                }
                Some(_) => index = (index + 1) & (self.slots.len() - 1),
            }
        }
    }

    #[inline]
    fn append(&mut self, record: Record<'_>) -> u64 {
        let size_bytes = record.0.len() + 2;
        if self.pages.last().is_none_or(|page| page.records.size_bytes() + size_bytes > PAGE_BYTES) {
            assert!(
                self.pages.len() < 1 << (PLACE_BITS - PAGE_BITS),
                "a worker holds at most 64 GiB of events"
            );
            let minutes = Range { start: ALL_TIME.end, end: 0 };
            self.pages.push(Page {
                records: Records::with_capacity(PAGE_BYTES),
                minutes,
                beaten: Vec::new(),
            });
        }
        let index = self.pages.len() - 1;
        let (page, minute) = (&mut self.pages[index], record.minute());
        page.minutes = page.minutes.start.min(minute)..page.minutes.end.max(minute + 1);
        let place = (index << PAGE_BITS | page.records.size_bytes()) as u64;
        page.records.push_record(record);
        place
    }

    /// Keeps the table at most 5/8 full, past which probe runs grow long.
    fn reserve(&mut self, additional: usize) {
        let needed = ((self.len + additional) * 8 / 5 + 2).next_power_of_two();
        if needed <= self.slots.len() {
            return;
        }
        for slot in std::mem::replace(&mut self.slots, vec![0; needed]).into_iter().filter(|&slot| slot != 0)
        {
            let mut index = self.home(slot & !PLACE_MASK);
            while self.slots[index] != 0 {
                index = (index + 1) & (needed - 1);
            }
            self.slots[index] = slot;
        }
    }

    /// Never 0, so that no used slot is.
    #[inline]
    fn tag(&self, key: &[u8]) -> u64 {
        (self.hasher.hash_one(key) & !PLACE_MASK).max(1 << PLACE_BITS)
    }

    #[inline]
    fn home(&self, tag: u64) -> usize {
        ((u128::from(tag) * self.slots.len() as u128) >> 64) as usize
    }

    #[inline]
    fn record(&self, slot: u64) -> Record<'_> {
        let (page, offset) = locate(slot);
        self.pages[page].records.at(offset)
    }
}

#[inline]
fn locate(slot: u64) -> (usize, usize) {
    let place = (slot & PLACE_MASK) as usize;
    (place >> PAGE_BITS, place & ((1 << PAGE_BITS) - 1))
}

impl Page {
    fn winners(&self) -> impl Iterator<Item = Record<'_>> {
        let mut beaten = self.beaten.clone();
        beaten.sort_unstable();
        let mut next = 0;
        self.records.iter().filter(move |record| {
            let offset = next;
            next += record.0.len() as u32 + 2;
            beaten.binary_search(&offset).is_err()
        })
    }
}

//! A lazily built hash index of where each ad's entries start in a sorted run.
//!
//! A chart query seeks its ad in every run of its range, and each probe of a binary search misses the cache. A hash
//! table takes one probe, but most runs are merged away before a table would pay off. A run therefore gets its table
//! only after it has been searched often enough.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, OnceLock};

use crate::model::{Entry, Labels};

/// One binary search costs about as much as adding this many entries to the table.
const ENTRIES_PER_SEEK: usize = 64;

/// Longer runs get no table, because building one would stall a reader for milliseconds.
const MAX_ENTRIES: usize = 1 << 17;

/// An ad to search for, with its hash computed once for all runs.
pub(crate) struct Ad {
    pub(crate) labels: Labels,
    hash: u32,
}

impl Ad {
    pub(crate) fn new(ad: &[u8]) -> Self {
        Self { labels: Labels::from_joined(ad), hash: hash(ad) }
    }
}

/// The index of one run. It counts searches until it is worth building the table.
#[derive(Default)]
pub(crate) struct Directory {
    seeks: AtomicUsize,
    /// An open-addressed table whose length is a power of two. A slot holds an ad's hash in its high 32 bits and the
    /// index of the ad's first entry in its low 32 bits. A free slot is 0.
    slots: OnceLock<Box<[u64]>>,
}

impl Directory {
    /// Reads the slot where a search for `ad` starts, to prefetch it.
    #[inline]
    pub(crate) fn touch(&self, ad: &Ad) -> u64 {
        self.slots.get().map_or(0, |slots| slots[ad.hash as usize & (slots.len() - 1)])
    }

    /// Returns the index of the ad's first entry, or `len` if the run has none. Returns `None` while there is no table,
    /// in which case the caller must search the run itself.
    #[inline]
    pub(crate) fn find<'a, E: Iterator<Item = &'a Entry>>(
        &self,
        ad: &Ad,
        len: usize,
        entries: impl FnOnce() -> E,
        is_of_ad: impl Fn(usize) -> bool,
    ) -> Option<usize> {
        let Some(slots) = self.slots.get() else {
            // Only the reader that hits the threshold builds the table, and the others do not wait for it.
            if self.seeks.fetch_add(1, Ordering::Relaxed) == 8 + len / ENTRIES_PER_SEEK && len <= MAX_ENTRIES
            {
                self.slots.get_or_init(|| build(entries()));
            }
            return None;
        };
        let taken = probes(ad.hash, slots.len()).map(|at| slots[at]).take_while(|&slot| slot != 0);
        let mut alike = taken.filter(|slot| (slot >> 32) as u32 == ad.hash).map(|slot| slot as u32 as usize);
        Some(alike.find(|&index| is_of_ad(index)).unwrap_or(len))
    }
}

#[cold]
fn build<'a>(entries: impl Iterator<Item = &'a Entry>) -> Box<[u64]> {
    let mut last = None;
    let firsts = (0..)
        .zip(entries.map(|(group, _)| group.labels.first_bytes()))
        .filter(|(_, ad)| last.replace(*ad) != Some(ad));
    let firsts: Vec<u64> = firsts.map(|(index, ad): (u64, _)| u64::from(hash(ad)) << 32 | index).collect();
    let mut slots = vec![0; (firsts.len() * 3 / 2 + 1).next_power_of_two()];
    for first in firsts {
        if let Some(free) = probes((first >> 32) as u32, slots.len()).find(|&at| slots[at] == 0) {
            slots[free] = first;
        }
    }
    slots.into()
}

fn probes(hash: u32, slots: usize) -> impl Iterator<Item = usize> {
    (hash as usize..).map(move |at| at & (slots - 1))
}

/// Hashes an ad. The result is never 0, because 0 marks a free slot.
fn hash(ad: &[u8]) -> u32 {
    static HASHER: LazyLock<foldhash::quality::RandomState> = LazyLock::new(Default::default);
    (HASHER.hash_one(ad) as u32).max(1)
}

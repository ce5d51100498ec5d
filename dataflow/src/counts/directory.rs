//! Where each ad starts in a run.
//!
//! A chart seeks its ad in every run of its range, and each probe of a binary search misses the cache. A
//! hash table takes one probe, but most runs are merged away before they would repay building one. So a
//! run gets its table only once it has been sought often enough.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, OnceLock};

use crate::model::{Entry, Labels};

/// One binary search costs about as much as listing so many entries.
const ENTRIES_PER_SEEK: usize = 64;

/// A reader would be held up for milliseconds by the table of a longer run.
const MAX_ENTRIES: usize = 1 << 17;

/// An ad to seek.
pub(crate) struct Ad {
    pub(crate) labels: Labels,
    hash: u32,
}

impl Ad {
    pub(crate) fn new(ad: &[u8]) -> Self {
        Self { labels: Labels::from_joined(ad), hash: hash(ad) }
    }
}

#[derive(Default)]
pub(crate) struct Directory {
    seeks: AtomicUsize,
    /// Open-addressed, and a power of two long. A slot is an ad's hash and first index, or 0 if free.
    slots: OnceLock<Box<[u64]>>,
}

impl Directory {
    #[inline]
    pub(crate) fn touch(&self, ad: &Ad) -> u64 {
        self.slots.get().map_or(0, |slots| slots[ad.hash as usize & (slots.len() - 1)])
    }

    /// The index of the ad's first entry, or `len` if it has none; `None` while there is no table.
    #[inline]
    pub(crate) fn find<'a, E: Iterator<Item = &'a Entry>>(
        &self,
        ad: &Ad,
        len: usize,
        entries: impl FnOnce() -> E,
        is_of_ad: impl Fn(usize) -> bool,
    ) -> Option<usize> {
        let Some(slots) = self.slots.get() else {
            // Only one reader builds it, and the others do not wait.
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

/// Never 0, so that no used slot is.
fn hash(ad: &[u8]) -> u32 {
    static HASHER: LazyLock<foldhash::quality::RandomState> = LazyLock::new(Default::default);
    (HASHER.hash_one(ad) as u32).max(1)
}

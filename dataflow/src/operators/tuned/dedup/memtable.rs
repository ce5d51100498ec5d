//! The dedup memtable: the ids that have changed on one worker since the last freeze.
//!
//! A memtable holds the complete state of each of its ids, so it shadows the frozen memtable and the store.

use std::ops::Range;

use hashbrown::HashMap;

use super::winners::Winners;
use crate::model::{IdState, Key, Minute, OwnedRecord, Record, Records, Ruling, Versions, decide};

/// The approximate memory of one entry in `rulings` or `versions`.
const RULED_BYTES: usize = 400;

#[derive(Clone, Default)]
pub(crate) struct Memtable {
    pub(super) winners: Winners,
    /// The sorted rulings of each id that a correction has named. An entry remains when its rulings are all reverted.
    pub(super) rulings: HashMap<Key, Vec<Ruling>>,
    /// The versions of the ids whose copies have conflicted.
    pub(super) versions: HashMap<Key, Versions>,
    /// The total number of hashes in `versions`.
    pub(super) version_count: usize,
    /// The events that this memtable's ids counted as in older state. Sealing the memtable writes tombstones for them,
    /// except where it writes the same key again.
    pub(crate) struck: Records,
}

impl Memtable {
    /// Returns an upper bound on the number of ids. An id is counted once for each of the three maps that holds it.
    pub(crate) fn len(&self) -> usize {
        self.winners.len() + self.rulings.len() + self.versions.len()
    }

    pub(super) fn size_bytes(&self) -> usize {
        self.winners.size_bytes()
            + (self.rulings.len() + self.versions.len()) * RULED_BYTES
            + self.version_count * 16
            + self.struck.size_bytes()
    }

    #[inline]
    pub(super) fn has(&self, id: &[u8]) -> bool {
        self.winners.get(id).is_some()
            || self.is_ruled(id)
            || (!self.versions.is_empty() && self.versions.contains_key(id))
    }

    #[inline]
    pub(crate) fn get(&self, id: &[u8]) -> Option<IdState> {
        self.has(id).then(|| IdState {
            winner: self.winners.get(id).map(Record::to_owned),
            rulings: self.rulings.get(id).cloned(),
            versions: self.versions.get(id).cloned(),
        })
    }

    /// Copies an id's state, unchanged, from the frozen memtable or the store into this memtable.
    pub(super) fn adopt(&mut self, key: Key, known: IdState) {
        let winner = known.winner.as_ref().map(OwnedRecord::record);
        if let Some(event) = decide(&key, winner, known.rulings.iter().flatten(), drop) {
            self.struck.push_record(event.record());
        }
        self.winners.offer_all(winner.into_iter(), 0, |_, _, _| {});
        self.version_count += known.versions.as_ref().map_or(0, |versions| versions.len());
        self.versions.extend(known.versions.map(|versions| (key.clone(), versions)));
        self.rulings.extend(known.rulings.map(|rulings| (key, rulings)));
    }

    /// Returns the ids whose full state is stored under the id: those that a correction has named or whose copies
    /// conflict.
    pub(crate) fn stored_whole(&self) -> impl Iterator<Item = &[u8]> {
        let conflicting = self.versions.keys().filter(|key| !self.is_ruled(key.bytes()));
        self.rulings.keys().chain(conflicting).map(Key::bytes)
    }

    /// Returns the events that remain, after applying the rulings, for the ids that a correction has named.
    pub(crate) fn decided(&self) -> impl Iterator<Item = OwnedRecord> {
        self.rulings.iter().filter_map(|(key, it)| decide(key, self.winners.get(key.bytes()), it, drop))
    }

    /// Returns the winners in `minutes` of the ids that no correction has named.
    pub(crate) fn unruled(&self, minutes: &Range<Minute>) -> impl Iterator<Item = Record<'_>> {
        self.winners.within(minutes).filter(|winner| !self.is_ruled(winner.key()))
    }

    #[inline]
    fn is_ruled(&self, id: &[u8]) -> bool {
        !self.rulings.is_empty() && self.rulings.contains_key(id)
    }
}

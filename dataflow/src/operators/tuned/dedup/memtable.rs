//! The ids that have changed since the last freeze, on one worker.
//!
//! A generation has all that is known of each of its ids, so it hides what older ones and the store say.

use std::ops::Range;

use hashbrown::HashMap;

use super::winners::Winners;
use crate::model::{IdState, Key, Minute, OwnedRecord, Record, Records, Ruling, Versions, decide};

/// About what an id takes in memory once a correction names it.
const RULED_BYTES: usize = 400;

#[derive(Default)]
pub(crate) struct Memtable {
    pub(super) winners: Winners,
    /// Sorted, and only for ids that a correction has named.
    pub(super) rulings: HashMap<Key, Vec<Ruling>>,
    /// The versions of the ids whose copies have conflicted.
    pub(super) versions: HashMap<Key, Versions>,
    /// How many hashes `versions` holds.
    pub(super) version_count: usize,
    /// What its ids counted as before it. They are struck from the store when it is sealed.
    pub(crate) struck: Records,
}

impl Memtable {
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

    /// Takes over an id, as it is, from an older generation or the store.
    pub(super) fn adopt(&mut self, key: Key, known: IdState) {
        let winner = known.winner.as_ref().map(OwnedRecord::record);
        if let Some(event) = decide(&key, winner, known.rulings.iter().flatten(), drop) {
            self.struck.push_record(event.record());
        }
        self.winners.offer_all(winner.into_iter(), 0, |_, _| {});
        self.version_count += known.versions.as_ref().map_or(0, |versions| versions.0.len());
        self.versions.extend(known.versions.map(|versions| (key.clone(), versions)));
        self.rulings.extend(known.rulings.map(|rulings| (key, rulings)));
    }

    /// The ids whose whole state is stored under the id: those that a correction has named, or whose copies conflict.
    pub(crate) fn stored_whole(&self) -> impl Iterator<Item = &[u8]> {
        let conflicting = self.versions.keys().filter(|key| !self.is_ruled(key.bytes()));
        self.rulings.keys().chain(conflicting).map(Key::bytes)
    }

    /// The events that the ids which a correction has named count as.
    pub(crate) fn decided(&self) -> impl Iterator<Item = OwnedRecord> {
        self.rulings.iter().filter_map(|(key, it)| decide(key, self.winners.get(key.bytes()), it, drop))
    }

    /// The winners in `minutes` of all other ids.
    pub(crate) fn unruled(&self, minutes: &Range<Minute>) -> impl Iterator<Item = Record<'_>> {
        self.winners.within(minutes).filter(|winner| !self.is_ruled(winner.key()))
    }

    #[inline]
    fn is_ruled(&self, id: &[u8]) -> bool {
        !self.rulings.is_empty() && self.rulings.contains_key(id)
    }
}

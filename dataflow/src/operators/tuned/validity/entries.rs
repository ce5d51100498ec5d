//! Reads the entries of large cells through the live state, the frozen state and the store, as one sorted map.

use std::collections::BTreeMap;
use std::io;
use std::ops::Bound;

use super::cells::Cells;
use crate::model::Minute;
use crate::operators::tuned::cold::ColdState;
use crate::store::{Cursor, Keyspace, minute_of_key};

/// One pass over the entries. Its look-ups must come in ascending order, so that it reads each stored block at most once.
pub(super) struct Pass<'a> {
    live: &'a BTreeMap<Vec<u8>, Vec<u8>>,
    cold: &'a ColdState<Cells>,
    cursor: Option<(Minute, Box<dyn Cursor + 'a>)>,
}

impl<'a> Pass<'a> {
    pub(super) fn new(live: &'a Cells, cold: &'a ColdState<Cells>) -> Self {
        Self { live: &live.entries, cold, cursor: None }
    }

    /// Returns the value of a key, which is empty if there is none.
    pub(super) fn get(&mut self, key: &[u8]) -> io::Result<Vec<u8>> {
        if let Some(value) = self.memtables().find_map(|entries| entries.get(key)) {
            return Ok(value.clone());
        }
        Ok(self
            .stored(key)?
            .filter(|(found, _)| *found == key)
            .map(|(_, it)| it.to_vec())
            .unwrap_or_default())
    }

    /// Returns the first entry whose key starts with `prefix` and is not less than `from`.
    pub(super) fn first(
        &mut self,
        prefix: &[u8],
        mut from: Vec<u8>,
    ) -> io::Result<Option<(Vec<u8>, Vec<u8>)>> {
        loop {
            let range = (Bound::Included(&from[..]), Bound::Unbounded);
            let unsealed = self.memtables().filter_map(|entries| entries.range::<[u8], _>(range).next());
            let unsealed = unsealed.map(|(key, value)| (&key[..], &value[..])).min_by_key(|(key, _)| *key);
            // Of equal keys, `min_by_key` takes the first, which is the newest.
            let least = unsealed.into_iter().chain(self.stored(&from)?).min_by_key(|(key, _)| *key);
            match least.filter(|(key, _)| key.starts_with(prefix)) {
                Some((tombstone, [])) => from = after(tombstone),
                found => return Ok(found.map(|(key, value)| (key.to_vec(), value.to_vec()))),
            }
        }
    }

    /// Returns the live entries, and then the frozen ones.
    fn memtables(&self) -> impl Iterator<Item = &'a BTreeMap<Vec<u8>, Vec<u8>>> + use<'a> {
        [self.live].into_iter().chain(self.cold.frozen.as_ref().map(|frozen| &frozen.entries))
    }

    /// Returns the first stored entry whose key is not less than `from`.
    fn stored(&mut self, from: &[u8]) -> io::Result<Option<(&[u8], &[u8])>> {
        let (Some(store), minute) = (&self.cold.store, minute_of_key(from)) else { return Ok(None) };
        self.cursor.take_if(|(open, _)| *open != minute);
        let open = || (minute, store.cursor(Keyspace::Cells, &(minute..minute + 1)));
        let (_, cursor) = self.cursor.get_or_insert_with(open);
        cursor.seek(from)?;
        Ok(cursor.entry())
    }
}

/// Returns the least key that is greater than `key`.
pub(super) fn after(key: &[u8]) -> Vec<u8> {
    [key, &[0]].concat()
}

//! Where operator state goes when it leaves memory.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use crate::{Key, Minute, OwnedRecord, Record, Records};

/// One worker's evicted state. What operators hold is a cache in front of it, so whether a thing is here
/// or there never changes an answer. Calls are batched because every new id has to be looked for.
pub trait Store: Send {
    /// Keeps winners, each in the place of any kept before under its key.
    fn save_winners(&mut self, winners: &Records) -> io::Result<()>;

    /// The winners kept under any of these keys, each once, in any order.
    fn load_winners(&mut self, keys: &[&[u8]]) -> io::Result<Records>;

    /// Visits each winner in `minutes` once.
    fn scan_winners(&mut self, minutes: &Range<Minute>, visit: &mut dyn FnMut(Record<'_>)) -> io::Result<()>;
}

/// A [`Store`] in memory.
#[derive(Debug, Default)]
pub struct MemoryStore {
    winners: BTreeMap<Key, OwnedRecord>,
}

impl Store for MemoryStore {
    fn save_winners(&mut self, winners: &Records) -> io::Result<()> {
        self.winners.extend(winners.iter().map(|winner| (winner.to_key(), winner.to_owned())));
        Ok(())
    }

    fn load_winners(&mut self, keys: &[&[u8]]) -> io::Result<Records> {
        let found: BTreeMap<_, _> = keys.iter().filter_map(|&key| self.winners.get_key_value(key)).collect();
        Ok(found.into_values().map(OwnedRecord::record).collect())
    }

    fn scan_winners(&mut self, minutes: &Range<Minute>, visit: &mut dyn FnMut(Record<'_>)) -> io::Result<()> {
        let winners = self.winners.values().map(OwnedRecord::record);
        winners.filter(|winner| minutes.contains(&winner.minute())).for_each(visit);
        Ok(())
    }
}

//! Where operator state goes when it leaves memory.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use crate::{Key, Labels, Minute, OwnedRecord, Reason, Record, Records};

/// One worker's evicted state. What operators hold is a cache in front of it, so whether a thing is here
/// or there never changes an answer. Calls are batched because every new id has to be looked for.
pub trait Store: Send {
    /// Keeps winners, each in the place of any kept before under its key.
    fn save_winners(&mut self, winners: &Records) -> io::Result<()>;

    /// The winners kept under any of these keys, each once, in any order.
    fn load_winners(&mut self, keys: &[&[u8]]) -> io::Result<Records>;

    /// Visits each winner in `minutes` once.
    fn scan_winners(&mut self, minutes: &Range<Minute>, visit: &mut dyn FnMut(Record<'_>)) -> io::Result<()>;

    /// Keeps cells, each in the place of any kept before for its minute and ad.
    fn save_cells(&mut self, cells: Vec<SavedCell>) -> io::Result<()>;

    /// The cells kept for any of these minutes and ads, which are sorted and distinct.
    fn load_cells(&mut self, wanted: &[(Minute, Labels)]) -> io::Result<Vec<SavedCell>>;
}

/// The clicks of one ad in one minute, as the validity rules left them.
#[derive(Debug, Clone)]
pub struct SavedCell {
    /// The minute.
    pub minute: Minute,
    /// The ad.
    pub ad: Labels,
    /// The clicks that are left after dedup and corrections.
    pub clicks: Records,
    /// For each, why it is invalid, and whether it is a repeat, whatever else it is.
    pub verdicts: Vec<(Option<Reason>, bool)>,
}

/// A [`Store`] in memory.
#[derive(Debug, Default)]
pub struct MemoryStore {
    winners: BTreeMap<Key, OwnedRecord>,
    cells: BTreeMap<(Minute, Labels), SavedCell>,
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

    fn save_cells(&mut self, cells: Vec<SavedCell>) -> io::Result<()> {
        self.cells.extend(cells.into_iter().map(|cell| ((cell.minute, cell.ad.clone()), cell)));
        Ok(())
    }

    fn load_cells(&mut self, wanted: &[(Minute, Labels)]) -> io::Result<Vec<SavedCell>> {
        Ok(wanted.iter().filter_map(|key| self.cells.get(key).cloned()).collect())
    }
}

//! The state of the dedup operator on one worker, and what the runtime does with it between steps.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use super::ids::{Emitter, Ids};
use super::memtable::Memtable;
use crate::model::{IdState, Key, Minute, OwnedRecord, PolicyState, Record, Records, Scan, decide, owner};
use crate::operators::tuned::cold::ColdState;

/// The state of the tuned dedup on one worker: the winning copy and the rulings of every id that the worker owns.
#[derive(Default)]
pub struct DedupState {
    pub(super) ids: Ids,
    pub(crate) cold: ColdState<Memtable>,
    /// This worker's index, and the number of workers.
    pub(super) worker: (usize, usize),
}

impl DedupState {
    pub(crate) fn new(PolicyState { policy, horizon, catalog }: &PolicyState) -> Self {
        Self {
            ids: Ids {
                output: Emitter::new(Arc::clone(policy), catalog.clone(), *horizon),
                ..Ids::default()
            },
            ..Self::default()
        }
    }

    pub(crate) fn set_horizon(&mut self, horizon: Minute) {
        self.ids.output.horizon = horizon;
    }

    /// Visits this worker's events that `scan` wants, for as long as `visit` returns true.
    pub(crate) fn scan(&self, scan: &Scan<'_>, visit: &mut dyn FnMut(Record<'_>) -> bool) -> io::Result<()> {
        let goes_on = self.cold.scan_memtables(&self.ids.live, scan, visit);
        if goes_on { self.cold.scan_store(&self.ids.live, self.worker, scan, visit) } else { Ok(()) }
    }

    /// Returns this worker's events with these keys. For a voided id it returns the winner of its copies.
    pub(crate) fn find(&self, keys: &BTreeSet<Key>) -> io::Result<Records> {
        let ((index, peers), live) = (self.worker, &self.ids.live);
        let own = keys.iter().filter(|key| owner(key.bytes(), peers) == index);
        let (newer, older): (Vec<_>, Vec<_>) = own.partition(|key| live.has(key.bytes()));
        let recalled = self
            .cold
            .recall(&Vec::from_iter(older.iter().map(|key| key.bytes())), self.ids.output.horizon)?;
        let newer = newer.into_iter().filter_map(|key| Some((key, live.get(key.bytes())?)));
        let mut found = Records::default();
        for (key, IdState { winner, rulings, .. }) in
            newer.chain(recalled.into_iter().map(|(at, known)| (older[at], known)))
        {
            let event = decide(key, winner.as_ref().map(OwnedRecord::record), rulings.iter().flatten(), drop);
            event.or(winner).iter().for_each(|event| found.push_record(event.record()));
        }
        Ok(found)
    }

    /// Returns a copy for reading on another thread. Only the live memtable is really copied.
    pub(crate) fn snapshot(&self) -> Self {
        let output = Emitter::new(Arc::default(), Default::default(), self.ids.output.horizon);
        let ids = Ids { live: self.ids.live.clone(), output, resend: None };
        Self { ids, cold: self.cold.clone(), worker: self.worker }
    }

    /// Returns how far an unfinished revision has come, as a minute with a fraction.
    pub(crate) fn resent_until(&self) -> Option<f64> {
        Some(self.ids.resend.as_ref()?.next?.0.as_minutes())
    }

    pub(crate) fn size_bytes(&self) -> usize {
        self.ids.live.size_bytes()
    }

    pub(crate) fn freeze(&mut self) -> Arc<Memtable> {
        self.cold.freeze(std::mem::take(&mut self.ids.live))
    }
}

//! Looks ids and events up in the frozen memtable and the store.

use std::io;

use super::memtable::Memtable;
use crate::model::{IdState, Minute, Record, Scan, owner};
use crate::operators::tuned::cold::ColdState;
use crate::store::events;

impl ColdState<Memtable> {
    /// Returns the state of each of `ids` that is known, with its index in `ids`. A winner older than `horizon` is left
    /// out.
    pub(super) fn recall(&self, ids: &[&[u8]], horizon: Minute) -> io::Result<Vec<(usize, IdState)>> {
        let mut found = Vec::new();
        if let Some(store) = &self.store {
            found = events::recall(&**store, ids, horizon)?;
        }
        if let Some(frozen) = &self.frozen {
            found.retain(|(index, _)| !frozen.has(ids[*index]));
            for (ids, start) in frozen.winners.touched(ids) {
                found.extend((start..).zip(ids).filter_map(|(index, id)| Some((index, frozen.get(id)?))));
            }
        }
        for (_, known) in &mut found {
            known.winner.take_if(|winner| winner.record().minute() < horizon);
        }
        Ok(found)
    }

    /// Visits this worker's events that remain after dedup and corrections and match `scan`, until `visit` returns
    /// false. It reads `live`, then the frozen memtable, then the store, and skips ids that a newer level holds.
    pub(super) fn scan(
        &self,
        live: &Memtable,
        (index, peers): (usize, usize),
        scan: &Scan<'_>,
        visit: &mut dyn FnMut(Record<'_>) -> bool,
    ) -> io::Result<()> {
        let mut newer: Vec<&Memtable> = Vec::new();
        let mut offer = |event: Record<'_>, newer: &[&Memtable]| {
            !scan.wants(event) || newer.iter().any(|memtable| memtable.has(event.key())) || visit(event)
        };
        for memtable in [live].into_iter().chain(self.frozen.as_deref()) {
            if !(memtable.decided().all(|event| offer(event.record(), &newer))
                && memtable.unruled(&scan.minutes).all(|event| offer(event, &newer)))
            {
                return Ok(());
            }
            newer.push(memtable);
        }
        // All workers of a process share the store, so skip the ids that other workers own.
        let Some(store) = &self.store else { return Ok(()) };
        events::scan(&**store, &scan.minutes, scan.filter, |event| {
            owner(event.key(), peers) != index || offer(event, &newer)
        })
    }
}

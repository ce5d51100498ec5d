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

    /// Visits the events of `live` and of the frozen memtable that remain after corrections and match `scan`, in no
    /// particular order. Stops and returns `false` when `visit` does.
    pub(super) fn scan_memtables(
        &self,
        live: &Memtable,
        scan: &Scan<'_>,
        visit: &mut dyn FnMut(Record<'_>) -> bool,
    ) -> bool {
        let mut levels = [(live, None)].into_iter().chain(self.frozen.as_deref().map(|it| (it, Some(live))));
        levels.all(|(memtable, newer)| {
            let mut offer = |event: Record<'_>| {
                !scan.wants(event) || newer.is_some_and(|it| it.has(event.key())) || visit(event)
            };
            memtable.decided().all(|event| offer(event.record()))
                && memtable.unruled(&scan.minutes).all(offer)
        })
    }

    /// Visits this worker's sealed events that match `scan` and that no memtable replaces, by minute and then by the
    /// hash of their ad, until `visit` returns false.
    pub(super) fn scan_store(
        &self,
        live: &Memtable,
        (index, peers): (usize, usize),
        scan: &Scan<'_>,
        visit: &mut dyn FnMut(Record<'_>) -> bool,
    ) -> io::Result<()> {
        let Some(store) = &self.store else { return Ok(()) };
        let is_replaced = |id: &[u8]| live.has(id) || self.frozen.as_ref().is_some_and(|it| it.has(id));
        // All workers of a process share the store, so skip the ids that other workers own.
        events::scan(&**store, &scan.minutes, scan.filter, |event| {
            owner(event.key(), peers) != index
                || !scan.wants(event)
                || is_replaced(event.key())
                || visit(event)
        })
    }
}

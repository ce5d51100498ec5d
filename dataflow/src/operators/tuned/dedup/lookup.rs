//! Looks ids and events up in the frozen memtable and the store.

use std::io;

use super::memtable::Memtable;
use crate::model::{IdState, Minute, Record, Scan, owner};
use crate::operators::tuned::cold::ColdState;
use crate::store::events;

impl ColdState<Memtable> {
    /// What is known of these ids, each behind its index. A winner before `horizon` is forgotten.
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

    /// Visits this worker's events that are left after dedup and corrections, until `visit` has enough.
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
        // All workers of a process share the store, so it has the others' ids too.
        let Some(store) = &self.store else { return Ok(()) };
        events::scan(&**store, &scan.minutes, scan.filter, |event| {
            owner(event.key(), peers) != index || offer(event, &newer)
        })
    }
}

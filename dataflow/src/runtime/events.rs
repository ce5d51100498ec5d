//! A snapshot of the individual events, which any thread can scan while steps continue.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::model::{Catalog, Records, Selection};
use crate::plan::{Events, select};

/// The events of this process that remained after dedup and corrections at the end of one step.
pub struct EventSnapshot(pub(super) Vec<Box<dyn Events>>, pub(super) Catalog);

impl EventSnapshot {
    /// Returns the events that match `selection`, or `None` if there are more than `max_events`. Each worker's events
    /// are scanned on a thread of their own. Fails soon after `cancelled` is set.
    pub fn select(
        &self,
        selection: &Selection,
        max_events: usize,
        cancelled: &AtomicBool,
    ) -> io::Result<Option<Vec<Records>>> {
        let shares: Vec<_> = std::thread::scope(|scope| {
            let scan =
                |events| scope.spawn(move || select(events, &self.1, selection, max_events, cancelled));
            let threads: Vec<_> = self.0.iter().map(|events| scan(&**events)).collect();
            let results = threads.into_iter().map(|thread| thread.join());
            results
                .map(|it| it.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect::<io::Result<_>>()
        })?;
        if cancelled.load(Ordering::Relaxed) {
            return Err(io::Error::other("the scan was cancelled"));
        }
        Ok(Some(shares).filter(|shares| shares.iter().map(Records::len).sum::<usize>() <= max_events))
    }
}

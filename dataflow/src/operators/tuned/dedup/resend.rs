//! Finds the clicks whose verdicts a new policy could change, or the events that a new catalog fills in otherwise, a
//! limited number at a time.
//!
//! A block may hit more clicks than fit in memory. So the clicks are taken in the order in which they are stored, and each
//! step continues where the one before stopped. No copy or ruling may arrive until all have been taken.

use std::io;
use std::sync::Arc;

use super::memtable::Memtable;
use crate::model::{Catalog, Dimension, Filter, Minute, OwnedRecord, Policy, Record, Revision, Scan, hash};
use crate::operators::tuned::cold::ColdState;
use crate::store::Place;

/// The most changed ads whose events are sought one ad at a time. For more, a scan of all events is quicker.
const MAX_SOUGHT_ADS: usize = 10_000;

/// A click's position in the order of resending: its minute and ad, and then the hash of its id.
type Position = (Place, u64);

/// A revision whose clicks have not all been resent.
pub(super) struct Resend {
    /// The policy and the catalog under which the remaining clicks were last sent.
    pub(super) old_policy: Arc<Policy>,
    pub(super) old_catalog: Catalog,
    /// The position of the next click, or `None` at the start.
    pub(super) next: Option<Position>,
}

impl Resend {
    pub(super) fn new(old_policy: Arc<Policy>, old_catalog: Catalog) -> Self {
        Self { old_policy, old_catalog, next: None }
    }

    /// Returns whether the revision could change how an event is counted.
    fn is_changed(&self, revision: &Revision, event: Record<'_>) -> bool {
        let Some((_, patch)) = &revision.catalog else {
            return [&self.old_policy, &revision.policy]
                .iter()
                .any(|it| it.reads(event) || it.judges_impression(event))
                && revision.blocks.as_ref().is_none_or(|it| it.covers(&event.visitor(), event.ts_ms()));
        };
        let (ad, minute) = (event.ad(), event.minute());
        patch
            .find(ad)
            .is_some_and(|new| new.values_at(minute) != self.old_catalog.rows_of(ad).values_at(minute))
    }

    /// Returns the next clicks, and sets `next` to `None` if they are the last.
    pub(super) fn take(
        &mut self,
        revision: &Revision,
        horizon: Minute,
        (live, cold): (&Memtable, &ColdState<Memtable>),
        worker: (usize, usize),
    ) -> io::Result<Vec<OwnedRecord>> {
        let from = self.next.take();
        let position = |click: Record<'_>| (Place::of(click), hash(click.key()));
        let is_affected = |click: Record<'_>| {
            from.is_none_or(|from| position(click) >= from) && self.is_changed(revision, click)
        };
        let start = from.map_or(revision.minutes.start.max(horizon), |(place, _)| place.minute());
        let mut filter = Filter::default();
        if let Some((_, patch)) = revision.catalog.as_ref().filter(|(_, patch)| patch.len() <= MAX_SOUGHT_ADS)
        {
            filter.require(Dimension::AdId, patch.ads().map(|(ad, _)| ad.to_owned()));
        }
        let scan = Scan { minutes: start..revision.minutes.end, filter: &filter, test: &is_affected };
        let (mut clicks, mut until) = (Vec::<(Position, OwnedRecord)>::new(), None::<Position>);
        // Keeps the clicks with the lowest positions, and returns whether any click at a later place could be kept.
        let mut keep = |click: Record<'_>| {
            let at = position(click);
            if until.is_none_or(|until| at < until) {
                clicks.push((at, click.to_owned()));
            }
            if clicks.len() > revision.max_clicks.max(2) {
                let kept = clicks.len() * 3 / 4;
                let end = clicks.select_nth_unstable_by_key(kept, |(at, _)| *at).1.0;
                clicks.retain(|(at, _)| *at < end);
                until = Some(end);
            }
            until.is_none_or(|(place, _)| at.0 <= place)
        };
        cold.scan_memtables(live, &scan, &mut |click| keep(click) | true);
        cold.scan_store(live, worker, &scan, &mut keep)?;
        self.next = until;
        Ok(clicks.into_iter().map(|(_, click)| click).collect())
    }
}

//! Finds the clicks whose verdicts a new policy could change, a limited number at a time.
//!
//! A block may hit more clicks than fit in memory. So the clicks are taken in the order in which they are stored, and each
//! step continues where the one before stopped. No copy or ruling may arrive until all have been taken.

use std::io;
use std::sync::Arc;

use super::memtable::Memtable;
use crate::model::{Filter, Minute, OwnedRecord, Policy, Record, Revision, Scan, hash};
use crate::operators::tuned::cold::ColdState;
use crate::store::Place;

/// A click's position in the order of resending: its minute and ad, and then the hash of its id.
type Position = (Place, u64);

/// A revision whose clicks have not all been resent.
pub(super) struct Resend {
    /// The policy under which the remaining clicks were last sent.
    pub(super) old: Arc<Policy>,
    /// The position of the next click, or `None` at the start.
    pub(super) next: Option<Position>,
}

impl Resend {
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
            from.is_none_or(|from| position(click) >= from)
                && (self.old.reads(click) || revision.policy.reads(click))
                && revision.blocks.as_ref().is_none_or(|it| it.covers(&click.visitor(), click.ts_ms()))
        };
        let start = from.map_or(revision.minutes.start.max(horizon), |(place, _)| place.minute());
        let scan =
            Scan { minutes: start..revision.minutes.end, filter: &Filter::default(), test: &is_affected };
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

//! The interface between a plan and the runtime: the plan's inputs, its outputs, and access to its state between steps.

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use hashbrown::HashSet;
use timely::dataflow::StreamVec;

use crate::counts::Counts;
use crate::model::findings::Finding;
use crate::model::{
    ALL_TIME, Dimension, Filter, Key, Kind, Minute, Record, Records, Revision, Ruling, Scan, Selection, Time,
    TopK,
};
use crate::operators::tuned::{Cells, Memtable};
use crate::operators::{ArrangedCounts, Collection, Packed, Tallies};
use crate::store::Store;

/// The read-only state beneath a worker's live state: the store, and any frozen state that is being written to it.
#[derive(Clone, Default)]
pub(crate) struct Base {
    pub(crate) store: Option<Arc<dyn Store>>,
    /// Whether there is frozen state that the store does not have yet.
    pub(crate) has_frozen: bool,
    /// The sum of the sealed counts (in the store) and the frozen counts.
    pub(crate) counts: Counts,
}

/// The input streams of a plan.
pub(crate) struct Sources<'scope> {
    pub(crate) events: Packed<'scope, Records>,
    /// The actions of corrections on single ids, such as voids.
    pub(crate) rulings: Collection<'scope, (Key, Ruling)>,
    /// The amounts that corrections add directly to the counts.
    pub(crate) adjustments: Tallies<'scope>,
    /// A collection whose only element is the current minute.
    pub(crate) clock: Collection<'scope, Minute>,
    /// Changes of the validity policy. Every worker receives every revision.
    pub(crate) revisions: StreamVec<'scope, Time, Revision>,
}

/// The outputs of a plan, and the handle on its state.
pub(crate) struct Products<'scope> {
    pub(crate) counts: ArrangedCounts<'scope>,
    /// The top-k lists, one collection per ranking. Each worker holds at most one list, and the best entries of all
    /// workers' lists form the ranking's result.
    pub(crate) leaders: Vec<Collection<'scope, TopK>>,
    /// The findings of dedup, such as conflicting copies and voids of unknown ids.
    pub(crate) notes: Collection<'scope, Finding>,
    pub(crate) state: Box<dyn State>,
}

/// A plan's operator state, as the worker sees it between steps.
pub(crate) trait State {
    /// Sets the horizon, the minute before which ids are forgotten. The runtime calls this before it sends any of a
    /// step's messages.
    fn set_horizon(&mut self, _: Minute) {}

    /// Visits this worker's events that remain after dedup and corrections and match `scan`, until `visit` returns
    /// false.
    fn scan(&mut self, scan: &Scan<'_>, visit: &mut dyn FnMut(Record<'_>) -> bool) -> io::Result<()>;

    /// Returns this worker's events that have one of `keys`.
    fn find(&mut self, keys: &BTreeSet<Key>) -> io::Result<Records> {
        let (mut found, test) = (Records::default(), |event: Record<'_>| keys.contains(event.key()));
        self.scan(&Scan { minutes: ALL_TIME, filter: &Filter::default(), test: &test }, &mut |event| {
            found.push_record(event);
            found.len() < keys.len()
        })?;
        Ok(found)
    }

    /// Estimates the memory of the state that [`Self::freeze`] would hand over.
    fn size_bytes(&self) -> usize {
        0
    }

    /// Makes the live state read-only, returns it, and starts an empty live state on top of it. Returns `None` if the
    /// plan cannot freeze its state.
    fn freeze(&mut self) -> Option<(Arc<Memtable>, Arc<Cells>)> {
        None
    }

    /// Replaces the read-only state beneath the live state.
    fn rebase(&mut self, _: Base) {}

    /// Ends a step, once `time` is complete. Fails if a read of the store failed during the step, in which case the
    /// counts are wrong.
    fn complete(&mut self, time: Time) -> io::Result<()>;
}

/// Returns one worker's events that match `selection`. A scan stops as soon as it has more than `max_events`, so that
/// the caller can tell that the limit was exceeded.
pub(crate) fn select(state: &mut dyn State, selection: &Selection, max_events: usize) -> io::Result<Records> {
    let (mut events, mut narrowed) = (Records::default(), Filter::default());
    let mut scan = |kind, minutes: &Range<Minute>, filter: &Filter, test: &dyn Fn(Record<'_>) -> bool| {
        let test = |event: Record<'_>| event.kind() == kind && test(event);
        state.scan(&Scan { minutes: minutes.clone(), filter, test: &test }, &mut |event| {
            events.push_record(event);
            events.len() <= max_events
        })
    };
    match selection {
        Selection::Keys(keys) => return state.find(keys),
        Selection::Events(kind, minutes, filter) => scan(*kind, minutes, filter, &|_| true),
        Selection::Users(query) => {
            scan(Kind::Click, &query.minutes, &query.filter, &|click| !click.visitor().user.is_empty())
        }
        Selection::ClicksBy(users, minutes) => {
            let users: HashSet<_> = users.iter().map(String::as_bytes).collect();
            scan(Kind::Click, minutes, &narrowed, &|click| users.contains(click.visitor().user))
        }
        Selection::Cells(cells) => {
            narrowed.require(Dimension::AdId, cells.iter().map(|(ad, _)| ad.clone()));
            let cells: HashSet<_> = cells.iter().map(|(ad, minute)| (ad.as_bytes(), *minute)).collect();
            let minutes = || cells.iter().map(|(_, minute)| *minute);
            let minutes = minutes().min().unwrap_or(0)..minutes().max().map_or(0, |last| last + 1);
            scan(Kind::Click, &minutes, &narrowed, &|click| cells.contains(&(click.ad(), click.minute())))
        }
    }?;
    Ok(events)
}

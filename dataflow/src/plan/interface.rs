//! What every plan takes, what it builds, and how the runtime reaches its state between steps.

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

/// What the live state lies on.
#[derive(Clone, Default)]
pub(crate) struct Base {
    pub(crate) store: Option<Arc<dyn Store>>,
    /// Whether there is frozen state that the store does not have yet.
    pub(crate) has_frozen: bool,
    /// The sealed counts and the frozen ones.
    pub(crate) counts: Counts,
}

/// What a plan is built on.
pub(crate) struct Sources<'scope> {
    pub(crate) events: Packed<'scope, Records>,
    pub(crate) rulings: Collection<'scope, (Key, Ruling)>,
    pub(crate) adjustments: Tallies<'scope>,
    /// One element: the current minute.
    pub(crate) clock: Collection<'scope, Minute>,
    /// Every worker gets each.
    pub(crate) revisions: StreamVec<'scope, Time, Revision>,
}

/// What a plan builds.
pub(crate) struct Products<'scope> {
    pub(crate) counts: ArrangedCounts<'scope>,
    /// For each ranking, at most one list on each worker. The best of them all are the ranking's list.
    pub(crate) leaders: Vec<Collection<'scope, TopK>>,
    pub(crate) notes: Collection<'scope, Finding>,
    pub(crate) state: Box<dyn State>,
}

/// A plan's operator state, as the worker sees it between steps.
pub(crate) trait State {
    /// Moves the horizon. The runtime calls it before a step, ahead of any of its messages.
    fn set_horizon(&mut self, _: Minute) {}

    /// Visits this worker's events that are left after dedup and corrections, while `visit` says to go on.
    fn scan(&mut self, scan: &Scan<'_>, visit: &mut dyn FnMut(Record<'_>) -> bool) -> io::Result<()>;

    /// The events with these keys that this worker has.
    fn find(&mut self, keys: &BTreeSet<Key>) -> io::Result<Records> {
        let (mut found, test) = (Records::default(), |event: Record<'_>| keys.contains(event.key()));
        self.scan(&Scan { minutes: ALL_TIME, filter: &Filter::default(), test: &test }, &mut |event| {
            found.push_record(event);
            found.len() < keys.len()
        })?;
        Ok(found)
    }

    /// About how much memory freezing would take away.
    fn size_bytes(&self) -> usize {
        0
    }

    /// Starts afresh on top of what it has, if the plan can.
    fn freeze(&mut self) -> Option<(Arc<Memtable>, Arc<Cells>)> {
        None
    }

    fn rebase(&mut self, _: Base) {}

    /// Called when `time` is complete. Fails if the store did during it, which leaves the counts wrong.
    fn complete(&mut self, time: Time) -> io::Result<()>;
}

/// One worker's share, cut off past `max_events`.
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

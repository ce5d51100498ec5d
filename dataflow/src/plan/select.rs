//! Picks the events that a [`Selection`] asks for out of one worker's events.

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use hashbrown::HashSet;

use crate::model::{
    ALL_TIME, Catalog, Dimension, Filter, Key, Kind, Minute, Record, Records, Scan, Selection,
};
use crate::operators::tuned::DedupState;

/// One worker's events that remain after dedup and corrections.
pub(crate) trait Events: Send + Sync {
    /// Visits the events that match `scan`, until `visit` returns false.
    fn scan(&self, scan: &Scan<'_>, visit: &mut dyn FnMut(Record<'_>) -> bool) -> io::Result<()>;

    /// Returns the events that have one of `keys`.
    fn find(&self, keys: &BTreeSet<Key>) -> io::Result<Records> {
        let (mut found, test) = (Records::default(), |event: Record<'_>| keys.contains(event.key()));
        self.scan(&Scan { minutes: ALL_TIME, filter: &Filter::default(), test: &test }, &mut |event| {
            found.push_record(event);
            found.len() < keys.len()
        })?;
        Ok(found)
    }
}

impl Events for Records {
    fn scan(&self, scan: &Scan<'_>, visit: &mut dyn FnMut(Record<'_>) -> bool) -> io::Result<()> {
        self.iter().filter(|event| scan.wants(*event)).all(visit);
        Ok(())
    }
}

impl Events for DedupState {
    fn scan(&self, scan: &Scan<'_>, visit: &mut dyn FnMut(Record<'_>) -> bool) -> io::Result<()> {
        self.scan(scan, visit)
    }

    fn find(&self, keys: &BTreeSet<Key>) -> io::Result<Records> {
        self.find(keys)
    }
}

/// Returns the events that match `selection`. A scan stops as soon as it has more than `max_events`, so that the caller
/// can tell that the limit was exceeded. It also stops, with an incomplete result, once `cancelled` is set.
pub(crate) fn select(
    all: &dyn Events,
    catalog: &Catalog,
    selection: &Selection,
    max_events: usize,
    cancelled: &AtomicBool,
) -> io::Result<Records> {
    let (mut events, mut narrowed) = (Records::default(), Filter::default());
    let is_cancelled = || cancelled.load(Ordering::Relaxed);
    let mut scan = |kind, minutes: &Range<Minute>, filter: &Filter, test: &dyn Fn(Record<'_>) -> bool| {
        let (by_ad, mut filled) = (filter.only(Dimension::AdId), Vec::new());
        // Only a visit can stop the scan, so after a cancellation every event passes the test.
        let test = |event: Record<'_>| (event.kind() == kind && test(event)) || is_cancelled();
        all.scan(&Scan { minutes: minutes.clone(), filter: &by_ad, test: &test }, &mut |event| {
            let filled = catalog.fill_into(event, &mut filled);
            if filter.passes(filled.labels()) {
                events.push_record(if matches!(selection, Selection::Users(_)) { filled } else { event });
            }
            events.len() <= max_events && !is_cancelled()
        })
    };
    match selection {
        Selection::Keys(keys) => return all.find(keys),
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

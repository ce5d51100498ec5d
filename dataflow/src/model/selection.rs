//! Descriptions of which individual events to fetch, for reads that need more than the sums that a query gives.

use std::collections::BTreeSet;
use std::ops::Range;

use super::event::Kind;
use super::query::{Filter, Query};
use super::record::{Key, Record};
use super::time::Minute;

/// A subset of the events that remain after deduplication and corrections.
///
/// A filter sees each event as the catalog fills it in. The events are returned as they were received, except by `Users`.
#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub enum Selection {
    /// The events of one type, in a range of minutes, that pass a filter.
    Events(Kind, Range<Minute>, Filter),
    /// The clicks that match a query and have a user, for [`Table::count_users`](crate::Table::count_users).
    Users(Query),
    /// The clicks of the given users in a range of minutes.
    ClicksBy(BTreeSet<String>, Range<Minute>),
    /// The clicks in the given cells. A cell is one ad in one minute.
    Cells(BTreeSet<(String, Minute)>),
    /// The events with the given keys. For a voided event, the tuned plan returns the winner of its copies.
    Keys(BTreeSet<Key>),
}

/// The conditions that an event must meet to be returned by a scan.
pub(crate) struct Scan<'a> {
    pub(crate) minutes: Range<Minute>,
    pub(crate) filter: &'a Filter,
    pub(crate) test: &'a dyn Fn(Record<'_>) -> bool,
}

impl Scan<'_> {
    #[inline]
    pub(crate) fn wants(&self, event: Record<'_>) -> bool {
        self.minutes.contains(&event.minute()) && self.filter.passes(event.labels()) && (self.test)(event)
    }
}

//! Describes which single events to fetch, where a query gives only sums.

use std::collections::BTreeSet;
use std::ops::Range;

use super::event::Kind;
use super::query::{Filter, Query};
use super::record::{Key, Record};
use super::time::Minute;

/// Picks events out of those that are left after dedup and corrections.
#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub enum Selection {
    /// Those of a type, in some minutes, that pass a filter.
    Events(Kind, Range<Minute>, Filter),
    /// The clicks with a user that a query is about, for [`Table::count_users`](crate::Table::count_users).
    Users(Query),
    /// The clicks of these users, in some minutes.
    ClicksBy(BTreeSet<String>, Range<Minute>),
    /// The clicks of these ads, each in a minute.
    Cells(BTreeSet<(String, Minute)>),
    /// Those with these keys. For one that is voided, the tuned plan gives the winner of its copies.
    Keys(BTreeSet<Key>),
}

/// Which events a scan is for.
pub(crate) struct Scan<'a> {
    pub(crate) minutes: Range<Minute>,
    pub(crate) filter: &'a Filter,
    pub(crate) test: &'a dyn Fn(Record<'_>) -> bool,
}

impl Scan<'_> {
    #[inline]
    pub(crate) fn wants(&self, event: Record<'_>) -> bool {
        self.minutes.contains(&event.minute()) && self.filter.passes(event.dimensions()) && (self.test)(event)
    }
}

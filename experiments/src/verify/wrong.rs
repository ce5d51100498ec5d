//! Deliberately wrong plans that imitate common shortcuts of stream engines, to show that `verify` catches them.

use std::collections::HashMap;

use clicktally_dataflow::{
    Buckets, Event, Id, Key, Labels, Minute, OwnedRecord, Query, QueryRequest, Records, TopK, leaders,
};
use clicktally_engine::Snapshot;

/// How many minutes behind the clock a wrong plan drops a row or forgets an id.
const ALLOWED_LATENESS: Minute = 4;

/// A plan that is wrong on purpose.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Wrong {
    /// The first copy of an id to arrive is the one that counts
    FirstCopyWins,
    /// A row that is over four minutes late is dropped
    LateRowsDropped,
    /// An id is forgotten four minutes after it first arrived
    IdsForgotten,
    /// A window's top list is merged from the top list of each of its minutes
    ApproximateTop,
}

/// The first copy of each id, and the minute in which it arrived.
pub(super) type Seen = HashMap<Key, (OwnedRecord, Minute)>;

impl Wrong {
    /// Rewrites a batch of events so that a correct plan, given the result, counts as this wrong plan would.
    pub(super) fn events(self, events: &Records, now: Minute, seen: &mut Seen) -> Records {
        let mut taken = Records::default();
        for copy in events.iter() {
            let (first, came) = seen.entry(copy.to_key()).or_insert((copy.to_owned(), now));
            match self {
                Self::FirstCopyWins => taken.push_record(first.record()),
                Self::LateRowsDropped if copy.minute() + ALLOWED_LATENESS < now => {}
                Self::IdsForgotten if *came + ALLOWED_LATENESS < now => {
                    let id = format!("{} again at {}", copy.event().id, now / ALLOWED_LATENESS);
                    taken.push(&Event { id: Id::Text(&id), ..copy.event() }).expect("the id is short");
                }
                _ => taken.push_record(copy),
            }
        }
        taken
    }

    /// Returns the approximate top list for `ApproximateTop`, and `None` for the other plans.
    pub(super) fn top(self, question: &QueryRequest, depth: usize, at: &Snapshot) -> Option<TopK> {
        let buckets = Buckets::Every(std::num::NonZeroU32::MIN, jiff::tz::TimeZone::UTC);
        let query =
            Some(Query { buckets, ..question.at(at.now) }).filter(|_| self == Self::ApproximateTop)?;
        let (mut rows, mut totals) = (
            Vec::from_iter(at.counts.table(&query, usize::MAX).ok()?.rows()),
            HashMap::<Labels, i128>::new(),
        );
        rows.sort_by_key(|row| row.time);
        for (ad, clicks) in
            rows.chunk_by(|a, b| a.time == b.time).flat_map(|rows| question.top(rows.iter().cloned(), depth))
        {
            *totals.entry(ad).or_default() += clicks;
        }
        Some(leaders(totals, depth))
    }
}

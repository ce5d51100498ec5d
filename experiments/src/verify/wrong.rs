//! The shortcuts that stream engines take, to show that `verify` catches them.

use std::collections::HashMap;

use clicktally_dataflow::{
    Buckets, Event, Id, Key, Labels, Minute, OwnedRecord, Query, QueryRequest, Records, TopK, leaders,
};
use clicktally_engine::Snapshot;

/// How far behind the clock a row is dropped, or an id forgotten, in minutes.
const PATIENCE: Minute = 4;

/// A plan that is wrong on purpose.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Wrong {
    /// Of an id's copies, the first to arrive counts
    FirstCopyWins,
    /// A row that is over four minutes late is dropped
    LateRowsDropped,
    /// An id is forgotten four minutes after it came
    IdsForgotten,
    /// A window's top list is merged from the top list of each of its minutes
    ApproximateTop,
}

/// The first copy of each id, and the minute that it came in.
pub(super) type Seen = HashMap<Key, (OwnedRecord, Minute)>;

impl Wrong {
    /// What the right plan has to be given, to count as this one does.
    pub(super) fn events(self, events: &Records, now: Minute, seen: &mut Seen) -> Records {
        let mut taken = Records::default();
        for copy in events.iter() {
            let (first, came) = seen.entry(copy.to_key()).or_insert((copy.to_owned(), now));
            match self {
                Self::FirstCopyWins => taken.push_record(first.record()),
                Self::LateRowsDropped if copy.minute() + PATIENCE < now => {}
                Self::IdsForgotten if *came + PATIENCE < now => {
                    let id = format!("{} again at {}", copy.event().id, now / PATIENCE);
                    taken.push(&Event { id: Id::Text(&id), ..copy.event() }).expect("the id is short");
                }
                _ => taken.push_record(copy),
            }
        }
        taken
    }

    /// Its own top list, if it has a way of its own to make one.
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

//! The counts as a value: what is arranged, on top of what is sealed.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use differential_dataflow::difference::Multiply;

use super::directory::Ad;
use super::remote::{Remote, Summary};
use super::rollups::plan;
use super::run::{Batch, Run};
use crate::model::{ALL_TIME, Dimension, Entry, Group, Minute, Query, QueryError, Tally, overlap, owner};
use crate::store::{Keyspace, Store, unpack, unpack_group, walk};

/// Reading a day from the store, or asking a process, counts as visiting so many entries: it may have to wait.
const EFFORT_OF_A_WAIT: usize = 25_000;

/// The counts at the end of a step, or the changes to them in one: an immutable value that is cheap to
/// clone, and to add to or subtract from another. [`Counts::table`] queries it.
#[derive(Clone, Default)]
pub struct Counts {
    pub(crate) parts: Vec<Part>,
}

/// What one batch, the store or another process gives to a [`Counts`].
#[derive(Clone)]
pub(crate) struct Part {
    source: Source,
    pub(crate) minutes: Range<Minute>,
    pub(crate) sign: i64,
}

#[derive(Clone)]
enum Source {
    /// Batches of different workers share no ad.
    Arranged {
        batch: Batch,
        worker: usize,
        peers: usize,
    },
    Sealed(Arc<Sealed>),
    Remote(Arc<dyn Remote>, Summary),
}

/// Parts that are read together, and beside those of other lanes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Lane {
    Worker(usize),
    Store,
    Process(usize),
}

impl Counts {
    pub(crate) fn new(worker: usize, peers: usize, batches: Vec<Batch>) -> Self {
        let source = |batch| Source::Arranged { batch, worker, peers };
        Self { parts: batches.into_iter().map(source).map(Part::new).collect() }
    }

    pub(crate) fn sealed(sealed: Arc<Sealed>) -> Self {
        Self { parts: vec![Part::new(Source::Sealed(sealed))] }
    }

    /// Counts that another process holds.
    pub fn remote(remote: Arc<dyn Remote>, summary: Summary) -> Self {
        Self { parts: vec![Part::new(Source::Remote(remote, summary))] }
    }

    /// Adds the part of `other` that lies in `minutes`.
    pub fn add(&mut self, other: &Self, minutes: Range<Minute>) {
        self.include(other, minutes, 1);
    }

    /// Subtracts the part of `other` that lies in `minutes`.
    pub fn subtract(&mut self, other: &Self, minutes: Range<Minute>) {
        self.include(other, minutes, -1);
    }

    /// How a range's counts changed in a step: it was `before` and is now `after`, and the step made
    /// `changes` and left `self`.
    pub fn moved(&self, changes: &Self, before: Range<Minute>, after: Range<Minute>) -> Self {
        let mut moved = Self::default();
        moved.add(changes, before.clone());
        for (range, other, sign) in [(&after, &before, 1), (&before, &after, -1)] {
            moved.include(self, range.start..range.end.min(other.start), sign);
            moved.include(self, range.start.max(other.end)..range.end, sign);
        }
        moved
    }

    /// How many entries are arranged, which leaves out the sealed ones.
    pub fn entries(&self) -> usize {
        self.runs(ALL_TIME).map(|run| run.len).chain(self.summaries().map(|it| it.entries)).sum()
    }

    /// About how much memory those take.
    pub fn size_bytes(&self) -> usize {
        self.runs(ALL_TIME).map(|run| run.size_bytes).chain(self.summaries().map(|it| it.size_bytes)).sum()
    }

    /// The minutes that have an entry arranged in this process, even one that others cancel.
    pub fn minutes(&self) -> BTreeSet<Minute> {
        self.runs(ALL_TIME).map(|run| run.minute).collect()
    }

    /// The latest minute that has an entry, even one that others cancel.
    pub fn last_minute(&self) -> Option<Minute> {
        let last = |part: &Part| match &part.source {
            Source::Arranged { .. } => part.runs(&ALL_TIME).last().map(|run| run.minute),
            Source::Sealed(sealed) => sealed.store.last_minute(),
            Source::Remote(_, summary) => summary.last_minute,
        };
        self.parts.iter().filter_map(last).max()
    }

    /// The first minute that has not been given up by retention.
    pub fn kept_from(&self) -> Minute {
        let kept = |part: &Part| match &part.source {
            Source::Arranged { .. } => 0,
            Source::Sealed(sealed) => sealed.store.kept().first(Keyspace::Days),
            Source::Remote(_, summary) => summary.kept_from,
        };
        self.parts.iter().map(kept).max().unwrap_or(0)
    }

    /// Roughly how many entries a query would visit, found without visiting them.
    pub fn effort(&self, query: &Query) -> usize {
        let effort = |part: &Part| match (&part.source, query.filter.ads()) {
            (Source::Arranged { peers, .. }, Some(ads)) => {
                part.runs(&query.minutes).len() * ads.len().div_ceil(*peers) * 8
            }
            (Source::Arranged { .. }, None) => part.runs(&query.minutes).iter().map(|run| run.len).sum(),
            (Source::Remote(..), _) => EFFORT_OF_A_WAIT,
            (Source::Sealed(sealed), _) => match overlap(&part.minutes, &query.minutes) {
                minutes if minutes.start >= sealed.recent_from => sealed.recent.effort(query),
                minutes => sealed.store.days(&minutes).len() * EFFORT_OF_A_WAIT,
            },
        };
        self.parts.iter().map(|part| 1 + effort(part)).sum()
    }

    /// The arranged runs in `minutes`, in no order and without their signs.
    pub(crate) fn runs(&self, minutes: Range<Minute>) -> impl Iterator<Item = &Run> {
        self.parts.iter().flat_map(move |part| part.runs(&minutes))
    }

    /// The latest minutes from `from` on that fit in `max_bytes`, in one batch for each worker and holding
    /// on to nothing else; and the first of those minutes. All parts are arranged, and none is subtracted.
    pub(crate) fn latest(&self, mut from: Minute, max_bytes: usize) -> (Self, Minute) {
        let mut runs: Vec<_> = self.runs(from..ALL_TIME.end).collect();
        runs.sort_by_key(|run| std::cmp::Reverse(run.minute));
        let mut size_bytes = 0;
        let is_over = |run: &&Run| {
            size_bytes += run.size_bytes;
            size_bytes > max_bytes
        };
        from = runs.into_iter().find(is_over).map_or(from, |run| run.minute + 1);
        let mut workers: BTreeMap<_, Vec<Run>> = BTreeMap::new();
        for part in &self.parts {
            if let Source::Arranged { worker, peers, .. } = part.source {
                workers
                    .entry((worker, peers))
                    .or_default()
                    .extend_from_slice(part.runs(&(from..ALL_TIME.end)));
            }
        }
        let parts = workers.into_iter().filter_map(|((worker, peers), mut runs)| {
            runs.sort_by_key(|run| run.minute);
            Some(Part::new(Source::Arranged { batch: Batch::new(runs)?, worker, peers }))
        });
        (Self { parts: parts.collect() }, from)
    }

    fn summaries(&self) -> impl Iterator<Item = &Summary> {
        self.parts
            .iter()
            .filter_map(|part| if let Source::Remote(_, it) = &part.source { Some(it) } else { None })
    }

    pub(crate) fn include(&mut self, other: &Self, minutes: Range<Minute>, sign: i64) {
        let parts = other.parts.iter().map(|part| (part, overlap(&part.minutes, &minutes)));
        let parts = parts.filter(|(_, minutes)| !minutes.is_empty());
        self.parts.extend(parts.map(|(part, minutes)| Part {
            minutes,
            sign: part.sign * sign,
            ..part.clone()
        }));
    }
}

impl Part {
    fn new(source: Source) -> Self {
        Self { source, minutes: ALL_TIME, sign: 1 }
    }

    pub(crate) fn lane(&self) -> Lane {
        match &self.source {
            Source::Arranged { worker, .. } => Lane::Worker(*worker),
            Source::Sealed(_) => Lane::Store,
            Source::Remote(remote, _) => Lane::Process(remote.name().0),
        }
    }

    pub(crate) fn remote(&self) -> Option<&dyn Remote> {
        if let Source::Remote(remote, _) = &self.source { Some(&**remote) } else { None }
    }

    fn runs(&self, minutes: &Range<Minute>) -> &[Run] {
        match &self.source {
            Source::Arranged { batch, .. } => batch.runs(overlap(&self.minutes, minutes)),
            Source::Sealed(_) | Source::Remote(..) => &[],
        }
    }

    /// Visits this process's entries that `query` selects. A group may have several, and may stand for all of its bucket.
    pub(crate) fn scan(&self, query: &Query, mut visit: impl FnMut(&Group, Tally)) -> Result<(), QueryError> {
        let passes_all = query.filter.dimensions().all(|dimension| dimension == Dimension::AdId);
        let mut visit = |(group, tally): &Entry| {
            if passes_all || query.filter.passes(group.labels.parts()) {
                visit(group, tally.multiply(&self.sign));
            }
        };
        let mut minutes = overlap(&self.minutes, &query.minutes);
        let parts = match &self.source {
            _ if minutes.is_empty() || query.filter.ads().is_some_and(|ads| ads.is_empty()) => &[],
            Source::Remote(..) => &[],
            Source::Arranged { .. } => std::slice::from_ref(self),
            Source::Sealed(sealed) => {
                let split = super::rollups::split(sealed.recent_from, &minutes, &query.buckets);
                sealed.scan(&(minutes.start..split), query, &mut visit)?;
                minutes.start = split;
                &sealed.recent.parts
            }
        };
        for part in parts {
            let (Source::Arranged { worker, peers, .. }, runs) = (&part.source, part.runs(&minutes)) else {
                continue;
            };
            let Some(ads) = query.filter.ads() else {
                runs.iter().flat_map(|run| run.entries()).for_each(&mut visit);
                continue;
            };
            for ad in ads.iter().filter(|ad| owner(ad, *peers) == *worker).map(|ad| Ad::new(ad)) {
                std::hint::black_box(runs.iter().fold(0, |seen, run| seen ^ run.touch(&ad)));
                runs.iter().flat_map(|run| run.entries_of(&ad)).for_each(&mut visit);
            }
        }
        Ok(())
    }
}

/// The counts in a store.
pub(crate) struct Sealed {
    pub(crate) store: Arc<dyn Store>,
    /// What the store has from `recent_from` on, still in memory: most reads are of the last hour.
    pub(crate) recent: Counts,
    pub(crate) recent_from: Minute,
}

impl Sealed {
    pub(crate) fn new(store: Arc<dyn Store>) -> Self {
        Self { recent: Counts::default(), recent_from: store.last_minute().map_or(0, |last| last + 1), store }
    }

    /// Visits what the store has of a query, whose filter the caller applies to all but the ad. A group
    /// may stand for an hour or a day, but never for parts of two buckets.
    pub(crate) fn scan(
        &self,
        minutes: &Range<Minute>,
        query: &Query,
        visit: &mut dyn FnMut(&Entry),
    ) -> Result<(), QueryError> {
        let ads = query.filter.ads().map(|ads| ads.iter().map(|ad| [ad, &[0][..]].concat()));
        let (ads, kept) = (ads.map(Vec::from_iter), self.store.kept());
        let days = self.store.days(minutes).into_iter().filter(|&day| day >= kept.first(Keyspace::Days));
        for (keyspace, minutes) in days.flat_map(|day| plan(day, minutes, &query.buckets)) {
            if minutes.start < kept.first(keyspace) {
                return Err(QueryError::TooFine {
                    is_hours: keyspace == Keyspace::Hours,
                    from: kept.first(keyspace),
                });
            }
            walk(&*self.store, keyspace, minutes, ads.as_deref(), |minute, key, value| {
                visit(&(unpack_group(minute, key), unpack(value)));
                true
            })?;
        }
        Ok(())
    }
}

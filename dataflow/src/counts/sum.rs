//! [`Counts`], an immutable sum of arranged (in-memory), sealed (on-disk) and remote counts. Adding and subtracting
//! only records the terms of the sum; a query evaluates them.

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

/// The cost of reading one day from the store or of asking another process, in entries visited. Both may block.
const EFFORT_OF_A_WAIT: usize = 25_000;

/// The counts at the end of a step, or the changes that one step made to them. The value is a snapshot that is cheap to
/// clone, add and subtract. [`Counts::table`] queries it.
#[derive(Clone, Default)]
pub struct Counts {
    pub(crate) parts: Vec<Part>,
}

/// One term of a [`Counts`]: a batch, the store or another process, restricted to `minutes` and multiplied by `sign`.
#[derive(Clone)]
pub(crate) struct Part {
    source: Source,
    pub(crate) minutes: Range<Minute>,
    pub(crate) sign: i64,
}

#[derive(Clone)]
enum Source {
    /// A batch of one worker's arrangement. Batches of different workers never share an ad.
    Arranged {
        batch: Batch,
        worker: usize,
        peers: usize,
    },
    Sealed(Arc<Sealed>),
    Remote(Arc<dyn Remote>, Summary),
}

/// The origin of a [`Part`]. A query sums the parts of one lane together, and may read different lanes in parallel.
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

    /// Returns a value that stands for counts held by another process.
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

    /// Returns the change in a window's counts over one step, in which the window moved from `before` to `after`.
    /// `changes` holds the step's changes, and `self` holds the counts at the end of the step.
    pub fn moved(&self, changes: &Self, before: Range<Minute>, after: Range<Minute>) -> Self {
        let mut moved = Self::default();
        moved.add(changes, before.clone());
        for (range, other, sign) in [(&after, &before, 1), (&before, &after, -1)] {
            moved.include(self, range.start..range.end.min(other.start), sign);
            moved.include(self, range.start.max(other.end)..range.end, sign);
        }
        moved
    }

    /// Returns the number of arranged (in-memory) entries, including those of other processes but not sealed ones.
    pub fn entries(&self) -> usize {
        self.runs(ALL_TIME).map(|run| run.len).chain(self.summaries().map(|it| it.entries)).sum()
    }

    /// Estimates the memory taken by the entries that [`Self::entries`] counts.
    pub fn size_bytes(&self) -> usize {
        self.runs(ALL_TIME).map(|run| run.size_bytes).chain(self.summaries().map(|it| it.size_bytes)).sum()
    }

    /// Returns the minutes that have an arranged entry in this process, even if other entries cancel it.
    pub fn minutes(&self) -> BTreeSet<Minute> {
        self.runs(ALL_TIME).map(|run| run.minute).collect()
    }

    /// Returns the latest minute that has an entry, even if other entries cancel it.
    pub fn last_minute(&self) -> Option<Minute> {
        let last = |part: &Part| match &part.source {
            Source::Arranged { .. } => part.runs(&ALL_TIME).last().map(|run| run.minute),
            Source::Sealed(sealed) => sealed.store.last_minute(),
            Source::Remote(_, summary) => summary.last_minute,
        };
        self.parts.iter().filter_map(last).max()
    }

    /// Returns the first minute whose counts retention has not dropped.
    pub fn kept_from(&self) -> Minute {
        let kept = |part: &Part| match &part.source {
            Source::Arranged { .. } => 0,
            Source::Sealed(sealed) => sealed.store.kept().first(Keyspace::Days),
            Source::Remote(_, summary) => summary.kept_from,
        };
        self.parts.iter().map(kept).max().unwrap_or(0)
    }

    /// Estimates how many entries `query` would visit, without visiting them.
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

    /// Returns the arranged runs in `minutes`, in no particular order. The signs of their parts are ignored.
    pub(crate) fn runs(&self, minutes: Range<Minute>) -> impl Iterator<Item = &Run> {
        self.parts.iter().flat_map(move |part| part.runs(&minutes))
    }

    /// Returns the counts of the latest minutes, from `from` on, that fit in `max_bytes`, and the minute that they
    /// start at. The result has one batch per worker and keeps no other runs alive. All parts of `self` must be
    /// arranged, and none may be subtracted.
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

    /// Adds the part of `other` that lies in `minutes`, multiplied by `sign`.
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

    pub(super) fn runs(&self, minutes: &Range<Minute>) -> &[Run] {
        match &self.source {
            Source::Arranged { batch, .. } => batch.runs(overlap(&self.minutes, minutes)),
            Source::Sealed(_) | Source::Remote(..) => &[],
        }
    }

    /// Visits the entries of this part that `query` selects; a remote part has none here. A group may be visited
    /// several times, and an entry may be a rollup that covers up to a whole bucket of the query.
    pub(crate) fn scan(&self, query: &Query, mut visit: impl FnMut(&Group, Tally)) -> Result<(), QueryError> {
        let passes_all = !query.filter.has_extras()
            && query.filter.dimensions().all(|dimension| dimension == Dimension::AdId);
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

/// The counts in a store, with a cache of the latest minutes.
pub(crate) struct Sealed {
    pub(crate) store: Arc<dyn Store>,
    /// An in-memory copy of the store's counts from `recent_from` on, kept because most reads are of the last hour.
    pub(crate) recent: Counts,
    pub(crate) recent_from: Minute,
}

impl Sealed {
    pub(crate) fn new(store: Arc<dyn Store>) -> Self {
        Self { recent: Counts::default(), recent_from: store.last_minute().map_or(0, |last| last + 1), store }
    }

    /// Visits the stored entries in `minutes` for the ads that `query` selects. The caller must apply the rest of the
    /// filter. An entry may be an hour or day rollup, but never spans two buckets of the query. Fails if retention has
    /// dropped a finer rollup that the query needs.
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

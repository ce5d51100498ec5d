//! Reads of the arrangement.

use std::ops::Range;

use differential_dataflow::difference::Multiply;

use crate::arrangement::Batch;
use crate::directory::Ad;
use crate::tally::{Entry, Group, Tally};
use crate::tuned::owner;
use crate::{ALL_TIME, Dimension, Filter, Minute, Query};

/// The counts at the end of a step, or the changes to them in one: an immutable value that is cheap to
/// clone, and to add to or subtract from another. [`Counts::table`] queries it.
#[derive(Clone, Default)]
pub struct Counts {
    pub(crate) parts: Vec<Part>,
}

/// What one batch gives to a [`Counts`].
#[derive(Clone)]
pub(crate) struct Part {
    batch: Batch,
    /// Parts of different workers share no ad.
    pub(crate) worker: usize,
    peers: usize,
    minutes: Range<Minute>,
    sign: i64,
}

impl Counts {
    pub(crate) fn new(worker: usize, peers: usize, batches: Vec<Batch>) -> Self {
        Self {
            parts: batches
                .into_iter()
                .map(|batch| Part { batch, worker, peers, minutes: ALL_TIME, sign: 1 })
                .collect(),
        }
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

    /// How many entries are held: a measure of memory, and of the time that a full scan takes.
    pub fn entries(&self) -> usize {
        self.parts.iter().map(|part| part.entries(&ALL_TIME)).sum()
    }

    /// The latest minute that has an entry, even one that others cancel.
    pub fn last_minute(&self) -> Option<Minute> {
        self.parts
            .iter()
            .filter_map(|part| part.batch.runs(part.minutes.clone()).last())
            .map(|run| run.minute)
            .max()
    }

    /// Roughly how many entries a query would visit, found without visiting them.
    pub fn effort(&self, query: &Query) -> usize {
        let seeks = |part: &Part| part.batch.runs(overlap(&part.minutes, &query.minutes)).len();
        match query.filter.ads() {
            Some(ads) => {
                self.parts.iter().map(|part| 1 + seeks(part) * ads.len().div_ceil(part.peers) * 8).sum()
            }
            None => self.parts.iter().map(|part| 1 + part.entries(&query.minutes)).sum(),
        }
    }

    fn include(&mut self, other: &Self, minutes: Range<Minute>, sign: i64) {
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
    /// How many entries there are in `minutes`.
    fn entries(&self, minutes: &Range<Minute>) -> usize {
        self.batch.runs(overlap(&self.minutes, minutes)).iter().map(|run| run.len).sum()
    }

    /// Visits the entries in `minutes` that pass `filter`. A group may have several.
    pub(crate) fn scan(
        &self,
        minutes: &Range<Minute>,
        filter: &Filter,
        mut visit: impl FnMut(&Group, Tally),
    ) {
        let passes_all = filter.dimensions().all(|dimension| dimension == Dimension::AdId);
        let mut visit = |(group, tally): &Entry| {
            if passes_all || filter.passes(group.labels.parts()) {
                visit(group, tally.multiply(&self.sign));
            }
        };
        let runs = || self.batch.runs(overlap(&self.minutes, minutes));
        let Some(ads) = filter.ads() else {
            return runs().iter().flat_map(|run| run.entries()).for_each(visit);
        };
        for ad in ads.iter().filter(|ad| owner(ad, self.peers) == self.worker) {
            let (ad, runs) = (Ad::new(ad), runs());
            std::hint::black_box(runs.iter().fold(0, |seen, run| seen ^ run.touch(&ad)));
            runs.iter().flat_map(|run| run.entries_of(&ad)).for_each(&mut visit);
        }
    }
}

fn overlap(a: &Range<Minute>, b: &Range<Minute>) -> Range<Minute> {
    a.start.max(b.start)..a.end.min(b.end)
}

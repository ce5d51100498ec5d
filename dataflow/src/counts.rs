//! Reads of the arrangement.

use std::ops::Range;

use differential_dataflow::difference::Multiply;

use crate::arrangement::Batch;
use crate::tally::{Group, Tally};
use crate::{ALL_TIME, Filter, Labels, Minute};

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
    minutes: Range<Minute>,
    sign: i64,
}

impl Counts {
    pub(crate) fn new(worker: usize, batches: Vec<Batch>) -> Self {
        Self {
            parts: batches
                .into_iter()
                .map(|batch| Part { batch, worker, minutes: ALL_TIME, sign: 1 })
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
        self.parts.iter().map(|part| part.span(&ALL_TIME).len()).sum()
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
    /// The indices of the groups in `minutes`.
    pub(crate) fn span(&self, minutes: &Range<Minute>) -> Range<usize> {
        let minutes = overlap(&self.minutes, minutes);
        let groups = self.batch.groups();
        let start = groups.partition_point(|group| group.minute < minutes.start);
        start..start + groups[start..].partition_point(|group| group.minute < minutes.end)
    }

    /// Visits the groups in `minutes` that pass `filter`, in order.
    pub(crate) fn scan(
        &self,
        minutes: &Range<Minute>,
        filter: &Filter,
        mut visit: impl FnMut(&Group, Tally),
    ) {
        let span = self.span(minutes);
        let groups = &self.batch.groups()[..span.end];
        let mut visit = |index: usize| {
            if filter.passes(groups[index].labels.parts()) {
                visit(&groups[index], self.batch.tally(index).multiply(&self.sign));
            }
        };
        let Some(ads) = filter.ads() else { return span.for_each(visit) };
        // A few ads: seek each in each minute that has counts.
        for ad in ads {
            let least = Labels::from_joined(ad);
            let mut index = span.start;
            let mut minute = 0;
            while index < groups.len() {
                minute = groups[index].minute.max(minute);
                index += gallop(&groups[index..], |group| (group.minute, &group.labels) < (minute, &least));
                while groups.get(index).is_some_and(|it| it.minute == minute && it.labels.first_bytes() == ad)
                {
                    visit(index);
                    index += 1;
                }
                minute += 1;
            }
        }
    }
}

/// `partition_point`, at a cost that grows with the answer rather than with the slice.
fn gallop<T>(items: &[T], before: impl Fn(&T) -> bool) -> usize {
    let mut reach = 8;
    while items.get(reach).is_some_and(&before) {
        reach *= 16;
    }
    items[..reach.min(items.len())].partition_point(before)
}

fn overlap(a: &Range<Minute>, b: &Range<Minute>) -> Range<Minute> {
    a.start.max(b.start)..a.end.min(b.end)
}

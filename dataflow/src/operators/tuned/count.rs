//! The tuned count operator: a combiner that sums a step's changes on each worker before they are exchanged.
//!
//! Events arrive sharded by id, so a hot ad is spread over all workers. The worker that owns the ad then receives one
//! update per group from each worker, however many clicks there were.

use std::hash::BuildHasher;

use differential_dataflow::AsCollection;
use differential_dataflow::difference::{Multiply, Semigroup};
use hashbrown::HashTable;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::Operator;

use super::shared::time_of;
use crate::model::{Dimension, Group, Grouper, Kind, Labels, Reason, Record, Tally, Time};
use crate::operators::arrangement::{Tallies, Update};
use crate::operators::packed::{Changes, Packed};

/// The sums are flushed early when they reach this many groups, so that they fit in the CPU cache.
const MAX_GROUPS: usize = 7 << 13;

/// Sums events like the stock [`count`](crate::operators::count()), but sends one update per changed group instead of
/// one per event.
pub fn count<'scope>(
    verdicts: Packed<'scope, (Changes, Option<Reason>)>,
    dimensions: &[Dimension],
) -> Tallies<'scope> {
    let (grouper, (updates, full, index, hasher)) = (Grouper::new(dimensions), Default::default());
    let (mut sums, mut open) = (Sums { grouper, time: 0, updates, full, index, hasher }, None);
    let updates = verdicts.inner.unary_frontier(Pipeline, "Count", |_, _| {
        move |(input, frontier), output| {
            input.for_each(|capability, parcels: &mut Vec<(Changes, Option<Reason>)>| {
                sums.time = time_of(&capability, open.is_some().then_some(sums.time));
                open = capability.retain_least(0);
                for (Changes { added, removed }, invalid) in parcels.drain(..) {
                    added.iter().for_each(|event| sums.add(event, invalid, 1));
                    removed.iter().for_each(|event| sums.add(event, invalid, -1));
                }
                sums.full
                    .drain(..)
                    .for_each(|mut updates| output.session(&capability).give_container(&mut updates));
            });
            if let Some(capability) = open.take_if(|capability| !frontier.less_equal(capability.time())) {
                output.session(&capability).give_container(&mut sums.take());
            }
        }
    });
    updates.as_collection()
}

/// The partial sums of the current step on one worker.
struct Sums {
    grouper: Grouper,
    time: Time,
    updates: Vec<Update>,
    /// The buffers that have reached [`MAX_GROUPS`] and are waiting to be sent.
    full: Vec<Vec<Update>>,
    /// The position of each group in `updates`.
    index: HashTable<u16>,
    hasher: foldhash::fast::RandomState,
}

impl Sums {
    #[inline]
    fn add(&mut self, event: Record<'_>, invalid: Option<Reason>, diff: i64) {
        if self.updates.len() == MAX_GROUPS {
            let updates = self.take();
            self.full.push(updates);
        }
        // With a call for each, short labels stay in registers.
        match self.grouper.short_event(event, invalid) {
            Some((group, tally)) => self.add_to(group, tally.multiply(&diff)),
            None => {
                let (group, tally) = self.grouper.event(event, invalid);
                self.add_to(group, tally.multiply(&diff));
            }
        }
    }

    #[inline(always)]
    fn add_to(&mut self, group: Group, tally: Tally) {
        let time = self.time;
        let Self { updates, index, hasher, .. } = self;
        let group_at = |at: &u16| &updates[usize::from(*at)].0;
        let hash = hasher.hash_one(&group);
        if let Some(&at) = index.find(hash, |at| *group_at(at) == group) {
            return updates[usize::from(at)].2.plus_equals(&tally);
        }
        index.insert_unique(hash, updates.len() as u16, |at| hasher.hash_one(group_at(at)));
        // Filling the update in place is faster than moving one whose narrow fields have only just been written.
        let blank = Group { minute: 0, labels: Labels::default(), kind: Kind::Click, invalid: None };
        let (place, _, sum) = updates.push_mut((blank, time, Tally::default()));
        (place.minute, place.labels, place.kind, place.invalid) =
            (group.minute, group.labels, group.kind, group.invalid);
        (sum.count, sum.cost) = (tally.count, tally.cost);
    }

    fn take(&mut self) -> Vec<Update> {
        self.index.clear();
        let next = Vec::with_capacity(self.updates.len());
        std::mem::replace(&mut self.updates, next)
    }
}

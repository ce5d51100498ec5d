//! Sums a step's changes on each worker before they are exchanged.
//!
//! Events arrive sharded by id, so a hot ad is spread over all workers, and what reaches the ad's own
//! worker is one update for each group, however many clicks there were.

use std::hash::BuildHasher;

use differential_dataflow::AsCollection;
use differential_dataflow::difference::{Multiply, Semigroup};
use hashbrown::hash_table::{Entry, HashTable};
use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::Operator;

use super::ids::Changes;
use crate::arrangement::{Tallies, Time, Update};
use crate::tally::Grouper;
use crate::{Reason, Record};

/// The sums are sent early when there are this many, so that they stay in the cache.
const MAX_GROUPS: usize = 7 << 13;

/// `count` adds what some changes come to.
pub(super) fn combine(
    changes: StreamVec<'_, Time, Changes>,
    grouper: Grouper,
    mut count: impl FnMut(&[Changes], &mut Sums) + 'static,
) -> Tallies<'_> {
    let (updates, full, index, hasher) = Default::default();
    let (mut sums, mut open) = (Sums { grouper, time: 0, updates, full, index, hasher }, None);
    let updates = changes.unary_frontier(Pipeline, "Combine", |_, _| {
        move |(input, frontier), output| {
            let mut arrived = Vec::new();
            input.for_each(|capability, changes: &mut Vec<Changes>| {
                open = capability.retain_least(0);
                sums.time = *capability.least().expect("a message has a time");
                arrived.append(changes);
            });
            if let Some(capability) = &open {
                count(&arrived, &mut sums);
                sums.full
                    .drain(..)
                    .for_each(|mut updates| output.session(capability).give_container(&mut updates));
            }
            if let Some(capability) = open.take_if(|capability| !frontier.less_equal(capability.time())) {
                output.session(&capability).give_container(&mut sums.take());
            }
        }
    });
    updates.as_collection()
}

pub(super) struct Sums {
    grouper: Grouper,
    time: Time,
    updates: Vec<Update>,
    full: Vec<Vec<Update>>,
    /// Where each group is in `updates`.
    index: HashTable<u16>,
    hasher: foldhash::fast::RandomState,
}

impl Sums {
    #[inline]
    pub(super) fn add(&mut self, event: Record<'_>, invalid: Option<Reason>, diff: i64) {
        if self.updates.len() == MAX_GROUPS {
            let updates = self.take();
            self.full.push(updates);
        }
        let (group, tally) = self.grouper.event(event, invalid);
        let (tally, time) = (tally.multiply(&diff), self.time);
        let Self { updates, index, hasher, .. } = self;
        let group_at = |at: &u16| &updates[usize::from(*at)].0;
        match index.entry(
            hasher.hash_one(&group),
            |at| *group_at(at) == group,
            |at| hasher.hash_one(group_at(at)),
        ) {
            Entry::Occupied(at) => updates[usize::from(*at.get())].2.plus_equals(&tally),
            Entry::Vacant(free) => {
                free.insert(updates.len() as u16);
                updates.push((group, time, tally));
            }
        }
    }

    fn take(&mut self) -> Vec<Update> {
        self.index.clear();
        let next = Vec::with_capacity(self.updates.len());
        std::mem::replace(&mut self.updates, next)
    }
}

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
use crate::tally::{Group, Grouper, Tally};

/// The sums are sent early when there are this many, so that they stay in the cache.
const MAX_GROUPS: usize = 7 << 13;

pub(super) fn combine(changes: StreamVec<'_, Time, Changes>, mut grouper: Grouper) -> Tallies<'_> {
    let (mut sums, mut open) = (Sums::default(), None);
    let updates = changes.unary_frontier(Pipeline, "Combine", |_, _| {
        move |(input, frontier), output| {
            input.for_each(|capability, changes: &mut Vec<Changes>| {
                open = capability.retain_least(0);
                let time = *capability.least().expect("a message has a time");
                for Changes { added, removed } in changes.drain(..) {
                    for (records, diff) in [(added, 1), (removed, -1)] {
                        for record in records.iter() {
                            let (group, tally) = grouper.event(record, None);
                            sums.add(group, time, tally.multiply(&diff));
                            if sums.updates.len() == MAX_GROUPS {
                                output.session(&capability).give_container(&mut sums.take());
                            }
                        }
                    }
                }
            });
            if let Some(capability) = open.take_if(|capability| !frontier.less_equal(capability.time())) {
                output.session(&capability).give_container(&mut sums.take());
            }
        }
    });
    updates.as_collection()
}

#[derive(Default)]
struct Sums {
    updates: Vec<Update>,
    /// Where each group is in `updates`.
    index: HashTable<u16>,
    hasher: foldhash::fast::RandomState,
}

impl Sums {
    #[inline]
    fn add(&mut self, group: Group, time: Time, tally: Tally) {
        let Self { updates, index, hasher } = self;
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

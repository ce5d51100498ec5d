//! Sums a step's changes on each worker before they are exchanged.
//!
//! Events arrive sharded by id, so a hot ad is spread over all workers, and what reaches the ad's own
//! worker is one update for each group, however many clicks there were.

use differential_dataflow::AsCollection;
use differential_dataflow::difference::{IsZero, Multiply, Semigroup};
use hashbrown::HashMap;
use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::Operator;

use super::ids::Changes;
use crate::arrangement::{Tallies, Time};
use crate::tally::{Group, Grouper, Tally};

pub(super) fn combine(changes: StreamVec<'_, Time, Changes>, mut grouper: Grouper) -> Tallies<'_> {
    let mut sums: HashMap<Group, Tally> = HashMap::new();
    let mut open = None;
    let updates = changes.unary_frontier(Pipeline, "Combine", |_, _| {
        move |(input, frontier), output| {
            input.for_each(|capability, changes: &mut Vec<Changes>| {
                open = capability.retain_least(0);
                for Changes { added, removed } in changes.drain(..) {
                    for (records, diff) in [(added, 1), (removed, -1)] {
                        for record in records.iter() {
                            let (group, tally) = grouper.event(record, None);
                            sums.entry(group).or_default().plus_equals(&tally.multiply(&diff));
                        }
                    }
                }
            });
            if let Some(capability) = open.take_if(|capability| !frontier.less_equal(capability.time())) {
                let (time, groups) = (*capability.time(), sums.len());
                let changed = sums.drain().filter(|(_, tally)| !tally.is_zero());
                output
                    .session(&capability)
                    .give_iterator(changed.map(|(group, tally)| ((group, ()), time, tally)));
                // Draining costs the table's size, so one large step must not tax all the small ones.
                sums.shrink_to(groups * 2);
            }
        }
    });
    updates.as_collection()
}

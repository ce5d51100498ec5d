//! Validity as a timely operator. Each ad belongs to one worker, which holds the ad's clicks for the rules to compare.

use std::sync::Arc;

use differential_dataflow::AsCollection;
use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::Operator;

use super::cells::Cells;
use super::verdicts::Validity;
use crate::model::{Policy, Reason, Revision, Time};
use crate::operators::packed::{Changes, Packed};
use crate::operators::tuned::cold::ColdState;
use crate::operators::tuned::paged::PagedChanges;
use crate::operators::tuned::route;
use crate::operators::tuned::shared::{Shared, time_of};

/// The state of the tuned validity on one worker: the clicks of its ads, by ad and minute, each with its verdict.
#[derive(Default)]
pub struct ValidityState {
    live: Validity,
    pub(crate) cold: ColdState<Cells>,
}

impl ValidityState {
    /// Returns an empty state. Each step may load about `max_recalled_bytes` of sealed clicks and keep them in memory.
    pub(crate) fn new(policy: Arc<Policy>, max_recalled_bytes: usize) -> Self {
        Self { live: Validity::new(policy, max_recalled_bytes), cold: ColdState::default() }
    }

    pub(crate) fn size_bytes(&self) -> usize {
        self.live.size_bytes()
    }

    pub(crate) fn freeze(&mut self) -> Arc<Cells> {
        self.cold.freeze(self.live.freeze())
    }
}

/// Gives verdicts like the stock [`validity`](crate::operators::validity()), to the `checked` clicks of the tuned
/// dedup.
///
/// Each output parcel holds the clicks that gain or lose one particular verdict. `revisions` must be the same stream
/// that dedup receives.
pub fn validity<'scope>(
    clicks: Packed<'scope, PagedChanges>,
    revisions: StreamVec<'scope, Time, Revision>,
    state: &Shared<ValidityState>,
) -> Packed<'scope, (Changes, Option<Reason>)> {
    let (state, by_ad) = (state.share(), route::by_ad(clicks.inner));
    let verdicts = by_ad.binary_frontier(revisions, Pipeline, Pipeline, "Validity", |start, _| {
        let (mut current, mut arrived, mut open) = (*start.time(), Vec::new(), None);
        move |(clicks, _), (revisions, revised), output| {
            let mut enter = |capability: &_, is_waiting: bool| {
                let time = time_of(capability, is_waiting.then_some(current));
                assert!(time >= current, "a tuned operator takes one time at a time");
                if std::mem::replace(&mut current, time) < time {
                    state.get().live.begin_step();
                }
            };
            revisions.for_each(|capability, revisions: &mut Vec<Revision>| {
                enter(&capability, open.is_some());
                for revision in revisions.drain(..) {
                    let live = &mut state.get().live;
                    live.policy = revision.policy;
                    if revision.is_erasure {
                        live.sketches = Default::default();
                    }
                }
            });
            clicks.for_each(|capability, parcels: &mut Vec<PagedChanges>| {
                enter(&capability, open.is_some());
                open = capability.retain_least(0);
                arrived.append(parcels);
            });
            // A click is evaluated under the policy of its own timestamp, so wait until no more revisions can arrive
            // for it.
            let Some(capability) = open.take_if(|_| !revised.less_equal(&current)) else { return };
            let mut parcels: [Changes; Reason::ALL.len() + 1] = Default::default();
            state.try_run(|ValidityState { live, cold }| {
                live.apply(&std::mem::take(&mut arrived), cold, |click, invalid, diff| {
                    parcels[invalid.map_or(0, |reason| reason as usize + 1)].push(click, diff);
                })
            });
            let verdicts = [None].into_iter().chain(Reason::ALL.iter().copied().map(Some));
            let parcels = parcels.into_iter().zip(verdicts).filter(|(parcel, _)| !parcel.is_empty());
            output.session(&capability).give_iterator(parcels);
        }
    });
    verdicts.as_collection()
}

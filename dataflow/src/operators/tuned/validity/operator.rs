//! Validity as a timely operator. Each ad lives on one worker, which holds the clicks that its rules compare.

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
use crate::operators::tuned::route::route;
use crate::operators::tuned::shared::{Shared, time_of};

/// The clicks of one worker's ads, by ad and minute, each with its verdict.
#[derive(Default)]
pub struct ValidityState {
    live: Validity,
    pub(crate) cold: ColdState<Cells>,
}

impl ValidityState {
    /// One step may bring about `max_recalled_bytes` of sealed clicks back to stay in memory.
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

/// Does what the stock [`validity`](crate::operators::validity()) does, on the clicks that the tuned dedup checks.
///
/// Each parcel of the result has the clicks that gain or lose one verdict. `revisions` must be those that dedup gets.
pub fn validity<'scope>(
    clicks: Packed<'scope, Changes>,
    revisions: StreamVec<'scope, Time, Revision>,
    state: &Shared<ValidityState>,
) -> Packed<'scope, (Changes, Option<Reason>)> {
    let (state, by_ad) = (state.share(), route(clicks.inner, |click| click.ad()));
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
                revisions.drain(..).for_each(|revision| state.get().live.policy = revision.policy);
            });
            clicks.for_each(|capability, parcels: &mut Vec<Changes>| {
                enter(&capability, open.is_some());
                open = capability.retain_least(0);
                arrived.append(parcels);
            });
            // A click is judged by the policy of its own time, so it waits until no revision can come for that time.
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

//! Dedup as a timely operator. Each id belongs to one worker, which applies every copy and ruling as soon as it
//! arrives.

use differential_dataflow::AsCollection;
use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::{Exchange, Pipeline};
use timely::dataflow::operators::InputCapability;
use timely::dataflow::operators::generic::OutputBuilder;
use timely::dataflow::operators::generic::builder_rc::OperatorBuilder;

use super::ids::Output;
use super::state::DedupState;
use crate::model::findings::Finding;
use crate::model::{Key, Reason, Records, Revision, Ruling, Time, owner};
use crate::operators::packed::{Changes, Collection, Packed};
use crate::operators::tuned::paged::PagedChanges;
use crate::operators::tuned::route;
use crate::operators::tuned::shared::{Shared, time_of};

/// The events that are left after dedup and corrections, split by whether a validity rule reads them.
#[non_exhaustive]
pub struct Deduplicated<'scope> {
    /// The clicks that a rule reads, which go on to [`validity`](crate::operators::tuned::validity()).
    pub checked: Packed<'scope, PagedChanges>,
    /// All other events, which bypass the validity operator and already have their verdict.
    pub unchecked: Packed<'scope, (Changes, Option<Reason>)>,
    /// The findings about the ids, such as conflicting copies and voids of unknown ids.
    pub findings: Collection<'scope, Finding>,
}

/// Deduplicates like the stock [`dedup`](crate::operators::dedup()), except that copies can only be added.
///
/// Every worker must receive every revision. Only this operator holds all clicks, so when the policy changes, it
/// retracts and resends each click whose verdict could change. For the same reason it does the join with the catalog:
/// it fills in each event that it sends, and resends an ad's events when the ad's rows change.
pub fn dedup<'scope>(
    copies: Packed<'scope, Records>,
    rulings: Collection<'scope, (Key, Ruling)>,
    revisions: StreamVec<'scope, Time, Revision>,
    state: &Shared<DedupState>,
) -> Deduplicated<'scope> {
    let (scope, state) = (copies.scope(), state.share());
    let peers = scope.peers();
    state.get().worker = (scope.index(), peers);
    let mut builder = OperatorBuilder::new("Dedup".to_owned(), scope);
    let mut copies = builder.new_input(route::by_id(copies.inner), Pipeline);
    let by_id = move |((key, _), _, _): &((Key, Ruling), Time, i64)| owner(key.bytes(), peers) as u64;
    let mut rulings = builder.new_input(rulings.inner, Exchange::new(by_id));
    let mut revisions = builder.new_input(revisions, Pipeline);
    let ((unchecked_output, unchecked), (checked_output, checked)) =
        (builder.new_output(), builder.new_output());
    let (mut unchecked_output, mut checked_output) =
        (OutputBuilder::from(unchecked_output), OutputBuilder::from(checked_output));
    let (findings_output, findings) = builder.new_output();
    let (mut findings_output, mut latest) = (OutputBuilder::from(findings_output), 0);

    builder.build(move |_| {
        move |_| {
            let mut send = |capability: &InputCapability<Time>| {
                let time = time_of(capability, None);
                assert!(
                    std::mem::replace(&mut latest, time) <= time,
                    "a tuned operator takes one time at a time"
                );
                let Output { unchecked, checked, findings } = state.get().ids.take_output();
                unchecked_output.activate().session(capability).give_iterator(unchecked.into_iter());
                checked_output.activate().session(capability).give_iterator(checked.into_iter());
                let updates = findings.into_iter().map(|(finding, diff)| (finding, time, diff));
                findings_output.activate().session(capability).give_iterator(updates);
            };
            revisions.for_each(|capability, revisions| {
                for revision in revisions.drain(..) {
                    state.try_run(|it| it.ids.revise(&revision, it.worker, &it.cold));
                    send(&capability);
                }
            });
            copies.for_each(|capability, parcels| {
                for parcel in parcels.drain(..) {
                    state.try_run(|it| it.ids.add_copies(&parcel, &it.cold));
                    send(&capability);
                }
            });
            rulings.for_each(|capability, updates| {
                time_of(&capability, updates.iter().map(|(_, time, _)| *time).max());
                let changes = updates.drain(..).map(|((key, ruling), _, diff)| (key, ruling, diff)).collect();
                state.try_run(|it| it.ids.change_rulings(changes, &it.cold));
                send(&capability);
            });
        }
    });

    Deduplicated {
        checked: checked.as_collection(),
        unchecked: unchecked.as_collection(),
        findings: findings.as_collection(),
    }
}

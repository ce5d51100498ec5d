//! Sends records to the workers that own them, in parcels rather than one by one.

use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::vec::Map;
use timely::dataflow::operators::{Exchange, Operator};

use crate::model::{Record, Records, Time, owner};
use crate::operators::packed::Changes;

/// Sends each record to the worker that owns its `key`. Parcels from one worker to another arrive in the order sent.
pub(super) fn route(
    changes: StreamVec<'_, Time, Changes>,
    key: impl Fn(Record<'_>) -> &[u8] + 'static,
) -> StreamVec<'_, Time, Changes> {
    let peers = changes.scope().peers();
    if peers == 1 {
        return changes;
    }
    let split = move |records: Records| {
        let share_bytes = records.size_bytes() / peers;
        let mut parcels: Vec<_> =
            (0..peers).map(|_| Records::with_capacity(share_bytes + share_bytes / 8)).collect();
        records.iter().for_each(|record| parcels[owner(key(record), peers)].push_record(record));
        parcels
    };
    let parcels: StreamVec<'_, Time, (u64, Changes)> = changes.unary(Pipeline, "Route", |_, _| {
        move |input, output| {
            input.for_each(|capability, batches: &mut Vec<Changes>| {
                for Changes { added, removed } in batches.drain(..) {
                    let parcels = split(added)
                        .into_iter()
                        .zip(split(removed))
                        .map(|(added, removed)| Changes { added, removed });
                    output
                        .session(&capability)
                        .give_iterator((0..).zip(parcels).filter(|(_, parcel)| !parcel.is_empty()));
                }
            });
        }
    });
    parcels.exchange(|(owner, _)| *owner).map(|(_, parcel)| parcel)
}

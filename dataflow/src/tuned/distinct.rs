//! Distinct on id, as a timely operator: routes copies and rulings to the worker that owns their id.

use std::cell::RefCell;
use std::rc::Rc;

use differential_dataflow::AsCollection;
use differential_dataflow::hashable::Hashable;
use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::{Exchange, Pipeline};
use timely::dataflow::operators::Operator;
use timely::dataflow::operators::generic::OutputBuilder;
use timely::dataflow::operators::generic::builder_rc::OperatorBuilder;

use super::ids::{Changes, Ids};
use crate::arrangement::Time;
use crate::correction::Ruling;
use crate::graph::Collection;
use crate::{Key, Note, Record, Records};

/// The changes to the events that are left after dedup and corrections, and the notes on them.
pub(super) fn distinct<'scope>(
    events: StreamVec<'scope, Time, Records>,
    rulings: Collection<'scope, (Key, Ruling)>,
    ids: Rc<RefCell<Ids>>,
) -> (StreamVec<'scope, Time, Changes>, Collection<'scope, Note>) {
    let peers = events.scope().peers();
    let mut builder = OperatorBuilder::new("Distinct".to_owned(), events.scope());
    let parcels = events.unary(Pipeline, "SplitById", |_, _| {
        move |input, output| {
            input.for_each(|capability, batches: &mut Vec<Records>| {
                for records in batches.drain(..) {
                    let parcels = (0u64..).zip(split(records, peers, |record| record.key()));
                    output
                        .session(&capability)
                        .give_iterator(parcels.filter(|(_, parcel)| !parcel.is_empty()));
                }
            });
        }
    });
    let mut parcels = builder.new_input(parcels, Exchange::new(|(owner, _): &(u64, Records)| *owner));
    let by_id = move |((key, _), _, _): &((Key, Ruling), Time, i64)| owner(key.bytes(), peers) as u64;
    let mut rulings = builder.new_input(rulings.inner, Exchange::new(by_id));
    let (changes_output, changes) = builder.new_output();
    let (notes_output, notes) = builder.new_output();
    let (mut changes_output, mut notes_output) =
        (OutputBuilder::from(changes_output), OutputBuilder::from(notes_output));

    builder.build(move |_| {
        move |_| {
            let ids = &mut *ids.borrow_mut();
            let (mut changes_output, mut notes_output) = (changes_output.activate(), notes_output.activate());
            let mut send = |capability: &timely::dataflow::operators::InputCapability<Time>,
                            ids: &mut Ids| {
                let time = *capability.least().expect("a message has a time");
                let (changes, notes) = ids.take_output();
                changes_output.session(capability).give(changes);
                notes_output
                    .session(capability)
                    .give_iterator(notes.into_iter().map(|(note, diff)| (note, time, diff)));
            };
            parcels.for_each(|capability, parcels| {
                for (_, records) in parcels.drain(..) {
                    ids.add_copies(&records);
                    send(&capability, ids);
                }
            });
            rulings.for_each(|capability, updates| {
                ids.change_rulings(
                    updates.drain(..).map(|((key, ruling), _, diff)| (key, ruling, diff)).collect(),
                );
                send(&capability, ids);
            });
        }
    });
    (changes, notes.as_collection())
}

fn owner(key: &[u8], peers: usize) -> usize {
    (((key.hashed() >> 32) * peers as u64) >> 32) as usize
}

/// One parcel for each worker, so that records cross in bulk and not one by one.
pub(super) fn split(records: Records, peers: usize, key: impl Fn(Record<'_>) -> &[u8]) -> Vec<Records> {
    if peers == 1 {
        return vec![records];
    }
    let share_bytes = records.size_bytes() / peers;
    let mut parcels: Vec<_> =
        (0..peers).map(|_| Records::with_capacity(share_bytes + share_bytes / 8)).collect();
    records.iter().for_each(|record| parcels[owner(key(record), peers)].push_record(record));
    parcels
}

//! Distinct on id, as a timely operator around [`Ids`].

use std::cell::RefCell;
use std::rc::Rc;

use differential_dataflow::AsCollection;
use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::{Exchange, Pipeline};
use timely::dataflow::operators::InputCapability;
use timely::dataflow::operators::generic::OutputBuilder;
use timely::dataflow::operators::generic::builder_rc::OperatorBuilder;
use timely::dataflow::operators::vec::Map;

use super::Memory;
use super::ids::{Changes, Ids};
use super::route::{owner, route};
use crate::arrangement::Time;
use crate::correction::Ruling;
use crate::findings::Remark;
use crate::graph::Collection;
use crate::policy::Revision;
use crate::{Key, Records};

/// The changes to the events that are left after dedup and corrections.
pub(super) struct Distinct<'scope> {
    /// To those that no validity rule reads.
    pub(super) unjudged: StreamVec<'scope, Time, Changes>,
    pub(super) judged: StreamVec<'scope, Time, Changes>,
    pub(super) notes: Collection<'scope, Remark>,
}

pub(super) fn distinct<'scope>(
    events: StreamVec<'scope, Time, Records>,
    rulings: Collection<'scope, (Key, Ruling)>,
    revisions: StreamVec<'scope, Time, Revision>,
    memory: Rc<RefCell<Memory>>,
) -> Distinct<'scope> {
    let peers = events.scope().peers();
    let mut builder = OperatorBuilder::new("Distinct".to_owned(), events.scope());
    let copies = route(events.map(|added| Changes { added, ..Changes::default() }), |record| record.key());
    let mut copies = builder.new_input(copies, Pipeline);
    let by_id = move |((key, _), _, _): &((Key, Ruling), Time, i64)| owner(key.bytes(), peers) as u64;
    let mut rulings = builder.new_input(rulings.inner, Exchange::new(by_id));
    let mut revisions = builder.new_input(revisions, Pipeline);
    let ((unjudged_output, unjudged), (judged_output, judged)) = (builder.new_output(), builder.new_output());
    let mut changes_outputs = [unjudged_output, judged_output].map(OutputBuilder::from);
    let (notes_output, notes) = builder.new_output();
    let mut notes_output = OutputBuilder::from(notes_output);

    builder.build(move |_| {
        move |_| {
            let memory = &mut *memory.borrow_mut();
            let mut send = |capability: &InputCapability<Time>, ids: &mut Ids| {
                let time = *capability.least().expect("a message has a time");
                let (changes, notes) = ids.take_output();
                for (output, changes) in
                    changes_outputs.iter_mut().zip(changes).filter(|(_, changes)| !changes.is_empty())
                {
                    output.activate().session(capability).give(changes);
                }
                notes_output
                    .activate()
                    .session(capability)
                    .give_iterator(notes.into_iter().map(|(note, diff)| (note, time, diff)));
            };
            revisions.for_each(|capability, revisions| {
                for revision in revisions.drain(..) {
                    memory.run(|ids, _, older| ids.revise(&revision, older));
                    send(&capability, &mut memory.ids);
                }
            });
            copies.for_each(|capability, parcels| {
                for parcel in parcels.drain(..) {
                    memory.run(|ids, _, older| ids.add_copies(&parcel.added, older));
                    send(&capability, &mut memory.ids);
                }
            });
            rulings.for_each(|capability, updates| {
                let changes = updates.drain(..).map(|((key, ruling), _, diff)| (key, ruling, diff)).collect();
                memory.run(|ids, _, older| ids.change_rulings(changes, older));
                send(&capability, &mut memory.ids);
            });
        }
    });
    Distinct { unjudged, judged, notes: notes.as_collection() }
}

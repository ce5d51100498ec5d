//! The reference plan: the textbook program, built on differential's stock operators. The tuned plan is checked against
//! this one.

use std::io;
use std::sync::Arc;

use differential_dataflow::AsCollection;
use differential_dataflow::operators::arrange::TraceAgent;
use differential_dataflow::trace::cursor::cursor_list;
use differential_dataflow::trace::implementations::KeySpine;
use differential_dataflow::trace::{Cursor, TraceReader};
use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::Operator;
use timely::progress::frontier::AntichainRef;

use super::interface::{Products, Sources, State};
use super::select::Events;
use crate::model::{Catalog, Dimension, OwnedRecord, Policy, Ranking, Records, Revision, Time};
use crate::operators::{Collection, arrange, catalog, count, dedup, top_k, unpack, validity};

pub(crate) fn build<'scope>(
    sources: Sources<'scope>,
    dimensions: &[Dimension],
    rankings: &[Ranking],
) -> Products<'scope> {
    let (events, findings) = dedup(unpack(sources.events), sources.rulings);
    let filled = catalog(events.clone(), ads(sources.revisions.clone()));
    let verdicts = validity(filled, policy(sources.revisions));
    let counts = count(verdicts, dimensions).concat(sources.adjustments);
    let leaders =
        rankings.iter().map(|it| top_k(counts.clone(), sources.clock.clone(), it.clone())).collect();

    // Scans read this arrangement. An empty collection derived from it is added to the findings, which are probed, so
    // that a step does not complete until its events are arranged.
    let events = events.arrange_by_self();
    let notes = findings.concat(events.clone().flat_map_ref(|_, _| None));
    Products { counts: arrange(counts), leaders, notes, state: Box::new(events.trace) }
}

/// Turns the revisions into a collection whose only element, on worker 0, is the policy in force.
fn policy(revisions: StreamVec<'_, Time, Revision>) -> Collection<'_, Arc<Policy>> {
    let is_first = revisions.scope().index() == 0;
    let updates = revisions.unary(Pipeline, "Policy", |start, _| {
        let (mut start, mut current) = (Some(start).filter(|_| is_first), Arc::<Policy>::default());
        move |input, output| {
            if let Some(start) = start.take() {
                output.session(&start).give((Arc::clone(&current), 0, 1));
            }
            input.for_each(|capability, revisions: &mut Vec<Revision>| {
                let time = *capability.least().expect("a message has a time");
                for Revision { policy, .. } in revisions.drain(..).filter(|_| is_first) {
                    let old = std::mem::replace(&mut current, Arc::clone(&policy));
                    output
                        .session(&capability)
                        .give_iterator([(old, time, -1), (policy, time, 1)].into_iter());
                }
            });
        }
    });
    updates.as_collection()
}

/// Turns the revisions into a collection of the catalog's ads, each with its rows. Worker 0 sends all updates.
fn ads(revisions: StreamVec<'_, Time, Revision>) -> Collection<'_, (Vec<u8>, Vec<u8>)> {
    let is_first = revisions.scope().index() == 0;
    let updates = revisions.unary(Pipeline, "Ads", |_, _| {
        let mut current = Catalog::default();
        move |input, output| {
            input.for_each(|capability, revisions: &mut Vec<Revision>| {
                let time = *capability.least().expect("a message has a time");
                for (new, patch) in revisions.drain(..).filter_map(|it| it.catalog).filter(|_| is_first) {
                    let old = std::mem::replace(&mut current, new);
                    let updates =
                        patch.entries().flat_map(|(ad, rows)| [(ad, old.rows_of(ad), -1), (ad, rows, 1)]);
                    let updates = updates.filter(|(_, rows, _)| !rows.is_empty());
                    let updates =
                        updates.map(|(ad, rows, diff)| ((ad.to_vec(), rows.bytes().to_vec()), time, diff));
                    output.session(&capability).give_iterator(updates);
                }
            });
        }
    });
    updates.as_collection()
}

impl State for TraceAgent<KeySpine<OwnedRecord, Time, i64>> {
    fn snapshot(&mut self) -> Box<dyn Events> {
        let mut events = Records::default();
        let (mut cursor, storage) =
            cursor_list(self.batches_through(AntichainRef::new(&[])).unwrap_or_default());
        while let Some(event) = cursor.get_key(&storage) {
            let mut weight = 0;
            cursor.map_times(&storage, |_, diff| weight += diff);
            if weight > 0 {
                events.push_record(event.record());
            }
            cursor.step_key(&storage);
        }
        Box::new(events)
    }

    fn complete(&mut self, time: Time) -> io::Result<()> {
        self.set_logical_compaction(AntichainRef::new(&[time + 1]));
        self.set_physical_compaction(AntichainRef::new(&[time + 1]));
        Ok(())
    }
}

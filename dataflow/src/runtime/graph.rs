//! One worker's copy of the dataflow graph: the input handles, the operators of a plan, and the collected outputs.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;

use differential_dataflow::AsCollection;
use differential_dataflow::difference::Multiply;
use differential_dataflow::input::InputSession;
use timely::dataflow::{InputHandleVec, ProbeHandle};
use timely::worker::Worker;

use super::frozen::Frozen;
use super::step::{Input, Options, Output, Plan};
use crate::model::findings::{self, Finding, Findings};
use crate::model::{
    Adjustment, Group, Grouper, Key, Minute, PolicyState, Records, Revision, Ruling, Tally, Time, TopK,
};
use crate::operators::CountsReader;
use crate::plan::{Products, Sources, State, reference, tuned};

/// The outputs collected on this worker: its current top-k lists, and the step's changes to the findings.
#[derive(Default)]
struct Outbox {
    leaders: Vec<TopK>,
    notes: BTreeMap<Finding, i64>,
}

/// One worker's handles on the inputs, outputs and state of the dataflow.
pub(crate) struct Graph {
    /// The timestamp of the step in progress, or of the next step if none is running.
    time: Time,
    /// The minute that the `clock` collection holds.
    now: Minute,
    events: InputHandleVec<Time, Records>,
    revisions: InputHandleVec<Time, Revision>,
    rulings: InputSession<Time, (Key, Ruling), i64>,
    adjustments: InputSession<Time, Group, Tally>,
    clock: InputSession<Time, Minute, i64>,
    grouper: Grouper,
    probe: ProbeHandle<Time>,
    counts: CountsReader,
    outbox: Rc<RefCell<Outbox>>,
    pub(crate) state: Box<dyn State>,
}

impl Graph {
    pub(crate) fn build(worker: &mut Worker, options: &Options, policy_state: &PolicyState) -> Self {
        let Options { dimensions, rankings, recalled_bytes, workers, .. } = options;
        let (mut events, mut revisions) = (InputHandleVec::new(), InputHandleVec::new());
        let (mut rulings, mut adjustments, mut clock) =
            (InputSession::new(), InputSession::new(), InputSession::new());
        let (probe, outbox) = (ProbeHandle::new(), Rc::default());
        let (counts, state) = worker.dataflow(|scope| {
            let sources = Sources {
                events: events.to_stream(scope).as_collection(),
                revisions: revisions.to_stream(scope),
                rulings: rulings.to_collection(scope),
                adjustments: adjustments.to_collection(scope),
                clock: clock.to_collection(scope),
            };
            let products = match options.plan {
                Plan::Tuned => tuned::build(
                    sources,
                    dimensions,
                    rankings,
                    policy_state,
                    recalled_bytes / workers.max(&1),
                ),
                Plan::Reference => reference::build(sources, dimensions, rankings),
            };
            collect(products, &outbox, &probe)
        });
        if worker.index() == 0 {
            clock.update(0, 1);
        }
        let grouper = Grouper::new(&options.dimensions);
        Self {
            time: 0,
            now: 0,
            events,
            revisions,
            rulings,
            adjustments,
            clock,
            grouper,
            probe,
            counts,
            outbox,
            state,
        }
    }

    /// Feeds this worker's part of a step's input and advances all inputs past the step's timestamp. Only worker 0's
    /// `input` may set the clock.
    pub(crate) fn feed(&mut self, input: Input, policy_state: &PolicyState, revision: Option<Revision>) {
        self.state.set_horizon(policy_state.horizon);
        if let Some(revision) = revision {
            self.revisions.send(revision);
        }
        for records in input.events {
            self.events.send(records);
        }
        for (corrections, diff) in [(input.applied, 1), (input.reverted, -1)] {
            for (number, correction) in corrections {
                for (key, action) in &correction.actions {
                    self.rulings.update((key.clone(), (number, action.clone())), diff);
                }
                for adjustment in &correction.adjustments {
                    let (group, tally) =
                        self.grouper.adjustment(&policy_state.catalog.fill_adjustment(adjustment));
                    self.adjustments.update(group, tally.multiply(&diff));
                }
            }
        }
        if let Some(now) = input.clock.filter(|&now| now != self.now) {
            self.clock.update(std::mem::replace(&mut self.now, now), -1);
            self.clock.update(now, 1);
        }
        let next = self.time + 1;
        self.events.advance_to(next);
        self.revisions.advance_to(next);
        self.rulings.advance_to(next);
        self.rulings.flush();
        self.adjustments.advance_to(next);
        self.adjustments.flush();
        self.clock.advance_to(next);
        self.clock.flush();
    }

    /// Feeds adjustments that the catalog has already filled in, each with its diff. Call this before [`Self::feed`].
    pub(crate) fn adjust(&mut self, adjustments: &[(Adjustment, i64)]) {
        for (adjustment, diff) in adjustments {
            let (group, tally) = self.grouper.adjustment(adjustment);
            self.adjustments.update(group, tally.multiply(diff));
        }
    }

    /// Returns whether some output has yet to reflect the input that was fed.
    pub(crate) fn is_behind(&self) -> bool {
        self.probe.less_equal(&self.time)
    }

    /// Completes the step and returns this worker's part of its output.
    pub(crate) fn finish(&mut self) -> io::Result<(Output, Findings)> {
        self.state.complete(self.time)?;
        let (counts, changes) = self.counts.read_with_changes(self.time);
        self.time += 1;
        let outbox = &mut *self.outbox.borrow_mut();

        let (notes, findings) = findings::split(std::mem::take(&mut outbox.notes));
        let unsealed_bytes = counts.size_bytes() + self.state.size_bytes();
        Ok((Output { unsealed_bytes, counts, changes, leaders: outbox.leaders.clone(), notes }, findings))
    }

    /// Freezes this worker's state and moves its counts out of the arrangement. The result is empty if the plan cannot
    /// freeze.
    pub(crate) fn freeze(&mut self) -> Frozen {
        let Some(state) = self.state.freeze() else { return Frozen::default() };
        let counts = self.counts.take();
        Frozen { workers: vec![state], counts, ..Frozen::default() }
    }
}

/// Connects a plan's outputs to `outbox` and `probe`. Returns the reader of its counts, and its state.
fn collect(
    products: Products<'_>,
    outbox: &Rc<RefCell<Outbox>>,
    probe: &ProbeHandle<Time>,
) -> (CountsReader, Box<dyn State>) {
    let sink = Rc::clone(outbox);
    let add = move |(note, _, diff): &(Finding, Time, i64)| {
        *sink.borrow_mut().notes.entry(note.clone()).or_default() += diff
    };
    products.notes.inspect(add).probe_with(probe);
    for (ranking, lists) in products.leaders.into_iter().enumerate() {
        let sink = Rc::clone(outbox);
        sink.borrow_mut().leaders.push(TopK::new());
        let replace = move |(list, _, diff): &(TopK, Time, i64)| {
            let current = &mut sink.borrow_mut().leaders[ranking];
            // The old list's retraction may come before or after the new list.
            if *diff > 0 {
                current.clone_from(list);
            } else if current == list {
                current.clear();
            }
        };
        lists.inspect(replace).probe_with(probe);
    }
    (products.counts.reader(probe), products.state)
}

//! One worker's copy of the graph: its inputs, a plan's operators between, and its outputs.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use differential_dataflow::VecCollection;
use differential_dataflow::difference::Multiply;
use differential_dataflow::input::InputSession;
use differential_dataflow::operators::arrange::Arranged;
use timely::dataflow::operators::{Inspect, Probe};
use timely::dataflow::{InputHandleVec, ProbeHandle, StreamVec};
use timely::worker::Worker;

use crate::arrangement::{Batch, Held, Tallies, Time, Trace, batches_through, take_batches};
use crate::correction::Ruling;
use crate::findings::{self, Findings, Remark};
use crate::policy::Revision;
use crate::tally::{Group, Grouper, Tally};
use crate::tuned::{Cells, Generation};
use crate::{
    ALL_TIME, Counts, Filter, Frozen, Input, Key, Leaders, Memo, Minute, Options, Output, Plan, Record,
    Records, Store, reference, tuned,
};

/// What the live state lies on.
#[derive(Clone, Default)]
pub(crate) struct Base {
    pub(crate) store: Option<Arc<dyn Store>>,
    /// Whether there is frozen state that the store does not have yet.
    pub(crate) has_frozen: bool,
    /// The sealed counts and the frozen ones.
    pub(crate) counts: Counts,
}

/// Which events a scan is for.
pub(crate) struct Scan<'a> {
    pub(crate) minutes: Range<Minute>,
    pub(crate) filter: &'a Filter,
    pub(crate) test: &'a dyn Fn(Record<'_>) -> bool,
}

impl Scan<'_> {
    #[inline]
    pub(crate) fn wants(&self, event: Record<'_>) -> bool {
        self.minutes.contains(&event.minute()) && self.filter.passes(event.dimensions()) && (self.test)(event)
    }
}

pub(crate) type Collection<'scope, D> = VecCollection<'scope, Time, D, i64>;

/// What a plan is built on.
pub(crate) struct Sources<'scope> {
    pub(crate) events: StreamVec<'scope, Time, Records>,
    pub(crate) rulings: Collection<'scope, (Key, Ruling)>,
    pub(crate) adjustments: Tallies<'scope>,
    /// One element: the current minute.
    pub(crate) clock: Collection<'scope, Minute>,
    /// Every worker gets each.
    pub(crate) revisions: StreamVec<'scope, Time, Revision>,
}

/// What a plan builds.
pub(crate) struct Products<'scope> {
    pub(crate) counts: Arranged<'scope, Trace>,
    /// For each ranking, at most one list on each worker. The best of them all are the ranking's list.
    pub(crate) leaders: Vec<Collection<'scope, Leaders>>,
    pub(crate) notes: Collection<'scope, Remark>,
    pub(crate) state: Rc<RefCell<dyn State>>,
}

/// A plan's operator state, as the worker sees it between steps.
pub(crate) trait State {
    /// Called before a step, ahead of any of its messages.
    fn begin(&mut self, _: &Memo) {}

    /// Visits this worker's events that are left after dedup and corrections, while `visit` says to go on.
    fn scan(&mut self, scan: &Scan<'_>, visit: &mut dyn FnMut(Record<'_>) -> bool) -> io::Result<()>;

    /// The events with these keys that this worker has.
    fn find(&mut self, keys: &BTreeSet<Key>) -> io::Result<Records> {
        let (mut found, test) = (Records::default(), |event: Record<'_>| keys.contains(event.key()));
        self.scan(&Scan { minutes: ALL_TIME, filter: &Filter::default(), test: &test }, &mut |event| {
            found.push_record(event);
            found.len() < keys.len()
        })?;
        Ok(found)
    }

    /// About how much memory freezing would take away.
    fn size_bytes(&self) -> usize {
        0
    }

    /// Starts afresh on top of what it has, if the plan can.
    fn freeze(&mut self) -> Option<(Arc<Generation>, Arc<Cells>)> {
        None
    }

    fn rebase(&mut self, _: Base) {}

    /// Called when `time` is complete. Fails if the store did during it, which leaves the counts wrong.
    fn complete(&mut self, time: Time) -> io::Result<()>;
}

/// What has come out of the graph on this worker.
#[derive(Default)]
struct Outbox {
    changes: Vec<Batch>,
    leaders: Vec<Leaders>,
    notes: BTreeMap<Remark, i64>,
}

pub(crate) struct Graph {
    index: usize,
    peers: usize,
    time: Time,
    now: Minute,
    events: InputHandleVec<Time, Records>,
    revisions: InputHandleVec<Time, Revision>,
    rulings: InputSession<Time, (Key, Ruling), i64>,
    adjustments: InputSession<Time, Group, Tally>,
    clock: InputSession<Time, Minute, i64>,
    grouper: Grouper,
    probe: ProbeHandle<Time>,
    trace: Trace,
    outbox: Rc<RefCell<Outbox>>,
    pub(crate) state: Rc<RefCell<dyn State>>,
}

impl Graph {
    pub(crate) fn build(worker: &mut Worker, options: &Options, memo: &Memo) -> Self {
        let (index, peers) = (worker.index(), worker.peers());
        let (mut events, mut revisions) = (InputHandleVec::new(), InputHandleVec::new());
        let (mut rulings, mut adjustments, mut clock) =
            (InputSession::new(), InputSession::new(), InputSession::new());
        let (probe, outbox) = (ProbeHandle::new(), Rc::default());
        let (trace, state) = worker.dataflow(|scope| {
            let sources = Sources {
                events: events.to_stream(scope),
                revisions: revisions.to_stream(scope),
                rulings: rulings.to_collection(scope),
                adjustments: adjustments.to_collection(scope),
                clock: clock.to_collection(scope),
            };
            let products = match options.plan {
                Plan::Tuned => tuned::build(sources, options, memo),
                Plan::Reference => reference::build(sources, options),
            };
            collect(products, &outbox, &probe)
        });
        if index == 0 {
            clock.update(0, 1);
        }
        let grouper = Grouper::new(&options.dimensions);
        Self {
            index,
            peers,
            time: 0,
            now: 0,
            events,
            revisions,
            rulings,
            adjustments,
            clock,
            grouper,
            probe,
            trace,
            outbox,
            state,
        }
    }

    /// Feeds this worker's share of a step and closes the step's time. Only worker 0's may hold a clock.
    pub(crate) fn feed(&mut self, input: Input, memo: &Memo, revision: Option<Revision>) {
        self.state.borrow_mut().begin(memo);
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
                    let (group, tally) = self.grouper.adjustment(adjustment);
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

    /// Whether what was fed has yet to reach every output.
    pub(crate) fn is_behind(&self) -> bool {
        self.probe.less_equal(&self.time)
    }

    /// This worker's share of the step's output.
    pub(crate) fn finish(&mut self) -> io::Result<(Output, Findings)> {
        self.state.borrow_mut().complete(self.time)?;
        let counts = Counts::new(self.index, self.peers, batches_through(&mut self.trace, self.time));
        self.time += 1;
        let outbox = &mut *self.outbox.borrow_mut();
        let changes = Counts::new(self.index, self.peers, std::mem::take(&mut outbox.changes));
        let (notes, findings) = findings::split(std::mem::take(&mut outbox.notes));
        let unsealed_bytes = counts.size_bytes() + self.state.borrow().size_bytes();
        Ok((Output { unsealed_bytes, counts, changes, leaders: outbox.leaders.clone(), notes }, findings))
    }

    /// Adds this worker's state to what is being frozen.
    pub(crate) fn freeze(&mut self) -> Frozen {
        let Some(state) = self.state.borrow_mut().freeze() else { return Frozen::default() };
        let counts = Counts::new(self.index, self.peers, take_batches(&self.trace));
        Frozen { workers: vec![state], counts, ..Frozen::default() }
    }
}

/// Ends each of a plan's outputs in the outbox and the probe.
fn collect(
    products: Products<'_>,
    outbox: &Rc<RefCell<Outbox>>,
    probe: &ProbeHandle<Time>,
) -> (Trace, Rc<RefCell<dyn State>>) {
    let sink = Rc::clone(outbox);
    products
        .counts
        .stream
        .inspect(move |span| sink.borrow_mut().changes.extend(span.inner.as_ref().and_then(Held::batch)))
        .probe_with(probe);
    let sink = Rc::clone(outbox);
    let add = move |(note, _, diff): &(Remark, Time, i64)| {
        *sink.borrow_mut().notes.entry(note.clone()).or_default() += diff
    };
    products.notes.inspect(add).probe_with(probe);
    for (ranking, lists) in products.leaders.into_iter().enumerate() {
        let sink = Rc::clone(outbox);
        sink.borrow_mut().leaders.push(Leaders::new());
        let replace = move |(list, _, diff): &(Leaders, Time, i64)| {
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
    (products.counts.trace, products.state)
}

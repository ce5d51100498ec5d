//! The arrangement of counts: differential's spine, over batches that any thread may read.
//!
//! The stock batches sit behind an `Rc`, so only their worker can walk them, and they keep a time with
//! each update. Here one step is in flight at a time and nothing reads an earlier one from the trace, so
//! a batch is only sorted runs behind `Arc`s. The batches at the end of a step are then a snapshot
//! that is read while the workers go on.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::rc::Rc;

use differential_dataflow::VecCollection;
use differential_dataflow::batcher::{Batcher, Extract};
use differential_dataflow::operators::arrange::arrangement::arrange_core;
use differential_dataflow::operators::arrange::{Arranged, TraceAgent};
use differential_dataflow::trace::TraceReader;
use differential_dataflow::trace::implementations::spine_fueled::{Merger, Spine, SpineBatch};
use timely::dataflow::channels::pact::Exchange;
use timely::progress::frontier::AntichainRef;

use crate::counts::{Batch, Run};
use crate::model::{Entry, Group, Tally, Time, consolidate, owner};

/// Two runs of a minute are merged unless one is this many times the other.
const RUN_RATIO: usize = 4;
pub(crate) type Trace = TraceAgent<Spine<Held>>;
pub(crate) type Update = (Group, Time, Tally);
pub(crate) type Tallies<'scope> = VecCollection<'scope, Time, Group, Tally>;

/// The counts in a differential arrangement, from which any thread can read snapshots.
#[derive(Clone)]
pub struct ArrangedCounts<'scope>(pub(crate) Arranged<'scope, Trace>);

/// Arranges counts by group. All groups of an ad go to one worker, so an ad's totals need no exchange.
///
/// Only one time may be in flight. For more, or to `join` the arrangement, use differential's `arrange_by_self`.
pub fn arrange(counts: Tallies<'_>) -> ArrangedCounts<'_> {
    let peers = counts.scope().peers();
    let by_ad = Exchange::new(move |(group, _, _): &Update| owner(group.labels.first_bytes(), peers) as u64);
    ArrangedCounts(arrange_core(counts.inner, by_ad, "Counts", |_, _| Sorter::default()))
}

/// The trace's batches, once `time` is complete. The trace may then merge them.
pub(crate) fn batches_through(trace: &mut Trace, time: Time) -> Vec<Batch> {
    let mut batches = Vec::new();
    trace.map_spans(|span| batches.extend(span.inner.as_ref().and_then(Held::batch)));
    trace.set_logical_compaction(AntichainRef::new(&[time + 1]));
    trace.set_physical_compaction(AntichainRef::new(&[time + 1]));
    batches
}

/// A batch in the spine, until it is taken.
#[derive(Clone)]
pub(crate) struct Held {
    batch: Rc<RefCell<Option<Batch>>>,
    /// It stays, because the spine has placed the batch by it.
    entries: usize,
}

impl Held {
    fn new(runs: Vec<Run>) -> Option<Self> {
        let entries = runs.iter().map(|run| run.len).sum();
        Some(Self { batch: Rc::new(RefCell::new(Some(Batch::new(runs)?))), entries })
    }

    pub(crate) fn batch(&self) -> Option<Batch> {
        self.batch.borrow().clone()
    }

    /// Takes the batch out of the spine, which goes on without it. That is quicker than retracting its entries.
    pub(super) fn take(&self) -> Option<Batch> {
        self.batch.take()
    }
}

/// Makes a step's updates into a batch with one sort.
#[derive(Default)]
struct Sorter {
    entries: Vec<Entry>,
    time: Option<Time>,
}

impl Sorter {
    fn sort(&mut self) {
        self.entries.sort_unstable_by(|(a, _), (b, _)| a.cmp(b));
        consolidate(&mut self.entries);
    }
}

impl Batcher<Vec<Update>> for Sorter {
    fn insert(&mut self, updates: &mut Vec<Update>) {
        // The reference plan sends an update for each event, so sum them before taking more memory.
        if self.entries.len() >= 1 << 20 && self.entries.len() + updates.len() > self.entries.capacity() {
            self.sort();
            self.entries.reserve(self.entries.len());
        }
        for time in [updates.first(), updates.last()].into_iter().flatten().map(|(_, time, _)| *time) {
            assert_eq!(*self.time.get_or_insert(time), time, "the arrangement takes one time at a time");
        }
        self.entries.extend(updates.drain(..).map(|(group, _, tally)| (group, tally)));
    }
}

impl Extract for Sorter {
    type Time = Time;
    type Output = Held;

    fn extract<'a>(&'a mut self, upper: AntichainRef<'_, Time>) -> (Option<Held>, AntichainRef<'a, Time>) {
        assert!(
            self.time.take().is_none_or(|time| !upper.less_equal(&time)),
            "the arrangement takes one time at a time"
        );
        self.sort();
        let count = self.entries.len();
        let minutes = self.entries.chunk_by(|(a, _), (b, _)| a.minute == b.minute);
        let runs = minutes.map(Run::new).collect();
        self.entries.clear();
        self.entries.shrink_to(count * 4);
        (Held::new(runs), AntichainRef::new(&[]))
    }
}

impl SpineBatch for Held {
    type Time = Time;
    type Merger = BatchMerger;

    fn len(&self) -> usize {
        self.entries
    }
}

/// A merge that the spine advances a little with each new batch, a minute at a time.
pub(crate) struct BatchMerger {
    /// The runs that are left, the next at the end: latest minute first, and in it the longest first.
    pending: Vec<Run>,
    merged: Vec<Run>,
    /// The batches that it started on.
    inputs: Vec<Held>,
}

impl BatchMerger {
    /// Batches are all taken at once, and then there is nothing left to merge.
    fn forget_taken(&mut self) {
        if self.inputs.iter().any(|held| held.batch.borrow().is_none()) {
            (self.pending, self.merged) = Default::default();
        }
    }
}

impl Merger<Held> for BatchMerger {
    fn new(first: &Held, second: &Held, _: AntichainRef<'_, Time>) -> Self {
        let inputs: Vec<_> =
            [first, second].into_iter().filter(|held| held.batch().is_some()).cloned().collect();
        let mut pending = Vec::new();
        inputs.iter().filter_map(Held::batch).for_each(|batch| pending.extend_from_slice(&batch.runs));
        pending.sort_by_key(|run| Reverse((run.minute, run.len)));
        Self { pending, merged: Vec::new(), inputs }
    }

    fn work(&mut self, _: &Held, _: &Held, fuel: &mut isize) {
        self.forget_taken();
        while *fuel > 0
            && let Some(run) = self.pending.pop()
        {
            // A few late clicks are not worth copying their whole minute for; they wait for more.
            let is_peer =
                |shorter: &mut Run| shorter.minute == run.minute && shorter.len * RUN_RATIO >= run.len;
            *fuel -= run.len as isize;
            let shorter = self.merged.pop_if(is_peer);
            self.merged.extend(shorter.map_or_else(|| Some(run.clone()), |shorter| shorter.merge(&run)));
        }
        // The spine takes fuel that is left over to mean that the merge is complete.
        *fuel = (*fuel).max(self.pending.is_empty().into());
    }

    fn done(mut self) -> Option<Held> {
        self.forget_taken();
        assert!(self.pending.is_empty(), "the merge is not complete");
        Held::new(self.merged)
    }
}

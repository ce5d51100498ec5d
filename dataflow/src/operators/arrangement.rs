//! The arrangement of counts: differential's spine, over batches that any thread may read. The stock batches are behind
//! an `Rc`, so only their worker can read them, and they store a time with each update. Here only one step is in flight
//! and nothing reads an earlier one from the trace, so a batch is just sorted runs behind `Arc`s. The batches at the
//! end of a step thus form a snapshot that other threads can read while the workers continue.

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

/// Two runs of the same minute are merged unless one is more than this many times as long as the other.
const RUN_RATIO: usize = 4;
pub(crate) type Trace = TraceAgent<Spine<Held>>;
pub(crate) type Update = (Group, Time, Tally);
pub(crate) type Tallies<'scope> = VecCollection<'scope, Time, Group, Tally>;

/// The counts in a differential arrangement, from which any thread can read snapshots.
#[derive(Clone)]
pub struct ArrangedCounts<'scope>(pub(crate) Arranged<'scope, Trace>);

/// Arranges counts by group. All groups of an ad go to one worker, so an ad's totals need no exchange.
///
/// Only one timestamp may be in flight. If you need more, or want to `join` the arrangement, use differential's
/// `arrange_by_self`.
pub fn arrange(counts: Tallies<'_>) -> ArrangedCounts<'_> {
    let peers = counts.scope().peers();
    let by_ad = Exchange::new(move |(group, _, _): &Update| owner(group.labels.first_bytes(), peers) as u64);
    ArrangedCounts(arrange_core(counts.inner, by_ad, "Counts", |_, _| Sorter::default()))
}

/// Returns the trace's batches and allows the trace to compact through `time`, which must be complete.
pub(crate) fn batches_through(trace: &mut Trace, time: Time) -> Vec<Batch> {
    let mut batches = Vec::new();
    trace.map_spans(|span| batches.extend(span.inner.as_ref().and_then(Held::batch)));
    trace.set_logical_compaction(AntichainRef::new(&[time + 1]));
    trace.set_physical_compaction(AntichainRef::new(&[time + 1]));
    batches
}

/// The spine's handle on a batch. A freeze can take the batch out and leave the handle empty.
#[derive(Clone)]
pub(crate) struct Held {
    batch: Rc<RefCell<Option<Batch>>>,
    /// The original number of entries. It is kept after the batch is taken, because the spine chose the batch's level
    /// by it.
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

    /// Removes the batch from the spine and returns it. This is faster than retracting its entries.
    pub(super) fn take(&self) -> Option<Batch> {
        self.batch.take()
    }
}

/// A batcher that buffers a step's updates and turns them into a batch with one sort.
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
        // The reference plan sends one update per event, so consolidate a large buffer before growing it.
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

/// An incremental merge of two batches. The spine advances it a little with each new batch, one run at a time.
pub(crate) struct BatchMerger {
    /// The runs still to merge, popped from the end. They are sorted latest minute first, and longest first within a
    /// minute.
    pending: Vec<Run>,
    merged: Vec<Run>,
    /// The batches being merged, kept in order to detect that they have been taken.
    inputs: Vec<Held>,
}

impl BatchMerger {
    /// Abandons the merge if an input has been taken. All batches are taken at once, so nothing is left to merge.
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
            // A few late clicks do not justify copying their whole minute, so a short run stays separate until it
            // grows.
            let is_peer =
                |shorter: &mut Run| shorter.minute == run.minute && shorter.len * RUN_RATIO >= run.len;
            *fuel -= run.len as isize;
            let shorter = self.merged.pop_if(is_peer);
            self.merged.extend(shorter.map_or_else(|| Some(run.clone()), |shorter| shorter.merge(&run)));
        }
        // The spine interprets leftover fuel as meaning that the merge is complete.
        *fuel = (*fuel).max(self.pending.is_empty().into());
    }

    fn done(mut self) -> Option<Held> {
        self.forget_taken();
        assert!(self.pending.is_empty(), "the merge is not complete");
        Held::new(self.merged)
    }
}

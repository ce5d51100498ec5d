//! The arrangement of counts, built from batches that other threads may read.
//!
//! Differential's stock batches sit behind an `Rc`, so only their worker can walk them. Behind an `Arc`,
//! the batches at the end of a step are a snapshot that any thread reads while the workers go on.

use std::sync::Arc;

use differential_dataflow::VecCollection;
use differential_dataflow::hashable::Hashable;
use differential_dataflow::operators::arrange::arrangement::arrange_core;
use differential_dataflow::operators::arrange::{Arranged, TraceAgent};
use differential_dataflow::trace::TraceReader;
use differential_dataflow::trace::implementations::ord_neu::OrdKeyBatch;
use differential_dataflow::trace::implementations::spine_fueled::{Merger, Spine, SpineBatch};
use differential_dataflow::trace::implementations::{KeyBatcher, Vector};
use timely::dataflow::channels::pact::Exchange;
use timely::progress::frontier::AntichainRef;

use crate::tally::{Group, Tally};

/// The dataflow's time: how many steps came before.
pub(crate) type Time = u64;
pub(crate) type Trace = TraceAgent<Spine<Batch>>;
/// A change to a count, in the shape that differential arranges.
pub(crate) type Update = ((Group, ()), Time, Tally);
pub(crate) type Tallies<'scope> = VecCollection<'scope, Time, (Group, ()), Tally>;

type StockBatch = OrdKeyBatch<Vector<Update>>;

/// Arranges by group. All groups of an ad go to one worker, so an ad's totals need no exchange.
pub(crate) fn arrange(tallies: Tallies<'_>) -> Arranged<'_, Trace> {
    let by_ad = Exchange::new(|((group, ()), _, _): &Update| group.labels.first_bytes().hashed());
    arrange_core::<_, _, KeyBatcher<Group, Time, Tally>, _>(tallies.inner, by_ad, "Counts", KeyBatcher::new)
}

/// The trace's batches, once `time` is complete. The trace may then merge and compact them.
pub(crate) fn batches_through(trace: &mut Trace, time: Time) -> Vec<Batch> {
    let mut batches = Vec::new();
    trace.map_spans(|span| batches.extend(span.inner.clone()));
    trace.set_logical_compaction(AntichainRef::new(&[time + 1]));
    trace.set_physical_compaction(AntichainRef::new(&[time + 1]));
    batches
}

/// Sorted, immutable changes to the counts.
#[derive(Clone)]
pub(crate) struct Batch(Arc<StockBatch>);

impl Batch {
    pub(crate) fn groups(&self) -> &[Group] {
        &self.0.storage.keys
    }

    /// The net change to `groups()[index]`.
    #[inline]
    pub(crate) fn tally(&self, index: usize) -> Tally {
        let updates = &self.0.storage.upds;
        let (lower, upper) = updates.bounds(index);
        let mut sum = updates.diffs[lower];
        for tally in &updates.diffs[lower + 1..upper] {
            differential_dataflow::difference::Semigroup::<Tally>::plus_equals(&mut sum, tally);
        }
        sum
    }
}

impl From<StockBatch> for Batch {
    fn from(batch: StockBatch) -> Self {
        Self(Arc::new(batch))
    }
}

impl SpineBatch for Batch {
    type Time = Time;
    type Merger = BatchMerger;

    fn len(&self) -> usize {
        self.0.len()
    }
}

pub(crate) struct BatchMerger(<StockBatch as SpineBatch>::Merger);

impl Merger<Batch> for BatchMerger {
    fn new(first: &Batch, second: &Batch, compaction: AntichainRef<'_, Time>) -> Self {
        Self(Merger::<StockBatch>::new(&first.0, &second.0, compaction))
    }

    fn work(&mut self, first: &Batch, second: &Batch, fuel: &mut isize) {
        self.0.work(&first.0, &second.0, fuel);
    }

    fn done(self) -> Option<Batch> {
        self.0.done().map(Batch::from)
    }
}

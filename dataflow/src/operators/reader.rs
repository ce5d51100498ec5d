//! Reads one worker's arranged counts from outside the dataflow, as immutable snapshots.

use std::cell::RefCell;
use std::rc::Rc;

use differential_dataflow::operators::arrange::Arranged;
use differential_dataflow::trace::TraceReader;
use timely::dataflow::ProbeHandle;
use timely::dataflow::operators::{Inspect, Probe};

use super::arrangement::{ArrangedCounts, Held, Trace, batches_through};
use crate::counts::{Batch, Counts};
use crate::model::Time;

/// A worker's handle on its shard of the arrangement. [Add](Counts::add) the counts of all workers to get the total.
pub struct CountsReader {
    trace: Trace,
    /// The batches that have arrived since the previous read.
    latest: Rc<RefCell<Vec<Batch>>>,
    worker: usize,
    peers: usize,
}

impl ArrangedCounts<'_> {
    /// Returns a reader of the arrangement, and attaches `probe` so that it shows which times are complete.
    pub fn reader(self, probe: &ProbeHandle<Time>) -> CountsReader {
        let (Arranged { stream, trace }, latest) = (self.0, Rc::<RefCell<Vec<Batch>>>::default());
        let (sink, worker, peers) = (Rc::clone(&latest), stream.scope().index(), stream.scope().peers());
        stream
            .inspect(move |span| sink.borrow_mut().extend(span.inner.as_ref().and_then(Held::batch)))
            .probe_with(probe);
        CountsReader { trace, latest, worker, peers }
    }
}

impl CountsReader {
    /// Returns all counts through `time`, which must be the latest time that the probe has passed.
    pub fn read(&mut self, time: Time) -> Counts {
        self.read_with_changes(time).0
    }

    /// Returns all counts through `time`, and the changes to them since the previous read.
    pub fn read_with_changes(&mut self, time: Time) -> (Counts, Counts) {
        let all = batches_through(&mut self.trace, time);
        (Counts::new(self.worker, self.peers, all), Counts::new(self.worker, self.peers, self.latest.take()))
    }

    /// Empties the arrangement, and returns what it held.
    pub(crate) fn take(&self) -> Counts {
        let mut batches = Vec::new();
        self.trace.map_spans(|span| batches.extend(span.inner.as_ref().and_then(Held::take)));
        Counts::new(self.worker, self.peers, batches)
    }
}

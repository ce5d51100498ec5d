//! The interface between a plan and the runtime: the plan's inputs, its outputs, and access to its state between steps.

use std::io;
use std::sync::Arc;

use timely::dataflow::StreamVec;

use super::select::Events;
use crate::counts::Counts;
use crate::model::findings::Finding;
use crate::model::{Key, Minute, Records, Revision, Ruling, Time, TopK};
use crate::operators::tuned::{Cells, Memtable};
use crate::operators::{ArrangedCounts, Collection, Packed, Tallies};
use crate::store::Store;

/// The read-only state beneath a worker's live state: the store, and any frozen state that is being written to it.
#[derive(Clone, Default)]
pub(crate) struct Base {
    pub(crate) store: Option<Arc<dyn Store>>,
    /// Whether there is frozen state that the store does not have yet.
    pub(crate) has_frozen: bool,
    /// The sum of the sealed counts (in the store) and the frozen counts.
    pub(crate) counts: Counts,
}

/// The input streams of a plan.
pub(crate) struct Sources<'scope> {
    pub(crate) events: Packed<'scope, Records>,
    /// The actions of corrections on single ids, such as voids.
    pub(crate) rulings: Collection<'scope, (Key, Ruling)>,
    /// The amounts that corrections add directly to the counts.
    pub(crate) adjustments: Tallies<'scope>,
    /// A collection whose only element is the current minute.
    pub(crate) clock: Collection<'scope, Minute>,
    /// Changes of the validity policy and of the catalog. Every worker receives every revision.
    pub(crate) revisions: StreamVec<'scope, Time, Revision>,
}

/// The outputs of a plan, and the handle on its state.
pub(crate) struct Products<'scope> {
    pub(crate) counts: ArrangedCounts<'scope>,
    /// The top-k lists, one collection per ranking. Each worker holds at most one list, and the best entries of all
    /// workers' lists form the ranking's result.
    pub(crate) leaders: Vec<Collection<'scope, TopK>>,
    /// The findings of dedup, such as conflicting copies and voids of unknown ids.
    pub(crate) notes: Collection<'scope, Finding>,
    pub(crate) state: Box<dyn State>,
}

/// A plan's operator state, as the worker sees it between steps.
pub(crate) trait State {
    /// Sets the horizon, the minute before which ids are forgotten. The runtime calls this before it sends any of a
    /// step's messages.
    fn set_horizon(&mut self, _: Minute) {}

    /// Passes this worker's events to `read`, without copying them if the plan can avoid it.
    fn with_events(&mut self, read: &mut dyn FnMut(&dyn Events)) {
        read(&*self.snapshot());
    }

    /// Returns an immutable copy of this worker's events, which another thread can read while steps continue.
    fn snapshot(&mut self) -> Box<dyn Events>;

    /// Returns how far an unfinished revision has come on this worker, as a minute with a fraction.
    fn resent_until(&self) -> Option<f64> {
        None
    }

    /// Estimates the memory of the state that [`Self::freeze`] would hand over.
    fn size_bytes(&self) -> usize {
        0
    }

    /// Makes the live state read-only, returns it, and starts an empty live state on top of it. Returns `None` if the
    /// plan cannot freeze its state.
    fn freeze(&mut self) -> Option<(Arc<Memtable>, Arc<Cells>)> {
        None
    }

    /// Replaces the read-only state beneath the live state.
    fn rebase(&mut self, _: Base) {}

    /// Ends a step, once `time` is complete. Fails if a read of the store failed during the step, in which case the
    /// counts are wrong.
    fn complete(&mut self, time: Time) -> io::Result<()>;
}

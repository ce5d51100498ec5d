//! Reads individual events out of the dataflow, between two epochs.

use clicktally_dataflow::{DataflowError, Minute, Query, Records, Selection};

use crate::cluster::Engine;

/// A handle for making any number of selections, which all see the same epoch.
pub struct Scanner<'a> {
    pub(super) engine: &'a mut Engine,
    /// The most events that one selection may return.
    pub(super) max_events: usize,
}

/// Why a selection returned no result.
pub enum ScanError {
    /// The selection matches more events than the scan's limit.
    TooMany,
    /// The range starts before the horizon, where individual events are not kept.
    Forgotten,
    /// The dataflow failed.
    Stopped(DataflowError),
}

/// A scan request: the limit on events per selection, and the function that makes the selections.
pub(super) struct Scan(pub(super) usize, pub(super) Box<Select>);
type Select = dyn FnOnce(&mut Scanner<'_>) -> Result<Vec<Records>, ScanError> + Send;

impl Scanner<'_> {
    pub(crate) fn now(&self) -> Minute {
        self.engine.latest().now
    }

    /// Returns the horizon, which is the first minute whose individual events are still kept.
    pub fn horizon(&self) -> Minute {
        self.engine.latest().horizon
    }

    /// Returns the events that match `selection`, after deduplication and corrections.
    pub fn select(&mut self, selection: Selection) -> Result<Vec<Records>, ScanError> {
        if let Selection::Events(_, minutes, _) | Selection::Users(Query { minutes, .. }) = &selection
            && minutes.start < self.horizon()
        {
            return Err(ScanError::Forgotten);
        }
        self.engine.select(&selection, self.max_events).map_err(ScanError::Stopped)?.ok_or(ScanError::TooMany)
    }
}

//! Picks single events out of the dataflow, between two epochs.

use clicktally_dataflow::{DataflowError, Minute, Query, Records, Selection};

use crate::cluster::Engine;

/// Any number of selections, all of one epoch.
pub struct Scanner<'a> {
    pub(super) engine: &'a mut Engine,
    /// For each selection.
    pub(super) max_events: usize,
}

pub enum Unscanned {
    TooMany,
    /// The range starts before the horizon.
    Forgotten,
    Stopped(DataflowError),
}

/// How many events a selection may have, and what makes them.
pub(super) struct Scan(pub(super) usize, pub(super) Box<Select>);
type Select = dyn FnOnce(&mut Scanner<'_>) -> Result<Vec<Records>, Unscanned> + Send;

impl Scanner<'_> {
    pub(crate) fn now(&self) -> Minute {
        self.engine.latest().now
    }

    pub fn horizon(&self) -> Minute {
        self.engine.latest().horizon
    }

    pub fn select(&mut self, selection: Selection) -> Result<Vec<Records>, Unscanned> {
        if let Selection::Events(_, minutes, _) | Selection::Users(Query { minutes, .. }) = &selection
            && minutes.start < self.horizon()
        {
            return Err(Unscanned::Forgotten);
        }
        self.engine.select(&selection, self.max_events).map_err(Unscanned::Stopped)?.ok_or(Unscanned::TooMany)
    }
}

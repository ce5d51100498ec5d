//! Reads individual events as of one epoch, on the caller's thread, while later epochs go on.

use clicktally_dataflow::{Query, Records, Selection, minute_start};

use super::audit_error::AuditError;
use super::history::Published;
use super::receipt::Unavailable;
use crate::cluster::ClusterEvents;

/// A handle for making any number of selections, which all see the same epoch. It keeps that epoch's unsealed state in
/// memory, so drop it soon.
pub struct Scanner {
    /// The epoch that the selections see.
    pub at: Published,
    pub(super) events: ClusterEvents,
}

impl Scanner {
    /// Returns the events that match `selection`, after deduplication and corrections. Fails if there are more than
    /// `max_events`, or if the range starts before the horizon, where individual events are not kept.
    pub fn select(&self, selection: &Selection, max_events: usize) -> Result<Vec<Records>, AuditError> {
        let horizon = self.at.snapshot.horizon;
        if let Selection::Events(_, minutes, _) | Selection::Users(Query { minutes, .. }) = selection
            && minutes.start < horizon
        {
            return Err(Unavailable::Forgotten(minute_start(horizon)).into());
        }
        self.events.select(selection, max_events)?.ok_or(AuditError::TooMany(max_events))
    }
}

//! The individual events of all processes as of one epoch, which any thread can scan while epochs go on.

use std::io;

use clicktally_dataflow::{EventSnapshot, Records, Selection};

use super::followers::RemoteEvents;
use crate::env::Cancellation;

/// The leader's own snapshot, and a handle to the one that each follower holds.
pub(crate) struct ClusterEvents(pub(super) EventSnapshot, pub(super) Vec<RemoteEvents>);

impl ClusterEvents {
    /// Returns the events that match `selection`, or `None` if there are more than `max_events`. The processes scan at
    /// the same time.
    pub(crate) fn select(
        &self,
        selection: &Selection,
        max_events: usize,
    ) -> io::Result<Option<Vec<Records>>> {
        let asked: Vec<_> = self.1.iter().map(|remote| remote.ask(selection, max_events)).collect();
        let mut all = self.0.select(selection, max_events, Cancellation::current().flag())?;
        for answer in asked {
            all = all.zip(answer()?).map(|(all, more)| [all, more].into_iter().flatten().collect());
        }
        Ok(all.filter(|all| all.iter().map(Records::len).sum::<usize>() <= max_events))
    }
}

//! The state by which a server with a shared log decides whether it takes writes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::receipt::Unavailable;
use crate::shared_log::{Logged, Member};

/// The check that comes before each write.
#[derive(Clone)]
pub(super) struct Gate {
    pub(super) member: Arc<Member>,
    /// Whether this is the writer, and its published state has every epoch that it has tried to log and not acknowledged.
    /// Callers that make a write from that state, such as an invoice, must check this first.
    pub(super) is_open: Arc<AtomicBool>,
}

impl Gate {
    pub(super) fn new(member: Arc<Member>) -> Self {
        Self { member, is_open: Arc::default() }
    }

    pub(super) fn check(&self) -> Result<(), Unavailable> {
        match self.member.problem() {
            Some(problem) => Err(Unavailable::SharedLog(problem)),
            None if self.is_open.load(Ordering::SeqCst) => Ok(()),
            None => Err(Unavailable::SharedLog("this server is not ready to write".into())),
        }
    }
}

/// What the sequencer keeps about the shared log.
pub(super) struct Sharing {
    pub(super) gate: Gate,
    /// Whether this server has taken over.
    pub(super) is_leading: bool,
    /// The epoch that the store may or may not have. Nothing else is logged until that is known.
    pub(super) unsettled: Option<Logged>,
}

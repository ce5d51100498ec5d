//! The work that the sequencer hands to the state machine, and the callers who wait for it.

use std::time::Duration;

use tokio::sync::oneshot;

use super::admission::Permit;
use super::history::Published;
use super::receipt::{Pending, Receipt, Status, Unavailable};
use crate::cluster::Command;
use crate::format::Entry;

/// A unit of work that the sequencer sends to the state machine.
pub(super) enum Job {
    /// A logged epoch to apply, with its commands, the callers to acknowledge, and how long it took to log.
    Epoch(Entry, Vec<Command>, Vec<Waiter>, Duration),
    /// A dry run of a correction, or of a change of the catalog.
    Preview(Vec<Command>, Waiter),
    /// A request that changes nothing. It is answered once all earlier epochs are visible.
    Answer(Waiter),
    /// A request for the latest epoch's events.
    Scan(Waiter),
    Checkpoint(Waiter),
}

/// A caller that waits for a receipt, with the queue space that its request holds.
pub(super) struct Waiter {
    pub(super) reply: oneshot::Sender<Result<Receipt, Unavailable>>,
    pub(super) permit: Permit,
    /// The name of the caller's token, which is logged with the change.
    pub(super) by: Option<String>,
    /// The receipt, as far as it has been filled in.
    pub(super) receipt: Receipt,
}

impl Waiter {
    /// Returns both ends of a request that the service makes itself, which takes no room in the queue.
    pub(super) fn unlimited() -> (Self, Pending) {
        let (reply, receipt) = oneshot::channel();
        (Self { reply, permit: Permit::default(), by: None, receipt: Receipt::default() }, Pending(receipt))
    }

    pub(super) fn with(mut self, status: Status) -> Self {
        self.receipt.status = status;
        self
    }

    pub(super) fn fail(self, cause: Unavailable) {
        self.send(Err(cause));
    }

    pub(super) fn answer(mut self, published: Published) {
        let mut receipt = Receipt { published, ..std::mem::take(&mut self.receipt) };
        receipt.warnings.extend(receipt.published.snapshot.correction_warnings().iter());
        self.send(Ok(receipt));
    }

    pub(super) fn send(self, outcome: Result<Receipt, Unavailable>) {
        // Release the permit first, so that a caller who sends more at once finds the room free.
        drop(self.permit);
        // A caller that has gone away will retry, and the retry is deduplicated.
        let _ = self.reply.send(outcome);
    }
}

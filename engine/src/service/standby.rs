//! What a service tells its callers about its shared log.

use std::io;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::sync::watch;

use super::api::Service;
use super::receipt::Unavailable;
use crate::env;
use crate::shared_log::{Member, Role, SharedLogStatus};

/// How current a server and its shared log's store are.
#[derive(Debug, Clone, Copy)]
pub struct SharedLogProgress {
    /// The time since this server last knew that it had every epoch of the log.
    pub lag: Duration,
    /// The epoch of the store's latest checkpoint, or 0 if it has none.
    pub checkpoint_epoch: u64,
}

impl Service {
    fn member(&self) -> Option<&Member> {
        self.gate.as_ref().map(|gate| &*gate.member)
    }

    /// Returns a channel that holds the status of the shared log, if the service has one.
    pub fn shared_log(&self) -> Option<watch::Receiver<SharedLogStatus>> {
        self.member().map(|member| member.status.subscribe())
    }

    /// Returns the progress of the shared log, if the service has one.
    pub fn shared_log_progress(&self) -> Option<SharedLogProgress> {
        self.member().map(|member| SharedLogProgress {
            lag: env::now().saturating_duration_since(*member.current_at.lock()),
            checkpoint_epoch: member.checkpoint_epoch.load(Ordering::Relaxed),
        })
    }

    /// Returns the service's role. Without a shared log it is always the writer.
    pub fn role(&self) -> Role {
        self.member().map_or(Role::Writer, |member| member.status.borrow().role)
    }

    /// Fails if another server may have become the writer. Call this before each write to another system.
    pub fn check_lease(&self) -> Result<(), Unavailable> {
        self.member().is_none_or(Member::has_lease).then_some(()).ok_or_else(doubt)
    }

    /// Works like [`Self::check_lease`], but asks the store and so depends on no clock.
    pub fn confirm_writer(&self) -> Result<(), Unavailable> {
        self.member().is_none_or(Member::confirm).then_some(()).ok_or_else(doubt)
    }

    /// Returns what the last writer has saved with [`Self::save_alerts`]. The service must have a shared log.
    pub fn load_alerts(&self) -> io::Result<Option<Vec<u8>>> {
        let member = self.member().ok_or(io::ErrorKind::Unsupported)?;
        Ok(member.store.load_alerts().map_err(io::Error::other)?.map(Vec::from))
    }

    /// Saves the state of the alerts in the shared log's store, where the next writer finds it.
    pub fn save_alerts(&self, bytes: Vec<u8>) -> io::Result<()> {
        let member = self.member().ok_or(io::ErrorKind::Unsupported)?;
        let term = member.status.borrow().term;
        member.store.save_alerts(term, bytes).map_err(io::Error::other)
    }
}

fn doubt() -> Unavailable {
    Unavailable::SharedLog("this server may no longer be the writer".into())
}

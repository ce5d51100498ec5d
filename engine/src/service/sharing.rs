//! The sequencer's part in a shared log: it applies the writer's epochs as a standby, and logs its own as the writer.

use std::sync::atomic::Ordering;

use super::clock::Clock;
use super::gate::{Gate, Sharing};
use super::job::Waiter;
use super::receipt::Unavailable;
use super::sequencer::Sequencer;
use crate::env::{self, fatal};
use crate::format::Entry;
use crate::shared_log::{Kind, Logged, WriteError};
use crate::wal::{self, AppendError};

impl Sequencer {
    /// Fails unless a write may be checked against the state now.
    pub(super) fn check_gate(&self) -> Result<(), Unavailable> {
        self.sharing.as_ref().map_or(Ok(()), |sharing| sharing.gate.check())
    }

    /// Returns whether the next epoch is this server's to make.
    pub(super) fn may_commit(&self) -> bool {
        self.sharing.as_ref().is_none_or(|it| it.is_leading && it.unsettled.is_none())
    }

    /// Starts to lead, with a clock that goes on from the last writer's.
    pub(super) fn lead(&mut self) {
        let (settings, holds) = (&self.settings, self.clock.holds.clone());
        self.clock = Clock::new(settings.clock, &self.times, env::now(), settings.retention.horizon);
        (self.clock.holds, self.roll_at) = (holds, Some(env::now()));
        self.sharing.iter_mut().for_each(|sharing| sharing.is_leading = true);
    }

    /// Opens the gate if it can be, after a takeover or after the store has failed.
    pub(super) fn open_gate(&mut self) {
        let is_due = |it: &&mut Sharing| {
            it.is_leading && it.gate.member.problem().is_none() && it.gate.check().is_err()
        };
        let Some(Sharing { gate, unsettled, .. }) = self.sharing.as_mut().filter(is_due) else { return };
        let gate = gate.clone();
        if let Some(logged) = unsettled.take() {
            self.replicate(logged, Vec::new(), env::now());
        }
        // A term's first epoch has no events, because it is never deleted from the store.
        if (self.incarnation.is_none() || self.commit(Vec::new(), Vec::new()))
            && self.log_startup_changes().is_ok()
        {
            gate.is_open.store(self.may_commit(), Ordering::SeqCst);
            gate.member.announce();
            self.settings
                .cluster
                .iter()
                .for_each(|cluster| cluster.is_standby.store(false, Ordering::Relaxed));
        }
    }

    /// Writes an entry to the shared log, and then applies it. Gives the entry back if it was not sent.
    pub(super) fn share(
        &mut self,
        gate: &Gate,
        entry: Entry,
        waiters: Vec<Waiter>,
    ) -> Result<(), Option<Entry>> {
        let start = env::now();
        let written = wal::frame_of(&entry).map_err(|error| WriteError::Refused(error.to_string()));
        let (outcome, frame) = match written {
            Ok(frame) => (gate.member.append(Kind::Epoch, &frame), frame.into()),
            Err(error) => (Err(error), Default::default()),
        };
        let (cause, unsent) = match outcome {
            Ok(()) => {
                self.replicate(Logged { entry, frame }, waiters, start);
                return Ok(());
            }
            Err(WriteError::Refused(cause)) => (cause, Some(entry)),
            Err(WriteError::Unsettled(cause)) => {
                gate.is_open.store(false, Ordering::SeqCst);
                self.sharing.as_mut().expect("a gate is part of it").unsettled =
                    Some(Logged { entry, frame });
                (cause, None)
            }
        };
        waiters.into_iter().for_each(|waiter| waiter.fail(Unavailable::SharedLog(cause.clone())));
        Err(unsent)
    }

    /// Copies an epoch that the shared log has to the folder's own log, and applies it.
    pub(super) fn replicate(
        &mut self,
        Logged { entry, frame }: Logged,
        waiters: Vec<Waiter>,
        start: std::time::Instant,
    ) {
        let open_from = self.log.open_from();
        if let Err(AppendError::Refused(error) | AppendError::Fatal(error)) =
            self.log.append_shared(&entry, &frame)
        {
            fatal(&format_args!("the data folder cannot keep up with the shared log: {error}"));
        }
        self.advance(entry, waiters, open_from, start);
    }

    /// Lets a standby take over at once.
    pub(super) fn resign(&self) {
        if let Some(Sharing { gate, .. }) = &self.sharing {
            let _ = gate.member.append(Kind::Resignation, &[]);
            gate.member.stop("the server is shutting down");
        }
    }
}

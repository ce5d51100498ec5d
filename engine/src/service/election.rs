//! The thread that follows the shared log as a standby, takes over when the writer falls silent, and then writes the
//! heartbeats.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::Sender;

use super::job::Waiter;
use super::receipt::Pending;
use super::request::Request;
use crate::env;
use crate::shared_log::{Kind, Logged, Member, Object, Reader, SharedLogError};

/// The shortest and the longest pause between two looks at the end of the log. It grows while the log is quiet.
const POLL: (Duration, Duration) = (Duration::from_millis(5), Duration::from_millis(100));
/// How many epochs may wait to be applied while the next one is fetched.
const UNAPPLIED: usize = 4;
/// After this many heartbeats an empty epoch is logged, because a server that starts reads all since the last epoch.
const MAX_HEARTBEATS: u64 = 100;

pub(super) struct Election {
    pub(super) member: Arc<Member>,
    pub(super) reader: Reader,
    pub(super) requests: Sender<Request>,
    /// Whether the log is known to have had no writer yet.
    pub(super) is_new: bool,
}

impl Election {
    /// Runs until the member stops.
    pub(super) fn run(mut self) {
        if let Err(error) = self.follow() {
            return self.member.stop(&error.to_string());
        }
        while !self.is_stopped() {
            if self.member.keep_alive() >= MAX_HEARTBEATS {
                let _ = self.requests.try_send(Request::Log(Vec::new()));
            }
            env::sleep(self.member.failover_after / 16);
        }
    }

    fn is_stopped(&self) -> bool {
        self.member.status.borrow().stopped.is_some()
    }

    /// Hands the log's epochs to the sequencer until this server is the writer, or stops.
    fn follow(&mut self) -> Result<(), SharedLogError> {
        let (mut heard_at, mut unapplied) = (env::now(), VecDeque::new());
        let (mut is_current, mut has_warned) = (false, false);
        self.reader.last.iter().for_each(|header| self.member.observe(header));
        while !self.is_stopped() {
            let asked_at = env::now();
            let outcome = match self.reader.next() {
                Ok(Some(Object { header, .. })) if header.kind == Kind::End => Err(SharedLogError::Ended),
                Ok(Some(Object { header, .. })) if header.writer == self.member.id => {
                    self.member.observe(&header);
                    return self.lead();
                }
                Ok(Some(Object { header, logged, .. })) => {
                    self.member.observe(&header);
                    if is_current
                        && header.address == self.member.address
                        && !std::mem::replace(&mut has_warned, true)
                    {
                        tracing::error!(
                            address = header.address,
                            "the writer advertises this server's address, so writes cannot be passed on; give each server its own --advertise"
                        );
                    }
                    logged.into_iter().for_each(|logged| self.apply(logged, &mut unapplied));
                    heard_at = env::now();
                    Ok(())
                }
                Ok(None) => {
                    is_current = true;
                    unapplied.drain(..).for_each(|pending| drop(pending.wait()));
                    self.at_end(asked_at, asked_at.saturating_duration_since(heard_at))
                }
                Err(error) => Err(error),
            };
            match outcome {
                Ok(()) => self.member.report(None),
                Err(error) => {
                    self.pause_after(error)?;
                    // The writer gets its full time once the store is back, so that an outage changes no role.
                    heard_at = env::now();
                }
            }
        }
        Ok(())
    }

    /// Reports an error that may pass and waits a little, or returns any other.
    fn pause_after(&self, error: SharedLogError) -> Result<(), SharedLogError> {
        if !error.may_pass() {
            return Err(error);
        }
        self.member.report(Some(error.to_string()));
        env::sleep(POLL.1 * 2);
        Ok(())
    }

    fn apply(&self, logged: Logged, unapplied: &mut VecDeque<Pending>) {
        let (waiter, pending) = Waiter::unlimited();
        unapplied.push_back(pending);
        // The sequencer is gone only once the service has closed, which stops the member.
        let _ = env::send(&self.requests, Request::Replicate(logged, waiter));
        unapplied.drain(..unapplied.len().saturating_sub(UNAPPLIED)).for_each(|pending| drop(pending.wait()));
    }

    /// Waits for the next object, or tries to create it if the log has been silent for too long.
    fn at_end(&self, asked_at: Instant, silence: Duration) -> Result<(), SharedLogError> {
        let patience = match &self.reader.last {
            Some(header) if header.kind == Kind::Resignation => Duration::ZERO,
            Some(header) => Duration::from_millis(header.patience_ms),
            None if self.is_new => Duration::ZERO,
            None => self.member.failover_after,
        };
        *self.member.current_at.lock() = asked_at;
        if silence < patience || self.is_stopped() {
            env::sleep((silence / 4).clamp(POLL.0, POLL.1));
            return Ok(());
        }
        let position = self.reader.position;
        self.reader.store.check_kept(position)?;
        self.reader.store.offer(position, &self.member.header(Kind::Heartbeat, position.epoch))
    }

    /// Makes this server the writer, now that the last object is its own.
    fn lead(&self) -> Result<(), SharedLogError> {
        while let Err(error) = self.reader.store.check_kept(self.reader.position) {
            self.pause_after(error)?;
            if self.is_stopped() {
                return Ok(());
            }
        }
        self.member.report(None);
        self.member.take_over(self.reader.position);
        let _ = env::send(&self.requests, Request::Lead);
        Ok(())
    }
}

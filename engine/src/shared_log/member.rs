//! One server's part in a shared log: its role, and its writes while it is the writer.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::object::{Header, Kind, Position, pack};
use super::store::{Store, transfer_time};
use crate::env;

/// How many heartbeats fit in the time that standbys wait.
const HEARTBEATS: u32 = 4;

/// What a server does for its shared log.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// It logs the writes, and runs the sources, the sinks and the archive.
    Writer,
    /// It applies what the writer has logged, and answers reads.
    #[default]
    Standby,
}

/// What a server knows of its shared log.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct SharedLogStatus {
    /// This server's role. A writer that is cut off learns that it has been replaced only once it reaches the store.
    pub role: Role,
    /// The first epoch of the latest writer, which rises with each takeover.
    pub term: u64,
    /// The host and port of that writer, unless it has shut down or is not known yet.
    pub writer: Option<String>,
    /// Why the store cannot be read or written at present.
    pub problem: Option<String>,
    /// Why no checkpoint can be uploaded at present.
    pub checkpoint_problem: Option<String>,
    /// Why this server can no longer take part, so that it must be opened anew.
    pub stopped: Option<String>,
}

/// Why an epoch is not known to be in the log.
pub(crate) enum WriteError {
    /// The epoch was not sent.
    Refused(String),
    /// The epoch may be in the log. It is for certain once the status has no problem any more.
    Unsettled(String),
}

pub(crate) struct Member {
    pub(crate) store: Arc<Store>,
    pub(crate) status: watch::Sender<SharedLogStatus>,
    /// The last epoch that the archive is known to have.
    pub(crate) archived_epoch: AtomicU64,
    /// The epoch of the store's latest checkpoint.
    pub(crate) checkpoint_epoch: AtomicU64,
    /// When this server last knew the end of the log: the start of its last write, or of a read that found no more.
    pub(crate) current_at: Mutex<Instant>,
    pub(crate) id: u64,
    pub(crate) failover_after: Duration,
    pub(crate) address: String,
    /// The end of the log, once this server has taken over. The lock is held throughout a write.
    tail: Mutex<Option<Tail>>,
}

struct Tail {
    position: Position,
    /// An object that may or may not have been created at `position`, and when it was first sent. It is sent again, byte
    /// for byte, until the store says whose object is there.
    unsettled: Option<(Kind, Bytes, Instant)>,
}

impl Member {
    pub(crate) fn new(store: Arc<Store>, id: u64, address: String, failover_after: Duration) -> Self {
        let (status, archived_epoch, checkpoint_epoch, tail) = Default::default();
        let current_at = Mutex::new(env::now());
        Self {
            store,
            status,
            archived_epoch,
            checkpoint_epoch,
            current_at,
            id,
            failover_after,
            address,
            tail,
        }
    }

    /// Changes the status, and wakes its subscribers if that makes a difference.
    pub(crate) fn update(&self, change: impl FnOnce(&mut SharedLogStatus)) {
        self.status.send_if_modified(|status| {
            let before = status.clone();
            change(status);
            *status != before
        });
    }

    pub(crate) fn is_writer(&self) -> bool {
        self.status.borrow().role == Role::Writer
    }

    pub(crate) fn problem(&self) -> Option<String> {
        let status = self.status.borrow();
        status.stopped.clone().or(status.problem.clone())
    }

    /// Records whether the store works, and logs each change between the two.
    pub(crate) fn report(&self, problem: Option<String>) {
        match (self.status.borrow().problem.is_some(), &problem) {
            (false, Some(error)) => {
                tracing::error!(error, "the shared log cannot be reached; this is tried again")
            }
            (true, None) => tracing::info!("the shared log is reached again"),
            _ => {}
        }
        self.update(|status| status.problem = problem);
    }

    /// Shows this server as the writer, unless it has stopped.
    pub(crate) fn announce(&self) {
        self.update(|status| {
            if status.stopped.is_none() && status.role == Role::Standby {
                tracing::info!(term = status.term, "this server is now the writer");
                (status.role, status.writer) = (Role::Writer, Some(self.address.clone()));
            }
        });
    }

    /// Ends this server's part, for the first reason that is given.
    pub(crate) fn stop(&self, cause: &str) {
        self.update(|status| {
            (status.role, status.writer) = (Role::Standby, None);
            status.stopped.get_or_insert_with(|| cause.into());
        });
    }

    /// Returns whether this is the writer, and has written so lately that no standby can have begun to take over.
    pub(crate) fn has_lease(&self) -> bool {
        let current_at = *self.current_at.lock();
        self.is_writer() && env::elapsed(current_at) < self.failover_after
    }

    /// Waits for a write that starts after this call, which shows without any clock that there was no later writer at
    /// the time of the call. Returns `false` if none succeeds.
    pub(crate) fn confirm(&self) -> bool {
        self.is_writer() && self.append(Kind::Heartbeat, &[]).is_ok()
    }

    pub(crate) fn header(&self, kind: Kind, term: u64) -> Header {
        Header {
            kind,
            writer: self.id,
            term,
            address: self.address.clone(),
            patience_ms: self.failover_after.as_millis() as u64,
            archived_epoch: self.archived_epoch.load(Ordering::Relaxed),
            checkpoint_epoch: self.checkpoint_epoch.load(Ordering::Relaxed),
        }
    }

    /// Takes note of an object that has been read.
    pub(crate) fn observe(&self, header: &Header) {
        self.archived_epoch.fetch_max(header.archived_epoch, Ordering::Relaxed);
        self.checkpoint_epoch.fetch_max(header.checkpoint_epoch, Ordering::Relaxed);
        // A writer at this server's own address is an earlier start of it, or this one before it is ready.
        let writer =
            Some(header.address.clone()).filter(|it| header.kind != Kind::Resignation && *it != self.address);
        self.update(|status| (status.term, status.writer) = (header.term, writer));
    }

    /// Starts to write at `position`, which follows this server's own takeover.
    pub(crate) fn take_over(&self, position: Position) {
        *env::lock(&self.tail) = Some(Tail { position, unsettled: None });
    }

    /// Appends an object, with `frame` if it is an epoch. Fails at once while the store has a problem.
    pub(crate) fn append(&self, kind: Kind, frame: &[u8]) -> Result<(), WriteError> {
        let check = || self.problem().map_or(Ok(()), |problem| Err(WriteError::Refused(problem)));
        check()?;
        let mut tail = env::lock(&self.tail);
        check()?;
        let tail = tail.as_mut().ok_or_else(|| WriteError::Refused("this server is a standby".into()))?;
        let (term, upload) = (self.status.borrow().term, transfer_time(frame.len()));
        // Standbys would otherwise take a long upload for silence.
        if upload >= self.failover_after / 2 {
            let patience_ms = (self.failover_after + upload).as_millis() as u64;
            let notice = pack(&Header { patience_ms, ..self.header(Kind::Heartbeat, term) }, &[]);
            tail.unsettled = Some((Kind::Heartbeat, notice, env::now()));
            self.settle(tail).map_err(WriteError::Refused)?;
        }
        tail.unsettled = Some((kind, pack(&self.header(kind, term), frame), env::now()));
        self.settle(tail).map_err(WriteError::Unsettled)
    }

    /// Settles a write that has failed, and writes a heartbeat if one is due. Returns the number of objects since the
    /// last epoch.
    pub(crate) fn keep_alive(&self) -> u64 {
        let index = env::lock(&self.tail).as_mut().map_or(0, |tail| {
            let _ = self.settle(tail);
            tail.position.index
        });
        let current_at = *self.current_at.lock();
        if env::elapsed(current_at) >= self.failover_after / HEARTBEATS {
            let _ = self.append(Kind::Heartbeat, &[]);
        }
        index
    }

    fn settle(&self, tail: &mut Tail) -> Result<(), String> {
        let Some((kind, bytes, sent_at)) = &tail.unsettled else { return Ok(()) };
        match self.store.write(tail.position, bytes) {
            Ok(true) => {
                (tail.position, *self.current_at.lock()) = (tail.position.after(*kind), *sent_at);
                if *kind == Kind::Resignation {
                    self.stop("this server has handed over");
                }
                tail.unsettled = None;
                self.report(None);
            }
            Ok(false) => self.stop("another server has taken over the shared log"),
            Err(error) => self.report(Some(error.to_string())),
        }
        self.problem().filter(|_| tail.unsettled.is_some()).map_or(Ok(()), Err)
    }
}

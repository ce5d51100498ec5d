//! The archiver thread. It uploads each closed log segment, deletes the segments that both the archive and a checkpoint
//! cover, and runs the archive's compaction, retention and erasures.
//!
//! Ingest never waits for the archiver. While the archive is slow or down, the log grows.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use parking_lot::{Mutex, RwLock};

use super::erasing::{Erasing, Round};
use super::machine_status::MachineStatus;
use super::meters::StorageStatus;
use super::request::Request;
use super::retention::Retention;
use super::state::SharedState;
use crate::archive::{Archive, Compactor};
use crate::env::{self, ArchiveError, FileError, fs};
use crate::lsm::Health;
use crate::shared_log::Member;
use crate::wal;

/// How often the archiver polls for work that it is not notified of.
const LOOK: Duration = Duration::from_secs(1);
/// The longest pause before a retry after a failure.
const MAX_BACKOFF: Duration = Duration::from_secs(10);

/// The archiver's status, which other threads read.
#[derive(Default)]
pub(super) struct Progress {
    /// The last epoch that is known to be archived.
    pub(super) epoch: AtomicU64,
    /// The epoch before which this server has deleted the shared log's objects and checkpoints.
    pub(super) shared_floor: AtomicU64,
    log_bytes: AtomicU64,
    problem: Mutex<Option<String>>,
}

impl Progress {
    pub(super) fn status(&self, state: Health) -> StorageStatus {
        StorageStatus {
            archived_epoch: self.epoch.load(Ordering::Relaxed),
            archive_problem: self.problem.lock().clone(),
            log_bytes: self.log_bytes.load(Ordering::Relaxed),
            state,
        }
    }
}

pub(super) struct Archiver {
    pub(super) archive: Archive,
    pub(super) log: PathBuf,
    pub(super) status: Arc<Mutex<MachineStatus>>,
    pub(super) state: SharedState,
    pub(super) retention: Retention,
    pub(super) interval: Duration,
    pub(super) progress: Arc<Progress>,
    /// The lock that readers of raw events share. The archiver deletes or replaces files only under the write lock.
    pub(super) pin: Arc<RwLock<()>>,
    pub(super) requests: Sender<Request>,
    /// The shared log, if there is one. A standby only deletes the segments that the writer has archived.
    pub(super) member: Option<Arc<Member>>,
}

impl Archiver {
    /// Runs until the sender of `rolled`, which signals each closed segment, is dropped.
    pub(super) fn run(self, rolled: &Receiver<()>) {
        let backoff = ExponentialBuilder::new()
            .with_min_delay(LOOK / 4)
            .with_max_delay(MAX_BACKOFF)
            .without_max_times();
        let mut erasing = None;
        let (mut compactor, mut pauses, mut is_closing) = (None, backoff.build(), false);
        loop {
            let outcome = self.work(&mut compactor, is_closing);
            let outcome =
                outcome.and_then(|has_more| Ok((!is_closing && self.erase(&mut erasing)?) || has_more));
            self.report(outcome.as_ref().err());
            let wait = match outcome {
                Ok(true) => Duration::ZERO,
                _ if is_closing => return,
                Ok(false) => LOOK,
                Err(_) => {
                    compactor = None;
                    pauses.next().unwrap_or(MAX_BACKOFF)
                }
            };
            if compactor.is_some() {
                pauses = backoff.build();
            }
            let until = env::now() + wait;
            // While the store is failing, a newly closed segment does not shorten the backoff.
            is_closing = loop {
                match env::receive(rolled, until.saturating_duration_since(env::now())) {
                    Ok(()) if compactor.is_none() => {}
                    outcome => break outcome == Err(RecvTimeoutError::Disconnected),
                }
            };
        }
    }

    /// Does one round of truncation, upload, retention and compaction. Returns whether it uploaded or compacted
    /// anything. `compactor` is `None` at first and after a failure, which makes it check the archive's lineage.
    fn work(&self, compactor: &mut Option<Compactor>, is_closing: bool) -> Result<bool, ArchiveError> {
        let segments = wal::segments(&self.log).map_err(io::Error::from)?;
        let sizes = segments.iter().filter_map(|(_, path)| fs::size(path).ok());
        self.progress.log_bytes.store(sizes.sum(), Ordering::Relaxed);
        if let Some(member) = &self.member {
            let known = member
                .archived_epoch
                .fetch_max(self.progress.epoch.load(Ordering::Relaxed), Ordering::Relaxed);
            if !member.is_writer() {
                self.progress.epoch.store(known, Ordering::Relaxed);
                return self.delete_spent(&segments).map(|()| false);
            }
        }
        let compactor = match compactor {
            Some(compactor) => compactor,
            none => {
                let epoch = self.archive.last_epoch()?;
                check_lineage(&self.archive, epoch, &self.log)?;
                self.progress.epoch.store(epoch, Ordering::Relaxed);
                none.insert(Compactor::new(&self.archive, epoch)?)
            }
        };
        let archived = self.progress.epoch.load(Ordering::Relaxed);
        // No file may be deleted or replaced while a report reads the raw events.
        let unread = || self.pin.try_write();
        self.delete_spent(&segments)?;
        let next = closed(&segments).find(|&(_, last)| last > archived);
        if let Some(((first, path), last)) = next {
            let mut entries = wal::entries(*first, path).map_err(io::Error::from)?;
            entries.retain(|entry| entry.epoch > archived);
            self.archive.append(entries, |file| compactor.add(file))?;
            self.progress.epoch.store(last, Ordering::Relaxed);
        }
        let Some(_alone) = unread().filter(|_| !is_closing) else { return Ok(next.is_some()) };
        if next.is_none() {
            let latest = Arc::clone(&self.state.read().history.latest().snapshot);
            compactor.keep_from(&self.archive, Retention::first_kept(self.retention.raw, &latest))?;
        }
        // Compact between uploads too, or an archive that never catches up would never be compacted.
        Ok(compactor.compact(&self.archive, self.interval * 5)? || next.is_some())
    }

    /// Deletes the segments that both the archive and a checkpoint cover.
    fn delete_spent(&self, segments: &[(u64, PathBuf)]) -> Result<(), ArchiveError> {
        let (archived, sealed) =
            (self.progress.epoch.load(Ordering::Relaxed), self.status.lock().health.checkpoint_epoch);
        let Some(_alone) = self.pin.try_write() else { return Ok(()) };
        // Keep the segment with the archive's last epoch, which `check_lineage` needs to recognize the archive.
        let mut spent = closed(segments).take_while(|&(_, last)| last < archived && last <= sealed);
        Ok(spent.try_for_each(|((_, path), _)| wal::delete(path))?)
    }

    /// Takes the next step of the oldest erasure that has not ended, and returns whether another can follow at once.
    fn erase(&self, erasing: &mut Option<Erasing>) -> Result<bool, ArchiveError> {
        let state = self.state.read();
        let is_writer = self.member.as_ref().is_none_or(|member| member.is_writer());
        let Some(oldest) = state.pending_erasures().first().filter(|_| is_writer) else { return Ok(false) };
        erasing.take_if(|it| it.epoch != oldest.epoch);
        let erasing = erasing.get_or_insert_with(|| Erasing::new(oldest));
        drop(state);
        let health = self.status.lock().health.clone();
        let (archive, archived_epoch) = (&self.archive, self.progress.epoch.load(Ordering::Relaxed));
        erasing.advance(&Round {
            archive,
            archived_epoch,
            log: &self.log,
            shared_floor: self.member.as_ref().map(|_| self.progress.shared_floor.load(Ordering::Relaxed)),
            health,
            pin: &self.pin,
            requests: &self.requests,
        })
    }

    /// Publishes the current problem, and logs a message when the archive starts or stops failing.
    fn report(&self, error: Option<&ArchiveError>) {
        let (archive, problem) = (&self.archive.location, error.map(ToString::to_string));
        let before = std::mem::replace(&mut *self.progress.problem.lock(), problem.clone());
        // A store's error text varies between attempts, so a changed text is logged only for a foreign archive.
        let is_news =
            |error| before.is_none() || (matches!(error, &ArchiveError::Foreign(_)) && before != problem);
        match (&before, error) {
            (_, Some(error)) if is_news(error) => {
                tracing::error!(%archive, %error, "the archive cannot be written; the log is kept until it can");
            }
            (Some(_), None) => tracing::info!(%archive, "the archive no longer fails"),
            _ => {}
        }
    }
}

/// Returns each closed segment, with its last epoch.
fn closed(segments: &[(u64, PathBuf)]) -> impl Iterator<Item = (&(u64, PathBuf), u64)> {
    segments.windows(2).map(|pair| (&pair[0], pair[1].0 - 1))
}

/// Checks that the log continues the archive, whose last epoch is `epoch`: there is no gap between them, and both have
/// the same arrival time for that epoch.
pub(super) fn check_lineage(archive: &Archive, epoch: u64, log: &Path) -> Result<(), ArchiveError> {
    let segments = wal::segments(log).map_err(io::Error::from)?;
    let first = segments.first().map_or(1, |(first, _)| *first);
    if first > epoch + 1 {
        let what =
            format!("epochs {} to {}, which the data folder's log no longer has", epoch + 1, first - 1);
        return Err(ArchiveError::Incomplete(what));
    }
    let arrival_ms = |(first, path): &(u64, PathBuf)| -> Result<_, FileError> {
        Ok(wal::entries(*first, path)?
            .iter()
            .find(|entry| entry.epoch == epoch)
            .map(|entry| entry.arrival_ms))
    };
    let logged = segments.iter().rfind(|(first, _)| *first <= epoch).map(arrival_ms).transpose();
    match logged.map_err(io::Error::from)? {
        _ if epoch == 0 => Ok(()),
        Some(logged @ Some(_)) if logged == archive.arrival_ms(epoch)? => Ok(()),
        _ => Err(foreign()),
    }
}

/// Returns the error for an archive that another data folder has written to.
pub(super) fn foreign() -> ArchiveError {
    ArchiveError::Foreign(
        "it has epochs that this data folder did not write; give each folder an archive of its own, or make a folder from this one with `clicktally rebuild`. Each lacks what only the other has, so send that again".into(),
    )
}

//! Uploads each closed segment of the log, and deletes those that both the archive and a checkpoint have.
//!
//! Nothing waits for it. While the archive is slow or down, the log grows.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, RwLock};
use std::time::Duration;
use std::{fs, io};

use crossbeam_channel::{Receiver, RecvTimeoutError};

use super::books::SharedBooks;
use super::meters::StorageStatus;
use super::retention::Retention;
use crate::archive::{Archive, ArchiveError, Tidier};
use crate::files::FileError;
use crate::health::Health;
use crate::log;
use crate::store::lock;

/// How often it looks for work that nobody tells it of, and the longest that it waits after a failure.
const LOOK: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(10);

/// What others can see of it.
#[derive(Default)]
pub(super) struct Progress {
    /// The last epoch that is known to be archived.
    pub(super) epoch: AtomicU64,
    log_bytes: AtomicU64,
    problem: Mutex<Option<String>>,
}

impl Progress {
    pub(super) fn status(&self, state: Health) -> StorageStatus {
        StorageStatus {
            archived_epoch: self.epoch.load(Ordering::Relaxed),
            archive_problem: lock(&self.problem).clone(),
            log_bytes: self.log_bytes.load(Ordering::Relaxed),
            state,
        }
    }
}

pub(super) struct Archiver {
    pub(super) archive: Archive,
    pub(super) log: PathBuf,
    pub(super) health: Arc<Mutex<Health>>,
    pub(super) books: SharedBooks,
    pub(super) retention: Retention,
    pub(super) interval: Duration,
    pub(super) progress: Arc<Progress>,
    pub(super) pin: Arc<RwLock<()>>,
}

impl Archiver {
    /// Runs until `rolled`, which tells of each closed segment, is dropped.
    pub(super) fn run(self, rolled: &Receiver<()>) {
        let (mut tidier, mut backoff, mut is_closing) = (None, LOOK / 8, false);
        loop {
            let outcome = self.work(&mut tidier, is_closing);
            self.report(outcome.as_ref().err());
            let wait = match outcome {
                Ok(true) => Duration::ZERO,
                _ if is_closing => return,
                Ok(false) => LOOK,
                Err(_) => {
                    (tidier, backoff) = (None, MAX_BACKOFF.min(backoff * 2));
                    backoff
                }
            };
            backoff = if tidier.is_some() { LOOK / 8 } else { backoff };
            let until = std::time::Instant::now() + wait;
            // A closed segment is no reason to try a failing store again sooner.
            is_closing = loop {
                match rolled.recv_deadline(until) {
                    Ok(()) if tidier.is_none() => {}
                    outcome => break outcome == Err(RecvTimeoutError::Disconnected),
                }
            };
        }
    }

    /// Does the next thing, and says whether there was one.
    fn work(&self, tidier: &mut Option<Tidier>, is_closing: bool) -> Result<bool, ArchiveError> {
        let segments = log::segments(&self.log).map_err(io::Error::from)?;
        let sizes = segments.iter().filter_map(|(_, path)| Some(path.metadata().ok()?.len()));
        self.progress.log_bytes.store(sizes.sum(), Ordering::Relaxed);
        let tidier = match tidier {
            Some(tidier) => tidier,
            none => {
                let epoch = self.archive.last_epoch()?;
                check_lineage(&self.archive, epoch, &self.log)?;
                self.progress.epoch.store(epoch, Ordering::Relaxed);
                none.insert(Tidier::new(&self.archive, epoch)?)
            }
        };
        let archived = self.progress.epoch.load(Ordering::Relaxed);
        let sealed = lock(&self.health).checkpoint_epoch;
        // Nothing is deleted or replaced under a report that reads it.
        let unread = || self.pin.try_write().ok();
        let closed = || segments.windows(2).map(|pair| (&pair[0], pair[1].0 - 1));
        if let Some(_alone) = unread() {
            // The archive's last epoch stays, to tell by it that the archive is this folder's.
            let mut spent = closed().take_while(|&(_, last)| last < archived && last <= sealed);
            spent.try_for_each(|((_, path), _)| fs::remove_file(path))?;
        }
        let next = closed().find(|&(_, last)| last > archived);
        if let Some(((first, path), last)) = next {
            let mut entries = log::entries(*first, path).map_err(io::Error::from)?;
            entries.retain(|entry| entry.epoch > archived);
            self.archive.append(entries, tidier)?;
            self.progress.epoch.store(last, Ordering::Relaxed);
        }
        let Some(_alone) = unread().filter(|_| !is_closing) else { return Ok(next.is_some()) };
        if next.is_none() {
            let latest = Arc::clone(&self.books.read().history.latest().snapshot);
            tidier.keep_from(&self.archive, Retention::first_kept(self.retention.raw, &latest))?;
        }
        // Between uploads too, or an archive that never catches up would never be compacted.
        Ok(tidier.compact(&self.archive, self.interval * 5)? || next.is_some())
    }

    fn report(&self, error: Option<&ArchiveError>) {
        let (archive, problem) = (&self.archive.location, error.map(ToString::to_string));
        let before = std::mem::replace(&mut *lock(&self.progress.problem), problem.clone());
        // A store's own errors differ from one try to the next.
        let is_news =
            |error| before.is_none() || (matches!(error, &ArchiveError::Foreign(_)) && before != problem);
        match (&before, error) {
            (_, Some(error)) if is_news(error) => {
                tracing::error!(%archive, %error, "the archive cannot be written; the log is kept until it can");
            }
            (Some(_), None) => tracing::info!(%archive, "the archive is written again"),
            _ => {}
        }
    }
}

/// Checks that the log goes on from an archive whose last epoch is `epoch`.
pub(super) fn check_lineage(archive: &Archive, epoch: u64, log: &Path) -> Result<(), ArchiveError> {
    let segments = log::segments(log).map_err(io::Error::from)?;
    let first = segments.first().map_or(1, |(first, _)| *first);
    if first > epoch + 1 {
        let what =
            format!("epochs {} to {}, which the data folder's log no longer has", epoch + 1, first - 1);
        return Err(ArchiveError::Incomplete(what));
    }
    let arrival_ms = |(first, path): &(u64, PathBuf)| -> Result<_, FileError> {
        Ok(log::entries(*first, path)?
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

pub(super) fn foreign() -> ArchiveError {
    ArchiveError::Foreign(
        "it has epochs that this data folder did not write; give each folder an archive of its own, or make a folder from this one with `clicktally rebuild`. Each lacks what only the other has, so send that again".into(),
    )
}

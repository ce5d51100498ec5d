//! The thread that uploads the writer's checkpoints to the shared log's store, and trims the log behind them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use crossbeam_channel::Sender;
use parking_lot::Mutex;

use super::archiver::Progress;
use super::machine_status::MachineStatus;
use super::request::Request;
use super::state::SharedState;
use crate::cluster::SealedState;
use crate::env::fs::{self, File, Mode};
use crate::env::{self};
use crate::shared_log::{Member, SharedLogError, Uploader};

/// How often the thread looks for work.
const LOOK: Duration = Duration::from_millis(250);
/// The pause after a failure.
const RETRY: Duration = Duration::from_secs(2);
/// A checkpoint is uploaded once in this many archive intervals.
const INTERVALS: u32 = 5;

pub(super) struct Publisher {
    pub(super) member: Arc<Member>,
    pub(super) folder: PathBuf,
    pub(super) sealed: SealedState,
    pub(super) state: SharedState,
    pub(super) status: Arc<Mutex<MachineStatus>>,
    pub(super) progress: Arc<Progress>,
    pub(super) requests: Sender<Request>,
    pub(super) archive_interval: Duration,
}

impl Publisher {
    /// Runs until the member stops.
    pub(super) fn run(self) {
        if !self.wait_until(|| self.member.is_writer()) {
            return;
        }
        let term = self.member.status.borrow().term;
        let (mut uploader, mut published, mut due) = (Uploader::new(term), term - 1, env::now());
        // A takeover uploads every file anew, which can wait if the store has a checkpoint.
        if self.member.checkpoint_epoch.load(Ordering::Relaxed) > 0 {
            due += self.archive_interval * INTERVALS;
        }
        let latest = || self.state.read().history.latest().snapshot.epoch;
        let is_erasing = || {
            let floor = self.progress.shared_floor.load(Ordering::Relaxed);
            self.state.read().pending_erasures().iter().any(|it| it.epoch > floor)
        };
        while self.wait_until(|| (env::now() >= due || is_erasing()) && latest() > published) {
            let wanted = latest();
            self.status.lock().wanted_checkpoint = wanted;
            if !self.wait_until(|| self.status.lock().health.checkpoint_epoch >= wanted) {
                return;
            }
            let outcome = self.publish(&mut uploader, &mut published);
            let problem = outcome.as_ref().err().map(ToString::to_string);
            if let (Some(error), None) = (&problem, &self.member.status.borrow().checkpoint_problem) {
                tracing::error!(
                    error,
                    "a checkpoint cannot be uploaded, so the shared log grows; this is tried again"
                );
            }
            self.member.update(|status| status.checkpoint_problem = problem);
            match outcome {
                Ok(()) => due = env::now() + self.archive_interval * INTERVALS,
                Err(_) => env::sleep(RETRY),
            }
        }
    }

    /// Returns `false` if the member stops before `holds` returns true.
    fn wait_until(&self, holds: impl Fn() -> bool) -> bool {
        while self.member.status.borrow().stopped.is_none() {
            if holds() {
                return true;
            }
            env::sleep(LOOK);
        }
        false
    }

    fn publish(&self, uploader: &mut Uploader, published: &mut u64) -> Result<(), SharedLogError> {
        let (store, billing) = (&self.member.store, self.folder.join("billing"));
        uploader.begin();
        let mut put = |path: &Path, size_bytes, reader: &mut dyn std::io::Read| {
            // A compaction writes the checkpoint file again under its name. The other files never change their bytes.
            let is_fixed = path.extension().is_none_or(|it| it != "checkpoint");
            uploader.add(
                store,
                (path.strip_prefix(&self.folder).unwrap_or(path), size_bytes),
                is_fixed,
                reader,
            )
        };
        let epoch = self.sealed.copy_checkpoint(&self.folder, &mut put)?;
        // These files are at least as long as the checkpoint says, and a replay writes whatever follows again.
        for path in if fs::exists(&billing) { fs::list(&billing)? } else { Vec::new() } {
            put(&path, fs::size(&path)?, &mut File::open(&path, Mode::Read)?.reader(0))?;
        }
        // A server that starts from the checkpoint reads the raw events before it from the archive.
        let _ = env::send(&self.requests, Request::Roll);
        if !self
            .wait_until(|| self.progress.epoch.load(Ordering::Relaxed) >= epoch && self.member.has_lease())
        {
            return Ok(());
        }
        let floor = uploader.commit(store, epoch)?;
        self.member.checkpoint_epoch.fetch_max(epoch, Ordering::Relaxed);
        let terms = BTreeSet::from_iter(self.state.read().incarnations.iter().map(|(first, _)| *first));
        store.trim(floor, &terms)?;
        self.progress.shared_floor.store(floor, Ordering::Relaxed);
        *published = epoch;
        Ok(())
    }
}

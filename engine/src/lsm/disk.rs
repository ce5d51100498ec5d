//! Opens a folder of sealed state, and runs the background threads that write seals and compact SSTables.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;
use std::time::Duration;
use std::{fs, io};

use crossbeam_channel::bounded;
use parking_lot::Mutex;

use super::checkpoint::{Checkpoint, Stamp};
use super::merge;
use super::seal::Seal;
use super::shared::Shared;
use super::sstable::SsTable;
use super::table_set::TableSet;
use crate::env::{FileError, MemoryBudget, create_folder, numbered, sync_folder};

/// The delay before a failed seal is retried. A failed compaction waits up to 30 times as long.
const RETRY: Duration = Duration::from_secs(1);

/// An open folder of sealed state: SSTables and their checkpoints. Dropping it stops and joins its threads.
pub struct Disk {
    pub(crate) shared: Arc<Shared>,
    merger: Option<JoinHandle<()>>,
    sealer: Option<JoinHandle<()>>,
}

impl Disk {
    /// Opens a folder at its latest checkpoint, and creates the folder if it is missing.
    pub fn open(folder: &Path, budget: MemoryBudget) -> Result<Self, FileError> {
        Self::open_at(folder, budget, Self::stamps(folder)?.pop())
    }

    /// Returns the stamps of the checkpoints in a folder, oldest first. Creates the folder if it is missing.
    pub(crate) fn stamps(folder: &Path) -> Result<Vec<Stamp>, FileError> {
        create_folder(folder)?;
        numbered(folder, Checkpoint::EXTENSION)?
            .iter()
            .map(|(_, path)| Ok(Checkpoint::read(path)?.stamp))
            .collect()
    }

    /// Opens a folder at the checkpoint `stamp`, or with empty state if that is `None`. Deletes every other checkpoint,
    /// and every SSTable that the chosen checkpoint does not list.
    pub(crate) fn open_at(
        folder: &Path,
        budget: MemoryBudget,
        stamp: Option<Stamp>,
    ) -> Result<Self, FileError> {
        let checkpoint = stamp.map(|stamp| Checkpoint::read(&Checkpoint::path(folder, stamp.epoch)));
        let checkpoint = checkpoint.transpose()?.unwrap_or_default();
        let (epoch, named) =
            (checkpoint.stamp.epoch, checkpoint.sstables.iter().map(|it| it.1).collect::<HashSet<_>>());
        let disk = Self::start(folder, budget, true, checkpoint)?;
        let others =
            numbered(folder, Checkpoint::EXTENSION)?.into_iter().filter(|(other, _)| *other != epoch);
        others.into_iter().try_for_each(|(_, path)| fs::remove_file(&path).map_err(FileError::at(&path)))?;
        sync_folder(folder).map_err(FileError::at(folder))?;
        disk.shared
            .delete(numbered(folder, "layer")?.into_iter().map(|it| it.0).filter(|it| !named.contains(it)));
        disk.with_merger()
    }

    /// Uses an empty folder for state that need not outlive the process. Nothing is synced, and no checkpoint file is
    /// written.
    pub fn scratch(folder: &Path, budget: MemoryBudget) -> Result<Self, FileError> {
        Self::start(folder, budget, false, Checkpoint::default())?.with_merger()
    }

    fn start(
        folder: &Path,
        budget: MemoryBudget,
        is_durable: bool,
        checkpoint: Checkpoint,
    ) -> Result<Self, FileError> {
        // Every SSTable is held open, so raise the limit on open files. A failure is ignored here: if the limit is too
        // low, a later open fails and reports it.
        let _ = rlimit::increase_nofile_limit(u64::MAX);
        let mut tables = TableSet::default();
        (tables.kept, tables.stamp) = (checkpoint.kept, checkpoint.stamp);
        for &(partition, number) in &checkpoint.sstables {
            tables.partitions.entry(partition).or_default().push(Arc::new(SsTable::open(folder, number)?));
        }
        tables.load_filters(budget.filters())?;
        let shared = Shared {
            folder: folder.to_owned(),
            budget,
            is_durable,

            next_number: checkpoint.sstables.iter().map(|(_, number)| number + 1).max().unwrap_or(1).into(),
            checkpoints: Mutex::new((checkpoint, Checkpoint::default())),
            tables: Mutex::new(Arc::new(tables)),
            failures: Mutex::default(),
            is_closing: false.into(),
            wake_merger: bounded(0).0,
        };
        Ok(Self { shared: Arc::new(shared), merger: None, sealer: None })
    }

    /// Starts the compaction thread, which sleeps while nothing is due and is woken by each commit.
    fn with_merger(mut self) -> Result<Self, FileError> {
        let (wake, woken) = bounded(1);
        Arc::get_mut(&mut self.shared).expect("no thread has started").wake_merger = wake;
        let shared = Arc::clone(&self.shared);
        let merger = crate::env::spawn("merger", move || {
            while !shared.is_closing.load(Ordering::Relaxed) {
                match shared.report(1, merge::merge_some(&shared, &[], u64::MAX)) {
                    Some(true) => {}
                    Some(false) => _ = woken.recv(),
                    None => _ = woken.recv_timeout(RETRY * 30),
                }
            }
        });
        self.merger = Some(merger.map_err(FileError::at(&self.shared.folder))?);
        Ok(self)
    }

    /// Returns the state that the latest checkpoint holds besides its SSTables, or no bytes if there is no checkpoint.
    pub(crate) fn rest(&self) -> Vec<u8> {
        self.shared.checkpoints.lock().0.rest.clone()
    }

    /// Waits for the previous seal to commit, then writes `seal` on a background thread. The thread retries until it
    /// succeeds or the `Disk` is dropped.
    pub(crate) fn seal(&mut self, seal: Arc<Seal>) -> io::Result<()> {
        self.sealer.take().map(JoinHandle::join);
        let shared = Arc::clone(&self.shared);
        let sealer = crate::env::spawn("sealer", move || {
            while shared.report(0, seal.write(&shared)).is_none()
                && !shared.is_closing.load(Ordering::Relaxed)
            {
                std::thread::sleep(RETRY);
            }
        });
        self.sealer = Some(sealer?);
        Ok(())
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        self.shared.is_closing.store(true, Ordering::Relaxed);
        let _ = self.shared.wake_merger.try_send(());
        [self.sealer.take(), self.merger.take()].into_iter().flatten().for_each(|thread| drop(thread.join()));
    }
}

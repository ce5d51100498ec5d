//! Opens a folder of sealed state, and runs the threads that seal and merge it.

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

/// How long a thread waits before it tries again what the disk refused.
const RETRY: Duration = Duration::from_secs(1);

/// A folder of sealed state. Dropping it ends its threads.
pub struct Disk {
    pub(crate) shared: Arc<Shared>,
    merger: Option<JoinHandle<()>>,
    sealer: Option<JoinHandle<()>>,
}

impl Disk {
    /// Opens a folder at its latest checkpoint, creating it if need be.
    pub fn open(folder: &Path, budget: MemoryBudget) -> Result<Self, FileError> {
        Self::open_at(folder, budget, Self::stamps(folder)?.pop())
    }

    /// The checkpoints in a folder, oldest first.
    pub(crate) fn stamps(folder: &Path) -> Result<Vec<Stamp>, FileError> {
        create_folder(folder)?;
        numbered(folder, Checkpoint::EXTENSION)?
            .iter()
            .map(|(_, path)| Ok(Checkpoint::read(path)?.stamp))
            .collect()
    }

    /// Opens a folder at one of its checkpoints, or at none, and deletes all that this does not name.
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

    /// Uses an empty folder for state that need not outlive the process.
    pub fn scratch(folder: &Path, budget: MemoryBudget) -> Result<Self, FileError> {
        Self::start(folder, budget, false, Checkpoint::default())?.with_merger()
    }

    fn start(
        folder: &Path,
        budget: MemoryBudget,
        is_durable: bool,
        checkpoint: Checkpoint,
    ) -> Result<Self, FileError> {
        // Every layer is held open. If this fails, so may an open, and say why.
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

    /// What the checkpoint has beside its layers; nothing if there is none.
    pub(crate) fn rest(&self) -> Vec<u8> {
        self.shared.checkpoints.lock().0.rest.clone()
    }

    /// Starts to write a seal, once the one before is committed. It is tried until it succeeds.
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

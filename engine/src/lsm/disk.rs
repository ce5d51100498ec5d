//! Opens a folder of sealed state, and runs the background threads that write seals and compact SSTables.

use std::collections::HashSet;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use crossbeam_channel::bounded;
use parking_lot::Mutex;

use super::checkpoint::{Checkpoint, Stamp};
use super::merge;
use super::seal::Seal;
use super::shared::{Committed, QUIET, Shared, Task};
use super::sstable::SsTable;
use super::table_set::TableSet;
use crate::env::{self, FileError, MemoryBudget, Thread, create_folder, fs, numbered};

/// The delay before a failed seal is retried. A failed compaction waits up to 30 times as long.
const RETRY: Duration = Duration::from_secs(1);

/// An open folder of sealed state: SSTables and their checkpoints. Dropping it stops and joins its threads.
pub struct Disk {
    pub(crate) shared: Arc<Shared>,
    merger: Option<Thread>,
    sealer: Option<Thread>,
}

impl Disk {
    /// Opens a folder at its latest checkpoint, and creates the folder if it is missing.
    pub fn open(folder: &Path, budget: MemoryBudget) -> Result<Self, FileError> {
        Self::open_at(folder, budget, Self::stamps(folder)?.pop())
    }

    /// Returns the stamps of the checkpoints in a folder, oldest first. Creates the folder if it is missing.
    pub(crate) fn stamps(folder: &Path) -> Result<Vec<Stamp>, FileError> {
        create_folder(folder)?;
        Ok(Checkpoint::all(folder)?.into_iter().map(|(_, checkpoint)| checkpoint.stamp).collect())
    }

    /// Opens a folder at the checkpoint `stamp`, or with empty state if that is `None`. Deletes every other checkpoint,
    /// and every SSTable that the chosen checkpoint does not list.
    pub(crate) fn open_at(
        folder: &Path,
        budget: MemoryBudget,
        stamp: Option<Stamp>,
    ) -> Result<Self, FileError> {
        // Without a stamp the checkpoints are not read, because they may be damaged.
        let all = if stamp.is_some() { Checkpoint::all(folder)? } else { Vec::new() };
        let (path, checkpoint) = all.into_iter().rfind(|(_, it)| Some(it.stamp) == stamp).unwrap_or_default();
        if path.extension().is_some_and(|it| it == Checkpoint::STAGED) {
            checkpoint.write(folder)?;
        }
        let (epoch, named) =
            (checkpoint.stamp.epoch, checkpoint.sstables.iter().map(|it| it.1).collect::<HashSet<_>>());
        let disk = Self::start(folder, budget, true, checkpoint)?;
        let others =
            numbered(folder, Checkpoint::EXTENSION)?.into_iter().filter(|(other, _)| *other != epoch);
        others
            .chain(numbered(folder, Checkpoint::STAGED)?)
            .try_for_each(|(_, path)| fs::remove(&path).map_err(FileError::at(&path)))?;
        // The choice of checkpoint must be durable before the other checkpoints' SSTables are deleted.
        fs::sync_folder(folder).map_err(FileError::at(folder))?;
        let unnamed = numbered(folder, "layer")?.into_iter().filter(|(number, _)| !named.contains(number));
        // If a deletion fails, the next start tries again.
        unnamed.for_each(|(_, path)| drop(fs::remove(&path)));
        disk.with_merger()
    }

    /// Verifies every checkpoint in a folder, and the SSTables of the latest. Passes each file's outcome to `report`, and
    /// returns the latest checkpoint's stamp and its [`Self::rest`].
    pub(crate) fn verify(
        folder: &Path,
        report: &mut impl FnMut(Result<(), FileError>),
    ) -> Result<Option<(Stamp, Vec<u8>)>, FileError> {
        let mut latest = None;
        for (_, path) in numbered(folder, Checkpoint::EXTENSION)? {
            report(Checkpoint::read(&path).map(|checkpoint| latest = Some(checkpoint)));
        }
        for (_, number) in latest.iter().flat_map(|checkpoint| &checkpoint.sstables) {
            report(SsTable::open(folder, *number).and_then(|sstable| sstable.verify()));
        }
        Ok(latest.map(|checkpoint| (checkpoint.stamp, checkpoint.rest)))
    }

    /// Deletes the checkpoints and then the SSTables of a folder that is not open.
    pub(crate) fn delete(folder: &Path) -> Result<(), FileError> {
        for extension in [Checkpoint::STAGED, Checkpoint::EXTENSION, "layer"] {
            numbered(folder, extension)?
                .iter()
                .try_for_each(|(_, path)| fs::remove(path).map_err(FileError::at(path)))?;
        }
        Ok(())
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
        let mut tables = TableSet::default();
        (tables.kept, tables.stamp) = (checkpoint.kept, checkpoint.stamp);
        for &(partition, number) in &checkpoint.sstables {
            let share = checkpoint.shares.get(&number).map(|share| (partition, *share));
            let sstable = SsTable { share, ..SsTable::open(folder, number)? };
            tables.partitions.entry(partition).or_default().push(Arc::new(sstable));
        }
        tables.load_filters(&TableSet::default(), budget)?;
        let shared = Shared {
            folder: folder.to_owned(),
            budget,
            is_durable,

            next_number: numbered(folder, "layer")?.last().map_or(1, |(number, _)| number + 1).into(),
            committed: Mutex::new(Committed {
                current: checkpoint,
                previous: Checkpoint::default(),
                sstables: tables
                    .partitions
                    .values()
                    .flatten()
                    .map(|it| (it.number, Arc::clone(it)))
                    .collect(),
            }),
            tables: Mutex::new(Arc::new(tables)),
            failures: Mutex::default(),
            compacting: Mutex::default(),
            stale_through: Mutex::default(),
            sealed_at: Mutex::new(env::now()),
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
        let merger = env::spawn("merger", move || {
            while !shared.is_closing.load(Ordering::Relaxed) {
                let wait = if shared.is_quiet() { Duration::MAX } else { QUIET };
                let compacting = env::lock(&shared.compacting);
                let outcome = merge::merge_some(&shared, &[], u64::MAX);
                drop(compacting);
                match shared.report(Task::Compaction, outcome) {
                    Some(true) => {}
                    Some(false) => _ = env::receive(&woken, wait),
                    None => _ = env::receive(&woken, RETRY * 30),
                }
            }
        });
        self.merger = Some(merger.map_err(FileError::at(&self.shared.folder))?);
        Ok(self)
    }

    /// Returns the state that the latest checkpoint holds besides its SSTables, or no bytes if there is no checkpoint.
    pub(crate) fn rest(&self) -> Vec<u8> {
        env::lock(&self.shared.committed).current.rest.clone()
    }

    /// Waits for the previous seal to commit, then writes `seal` on a background thread. The thread retries until it
    /// succeeds or the `Disk` is dropped.
    pub(crate) fn seal(&mut self, seal: Arc<Seal>) -> io::Result<()> {
        self.sealer.take().into_iter().for_each(Thread::join);
        let shared = Arc::clone(&self.shared);
        let sealer = env::spawn("sealer", move || {
            while shared.report(Task::Seal, seal.write(&shared)).is_none()
                && !shared.is_closing.load(Ordering::Relaxed)
            {
                env::sleep(RETRY);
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
        [self.sealer.take(), self.merger.take()].into_iter().flatten().for_each(Thread::join);
    }
}

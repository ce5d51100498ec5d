//! The state that the readers, the sealing thread and the compaction thread of a folder of SSTables share, and the
//! commit through which both threads change it.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::{fs, io};

use clicktally_dataflow::Partition;
use crossbeam_channel::Sender;
use parking_lot::Mutex;

use super::checkpoint::Checkpoint;
use super::sstable::SsTable;
use super::table_set::TableSet;
use super::writer::SsTableWriter;
use crate::env::{FileError, MemoryBudget};

pub(crate) struct Shared {
    pub(super) folder: PathBuf,
    pub(crate) budget: MemoryBudget,
    pub(super) is_durable: bool,
    /// The latest checkpoint and, in a cluster, the previous one, which is kept because another process may not have
    /// finished the latest. The lock is held throughout a commit, which serializes commits.
    pub(super) checkpoints: Mutex<(Checkpoint, Checkpoint)>,
    pub(super) tables: Mutex<Arc<TableSet>>,

    /// The file number for the next SSTable.
    pub(super) next_number: AtomicU64,
    /// The errors from the last seal (index 0) and the last compaction (index 1), if they failed.
    pub(super) failures: Mutex<[Option<String>; 2]>,
    pub(super) is_closing: AtomicBool,
    pub(super) wake_merger: Sender<()>,
}

impl Shared {
    pub(crate) fn tables(&self) -> Arc<TableSet> {
        Arc::clone(&self.tables.lock())
    }

    /// Returns the error from the last attempt to seal, if it failed.
    pub(crate) fn failure(&self) -> Option<String> {
        self.failures.lock()[0].clone()
    }

    /// Returns the error from the last attempt to seal, or else the one from the last compaction, if either failed.
    pub(crate) fn problem(&self) -> Option<String> {
        self.failures.lock().iter().flatten().next().cloned()
    }

    /// Records the outcome of a seal (`thread` 0) or a compaction (`thread` 1), and returns its value if it succeeded.
    /// Only the first of consecutive failures is logged.
    pub(super) fn report<T>(&self, thread: usize, outcome: io::Result<T>) -> Option<T> {
        let failure = outcome.as_ref().err().map(ToString::to_string);
        if let (None, Some(error)) =
            (std::mem::replace(&mut self.failures.lock()[thread], failure.clone()), failure)
        {
            tracing::error!(error, "the sealed state cannot be written; this is tried again");
        }
        outcome.ok()
    }

    pub(super) fn create(&self, partition: Partition, entries: u64) -> Result<SsTableWriter, FileError> {
        let number = self.next_number.fetch_add(1, Ordering::Relaxed);
        SsTableWriter::create(&self.folder, number, partition, entries, self.is_durable)
    }

    /// Applies `change` to the table set, writes the checkpoint, publishes the new set to readers, and deletes the
    /// files that no checkpoint needs.
    ///
    /// A seal passes the new checkpoint's `rest`, and a compaction passes `None` to keep the current one. `added` has
    /// the new SSTables, which are deleted if the checkpoint was not written.
    pub(super) fn commit(
        &self,
        rest: Option<&[u8]>,
        added: &[Arc<SsTable>],
        change: impl FnOnce(&mut TableSet),
    ) -> io::Result<()> {
        let (current, previous) = &mut *self.checkpoints.lock();
        let mut tables = TableSet::clone(&self.tables());
        change(&mut tables);
        let (stamp, rest) = (tables.stamp, rest.unwrap_or(&current.rest));
        let sstables =
            tables.partitions.iter().flat_map(|(at, sstables)| sstables.iter().map(|it| (*at, it.number)));
        let next = Checkpoint { stamp, sstables: sstables.collect(), kept: tables.kept, rest: rest.to_vec() };
        let written = tables.load_filters(self.budget.filters());
        if let Err(error) =
            written.and_then(|()| if self.is_durable { next.write(&self.folder) } else { Ok(()) })
        {
            // The checkpoint may have been renamed into place despite the error, and then its SSTables must stay.
            let found = Checkpoint::read(&Checkpoint::path(&self.folder, stamp.epoch));
            if !found.is_ok_and(|found| found.sstables == next.sstables) {
                self.delete(added.iter().map(|sstable| sstable.number));
            }
            return Err(error.into());
        }
        let mut old = std::mem::replace(current, next);
        *self.tables.lock() = Arc::new(tables);
        let _ = self.wake_merger.try_send(());
        if old.stamp != stamp {
            if stamp.processes > 1 {
                std::mem::swap(&mut old, previous);
            }
            let _ = fs::remove_file(Checkpoint::path(&self.folder, old.stamp.epoch));
        }
        let named: HashSet<_> = current.sstables.iter().chain(&previous.sstables).collect();
        self.delete(old.sstables.iter().filter(|it| !named.contains(it)).map(|(_, number)| *number));
        Ok(())
    }

    /// Deletes the SSTables with these numbers. Errors are ignored, because the next start deletes any that remain.
    pub(super) fn delete(&self, sstables: impl Iterator<Item = u64>) {
        sstables.for_each(|number| drop(fs::remove_file(SsTable::path(&self.folder, number))));
    }
}

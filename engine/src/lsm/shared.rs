//! The state that the readers, the sealing thread and the compaction thread of a folder of SSTables share, and the
//! commit through which both threads change it.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use clicktally_dataflow::Partition;
use crossbeam_channel::Sender;
use parking_lot::Mutex;

use super::checkpoint::Checkpoint;
use super::sstable::SsTable;
use super::table_set::TableSet;
use super::writer::{Plan, SsTableWriter};
use crate::env::{self, FileError, MemoryBudget, fs};

/// While seals follow each other faster than this, ingest needs the CPU more than compression does.
pub(super) const QUIET: Duration = Duration::from_secs(3);

/// What is on the disk.
#[derive(Default)]
pub(super) struct Committed {
    pub(super) current: Checkpoint,
    /// In a cluster, the checkpoint before, which is kept because another process may not have finished the latest.
    pub(super) previous: Checkpoint,
    /// The SSTables that either checkpoint or the table set has, by their numbers.
    pub(super) sstables: BTreeMap<u64, Arc<SsTable>>,
}

/// A job of a background thread.
#[derive(Clone, Copy)]
pub(super) enum Task {
    Seal,
    Compaction,
}

pub(crate) struct Shared {
    pub(super) folder: PathBuf,
    pub(crate) budget: MemoryBudget,
    pub(super) is_durable: bool,
    /// This lock is held throughout a commit, which serializes commits.
    pub(super) committed: Mutex<Committed>,
    pub(super) tables: Mutex<Arc<TableSet>>,

    /// The file number for the next SSTable.
    pub(super) next_number: AtomicU64,
    /// The error from the last attempt at each [`Task`], if it failed.
    pub(super) failures: Mutex<[Option<String>; 2]>,
    /// This lock is held throughout a compaction, so that an erasure does not replace an SSTable under it.
    pub(super) compacting: Mutex<()>,
    /// The last checkpoint's epoch and the last SSTable's number from before an erasure, until the stale files are gone.
    pub(super) stale_through: Mutex<Option<(u64, u64)>>,
    /// When the latest seal started or ended.
    pub(super) sealed_at: Mutex<Instant>,
    pub(super) is_closing: AtomicBool,
    pub(super) wake_merger: Sender<()>,
}

impl Shared {
    pub(crate) fn tables(&self) -> Arc<TableSet> {
        Arc::clone(&self.tables.lock())
    }

    pub(super) fn is_quiet(&self) -> bool {
        let sealed_at = *self.sealed_at.lock();
        env::elapsed(sealed_at) >= QUIET
    }

    /// Returns the error from the last attempt to seal, if it failed.
    pub(crate) fn failure(&self) -> Option<String> {
        self.failures.lock()[Task::Seal as usize].clone()
    }

    /// Returns the error from the last attempt to seal, or else the one from the last compaction, if either failed.
    pub(crate) fn problem(&self) -> Option<String> {
        self.failures.lock().iter().flatten().next().cloned()
    }

    /// Records the outcome of a task, and returns its value if it succeeded.
    /// Only the first of consecutive failures is logged.
    pub(super) fn report<T>(&self, task: Task, outcome: io::Result<T>) -> Option<T> {
        let failure = outcome.as_ref().err().map(ToString::to_string);
        if let (None, Some(error)) =
            (std::mem::replace(&mut self.failures.lock()[task as usize], failure.clone()), failure)
        {
            tracing::error!(error, "the sealed state cannot be written; this is tried again");
        }
        outcome.ok()
    }

    pub(super) fn create(&self, partition: Partition, plan: Plan) -> Result<SsTableWriter, FileError> {
        let number = self.next_number.fetch_add(1, Ordering::Relaxed);
        SsTableWriter::create(&self.folder, number, partition, plan, self.is_durable)
    }

    /// Applies `change` to the table set, writes the checkpoint, publishes the new set to readers, and deletes the
    /// files that no checkpoint needs.
    ///
    /// A seal passes the new checkpoint's `rest`, and a compaction passes `None` to keep the current one. `added` has
    /// the new SSTables, which are deleted if the commit fails.
    ///
    /// State that is sealed in the middle of an epoch gets a new stamp for the epoch of the current checkpoint. Until
    /// the next epoch is sealed, no checkpoint is then written, and a restart goes back to the current one.
    pub(super) fn commit(
        &self,
        rest: Option<&[u8]>,
        added: &[Arc<SsTable>],
        change: impl FnOnce(&mut TableSet),
    ) -> io::Result<()> {
        let Committed { current, previous, sstables } = &mut *env::lock(&self.committed);
        let mut tables = TableSet::clone(&self.tables());
        change(&mut tables);
        let (stamp, rest) = (tables.stamp, rest.unwrap_or(&current.rest).to_vec());
        let live: Vec<_> =
            tables.partitions.iter().flat_map(|(at, all)| all.iter().map(|it| (*at, it.number))).collect();
        let is_checkpoint = stamp == current.stamp || stamp.epoch != current.stamp.epoch;
        let shares =
            tables.partitions.values().flatten().filter_map(|it| Some((it.number, it.share?.1))).collect();
        let next = is_checkpoint.then(|| Checkpoint {
            stamp,
            sstables: live.clone(),
            shares,
            kept: tables.kept,
            rest,
        });
        let write =
            |()| next.iter().filter(|_| self.is_durable).try_for_each(|next| next.write(&self.folder));
        let written = tables.load_filters(&self.tables(), self.budget).and_then(write);
        written.inspect_err(|_| added.iter().for_each(|sstable| sstable.file.mark_obsolete()))?;

        *self.tables.lock() = Arc::new(tables);
        let _ = self.wake_merger.try_send(());
        if let Some(mut old) =
            next.map(|next| std::mem::replace(current, next)).filter(|old| old.stamp != stamp)
        {
            if stamp.processes > 1 {
                std::mem::swap(&mut old, previous);
            }
            // If this fails, the next start deletes the file.
            let _ = fs::remove(&Checkpoint::path(&self.folder, old.stamp.epoch));
        }
        sstables.extend(added.iter().map(|sstable| (sstable.number, Arc::clone(sstable))));
        let needed = current.sstables.iter().chain(&previous.sstables).chain(&live).map(|(_, number)| number);
        let needed: HashSet<_> = needed.collect();
        sstables
            .extract_if(.., |number, _| !needed.contains(number))
            .for_each(|(_, it)| it.file.mark_obsolete());
        Ok(())
    }
}

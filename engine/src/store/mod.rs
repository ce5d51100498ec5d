//! The dataflow's store, as files in a folder: layers, and a checkpoint that names them.
//!
//! Each seal adds a layer to the partitions that it touches and rewrites nothing. One thread writes it,
//! and another merges layers. Neither holds up a reader, who has a [`Stack`] that never changes.

mod block;
mod checkpoint;
mod filter;
mod layer;
mod merge;
mod seal;
mod stack;
mod writer;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;
use std::{fs, io};

use clicktally_dataflow::Partition;
use crossbeam_channel::{Sender, bounded};

pub(crate) use self::checkpoint::Stamp;
pub(crate) use self::seal::Seal;
pub(crate) use self::stack::Stack;

use self::checkpoint::Checkpoint;
use self::layer::Layer;
use self::writer::LayerWriter;
use crate::budget::Budget;
use crate::files::{FileError, create_folder, numbered, sync_folder};

const CURE: &str = "delete the folder `state`, and the next start makes it anew from the archive and the log";
/// How long a thread waits before it tries again what the disk refused.
const RETRY: Duration = Duration::from_secs(1);

/// A folder of sealed state. Dropping it ends its threads.
pub struct Disk {
    pub(crate) shared: Arc<Shared>,
    merger: Option<JoinHandle<()>>,
    sealer: Option<JoinHandle<()>>,
}

pub(crate) struct Shared {
    folder: PathBuf,
    pub(crate) budget: Budget,
    is_durable: bool,
    /// The latest, and in a cluster the one before: another process may not have finished the latest. Locked
    /// for all of a commit.
    checkpoints: Mutex<(Checkpoint, Checkpoint)>,
    stack: Mutex<Arc<Stack>>,

    next_number: AtomicU64,
    /// Why the last seal, and the last merge, failed.
    failures: Mutex<[Option<String>; 2]>,
    is_closing: AtomicBool,
    wake_merger: Sender<()>,
}

impl Disk {
    /// Opens a folder at its latest checkpoint, creating it if need be.
    pub fn open(folder: &Path, budget: Budget) -> Result<Self, FileError> {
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
    pub(crate) fn open_at(folder: &Path, budget: Budget, stamp: Option<Stamp>) -> Result<Self, FileError> {
        let checkpoint = stamp.map(|stamp| Checkpoint::read(&Checkpoint::path(folder, stamp.epoch)));
        let checkpoint = checkpoint.transpose()?.unwrap_or_default();
        let (epoch, named) =
            (checkpoint.stamp.epoch, checkpoint.layers.iter().map(|it| it.1).collect::<HashSet<_>>());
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
    pub fn scratch(folder: &Path, budget: Budget) -> Result<Self, FileError> {
        Self::start(folder, budget, false, Checkpoint::default())?.with_merger()
    }

    fn start(
        folder: &Path,
        budget: Budget,
        is_durable: bool,
        checkpoint: Checkpoint,
    ) -> Result<Self, FileError> {
        // Every layer is held open. If this fails, so may an open, and say why.
        let _ = rlimit::increase_nofile_limit(u64::MAX);
        let mut stack = Stack::default();
        (stack.kept, stack.stamp) = (checkpoint.kept, checkpoint.stamp);
        for &(partition, number) in &checkpoint.layers {
            stack.partitions.entry(partition).or_default().push(Arc::new(Layer::open(folder, number)?));
        }
        stack.load_filters(budget.filters())?;
        let shared = Shared {
            folder: folder.to_owned(),
            budget,
            is_durable,

            next_number: checkpoint.layers.iter().map(|(_, number)| number + 1).max().unwrap_or(1).into(),
            checkpoints: Mutex::new((checkpoint, Checkpoint::default())),
            stack: Mutex::new(Arc::new(stack)),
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
        let merger = crate::threads::spawn("merger", move || {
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
        lock(&self.shared.checkpoints).0.rest.clone()
    }

    /// Starts to write a seal, once the one before is committed. It is tried until it succeeds.
    pub(crate) fn seal(&mut self, seal: Arc<Seal>) -> io::Result<()> {
        self.sealer.take().map(JoinHandle::join);
        let shared = Arc::clone(&self.shared);
        let sealer = crate::threads::spawn("sealer", move || {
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

impl Shared {
    pub(crate) fn stack(&self) -> Arc<Stack> {
        Arc::clone(&lock(&self.stack))
    }

    /// Why state cannot be sealed just now.
    pub(crate) fn failure(&self) -> Option<String> {
        lock(&self.failures)[0].clone()
    }

    /// That, or why layers cannot be merged.
    pub(crate) fn problem(&self) -> Option<String> {
        lock(&self.failures).iter().flatten().next().cloned()
    }

    fn report<T>(&self, thread: usize, outcome: io::Result<T>) -> Option<T> {
        let failure = outcome.as_ref().err().map(ToString::to_string);
        if let (None, Some(error)) =
            (std::mem::replace(&mut lock(&self.failures)[thread], failure.clone()), failure)
        {
            tracing::error!(error, "the sealed state cannot be written; this is tried again");
        }
        outcome.ok()
    }

    fn create(&self, partition: Partition, entries: u64) -> Result<LayerWriter, FileError> {
        let number = self.next_number.fetch_add(1, Ordering::Relaxed);
        LayerWriter::create(&self.folder, number, partition, entries, self.is_durable)
    }

    /// Makes a change to the stack durable and then visible, with a new rest if it is a seal.
    /// `added` are the layers that it brings.
    fn commit(
        &self,
        rest: Option<&[u8]>,
        added: &[Arc<Layer>],
        change: impl FnOnce(&mut Stack),
    ) -> io::Result<()> {
        let (current, previous) = &mut *lock(&self.checkpoints);
        let mut stack = Stack::clone(&self.stack());
        change(&mut stack);
        let (stamp, rest) = (stack.stamp, rest.unwrap_or(&current.rest));
        let layers =
            stack.partitions.iter().flat_map(|(at, layers)| layers.iter().map(|it| (*at, it.number)));
        let next = Checkpoint { stamp, layers: layers.collect(), kept: stack.kept, rest: rest.to_vec() };
        let written = stack.load_filters(self.budget.filters());
        if let Err(error) =
            written.and_then(|()| if self.is_durable { next.write(&self.folder) } else { Ok(()) })
        {
            // The new checkpoint may have got its name all the same, and then its layers must stay.
            let found = Checkpoint::read(&Checkpoint::path(&self.folder, stamp.epoch));
            if !found.is_ok_and(|found| found.layers == next.layers) {
                self.delete(added.iter().map(|layer| layer.number));
            }
            return Err(error.into());
        }
        let mut old = std::mem::replace(current, next);
        *lock(&self.stack) = Arc::new(stack);
        let _ = self.wake_merger.try_send(());
        if old.stamp != stamp {
            if stamp.processes > 1 {
                std::mem::swap(&mut old, previous);
            }
            let _ = fs::remove_file(Checkpoint::path(&self.folder, old.stamp.epoch));
        }
        let named: HashSet<_> = current.layers.iter().chain(&previous.layers).collect();
        self.delete(old.layers.iter().filter(|it| !named.contains(it)).map(|(_, number)| *number));
        Ok(())
    }

    /// One that stays is deleted at the next start.
    fn delete(&self, layers: impl Iterator<Item = u64>) {
        layers.for_each(|number| drop(fs::remove_file(Layer::path(&self.folder, number))));
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

//! One interface each for the disk, the clock and the object store. Each has a real and a simulated implementation.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::location::ArchiveError;

/// The place in the source that asks for a sync. A simulation can leave out the syncs of one place.
pub(super) type SyncSite = &'static std::panic::Location<'static>;

/// How a file is opened.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Read,
    /// For reading and writing. A file that is missing is created.
    Update,
    /// Like `Update`, but a file that exists is emptied.
    Replace,
}

/// A file system. A change to a file is durable only once the file is synced, and a change to a name only once its
/// folder is synced.
pub(super) trait FileSystem: Send + Sync {
    fn open(&self, path: &Path, mode: Mode) -> io::Result<Box<dyn OpenFile>>;
    /// Creates a file without a name, which disappears when it is closed.
    fn temporary(&self, folder: &Path) -> io::Result<Box<dyn OpenFile>>;
    fn list(&self, folder: &Path) -> io::Result<Vec<PathBuf>>;
    /// Returns the size of a file, or any number for a folder.
    fn size(&self, path: &Path) -> io::Result<u64>;
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    fn remove(&self, path: &Path) -> io::Result<()>;
    fn create_folder(&self, folder: &Path) -> io::Result<()>;
    fn sync_folder(&self, folder: &Path, site: SyncSite) -> io::Result<()>;
}

pub(super) trait OpenFile: Send + Sync {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize>;
    /// Writes all of `bytes`. After an error, any part of them may have been written.
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;
    fn size(&self) -> io::Result<u64>;
    fn set_size(&self, size: u64) -> io::Result<()>;
    fn sync(&self, site: SyncSite) -> io::Result<()>;
    /// Locks the file until it is closed, and returns `false` if another process has locked it.
    fn try_lock(&self) -> io::Result<bool>;
    /// Returns a text that differs between a file and a copy of it.
    fn identity(&self) -> io::Result<String>;
}

/// The source of time and of randomness.
pub(super) trait Clock: Send + Sync {
    /// Returns the wall clock in Unix milliseconds. It may jump in either direction.
    fn wall_ms(&self) -> i64;
    /// Returns the monotonic clock.
    fn now(&self) -> Instant;
    fn random(&self) -> io::Result<u64>;
    /// Returns the scheduler that threads must wait through, or `None` if the operating system schedules them.
    fn scheduler(&self) -> Option<&dyn Scheduler>;
}

/// Runs a process's threads one at a time, so that a seed decides their order.
pub(super) trait Scheduler {
    /// Lets other threads run until `is_ready` returns true or the deadline passes.
    fn wait(&self, deadline: Option<Instant>, is_ready: &mut dyn FnMut() -> bool);
    /// Registers a thread that is about to be started, and returns its number.
    fn add_thread(&self) -> usize;
    /// Runs the body of a registered thread, on that thread.
    fn run_thread(&self, number: usize, body: Box<dyn FnOnce() + '_>);
    /// Ends the process, by unwinding all its threads.
    fn exit(&self, cause: String) -> !;
}

/// An object store. Each request blocks, and fails if the store is silent for `timeout`.
pub(super) trait ObjectStore: Send + Sync {
    /// Writes an object atomically, and returns once it is durable. After an error it may have been written.
    fn put(&self, path: &str, bytes: Vec<u8>, timeout: Duration) -> Result<(), ArchiveError>;
    fn get(&self, path: &str, range: Range<u64>, timeout: Duration) -> Result<Bytes, ArchiveError>;
    /// Works like [`Self::put`] if the object is absent, and otherwise returns `false`. After an error the object may have
    /// been written, or be written at any later time.
    fn create(&self, path: &str, bytes: Bytes, timeout: Duration) -> Result<bool, ArchiveError>;
    fn get_whole(&self, path: &str, timeout: Duration) -> Result<Bytes, ArchiveError>;
    fn delete(&self, path: &str, timeout: Duration) -> Result<(), ArchiveError>;
    /// Returns the path and the size of each object under a folder, in no particular order. The timeout applies to each
    /// page, so a long listing succeeds for as long as it makes progress.
    fn list(&self, folder: &str, timeout: Duration) -> Result<Vec<(String, u64)>, ArchiveError>;
}

//! The operating system's file system and clock.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Instant, UNIX_EPOCH};

use super::interfaces::{Clock, FileSystem, Mode, OpenFile, Scheduler, SyncSite};

pub(super) struct OperatingSystem;

impl FileSystem for OperatingSystem {
    fn open(&self, path: &Path, mode: Mode) -> io::Result<Box<dyn OpenFile>> {
        let (writes, empties) = (mode != Mode::Read, mode == Mode::Replace);
        Ok(Box::new(File::options().read(true).write(writes).create(writes).truncate(empties).open(path)?))
    }

    fn temporary(&self, folder: &Path) -> io::Result<Box<dyn OpenFile>> {
        Ok(Box::new(tempfile::tempfile_in(folder)?))
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<PathBuf>> {
        fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect()
    }

    fn size(&self, path: &Path) -> io::Result<u64> {
        Ok(path.metadata()?.len())
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn create_folder(&self, folder: &Path) -> io::Result<()> {
        fs::create_dir_all(folder)
    }

    fn sync_folder(&self, folder: &Path, _: SyncSite) -> io::Result<()> {
        File::open(folder)?.sync_all()
    }
}

impl OpenFile for File {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        FileExt::read_at(self, buffer, offset)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn set_size(&self, size: u64) -> io::Result<()> {
        self.set_len(size)
    }

    fn sync(&self, _: SyncSite) -> io::Result<()> {
        self.sync_data()
    }

    fn try_lock(&self) -> io::Result<bool> {
        match File::try_lock(self) {
            Ok(()) => Ok(true),
            Err(TryLockError::WouldBlock) => Ok(false),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    /// File systems reuse inode numbers, so the time of creation is added where it is known.
    fn identity(&self) -> io::Result<String> {
        let metadata = self.metadata()?;
        let created = metadata.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        Ok(format!("{} {}", metadata.ino(), created.unwrap_or_default().as_nanos()))
    }
}

impl Clock for OperatingSystem {
    fn wall_ms(&self) -> i64 {
        jiff::Timestamp::now().as_millisecond()
    }

    fn now(&self) -> Instant {
        Instant::now()
    }

    fn random(&self) -> io::Result<u64> {
        getrandom::u64().map_err(io::Error::other)
    }

    fn scheduler(&self) -> Option<&dyn Scheduler> {
        None
    }
}

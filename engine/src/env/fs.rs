//! Files and folders on the current environment's disk. The functions work like those of `std::fs`.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::current::current;
pub(crate) use super::interfaces::Mode;
use super::interfaces::{FileSystem, OpenFile};

/// The most [`CachedFile`]s that stay open between reads. It leaves room for connections under a limit of 1,024 files.
const MAX_CACHED_FILES: usize = 128;

/// An open file. As a writer it appends, starting at offset 0.
pub(crate) struct File {
    inner: Box<dyn OpenFile>,
    written: u64,
}

impl File {
    pub(crate) fn open(path: &Path, mode: Mode) -> io::Result<Self> {
        Ok(Self { inner: current().files.open(path, mode)?, written: 0 })
    }

    /// Creates a file without a name, which disappears when it is closed.
    pub(crate) fn temporary(folder: &Path) -> io::Result<Self> {
        Ok(Self { inner: current().files.temporary(folder)?, written: 0 })
    }

    /// Returns a reader that starts at `offset`. Any number of readers may be in use at once.
    pub(crate) fn reader(&self, offset: u64) -> impl Read + '_ {
        Reader(&*self.inner, offset)
    }

    pub(crate) fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.inner.write_at(bytes, offset)
    }

    pub(crate) fn size(&self) -> io::Result<u64> {
        self.inner.size()
    }

    pub(crate) fn set_size(&self, size: u64) -> io::Result<()> {
        self.inner.set_size(size)
    }

    /// Makes the file's contents durable. After an error, the writes since the last sync may be lost even if a later
    /// sync succeeds, so they must be made again.
    #[track_caller]
    pub(crate) fn sync(&self) -> io::Result<()> {
        self.inner.sync(std::panic::Location::caller())
    }

    pub(super) fn try_lock(&self) -> io::Result<bool> {
        self.inner.try_lock()
    }

    pub(super) fn identity(&self) -> io::Result<String> {
        self.inner.identity()
    }
}

impl Write for File {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.inner.write_at(bytes, self.written)?;
        self.written += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Reader<'a>(&'a dyn OpenFile, u64);

impl Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(buffer, self.1).inspect(|&count| self.1 += count as u64)
    }
}

/// An immutable file that is opened when it is read, and closed again once many others have been opened. A store can
/// thus have more files than the process may hold open.
pub(crate) struct CachedFile {
    pub(crate) path: PathBuf,
    /// The file's own disk. The threads that read it, such as the dataflow's workers, may have another environment.
    files: Arc<dyn FileSystem>,
    open: Mutex<Weak<File>>,
    is_obsolete: AtomicBool,
}

/// The files that the cache keeps open, oldest first.
static CACHE: Mutex<VecDeque<Arc<File>>> = Mutex::new(VecDeque::new());

impl CachedFile {
    pub(crate) fn new(path: PathBuf) -> Self {
        Self { path, files: Arc::clone(&current().files), open: Mutex::default(), is_obsolete: false.into() }
    }

    /// Returns the open file, which stays open for as long as the caller holds it.
    pub(crate) fn get(&self) -> io::Result<Arc<File>> {
        let mut open = self.open.lock();
        if let Some(file) = open.upgrade() {
            return Ok(file);
        }
        let file = Arc::new(File { inner: self.files.open(&self.path, Mode::Read)?, written: 0 });
        *open = Arc::downgrade(&file);
        let mut cache = CACHE.lock();
        if cache.len() == MAX_CACHED_FILES {
            cache.pop_front();
        }
        cache.push_back(Arc::clone(&file));
        Ok(file)
    }

    /// Has the file deleted when this value is dropped, which is once no reader can need it.
    pub(crate) fn mark_obsolete(&self) {
        self.is_obsolete.store(true, Ordering::Relaxed);
    }
}

impl Drop for CachedFile {
    fn drop(&mut self) {
        // Holding the file until the end keeps the slow freeing of its blocks outside the cache's lock.
        let open = self.open.get_mut().upgrade();
        open.iter().for_each(|open| CACHE.lock().retain(|file| !Arc::ptr_eq(file, open)));
        if *self.is_obsolete.get_mut() {
            // If this fails, the next start deletes the file.
            let _ = self.files.remove(&self.path);
        }
    }
}

pub(crate) fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path, Mode::Read)?.reader(0).read_to_end(&mut bytes).map(|_| bytes)
}

pub(crate) fn list(folder: &Path) -> io::Result<Vec<PathBuf>> {
    current().files.list(folder)
}

pub(crate) fn size(path: &Path) -> io::Result<u64> {
    current().files.size(path)
}

pub(crate) fn exists(path: &Path) -> bool {
    size(path).is_ok()
}

pub(crate) fn remove(path: &Path) -> io::Result<()> {
    current().files.remove(path)
}

/// Makes the names in a folder durable.
#[track_caller]
pub(crate) fn sync_folder(folder: &Path) -> io::Result<()> {
    current().files.sync_folder(folder, std::panic::Location::caller())
}

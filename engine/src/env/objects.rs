//! An object store in the current environment, with the timeout of its requests.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::current::current;
use super::interfaces::ObjectStore;
use super::location::{ArchiveError, Location};
use super::object_client::{Client, TIMEOUT, delete_drafts};
use super::threads::{Thread, spawn};

/// An open object store. See [`ObjectStore`] for what each request guarantees.
#[derive(Clone)]
pub(crate) struct Objects {
    store: Arc<dyn ObjectStore>,
    /// If other servers use these objects too, the test of whether this one may change them now.
    pub(crate) fence: Option<Arc<dyn Fn() -> bool + Send + Sync>>,
}

/// How many objects are deleted at once.
const DELETERS: usize = 8;

impl Objects {
    /// Creates the client, and the folder of a local store. No request is sent, so the store may be unreachable.
    pub(crate) fn open(location: &Location) -> Result<Self, ArchiveError> {
        let store = match &current().objects {
            Some(simulated) => Arc::clone(simulated),
            None => Arc::new(Client::open(location)?),
        };
        Ok(Self { store, fence: None })
    }

    /// Returns whether the store answers one small request within `timeout`, if only to refuse it.
    pub(crate) fn answers_within(&self, timeout: Duration) -> bool {
        !matches!(self.store.get("_probe", 0..1, timeout), Err(ArchiveError::Silent(_)))
    }

    pub(crate) fn put(&self, path: &str, bytes: Vec<u8>) -> Result<(), ArchiveError> {
        self.check_fence()?;
        self.store.put(path, bytes, TIMEOUT)
    }

    /// Writes an object unless it exists, and returns whether it has.
    pub(crate) fn create(&self, path: &str, bytes: Bytes, timeout: Duration) -> Result<bool, ArchiveError> {
        self.store.create(path, bytes, timeout)
    }

    /// Returns a whole object, or `None` if it is missing.
    pub(crate) fn read(&self, path: &str, timeout: Duration) -> Result<Option<Bytes>, ArchiveError> {
        match self.store.get_whole(path, timeout) {
            Err(error) if error.is_not_found() => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// Returns a whole object that must exist.
    pub(crate) fn read_whole(&self, path: &str) -> Result<Bytes, ArchiveError> {
        self.store.get_whole(path, TIMEOUT)
    }

    pub(crate) fn get(&self, path: &str, range: Range<u64>) -> Result<Bytes, ArchiveError> {
        self.store.get(path, range, TIMEOUT)
    }

    /// Deletes an object. An object that is already missing is not an error.
    pub(crate) fn delete(&self, path: &str) -> Result<(), ArchiveError> {
        self.check_fence()?;
        match self.store.delete(path, TIMEOUT) {
            Err(error) if error.is_not_found() => Ok(()),
            outcome => outcome,
        }
    }

    /// Deletes objects in no particular order, several at a time.
    pub(crate) fn delete_all(&self, paths: Vec<String>) -> Result<(), ArchiveError> {
        let (failures, failed) = crossbeam_channel::unbounded();
        let start = |part: &[String]| {
            let (objects, part, failures) = (self.clone(), part.to_vec(), failures.clone());
            let delete = move || part.iter().try_for_each(|path| objects.delete(path));
            spawn("deleter", move || _ = delete().map_err(|error| failures.send(error)))
        };
        let threads: Vec<_> = paths.chunks(paths.len() / DELETERS + 1).map(start).collect();
        threads.into_iter().try_for_each(|thread| thread.map(Thread::join))?;
        failed.try_recv().map_or(Ok(()), Err)
    }

    fn check_fence(&self) -> Result<(), ArchiveError> {
        self.fence.as_ref().is_none_or(|may_write| may_write()).then_some(()).ok_or(ArchiveError::Fenced)
    }

    pub(crate) fn list(&self, folder: &str) -> Result<Vec<(String, u64)>, ArchiveError> {
        self.store.list(folder, TIMEOUT)
    }

    /// Deletes the partial uploads that a crash left, which only an archive in a folder can have.
    pub(crate) fn delete_drafts(location: &Location) -> Result<(), ArchiveError> {
        match location {
            Location::Folder(folder) if current().objects.is_none() => Ok(delete_drafts(folder)?),
            _ => Ok(()),
        }
    }
}

//! The archive's object store in the current environment, with the timeout of its requests.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::current::current;
use super::interfaces::ObjectStore;
use super::location::{ArchiveError, Location};
use super::object_client::{Client, TIMEOUT, delete_drafts};

/// An open object store. See [`ObjectStore`] for what each request guarantees.
pub(crate) struct Objects(Arc<dyn ObjectStore>);

impl Objects {
    /// Creates the client, and the folder of a local store. No request is sent, so the store may be unreachable.
    pub(crate) fn open(location: &Location) -> Result<Self, ArchiveError> {
        Ok(Self(match &current().objects {
            Some(simulated) => Arc::clone(simulated),
            None => Arc::new(Client::open(location)?),
        }))
    }

    /// Returns whether the store answers one small request within `timeout`, if only to refuse it.
    pub(crate) fn answers_within(&self, timeout: Duration) -> bool {
        !matches!(self.0.get("_probe", 0..1, timeout), Err(ArchiveError::Silent(_)))
    }

    pub(crate) fn put(&self, path: &str, bytes: Vec<u8>) -> Result<(), ArchiveError> {
        self.0.put(path, bytes, TIMEOUT)
    }

    pub(crate) fn get(&self, path: &str, range: Range<u64>) -> Result<Bytes, ArchiveError> {
        self.0.get(path, range, TIMEOUT)
    }

    /// Deletes an object. An object that is already missing is not an error.
    pub(crate) fn delete(&self, path: &str) -> Result<(), ArchiveError> {
        match self.0.delete(path, TIMEOUT) {
            Err(ArchiveError::Store(object_store::Error::NotFound { .. })) => Ok(()),
            outcome => outcome,
        }
    }

    pub(crate) fn list(&self, folder: &str) -> Result<Vec<(String, u64)>, ArchiveError> {
        self.0.list(folder, TIMEOUT)
    }

    /// Deletes the partial uploads that a crash left, which only an archive in a folder can have.
    pub(crate) fn delete_drafts(location: &Location) -> Result<(), ArchiveError> {
        match location {
            Location::Folder(folder) if current().objects.is_none() => Ok(delete_drafts(folder)?),
            _ => Ok(()),
        }
    }
}

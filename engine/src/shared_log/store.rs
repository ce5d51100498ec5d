//! The requests to a shared log's store: its origin, its objects, and the trimming of old ones.

use std::collections::BTreeSet;
use std::io;
use std::sync::OnceLock;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::error::SharedLogError;
use super::object::{Header, Object, Position, pack, unpack};
use crate::env::{ArchiveError, Location, Objects};

const ORIGIN: &str = "origin";
/// The folder of an empty object that is named for the first epoch from which the log is whole.
const FLOOR: &str = "floor";
/// The folder of the alerts' state, which has an object for each term.
const ALERTS: &str = "alerts";
/// The timeout of a request for a small object. It is short, because writes wait for it before they are refused.
const TIMEOUT: Duration = Duration::from_secs(5);
/// The slowest transfer that is waited for.
const LEAST_BYTES_PER_SECOND: u64 = 2 << 20;

/// What is fixed when a log is created.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Origin {
    /// A random number, by which a data folder recognizes the log.
    pub(crate) id: u64,
    /// The last epoch of the data folder that the log continues, or 0 if it started empty.
    pub(crate) after_epoch: u64,
    /// The archive's location, unless it is `archive` under the log's own.
    pub(crate) archive: Option<String>,
}

pub(crate) struct Store {
    pub(crate) location: Location,
    pub(super) objects: Objects,
    /// The id of the log that the data folder belongs to.
    id: OnceLock<u64>,
}

/// Returns how long the transfer of this many bytes may take.
pub(super) fn transfer_time(size_bytes: usize) -> Duration {
    Duration::from_secs(size_bytes as u64 / LEAST_BYTES_PER_SECOND)
}

impl Store {
    pub(crate) fn open(location: Location) -> Result<Self, SharedLogError> {
        Ok(Self { objects: Objects::open(&location)?, location, id: OnceLock::new() })
    }

    pub(crate) fn expect_id(&self, id: u64) {
        self.id.get_or_init(|| id);
    }

    /// Fails if the store is a folder that has lost its contents, as on a volume that is no longer mounted. A write would
    /// create the folder anew, and no other server would see it.
    pub(crate) fn check_present(&self) -> Result<(), ArchiveError> {
        let (Location::Folder(folder), Some(id)) = (&self.location, self.id.get()) else { return Ok(()) };
        if self.origin().map_err(io::Error::other)?.is_none_or(|origin| origin.id != *id) {
            return Err(ArchiveError::Unmounted(folder.clone()));
        }
        Ok(())
    }

    /// Creates an object of the log unless it exists, and returns whether it has.
    fn create(&self, position: Position, bytes: Bytes, timeout: Duration) -> Result<bool, ArchiveError> {
        self.check_present()?;
        let is_created = self.objects.create(&position.path(), bytes, timeout)?;
        self.check_present().map(|()| is_created)
    }

    /// Fails unless the store refuses to create an object that exists.
    pub(crate) fn prove_condition(&self) -> Result<(), SharedLogError> {
        let create = || self.objects.create("probe", Bytes::from_static(b"probe"), TIMEOUT);
        if create()? && create()? { Err(SharedLogError::Unconditional) } else { Ok(()) }
    }

    pub(crate) fn origin(&self) -> Result<Option<Origin>, SharedLogError> {
        let bytes = self.objects.read(ORIGIN, TIMEOUT)?;
        Ok(bytes.map(|bytes| unpack(ORIGIN, &bytes).map(|(origin, _)| origin)).transpose()?)
    }

    /// Creates the log unless it exists, and returns the origin that it then has.
    pub(crate) fn found(&self, origin: &Origin) -> Result<Origin, SharedLogError> {
        self.objects.create(ORIGIN, pack(origin, &[]), TIMEOUT)?;
        self.origin()?.ok_or(SharedLogError::Missing)
    }

    /// Returns where the archive of a log with this origin is.
    pub(crate) fn archive(&self, origin: &Origin) -> Result<Location, SharedLogError> {
        let given = origin.archive.as_ref().map(|text| text.parse().map_err(io::Error::other)).transpose()?;
        Ok(given.unwrap_or_else(|| self.location.join("archive")))
    }

    /// Reads an object that may take `longer` than a small one.
    pub(super) fn read(
        &self,
        position: Position,
        longer: Duration,
    ) -> Result<Option<Object>, SharedLogError> {
        let bytes = self.objects.read(&position.path(), TIMEOUT + longer)?;
        Ok(bytes.map(|bytes| Object::decode(position, &bytes)).transpose()?)
    }

    /// Creates an object, and returns whether the position now has these bytes, from this request or an earlier one.
    /// After an error the object may exist, or come to exist later.
    pub(super) fn write(&self, position: Position, bytes: &Bytes) -> Result<bool, ArchiveError> {
        let (path, timeout) = (position.path(), TIMEOUT + transfer_time(bytes.len()));
        if self.create(position, bytes.clone(), timeout)? {
            return Ok(true);
        }
        // S3 also refuses a create while another is in flight, and that one may yet fail.
        let found = self.objects.read(&path, timeout)?;
        Ok(found.ok_or_else(|| io::Error::other("another request for the same object is in flight"))?
            == *bytes)
    }

    /// Tries to create an object without an epoch. Reading the position tells who has succeeded.
    pub(crate) fn offer(&self, position: Position, header: &Header) -> Result<(), SharedLogError> {
        Ok(self.create(position, pack(header, &[]), TIMEOUT).map(drop)?)
    }

    /// Returns the first epoch from which no object has been deleted.
    pub(crate) fn floor(&self) -> Result<u64, SharedLogError> {
        Ok(self.numbered(FLOOR)?.last().map_or(0, |(epoch, _)| *epoch))
    }

    /// Fails if `position` may have been free only because its object was deleted. The floor is raised before any
    /// deletion, so a create that comes before a successful check is part of the true history.
    pub(crate) fn check_kept(&self, position: Position) -> Result<(), SharedLogError> {
        if self.floor()? > position.epoch { Err(SharedLogError::Trimmed) } else { Ok(()) }
    }

    /// Deletes the objects before the epoch `floor`, except those of the epochs that began a term. A former writer's
    /// next position is among those, so it finds that position taken however long it has slept. They hold no events.
    pub(crate) fn trim(&self, floor: u64, terms: &BTreeSet<u64>) -> Result<(), SharedLogError> {
        self.objects.put(&format!("{FLOOR}/{floor:020}"), Vec::new())?;
        let objects = self.numbered("log")?.into_iter().filter(|(epoch, _)| !terms.contains(epoch));
        let old = objects.chain(self.numbered(FLOOR)?).filter(|(epoch, _)| *epoch < floor);
        Ok(self.objects.delete_all(old.map(|(_, path)| path).collect())?)
    }

    /// Returns the alerts' state of the latest term that has saved any.
    pub(crate) fn load_alerts(&self) -> Result<Option<Bytes>, SharedLogError> {
        let mut all = self.numbered(ALERTS)?;
        let Some((_, latest)) = all.pop() else { return Ok(None) };
        self.objects.delete_all(all.into_iter().map(|(_, path)| path).collect())?;
        Ok(self.objects.read(&latest, TIMEOUT)?)
    }

    pub(crate) fn save_alerts(&self, term: u64, bytes: Vec<u8>) -> Result<(), SharedLogError> {
        Ok(self.objects.put(&format!("{ALERTS}/{term:020}"), bytes)?)
    }

    /// Lists the objects of a folder, each with the 20-digit number that its name starts with, in ascending order.
    pub(super) fn numbered(&self, folder: &str) -> Result<Vec<(u64, String)>, ArchiveError> {
        let number = |path: &str| path.get(folder.len() + 1..)?.get(..20)?.parse().ok();
        let paths = self.objects.list(folder)?.into_iter();
        let mut all = Vec::from_iter(paths.filter_map(|(path, _)| Some((number(&path)?, path))));
        all.sort();
        Ok(all)
    }
}

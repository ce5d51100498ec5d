//! The file that ties a data folder to a shared log, so that a start without `--log` cannot fork its history.

use std::io;
use std::path::Path;

use crate::env::{FileError, Location, fs, write_whole};

/// The file's name in the data folder.
pub(crate) const MEMBERSHIP: &str = "shared-log";

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Membership {
    pub(crate) location: Location,
    /// The id in the log's origin.
    pub(crate) log_id: u64,
    /// A random number, by which the folder recognizes an end of the log as its own.
    pub(crate) folder_id: u64,
    /// Whether the folder was about to found the log, and may not have.
    pub(crate) is_founding: bool,
}

impl Membership {
    pub(crate) fn read(folder: &Path) -> Result<Option<Self>, FileError> {
        let path = folder.join(MEMBERSHIP);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            bytes => bytes.map_err(FileError::at(&path))?,
        };
        let parse = || {
            let [location, log_id, folder_id, state] =
                Vec::from_iter(str::from_utf8(&bytes).ok()?.lines())[..]
            else {
                return None;
            };
            let (log_id, folder_id) = (log_id.parse().ok()?, folder_id.parse().ok()?);
            Some(Self {
                location: location.parse().ok()?,
                log_id,
                folder_id,
                is_founding: state == "founding",
            })
        };
        let damaged =
            || io::Error::other("it is damaged; start with an empty data folder and the same --log");
        parse().map(Some).ok_or_else(|| FileError::at(&path)(damaged()))
    }

    pub(crate) fn write(&self, folder: &Path) -> Result<(), FileError> {
        let (Self { location, log_id, folder_id, is_founding }, path) = (self, folder.join(MEMBERSHIP));
        let text = format!(
            "{location}\n{log_id}\n{folder_id}\n{}\n",
            if *is_founding { "founding" } else { "member" }
        );
        write_whole(&path, text.as_bytes())
            .and_then(|_| fs::sync_folder(folder))
            .map_err(FileError::at(&path))
    }

    pub(crate) fn remove(folder: &Path) -> Result<(), FileError> {
        let path = folder.join(MEMBERSHIP);
        fs::remove(&path).and_then(|()| fs::sync_folder(folder)).map_err(FileError::at(&path))
    }
}

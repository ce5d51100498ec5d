//! Finds the parts of a checkpoint in a data folder, and reads those of other processes.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::node::Cluster;
use super::wire::{Purpose, closed};
use crate::env::{FileError, fs};
use crate::lsm::{Contents, Disk, Part, PutFile, Shared, Stamp};

/// The folder in the leader's data folder that has a subfolder for each other process's part that it has been given.
const GIVEN: &str = "parts";
/// How long another process may take to read a piece of a file.
const TIMEOUT: Duration = Duration::from_secs(60);
/// How many times the parts of a running cluster are asked for. Two quick checkpoints can replace them meanwhile.
const ATTEMPTS: usize = 5;

/// Returns the folders of the parts that a data folder has been given. Each is a copy of another process's data folder,
/// or of the folder `state` in that.
pub(crate) fn given_parts(data_folder: &Path) -> Result<Vec<PathBuf>, FileError> {
    let given = data_folder.join(GIVEN);
    let all = if fs::exists(&given) { fs::list(&given).map_err(FileError::at(&given))? } else { Vec::new() };
    let state = |folder: PathBuf| Some(folder.join("state")).filter(|it| it.is_dir()).unwrap_or(folder);
    Ok(all.into_iter().filter(|it| it.is_dir()).map(state).collect())
}

/// Deletes the given parts, which no erasure would reach. Files of any other kind stay.
pub(crate) fn delete_given_parts(data_folder: &Path) -> Result<(), FileError> {
    for folder in given_parts(data_folder)? {
        Disk::delete(&folder)?;
        if folder.ends_with("state") {
            let _ = fs::remove(&folder.with_file_name("lock"));
        }
        let mut emptied = folder.ancestors().take_while(|it| *it != data_folder);
        let _ = emptied.try_for_each(std::fs::remove_dir);
    }
    Ok(())
}

/// The sealed state of all processes of a running engine.
#[derive(Clone)]
pub(crate) struct SealedState {
    pub(super) own: Arc<Shared>,
    pub(super) cluster: Option<Arc<Cluster>>,
}

impl SealedState {
    /// Passes each file of the latest checkpoint that all processes have to `put`, with the path that it would have in the
    /// leader's data `folder`. Returns the checkpoint's epoch, or 0 if there is none.
    pub(crate) fn copy_checkpoint(&self, folder: &Path, put: &mut PutFile<'_>) -> io::Result<u64> {
        for own in (0..ATTEMPTS).map(|_| self.own.parts()) {
            for own in own? {
                let stamp = own.contents.stamp;
                let other = |process| match &self.cluster {
                    Some(cluster) => fetch(cluster, process, Stamp { process, ..stamp }),
                    None => Ok(None),
                };
                let others = (1..stamp.processes).map(other).collect::<io::Result<Option<Vec<_>>>>()?;
                let Some(others) = others else { continue };
                for part in others {
                    let given = folder.join(GIVEN).join(part.contents.stamp.process.to_string());
                    part.copy(&given, put)?;
                }
                return own.copy(&folder.join("state"), put).map(|()| stamp.epoch);
            }
        }
        match self.own.tables().stamp.epoch {
            0 => Ok(0),
            _ => Err(io::Error::other("the processes have not finished a common checkpoint; try again")),
        }
    }
}

/// Asks `process` for a part, and returns `None` if it lacks it. A failure of the connection breaks the cluster.
pub(super) fn fetch(cluster: &Arc<Cluster>, process: usize, stamp: Stamp) -> io::Result<Option<Part>> {
    let failed = move |error: String| io::Error::other(format!("process {process}: {error}"));
    let ask = || {
        let mut wire = cluster.dial(process, Purpose::Part(stamp))?;
        wire.wait_at_most(Some(TIMEOUT))?;
        io::Result::Ok((wire.receive::<Result<Option<Contents>, String>>()?, wire))
    };
    let (contents, mut wire) = ask().unwrap_or_else(|error| cluster.lose(process, &error));
    let cluster = Arc::clone(cluster);
    let read_at = move |number: u64, offset: u64, buffer: &mut [u8]| {
        let mut ask = || {
            wire.send(&(number, offset, buffer.len()))?;
            let checksum: Result<u32, String> = wire.receive()?;
            if checksum.is_ok() {
                wire.0.read_exact(buffer).map_err(closed)?;
            }
            io::Result::Ok(checksum)
        };
        if ask().unwrap_or_else(|error| cluster.lose(process, &error)).map_err(failed)?
            != crc32fast::hash(buffer)
        {
            cluster.lose(process, &"a file was damaged on its way");
        }
        Ok(())
    };
    Ok(contents.map_err(failed)?.map(|contents| Part { contents, read_at: Box::new(read_at) }))
}

//! The checkpoint file, which lists the SSTables as of an epoch. Renaming it into place commits them atomically.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use clicktally_dataflow::format::{decode, encode};
use clicktally_dataflow::{Partition, RetentionBounds};
use serde::{Deserialize, Serialize};

use super::share::Share;
use crate::env::{FileError, Format, PREAMBLE_BYTES, fatal, fs, numbered, write_whole};
use crate::format::{same_fields, v1, v4};

const FORMAT: Format = Format { name: "checkpoint", magic: b"clicktally-C", version: 4, cure: CURE };

/// Identifies a checkpoint, and the process of the cluster that wrote this part of it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stamp {
    pub(crate) epoch: u64,
    /// A random number that all parts of the checkpoint share. The epoch alone is not unique, because a diverged
    /// history may reach the same one.
    pub(crate) id: u64,
    pub(crate) process: usize,
    pub(crate) processes: usize,
}

same_fields!(Stamp, v1::Stamp { epoch, id, process, processes });

#[derive(Default)]
pub(super) struct Checkpoint {
    pub(super) stamp: Stamp,
    /// The partition and the file number of each SSTable, oldest first within each partition.
    pub(super) sstables: Vec<(Partition, u64)>,
    /// For each SSTable that also has other processes' entries, by its number, the share that is this process's.
    pub(super) shares: BTreeMap<u64, Share>,
    pub(super) kept: RetentionBounds,
    /// The rest of the state as of the epoch, which is not in SSTables: an encoded `v1::Rest`.
    pub(super) rest: Vec<u8>,
}

impl Checkpoint {
    pub(super) const EXTENSION: &str = "checkpoint";

    /// The extension of a checkpoint that a change of the cluster's size has prepared, and no start has chosen yet.
    pub(super) const STAGED: &str = "staged";

    /// Returns the folder's checkpoints with their paths: any staged ones, and then the others from the oldest on.
    pub(super) fn all(folder: &Path) -> Result<Vec<(PathBuf, Self)>, FileError> {
        let paths = numbered(folder, Self::STAGED)?.into_iter().chain(numbered(folder, Self::EXTENSION)?);
        paths.map(|(_, path)| Self::read(&path).map(|checkpoint| (path, checkpoint))).collect()
    }

    pub(super) fn path(folder: &Path, epoch: u64) -> PathBuf {
        folder.join(format!("{epoch:020}.{}", Self::EXTENSION))
    }

    pub(super) fn read(path: &Path) -> Result<Self, FileError> {
        Self::decode(&fs::read(path).map_err(FileError::at(path))?, path)
    }

    pub(super) fn decode(bytes: &[u8], path: &Path) -> Result<Self, FileError> {
        FORMAT.check(bytes, path)?;
        let corrupt = |what: &dyn ToString| FORMAT.corrupt(path, PREAMBLE_BYTES, what.to_string());
        match bytes[PREAMBLE_BYTES as usize..].split_last_chunk() {
            Some((payload, checksum)) if crc32fast::hash(payload).to_le_bytes() == *checksum => {
                let (v1::Checkpoint { stamp, sstables, kept, rest }, v4::CheckpointAdditions { shares }) =
                    decode(payload).map_err(|error| corrupt(&error))?;
                let shares =
                    shares.into_iter().map(|(number, start, end)| (number, Share(start, end))).collect();
                let sstables =
                    sstables.into_iter().map(|(partition, number)| (partition.into(), number)).collect();
                Ok(Self { stamp: stamp.into(), sstables, shares, kept: kept.into(), rest: rest.to_vec() })
            }
            _ => Err(corrupt(&"its checksum does not match")),
        }
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let stored = v1::Checkpoint {
            stamp: (&self.stamp).into(),
            sstables: self.sstables.iter().map(|(partition, number)| (partition.into(), *number)).collect(),
            kept: (&self.kept).into(),
            rest: &self.rest,
        };
        let shares = self.shares.iter().map(|(&number, &Share(start, end))| (number, start, end)).collect();
        let payload = encode(&(stored, v4::CheckpointAdditions { shares }));
        [&FORMAT.preamble()[..], &payload, &crc32fast::hash(&payload).to_le_bytes()].concat()
    }

    /// Writes the checkpoint durably. After an error, the folder has the same checkpoints as before.
    pub(super) fn write(&self, folder: &Path) -> Result<(), FileError> {
        self.write_as(&Self::path(folder, self.stamp.epoch))
    }

    pub(super) fn write_as(&self, path: &Path) -> Result<(), FileError> {
        let folder = path.parent().unwrap_or(Path::new(""));
        // The names of new SSTables must be durable before the checkpoint that refers to them is.
        fs::sync_folder(folder).map_err(FileError::at(folder))?;
        write_whole(path, &self.encode()).map_err(FileError::at(path))?;
        // After a failure here, either checkpoint may be the one that survives, so no SSTable could ever be deleted.
        fs::sync_folder(folder)
            .unwrap_or_else(|error| fatal(&format_args!("a checkpoint could not be synced: {error}")));
        Ok(())
    }
}

/// Advice to the operator on how to recover from a corrupt checkpoint or SSTable.
pub(super) const CURE: &str = "move the folder `state` aside, and the next start makes it anew if the archive and the log are whole; under raw retention they are not, so restore a backup instead";

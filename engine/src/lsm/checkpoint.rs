//! The file that names the layers as of an epoch. Renaming it into place is what commits them.

use std::fs;
use std::path::{Path, PathBuf};

use clicktally_dataflow::format::{decode_prefix, encode};
use clicktally_dataflow::{Partition, RetentionBounds};
use serde::{Deserialize, Serialize};

use crate::env::{FileError, Format, PREAMBLE_BYTES, sync_folder, write_whole};
use crate::format::{same_fields, v1};

const FORMAT: Format = Format { name: "checkpoint", magic: b"clicktally-C", version: 2, cure: CURE };

/// Which checkpoint it is, and whose part of it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stamp {
    pub(crate) epoch: u64,
    /// Random, and the same for every part. Another history may have the same epoch.
    pub(crate) id: u64,
    pub(crate) process: usize,
    pub(crate) processes: usize,
}

same_fields!(Stamp, v1::Stamp { epoch, id, process, processes });

#[derive(Default)]
pub(super) struct Checkpoint {
    pub(super) stamp: Stamp,
    /// The number of each layer, oldest first within its partition.
    pub(super) sstables: Vec<(Partition, u64)>,
    pub(super) kept: RetentionBounds,
    /// All that the epoch left beside the layers.
    pub(super) rest: Vec<u8>,
}

impl Checkpoint {
    pub(super) const EXTENSION: &str = "checkpoint";

    pub(super) fn path(folder: &Path, epoch: u64) -> PathBuf {
        folder.join(format!("{epoch:020}.{}", Self::EXTENSION))
    }

    pub(super) fn read(path: &Path) -> Result<Self, FileError> {
        let bytes = fs::read(path).map_err(FileError::at(path))?;
        FORMAT.check(&bytes[..], path)?;
        let corrupt = |what: &dyn ToString| FORMAT.corrupt(path, PREAMBLE_BYTES, what.to_string());
        match bytes[PREAMBLE_BYTES as usize..].split_last_chunk() {
            Some((payload, checksum)) if crc32fast::hash(payload).to_le_bytes() == *checksum => {
                let (v1::Checkpoint { stamp, sstables, kept, rest }, _) =
                    decode_prefix(payload).map_err(|error| corrupt(&error))?;
                let sstables =
                    sstables.into_iter().map(|(partition, number)| (partition.into(), number)).collect();
                Ok(Self { stamp: stamp.into(), sstables, kept: kept.into(), rest: rest.to_vec() })
            }
            _ => Err(corrupt(&"its checksum does not match")),
        }
    }

    pub(super) fn write(&self, folder: &Path) -> Result<(), FileError> {
        let payload = encode(&v1::Checkpoint {
            stamp: (&self.stamp).into(),
            sstables: self.sstables.iter().map(|(partition, number)| (partition.into(), *number)).collect(),
            kept: (&self.kept).into(),
            rest: &self.rest,
        });
        let bytes = [&FORMAT.preamble()[..], &payload, &crc32fast::hash(&payload).to_le_bytes()].concat();
        let path = Self::path(folder, self.stamp.epoch);
        // The names of new layers must be durable before one that refers to them.
        (sync_folder(folder).and_then(|()| write_whole(&path, &bytes)))
            .and_then(|_| sync_folder(folder))
            .map_err(FileError::at(&path))
    }
}

pub(super) const CURE: &str =
    "delete the folder `state`, and the next start makes it anew from the archive and the log";

//! Version 4 of the engine's stored values: compressed SSTables, the range of the ids in one, and the share of one
//! that a process owns.

use serde::{Deserialize, Serialize};

/// The fields that are stored directly after a version-1 footer.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct FooterAdditions {
    /// Whether the data blocks are compressed.
    pub(crate) is_compressed: bool,
    /// The least and the greatest prefix of the ids, if the SSTable holds ids and they are known.
    pub(crate) id_prefixes: Option<[u128; 2]>,
}

/// The fields that are stored directly after a version-1 checkpoint.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct CheckpointAdditions {
    /// For each SSTable that was taken over in a change of the cluster's size and is not wholly this process's: its
    /// number, and the start and the exclusive end of the owner hashes that are.
    pub(crate) shares: Vec<(u64, u64, u64)>,
}

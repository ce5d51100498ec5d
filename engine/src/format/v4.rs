//! Version 4 of the engine's stored values: compressed SSTables, and the range of the ids in one.

use serde::{Deserialize, Serialize};

/// The fields that are stored directly after a version-1 footer.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct FooterAdditions {
    /// Whether the data blocks are compressed.
    pub(crate) is_compressed: bool,
    /// The least and the greatest prefix of the ids, if the SSTable holds ids and they are known.
    pub(crate) id_prefixes: Option<[u128; 2]>,
}

//! What a service keeps in order to read its raw events.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use clicktally_dataflow::Minute;
use parking_lot::{Mutex, RwLock};

use crate::archive::Archive;

/// What a service keeps for reading its raw records.
pub(super) struct Raw {
    pub(super) archive: Archive,
    pub(super) folder: PathBuf,
    pub(super) max_bytes: usize,
    /// While anybody reads under it, the archiver deletes nothing.
    pub(super) pin: Arc<RwLock<()>>,
    /// The hours that each closed segment has events of, by its first epoch.
    pub(super) hours: Mutex<HashMap<u64, Arc<BTreeSet<Minute>>>>,
}

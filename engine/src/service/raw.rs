//! The shared resources that a service needs in order to read its raw events.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use clicktally_dataflow::Minute;
use parking_lot::{Mutex, RwLock};

use crate::archive::Archive;
use crate::cluster::SealedState;

/// The archive handle, lock and cache that all readers of raw events share.
pub(super) struct Raw {
    pub(super) archive: Archive,
    pub(super) folder: PathBuf,
    /// The sealed state, unless the plan has none.
    pub(super) state: Option<SealedState>,
    pub(super) is_reference_plan: bool,
    pub(super) budget: crate::env::MemoryBudget,
    /// A lock that readers hold to keep the archiver from deleting anything.
    pub(super) pin: Arc<RwLock<()>>,
    /// A cache of the hours in which each closed log segment has events, keyed by the segment's first epoch.
    pub(super) hours: Mutex<HashMap<u64, Arc<BTreeSet<Minute>>>>,
}

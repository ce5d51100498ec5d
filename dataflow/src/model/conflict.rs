//! Conflicts: copies of one id that differ in a dimension or in price.
//!
//! Such copies are still one event, but they suggest that different clicks share an id. An id has one conflict for
//! each distinct version beyond its first, so neither arrival order nor redelivery changes the number.

use super::hash::hash;
use super::record::Record;

/// The most conflicts that are counted for one id, which bounds the memory that an id takes.
pub const MAX_CONFLICTS: u32 = 999;

/// The sorted hashes of the distinct versions of one id.
#[derive(Clone, Default)]
pub(crate) struct Versions(pub(crate) Vec<u64>);

impl Versions {
    /// Adds the version of `copy`, unless it is already known or the id has reached `MAX_CONFLICTS`.
    pub(crate) fn insert(&mut self, copy: Record<'_>) {
        let version = hash(copy.version());
        if self.conflicts() < MAX_CONFLICTS
            && let Err(index) = self.0.binary_search(&version)
        {
            self.0.insert(index, version);
        }
    }

    pub(crate) fn conflicts(&self) -> u32 {
        (self.0.len() as u32).saturating_sub(1)
    }
}

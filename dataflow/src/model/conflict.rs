//! Conflicts: copies of one id that differ in a dimension or in price.
//!
//! Such copies are still one event, but they suggest that different clicks share an id. An id has one conflict for
//! each distinct version beyond its first, so neither arrival order nor redelivery changes the number. A copy may lack
//! an extra dimension without a conflict, so each of those is counted apart, and the highest number holds.

use super::hash::hash;
use super::record::Record;

/// The most conflicts that are counted for one id, which bounds the memory that an id takes.
pub const MAX_CONFLICTS: u32 = 999;

/// The distinct versions of one id.
#[derive(Clone, Default)]
pub(crate) struct Versions {
    /// The sorted hashes of the built-in dimensions, price and pricing of the copies.
    pub(crate) built_in: Vec<u64>,
    /// The sorted hashes of the name and the value of each extra dimension that a copy has.
    pub(crate) extras: Vec<(u64, u64)>,
}

impl Versions {
    /// Adds the version of `copy`, unless it is already known or the id has reached `MAX_CONFLICTS`.
    pub(crate) fn insert(&mut self, copy: Record<'_>) {
        fn insert<T: Ord>(sorted: &mut Vec<T>, item: T) {
            if let Err(index) = sorted.binary_search(&item) {
                sorted.insert(index, item);
            }
        }
        if self.conflicts() < MAX_CONFLICTS {
            insert(&mut self.built_in, hash(copy.version()));
            copy.extras()
                .pairs()
                .for_each(|(name, value)| insert(&mut self.extras, (hash(name), hash(value))));
        }
    }

    pub(crate) fn conflicts(&self) -> u32 {
        let values = self.extras.chunk_by(|a, b| a.0 == b.0).map(<[_]>::len);
        (values.fold(self.built_in.len(), usize::max) as u32).saturating_sub(1)
    }

    /// Returns the number of hashes.
    pub(crate) fn len(&self) -> usize {
        self.built_in.len() + self.extras.len()
    }
}

//! The range of owner hashes that a process of a cluster owns.

use clicktally_dataflow::Partition;

/// In `Partition::Corrections`, the first byte of the key of an ad's rows in the catalog. The keys of the caller's records
/// start with neither this nor zero.
pub(super) const CATALOG: u8 = 0xff;

/// A half-open range of [owner hashes](Partition::owner_hash).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Share(pub(super) u64, pub(super) u64);

impl Share {
    pub(crate) fn of(process: usize, processes: usize) -> Self {
        let start = |process: usize| ((process as u64) << 32).div_ceil(processes as u64);
        Self(start(process), start(process + 1))
    }

    /// Returns the hashes that are in both shares, if there are any.
    pub(crate) fn overlap(self, other: Self) -> Option<Self> {
        Some(Self(self.0.max(other.0), self.1.min(other.1))).filter(|it| it.0 < it.1)
    }

    /// Returns whether an entry belongs to this share. Every process has the catalog.
    pub(super) fn has(self, partition: Partition, key: &[u8]) -> bool {
        (self.0..self.1).contains(&partition.owner_hash(key).into())
            || (partition == Partition::Corrections && key[0] == CATALOG)
    }
}

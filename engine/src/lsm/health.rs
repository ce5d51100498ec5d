//! The status of an engine's memory and disks, for monitoring and backpressure.

use clicktally_dataflow::Minute;
use serde::{Deserialize, Serialize};

/// The status of sealing and compaction in one process, or combined over all processes of a cluster.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Health {
    /// Whether the budget for unsealed state is used up.
    pub is_full: bool,
    /// The size of the unsealed state. In a cluster, it is that of the process with the most.
    pub unsealed_bytes: usize,
    /// Whether a checkpoint is being written.
    pub is_sealing: bool,
    /// Whether a file from before the last erasure is still on disk.
    pub has_stale_files: bool,
    /// The epoch of the latest checkpoint, after which a restart would replay the log.
    pub checkpoint_epoch: u64,
    /// The first retained minute of each rollup of the counts: by minute, by hour and by day.
    pub rollups: [Minute; 3],
    /// The disk space and memory that the sealed state uses.
    pub usage: Usage,
    /// The error from the last attempt to seal, if it failed.
    pub failure: Option<String>,
    /// The error in `failure` if there is one, and otherwise the error from the last compaction, if it failed.
    pub problem: Option<String>,
}

/// The disk space and memory that sealed state uses.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Usage {
    /// The number of SSTables.
    pub sstables: u64,
    /// The total size of the SSTables.
    pub disk_bytes: u64,
    /// The total size of the Bloom filters of the sealed ids.
    pub filter_bytes: u64,
    /// The part of `filter_bytes` that is in memory. Looking up a new id costs a disk read for each filter that is not.
    pub loaded_filter_bytes: u64,
}

impl Health {
    /// Combines this status with that of another process, whose errors get the number `process` as a prefix.
    pub(crate) fn and(self, process: usize, other: &Self) -> Self {
        let (ours, theirs) = (self.usage, other.usage);
        let named = |problem: &Option<String>| problem.as_ref().map(|it| format!("process {process}: {it}"));
        Self {
            is_full: self.is_full || other.is_full,
            unsealed_bytes: self.unsealed_bytes.max(other.unsealed_bytes),
            is_sealing: self.is_sealing || other.is_sealing,
            has_stale_files: self.has_stale_files || other.has_stale_files,
            checkpoint_epoch: self.checkpoint_epoch.min(other.checkpoint_epoch),
            rollups: self.rollups,
            usage: Usage {
                sstables: ours.sstables + theirs.sstables,
                disk_bytes: ours.disk_bytes + theirs.disk_bytes,
                filter_bytes: ours.filter_bytes + theirs.filter_bytes,
                loaded_filter_bytes: ours.loaded_filter_bytes + theirs.loaded_filter_bytes,
            },
            failure: self.failure.or_else(|| named(&other.failure)),
            problem: self.problem.or_else(|| named(&other.problem)),
        }
    }
}

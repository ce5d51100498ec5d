//! How an engine stands with its memory and its disks.

use clicktally_dataflow::Minute;
use serde::{Deserialize, Serialize};

/// Of one process, or of all together.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Health {
    /// Whether the budget for unsealed state is used up.
    pub is_full: bool,
    /// Whether a checkpoint is being written.
    pub is_sealing: bool,
    /// The epoch that a restart would replay from.
    pub checkpoint_epoch: u64,
    /// The first minute that is kept of each rollup.
    pub rollups: [Minute; 3],
    /// What the sealed state takes.
    pub usage: Usage,
    /// Why state cannot be sealed just now.
    pub failure: Option<String>,
    /// That, or why it cannot be merged.
    pub problem: Option<String>,
}

/// What sealed state takes.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Usage {
    /// Its files.
    pub sstables: u64,
    /// Their size.
    pub disk_bytes: u64,
    /// The size of the filters in front of its ids,
    pub filter_bytes: u64,
    /// and how much of that is in memory. A new id costs a read of the disk for each filter that is not.
    pub loaded_filter_bytes: u64,
}

impl Health {
    /// Takes in that of another process.
    pub(crate) fn and(self, process: usize, other: &Self) -> Self {
        let (ours, theirs) = (self.usage, other.usage);
        let named = |problem: &Option<String>| problem.as_ref().map(|it| format!("process {process}: {it}"));
        Self {
            is_full: self.is_full || other.is_full,
            is_sealing: self.is_sealing || other.is_sealing,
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

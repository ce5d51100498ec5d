//! What a service says of its own speed and storage.

use std::sync::atomic::AtomicU64;

use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

use crate::lsm::Health;

/// How far the data folder and the archive have come.
#[derive(Debug, Clone)]
pub struct StorageStatus {
    /// The last epoch that the archive is known to have.
    pub archived_epoch: u64,
    /// The size of the log.
    pub log_bytes: u64,
    /// The sealed state.
    pub state: Health,
    /// Why the archive cannot be written just now.
    pub archive_problem: Option<String>,
}

/// What the service measures of itself.
#[derive(Debug, Clone)]
pub struct Meters {
    /// Writing and syncing each epoch.
    pub log_seconds: Histogram,
    /// Applying and publishing each epoch.
    pub dataflow_seconds: Histogram,
    /// 1 if the last write to the log failed.
    pub log_failing: Gauge,
    /// The most that the two halves of one epoch have taken together.
    pub slowest_epoch_seconds: Gauge<f64, AtomicU64>,
}

impl Meters {
    pub(super) fn new() -> Self {
        Self {
            log_seconds: Self::latency(),
            dataflow_seconds: Self::latency(),
            log_failing: Gauge::default(),
            slowest_epoch_seconds: Gauge::default(),
        }
    }

    /// A histogram from about 0.1 ms to 16 s.
    pub fn latency() -> Histogram {
        Histogram::new(exponential_buckets(1.0 / 8192.0, 2.0, 18))
    }
}

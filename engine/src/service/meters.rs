//! The metrics that a service reports about its latency and its storage.

use std::sync::atomic::AtomicU64;

use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

use crate::lsm::Health;

/// The status of the log, the checkpoints and the archive.
#[derive(Debug, Clone)]
pub struct StorageStatus {
    /// The last epoch that the archive is known to have.
    pub archived_epoch: u64,
    /// The total size of the log's segments on disk.
    pub log_bytes: u64,
    /// The health of the checkpointed state.
    pub state: Health,
    /// Why the archive cannot be written at present, if it cannot.
    pub archive_problem: Option<String>,
}

/// The latency and failure metrics of a service.
#[derive(Debug, Clone)]
pub struct Meters {
    /// The time to write and fsync each epoch.
    pub log_seconds: Histogram,
    /// The time to apply and publish each epoch.
    pub dataflow_seconds: Histogram,
    /// A gauge that is 1 if the last write to the log failed, and otherwise 0.
    pub log_failing: Gauge,
    /// The longest time that any one epoch took to log and apply.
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

    /// Returns an empty latency histogram, with buckets from about 0.1 ms to 16 s.
    pub fn latency() -> Histogram {
        Histogram::new(exponential_buckets(1.0 / 8192.0, 2.0, 18))
    }
}

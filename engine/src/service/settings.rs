//! What a service is opened with.

use std::sync::Arc;
use std::time::Duration;

use clicktally_dataflow::{Minute, Options, Rules};

use super::clock::ClockSettings;
use super::retention::Retention;
use crate::cluster::Cluster;
use crate::env::{Location, MemoryBudget};

/// How a service runs. None of it is needed to read the log back.
#[derive(Debug, Clone)]
pub struct Settings {
    /// The dataflow.
    pub options: Options,
    /// The clock.
    pub clock: ClockSettings,
    /// The validity rules. If they are not the last that were logged, the change is logged.
    pub rules: Rules,
    /// The minute that they apply from. By default it is the first that restates no minute up to now.
    pub rules_from: Option<Minute>,
    /// How many bytes of events may be accepted and not yet visible.
    pub queue_bytes: usize,
    /// How many bytes of changes are kept, to read past epochs by.
    pub history_bytes: usize,
    /// The memory. The reference plan does not keep to it.
    pub budget: MemoryBudget,
    /// The archive. By default it is the one that was given last, else the folder `archive` in the data folder.
    pub archive: Option<Location>,
    /// How long an epoch waits in the log, at most, before its upload starts.
    pub archive_interval: Duration,
    /// What is given up, and when.
    pub retention: Retention,
    /// The sources that hold the watermark back until they [release](super::Service::release_watermark) it.
    pub sources: Vec<String>,
    /// The cluster that it is a process of.
    pub cluster: Option<Arc<Cluster>>,
}

impl Default for Settings {
    fn default() -> Self {
        let budget = MemoryBudget(2 << 30);
        Self {
            options: Options::default(),
            clock: ClockSettings::default(),
            rules: Rules::default(),
            rules_from: None,
            queue_bytes: budget.events(),
            history_bytes: budget.rows(),
            budget,
            archive: None,
            archive_interval: Duration::from_secs(60),
            retention: Retention::default(),
            cluster: None,
            sources: Vec::new(),
        }
    }
}

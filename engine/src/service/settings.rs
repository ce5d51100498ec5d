//! The settings that a service is opened with.

use std::sync::Arc;
use std::time::Duration;

use clicktally_dataflow::{ExtraRules, Minute, Options, Rules};

use super::clock::ClockSettings;
use super::retention::Retention;
use crate::cluster::Cluster;
use crate::env::{Location, MemoryBudget};

/// The settings of a service. None of them is needed to read the log back.
#[derive(Debug, Clone)]
pub struct Settings {
    /// The options of the dataflow, such as its plan and its number of workers.
    pub options: Options,
    /// The settings of the clock and the watermarks.
    pub clock: ClockSettings,
    /// The validity rules. If they differ from the last ones in the log, the change is logged at the start.
    pub rules: Rules,
    /// The extra validity rules, which are logged likewise.
    pub extra_rules: ExtraRules,
    /// The minute from which the rules apply. The default is the earliest minute, from the current one on, that leaves
    /// the counts up to the current minute unchanged.
    pub rules_from: Option<Minute>,
    /// The most bytes of events that may be accepted but not yet visible.
    pub queue_bytes: usize,
    /// The most bytes of changes that are kept for reading past epochs.
    pub history_bytes: usize,
    /// The memory budget. The reference plan does not keep to it.
    pub budget: MemoryBudget,
    /// Where the archive is. The default is the location that was given last, or else the folder `archive` in the data
    /// folder.
    pub archive: Option<Location>,
    /// The longest that an epoch waits in the log before its upload starts.
    pub archive_interval: Duration,
    /// How long ids, raw events and counts are kept.
    pub retention: Retention,
    /// The sources that hold the watermark back until they [release](super::Service::release_watermark) it.
    pub sources: Vec<String>,
    /// The cluster that this process leads, or `None` for a single process.
    pub cluster: Option<Arc<Cluster>>,
    /// Where the log is, and how a shared one fails over.
    pub log: LogSettings,
}

/// Where a data folder's epochs are made durable.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum LogPlace {
    /// In the folder alone. If the folder belongs to a shared log, opening it ends that log for every server.
    Local,
    /// In a store that other servers may use too.
    Shared(Location),
}

/// The settings of a shared log.
#[derive(Debug, Clone)]
pub struct LogSettings {
    /// Where the log is. The default is where the folder had it last.
    pub place: Option<LogPlace>,
    /// The host and port at which other servers reach this one.
    pub address: Option<String>,
    /// How long standbys wait for this server, while it is the writer, before they take over.
    pub failover_after: Duration,
}

impl Default for LogSettings {
    fn default() -> Self {
        Self { place: None, address: None, failover_after: Duration::from_secs(4) }
    }
}

impl Default for Settings {
    fn default() -> Self {
        let budget = MemoryBudget(2 << 30);
        Self {
            options: Options::default(),
            clock: ClockSettings::default(),
            rules: Rules::default(),
            extra_rules: ExtraRules::default(),
            rules_from: None,
            queue_bytes: budget.events(),
            history_bytes: budget.rows(),
            budget,
            archive: None,
            archive_interval: Duration::from_secs(60),
            retention: Retention::default(),
            cluster: None,
            log: LogSettings::default(),
            sources: Vec::new(),
        }
    }
}

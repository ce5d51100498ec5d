//! The settings and status of a Kafka source, and the gaps that can stop it. These types exist in every build.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use clicktally_engine::Offsets;
use clicktally_engine::service::Service;
use parking_lot::Mutex;

use crate::formats::Reading;
use crate::kafka::{Brokers, KafkaProblem};

/// The settings for reading one Kafka topic.
#[derive(Debug, Clone)]
pub struct Topic {
    /// The name given to the Kafka cluster. The topic's offsets are logged under this name.
    pub cluster: String,
    /// The address and client properties of the cluster.
    pub brokers: Brokers,
    /// The topic's name in Kafka.
    pub name: String,
    /// Whether each message is a diff file rather than an event.
    pub is_corrections: bool,
    /// A topic of the same cluster that rejected messages are copied to.
    pub dead_letters: Option<String>,
    /// The options for parsing the messages.
    pub reading: Reading,
}

impl Topic {
    /// Returns the topic's source name, `kafka/CLUSTER/TOPIC`.
    pub fn source(&self) -> String {
        format!("kafka/{}/{}", self.cluster, self.name)
    }
}

/// Messages that a source should have read but that the brokers do not have.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Gap {
    /// Messages were deleted before they were read. Holds the missing offsets of each affected partition.
    Deleted(BTreeMap<i32, Range<i64>>),
    /// The topic was deleted and created again. Holds the next offset to read in each partition of the old topic.
    Recreated(BTreeMap<i32, i64>),
    /// Partitions were truncated to before the read position. Holds the offset from which each of them has changed.
    Truncated(BTreeMap<i32, i64>),
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let onward = |all: &BTreeMap<i32, i64>| {
            all.iter().map(|(it, next)| format!("partition {it} from offset {next} on")).collect()
        };
        let (what, parts): (_, Vec<_>) = match self {
            Self::Deleted(all) => {
                let parts = all
                    .iter()
                    .map(|(it, gone)| format!("partition {it} offsets {} to {}", gone.start, gone.end - 1));
                ("messages were deleted before they were read", parts.collect())
            }
            Self::Recreated(all) => {
                ("the topic has been created anew, and whatever the old one had is gone", onward(all))
            }
            Self::Truncated(all) => {
                ("the topic's log has been cut back, and messages may be gone", onward(all))
            }
        };
        write!(f, "{what}: {}", parts.join(", "))
    }
}

/// The health and progress of a Kafka source.
#[derive(Debug, Clone, Default)]
pub struct SourceStatus {
    /// The gap that has stopped the source. It stays set until the gap is accepted.
    pub gap: Option<Gap>,
    /// The error, other than a gap, that currently keeps the source from reading.
    pub problem: Option<String>,
    /// Whether the source is waiting for room in the engine's queue, or for the schema registry.
    pub is_paused: bool,
    /// How many offsets the source is behind the last known end of the topic.
    pub lag_records: u64,
    /// The time up to which the topic is known to be completely read, in Unix milliseconds, or 0 if none is known yet.
    pub complete_ms: i64,
}

/// A handle to a topic that a background thread reads until the service closes.
pub struct TopicSource {
    pub(super) topic: Topic,
    pub(super) service: Arc<Service>,
    pub(super) status: Mutex<SourceStatus>,
    /// A lock that serializes calls to `accept_gap`.
    pub(super) accepting: Mutex<()>,
    pub(super) schema_waits: Mutex<SchemaWaits>,
}

/// Which schemas a source waits for, by id.
#[derive(Default)]
pub(super) struct SchemaWaits {
    /// The schema that cannot be used and has paused the source.
    pub(super) unusable: Option<u32>,
    /// The schemas whose messages are rejected without a wait.
    pub(super) given_up: BTreeSet<u32>,
}

impl TopicSource {
    /// Returns the source name, `kafka/CLUSTER/TOPIC`.
    pub fn name(&self) -> String {
        self.topic.source()
    }

    /// Returns a copy of the source's current status.
    pub fn status(&self) -> SourceStatus {
        self.update(|status| status.clone())
    }

    /// Returns the offsets that the service has logged for this source.
    pub(super) fn logged(&self) -> Offsets {
        self.service.state().offsets.get(&self.name()).cloned().unwrap_or_default()
    }

    pub(super) fn update<T>(&self, change: impl FnOnce(&mut SourceStatus) -> T) -> T {
        change(&mut self.status.lock())
    }

    /// Sets or clears the status's problem. Writes a log line only when the source starts or stops failing.
    pub(super) fn report(&self, problem: Option<&KafkaProblem>) {
        let (source, brokers) = (self.name(), &self.topic.brokers);
        let problem = problem.map(|problem| format!("{brokers:?}: {problem}"));
        match (self.update(|status| std::mem::replace(&mut status.problem, problem.clone())), problem) {
            (None, Some(problem)) => {
                tracing::error!(source, "the topic cannot be read, and is tried again: {problem}")
            }
            (Some(_), None) => tracing::info!(source, "the topic is read again"),
            _ => {}
        }
    }
}

impl SourceStatus {
    /// Returns the word for how the source is doing, as `/v1/status` shows it.
    pub fn state(&self) -> &'static str {
        match self {
            Self { gap: Some(_), .. } => "stopped",
            Self { is_paused: true, .. } => "paused",
            Self { problem: Some(_), .. } => "failing",
            Self { complete_ms: 0, .. } => "starting",
            _ => "reading",
        }
    }

    /// Returns how long ago the topic was last known to be read in full, if it ever was.
    pub fn lag_seconds(&self) -> Option<u64> {
        let behind_ms = jiff::Timestamp::now().as_millisecond() - self.complete_ms;
        (self.complete_ms > 0).then(|| behind_ms.max(0) as u64 / 1000)
    }
}

#[cfg(not(feature = "kafka"))]
#[expect(missing_docs, reason = "a build without Kafka has no topics to call these on")]
impl TopicSource {
    pub fn start(topic: Topic, _: Arc<Service>) -> std::io::Result<Arc<Self>> {
        match topic.brokers {}
    }

    pub fn accept_gap(&self) -> Result<Option<u64>, KafkaProblem> {
        match self.topic.brokers {}
    }
}

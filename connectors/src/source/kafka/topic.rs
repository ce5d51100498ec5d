//! A topic to read, and how far its reading has come.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use clicktally_engine::Offsets;
use clicktally_engine::service::Service;
use parking_lot::Mutex;

use crate::formats::Reading;
use crate::kafka::{Brokers, KafkaProblem};

/// A topic to read.
#[derive(Debug, Clone)]
pub struct Topic {
    /// The name of its cluster, which its offsets are logged under.
    pub cluster: String,
    /// That cluster.
    pub brokers: Brokers,
    /// Its name.
    pub name: String,
    /// Whether each message is a diff file, and not an event.
    pub is_corrections: bool,
    /// A topic of the same cluster that rejected messages are copied to.
    pub dead_letters: Option<String>,
    /// How its messages are read.
    pub reading: Reading,
}

impl Topic {
    /// Its name as a source.
    pub fn source(&self) -> String {
        format!("kafka/{}/{}", self.cluster, self.name)
    }
}

/// Messages that a source should have read and cannot.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Gap {
    /// These offsets of these partitions are gone.
    Deleted(BTreeMap<i32, Range<i64>>),
    /// The topic is another of the same name. This is how far each partition of the old one was read.
    Recreated(BTreeMap<i32, i64>),
    /// These partitions no longer have all that was read of them, up to these offsets.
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

/// How a source is doing.
#[derive(Debug, Clone, Default)]
pub struct SourceStatus {
    /// What it has stopped at, until that is accepted.
    pub gap: Option<Gap>,
    /// What else keeps it from reading just now.
    pub problem: Option<String>,
    /// Whether it is waiting for room in the engine.
    pub is_paused: bool,
    /// How many offsets it is behind, as last seen.
    pub lag_records: u64,
    /// The time up to which it is known to have read everything, in Unix milliseconds; 0 before the first.
    pub complete_ms: i64,
}

/// A topic that is being read, until the service closes.
pub struct TopicSource {
    pub(super) topic: Topic,
    pub(super) service: Arc<Service>,
    pub(super) status: Mutex<SourceStatus>,
    /// One acceptance at a time.
    pub(super) accepting: Mutex<()>,
}

impl TopicSource {
    /// Its name.
    pub fn name(&self) -> String {
        self.topic.source()
    }

    /// How it is doing.
    pub fn status(&self) -> SourceStatus {
        self.update(|status| status.clone())
    }

    pub(super) fn logged(&self) -> Offsets {
        self.service.state().offsets.get(&self.name()).cloned().unwrap_or_default()
    }

    pub(super) fn update<T>(&self, change: impl FnOnce(&mut SourceStatus) -> T) -> T {
        change(&mut self.status.lock())
    }

    /// Logs only when it starts or stops having one.
    pub(super) fn report(&self, problem: Option<&KafkaProblem>) {
        let (source, brokers) = (self.name(), &self.topic.brokers);
        let problem = problem.map(|problem| format!("{brokers:?}: {problem}"));
        match (self.update(|status| std::mem::replace(&mut status.problem, problem.clone())), problem) {
            (None, Some(problem)) => {
                tracing::error!(source, "Kafka cannot be read, and is tried again: {problem}")
            }
            (Some(_), None) => tracing::info!(source, "Kafka is read again"),
            _ => {}
        }
    }
}

impl SourceStatus {
    /// Returns the word for how the source is doing, as `/v1/status` shows it.
    pub fn state(&self) -> &'static str {
        match self {
            Self { gap: Some(_), .. } => "stopped",
            Self { problem: Some(_), .. } => "failing",
            Self { is_paused: true, .. } => "paused",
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

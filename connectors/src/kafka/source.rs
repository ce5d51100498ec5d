//! One topic of one cluster, as a source of events or of corrections.
//!
//! Where it has got to is logged in the epoch of the messages that this covers, and only that rules. So any
//! failure is met the same way: drop the consumer, and start another from what is logged.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use clicktally_engine::service::{Service, Unavailable};
use clicktally_engine::{Batch, Mark, Offsets};

use super::session::{Session, Stop};
use super::survey::{Edge, Survey, offsets};
use super::{Brokers, KafkaProblem};
use crate::read::Reading;

const RETRY: Duration = Duration::from_secs(1);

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
    status: Mutex<SourceStatus>,
    /// One acceptance at a time.
    accepting: Mutex<()>,
}

impl TopicSource {
    /// Starts a thread that reads it.
    pub fn start(topic: Topic, service: Arc<Service>) -> std::io::Result<Arc<Self>> {
        let source = Arc::new(Self { topic, service, status: Mutex::default(), accepting: Mutex::default() });
        let shared = Arc::clone(&source);
        clicktally_engine::spawn("kafka", move || shared.run()).map(|_| source)
    }

    /// Its name.
    pub fn name(&self) -> String {
        self.topic.source()
    }

    /// How it is doing.
    pub fn status(&self) -> SourceStatus {
        self.update(|status| status.clone())
    }

    /// Gives up what is missing, as it is now, and goes on from the first message after it; a topic that is new or
    /// was cut back is read from its start. Says how many offsets are known lost; `None` if it has not stopped.
    pub fn accept_gap(&self) -> Result<Option<u64>, KafkaProblem> {
        let _turn = self.accepting.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(gap) = self.status().gap else { return Ok(None) };
        let (consumer, name) = (self.topic.brokers.consumer()?, &self.topic.name);
        let Survey { topic_id, partitions, .. } = Survey::take(&consumer, name)?;
        let (mut next, logged) = (offsets(&consumer, name, &partitions, Edge::Start)?, self.logged());
        let mut lost = 0;
        for (partition, start) in &mut next {
            let read = logged.next.get(partition).copied().unwrap_or(0);
            match &gap {
                Gap::Recreated(_) => lost += *start as u64,
                Gap::Truncated(cut) if cut.contains_key(partition) => {}
                _ => (lost, *start) = (lost + (*start - read).max(0) as u64, read.max(*start)),
            }
        }
        // With the old id, a topic that has been created anew since is the next gap.
        let topic_id = if let Gap::Recreated(_) = gap { topic_id } else { logged.topic_id };
        let mark =
            Mark::Offsets(self.name(), Offsets { topic_id, next, gaps: 1, lost, ..Offsets::default() });
        let batch = Batch { source: self.name(), ..Batch::default() };
        self.service
            .ingest_patiently(batch, mark, || {})
            .and_then(|it| it.wait())
            .map_err(|it| KafkaProblem(it.to_string()))?;
        tracing::warn!(source = self.name(), lost, "a gap was accepted: {gap}");
        self.update(|status| status.gap = None);
        Ok(Some(lost))
    }

    pub(super) fn logged(&self) -> Offsets {
        self.service.books().offsets.get(&self.name()).cloned().unwrap_or_default()
    }

    pub(super) fn update<T>(&self, change: impl FnOnce(&mut SourceStatus) -> T) -> T {
        change(&mut self.status.lock().unwrap_or_else(PoisonError::into_inner))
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

    fn run(&self) {
        loop {
            match self.status().gap.is_none().then(|| Session::run(self)) {
                None => {}
                Some(Stop::Service(Unavailable::Closed)) => return,
                Some(Stop::Service(error)) => self.report(Some(&KafkaProblem(error.to_string()))),
                Some(Stop::Kafka(problem)) => self.report(Some(&problem)),
                Some(Stop::Gap(gap)) => {
                    let source = self.name();
                    tracing::error!(
                        "{source} has stopped: {gap}. To go on without them, POST /v1/gaps?source={source}"
                    );
                    self.update(|status| (status.gap, status.problem) = (Some(gap), None));
                }
            }
            std::thread::sleep(RETRY);
        }
    }
}

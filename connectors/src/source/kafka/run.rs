//! Runs a topic's reader thread, which starts a new consumer session after each failure. A gap in the topic stops the
//! thread from reading until an operator accepts the gap.

use std::sync::Arc;
use std::time::Duration;

use clicktally_engine::service::{Service, Unavailable};
use clicktally_engine::{Batch, Mark, Offsets};
use parking_lot::Mutex;

use super::session::{Session, Stop};
use super::topic::{Gap, Topic, TopicSource};
use crate::kafka::{Edge, KafkaProblem, Survey, offsets};

const RETRY: Duration = Duration::from_secs(1);

impl TopicSource {
    /// Starts a thread that reads `topic` into `service` until the service closes.
    pub fn start(topic: Topic, service: Arc<Service>) -> std::io::Result<Arc<Self>> {
        let source = Arc::new(Self { topic, service, status: Mutex::default(), accepting: Mutex::default() });
        let shared = Arc::clone(&source);
        clicktally_engine::spawn("kafka", move || shared.run()).map(|_| source)
    }

    /// Accepts the loss of the messages that are missing at this moment, and resumes from the first message after them.
    /// A topic that was recreated, or a partition that was truncated, is read from its start.
    ///
    /// Returns how many offsets are known to be lost, or `None` if the source has not stopped at a gap.
    pub fn accept_gap(&self) -> Result<Option<u64>, KafkaProblem> {
        let _turn = self.accepting.lock();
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
        // Other gaps keep the logged topic id, so a topic that was recreated meanwhile shows up as the next gap.
        let topic_id = if let Gap::Recreated(_) = gap { topic_id } else { logged.topic_id };
        let mark =
            Mark::Offsets(self.name(), Offsets { topic_id, next, gaps: 1, lost, ..Offsets::default() });
        let batch = Batch { source: self.name(), ..Batch::default() };
        self.service
            .ingest_patiently(batch, Some(mark), || {})
            .and_then(|it| it.wait())
            .map_err(|it| KafkaProblem(it.to_string()))?;
        tracing::warn!(source = self.name(), lost, "a gap was accepted: {gap}");
        self.update(|status| status.gap = None);
        Ok(Some(lost))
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

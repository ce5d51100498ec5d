//! Runs the thread of a session that surveys the topic, and commits the logged offsets to the consumer group.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::error::KafkaResult;
use rdkafka::{Offset, TopicPartitionList};

use super::topic::TopicSource;
use crate::kafka::{Context, KafkaProblem, Survey};

/// How often the topic's end offsets are fetched, and the logged offsets are committed to the consumer group.
const SURVEY: Duration = Duration::from_secs(1);

/// Surveys the topic and commits the logged offsets periodically, until `ended` disconnects.
///
/// This runs on its own thread, so that a slow broker does not hold up reading from the others.
pub(super) fn survey(
    source: &TopicSource,
    consumer: &BaseConsumer<Context>,
    to: &Sender<Result<Survey, KafkaProblem>>,
    ended: &Receiver<()>,
) {
    let mut committed = (BTreeMap::new(), Instant::now());
    loop {
        let survey = Survey::take(consumer, &source.topic.name);
        if survey.as_ref().is_ok_and(|survey| survey.ends.is_ok()) {
            consumer.context().forget_trouble();
        }
        let _ = to.try_send(survey);
        if ended.recv_timeout(SURVEY) != Err(RecvTimeoutError::Timeout) {
            return;
        }
        // The commit only serves tools that show a consumer group's lag, so a failed one is left to a later commit.
        let logged = source.logged().next;
        if !logged.is_empty() && (logged != committed.0 || committed.1.elapsed() > SURVEY * 30) {
            let _ =
                list(&source.topic.name, &logged).and_then(|list| consumer.commit(&list, CommitMode::Async));
            committed = (logged, Instant::now());
        }
    }
}

pub(super) fn list(topic: &str, offsets: &BTreeMap<i32, i64>) -> KafkaResult<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    offsets
        .iter()
        .try_for_each(|(number, next)| list.add_partition_offset(topic, *number, Offset::Offset(*next)))
        .map(|()| list)
}

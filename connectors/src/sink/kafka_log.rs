//! Reads back the topics of a Kafka sink, and notices when a topic has lost messages.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::{Message, Offset, TopicPartitionList};
use serde::{Deserialize, Serialize};

use super::target::SinkError;
use crate::kafka::{
    Brokers, Context, Edge, KafkaProblem, PATIENCE, Survey, authenticate, offsets, partitions,
};

/// Which offsets a topic holds. Compaction changes none of this.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Extent {
    /// The topic's id, in hex.
    id: String,
    starts: BTreeMap<i32, i64>,
    ends: BTreeMap<i32, i64>,
}

impl Extent {
    pub(super) fn of(surveyor: &BaseConsumer<Context>, topic: &str) -> Result<Self, KafkaProblem> {
        let Survey { topic_id, partitions, ends, .. } = Survey::take(surveyor, topic)?;
        Ok(Self {
            id: format!("{topic_id:x}"),
            starts: offsets(surveyor, topic, &partitions, Edge::Start)?,
            ends: ends?,
        })
    }

    /// Returns whether the topic still has every offset that it had `before`.
    pub(super) fn covers(&self, before: &Self) -> bool {
        self.id == before.id
            && before.starts.iter().all(|(partition, start)| self.starts.get(partition) <= Some(start))
            && before.ends.iter().all(|(partition, end)| self.ends.get(partition) >= Some(end))
    }

    /// Returns the extent with the ends that the topic has `now`. The starts stay, so that a deletion is noticed later.
    pub(super) fn grown_to(self, now: Self) -> Self {
        Self { ends: now.ends, ..self }
    }
}

/// Visits the key and value of each committed message in the final `last` offsets of each partition.
pub(super) fn read(
    brokers: &Brokers,
    topic: &str,
    last: i64,
    mut visit: impl FnMut(&[u8], &[u8]) -> io::Result<()>,
) -> Result<(), SinkError> {
    let consumer = brokers.finite_consumer()?;
    let explain = |error| consumer.context().explain(&error);
    let all = partitions(&consumer, topic)?;
    let (starts, mut ends) =
        (offsets(&consumer, topic, &all, Edge::Start)?, offsets(&consumer, topic, &all, Edge::End)?);
    ends.retain(|partition, end| starts.get(partition).is_some_and(|start| start < end));
    let mut list = TopicPartitionList::new();
    for (partition, end) in &ends {
        list.add_partition_offset(topic, *partition, Offset::Offset(starts[partition].max(end - last)))
            .map_err(explain)?;
    }
    consumer.assign(&list).map_err(explain)?;
    let (mut open, mut heard) = (BTreeSet::from_iter(ends.into_keys()), Instant::now());
    while !open.is_empty() {
        authenticate(consumer.client())?;
        match consumer.poll(Duration::from_millis(100)) {
            Some(Ok(message)) => {
                visit(message.key().unwrap_or_default(), message.payload().unwrap_or_default())?;
                heard = Instant::now();
            }
            Some(Err(KafkaError::PartitionEOF(partition))) => _ = open.remove(&partition),
            Some(Err(error)) if !Context::is_passing(&error) => return Err(explain(error).into()),
            _ => {}
        }
        if heard.elapsed() > PATIENCE * 6 {
            return Err(KafkaProblem(format!("topic {topic} could not be read to its end")).into());
        }
    }
    Ok(())
}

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
    /// The number of partitions that the topic had when it was first written.
    first_partitions: u32,
}

impl Extent {
    pub(super) fn of(surveyor: &BaseConsumer<Context>, topic: &str) -> Result<Self, KafkaProblem> {
        let Survey { topic_id, partitions, ends, .. } = Survey::take(surveyor, topic)?;
        Ok(Self {
            id: format!("{topic_id:x}"),
            starts: offsets(surveyor, topic, &partitions, Edge::Start)?,
            ends: ends?,
            first_partitions: partitions.len() as u32,
        })
    }

    /// Returns the extent with the number of partitions that the same topic was written with `before`.
    pub(super) fn partitioned_as(self, before: Option<&Self>) -> Self {
        Self {
            first_partitions: before.filter(|it| it.id == self.id).unwrap_or(&self).first_partitions,
            ..self
        }
    }

    /// Returns a key's partition, as the Java client's murmur2 chooses it. Partitions that were added later are not
    /// used, because a key that moved would leave its old value behind.
    pub(super) fn partition_of(&self, key: &[u8]) -> i32 {
        const MIX: u32 = 0x5bd1_e995;
        let (words, rest) = key.as_chunks();
        let mut hash = words.iter().fold(0x9747_b28c ^ key.len() as u32, |hash, word| {
            let word = u32::from_le_bytes(*word).wrapping_mul(MIX);
            hash.wrapping_mul(MIX) ^ (word ^ word >> 24).wrapping_mul(MIX)
        });
        if !rest.is_empty() {
            hash = (hash ^ rest.iter().rfold(0, |word, &byte| word << 8 | u32::from(byte))).wrapping_mul(MIX);
        }
        let hash = (hash ^ hash >> 13).wrapping_mul(MIX);
        (((hash ^ hash >> 15) & 0x7fff_ffff) % self.first_partitions.max(1)) as i32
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

#[cfg(test)]
mod tests {
    use rdkafka::bindings::rd_kafka_msg_partitioner_murmur2;

    use super::*;

    /// An earlier release left the choice to librdkafka, and its keys must stay where they are.
    #[test]
    #[allow(unsafe_code, reason = "the crate does not wrap the partitioner")]
    fn keys_go_where_librdkafka_puts_them() {
        let extent = Extent { id: String::new(), starts: [].into(), ends: [].into(), first_partitions: 1009 };
        let text = r#"{"time":"2026-05-28T20:26:00Z","ad_id":"é靴"}"#.as_bytes();
        for key in (1..text.len()).map(|start| &text[start..]) {
            let null = std::ptr::null_mut();
            // SAFETY: The function reads only the key.
            let expected = unsafe {
                rd_kafka_msg_partitioner_murmur2(
                    std::ptr::null(),
                    key.as_ptr().cast(),
                    key.len(),
                    1009,
                    null,
                    null,
                )
            };
            assert_eq!(extent.partition_of(key), expected);
        }
    }
}

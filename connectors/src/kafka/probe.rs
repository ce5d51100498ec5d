//! Looks at single messages of a topic, to tell a log that was truncated from one that was only compacted.
//!
//! Each message carries the epoch of the partition's leader that wrote it, and these epochs never fall along the log.
//! After a truncation, a new leader writes at offsets that were already read, with a higher epoch than any read so far.

use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message, Offset, TopicPartitionList};

use super::brokers::{Brokers, Context, PATIENCE};
use super::problem::KafkaProblem;
use super::survey::{Edge, offsets};

/// Returns a message's leader epoch, or `None` from brokers before Kafka 2.1.
#[allow(unsafe_code, reason = "the crate does not wrap this accessor")]
#[inline]
pub(crate) fn leader_epoch(message: &BorrowedMessage<'_>) -> Option<i32> {
    // SAFETY: The pointer is to a message that is alive while it is borrowed.
    Some(unsafe { rdkafka::bindings::rd_kafka_message_leader_epoch(message.ptr()) })
        .filter(|epoch| *epoch >= 0)
}

/// A reader of the committed messages of one partition.
pub(crate) struct Probe<'a> {
    consumer: BaseConsumer<Context>,
    topic: &'a str,
    partition: i32,
}

impl<'a> Probe<'a> {
    pub(crate) fn new(brokers: &Brokers, topic: &'a str, partition: i32) -> Result<Self, KafkaProblem> {
        Ok(Self { consumer: brokers.finite_consumer()?, topic, partition })
    }

    /// Returns the offset from which the log no longer has what was read, or `None` if it was not truncated. `next` is
    /// the first offset that was not read, and `epoch` is the leader epoch of the last message that was.
    pub(crate) fn truncation(&self, next: i64, epoch: i32) -> Result<Option<i64>, KafkaProblem> {
        let mut cut = self.edge(Edge::End)?.min(next);
        let (mut low, mut high) = (self.edge(Edge::Start)?, cut);
        while low < high {
            let middle = low.midpoint(high);
            match self.first_from(middle)?.filter(|(offset, _)| *offset < high) {
                Some((offset, found)) if found <= Some(epoch) => low = offset + 1,
                Some((offset, _)) => (cut, high) = (offset, middle),
                None => high = middle,
            }
        }
        // The offsets between the last old message and the first new one hold no message, so reading resumes after the old.
        Ok((cut < next).then_some(low.min(cut)))
    }

    /// Returns the end of the committed messages, if compaction has left none from `offset` up to there.
    pub(crate) fn empty_until(&self, offset: i64) -> Result<Option<i64>, KafkaProblem> {
        let end = self.edge(Edge::End)?;
        Ok((offset < end && self.first_from(offset)?.is_none_or(|(first, _)| first >= end)).then_some(end))
    }

    fn edge(&self, edge: Edge) -> Result<i64, KafkaProblem> {
        Ok(offsets(&self.consumer, self.topic, &[self.partition], edge)?.into_values().next().unwrap_or(0))
    }

    /// Returns the offset and the leader epoch of the first message at or after `offset`, if there is one.
    fn first_from(&self, offset: i64) -> Result<Option<(i64, Option<i32>)>, KafkaProblem> {
        let explain = |error| self.consumer.context().explain(&error);
        let mut list = TopicPartitionList::new();
        list.add_partition_offset(self.topic, self.partition, Offset::Offset(offset)).map_err(explain)?;
        self.consumer.assign(&list).map_err(explain)?;
        let start = Instant::now();
        while start.elapsed() < PATIENCE * 2 {
            match self.consumer.poll(Duration::from_millis(100)) {
                Some(Ok(message)) => return Ok(Some((message.offset(), leader_epoch(&message)))),
                Some(Err(KafkaError::PartitionEOF(_))) => return Ok(None),
                Some(Err(error)) if !Context::is_passing(&error) => return Err(explain(error)),
                _ => {}
            }
        }
        Err(KafkaProblem(format!("partition {} of {} does not answer", self.partition, self.topic)))
    }
}

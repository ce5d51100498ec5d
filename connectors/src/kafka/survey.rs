//! Fetches a topic's metadata from the brokers: its id, its partitions, and their start and end offsets.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::{Offset, TopicPartitionList, bindings as native};

use super::brokers::{Context, PATIENCE, authenticate};
use super::problem::KafkaProblem;

/// A topic's metadata at one point in time.
pub(crate) struct Survey {
    /// The time just before the metadata was requested, in Unix milliseconds.
    pub(crate) at_ms: i64,
    /// The topic's UUID, or 0 from brokers before Kafka 2.8, which have no topic ids.
    pub(crate) topic_id: u128,
    pub(crate) partitions: Vec<i32>,
    /// The end offset of each partition. It is an error if any partition's leader is down, but the other partitions can
    /// still be read then.
    pub(crate) ends: Result<BTreeMap<i32, i64>, KafkaProblem>,
}

impl Survey {
    /// Surveys a topic with a [surveyor](super::Brokers::surveyor).
    pub(crate) fn take(consumer: &BaseConsumer<Context>, topic: &str) -> Result<Self, KafkaProblem> {
        // Nothing else polls a surveyor. Polling runs the callbacks that record why a connection fails.
        let drain = || while consumer.poll(Duration::from_millis(1)).is_some() {};
        drain();
        Self::ask(consumer, topic).map_err(|problem| {
            drain();
            consumer.context().with_trouble(problem)
        })
    }

    fn ask(consumer: &BaseConsumer<Context>, topic: &str) -> Result<Self, KafkaProblem> {
        let at_ms = jiff::Timestamp::now().as_millisecond();
        let (topic_id, partitions) = describe(consumer, topic)?;
        Ok(Self { at_ms, topic_id, ends: offsets(consumer, topic, &partitions, Edge::End), partitions })
    }
}

/// Returns a topic's UUID, or 0 if it has none, and its partitions.
pub(crate) fn describe(
    consumer: &BaseConsumer<Context>,
    topic: &str,
) -> Result<(u128, Vec<i32>), KafkaProblem> {
    let (partitions, broker) = metadata(consumer, topic)?;
    let id = topic_id(consumer, topic, broker)
        .ok_or_else(|| KafkaProblem(format!("topic {topic} cannot be described")))?;
    Ok((id, partitions))
}

pub(crate) fn partitions(consumer: &BaseConsumer<Context>, topic: &str) -> Result<Vec<i32>, KafkaProblem> {
    Ok(metadata(consumer, topic)?.0)
}

/// Returns a topic's partitions, and the id of a broker that is likely to be up.
fn metadata(consumer: &BaseConsumer<Context>, topic: &str) -> Result<(Vec<i32>, i32), KafkaProblem> {
    authenticate(consumer.client())?;
    let metadata =
        consumer.fetch_metadata(Some(topic), PATIENCE).map_err(|error| consumer.context().explain(&error))?;
    match metadata.topics().iter().find_map(|topic| topic.error()).map(RDKafkaErrorCode::from) {
        Some(code) => Err(KafkaProblem(format!("topic {topic}: {code}; create it, and allow reading it"))),
        None => {
            let partitions = metadata.topics().iter().flat_map(|topic| topic.partitions()).map(|it| it.id());
            // A bootstrap broker, which is known only by its address, answers without a broker id.
            let answered = Some(metadata.orig_broker_id()).filter(|id| *id >= 0);
            let listed = metadata.brokers().first().map_or(0, |broker| broker.id());
            Ok((partitions.collect(), answered.unwrap_or(listed)))
        }
    }
}

/// One end of a partition's log.
#[derive(Clone, Copy)]
pub(crate) enum Edge {
    /// The first offset that retention has not deleted.
    Start,
    /// The offset after the last message. For a consumer of committed messages, it stops at the first open transaction.
    End,
}

/// Fetches the start or end offsets of all `partitions` in one call.
pub(crate) fn offsets(
    consumer: &BaseConsumer<Context>,
    topic: &str,
    partitions: &[i32],
    edge: Edge,
) -> Result<BTreeMap<i32, i64>, KafkaProblem> {
    authenticate(consumer.client())?;
    let ask = || {
        let mut list = TopicPartitionList::new();
        // In place of a timestamp, the protocol takes these two values to mean "earliest" and "latest".
        let time = if let Edge::Start = edge { Offset::Beginning } else { Offset::End };
        partitions.iter().try_for_each(|&partition| list.add_partition_offset(topic, partition, time))?;
        let list = consumer.offsets_for_times(list, PATIENCE)?;
        list.elements()
            .iter()
            .map(|it| it.error().map(|()| (it.partition(), it.offset())))
            .collect::<Result<Vec<_>, _>>()
    };
    let found = ask().map_err(|error| consumer.context().explain(&error))?;
    let number = |(partition, offset)| match offset {
        Offset::Offset(offset) => Ok((partition, offset)),
        _ => Err(KafkaProblem(format!("partition {partition} of {topic} gives no offset"))),
    };
    found.into_iter().map(number).collect()
}

/// Fetches a topic's UUID from `broker`, or returns `None` on failure. The UUID may be the only sign that a topic was
/// deleted and created again.
#[allow(unsafe_code, reason = "the crate does not wrap DescribeTopics")]
fn topic_id(consumer: &BaseConsumer<Context>, topic: &str, broker: i32) -> Option<u128> {
    let (client, name) = (consumer.client().native_ptr(), CString::new(topic).ok()?);
    // SAFETY: The client outlives the call. librdkafka copies the name and the options. Each object created here is
    // destroyed once, after its last use. The descriptions belong to the event and are read before it is destroyed.
    unsafe {
        let (queue, topics) = (
            native::rd_kafka_queue_new(client),
            native::rd_kafka_TopicCollection_of_topic_names(&mut name.as_ptr(), 1),
        );
        // By default the request waits for a controller, though any broker can answer it.
        let operation = native::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS;
        let options = native::rd_kafka_AdminOptions_new(client, operation);
        native::rd_kafka_AdminOptions_set_broker(options, broker, std::ptr::null_mut(), 0);
        native::rd_kafka_AdminOptions_set_request_timeout(
            options,
            PATIENCE.as_millis() as i32,
            std::ptr::null_mut(),
            0,
        );
        native::rd_kafka_DescribeTopics(client, topics, options, queue);
        native::rd_kafka_AdminOptions_destroy(options);
        let event = native::rd_kafka_queue_poll(queue, PATIENCE.as_millis() as i32);
        let (mut id, mut count) = (None, 0);
        if !event.is_null() {
            let result = native::rd_kafka_event_DescribeTopics_result(event);
            if !result.is_null()
                && RDKafkaErrorCode::from(native::rd_kafka_event_error(event)) == RDKafkaErrorCode::NoError
            {
                let descriptions = native::rd_kafka_DescribeTopics_result_topics(result, &raw mut count);
                if count == 1 && native::rd_kafka_TopicDescription_error(*descriptions).is_null() {
                    let uuid = native::rd_kafka_TopicDescription_topic_id(*descriptions);
                    let (high, low) = (
                        native::rd_kafka_Uuid_most_significant_bits(uuid),
                        native::rd_kafka_Uuid_least_significant_bits(uuid),
                    );
                    id = Some(u128::from(high.cast_unsigned()) << 64 | u128::from(low.cast_unsigned()));
                }
            }
            native::rd_kafka_event_destroy(event);
        }
        native::rd_kafka_TopicCollection_destroy(topics);
        native::rd_kafka_queue_destroy(queue);
        id
    }
}

//! A Kafka producer that writes each message once and in order, and can wait until the messages are durable.

use std::time::{Duration, Instant};

use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer as _};

use super::brokers::{Brokers, Context, PATIENCE, authenticate};
use super::problem::KafkaProblem;

/// An idempotent Kafka producer. After any error, drop it and create a new one.
pub struct Producer {
    client: BaseProducer<Context>,
    patience: Duration,
}

impl Producer {
    /// Creates a producer that retries each message for `patience`. Fails within seconds if `topic` is unreachable.
    pub fn connect(brokers: &Brokers, topic: &str, patience: Duration) -> Result<Self, KafkaProblem> {
        let timeout = patience.as_millis().clamp(1000, i32::MAX as u128).to_string();
        Self::with(brokers, topic, patience, ("message.timeout.ms", &timeout))
    }

    /// Creates a transactional producer. This fences any other with the same `id` and ends its open transaction.
    pub(crate) fn transactional(brokers: &Brokers, topic: &str, id: &str) -> Result<Self, KafkaProblem> {
        let producer = Self::with(brokers, topic, PATIENCE * 6, ("transactional.id", id))?;
        producer.check(producer.client.init_transactions(producer.patience)).map(|()| producer)
    }

    fn with(
        brokers: &Brokers,
        topic: &str,
        patience: Duration,
        last: (&str, &str),
    ) -> Result<Self, KafkaProblem> {
        // `murmur2_random` assigns keys to the same partitions as the Java client does.
        let defaults = [
            ("enable.idempotence", "true"),
            ("partitioner", "murmur2_random"),
            ("queue.buffering.max.kbytes", "16384"),
            last,
        ];
        let producer = Self { client: brokers.create(&defaults)?, patience };
        producer.reach(topic).map(|()| producer)
    }

    /// Checks that `topic` is reachable. This also creates the topic if the brokers create topics automatically.
    pub(crate) fn reach(&self, topic: &str) -> Result<(), KafkaProblem> {
        authenticate(self.client.client())?;
        let start = Instant::now();
        loop {
            let metadata = self.check(self.client.client().fetch_metadata(Some(topic), PATIENCE))?;
            match metadata.topics().iter().find_map(|topic| topic.error()).map(RDKafkaErrorCode::from) {
                None | Some(RDKafkaErrorCode::LeaderNotAvailable) => return Ok(()),
                // Under KRaft, a broker calls a topic unknown while it is still creating it.
                Some(RDKafkaErrorCode::UnknownTopicOrPartition) if start.elapsed() < PATIENCE => {
                    std::thread::sleep(Duration::from_millis(100));
                }
                Some(code) => {
                    return Err(KafkaProblem(format!(
                        "topic {topic}: {code}; create it, and allow writing to it"
                    )));
                }
            }
        }
    }

    /// Queues a message without a key, blocking while the queue is full.
    pub fn send(&self, topic: &str, value: &[u8]) -> Result<(), KafkaProblem> {
        self.send_record(BaseRecord::to(topic).payload(value), &[])
    }

    pub(crate) fn send_record(
        &self,
        mut record: BaseRecord<'_, [u8], [u8]>,
        headers: &[(&str, &str)],
    ) -> Result<(), KafkaProblem> {
        let add =
            |all: OwnedHeaders, &(key, value): &(&str, &str)| all.insert(Header { key, value: Some(value) });
        record.headers = (!headers.is_empty()).then(|| headers.iter().fold(OwnedHeaders::new(), add));
        loop {
            authenticate(self.client.client())?;
            match self.client.send(record) {
                Ok(()) => return Ok(()),
                // Every queued message is eventually delivered or times out, so this loop ends.
                Err((KafkaError::MessageProduction(RDKafkaErrorCode::QueueFull), unsent)) => record = unsent,
                Err((error, _)) => return self.check(Err(error)),
            }
            self.client.poll(Duration::from_millis(2));
            self.delivered()?;
        }
    }

    /// Blocks until every queued message is on all in-sync replicas, and fails if one could not be delivered.
    pub fn flush(&self) -> Result<(), KafkaProblem> {
        // rdkafka's own `flush` waits in steps of 100 ms, so this polls in shorter steps first.
        let start = Instant::now();
        while self.client.in_flight_count() > 0 && start.elapsed() < self.patience + PATIENCE {
            authenticate(self.client.client())?;
            self.client.poll(Duration::from_millis(2));
            self.delivered()?;
        }
        self.check(self.client.flush(Duration::ZERO)).and_then(|()| self.delivered())
    }

    pub(crate) fn begin(&self) -> Result<(), KafkaProblem> {
        authenticate(self.client.client())?;
        self.check(self.client.begin_transaction())
    }

    pub(crate) fn commit(&self) -> Result<(), KafkaProblem> {
        self.flush().and_then(|()| self.check(self.client.commit_transaction(self.patience)))
    }

    /// Fails if any message of this producer has failed to be delivered.
    fn delivered(&self) -> Result<(), KafkaProblem> {
        let error = self.client.context().undelivered.lock().clone();
        self.check(error.map_or(Ok(()), Err))
    }

    fn check<T>(&self, outcome: KafkaResult<T>) -> Result<T, KafkaProblem> {
        outcome.map_err(|error| {
            // Polling runs the pending callbacks, which record the cause of the error.
            self.client.poll(Duration::from_millis(20));
            self.client.context().explain(&error)
        })
    }
}

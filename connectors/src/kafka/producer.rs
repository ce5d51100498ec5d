//! Writes messages, each once and in order, and knows when they are durable.

use std::time::{Duration, Instant};

use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer as _};

use super::brokers::{Brokers, Context, PATIENCE};
use super::problem::KafkaProblem;

/// An idempotent producer. After an error, make another.
pub struct Producer {
    client: BaseProducer<Context>,
    patience: Duration,
}

impl Producer {
    /// Fails within seconds unless `topic` can be reached. A message is tried for `patience`.
    pub fn connect(brokers: &Brokers, topic: &str, patience: Duration) -> Result<Self, KafkaProblem> {
        let timeout = patience.as_millis().clamp(1000, i32::MAX as u128).to_string();
        Self::with(brokers, topic, patience, ("message.timeout.ms", &timeout))
    }

    /// One whose transactions end those of any other with this id, and bar it from more.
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
        // The partitioner is the one that Java's clients have.
        let defaults = [
            ("enable.idempotence", "true"),
            ("partitioner", "murmur2_random"),
            ("queue.buffering.max.kbytes", "16384"),
            last,
        ];
        let producer = Self { client: brokers.create(&defaults)?, patience };
        producer.reach(topic).map(|()| producer)
    }

    /// Also has the topic created, where the brokers do that.
    pub(crate) fn reach(&self, topic: &str) -> Result<(), KafkaProblem> {
        let metadata = self.check(self.client.client().fetch_metadata(Some(topic), PATIENCE))?;
        match metadata.topics().iter().find_map(|topic| topic.error()).map(RDKafkaErrorCode::from) {
            None | Some(RDKafkaErrorCode::LeaderNotAvailable) => Ok(()),
            Some(code) => {
                Err(KafkaProblem(format!("topic {topic}: {code}; create it, and allow writing to it")))
            }
        }
    }

    /// Queues a message without a key, waiting for room if need be.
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
            match self.client.send(record) {
                Ok(()) => return Ok(()),
                // Each queued message is delivered or fails in time, so this ends.
                Err((KafkaError::MessageProduction(RDKafkaErrorCode::QueueFull), unsent)) => record = unsent,
                Err((error, _)) => return self.check(Err(error)),
            }
            self.client.poll(Duration::from_millis(2));
            self.delivered()?;
        }
    }

    /// Returns once every message is on all in-sync replicas.
    pub fn flush(&self) -> Result<(), KafkaProblem> {
        // The crate's own flush naps for 100 ms at a time.
        let start = Instant::now();
        while self.client.in_flight_count() > 0 && start.elapsed() < self.patience + PATIENCE {
            self.client.poll(Duration::from_millis(2));
            self.delivered()?;
        }
        self.check(self.client.flush(Duration::ZERO)).and_then(|()| self.delivered())
    }

    pub(crate) fn begin(&self) -> Result<(), KafkaProblem> {
        self.check(self.client.begin_transaction())
    }

    pub(crate) fn commit(&self) -> Result<(), KafkaProblem> {
        self.flush().and_then(|()| self.check(self.client.commit_transaction(self.patience)))
    }

    fn delivered(&self) -> Result<(), KafkaProblem> {
        let error = self.client.context().undelivered.lock().clone();
        self.check(error.map_or(Ok(()), Err))
    }

    fn check<T>(&self, outcome: KafkaResult<T>) -> Result<T, KafkaProblem> {
        outcome.map_err(|error| {
            // The reason is among the events that wait.
            self.client.poll(Duration::from_millis(20));
            self.client.context().explain(&error)
        })
    }
}

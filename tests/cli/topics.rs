//! Helpers that write and read Kafka topics without using the product's own Kafka code.

use std::collections::BTreeMap;
use std::time::Duration;

use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::OwnedMessage;
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{BaseProducer, BaseRecord, DefaultProducerContext, Producer};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use serde_json::Value;

pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

/// The flag for a server that reads transactions from the mock cluster, whose markers have no checksum.
pub(crate) const UNCHECKED: &str = "--kafka-property check.crcs=false";

/// librdkafka's mock cluster: one broker on loopback, in this process.
pub(crate) struct Mock(pub(crate) MockCluster<'static, DefaultProducerContext>, pub(crate) Topics);

impl Mock {
    pub(crate) fn new(topics: &[(&str, i32)]) -> Self {
        let cluster = MockCluster::new(1).unwrap();
        topics.iter().for_each(|(name, partitions)| cluster.create_topic(name, *partitions, 1).unwrap());
        let topics = Topics(cluster.bootstrap_servers());
        Self(cluster, topics)
    }
}

/// A client for the topics of one cluster, given by its bootstrap servers.
pub(crate) struct Topics(pub(crate) String);

impl Topics {
    pub(crate) fn config(&self, properties: &[(&str, &str)]) -> ClientConfig {
        let mut config = ClientConfig::new();
        config
            .set("bootstrap.servers", &self.0)
            .extend(properties.iter().map(|(a, b)| (a.to_string(), b.to_string())));
        config
    }

    pub(crate) fn admin(&self) -> AdminClient<DefaultClientContext> {
        self.config(&[]).create().unwrap()
    }

    /// Creates a topic on real brokers, with a replica on each, and waits until it can be read.
    pub(crate) fn create(&self, name: &str, partitions: i32, settings: &[(&str, &str)]) {
        let topic =
            NewTopic::new(name, partitions, TopicReplication::Fixed(self.0.split(',').count() as i32));
        let topic = settings.iter().fold(topic, |topic, (name, value)| topic.set(name, value));
        let (admin, start) = (self.admin(), std::time::Instant::now());
        // A broker listens a moment before the controller counts it.
        while let Err(error) = &wait(admin.create_topics([&topic], &AdminOptions::new())).unwrap()[0] {
            assert!(start.elapsed() < PATIENCE, "{error:?}");
            std::thread::sleep(Duration::from_millis(100));
        }
        while self.consumer().fetch_watermarks(name, partitions - 1, PATIENCE).is_err() {
            assert!(start.elapsed() < PATIENCE * 2);
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    /// Produces (partition, value) messages. An empty value is sent as a tombstone.
    pub(crate) fn produce<'a>(&self, topic: &str, messages: impl IntoIterator<Item = (i32, &'a str)>) {
        let producer = self.config(&[("enable.idempotence", "true")]).create().unwrap();
        send(&producer, topic, messages);
    }

    /// Produces messages in a transaction, and returns the producer with that transaction still open.
    pub(crate) fn begin<'a>(
        &self,
        topic: &str,
        messages: impl IntoIterator<Item = (i32, &'a str)>,
    ) -> BaseProducer {
        let producer: BaseProducer =
            self.config(&[("transactional.id", &format!("test-{topic}"))]).create().unwrap();
        producer.init_transactions(PATIENCE).and_then(|()| producer.begin_transaction()).unwrap();
        send(&producer, topic, messages);
        producer
    }

    pub(crate) fn consumer(&self) -> BaseConsumer {
        let properties = [
            ("group.id", "clicktally"),
            ("enable.auto.commit", "false"),
            ("enable.partition.eof", "true"),
            ("fetch.wait.max.ms", "10"),
            ("auto.offset.reset", "error"),
        ];
        self.config(&properties).create().unwrap()
    }

    /// Returns every committed message of a topic, in order within each partition.
    pub(crate) fn read(&self, topic: &str) -> Vec<OwnedMessage> {
        let (consumer, mut list, mut messages) = (self.consumer(), TopicPartitionList::new(), Vec::new());
        for partition in consumer.fetch_metadata(Some(topic), PATIENCE).unwrap().topics()[0].partitions() {
            list.add_partition_offset(topic, partition.id(), Offset::Beginning).unwrap();
        }
        consumer.assign(&list).unwrap();
        let mut open: Vec<_> = list.elements().iter().map(|it| it.partition()).collect();
        while !open.is_empty() {
            match consumer.poll(PATIENCE).unwrap() {
                Err(KafkaError::PartitionEOF(ended)) => open.retain(|partition| *partition != ended),
                message => messages.push(message.unwrap().detach()),
            }
        }
        messages
    }

    /// Returns the latest value of each key, as log compaction would leave them.
    pub(crate) fn fold(&self, topic: &str) -> Vec<Value> {
        let values: BTreeMap<_, _> = self
            .read(topic)
            .iter()
            .map(|it| (it.key().unwrap().to_vec(), it.payload().map(<[u8]>::to_vec)))
            .collect();
        values.into_values().flatten().map(|value| serde_json::from_slice(&value).unwrap()).collect()
    }
}

fn send<'a>(producer: &BaseProducer, topic: &str, messages: impl IntoIterator<Item = (i32, &'a str)>) {
    for (partition, value) in messages {
        let mut record = BaseRecord::<(), str>::to(topic).partition(partition);
        record.payload = Some(value).filter(|value| !value.is_empty());
        producer.send(record).unwrap();
    }
    producer.flush(PATIENCE).unwrap();
}

/// Polls a future until it is ready, without an async runtime. An admin request always ends, if only by its timeout.
pub(crate) fn wait<T>(future: impl Future<Output = T>) -> T {
    let mut future = std::pin::pin!(future);
    loop {
        match future.as_mut().poll(&mut std::task::Context::from_waker(std::task::Waker::noop())) {
            std::task::Poll::Ready(outcome) => return outcome,
            std::task::Poll::Pending => std::thread::sleep(Duration::from_millis(10)),
        }
    }
}

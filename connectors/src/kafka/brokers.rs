//! The address and properties of a Kafka cluster, and the clients that are made from them.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use rdkafka::config::{FromClientConfigAndContext, RDKafkaLogLevel};
use rdkafka::consumer::{BaseConsumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{DeliveryResult, ProducerContext};
use rdkafka::{ClientConfig, ClientContext};

use super::problem::KafkaProblem;

/// How long a broker has to answer.
pub(crate) const PATIENCE: Duration = Duration::from_secs(5);

/// What exactly-once rests on, which users may not set.
const FIXED: [&str; 9] = [
    "auto.offset.reset",
    "enable.auto.commit",
    "enable.idempotence",
    "isolation.level",
    "acks",
    "request.required.acks",
    "partitioner",
    "bootstrap.servers",
    "metadata.broker.list",
];

/// A Kafka cluster, and how to reach it.
#[derive(Clone)]
pub struct Brokers {
    servers: String,
    properties: BTreeMap<String, String>,
}

impl std::fmt::Debug for Brokers {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.servers)
    }
}

impl Brokers {
    /// Takes `host:port,…` and librdkafka's properties, and checks them without connecting.
    pub fn new(servers: &str, properties: BTreeMap<String, String>) -> Result<Self, KafkaProblem> {
        if servers.is_empty() || servers.contains(['@', ' ', '=']) {
            return Err(KafkaProblem(
                "give brokers as host:port,host:port, and credentials as properties".into(),
            ));
        }
        if let Some(name) = properties.keys().find(|name| FIXED.contains(&name.trim_start_matches("topic.")))
        {
            return Err(KafkaProblem(format!("the property {name} is clicktally's to set")));
        }
        let brokers = Self { servers: servers.to_owned(), properties };
        brokers.config(&[]).create_native_config().map_err(|error| Context::default().explain(&error))?;
        Ok(brokers)
    }

    /// A consumer that is assigned its partitions, and reads only what is committed.
    pub(crate) fn consumer(&self) -> Result<BaseConsumer<Context>, KafkaProblem> {
        self.create(&[
            ("group.id", "clicktally"),
            ("enable.auto.commit", "false"),
            ("enable.auto.offset.store", "false"),
            ("isolation.level", "read_committed"),
            // Any other value would jump over what is missing without a word.
            ("auto.offset.reset", "error"),
            ("queued.max.messages.kbytes", "16384"),
            ("fetch.max.bytes", "16777216"),
            // By default a full queue puts the next fetch off for a second.
            ("fetch.queue.backoff.ms", "10"),
            // Other requests wait behind a fetch on its connection.
            ("fetch.wait.max.ms", "100"),
        ])
    }

    pub(super) fn create<T: FromClientConfigAndContext<Context>>(
        &self,
        defaults: &[(&str, &str)],
    ) -> Result<T, KafkaProblem> {
        self.config(defaults)
            .create_with_context(Context::default())
            .map_err(|error| Context::default().explain(&error))
    }

    fn config(&self, defaults: &[(&str, &str)]) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &self.servers).set("client.id", "clicktally");
        config.set("reconnect.backoff.max.ms", "2000").set_log_level(RDKafkaLogLevel::Debug);
        let given = self.properties.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        defaults.iter().copied().chain(given).for_each(|(name, value)| _ = config.set(name, value));
        config
    }
}

/// Keeps what librdkafka says on the side: a call that fails only says that it timed out.
#[derive(Default)]
pub(crate) struct Context {
    /// The last trouble with a connection.
    trouble: Mutex<Option<String>>,
    /// The first message that could not be delivered.
    pub(super) undelivered: Mutex<Option<KafkaError>>,
}

impl Context {
    pub(crate) fn explain(&self, error: &KafkaError) -> KafkaProblem {
        let trouble = self.trouble.lock();
        KafkaProblem(match (error, &*trouble) {
            // The crate's own message has the value, and the library's may.
            (KafkaError::ClientConfig(_, why, name, _), _) if why.starts_with("No such") => {
                format!("librdkafka has no property {name}")
            }
            (KafkaError::ClientConfig(_, _, name, _), _) => format!("librdkafka refuses the value of {name}"),
            (_, Some(trouble)) => format!("{error}; the last trouble was: {trouble}"),
            (_, None) => error.to_string(),
        })
    }

    pub(crate) fn forget_trouble(&self) {
        self.trouble.lock().take();
    }
}

impl ClientContext for Context {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!(facility, "librdkafka: {message}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        // That all are down follows from the error before, which says why.
        if !matches!(
            error.rdkafka_error_code(),
            Some(RDKafkaErrorCode::AllBrokersDown | RDKafkaErrorCode::PartitionEOF)
        ) {
            *self.trouble.lock() = Some(reason.to_owned());
        }
    }
}

impl ConsumerContext for Context {}

impl ProducerContext for Context {
    type DeliveryOpaque = ();

    fn delivery(&self, outcome: &DeliveryResult<'_>, (): ()) {
        if let Err((error, _)) = outcome {
            self.undelivered.lock().get_or_insert(error.clone());
        }
    }
}

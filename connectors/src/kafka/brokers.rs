//! Holds the address and properties of a Kafka cluster, and creates librdkafka clients from them.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use rdkafka::config::{FromClientConfigAndContext, RDKafkaLogLevel};
use rdkafka::consumer::{BaseConsumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{DeliveryResult, ProducerContext};
use rdkafka::{ClientConfig, ClientContext};

use super::problem::KafkaProblem;

/// The timeout of a request to a broker.
pub(crate) const PATIENCE: Duration = Duration::from_secs(5);

/// The properties that users may not set, because exactly-once processing depends on them.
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

/// The bootstrap servers and client properties of a Kafka cluster. `Debug` omits the properties, which may be secret.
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
    /// Validates `servers` (`host:port,…`) and the librdkafka `properties`, without connecting.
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

    /// Creates a consumer that reads only committed messages. The caller assigns its partitions.
    pub(crate) fn consumer(&self) -> Result<BaseConsumer<Context>, KafkaProblem> {
        self.create(&[
            ("group.id", "clicktally"),
            ("enable.auto.commit", "false"),
            ("enable.auto.offset.store", "false"),
            ("isolation.level", "read_committed"),
            // Any other value would silently skip missing offsets.
            ("auto.offset.reset", "error"),
            ("queued.max.messages.kbytes", "16384"),
            ("fetch.max.bytes", "16777216"),
            // By default, a full queue delays the next fetch by a second.
            ("fetch.queue.backoff.ms", "10"),
            // Fetches are kept short because other requests wait behind a fetch on the same connection.
            ("fetch.wait.max.ms", "100"),
        ])
    }

    /// Creates a client with the given `defaults`, which the user's properties override.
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

/// Records the errors that librdkafka reports through callbacks, since a failed call itself only reports a timeout.
#[derive(Default)]
pub(crate) struct Context {
    /// The most recent connection error.
    trouble: Mutex<Option<String>>,
    /// The error of the first message that could not be delivered.
    pub(super) undelivered: Mutex<Option<KafkaError>>,
}

impl Context {
    /// Converts an error to a message that includes the most recent connection error and no property value.
    pub(crate) fn explain(&self, error: &KafkaError) -> KafkaProblem {
        let trouble = self.trouble.lock();
        KafkaProblem(match (error, &*trouble) {
            // The messages of rdkafka and librdkafka can quote a property's value, which may be a secret.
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
        // `AllBrokersDown` follows an error that gives the cause, so it must not overwrite that error.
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

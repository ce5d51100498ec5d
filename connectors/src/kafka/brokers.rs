//! Holds the address and properties of a Kafka cluster, and creates librdkafka clients from them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use rdkafka::client::Client;
use rdkafka::config::{FromClientConfigAndContext, RDKafkaLogLevel};
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{DeliveryResult, ProducerContext};
use rdkafka::{ClientConfig, ClientContext};

use super::oidc::Oidc;
use super::problem::KafkaProblem;
use super::registry::Registry;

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
    /// A file of further certificates to trust for the registry and the token endpoint.
    ca_file: Option<PathBuf>,
    oidc: Option<Arc<Oidc>>,
    pub(crate) registry: Option<Arc<Registry>>,
}

impl std::fmt::Debug for Brokers {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.servers)
    }
}

impl Brokers {
    /// Validates `servers` (`host:port,…`) and the librdkafka `properties`, without connecting.
    pub fn new(servers: &str, mut properties: BTreeMap<String, String>) -> Result<Self, KafkaProblem> {
        if servers.is_empty() || servers.contains(['@', ' ', '=']) {
            return Err(KafkaProblem(
                "give brokers as host:port,host:port, and credentials as properties".into(),
            ));
        }
        if let Some(name) = properties.keys().find(|name| FIXED.contains(&name.trim_start_matches("topic.")))
        {
            return Err(KafkaProblem(format!("the property {name} is clicktally's to set")));
        }
        let of_brokers = properties.get("ssl.ca.location").map(PathBuf::from).filter(|path| path.is_file());
        let ca_file = properties.remove("https.ca.location").map(PathBuf::from).or(of_brokers);
        let oidc = Oidc::take(&mut properties, ca_file.as_deref()).map_err(KafkaProblem)?.map(Arc::new);
        // The OpenSSL that is built in looks for root certificates only where it was built, unless it is told otherwise.
        if !properties.keys().any(|name| name.starts_with("ssl.ca.")) {
            let given =
                ["SSL_CERT_FILE", "SSL_CERT_DIR"].into_iter().find_map(|name| std::env::var(name).ok());
            properties.insert(
                "ssl.ca.location".into(),
                given.filter(|it| !it.is_empty()).unwrap_or("probe".into()),
            );
        }
        let brokers = Self { servers: servers.to_owned(), properties, ca_file, oidc, registry: None };
        brokers.config(&[]).create_native_config().map_err(|error| Context::default().explain(&error))?;
        Ok(brokers)
    }

    /// Makes the cluster's topics decode their messages with the schema registry at `url`.
    pub fn with_registry(self, url: &str) -> Result<Self, KafkaProblem> {
        Ok(Self { registry: Some(Registry::new(url, self.ca_file.as_deref())?.into()), ..self })
    }

    /// Creates a consumer that reads only committed messages. The caller assigns its partitions.
    pub(crate) fn consumer(&self) -> Result<BaseConsumer<Context>, KafkaProblem> {
        self.consumer_with(&[])
    }

    /// Creates a consumer that also reports when it has reached the end of a partition.
    pub(crate) fn finite_consumer(&self) -> Result<BaseConsumer<Context>, KafkaProblem> {
        self.consumer_with(&[("enable.partition.eof", "true"), ("fetch.wait.max.ms", "10")])
    }

    /// Creates a consumer for metadata only. The end of a partition, as it sees it, includes any open transaction.
    pub(crate) fn surveyor(&self) -> Result<BaseConsumer<Context>, KafkaProblem> {
        self.consumer_with(&[("isolation.level", "read_uncommitted")])
    }

    fn consumer_with(&self, fixed: &[(&str, &str)]) -> Result<BaseConsumer<Context>, KafkaProblem> {
        let mut brokers = self.clone();
        brokers.properties.extend(fixed.iter().map(|&(name, value)| (name.into(), value.into())));
        let consumer: BaseConsumer<_> = brokers.create(&[
            ("group.id", "clicktally"),
            ("check.crcs", "true"),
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
        ])?;
        authenticate(consumer.client()).map(|()| consumer)
    }

    /// Creates a client with the given `defaults`, which the user's properties override.
    pub(super) fn create<T: FromClientConfigAndContext<Context>>(
        &self,
        defaults: &[(&str, &str)],
    ) -> Result<T, KafkaProblem> {
        self.config(defaults)
            .create_with_context(Context { oidc: self.oidc.clone(), ..Context::default() })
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

/// Gives a client a fresh OIDC token if it needs one. It is cheap, and must be called whenever a client is about to be used.
pub(crate) fn authenticate(client: &Client<Context>) -> Result<(), KafkaProblem> {
    let Context { oidc: Some(oidc), token_expires_ms, .. } = &**client.context() else { return Ok(()) };
    let token = oidc.token().map_err(KafkaProblem)?;
    if token_expires_ms.load(Ordering::Relaxed) != token.expires_ms {
        oidc.give(&token, client.native_client()).map_err(KafkaProblem)?;
        token_expires_ms.store(token.expires_ms, Ordering::Relaxed);
    }
    Ok(())
}

/// Records the errors that librdkafka reports through callbacks, since a failed call itself only reports a timeout.
#[derive(Default)]
pub(crate) struct Context {
    /// The most recent connection error.
    trouble: Mutex<Option<String>>,
    /// The error of the first message that could not be delivered.
    pub(super) undelivered: Mutex<Option<KafkaError>>,
    oidc: Option<Arc<Oidc>>,
    /// The expiry of the token that the client has.
    token_expires_ms: AtomicI64,
}

impl Context {
    /// Converts an error to a message that includes the most recent connection error and no property value.
    pub(crate) fn explain(&self, error: &KafkaError) -> KafkaProblem {
        match error {
            // The messages of rdkafka and librdkafka can quote a property's value, which may be a secret.
            KafkaError::ClientConfig(_, why, name, _) if why.starts_with("No such") => {
                KafkaProblem(format!("librdkafka has no property {name}"))
            }
            KafkaError::ClientConfig(_, _, name, _) => {
                KafkaProblem(format!("librdkafka refuses the value of {name}"))
            }
            _ => self.with_trouble(KafkaProblem(error.to_string())),
        }
    }

    /// Adds the most recent connection error to a message, unless the message has it.
    pub(super) fn with_trouble(&self, problem: KafkaProblem) -> KafkaProblem {
        match self.trouble.lock().as_ref().filter(|trouble| !problem.0.contains(*trouble)) {
            Some(trouble) => KafkaProblem(format!("{problem}; the last trouble was: {trouble}")),
            None => problem,
        }
    }

    /// Returns whether a consumer may go on after an error without missing a message.
    pub(crate) fn is_passing(error: &KafkaError) -> bool {
        use RDKafkaErrorCode::*;
        // librdkafka reconnects by itself after the first four. The group serves only tools that show lag.
        matches!(
            error.rdkafka_error_code(),
            Some(
                BrokerTransportFailure
                    | AllBrokersDown
                    | Resolve
                    | OperationTimedOut
                    | GroupAuthorizationFailed
            )
        )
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
            Some(
                RDKafkaErrorCode::AllBrokersDown
                    | RDKafkaErrorCode::PartitionEOF
                    | RDKafkaErrorCode::GroupAuthorizationFailed
            )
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

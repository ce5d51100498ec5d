//! Defines a sink's settings, and parses the URL of the system that it writes to.

use std::collections::BTreeMap;
use std::time::Duration;

use clicktally_dataflow::{Dimension, Extra};

use super::target::{Form, SinkError};
#[cfg(feature = "databases")]
use super::{clickhouse, mysql};
use crate::kafka::Brokers;

/// The settings of one sink.
#[derive(Debug, Clone)]
pub struct SinkSettings {
    /// The sink's name in the status and the metrics.
    pub name: String,
    /// The system that the sink writes to.
    pub address: Address,
    /// Whether the sink writes all minutes or only settled ones.
    pub form: Form,
    /// The dimensions that rows are grouped by. The other dimensions are written empty.
    pub by: Vec<Dimension>,
    /// The declared dimensions that rows are grouped by too, and the currency if it is always to be written.
    pub extras: Vec<Extra>,
    /// The currency dimension. Rows are grouped by it once there are several, so that no cost adds two.
    pub currency: Extra,
    /// How long after its end a minute expires in Redis.
    pub ttl: Duration,
}

/// The parsed URL of a sink's target. It may contain a password, so `Debug` shows only the kind of system.
#[derive(Clone)]
pub struct Address(pub(super) Place);

/// The connection settings for each kind of target.
#[derive(Clone)]
pub(super) enum Place {
    #[cfg(feature = "databases")]
    Postgres(Box<::postgres::Config>),
    #[cfg(feature = "databases")]
    MySql(::mysql::Opts),
    #[cfg(feature = "databases")]
    Redis(Box<::redis::Client>),
    #[cfg(feature = "databases")]
    ClickHouse(clickhouse::Server),
    Kafka(Brokers, String),
}

impl Address {
    /// Parses a URL without connecting. `properties` are librdkafka properties, and apply only to a Kafka URL.
    pub fn parse(url: &str, properties: BTreeMap<String, String>) -> Result<Self, SinkError> {
        crate::http::install_tls_provider();
        // The drivers' own error messages may quote the URL with its password, so this fixed message replaces them.
        let unreadable = SinkError::Address(
            "its URL cannot be read; percent-encode any odd characters in a password, and for TLS add only sslmode=require (PostgreSQL), ssl-mode=required and ssl-ca=FILE (MySQL), or secure=true and ca=FILE (ClickHouse)",
        );
        if url.matches('@').count() > 1 {
            return Err(unreadable);
        }
        let place = match url.split_once("://").unwrap_or_default() {
            #[cfg(feature = "databases")]
            ("postgres" | "postgresql", _) => {
                url.parse().ok().map(|config| Place::Postgres(Box::new(config)))
            }
            #[cfg(feature = "databases")]
            ("mysql" | "mariadb", rest) => mysql::options(rest).map(Place::MySql),
            #[cfg(feature = "databases")]
            ("redis" | "rediss", _) => {
                ::redis::Client::open(url).ok().map(|client| Place::Redis(Box::new(client)))
            }
            #[cfg(feature = "databases")]
            ("clickhouse", rest) => clickhouse::Server::parse(rest)?.map(Place::ClickHouse),
            #[cfg(not(feature = "databases"))]
            ("postgres" | "postgresql" | "clickhouse" | "mysql" | "mariadb" | "redis" | "rediss", _) => {
                return Err(SinkError::Address(
                    "this build has no database sinks; build it with --features databases",
                ));
            }
            ("kafka", rest) => {
                match rest.split_once('/').filter(|(_, topic)| crate::formats::is_plain_name(topic)) {
                    Some((servers, topic)) => {
                        Some(Place::Kafka(Brokers::new(servers, properties)?, topic.to_owned()))
                    }
                    None => return Err(SinkError::Address("give kafka://host:port/topic")),
                }
            }
            _ => {
                return Err(SinkError::Address(
                    "give a URL that starts with postgres://, mysql://, redis://, clickhouse:// or kafka://",
                ));
            }
        };
        place.map(Self).ok_or(unreadable)
    }

    /// Returns the kind of system: `postgres`, `mysql`, `redis`, `clickhouse` or `kafka`.
    pub fn word(&self) -> &'static str {
        match self.0 {
            #[cfg(feature = "databases")]
            Place::Postgres(_) => "postgres",
            #[cfg(feature = "databases")]
            Place::MySql(_) => "mysql",
            #[cfg(feature = "databases")]
            Place::Redis(_) => "redis",
            #[cfg(feature = "databases")]
            Place::ClickHouse(_) => "clickhouse",
            Place::Kafka(..) => "kafka",
        }
    }
}

impl std::fmt::Debug for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.word())
    }
}

//! Turns the flags and config tables for Kafka sources and for sinks into validated settings.

use std::time::Duration;

use clicktally_connectors::kafka::Brokers;
use clicktally_connectors::sink::{Address, Form, SinkSettings};
use clicktally_connectors::source::Topic;
use clicktally_connectors::{Declarations, Reading, is_plain_name};
use clicktally_dataflow::{By, Dimension};

use crate::config::{Config, KafkaConfig, Properties, SinkConfig};
use crate::outcome::Error;
use crate::units::env;

#[derive(Default, clap::Args)]
pub(crate) struct PropertyArgs {
    /// A property for librdkafka, such as security.protocol=sasl_ssl; can be repeated. The environment variable takes
    /// one property per line, and keeps a password out of the process list
    #[arg(
        long,
        value_name = "NAME=VALUE",
        env = "CLICKTALLY_KAFKA_PROPERTY",
        hide_env_values = true,
        value_delimiter = '\n'
    )]
    kafka_property: Vec<String>,
}

impl PropertyArgs {
    /// Merges a config table's properties, those it takes from environment variables, and the flags. Later ones win.
    pub(crate) fn over(&self, given: &Properties, from_env: &Properties) -> Result<Properties, Error> {
        let mut properties = given.clone();
        for (name, variable) in from_env {
            properties.insert(name.clone(), env(variable)?);
        }
        // The flags are parsed here because clap's error message would repeat a password.
        for property in self.kafka_property.iter().filter(|property| !property.is_empty()) {
            let (name, value) =
                property.split_once('=').ok_or_else(|| usage("--kafka-property", "give NAME=VALUE"))?;
            properties.insert(name.trim().to_owned(), value.to_owned());
        }
        Ok(properties)
    }
}

#[derive(Default, clap::Args)]
#[command(next_help_heading = "Kafka and sinks")]
pub(crate) struct FeedArgs {
    /// Read from these brokers; for several clusters, repeat it and name each, as in eu=host:9092
    #[arg(long, value_name = "[NAME=]BROKERS", env = "CLICKTALLY_KAFKA", value_delimiter = ';')]
    kafka: Vec<String>,
    /// A topic of events to read on each cluster; can be repeated
    #[arg(long, value_name = "NAME", env = "CLICKTALLY_TOPIC", value_delimiter = ',', requires = "kafka")]
    topic: Vec<String>,
    /// A topic whose messages are each a diff file
    #[arg(long, value_name = "NAME", env = "CLICKTALLY_CORRECTIONS_TOPIC", requires = "kafka")]
    corrections_topic: Option<String>,
    /// A topic that rejected messages are copied to
    #[arg(long, value_name = "NAME", env = "CLICKTALLY_DEAD_LETTER_TOPIC", requires = "kafka")]
    dead_letter_topic: Option<String>,
    /// Decode Avro, Protobuf and JSON Schema messages with this registry, as in https://user:password@host
    #[arg(long, value_name = "URL", env = "CLICKTALLY_SCHEMA_REGISTRY", hide_env_values = true)]
    schema_registry: Option<String>,
    #[command(flatten)]
    properties: PropertyArgs,
    /// Keep the counts up to date in postgres://…, mysql://…, redis://…, clickhouse://… or kafka://BROKERS/TOPIC; can be repeated
    #[arg(long, value_name = "URL", env = "CLICKTALLY_SINK", hide_env_values = true, value_delimiter = '\n')]
    sink: Vec<String>,
    /// Like --sink, but write each minute only once it has settled, and again whenever it is restated
    #[arg(
        long,
        value_name = "URL",
        env = "CLICKTALLY_SETTLED_SINK",
        hide_env_values = true,
        value_delimiter = '\n'
    )]
    settled_sink: Vec<String>,
}

impl FeedArgs {
    /// Returns the topics to read, from the flags or, without `--kafka`, from the config file. Event topics are parsed
    /// with `reading`, and correction topics with `plain`.
    #[cfg_attr(
        not(feature = "kafka"),
        expect(unused, clippy::clone_on_copy, reason = "`Brokers::new` always fails")
    )]
    pub(crate) fn topics(
        &self,
        config: &Config,
        reading: &Reading,
        plain: &Reading,
    ) -> Result<Vec<Topic>, Error> {
        let of_flag = |flag: &String| {
            let (name, brokers) =
                flag.split_once('=').map_or((None, &**flag), |(name, it)| (Some(name.into()), it));
            let (corrections_topic, dead_letter_topic) =
                (self.corrections_topic.clone(), self.dead_letter_topic.clone());
            KafkaConfig {
                name,
                brokers: brokers.into(),
                topics: self.topic.clone(),
                corrections_topic,
                dead_letter_topic,
                ..KafkaConfig::default()
            }
        };
        let clusters = if self.kafka.is_empty() {
            config.kafka.clone()
        } else {
            self.kafka.iter().map(of_flag).collect()
        };
        if clusters.is_empty() && self.schema_registry.is_some() {
            return Err(usage(
                "--schema-registry",
                "it decodes Kafka messages, so give --kafka and --topic too",
            ));
        }
        let mut topics = Vec::<Topic>::new();
        for it in clusters {
            let (cluster, properties) = (
                it.name.unwrap_or("default".into()),
                self.properties.over(&it.properties, &it.properties_env)?,
            );
            let brokers =
                Brokers::new(&it.brokers, properties).map_err(|problem| usage("--kafka", problem))?;
            let registry = self.schema_registry.clone().map(Ok).or(it.schema_registry.map(Ok));
            let brokers = match registry.or(it.schema_registry_env.as_deref().map(env)).transpose()? {
                Some(url) => {
                    brokers.with_registry(&url).map_err(|problem| usage("--schema-registry", problem))?
                }
                None => brokers,
            };
            let mut names: Vec<_> =
                it.topics.iter().chain(&it.corrections_topic).chain(&it.dead_letter_topic).collect();
            if it.topics.is_empty() && it.corrections_topic.is_none() {
                return Err(usage("--kafka", "say what to read, with --topic"));
            } else if !names.iter().chain([&&cluster]).all(|name| is_plain_name(name)) {
                return Err(usage(
                    "--kafka",
                    "a cluster's or a topic's name has only letters, digits, . _ and -",
                ));
            } else if topics.iter().any(|topic| topic.cluster == cluster) {
                return Err(usage(
                    "--kafka",
                    "give each cluster a name of its own, as in eu=host:9092; its offsets are kept under that",
                ));
            }
            names.sort();
            if names.windows(2).any(|pair| pair[0] == pair[1]) {
                return Err(usage(
                    "--topic",
                    "name each topic once: for events, for corrections or for dead letters",
                ));
            }
            let events = it.topics.into_iter().map(|name| (name, false, reading));
            for (name, is_corrections, reading) in
                events.chain(it.corrections_topic.map(|name| (name, true, plain)))
            {
                let (cluster, brokers, dead_letters) =
                    (cluster.clone(), brokers.clone(), it.dead_letter_topic.clone());
                topics.push(Topic {
                    cluster,
                    brokers,
                    name,
                    is_corrections,
                    dead_letters,
                    reading: reading.clone(),
                });
            }
        }
        Ok(topics)
    }

    /// Returns the sinks that the flags name or, if they name none, those in the config file.
    pub(crate) fn sinks(
        &self,
        config: &Config,
        declarations: &Declarations,
    ) -> Result<Vec<SinkSettings>, Error> {
        let of_flag =
            |form| move |url: &String| SinkConfig { url: Some(url.clone()), form, ..SinkConfig::default() };
        let given: Vec<_> = self
            .sink
            .iter()
            .map(of_flag(Form::Live))
            .chain(self.settled_sink.iter().map(of_flag(Form::Settled)))
            .collect();
        let (mut sinks, mut urls) = (Vec::<SinkSettings>::new(), Vec::new());
        for it in if given.is_empty() { config.sinks.clone() } else { given } {
            let url = match (it.url, it.url_env) {
                (Some(url), None) => url,
                (None, Some(variable)) => env(&variable)?,
                _ => return Err(usage("[[sinks]]", "each needs either url or url_env")),
            };
            let properties = self.properties.over(&it.properties, &it.properties_env)?;
            let flag = if it.form == Form::Settled { "--settled-sink" } else { "--sink" };
            let address = Address::parse(&url, properties).map_err(|error| usage(flag, error))?;
            let (word, is_redis) = (address.word(), address.word() == "redis");
            let others = sinks.iter().filter(|sink| sink.address.word() == word).count();
            let name =
                it.name.unwrap_or(if others == 0 { word.into() } else { format!("{word}-{}", others + 1) });
            if urls.contains(&url) || !is_plain_name(&name) || sinks.iter().any(|sink| sink.name == name) {
                return Err(usage(
                    flag,
                    "give each sink a target of its own, and a name of letters, digits, . _ and -",
                ));
            }
            if if is_redis { it.form == Form::Settled || it.by.is_some() } else { it.ttl.is_some() } {
                return Err(usage(
                    flag,
                    "Redis has live counters by ad, with a ttl; form and by are for the others",
                ));
            }
            let ttl = if is_redis {
                it.ttl.map_or(Duration::from_secs(2 * 3600), |span| span.0)
            } else {
                Duration::MAX
            };
            if is_redis && !(60..=366 * 86_400).contains(&ttl.as_secs()) {
                return Err(usage("[[sinks]]", "give a ttl from 1m to 366d"));
            }
            let column = |name: &String| match declarations.column(name) {
                Ok(By::Reason) => Err(usage("[[sinks]] by", "a sink's rows cannot be grouped by reason")),
                column => column.map_err(|why| usage("[[sinks]] by", why)),
            };
            let by = it.by.map(|by| by.iter().map(column).collect::<Result<Vec<_>, _>>()).transpose()?;
            let by_default = |column| {
                column == By::Dimension(Dimension::AdId)
                    || !(is_redis || column == By::Extra(declarations.currency))
            };
            let is_kept = |column: By| by.as_ref().map_or(by_default(column), |by| by.contains(&column));
            urls.push(url);
            sinks.push(SinkSettings {
                name,
                address,
                form: it.form,
                by: Dimension::ALL.iter().copied().filter(|it| is_kept(By::Dimension(*it))).collect(),
                extras: declarations.extras().into_iter().filter(|it| is_kept(By::Extra(*it))).collect(),
                currency: declarations.currency,
                ttl,
            });
        }
        Ok(sinks)
    }
}

fn usage(flag: &str, message: impl std::fmt::Display) -> Error {
    Error::Usage(format!("{flag}: {message}"))
}

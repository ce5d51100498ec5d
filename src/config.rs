//! The TOML config file. Flags override it, and so do the environment variables that stand for flags.

use std::collections::BTreeMap;
use std::num::{NonZeroU32, NonZeroU64};
use std::path::{Path, PathBuf};

use clicktally_app::{BillingSettings, Thresholds};
use clicktally_connectors::sink::Form;
use clicktally_connectors::{Webhook, parse_zone};
use clicktally_dataflow::{Kind, Plan, Reason};
use clicktally_engine::service::Follow;
use clicktally_serve::Scope;
use serde::Deserialize;

use crate::outcome::Error;
use crate::units::{Size, Span};

const MAX_WORKERS: usize = 256;

/// The contents of the config file. All commands share one format, and each reads only the keys that apply to it.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Config {
    workers: Option<usize>,
    pub(crate) plan: Option<Plan>,
    pub(crate) epoch_size: Option<NonZeroU64>,
    pub(crate) max_future: Option<Span>,
    pub(crate) dimensions: Vec<String>,
    pub(crate) keep: Vec<String>,
    pub(crate) data_dir: Option<PathBuf>,
    pub(crate) listen: Option<String>,
    pub(crate) watch: Option<PathBuf>,
    pub(crate) memory: Option<Size>,
    pub(crate) archive: Option<String>,
    pub(crate) log: Option<String>,
    pub(crate) advertise: Option<String>,
    pub(crate) failover_after: Option<Span>,
    pub(crate) archive_interval: Option<Span>,
    pub(crate) horizon: Option<Span>,
    pub(crate) retention: BTreeMap<String, Span>,
    pub(crate) peers: Vec<String>,
    pub(crate) process: Option<usize>,
    pub(crate) peer_timeout: Option<Span>,
    pub(crate) cluster_secret: Option<String>,
    pub(crate) link_secrets: Vec<String>,
    pub(crate) link_listen: Option<String>,
    pub(crate) trusted_proxies: Vec<String>,
    pub(crate) model: Option<PathBuf>,
    pub(crate) model_shadow: bool,
    pub(crate) model_floor: Option<f64>,
    pub(crate) clock: Option<Follow>,
    pub(crate) clock_idle: Option<Span>,
    pub(crate) grace: Option<Span>,
    pub(crate) grace_by_type: BTreeMap<Kind, Span>,
    pub(crate) allow_origin: Vec<String>,
    pub(crate) insecure: bool,
    pub(crate) log_format: Option<LogFormat>,
    pub(crate) log_level: Option<String>,
    pub(crate) reconcile_every: Option<Span>,
    pub(crate) billing: BillingConfig,
    pub(crate) alerts: AlertsConfig,
    pub(crate) fraud: Option<FraudConfig>,
    pub(crate) limits: LimitsConfig,
    pub(crate) tokens: Vec<TokenConfig>,
    pub(crate) kafka: Vec<KafkaConfig>,
    pub(crate) sinks: Vec<SinkConfig>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct LimitsConfig {
    pub(crate) body: Option<Size>,
    pub(crate) unpacked_body: Option<Size>,
    pub(crate) queue: Option<Size>,
    pub(crate) history: Option<Size>,
    pub(crate) rows: Option<NonZeroU32>,
    pub(crate) scanned_clicks: Option<NonZeroU32>,
    pub(crate) connections: Option<NonZeroU32>,
    pub(crate) subscribers: Option<NonZeroU32>,
    pub(crate) timeout: Option<Span>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct BillingConfig {
    tz: Option<String>,
    currency: Option<String>,
}

impl BillingConfig {
    pub(crate) fn parse(&self) -> Result<BillingSettings, Error> {
        let (tz, currency) = (self.tz.as_deref().unwrap_or("UTC"), self.currency.as_deref().unwrap_or("USD"));
        if currency.len() != 3 || !currency.bytes().all(|byte| byte.is_ascii_uppercase()) {
            return Err(Error::Usage("[billing] currency: give three capitals, such as EUR".into()));
        }
        let zone = parse_zone(tz).map_err(|why| Error::Usage(format!("[billing] tz: {why}")))?;
        Ok(BillingSettings { tz: (tz.into(), zone), currency: currency.into() })
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct AlertsConfig {
    clicks_without_conversions: Option<NonZeroU32>,
    traffic_factor: Option<f64>,
    dead_letter_rate: Option<f64>,
    kafka_retention: Option<Span>,
    webhook: Option<String>,
    /// The environment variable that holds the URL of the webhook.
    webhook_env: Option<String>,
}

impl AlertsConfig {
    pub(crate) fn webhook(&self) -> Result<Option<Webhook>, Error> {
        let url = self
            .webhook
            .clone()
            .map(Ok)
            .or(self.webhook_env.as_deref().map(crate::units::env))
            .transpose()?;
        url.map(|url| Webhook::new(&url).map_err(|why| Error::Usage(format!("[alerts] webhook: {why}"))))
            .transpose()
    }

    pub(crate) fn parse(&self) -> Result<Thresholds, Error> {
        let usual = Thresholds::default();
        let given = Thresholds {
            clicks_without_conversions: self
                .clicks_without_conversions
                .map_or(usual.clicks_without_conversions, |it| it.get().into()),
            traffic_factor: self.traffic_factor.unwrap_or(usual.traffic_factor),
            dead_letter_rate: self.dead_letter_rate.unwrap_or(usual.dead_letter_rate),
            kafka_retention: self.kafka_retention.map_or(usual.kafka_retention, |span| span.0),
        };
        let is_sane = given.traffic_factor > 1.0 && (0.0..=1.0).contains(&given.dead_letter_rate);
        is_sane.then_some(given).ok_or_else(|| {
            Error::Usage("[alerts]: give a traffic_factor over 1, and a dead_letter_rate from 0 to 1".into())
        })
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct TokenConfig {
    pub(crate) token: Option<String>,
    /// The environment variable that holds the token.
    pub(crate) token_env: Option<String>,
    pub(crate) scopes: Vec<Scope>,
    pub(crate) advertiser: Option<String>,
    /// The name that is logged with each change that the token makes.
    pub(crate) name: Option<String>,
    /// The fields that the token never sees.
    #[serde(default)]
    pub(crate) hide: Vec<String>,
}

#[derive(Clone, Copy, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(crate) enum LogFormat {
    Text,
    Json,
}

impl Config {
    pub(crate) fn load(path: Option<&Path>) -> Result<Self, Error> {
        let Some(path) = path else { return Ok(Self::default()) };
        let text = std::fs::read_to_string(path).map_err(Error::at(path))?;
        let mut config: Self = toml::from_str(&text).map_err(|error| {
            // The `toml` crate's full message quotes the line, which may hold a token, so give only its number.
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            Error::Usage(format!(
                "{}: line {}: {}",
                path.display(),
                before.matches('\n').count() + 1,
                error.message()
            ))
        })?;
        let lists = config.fraud.iter_mut().flat_map(|fraud| &mut fraud.data_centers);
        lists.for_each(|list| *list = path.with_file_name("").join(&list));
        Ok(config)
    }

    /// Returns the number of workers: the flag, else the config file's value, else one for each core.
    pub(crate) fn workers(&self, flag: Option<usize>) -> Result<usize, Error> {
        let cores = || std::thread::available_parallelism().map_or(1, usize::from).min(MAX_WORKERS);
        let workers = Some(flag.or(self.workers).unwrap_or_else(cores))
            .filter(|workers| (1..=MAX_WORKERS).contains(workers));
        workers.ok_or_else(|| Error::Usage(format!("workers must be from 1 to {MAX_WORKERS}")))
    }
}

/// Properties for librdkafka, by name.
pub(crate) type Properties = BTreeMap<String, String>;

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct KafkaConfig {
    pub(crate) name: Option<String>,
    pub(crate) brokers: String,
    pub(crate) topics: Vec<String>,
    pub(crate) corrections_topic: Option<String>,
    pub(crate) dead_letter_topic: Option<String>,
    pub(crate) schema_registry: Option<String>,
    /// The environment variable that holds the URL of the schema registry.
    pub(crate) schema_registry_env: Option<String>,
    pub(crate) properties: Properties,
    /// Properties that are read from the environment: each maps to the name of the variable that holds its value.
    pub(crate) properties_env: Properties,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct SinkConfig {
    pub(crate) name: Option<String>,
    pub(crate) url: Option<String>,
    pub(crate) url_env: Option<String>,
    pub(crate) form: Form,
    pub(crate) by: Option<Vec<String>>,
    pub(crate) ttl: Option<Span>,
    pub(crate) properties: Properties,
    pub(crate) properties_env: Properties,
}

#[derive(Clone, Default, Deserialize, Debug)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct FraudConfig {
    pub(crate) rules: Option<Vec<Reason>>,
    /// The time from which the rules apply: a string, or a native TOML date.
    pub(crate) from: Option<toml::Value>,
    pub(crate) score: Option<f64>,
    pub(crate) ip_rate: Option<NonZeroU32>,
    pub(crate) subnet_rate: Option<NonZeroU32>,
    pub(crate) repeat: Option<Span>,
    pub(crate) bot_agents: Vec<String>,
    pub(crate) human_agents: Vec<String>,
    /// The files that list the networks of data centers, relative to the config file.
    pub(crate) data_centers: Vec<PathBuf>,
    pub(crate) impressions: bool,
}

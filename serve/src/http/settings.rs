//! A server's settings, and its limits on requests.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clicktally_connectors::sink::SinkSettings;
use clicktally_connectors::source::Topic;
use clicktally_connectors::{Declarations, LinkSecrets, Reading, Webhook};
use clicktally_dataflow::{Filter, Networks, Ranking, Window};
use clicktally_engine::service;

use super::access::Access;

/// Returns the top lists that a server's dataflow maintains: the top 100 ads of the last minute, five minutes and hour.
pub fn standing_rankings() -> Vec<Ranking> {
    [1, 5, 60]
        .map(|minutes| Ranking { window: Window::Last(minutes), filter: Filter::default(), depth: 100 })
        .into()
}

/// The configuration of a server.
pub struct Settings {
    /// The folder that holds the server's durable data.
    pub data_dir: PathBuf,
    /// The address on which to listen for HTTP.
    pub listen: SocketAddr,
    /// The settings of the durable service that logs and counts the events.
    pub service: service::Settings,
    /// The options for parsing posted events and corrections.
    pub reading: Reading,
    /// A folder to watch for input files, and the options for parsing them.
    pub watch: Option<(PathBuf, Reading)>,
    /// The Kafka topics to read. Each topic of events must also be among the service's sources.
    pub topics: Vec<Topic>,
    /// The sinks: external targets to which the counts are also written.
    pub sinks: Vec<SinkSettings>,
    /// The time zone and the currency of billing days.
    pub billing: clicktally_app::BillingSettings,
    /// How often to reconcile recently settled counts with the raw events. `None` turns the scheduled check off.
    pub reconcile_every: Option<Duration>,
    /// The declared dimensions, the kept fields and the currency.
    pub declarations: Declarations,
    /// A callback that receives the bound address once the server is listening.
    pub on_listen: Option<fn(SocketAddr)>,
    /// Reads the reloadable settings anew, at SIGHUP. An error is a message for the log.
    pub reload: Box<dyn Fn() -> Result<Reloadable, String> + Send + Sync>,
    /// The limits on the size, number and duration of requests.
    pub limits: Limits,
    /// The settings of the redirect and the pixel, which are off without them.
    pub links: Option<LinkSettings>,
    /// The model that scores clicks, if there is one.
    pub scoring: Option<clicktally_app::ScoringSettings>,
}

/// How a server collects clicks and impressions from signed links.
pub struct LinkSettings {
    /// The secrets that links may be signed with.
    pub secrets: LinkSecrets,
    /// A further address to listen on, for these links alone.
    pub listen: Option<SocketAddr>,
    /// The proxies whose `X-Forwarded-For` header is believed.
    pub trusted_proxies: Networks,
}

/// The settings that can change while a server runs.
#[derive(Debug)]
pub struct Reloadable {
    /// The accepted tokens and the allowed web origins.
    pub access: Access,
    /// The thresholds at which alerts fire.
    pub alerts: clicktally_app::Thresholds,
    /// The address that is posted each alert as it starts and ends.
    pub webhook: Option<Webhook>,
}

/// The limits on the size, number and duration of requests.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// The maximum size of a request body as it is sent, in bytes.
    pub body_bytes: usize,
    /// The maximum size of a request body after decompression, in bytes.
    pub unpacked_bytes: usize,
    /// The maximum number of rows in a response.
    pub rows: usize,
    /// The maximum number of clicks that a query may scan to count `unique_users`.
    pub scanned_clicks: usize,
    /// The maximum number of open client connections.
    pub connections: usize,
    /// The maximum number of open streams of changes.
    pub subscribers: usize,
    /// How long a client may take to send its headers, to send its body, or to resume reading a response.
    pub timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        let timeout = Duration::from_secs(30);
        Self {
            body_bytes: 32 << 20,
            unpacked_bytes: 128 << 20,
            rows: 100_000,
            scanned_clicks: 5_000_000,
            connections: 1000,
            subscribers: 256,
            timeout,
        }
    }
}

//! The settings of a server.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clicktally_connectors::Reading;
use clicktally_connectors::sink::SinkSettings;
use clicktally_connectors::source::Topic;
use clicktally_dataflow::{Filter, Ranking, Window};
use clicktally_engine::service;

use super::access::Access;

/// The top lists that a server's dataflow keeps: the last minute, five minutes and hour, 100 deep.
pub fn standing_rankings() -> Vec<Ranking> {
    [1, 5, 60]
        .map(|minutes| Ranking { window: Window::Last(minutes), filter: Filter::default(), depth: 100 })
        .into()
}

/// How a server runs.
#[derive(Debug)]
pub struct Settings {
    /// The data folder.
    pub data_dir: PathBuf,
    /// Where to listen.
    pub listen: SocketAddr,
    /// The engine behind it.
    pub service: service::Settings,
    /// How bodies are read.
    pub reading: Reading,
    /// A folder to watch, and how its files are read.
    pub watch: Option<(PathBuf, Reading)>,
    /// The topics to read. Those of events must be among the service's sources.
    pub topics: Vec<Topic>,
    /// Where the counts are kept beside here.
    pub sinks: Vec<SinkSettings>,
    /// How days are closed.
    pub billing: clicktally_app::BillingSettings,
    /// How often it reconciles what has lately settled.
    pub reconcile_every: Option<Duration>,
    /// When there is an alert.
    pub alerts: clicktally_app::Thresholds,
    /// Is told the address, once the server listens.
    pub on_listen: Option<fn(SocketAddr)>,
    /// Who may do what.
    pub access: Access,
    /// How much of it.
    pub limits: Limits,
}

/// The limits on requests.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// The size of a body as it is sent.
    pub body_bytes: usize,
    /// Its size once it is decompressed.
    pub unpacked_bytes: usize,
    /// The rows of an answer.
    pub rows: usize,
    /// The clicks that `unique_users` is counted over.
    pub scanned_clicks: usize,
    /// Open connections.
    pub connections: usize,
    /// Open streams of changes.
    pub subscribers: usize,
    /// How long a client may take over its headers, over its body, or before it reads on.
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

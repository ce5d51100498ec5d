//! Keeps another system's copy of the counts right.
//!
//! Each sink is a thread that moves its target from the epoch that the target has recorded to the latest, in
//! one round. Rows carry absolute metrics, so writing one again does no harm; and nothing queues up for a
//! target that is away, since a round is worked out from the counts themselves.

mod kafka;
mod mysql;
mod postgres;
mod redis;
mod round;
mod sql;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use clicktally_dataflow::{Dimension, Labels, Metric, Metrics, Minute, QueryError, TopK};
use clicktally_engine::service::Service;
use serde::{Deserialize, Serialize};

use crate::kafka::{Brokers, KafkaProblem};

/// How often a sink looks for new epochs, and the longest that it waits after a failure.
const INTERVAL: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
/// How long a target has to take a connection, and to answer.
const CONNECTING: Duration = Duration::from_secs(5);
const ANSWERING: Duration = Duration::from_secs(120);

/// How long it may be at one round before the status says so.
const SLOW: Duration = Duration::from_secs(15);

/// What every row has.
const METRICS: [Metric; 7] = [
    Metric::Clicks,
    Metric::InvalidClicks,
    Metric::BillableClicks,
    Metric::Impressions,
    Metric::Deliveries,
    Metric::Conversions,
    Metric::Cost,
];

/// Which minutes a sink is given.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Form {
    /// All, as they change.
    #[default]
    Live,
    /// Each once it has settled, and after that any restatement of it.
    Settled,
}

/// Where counts go.
#[derive(Debug, Clone)]
pub struct SinkSettings {
    /// What it is called in the status and the metrics.
    pub name: String,
    /// The target.
    pub address: Address,
    /// Which minutes.
    pub form: Form,
    /// The dimensions that tell its rows apart; the others are empty.
    pub by: Vec<Dimension>,
    /// For Redis, how long after its end a minute expires.
    pub ttl: Duration,
}

/// A target's URL, which may hold a password and is never shown.
#[derive(Clone)]
pub struct Address(Place);

#[derive(Clone)]
enum Place {
    Postgres(Box<::postgres::Config>),
    MySql(::mysql::Opts),
    Redis(Box<::redis::Client>),
    Kafka(Brokers, String),
}

/// Why a target cannot be written. It never holds a secret.
#[derive(Debug, thiserror::Error)]
pub enum SinkError {
    /// Its URL or settings.
    #[error("{0}")]
    Address(&'static str),
    /// It refused, or is not there.
    #[error("{0}")]
    Target(String),
    /// Likewise.
    #[error(transparent)]
    Kafka(#[from] KafkaProblem),
    /// Writing would overwrite what is not its own.
    #[error(
        "its target has the counts of {0}; give it one of its own, or delete the target's record of its epoch to have them overwritten"
    )]
    Taken(String),
    /// The counts cannot be read.
    #[error(transparent)]
    Counts(#[from] QueryError),
    /// A temporary file failed.
    #[error("a temporary file failed: {0}")]
    Io(#[from] std::io::Error),
}

impl Address {
    /// Reads a URL without connecting. The `properties` are librdkafka's.
    pub fn parse(url: &str, properties: BTreeMap<String, String>) -> Result<Self, SinkError> {
        #[expect(deprecated, reason = "it builds in seconds with only a C compiler")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        // The crates' own messages may quote it.
        let unreadable = SinkError::Address(
            "its URL cannot be read; percent-encode any odd characters in a password, and for TLS add only sslmode=require (PostgreSQL) or ssl-mode=required (MySQL)",
        );
        if url.matches('@').count() > 1 {
            return Err(unreadable);
        }
        let place = match url.split_once("://").unwrap_or_default() {
            ("postgres" | "postgresql", _) => {
                url.parse().ok().map(|config| Place::Postgres(Box::new(config)))
            }
            ("mysql" | "mariadb", rest) => mysql::options(rest).map(Place::MySql),
            ("redis" | "rediss", _) => {
                ::redis::Client::open(url).ok().map(|client| Place::Redis(Box::new(client)))
            }
            ("kafka", rest) => {
                match rest.split_once('/').filter(|(_, topic)| crate::names::is_plain_name(topic)) {
                    Some((servers, topic)) => {
                        Some(Place::Kafka(Brokers::new(servers, properties)?, topic.to_owned()))
                    }
                    None => return Err(SinkError::Address("give kafka://host:port/topic")),
                }
            }
            _ => {
                return Err(SinkError::Address(
                    "give a URL that starts with postgres://, mysql://, redis:// or kafka://",
                ));
            }
        };
        place.map(Self).ok_or(unreadable)
    }

    /// The sort of system that it is.
    pub fn word(&self) -> &'static str {
        match self.0 {
            Place::Postgres(_) => "postgres",
            Place::MySql(_) => "mysql",
            Place::Redis(_) => "redis",
            Place::Kafka(..) => "kafka",
        }
    }
}

impl std::fmt::Debug for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.word())
    }
}

/// How far a target has come. It is kept in the target, with the rows that it covers.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Cursor {
    epoch: u64,
    /// Tells that epoch from one of the same number in another history, as after a restore.
    life: String,
    /// Tells the data folder, with its backups and rebuilds, from any other.
    origin: String,
    sink: String,
    form: Form,
    by: Vec<Dimension>,
    /// The minutes that the target has: from the first that has not expired, to the last that has settled.
    minutes: std::ops::Range<Minute>,
}

/// A row as it is now. With no metric above or below zero, it is gone.
struct Update {
    time: Minute,
    /// The values of all six dimensions.
    labels: Labels,
    metrics: Metrics,
    status: &'static str,
}

const RESTATED: &str = "restated";

/// What a round ends with.
struct Ending<'a> {
    cursor: &'a Cursor,
    now: Minute,
    /// The top lists, each behind its window's minutes.
    tops: &'a [(u32, &'a TopK)],
}

/// A system that holds rows. After any error it is dropped, and another connects.
trait Target {
    /// Starts a round, and gives the cursor that the last one left.
    fn begin(&mut self) -> Result<Option<Cursor>, SinkError>;

    /// Whether a round that fails leaves nothing that anybody could see.
    fn is_atomic(&self) -> bool;

    /// Which of the `wanted` minutes, or of all, it may have rows of. Only those are then asked for.
    fn minutes(&mut self, wanted: Option<&BTreeSet<Minute>>) -> Result<BTreeSet<Minute>, SinkError>;

    fn rows(&mut self, minute: Minute) -> Result<HashMap<Labels, Metrics>, SinkError>;

    fn put(&mut self, updates: &[Update], ending: &Ending<'_>) -> Result<(), SinkError>;

    fn commit(&mut self, ending: &Ending<'_>) -> Result<(), SinkError>;
}

/// How a sink is doing.
#[derive(Debug, Clone, Default)]
pub struct SinkStatus {
    /// The epoch that its target is known to have.
    pub epoch: Option<u64>,
    /// How many rows it has written or deleted since the process started.
    pub rows: u64,
    /// Why it cannot write just now.
    pub problem: Option<String>,
    /// When it started on what it is doing.
    busy_since: Option<Instant>,
}

/// A target that is being kept right, until the service closes.
pub struct Sink {
    /// Its settings.
    pub settings: SinkSettings,
    /// The names of the service's other sinks.
    others: Vec<String>,
    status: Mutex<SinkStatus>,
}

impl Sink {
    /// Starts its thread. `windows` are the minutes of each of the service's top lists, and `scratch` is a folder
    /// for nameless files.
    pub fn start(
        settings: SinkSettings,
        others: Vec<String>,
        service: Arc<Service>,
        windows: Vec<u32>,
        scratch: std::path::PathBuf,
    ) -> std::io::Result<Arc<Self>> {
        let sink = Arc::new(Self { settings, others, status: Mutex::default() });
        let shared = Arc::clone(&sink);
        let run = move || {
            let mut backoff = INTERVAL;
            while let Err(error) =
                shared.connect(&scratch).and_then(|target| shared.follow(target, &service, &windows))
            {
                let was_well = shared.update(|status| status.problem.replace(error.to_string()).is_none());
                if was_well {
                    tracing::error!(
                        sink = shared.settings.name,
                        "the sink cannot be written, and is tried again: {error}"
                    );
                }
                backoff = if was_well { INTERVAL } else { MAX_BACKOFF.min(backoff * 2) };
                std::thread::sleep(backoff);
            }
        };
        clicktally_engine::spawn("sink", run).map(|_| sink)
    }

    /// How it is doing.
    pub fn status(&self) -> SinkStatus {
        let mut status = self.update(|status| status.clone());
        let slow = status.busy_since.map(|since| since.elapsed()).filter(|time| *time > SLOW);
        status.problem = status.problem.or(slow.map(|time| {
            format!("its target has kept it for {} s: it is locked, silent or catching up", time.as_secs())
        }));
        status
    }

    fn update<T>(&self, change: impl FnOnce(&mut SinkStatus) -> T) -> T {
        change(&mut self.status.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn connect(&self, scratch: &std::path::Path) -> Result<Box<dyn Target>, SinkError> {
        self.update(|status| status.busy_since = Some(Instant::now()));
        Ok(match &self.settings.address.0 {
            Place::Postgres(config) => Box::new(sql::Tables::open(postgres::connect(config)?)?),
            Place::MySql(options) => Box::new(sql::Tables::open(mysql::connect(options)?)?),
            Place::Redis(client) => Box::new(redis::Counters::connect(client, self.settings.ttl)?),
            Place::Kafka(brokers, topic) => Box::new(kafka::Topics::connect(brokers, topic, scratch)?),
        })
    }

    /// Returns once the service has closed.
    fn follow(
        &self,
        mut target: Box<dyn Target>,
        service: &Service,
        windows: &[u32],
    ) -> Result<(), SinkError> {
        let (epochs, mut written) = (service.epochs(), None);
        while epochs.has_changed().is_ok() {
            if written != Some(*epochs.borrow()) {
                self.update(|status| status.busy_since = Some(Instant::now()));
                let may_have_more = written.is_none() && !target.is_atomic();
                let (epoch, rows) = round::run(&mut *target, service, self, windows, may_have_more)?;
                written = Some(epoch);
                let next = |old: &SinkStatus| SinkStatus {
                    epoch: written,
                    rows: old.rows + rows,
                    problem: None,
                    busy_since: None,
                };
                if self.update(|status| std::mem::replace(status, next(status))).problem.is_some() {
                    tracing::info!(sink = self.settings.name, epoch, "the sink is written again");
                }
            }
            std::thread::sleep(INTERVAL);
        }
        Ok(())
    }
}

/// Reads back the values of [`METRICS`], as [`Metric::spell`] wrote them. What cannot be read is taken as wrong.
fn read_metrics<'a>(values: impl IntoIterator<Item = &'a str>) -> Metrics {
    let mut values = values.into_iter();
    let [clicks, invalid_clicks, _, impressions, deliveries, conversions] =
        [(); 6].map(|()| values.next().and_then(|value| value.parse().ok()).unwrap_or(i64::MIN / 4));
    let nanos = |text: &str| {
        let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
        format!("{whole}{fraction:0<9}").parse().ok()
    };
    let cost = clicktally_dataflow::Money::from_nanos(values.next().and_then(nanos).unwrap_or(i128::MIN / 4));
    Metrics { clicks, invalid_clicks, impressions, deliveries, conversions, cost, unique_users: 0 }
}

/// An error with its causes, which is where a database's own words are.
fn refused(error: impl std::error::Error) -> SinkError {
    let mut texts: Vec<_> =
        std::iter::successors(error.source(), |cause| cause.source()).map(ToString::to_string).collect();
    texts.retain(|cause| !error.to_string().contains(cause));
    texts.insert(0, error.to_string());
    SinkError::Target(texts.join(": "))
}

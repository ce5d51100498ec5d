//! What all requests share.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use clicktally_connectors::Reading;
use clicktally_connectors::sink::SinkSettings;
use clicktally_connectors::source::{Topic, Watcher};
use clicktally_dataflow::{Filter, Minute, Ranking, Window};
use clicktally_engine::service::{self, Service};
use clicktally_engine::{Cluster, ClusterStatus};
use tokio::sync::{Semaphore, SemaphorePermit, watch};

use crate::access::Access;
use crate::audit::Audits;
use crate::error::{ApiError, Code};
use crate::feeds::Feeds;
use crate::leader::Leader;
use crate::metrics::Metrics;

/// How many large reads may wait for their turn.
const WAITING_READS: usize = 256;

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
    pub billing: Billing,
    /// How often it reconciles what has lately settled.
    pub reconcile_every: Option<Duration>,
    /// When there is an alert.
    pub alerts: crate::campaigns::alerts::Thresholds,
    /// Is told the address, once the server listens.
    pub on_listen: Option<fn(SocketAddr)>,
    /// Who may do what.
    pub access: Access,
    /// How much of it.
    pub limits: Limits,
}

/// What statements are made in.
#[derive(Debug, Clone)]
pub struct Billing {
    /// The time zone of a day, behind its name.
    pub tz: (String, jiff::tz::TimeZone),
    /// The currency of every price.
    pub currency: String,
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

pub(crate) struct App {
    pub(crate) settings: Settings,
    /// On a member of a cluster, which has no service.
    pub(crate) leader: Option<Leader>,
    /// Set once the log is replayed.
    pub(crate) service: OnceLock<Arc<Service>>,
    pub(crate) watcher: OnceLock<Watcher>,
    pub(crate) feeds: OnceLock<Feeds>,
    pub(crate) metrics: Metrics,
    /// Bytes of the bodies that are being received or parsed.
    pub(crate) body_room: Arc<Semaphore>,
    pub(crate) subscribers: Arc<Semaphore>,
    pub(crate) parsers: Arc<Semaphore>,
    pub(crate) followers: Arc<Semaphore>,
    /// One scan at a time, so that epochs get their turn between them.
    pub(crate) scanners: Semaphore,
    readers: Arc<Semaphore>,
    waiting_reads: Semaphore,
    pub(crate) stopping: watch::Sender<bool>,
    /// Why the process is to start again.
    pub(crate) restart: watch::Sender<Option<String>>,
    pub(crate) audits: Audits,
}

impl App {
    pub(crate) fn new(settings: Settings) -> Self {
        let semaphore = |permits: usize| Arc::new(Semaphore::new(permits.min(Semaphore::MAX_PERMITS)));
        let workers = settings.service.options.workers;
        let cluster = settings.service.cluster.clone();
        let processes = cluster.as_ref().map_or(1, |cluster| cluster.place().1.len());
        Self {
            leader: cluster.filter(|cluster| cluster.place().0 > 0).map(Leader::new),
            service: OnceLock::new(),
            watcher: OnceLock::new(),
            feeds: OnceLock::new(),
            metrics: Metrics::default(),
            body_room: semaphore(
                settings
                    .limits
                    .body_bytes
                    .saturating_mul(2)
                    .max(settings.service.budget.rows())
                    .max(64 << 20),
            ),
            subscribers: semaphore(settings.limits.subscribers),
            parsers: semaphore(workers * 2),
            followers: semaphore(workers),
            scanners: Semaphore::new(1),
            readers: semaphore(workers * processes),
            waiting_reads: Semaphore::new(WAITING_READS),
            stopping: watch::Sender::new(false),
            restart: watch::Sender::new(None),
            audits: Audits::default(),
            settings,
        }
    }

    pub(crate) fn service(&self) -> Result<&Arc<Service>, ApiError> {
        self.service.get().ok_or_else(|| {
            Code::Recovering.because("the server is recovering its data folder; retry shortly")
        })
    }

    pub(crate) fn cluster(&self) -> Option<&Arc<Cluster>> {
        self.settings.service.cluster.as_ref()
    }

    /// Fails unless every process is there.
    pub(crate) fn check_cluster(&self) -> Result<(), ApiError> {
        match self.cluster().map(|cluster| cluster.standing().borrow().clone()) {
            None | Some(ClusterStatus::Whole) => Ok(()),
            Some(ClusterStatus::Gathering(why) | ClusterStatus::Broken(why)) => {
                Err(Code::PeerMissing.because(why))
            }
        }
    }

    /// Returns only once the cluster is broken, and says why.
    pub(crate) async fn broken(&self) -> String {
        if let Some(mut standing) = self.cluster().map(|cluster| cluster.standing())
            && let Ok(ClusterStatus::Broken(why)) =
                standing.wait_for(|it| matches!(it, ClusterStatus::Broken(_))).await.as_deref()
        {
            return why.clone();
        }
        std::future::pending().await
    }

    pub(crate) fn horizon(&self) -> Result<Minute, ApiError> {
        match &self.leader {
            Some(leader) => Ok(leader.cluster.horizon()),
            None => Ok(self.service()?.state().history.latest().snapshot.horizon),
        }
    }

    /// How a read of very many rows keeps to the budget.
    pub(crate) fn spill(&self) -> (usize, PathBuf) {
        let Settings { service, data_dir, .. } = &self.settings;
        (
            service.budget.rows()
                / service.options.workers
                / self.cluster().map_or(1, |it| it.place().1.len()),
            data_dir.clone(),
        )
    }

    /// Runs a large read off the threads that serve requests, a few at a time, so that small ones go by.
    pub(crate) async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let _place = self.wait_to_read()?;
        in_turn(&self.readers, read).await
    }

    /// A place among the large reads that wait.
    pub(crate) fn wait_to_read(&self) -> Result<SemaphorePermit<'_>, ApiError> {
        self.waiting_reads
            .try_acquire()
            .map_err(|_| Code::ReadsFull.because("too many large reads are waiting; retry shortly"))
    }
}

/// Runs blocking work once one of the turns is free. The turn lasts even if the client leaves.
pub(crate) async fn in_turn<T: Send + 'static>(
    turns: &Arc<Semaphore>,
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let turn = Arc::clone(turns).acquire_owned().await;
    let outcome = tokio::task::spawn_blocking(move || (work(), turn).0).await;
    outcome
        .unwrap_or_else(|_| Err(Code::Internal.because("the request failed; the server's log has the cause")))
}

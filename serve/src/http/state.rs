//! What all requests share.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use clicktally_app::App;
use clicktally_dataflow::Minute;
use clicktally_engine::service::Service;
use clicktally_engine::{Cluster, ClusterStatus};
use tokio::sync::{Semaphore, SemaphorePermit, watch};

use super::error::{ApiError, Code};
use super::leader::Leader;
use super::metrics::RequestMetrics;
use super::settings::Settings;

/// How many large reads may wait for their turn.
const WAITING_READS: usize = 256;

pub struct ServerState {
    pub(crate) settings: Settings,
    /// On a member of a cluster, which has no service.
    pub(crate) leader: Option<Leader>,
    /// Set once the log is replayed.
    pub(crate) app: OnceLock<Arc<App>>,
    pub(crate) metrics: RequestMetrics,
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
    /// One recount runs at a time, and one report beside it, since each takes a share of the memory.
    recounts: Arc<Semaphore>,
    reports: Arc<Semaphore>,
}

impl ServerState {
    pub(crate) fn new(settings: Settings) -> Self {
        let semaphore = |permits: usize| Arc::new(Semaphore::new(permits.min(Semaphore::MAX_PERMITS)));
        let workers = settings.service.options.workers;
        let cluster = settings.service.cluster.clone();
        let processes = cluster.as_ref().map_or(1, |cluster| cluster.place().1.len());
        Self {
            leader: cluster.filter(|cluster| cluster.place().0 > 0).map(Leader::new),
            app: OnceLock::new(),
            metrics: RequestMetrics::default(),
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
            recounts: semaphore(1),
            reports: semaphore(1),
            settings,
        }
    }

    pub(crate) fn service(&self) -> Result<&Arc<Service>, ApiError> {
        self.app().map(|app| &app.service)
    }

    /// Runs blocking work that recounts raw events, once no other recount runs.
    pub(crate) async fn recount<T: Send + 'static>(
        &self,
        work: impl FnOnce(&App) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let (_place, app) = (self.wait_to_read()?, Arc::clone(self.app()?));
        in_turn(&self.recounts, move || work(&app)).await
    }

    /// Runs blocking work that makes a report, once no other report runs.
    pub(crate) async fn report<T: Send + 'static>(
        &self,
        work: impl FnOnce(&App) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let (_place, app) = (self.wait_to_read()?, Arc::clone(self.app()?));
        in_turn(&self.reports, move || work(&app)).await
    }

    pub(crate) fn app(&self) -> Result<&Arc<App>, ApiError> {
        self.app.get().ok_or_else(|| {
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

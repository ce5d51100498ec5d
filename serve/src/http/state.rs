//! The state that all requests share, including the semaphores that bound how much work runs at once.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use clicktally_app::App;
use clicktally_dataflow::Minute;
use clicktally_engine::service::Service;
use clicktally_engine::{Cancellation, Cluster, ClusterStatus, MemoryBudget};
use tokio::sync::{Semaphore, SemaphorePermit, watch};

use super::error::{ApiError, Code};
use super::feed::Feeds;
use super::leader::Leader;
use super::metrics::RequestMetrics;
use super::priority::at_low_priority;
use super::settings::{Reloadable, Settings};
use super::unread::Unread;
use super::visits::Visits;
use super::writer::Writer;

/// How many large reads may wait for their turn.
const WAITING_READS: usize = 256;

/// The shared state of one server process: its settings, the recovered application, and its concurrency limits.
pub(crate) struct ServerState {
    pub(crate) settings: Settings,
    pub(crate) reloadable: watch::Sender<Arc<Reloadable>>,
    /// The client for the leader. It is set only on a follower, which has no service of its own.
    pub(crate) leader: Option<Leader>,
    /// The client for the shared log's writer, which a standby uses.
    pub(crate) writer: Writer,
    /// The application, which is set once the WAL has been replayed. A follower never has one.
    pub(crate) app: OnceLock<Arc<App>>,
    pub(crate) metrics: RequestMetrics,
    pub(crate) visits: Visits,
    /// The memory limit for bodies that are being received or parsed, at one permit per byte.
    pub(crate) body_room: Arc<Semaphore>,
    /// Limits the open streams of changes.
    pub(crate) subscribers: Arc<Semaphore>,
    /// The subscriptions that those streams share.
    pub(crate) feeds: Feeds,
    /// The room for answers that clients have yet to read.
    pub(crate) unread: Unread,
    /// Allows one correction at a time, because each is held whole.
    pub(crate) correctors: Arc<Semaphore>,
    /// Allows one body at a time that is logged in parts.
    pub(crate) large_bodies: Semaphore,
    /// Limits the blocking tasks that parse a body.
    pub(crate) parsers: Arc<Semaphore>,
    /// Limits the blocking tasks that advance a stream of changes, or read budgets.
    pub(crate) stream_turns: Arc<Semaphore>,
    /// Allows one `unique_users` scan at a time, because each holds its clicks in memory.
    pub(crate) scanners: Semaphore,
    /// Allows one backup at a time.
    pub(crate) backups: Arc<Semaphore>,
    /// Limits the large reads that run at once.
    readers: Arc<Semaphore>,
    /// Limits the large reads, scans, recounts and reports that are waiting for their turn.
    waiting_reads: Semaphore,
    /// Becomes true when the process begins to shut down or to restart.
    pub(crate) stopping: watch::Sender<bool>,
    /// Asks the process to restart in place. The value is the reason, for the log.
    pub(crate) restart: watch::Sender<Option<String>>,
    /// Allows one recount at a time, because each takes a share of the memory budget.
    recounts: Arc<Semaphore>,
    /// Allows one report at a time, for its memory too. A report may run beside a recount.
    reports: Arc<Semaphore>,
}

impl ServerState {
    pub(crate) fn new(settings: Settings, reloadable: Reloadable) -> Self {
        let semaphore = |permits: usize| Arc::new(Semaphore::new(permits.min(Semaphore::MAX_PERMITS)));
        let (workers, budget) = (settings.service.options.workers, settings.service.budget);
        let cluster = settings.service.cluster.clone();
        let processes = cluster.as_ref().map_or(1, |cluster| cluster.place().1.len());
        Self {
            leader: cluster.filter(|cluster| cluster.place().0 > 0).map(Leader::new),
            reloadable: watch::Sender::new(Arc::new(reloadable)),
            backups: semaphore(1),
            writer: Writer::default(),
            app: OnceLock::new(),
            metrics: RequestMetrics::default(),
            visits: Visits::default(),
            body_room: semaphore(
                settings
                    .limits
                    .body_bytes
                    .saturating_mul(2)
                    .max(settings.service.budget.rows())
                    .max(64 << 20),
            ),
            subscribers: semaphore(settings.limits.subscribers),
            feeds: Feeds::new(budget.0.max(MemoryBudget::LEAST.0) / 6),
            unread: Unread::new(budget.rows(), budget.0.max(1 << 30), settings.data_dir.clone()),
            correctors: semaphore(1),
            large_bodies: Semaphore::new(1),
            parsers: semaphore(workers * 2),
            stream_turns: semaphore(workers),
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

    /// Returns the current tokens and alert settings.
    pub(crate) fn current(&self) -> Arc<Reloadable> {
        Arc::clone(&self.reloadable.borrow())
    }

    /// Reads the tokens and the alert settings anew. If they are wrong, the old ones stay.
    pub(crate) fn reload(&self) {
        match (self.settings.reload)() {
            Ok(new) if self.current().access.has_tokens() && !new.access.has_tokens() => {
                tracing::error!(
                    "the settings are not reloaded: they have no [[tokens]], which would let everybody in; restart to do that"
                );
            }
            Ok(new) => {
                self.reloadable.send_replace(Arc::new(new));
                tracing::info!("reloaded the tokens and the alert settings; other settings take a restart");
            }
            Err(error) => tracing::error!("the settings are not reloaded: {error}"),
        }
    }

    pub(crate) fn service(&self) -> Result<&Arc<Service>, ApiError> {
        self.app().map(|app| &app.service)
    }

    /// Runs blocking work that recounts raw events, once no other recount runs. It stops if the client hangs up.
    pub(crate) async fn recount<T: Send + 'static>(
        &self,
        work: impl FnOnce(&App) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let (_place, app) = (self.wait_to_read()?, Arc::clone(self.app()?));
        while_wanted(&self.recounts, move || work(&app)).await
    }

    /// Works like [`Self::recount`] for work that changes something, which is finished even if the client hangs up.
    pub(crate) async fn recount_to_change<T: Send + 'static>(
        &self,
        work: impl FnOnce(&App) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        self.recount(|app| Cancellation::default().run(|| work(app))).await
    }

    /// Runs blocking work that makes a report, once no other report runs. It stops if the client hangs up.
    pub(crate) async fn report<T: Send + 'static>(
        &self,
        work: impl FnOnce(&App) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let (_place, app) = (self.wait_to_read()?, Arc::clone(self.app()?));
        while_wanted(&self.reports, move || work(&app)).await
    }

    /// Returns the application, or a `recovering` error until the WAL has been replayed.
    pub(crate) fn app(&self) -> Result<&Arc<App>, ApiError> {
        self.app.get().ok_or_else(|| {
            Code::Recovering.because("the server is recovering its data folder; retry shortly")
        })
    }

    pub(crate) fn cluster(&self) -> Option<&Arc<Cluster>> {
        self.settings.service.cluster.as_ref()
    }

    /// Fails with `peer_missing` if this server is part of a cluster whose processes are not all connected.
    pub(crate) fn check_cluster(&self) -> Result<(), ApiError> {
        match self.cluster().map(|cluster| cluster.standing().borrow().clone()) {
            None | Some(ClusterStatus::Whole) => Ok(()),
            Some(ClusterStatus::Gathering(why) | ClusterStatus::Broken(why)) => {
                Err(Code::PeerMissing.because(why))
            }
        }
    }

    /// Waits until the cluster breaks, and returns the reason. Outside a cluster it never returns.
    pub(crate) async fn broken(&self) -> String {
        if let Some(mut standing) = self.cluster().map(|cluster| cluster.standing())
            && let Ok(ClusterStatus::Broken(why)) =
                standing.wait_for(|it| matches!(it, ClusterStatus::Broken(_))).await.as_deref()
        {
            return why.clone();
        }
        std::future::pending().await
    }

    /// Returns the horizon: the minute before which incoming events are rejected as expired.
    pub(crate) fn horizon(&self) -> Result<Minute, ApiError> {
        match &self.leader {
            Some(leader) => Ok(leader.cluster.horizon()),
            None => Ok(self.service()?.state().history.latest().snapshot.horizon),
        }
    }

    /// Returns how many bytes of rows one large read may keep in memory, and the folder to which it spills the rest.
    pub(crate) fn spill(&self) -> (usize, PathBuf) {
        let Settings { service, data_dir, .. } = &self.settings;
        (
            service.budget.rows()
                / service.options.workers
                / self.cluster().map_or(1, |it| it.place().1.len()),
            data_dir.clone(),
        )
    }

    /// Runs a large read on a blocking thread, a few at a time, so that it does not hold up small reads.
    pub(crate) async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let _place = self.wait_to_read()?;
        while_wanted(&self.readers, read).await
    }

    /// Takes a place in the queue of large reads, or fails at once with `reads_full` if the queue is full.
    pub(crate) fn wait_to_read(&self) -> Result<SemaphorePermit<'_>, ApiError> {
        self.waiting_reads
            .try_acquire()
            .map_err(|_| Code::ReadsFull.because("too many large reads are waiting; retry shortly"))
    }
}

/// Runs `work` on a blocking thread once a permit of `turns` is free. The permit is held until the work ends, even if
/// the client disconnects. A panic becomes an `internal` error.
pub(crate) async fn in_turn<T: Send + 'static>(
    turns: &Arc<Semaphore>,
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let turn = Arc::clone(turns).acquire_owned().await;
    let outcome = tokio::task::spawn_blocking(move || (work(), turn).0).await;
    outcome
        .unwrap_or_else(|_| Err(Code::Internal.because("the request failed; the server's log has the cause")))
}

/// Works like [`in_turn`] for a long read, which gives way to ingest. Its scans of events are cancelled if this future is
/// dropped, as it is when the client hangs up.
async fn while_wanted<T: Send + 'static>(
    turns: &Arc<Semaphore>,
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    struct CancelOnDrop(Cancellation);
    impl Drop for CancelOnDrop {
        fn drop(&mut self) {
            self.0.cancel();
        }
    }
    let guard = CancelOnDrop(Cancellation::default());
    let cancellation = guard.0.clone();
    in_turn(turns, move || at_low_priority(|| cancellation.run(work))).await
}

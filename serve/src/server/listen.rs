//! The server's life: recover, serve, and stop on a signal or start again when the cluster breaks.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use clicktally_app::{App, AppSettings, Feeds};
use clicktally_engine::service::{OpenError, Service};
use clicktally_engine::{Cluster, Peers, follow};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::connections::{accept, accept_members};
use super::rejoin::{self, Signals};
use crate::http::{ServerState, Settings};

/// How long connections wait for a quick recovery, before they are told that it is going on.
const HEAD_START: Duration = Duration::from_secs(2);
/// How long requests have to finish at shutdown, and to be refused when the cluster breaks.
const GRACE: Duration = Duration::from_secs(5);
const REFUSING: Duration = Duration::from_millis(500);

/// A server that cannot start.
#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    /// The address cannot be had.
    #[error("cannot listen on {0}: {1}; choose another address with --listen")]
    Listen(SocketAddr, io::Error),
    /// The data folder cannot be served.
    #[error(transparent)]
    Open(#[from] OpenError),
    /// Threads or signal handlers cannot be had.
    #[error("the server could not start: {0}")]
    Start(#[from] io::Error),
}

/// Serves until SIGTERM or SIGINT, then finishes the requests that are under way. With `peers`, it is one
/// process of a cluster, and when that breaks it runs its own program again, with the same arguments.
/// Call it before any other thread is made.
pub fn serve(mut settings: Settings, peers: Option<Peers>) -> Result<(), ServeError> {
    let signals = Signals::take()?;
    // Only a first start gives up: a peer that has been there is expected back.
    let peers =
        peers.map(|peers| Peers { patience: peers.patience.filter(|_| !rejoin::is_rejoining()), ..peers });
    // Small reads run on these threads, so even few cores get some to spare while one is held up.
    let threads = std::thread::available_parallelism().map_or(1, usize::from).max(4);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let outcome = runtime.block_on(async {
        settings.service.cluster = peers.map(Cluster::listen).transpose().map_err(OpenError::from)?;
        let server = Arc::new(ServerState::new(settings));
        let outcome = run(&server, signals).await;
        let shared = Arc::clone(&server);
        // What a broken cluster has left unfinished is in the log.
        tokio::select! {
            _ = tokio::task::spawn_blocking(move || shared.app.get().map(|app| app.service.close())) => {}
            _ = server.broken() => {}
        }
        // Dropping it would wait for the same.
        std::mem::forget(server);
        outcome
    });
    runtime.shutdown_background();
    outcome.inspect(|()| tracing::info!("stopped"))
}

async fn run(server: &Arc<ServerState>, mut signals: Signals) -> Result<(), ServeError> {
    let (listener, mut restart) = (listen(server.settings.listen)?, server.restart.subscribe());
    if server.leader.is_none() {
        tokio::spawn(crate::routes::alerts::keep_checking(Arc::clone(server)));
        server
            .settings
            .reconcile_every
            .map(|every| tokio::spawn(crate::routes::reconcile::keep_checking(Arc::clone(server), every)));
    }
    let limit = server.settings.limits.connections;
    let seats = Arc::new(Semaphore::new(limit));
    let serving = async {
        let mut recovery = pin!(recover(Arc::clone(server)));
        let head_start = if server.cluster().is_some() { Duration::ZERO } else { HEAD_START };
        let early = timeout(head_start, &mut recovery).await.ok().transpose()?;
        let address = listener.local_addr()?;
        tracing::info!("listening on http://{address}");
        server.settings.on_listen.inspect(|tell| tell(address));
        let recovered = async { if early.is_some() { Ok(()) } else { recovery.await } };
        tokio::try_join!(recovered, async {
            Ok(tokio::join!(accept(server, &listener, &seats), accept_members(server)))
        })
    };
    let drain = async |time| {
        server.stopping.send_replace(true);
        drop(timeout(time, seats.acquire_many(limit as u32)).await);
    };
    let cause = tokio::select! {
        biased;
        stopped = signals.stopped() => stopped.map(|()| None)?,
        cause = server.broken() => Some(format!("the cluster is broken: {cause}")),
        _ = restart.changed() => restart.borrow().clone(),
        outcome = serving => outcome.map(|_| None)?,
    };
    if let Some(cause) = cause {
        tracing::warn!("this process starts again, since {cause}");
        drain(REFUSING).await;
        return Ok(signals.start_again(listener.into_std()?).await?);
    }
    tracing::info!("shutting down");
    drop(listener);
    drain(GRACE).await;
    Ok(())
}

fn listen(address: SocketAddr) -> Result<TcpListener, ServeError> {
    let bind = || {
        if rejoin::is_rejoining() {
            return TcpListener::from_std(rejoin::inherited()?);
        }
        let socket = if address.is_ipv4() {
            tokio::net::TcpSocket::new_v4()
        } else {
            tokio::net::TcpSocket::new_v6()
        }?;
        socket.set_reuseaddr(true).and_then(|()| socket.bind(address)).and_then(|()| socket.listen(1024))
    };
    bind().map_err(|error| ServeError::Listen(address, error))
}

async fn recover(server: Arc<ServerState>) -> Result<(), ServeError> {
    let opening = tokio::task::spawn_blocking(move || {
        let Settings { data_dir, service, watch, topics, sinks, billing, alerts, limits, .. } =
            &server.settings;
        if let Some(leader) = &server.leader {
            return Ok(follow(data_dir, &service.options, service.budget, &leader.cluster)
                .map_err(OpenError::from)?);
        }
        let rankings = &service.options.rankings;
        let service = Arc::new(Service::open(data_dir, service.clone())?);
        tracing::info!(epoch = *service.epochs().borrow(), folder = %data_dir.display(), "ready");
        let feeds = Feeds::start(&service, watch.clone(), topics, sinks, rankings, data_dir)?;
        let settings = AppSettings {
            billing: billing.clone(),
            alerts: *alerts,
            scanned_clicks: limits.scanned_clicks,
            spill: server.spill(),
        };
        server.app.get_or_init(|| Arc::new(App::new(service, feeds, settings)));
        Ok(())
    });
    opening.await.map_err(io::Error::other)?
}

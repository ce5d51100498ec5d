//! Runs the server from start to end: recovers the data folder, serves requests, and then either shuts down on a signal
//! or restarts in place, as it does when the cluster breaks or another server takes over the shared log.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use clicktally_app::{App, AppSettings, Feeds};
use clicktally_dataflow::Minute;
use clicktally_engine::Role;
use clicktally_engine::service::{OpenError, Service};
use clicktally_engine::{Cluster, Peers, follow};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::connections::{accept, accept_followers, fitting};
use super::dispatch::Listener;
use super::rejoin::{self, Signals};
use crate::http::{Reloadable, ServerState, Settings};

/// How long a single server lets recovery run before it accepts connections. After a quick recovery, clients thus get
/// real responses instead of the `recovering` error.
const HEAD_START: Duration = Duration::from_secs(2);
/// How long in-flight requests have to finish at shutdown.
const GRACE: Duration = Duration::from_secs(5);
/// How long in-flight requests have to finish, or to get their error, before the process restarts in place.
const REFUSING: Duration = Duration::from_millis(500);

/// The reason why a server could not start.
#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    /// The listening address could not be bound.
    #[error("cannot listen on {0}: {1}; choose another address for --listen or --link-listen")]
    Listen(SocketAddr, io::Error),
    /// The data folder could not be opened, or the cluster could not be joined.
    #[error(transparent)]
    Open(#[from] OpenError),
    /// A system call failed, such as one that starts a thread or sets up signal handling.
    #[error("the server could not start: {0}")]
    Start(#[from] io::Error),
}

/// Serves HTTP until SIGTERM or SIGINT, then finishes the requests that are in flight.
///
/// With `peers`, the process is one node of a cluster. When the cluster breaks, it executes its own program again with
/// the same arguments.
///
/// Call this before any other thread is spawned, so that every thread inherits its signal mask.
pub fn serve(mut settings: Settings, reloadable: Reloadable, peers: Option<Peers>) -> Result<(), ServeError> {
    let signals = Signals::take()?;
    // Only the first start gives up waiting for peers. After a restart they were there before, so they should return.
    let peers =
        peers.map(|peers| Peers { patience: peers.patience.filter(|_| !rejoin::is_rejoining()), ..peers });
    // Small reads run on these threads. With at least four, a small machine has some to spare while one is held up.
    let threads = std::thread::available_parallelism().map_or(1, usize::from).max(4);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let outcome = runtime.block_on(async {
        settings.service.cluster = peers.map(Cluster::listen).transpose().map_err(OpenError::from)?;
        let server = Arc::new(ServerState::new(settings, reloadable));
        let outcome = run(&server, signals).await;
        let shared = Arc::clone(&server);
        // Stop waiting for the service to close if the cluster breaks. Any unfinished work is safe in the WAL.
        tokio::select! {
            _ = tokio::task::spawn_blocking(move || shared.app.get().map(|app| app.service.close())) => {}
            _ = server.broken() => {}
        }
        // Dropping the state would also wait for the service to close, which a broken cluster may never allow.
        std::mem::forget(server);
        outcome
    });
    runtime.shutdown_background();
    outcome.inspect(|()| tracing::info!("stopped"))
}

/// Serves until a stop signal arrives or a restart is needed, then drains the connections and returns or restarts.
async fn run(server: &Arc<ServerState>, mut signals: Signals) -> Result<(), ServeError> {
    let (listener, mut restart) =
        (listen(server.settings.listen, rejoin::is_rejoining())?, server.restart.subscribe());
    let for_links =
        server.settings.links.as_ref().and_then(|it| it.listen).map(|it| listen(it, false)).transpose()?;
    if server.settings.links.is_some() {
        tokio::spawn(crate::routes::collecting::keep_logging(Arc::clone(server)));
    }
    let (hangups, shared) = (Arc::clone(&signals.hangups), Arc::clone(server));
    tokio::spawn(async move {
        loop {
            hangups.notified().await;
            tokio::task::block_in_place(|| shared.reload());
        }
    });
    if server.leader.is_none() {
        tokio::spawn(crate::routes::alerts::keep_checking(Arc::clone(server)));
        server
            .settings
            .reconcile_every
            .map(|every| tokio::spawn(crate::routes::reconcile::keep_checking(Arc::clone(server), every)));
    }
    // Each listener has a limit of its own, so that the public cannot crowd out the API.
    let listeners = 1 + usize::from(for_links.is_some());
    let limit = fitting(server.settings.limits.connections * listeners) / listeners;
    let [seats, link_seats] = [(); 2].map(|()| Arc::new(Semaphore::new(limit)));
    let serving_links = async {
        match &for_links {
            Some(listener) => accept(server, listener, Listener::Links, &link_seats).await,
            None => std::future::pending().await,
        }
    };
    let serving = async {
        let mut recovery = pin!(recover(Arc::clone(server), listener.local_addr()?));
        let head_start = if server.cluster().is_some() { Duration::ZERO } else { HEAD_START };
        let early = timeout(head_start, &mut recovery).await.ok().transpose()?;
        let address = listener.local_addr()?;
        tracing::info!("listening on http://{address}");
        if let Some(links) = &for_links {
            tracing::info!(address = %links.local_addr()?, "also serving signed links");
        }
        server.settings.on_listen.inspect(|tell| tell(address));
        let recovered = async { if early.is_some() { Ok(()) } else { recovery.await } };
        tokio::try_join!(recovered, async {
            Ok(tokio::join!(accept(server, &listener, Listener::Api, &seats), accept_followers(server)))
        })
    };
    let drain = async |time| {
        server.stopping.send_replace(true);
        let ended =
            async { tokio::join!(seats.acquire_many(limit as u32), link_seats.acquire_many(limit as u32)) };
        drop(timeout(time, ended).await);
    };
    let cause = tokio::select! {
        biased;
        stopped = signals.stopped() => stopped.map(|()| None)?,
        cause = server.broken() => Some(format!("the cluster is broken: {cause}")),
        _ = restart.changed() => restart.borrow().clone(),
        outcome = serving => outcome.map(|_| None)?,
        () = serving_links => None,
    };
    if let Some(cause) = cause {
        tracing::warn!("this process starts again, since {cause}");
        drain(REFUSING).await;
        return Ok(signals.start_again(listener.into_std()?).await?);
    }
    tracing::info!("shutting down");
    drop((listener, for_links));
    drain(GRACE).await;
    Ok(())
}

/// Binds `address`, or takes over the socket that the process had before it restarted in place.
fn listen(address: SocketAddr, is_inherited: bool) -> Result<TcpListener, ServeError> {
    let bind = || {
        if is_inherited {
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

/// Recovers the data folder, starts the sources and sinks, and sets `server.app`. On a follower, runs the follower's
/// side of the cluster instead.
async fn recover(server: Arc<ServerState>, address: SocketAddr) -> Result<(), ServeError> {
    let opening = tokio::task::spawn_blocking(move || {
        let Settings { data_dir, service, watch, topics, sinks, billing, declarations, limits, .. } =
            &server.settings;
        if let Some(leader) = &server.leader {
            return Ok(follow(data_dir, &service.options, service.budget, &leader.cluster)
                .map_err(OpenError::from)?);
        }
        let rankings = &service.options.rankings;
        let mut settings = service.clone();
        settings.log.address =
            settings.log.address.or((!address.ip().is_unspecified()).then(|| address.to_string()));
        let is_advertised = service.log.address.is_some();
        let service = Arc::new(Service::open(data_dir, settings)?);
        if is_advertised && service.shared_log().is_none() {
            tracing::warn!("--advertise has no effect without --log, and this server has no standby");
        }
        // A former writer's sources and sinks may be anywhere in their work, and only a restart stops them all.
        if let Some(mut status) = service.shared_log() {
            let restart = server.restart.clone();
            tokio::spawn(async move {
                let stopped = status.wait_for(|it| it.stopped.is_some()).await.map(|it| it.stopped.clone());
                stopped.map(|cause| restart.send_replace(cause))
            });
        }
        warn_of_other_rules(&service, &server.settings.service);
        tracing::info!(epoch = *service.epochs().borrow(), folder = %data_dir.display(), "ready");
        let feeds = Feeds::start(&service, watch.clone(), topics, sinks, rankings, data_dir)?;
        let settings = AppSettings {
            billing: billing.clone(),
            declarations: declarations.clone(),
            scanned_clicks: limits.scanned_clicks,
            spill: server.spill(),
        };
        let app = App::new(service, feeds, settings).scoring_with(server.settings.scoring.clone())?;
        server.app.get_or_init(|| Arc::new(app));
        Ok(())
    });
    opening.await.map_err(io::Error::other)?
}

/// Warns a standby whose validity rules are not the last ones in the log, since it would change the bills by taking over.
fn warn_of_other_rules(service: &Service, own: &clicktally_engine::service::Settings) {
    let policy = Arc::clone(&service.state().history.latest().snapshot.policy);
    let logged = (policy.schedule().at(Minute::MAX), policy.schedule().extra_at(Minute::MAX));
    if service.role() == Role::Standby
        && *service.epochs().borrow() > 0
        && logged != (own.rules, &own.extra_rules)
    {
        tracing::warn!(logged = %logged.0, own = %own.rules, "this server has other validity rules than the writer, and will apply its own if it takes over");
    }
}

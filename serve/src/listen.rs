//! The server's life: recover, accept connections, and stop on a signal.
//!
//! warp's own server has no limit on connections or on slow clients, so this runs hyper around its service.

use std::io;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use clicktally_connectors::Watcher;
use clicktally_engine::service::{OpenError, Service};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Semaphore;
use tokio::time::{Sleep, sleep, timeout};

use crate::app::App;
use crate::error::Code;
use crate::{Settings, routes};

/// How long connections wait for a quick recovery, before they are told that it is going on.
const HEAD_START: Duration = Duration::from_secs(2);
/// How long requests have to finish at shutdown.
const GRACE: Duration = Duration::from_secs(5);
/// How many connections over the limit are told so at once; further ones are only closed.
const TURNED_AWAY: usize = 16;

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

/// Serves until SIGTERM or SIGINT, then finishes the requests that are under way.
pub fn serve(settings: Settings) -> Result<(), ServeError> {
    // Small reads run on these threads, so even few cores get some to spare while one is held up.
    let threads = std::thread::available_parallelism().map_or(1, usize::from).max(4);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let app = Arc::new(App::new(settings));
    let outcome = runtime.block_on(run(&app));
    app.service.get().inspect(|service| service.close());
    runtime.shutdown_background();
    outcome.inspect(|()| tracing::info!("stopped"))
}

async fn run(app: &Arc<App>) -> Result<(), ServeError> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let listener = TcpListener::bind(app.settings.listen)
        .await
        .map_err(|error| ServeError::Listen(app.settings.listen, error))?;
    let connections = Arc::new(Semaphore::new(app.settings.limits.connections));
    let serving = async {
        let mut recovery = pin!(recover(Arc::clone(app)));
        let early = timeout(HEAD_START, &mut recovery).await.ok().transpose()?;
        tracing::info!("listening on http://{}", listener.local_addr()?);
        let recovered = async { if early.is_some() { Ok(()) } else { recovery.await } };
        tokio::try_join!(recovered, accept(app, &listener, &connections))
    };
    tokio::select! {
        outcome = serving => outcome.map(drop)?,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    tracing::info!("shutting down");
    drop(listener);
    app.stopping.send_replace(true);
    let _ = timeout(GRACE, connections.acquire_many(app.settings.limits.connections as u32)).await;
    Ok(())
}

async fn recover(app: Arc<App>) -> Result<(), ServeError> {
    let opening = tokio::task::spawn_blocking(move || {
        let Settings { data_dir, service, watch, .. } = &app.settings;
        let service = Arc::new(Service::open(data_dir, service.clone())?);
        tracing::info!(epoch = *service.epochs().borrow(), folder = %data_dir.display(), "ready");
        if let Some((folder, reading)) = watch.clone() {
            app.watcher.get_or_init(|| Watcher::start(folder, reading, Arc::clone(&service)));
        }
        app.service.get_or_init(|| service);
        Ok(())
    });
    opening.await.map_err(io::Error::other)?
}

async fn accept(
    app: &Arc<App>,
    listener: &TcpListener,
    connections: &Arc<Semaphore>,
) -> Result<(), ServeError> {
    let service = TowerToHyperService::new(warp::service(routes::filter(Arc::clone(app))));
    let (limit, turned_away) = (app.settings.limits.timeout, Arc::new(Semaphore::new(TURNED_AWAY)));
    loop {
        let stream = match listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection; is the limit on open files below limits.connections?");
                sleep(Duration::from_millis(500)).await;
                continue;
            }
        };
        let Ok(seat) = Arc::clone(connections).try_acquire_owned() else {
            app.metrics.refuse(Code::ConnectionsFull);
            if let Ok(seat) = Arc::clone(&turned_away).try_acquire_owned() {
                tokio::spawn(
                    async move { (timeout(Duration::from_secs(1), turn_away(stream)).await, seat).0 },
                );
            }
            continue;
        };
        let _ = stream.set_nodelay(true);
        let connection = hyper::server::conn::http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(limit)
            .max_buf_size(1 << 17)
            .serve_connection(TokioIo::new(Impatient { stream, limit, stalled: None }), service.clone());
        let mut stopping = app.stopping.subscribe();
        tokio::spawn(async move {
            let mut connection = pin!(connection);
            tokio::select! {
                _ = &mut connection => return,
                _ = stopping.changed() => connection.as_mut().graceful_shutdown(),
            }
            drop((connection.await, seat));
        });
    }
}

async fn turn_away(mut stream: TcpStream) -> io::Result<()> {
    let body =
        Code::ConnectionsFull.because("too many connections are open; retry shortly").to_json().to_string();
    let head = "HTTP/1.1 429 Too Many Requests\r\nretry-after: 1\r\nconnection: close\r\ncontent-type: application/json";
    stream.write_all(format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).as_bytes()).await?;
    stream.shutdown().await?;
    // Closing with the request unread would reset the connection, and lose the answer.
    tokio::io::copy(&mut stream.take(1 << 20), &mut tokio::io::sink()).await.map(drop)
}

/// A connection that fails once its client has read nothing for a while.
struct Impatient {
    stream: TcpStream,
    limit: Duration,
    stalled: Option<Pin<Box<Sleep>>>,
}

impl AsyncRead for Impatient {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Impatient {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Self { stream, limit, stalled } = &mut *self;
        let written = Pin::new(stream).poll_write(context, bytes);
        if written.is_ready() {
            *stalled = None;
            return written;
        }
        stalled
            .get_or_insert_with(|| Box::pin(sleep(*limit)))
            .as_mut()
            .poll(context)
            .map(|()| Err(io::ErrorKind::TimedOut.into()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

//! Accepts HTTP connections, and enforces the connection limit and the timeouts for slow clients.
//!
//! warp's own server has neither, so this module runs warp's service on hyper directly.

use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Sleep, sleep, timeout};

use super::dispatch::{self, Listener};
use super::idle::IdleConnections;
use crate::http::{Code, ErrorAnswer, ServerState};

/// How many connections over the limit can be sent a 429 at one time. Any further ones are closed without a response.
const TURNED_AWAY: usize = 16;
/// How long a new connection waits for an idle one to close.
const CLOSING: Duration = Duration::from_millis(20);
/// The open files that are kept from connections: for SSTables, the log, the archive, temporary files and sinks.
const RESERVED_FILES: u64 = 384;

/// Raises the process's limit on open files as far as it may, and returns how many of `wanted` connections fit in it.
pub(crate) fn fitting(wanted: usize) -> usize {
    let files = rlimit::increase_nofile_limit(u64::MAX).unwrap_or(u64::MAX);
    let fit = usize::try_from(files.saturating_sub(RESERVED_FILES).max(files / 4)).unwrap_or(usize::MAX);
    if fit < wanted {
        tracing::warn!(
            "the limit of {files} open files allows only {fit} connections; raise it to have {wanted}"
        );
    }
    wanted.min(fit)
}

/// Accepts and serves client connections forever. Each connection holds a permit of `seats` while it is open. When
/// there is none left, the connection that has been idle longest is closed to make room.
pub(crate) async fn accept(
    server: &Arc<ServerState>,
    listener: &TcpListener,
    kind: Listener,
    seats: &Arc<Semaphore>,
) {
    let (turned_away, idle) = (Arc::new(Semaphore::new(TURNED_AWAY)), IdleConnections::default());
    loop {
        let stream = match listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection; is the limit on open files below limits.connections?");
                sleep(Duration::from_millis(500)).await;
                continue;
            }
        };
        let mut seat = Arc::clone(seats).try_acquire_owned().ok();
        if seat.is_none() && idle.close_oldest() {
            seat = timeout(CLOSING, Arc::clone(seats).acquire_owned()).await.ok().and_then(Result::ok);
        }
        let Some(seat) = seat else {
            server.metrics.refuse(Code::ConnectionsFull);
            if let Ok(seat) = Arc::clone(&turned_away).try_acquire_owned() {
                tokio::spawn(
                    async move { (timeout(Duration::from_secs(1), turn_away(stream)).await, seat).0 },
                );
            }
            continue;
        };
        serve(server, stream, (kind, Some(seat)), &idle);
    }
}

/// Accepts and serves the followers' connections forever. These do not count against the connection limit, because each
/// follower applies the limit to its own clients.
pub(crate) async fn accept_followers(server: &Arc<ServerState>) {
    while let Some(cluster) = server.cluster()
        && let Some(stream) = cluster.next_call().await
    {
        match stream.set_nonblocking(true).and_then(|()| TcpStream::from_std(stream)) {
            Ok(stream) => serve(server, stream, (Listener::Cluster, None), &IdleConnections::default()),
            Err(error) => tracing::warn!(%error, "cannot take a follower's connection"),
        }
    }
    std::future::pending().await
}

/// Spawns the task that serves one connection.
fn serve(
    server: &Arc<ServerState>,
    stream: TcpStream,
    (listener, seat): (Listener, Option<OwnedSemaphorePermit>),
    idle: &IdleConnections,
) {
    // A connection that has no peer has already been closed.
    let Ok(peer) = stream.peer_addr().map(|address| address.ip().to_canonical()) else { return };
    let filter = dispatch::filter(Arc::clone(server), listener, peer);
    let (routes, activity) = (TowerToHyperService::new(warp::service(filter)), idle.add());
    let close = Arc::clone(&activity.close);
    let service = service_fn(move |request| {
        let (busy, response) = (activity.begin_request(), routes.call(request));
        // The body holds `busy`, so that a connection counts as idle only once its answer has been handed over.
        let hold = move |error| (&busy, error).1;
        async { response.await.map(|response| response.map(|body| body.map_err(hold))) }
    });
    let limit = server.settings.limits.timeout;
    let _ = stream.set_nodelay(true);
    let connection = hyper::server::conn::http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(limit)
        .max_buf_size(1 << 17)
        .serve_connection(TokioIo::new(WriteTimeout { stream, limit, stalled: None }), service);
    let mut stopping = server.stopping.subscribe();
    tokio::spawn(async move {
        let mut connection = pin!(connection);
        tokio::select! {
            _ = &mut connection => return,
            _ = stopping.changed() => connection.as_mut().graceful_shutdown(),
            () = close.notified() => connection.as_mut().graceful_shutdown(),
        }
        drop((connection.await, seat));
    });
}

/// Sends a 429 on a connection that is over the limit, and closes it.
async fn turn_away(mut stream: TcpStream) -> io::Result<()> {
    let error = Code::ConnectionsFull.because("too many connections are open; retry shortly").detail();
    let body = serde_json::json!(ErrorAnswer { error }).to_string();
    let head = "HTTP/1.1 429 Too Many Requests\r\nretry-after: 1\r\nconnection: close\r\ncontent-type: application/json";
    stream.write_all(format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).as_bytes()).await?;
    stream.shutdown().await?;
    // Closing the socket with the request unread would reset the connection, and the client would lose the response.
    tokio::io::copy(&mut stream.take(1 << 20), &mut tokio::io::sink()).await.map(drop)
}

/// A TCP stream whose writes time out once the client has read nothing for `limit`.
struct WriteTimeout {
    stream: TcpStream,
    limit: Duration,
    /// The timer that runs while a write is blocked.
    stalled: Option<Pin<Box<Sleep>>>,
}

impl AsyncRead for WriteTimeout {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for WriteTimeout {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    /// Without vectored writes, hyper copies each body into a buffer of the connection, which no limit counts.
    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let Self { stream, limit, stalled } = &mut *self;
        let written = Pin::new(stream).poll_write_vectored(context, slices);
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

//! The HTTP client with which a follower calls the leader. A follower parses posted events itself and sends them on as
//! batches. It forwards most other requests as they are.

use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use clicktally_engine::Cluster;
use futures_util::future::BoxFuture;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::net::TcpStream;
use warp::Reply;
use warp::http::{self, HeaderMap, Method, Uri, header};
use warp::reply::Response;

use super::error::{ApiError, Code};

/// How long an idle connection may be reused. This is well below the time after which the leader would close it.
pub(super) const MAX_IDLE: Duration = Duration::from_secs(1);

/// A pool of HTTP connections from this follower to the leader.
pub(crate) struct Leader {
    pub(crate) cluster: Arc<Cluster>,
    client: Client<Connector, Full<Bytes>>,
}

impl Leader {
    pub(crate) fn new(cluster: Arc<Cluster>) -> Self {
        let mut builder = Client::builder(TokioExecutor::new());
        builder.pool_idle_timeout(MAX_IDLE).pool_timer(TokioTimer::new()).set_host(false);
        Self { client: builder.build(Connector(Arc::clone(&cluster))), cluster }
    }

    /// Sends a request to the leader, and returns once the response's headers have arrived.
    pub(crate) async fn call(
        &self,
        method: Method,
        target: &str,
        headers: HeaderMap,
        body: Bytes,
    ) -> Result<http::Response<Incoming>, ApiError> {
        let request = request(method, format!("http://leader{target}"), headers, body).map_err(lost)?;
        self.client.request(request).await.map_err(lost)
    }
}

/// Returns a request with a client's headers, except those that describe the client's own connection.
pub(super) fn request(
    method: Method,
    uri: String,
    mut headers: HeaderMap,
    body: Bytes,
) -> http::Result<http::Request<Full<Bytes>>> {
    for name in [header::CONNECTION, header::CONTENT_LENGTH, header::EXPECT, header::TRANSFER_ENCODING] {
        headers.remove(name);
    }
    let mut request = http::Request::builder().method(method).uri(uri).body(Full::new(body))?;
    *request.headers_mut() = headers;
    Ok(request)
}

/// A connector that dials the leader's cluster port, whatever the URI says, and authenticates with the cluster secret.
#[derive(Clone)]
struct Connector(Arc<Cluster>);

impl tower_service::Service<Uri> for Connector {
    type Response = TokioIo<TcpStream>;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        let cluster = Arc::clone(&self.0);
        Box::pin(async move {
            let stream = tokio::task::spawn_blocking(move || cluster.call_leader()).await??;
            stream.set_nonblocking(true)?;
            TcpStream::from_std(stream).map(TokioIo::new)
        })
    }
}

/// Turns the leader's response into this process's own, streaming the body as it arrives.
pub(crate) fn relay(answer: http::Response<Incoming>) -> Response {
    let (mut head, body) = answer.into_parts();
    [header::CONNECTION, header::TRANSFER_ENCODING]
        .into_iter()
        .for_each(|name| drop(head.headers.remove(name)));
    let mut response = warp::reply::stream(body.into_data_stream()).into_response();
    (*response.status_mut(), *response.headers_mut()) = (head.status, head.headers);
    response
}

/// Returns the `peer_missing` error for a failed exchange with the leader.
pub(crate) fn lost(error: impl std::fmt::Display) -> ApiError {
    Code::PeerMissing.because(format!("process 0 cannot be reached: {error}; retry shortly"))
}

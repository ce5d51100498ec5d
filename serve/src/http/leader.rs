//! A follower's HTTP client for the leader, which answers every request except for the parsing of events.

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

/// A connection is not used again after this long, well before the leader would close it.
const MAX_IDLE: Duration = Duration::from_secs(1);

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

    /// Sends a request, and returns once the answer's head has come.
    pub(crate) async fn call(
        &self,
        method: Method,
        target: &str,
        mut headers: HeaderMap,
        body: Bytes,
    ) -> Result<http::Response<Incoming>, ApiError> {
        for name in [header::CONNECTION, header::CONTENT_LENGTH, header::EXPECT, header::TRANSFER_ENCODING] {
            headers.remove(name);
        }
        let request = http::Request::builder().method(method).uri(format!("http://leader{target}"));
        let mut request = request.body(Full::new(body)).map_err(lost)?;
        *request.headers_mut() = headers;
        self.client.request(request).await.map_err(lost)
    }
}

/// Connects to the leader's cluster port, whatever the URI says, and proves the cluster's secret.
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

/// The leader's answer as this process's own, passed on as it comes.
pub(crate) fn relay(answer: http::Response<Incoming>) -> Response {
    let (mut head, body) = answer.into_parts();
    [header::CONNECTION, header::TRANSFER_ENCODING]
        .into_iter()
        .for_each(|name| drop(head.headers.remove(name)));
    let mut response = warp::reply::stream(body.into_data_stream()).into_response();
    (*response.status_mut(), *response.headers_mut()) = (head.status, head.headers);
    response
}

pub(crate) fn lost(error: impl std::fmt::Display) -> ApiError {
    Code::PeerMissing.because(format!("process 0 cannot be reached: {error}; retry shortly"))
}

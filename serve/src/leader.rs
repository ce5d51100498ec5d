//! A member's way to the leader, which answers every request but the parsing of events.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use clicktally_engine::Cluster;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use warp::Reply;
use warp::http::{self, HeaderMap, Method, header};
use warp::reply::Response;

use crate::error::{ApiError, Code};

/// A connection is not used again after this long, well before the leader would close it.
const MAX_IDLE: Duration = Duration::from_secs(1);

pub(crate) struct Leader {
    pub(crate) cluster: Arc<Cluster>,
    /// Each with when it was last used. There are no more than there have been requests at once.
    connections: Mutex<Vec<(SendRequest<Full<Bytes>>, Instant)>>,
}

impl Leader {
    pub(crate) fn new(cluster: Arc<Cluster>) -> Self {
        Self { cluster, connections: Mutex::default() }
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
        let mut request =
            http::Request::builder().method(method).uri(target).body(Full::new(body)).map_err(lost)?;
        *request.headers_mut() = headers;
        let mut connection = match self.take_idle() {
            Some(connection) => connection,
            None => self.connect().await?,
        };
        let answer = connection.send_request(request).await.map_err(lost)?;
        self.connections.lock().push((connection, Instant::now()));
        Ok(answer)
    }

    fn take_idle(&self) -> Option<SendRequest<Full<Bytes>>> {
        let mut connections = self.connections.lock();
        // One whose answer is still streaming goes on without this handle.
        connections.retain(|(_, used)| used.elapsed() < MAX_IDLE);
        let ready = connections.iter().rposition(|(connection, _)| connection.is_ready())?;
        Some(connections.remove(ready).0)
    }

    async fn connect(&self) -> Result<SendRequest<Full<Bytes>>, ApiError> {
        let cluster = Arc::clone(&self.cluster);
        let stream =
            tokio::task::spawn_blocking(move || cluster.call_leader()).await.map_err(lost)?.map_err(lost)?;
        let stream = stream.set_nonblocking(true).and_then(|()| tokio::net::TcpStream::from_std(stream))?;
        let (sender, connection) = handshake(TokioIo::new(stream)).await.map_err(lost)?;
        tokio::spawn(connection);
        Ok(sender)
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

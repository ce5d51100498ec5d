//! The HTTP client with which a standby passes a write on to the shared log's writer.

use std::time::Duration;

use bytes::Bytes;
use clicktally_engine::Role;
use clicktally_engine::service::Service;
use http_body_util::Full;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use warp::http::{HeaderMap, HeaderValue, Method};
use warp::reply::Response;

use super::error::{ApiError, Code};
use super::leader::{MAX_IDLE, relay, request};

/// The header that marks a request as passed on. In the answer, it has the writer's latest epoch.
pub(crate) const PASSED_ON: &str = "clicktally-passed-on";
/// How long a request waits for an epoch that this server lacks.
const PATIENCE: Duration = Duration::from_secs(5);

/// A pool of connections to whichever server is the writer.
pub(crate) struct Writer(Client<HttpConnector, Full<Bytes>>);

impl Default for Writer {
    fn default() -> Self {
        let (mut builder, mut connector) = (Client::builder(TokioExecutor::new()), HttpConnector::new());
        builder.pool_idle_timeout(MAX_IDLE).pool_timer(TokioTimer::new());
        connector.set_connect_timeout(Some(PATIENCE));
        connector.set_nodelay(true);
        Self(builder.build(connector))
    }
}

impl Writer {
    /// Sends a request to the writer, and answers once this server shows its effect too, or has waited too long for that.
    pub(crate) async fn call(
        &self,
        service: &Service,
        (method, target, mut headers): (Method, &str, HeaderMap),
        body: Bytes,
    ) -> Result<Response, ApiError> {
        let missing = |why: &dyn std::fmt::Display| {
            Code::NoWriter
                .because(format!("this server is a standby, and {why}; the request is safe to repeat"))
        };
        let mut status = service.shared_log().ok_or_else(|| missing(&"has no shared log"))?;
        let known = status.borrow().clone();
        if let Some(problem) = known.problem {
            return Err(missing(&format_args!("cannot read the shared log ({problem})")));
        }
        // Two standbys may each take the other for the writer for a moment, so a request is passed on only once.
        let is_first_hop = headers.insert(PASSED_ON, HeaderValue::from_static("1")).is_none();
        let address =
            known.writer.clone().filter(|_| is_first_hop).ok_or_else(|| missing(&"no writer is ready"))?;
        let unreached = |error: &dyn std::fmt::Display| {
            missing(&format_args!("the writer at {address} cannot be reached ({error})"))
        };
        let request = request(method, format!("http://{address}{target}"), headers, body)
            .map_err(|it| unreached(&it))?;
        let answer = async {
            let mut answer = self.0.request(request).await.map_err(|it| unreached(&it))?;
            let epoch = answer.headers_mut().remove(PASSED_ON).and_then(|it| it.to_str().ok()?.parse().ok());
            let _ = wait_for_epoch(service, epoch.unwrap_or(0)).await;
            Ok(relay(answer))
        };
        // A writer that is frozen never answers, and one that hands over has answered by the time that it is replaced.
        let replaced = async {
            let _ = status.wait_for(|it| it.term != known.term || it.writer != known.writer).await.map(drop);
            tokio::time::sleep(Duration::from_millis(500)).await;
        };
        tokio::select! {
            answer = answer => answer,
            () = replaced => Err(missing(&"the writer has changed")),
        }
    }
}

/// Returns whether this server is a standby. While there is no writer, it first waits a few seconds for one.
pub(crate) async fn is_standby(service: &Service) -> bool {
    if let Some(mut status) = service.shared_log() {
        let is_decided =
            status.wait_for(|it| it.writer.is_some() || it.problem.is_some() || it.stopped.is_some());
        let _ = tokio::time::timeout(PATIENCE, is_decided).await.map(drop);
    }
    service.role() == Role::Standby
}

/// Waits until the service has `epoch`, and fails if that takes more than a few seconds.
pub(crate) async fn wait_for_epoch(service: &Service, epoch: u64) -> Result<(), ApiError> {
    let mut epochs = service.epochs();
    let _ = tokio::time::timeout(PATIENCE, epochs.wait_for(|latest| *latest >= epoch)).await.map(drop);
    let latest = *epochs.borrow();
    let behind = || {
        Code::Behind.because(format!("this server has only reached epoch {latest}; retry, or ask another"))
    };
    (latest >= epoch).then_some(()).ok_or_else(behind)
}

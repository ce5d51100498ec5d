//! Counts the requests that a server answers and refuses.

use std::time::Duration;

use clicktally_engine::service::Meters;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use warp::http::StatusCode;

use super::error::Code;

/// A single Prometheus label. Label values are only ever the server's own constants or plain names from its settings,
/// so their number is bounded and none needs escaping.
type Label = [(&'static str, &'static str); 1];

type RequestLabels = [(&'static str, String); 2];

/// The HTTP metrics, counted since the process started. Other metrics are read from the service at each scrape.
pub(crate) struct RequestMetrics {
    pub(crate) requests: Family<RequestLabels, Counter>,
    pub(crate) seconds: Family<Label, Histogram>,
    pub(crate) refused: Family<Label, Counter>,
    /// The number of parsed rows that the service refused to queue.
    pub(crate) refused_rows: Counter,
    /// The number of alert notices that the webhook has not taken yet.
    pub(crate) notices_waiting: Gauge,
    /// The number of alert notices that were dropped because too many were waiting.
    pub(crate) notices_dropped: Counter,
}

impl Default for RequestMetrics {
    fn default() -> Self {
        let (requests, refused, refused_rows, notices_waiting, notices_dropped) = Default::default();
        let seconds = Family::new_with_constructor(Meters::latency as fn() -> Histogram);
        Self { requests, seconds, refused, refused_rows, notices_waiting, notices_dropped }
    }
}

impl RequestMetrics {
    pub(crate) fn observe(&self, route: &'static str, status: StatusCode, time: Duration) {
        self.requests
            .get_or_create(&[("route", route.to_owned()), ("status", status.as_str().to_owned())])
            .inc();
        self.seconds.get_or_create(&[("route", route)]).observe(time.as_secs_f64());
    }

    pub(crate) fn refuse(&self, code: Code) {
        self.refused.get_or_create(&[("reason", code.1)]).inc();
    }
}

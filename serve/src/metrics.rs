//! `GET /metrics`, for Prometheus.

use std::time::Duration;

use clicktally_dataflow::Rejection;
use clicktally_engine::service::{Meters, Published, Service};
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use warp::http::StatusCode;
use warp::reply::Response;

use crate::app::App;
use crate::error::{ApiError, Code};

/// Labels are only ever the server's own words or plain names from its settings, so their number is bounded and none needs escaping.
type Label = [(&'static str, &'static str); 1];
type RequestLabels = [(&'static str, String); 2];

/// What is counted since the process started. The rest is read from the books at each scrape.
pub(crate) struct Metrics {
    requests: Family<RequestLabels, Counter>,
    seconds: Family<Label, Histogram>,
    refused: Family<Label, Counter>,
    pub(crate) refused_rows: Counter,
}

impl Default for Metrics {
    fn default() -> Self {
        let (requests, refused, refused_rows) = Default::default();
        Self { requests, seconds: Family::new_with_constructor(Meters::latency), refused, refused_rows }
    }
}

impl Metrics {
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

pub(crate) fn scrape(app: &App) -> Result<Response, ApiError> {
    let mut registry = Registry::with_prefix("clicktally");
    let Metrics { requests, seconds, refused, refused_rows } = &app.metrics;
    registry.register("http_requests", "Requests answered", requests.clone());
    registry.register(
        "http_request_seconds",
        "Time to answer; for ingest, until durable and visible",
        seconds.clone(),
    );
    registry.register(
        "refused",
        "Requests, connections and streams that ended in an error, by its code",
        refused.clone(),
    );
    registry.register(
        "refused_rows",
        "Parsed rows that the ingest queue had no room for",
        refused_rows.clone(),
    );
    let subscribers = app.settings.limits.subscribers.saturating_sub(app.subscribers.available_permits());
    registry.register("subscribers", "Open streams of changes", ConstGauge::new(subscribers as i64));
    let unapplied = app.watcher.get().map_or(0, |watcher| watcher.problems().len());
    registry.register(
        "unapplied_files",
        "Watched files that could not be applied",
        ConstGauge::new(unapplied as i64),
    );
    if let Some(cluster) = app.cluster() {
        registry.register(
            "cluster_whole",
            "1 while every process is there",
            ConstGauge::new(i64::from(app.check_cluster().is_ok())),
        );
        registry.register(
            "cluster_sent_bytes",
            "Bytes that this process's workers have sent to the others'",
            ConstCounter::new(cluster.sent_bytes()),
        );
        registry.register(
            "cluster_strays",
            "Connections to the cluster port that were not a peer's",
            ConstCounter::new(cluster.strays()),
        );
    }
    if let Some(service) = app.service.get() {
        register_service(&mut registry, service);
        app.audits.last().register(&mut registry);
        app.feeds.get().inspect(|feeds| feeds.register(&mut registry, &service.state()));
    }
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry)
        .map_err(|error| Code::Internal.because(error))?;
    Ok(crate::render::response(
        "application/openmetrics-text; version=1.0.0; charset=utf-8",
        text.into_bytes(),
    ))
}

fn register_service(registry: &mut Registry, service: &Service) {
    let Meters { log_seconds, dataflow_seconds, log_failing, slowest_epoch_seconds } =
        service.meters().clone();
    registry.register("log_write_seconds", "Time to write and sync an epoch", log_seconds);
    registry.register("dataflow_step_seconds", "Time to apply and publish an epoch", dataflow_seconds);
    registry.register("log_failing", "1 if the last write to the log failed", log_failing);

    registry.register(
        "slowest_epoch_seconds",
        "The longest that an epoch has taken to log and apply",
        slowest_epoch_seconds,
    );
    let storage = service.storage();
    for (name, help, value) in [
        ("checkpoint_epoch", "The epoch that a restart would replay from", storage.state.checkpoint_epoch),
        ("archived_epoch", "The last epoch that the archive is known to have", storage.archived_epoch),
        (
            "archive_failing",
            "1 while the archive cannot be written",
            storage.archive_problem.is_some().into(),
        ),
        ("state_failing", "1 while sealed state cannot be written", storage.state.problem.is_some().into()),
        ("log_bytes", "The size of the log", storage.log_bytes),
        ("state_bytes", "The size of the sealed state", storage.state.usage.disk_bytes),
        ("state_layers", "Its files", storage.state.usage.sstables),
        (
            "filter_bytes",
            "The size of the filters in front of the sealed ids",
            storage.state.usage.filter_bytes,
        ),
        ("loaded_filter_bytes", "How much of those is in memory", storage.state.usage.loaded_filter_bytes),
    ] {
        registry.register(name, help, ConstGauge::new(value as i64));
    }

    let state = service.state();
    let Published { snapshot, times } = state.history.latest();
    let received = state.sources.iter().map(|(name, source)| (name.as_str(), source.received));
    registry.register("received", "Rows logged, rejected ones included", counters("source", received));
    let rejected =
        Rejection::ALL.map(|reason| (reason.word(), state.rejected.get(&reason).copied().unwrap_or(0)));
    registry.register("rejected", "Rows rejected", counters("reason", rejected));
    let warnings = Family::<[(&str, String); 2], Counter>::default();
    for (source, it) in &state.warnings {
        for (kind, count) in it.warnings.counts() {
            warnings.get_or_create(&[("source", source.clone()), ("kind", kind.into())]).inc_by(count);
        }
    }
    registry.register("warnings", "Rows and ids that were warned of", warnings);
    let (totals, letters) = (snapshot.totals, state.dead_letters.len() as u64);
    for (name, help, value) in [
        ("counted", "Distinct events", totals.counted),
        ("duplicates", "Further copies of events", totals.duplicates),
        ("conflicts", "Copies that differ from their event in a dimension or in price", totals.conflicts),
        ("late", "Distinct events that came after their minute had settled", totals.late),
        (
            "dead_letters_dropped",
            "Rejected rows that are no longer listed",
            state.rejected.values().sum::<u64>() - letters,
        ),
        ("corrections", "Corrections applied, reverted ones included", state.corrections.len() as u64),
    ] {
        registry.register(name, help, ConstCounter::new(value));
    }
    let delay_ms = jiff::Timestamp::now().as_millisecond() - service.watermark_ms(times);
    for (name, help, value) in [
        ("epoch", "The latest epoch", snapshot.epoch as f64),
        (
            "watermark_delay_seconds",
            "How far the watermark of clicks is behind the wall clock",
            delay_ms as f64 / 1000.0,
        ),
        (
            "dedup_ratio",
            "The share of accepted rows that were copies",
            totals.duplicates as f64 / (totals.counted + totals.duplicates).max(1) as f64,
        ),
        ("unpriced_events", "Events with a price and no pricing, which cost nothing", totals.unpriced as f64),
        ("queued_bytes", "Bytes accepted and not yet visible", service.queued_bytes() as f64),
    ] {
        registry.register(name, help, ConstGauge::new(value));
    }
}

fn counters<'a>(
    label: &'static str,
    values: impl IntoIterator<Item = (&'a str, u64)>,
) -> Family<[(&'static str, String); 1], Counter> {
    let family = Family::<_, Counter>::default();
    for (name, value) in values {
        family.get_or_create(&[(label, name.to_owned())]).inc_by(value);
    }
    family
}

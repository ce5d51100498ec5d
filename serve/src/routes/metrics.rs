//! `GET /metrics`: exposes the server's metrics to Prometheus, in a registry that is built anew for each scrape.

use std::sync::atomic::AtomicU64;

use clicktally_app::{Feeds, LastChecks, Reconciled};
use clicktally_connectors::sink::Sink;
use clicktally_connectors::source::SourceStatus;
use clicktally_dataflow::Rejection;
use clicktally_engine::service::{Meters, Published, Service, ServiceState};
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use crate::http::{Answer, Call, Code, NoParams, RequestMetrics, response};

pub(crate) async fn scrape(Call { server, .. }: Call, _: NoParams) -> Answer<String> {
    let mut registry = Registry::with_prefix("clicktally");
    let RequestMetrics { requests, seconds, refused, refused_rows, notices_waiting, notices_dropped } =
        &server.metrics;
    registry.register(
        "webhook_waiting",
        "Notices of alerts that the webhook has not taken",
        notices_waiting.clone(),
    );
    registry.register(
        "webhook_dropped",
        "Notices of alerts dropped because too many were waiting",
        notices_dropped.clone(),
    );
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
    let subscribers =
        server.settings.limits.subscribers.saturating_sub(server.subscribers.available_permits());
    registry.register("subscribers", "Open streams of changes", ConstGauge::new(subscribers as i64));
    let unapplied = server.app.get().map_or(0, |app| app.feeds.refused_files().len());
    registry.register(
        "unapplied_files",
        "Watched files that could not be applied",
        ConstGauge::new(unapplied as i64),
    );
    if server.settings.links.is_some() {
        registry.register(
            "links",
            "Requests for signed links, by what became of their event",
            server.visits.outcomes.clone(),
        );
    }
    if let Some(status) = server.app.get().and_then(|app| app.scoring.as_ref()).map(|it| it.status.lock()) {
        registry.register(
            "model_scored",
            "Clicks that the model has scored",
            ConstCounter::new(status.tenths.iter().sum::<u64>()),
        );
        registry.register(
            "model_flagged",
            "Scores at or over the threshold",
            ConstCounter::new(status.flagged),
        );
        registry.register(
            "model_skipped_minutes",
            "Minutes with too many clicks to score",
            ConstCounter::new(status.skipped_minutes),
        );
        registry.register(
            "model_failing",
            "1 while clicks cannot be scored",
            ConstGauge::new(i64::from(status.problem.is_some())),
        );
    }
    if let Some(cluster) = server.cluster() {
        registry.register(
            "cluster_whole",
            "1 while every process is there",
            ConstGauge::new(i64::from(server.check_cluster().is_ok())),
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
    if let Some(app) = server.app.get() {
        register_service(&mut registry, &app.service);
        register_shared_log(&mut registry, &app.service);
        register_checks(&mut registry, &app.last.lock());
        register_feeds(&mut registry, &app.feeds, &app.service.state());
    }
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry)
        .map_err(|error| Code::Internal.because(error))?;
    Ok(response("application/openmetrics-text; version=1.0.0; charset=utf-8", text.into_bytes()).into())
}

fn register_shared_log(registry: &mut Registry, service: &Service) {
    let (Some(status), Some(progress)) = (service.shared_log(), service.shared_log_progress()) else {
        return;
    };
    let status = status.borrow().clone();
    for (name, help, value) in [
        (
            "writer",
            "1 on the writer, and 0 on a standby",
            u64::from(status.role == clicktally_engine::Role::Writer),
        ),
        ("term", "The first epoch of the latest writer", status.term),
        ("failing", "1 while the store cannot be reached", status.problem.is_some().into()),
        ("checkpoint_epoch", "The epoch of the store's latest checkpoint", progress.checkpoint_epoch),
        (
            "checkpoint_failing",
            "1 while no checkpoint can be uploaded",
            status.checkpoint_problem.is_some().into(),
        ),
    ] {
        registry.register(format!("shared_log_{name}"), help, ConstGauge::new(value as i64));
    }
    let help = "The time since this server last knew that it had every epoch";
    registry.register("shared_log_lag_seconds", help, ConstGauge::new(progress.lag.as_secs_f64()));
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
        ("state_layers", "The number of SSTables of sealed state", storage.state.usage.sstables),
        (
            "filter_bytes",
            "The size of the filters in front of the sealed ids",
            storage.state.usage.filter_bytes,
        ),
        (
            "loaded_filter_bytes",
            "The size of the filters that are in memory",
            storage.state.usage.loaded_filter_bytes,
        ),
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
    let delay_ms =
        jiff::Timestamp::now().as_millisecond() - times.watermark_ms(clicktally_dataflow::Kind::Click);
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

/// Returns a family with one counter for each pair of a label value and a count.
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

/// Registers the results of the latest reconciliation, alert check and bridge report.
fn register_checks(registry: &mut Registry, last: &LastChecks) {
    if let Some(Reconciled { drift_rows, drift_clicks, .. }) = last.reconciliation {
        registry.register(
            "drift_rows",
            "Rows that differed in the last reconciliation",
            ConstGauge::new(drift_rows as i64),
        );
        registry.register(
            "drift_clicks",
            "By how many clicks the last reconciliation differed, up or down",
            ConstGauge::new(drift_clicks as i64),
        );
    }
    let alerts = Family::<[(&str, &str); 1], Gauge>::default();
    last.alerts
        .iter()
        .for_each(|(kind, count)| _ = alerts.get_or_create(&[("kind", kind)]).set(*count as i64));
    registry.register("alerts", "Alerts that held at the last check", alerts);
    let ratios = Family::<[(&str, &str); 1], Gauge<f64, AtomicU64>>::default();
    for stage in &last.funnel {
        stage.ratio.map(|ratio| ratios.get_or_create(&[("step", stage.step)]).set(ratio));
    }
    registry.register("bridge_ratio", "Each step of the last bridge over the one before", ratios);
}

/// Registers the gauges of Kafka sources and of sinks. Their names are plain, so no label value needs escaping.
fn register_feeds(registry: &mut Registry, feeds: &Feeds, state: &ServiceState) {
    let mut gauges = |name, help, label, values: Vec<(String, Option<u64>)>| {
        let family = Family::<[(&str, String); 1], Gauge>::default();
        for (of, value) in values.into_iter().filter_map(|(of, value)| Some((of, value?))) {
            family.get_or_create(&[(label, of)]).set(value as i64);
        }
        registry.register(name, help, family);
    };
    let sources = |value: fn(&SourceStatus) -> Option<u64>| {
        feeds.topics.iter().map(|it| (it.name(), value(&it.status()))).collect()
    };
    gauges(
        "source_lag_records",
        "Offsets of a topic that are not yet logged",
        "source",
        sources(|it| Some(it.lag_records)),
    );
    gauges(
        "source_lag_seconds",
        "How long ago a topic was last known to be read in full",
        "source",
        sources(SourceStatus::lag_seconds),
    );
    gauges(
        "source_stopped",
        "1 while a source waits for a gap to be accepted",
        "source",
        sources(|it| Some(it.gap.is_some().into())),
    );
    gauges(
        "source_failing",
        "1 while a source cannot be read",
        "source",
        sources(|it| Some(it.problem.is_some().into())),
    );
    let lost = state.offsets.iter().map(|(name, it)| (name.clone(), Some(it.lost))).collect();
    gauges("source_lost_offsets", "Offsets in the gaps that were accepted", "source", lost);
    let sinks = |value: fn(&Sink) -> Option<u64>| {
        feeds.sinks.iter().map(|it| (it.settings.name.clone(), value(it))).collect()
    };
    gauges(
        "sink_losses",
        "Times that a sink's target was found to have lost rows",
        "sink",
        sinks(|it| Some(it.status().losses)),
    );
    gauges("sink_epoch", "The epoch that a sink's target has", "sink", sinks(|it| it.status().epoch));
    gauges(
        "sink_failing",
        "1 while a sink cannot be written",
        "sink",
        sinks(|it| Some(it.status().problem.is_some().into())),
    );
}

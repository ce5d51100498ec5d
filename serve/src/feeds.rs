//! Kafka sources and sinks as the API shows them, and `POST /v1/gaps`.

use std::sync::Arc;

use clicktally_connectors::sink::{Sink, SinkStatus};
use clicktally_connectors::source::{SourceStatus, TopicSource};
use clicktally_dataflow::Window;
use clicktally_engine::service::{Service, ServiceState};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use serde_json::{Value, json};
use warp::reply::Response;

use crate::app::{App, Settings, in_turn};
use crate::error::{ApiError, Code};
use crate::params::Params;
use crate::render::{format_instant, json_response};

/// Only the leader has any.
#[derive(Default)]
pub(crate) struct Feeds {
    sources: Vec<Arc<TopicSource>>,
    sinks: Vec<Arc<Sink>>,
}

impl Feeds {
    pub(crate) fn start(settings: &Settings, service: &Arc<Service>) -> std::io::Result<Self> {
        let rankings = settings.service.options.rankings.iter();
        let windows: Vec<_> = rankings
            .map_while(|it| if let Window::Last(minutes) = it.window { Some(minutes) } else { None })
            .collect();
        let sources =
            settings.topics.iter().map(|topic| TopicSource::start(topic.clone(), Arc::clone(service)));
        let sinks = settings.sinks.iter().map(|it| {
            let others =
                settings.sinks.iter().map(|other| other.name.clone()).filter(|name| *name != it.name);
            Sink::start(
                it.clone(),
                others.collect(),
                Arc::clone(service),
                windows.clone(),
                settings.data_dir.clone(),
            )
        });
        Ok(Self { sources: sources.collect::<Result<_, _>>()?, sinks: sinks.collect::<Result<_, _>>()? })
    }

    /// Every source that has sent anything or is being read.
    pub(crate) fn sources(&self, state: &ServiceState) -> Value {
        let mut all: std::collections::BTreeMap<_, _> = state.sources.clone();
        self.sources.iter().for_each(|source| _ = all.entry(source.name()).or_default());
        state.warnings.keys().for_each(|name| _ = all.entry(name.clone()).or_default());
        let spell = |(name, totals): (String, clicktally_engine::service::SourceTotals)| {
            let mut source = json!({
                "name": name, "received": totals.received, "rejected": totals.rejected,
                "last_arrived": format_instant(totals.arrival_ms),
            });
            if let Some(it) = state.warnings.get(&name) {
                (source["warnings"], source["last_warned"]) =
                    (json!(it.warnings.counts()), format_instant(it.arrival_ms).into());
            }
            if let Some(it) = state.offsets.get(&name) {
                source["offsets"] = json!(it.next);
                (source["skipped"], source["gaps"], source["lost"]) =
                    (it.skipped.into(), it.gaps.into(), it.lost.into());
            }
            if let Some(status) =
                self.sources.iter().find(|source| source.name() == name).map(|it| it.status())
            {
                source["state"] = phase(&status).into();
                source["problem"] =
                    status.gap.as_ref().map(ToString::to_string).or(status.problem.clone()).into();
                (source["lag_records"], source["lag_seconds"]) =
                    (status.lag_records.into(), lag_seconds(&status).into());
            }
            source
        };
        all.into_iter().map(spell).collect()
    }

    pub(crate) fn sinks(&self) -> Value {
        let spell = |sink: &Arc<Sink>| {
            let (settings, status) = (&sink.settings, sink.status());
            json!({
                "name": settings.name, "form": settings.form, "epoch": status.epoch, "rows": status.rows,
                "problem": status.problem,
            })
        };
        self.sinks.iter().map(spell).collect()
    }

    /// Returns the names of the topics that are stopped at a gap, or cannot be read.
    pub(crate) fn stopped_sources(&self) -> Vec<String> {
        let stopped =
            self.sources.iter().filter(|source| matches!(phase(&source.status()), "stopped" | "failing"));
        stopped.map(|source| source.name()).collect()
    }

    /// By how many seconds each topic is behind.
    pub(crate) fn lags(&self) -> impl Iterator<Item = (String, u64)> {
        self.sources.iter().filter_map(|source| Some((source.name(), lag_seconds(&source.status())?)))
    }

    pub(crate) fn sink_statuses(&self) -> Vec<(String, SinkStatus)> {
        self.sinks.iter().map(|sink| (sink.settings.name.clone(), sink.status())).collect()
    }

    /// Their names are plain, so none needs escaping.
    pub(crate) fn register(&self, registry: &mut Registry, state: &ServiceState) {
        let mut gauges = |name, help, label, values: Vec<(String, Option<u64>)>| {
            let family = Family::<[(&str, String); 1], Gauge>::default();
            for (of, value) in values.into_iter().filter_map(|(of, value)| Some((of, value?))) {
                family.get_or_create(&[(label, of)]).set(value as i64);
            }
            registry.register(name, help, family);
        };
        let sources = |value: fn(&SourceStatus) -> Option<u64>| {
            self.sources.iter().map(|it| (it.name(), value(&it.status()))).collect()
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
            sources(lag_seconds),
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
            self.sinks.iter().map(|it| (it.settings.name.clone(), value(it))).collect()
        };
        gauges("sink_epoch", "The epoch that a sink's target has", "sink", sinks(|it| it.status().epoch));
        gauges(
            "sink_failing",
            "1 while a sink cannot be written",
            "sink",
            sinks(|it| Some(it.status().problem.is_some().into())),
        );
    }
}

fn phase(status: &SourceStatus) -> &'static str {
    match status {
        SourceStatus { gap: Some(_), .. } => "stopped",
        SourceStatus { problem: Some(_), .. } => "failing",
        SourceStatus { is_paused: true, .. } => "paused",
        SourceStatus { complete_ms: 0, .. } => "starting",
        _ => "reading",
    }
}

fn lag_seconds(status: &SourceStatus) -> Option<u64> {
    (status.complete_ms > 0)
        .then(|| (jiff::Timestamp::now().as_millisecond() - status.complete_ms).max(0) as u64 / 1000)
}

pub(crate) async fn accept_gap(app: &App, params: &Params) -> Result<Response, ApiError> {
    app.service()?;
    let name = params
        .get("source")
        .ok_or_else(|| Code::BadParameter.because("source: name one that /v1/status lists"))?;
    let source = app
        .feeds
        .get()
        .into_iter()
        .flat_map(|feeds| &feeds.sources)
        .find(|source| source.name() == name)
        .cloned();
    let source = source.ok_or_else(|| {
        Code::NotFound.because(format!("no source {name:?} is being read; /v1/status lists them"))
    })?;
    let lost = in_turn(&app.followers, move || {
        source.accept_gap().map_err(|problem| Code::KafkaFailing.because(problem))
    })
    .await?;
    let lost = lost.ok_or_else(|| Code::Conflict.because("this source has not stopped at a gap"))?;
    Ok(json_response(&json!({"source": name, "lost": lost, "epoch": *app.service()?.epochs().borrow()})))
}

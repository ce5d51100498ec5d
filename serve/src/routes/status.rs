//! `GET /v1/status`: reports the ingest totals and the health of the sources, the sinks and the storage.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use clicktally_app::{App, Feeds, Hidden, Uncatalogued, count_uncatalogued, relabelled_warning};
use clicktally_connectors::format_instant;
use clicktally_connectors::sink::{Form, SinkStatus};
use clicktally_dataflow::{Kind, Rules, Score, WarningKind};
use clicktally_engine::service::{Follow, Published, ServiceState, StorageStatus};
use clicktally_engine::{Role, SharedLogStatus};
use serde::Serialize;
use utoipa::ToSchema;

use super::reconcile::Reconciliation;
use crate::http::{Answer, ApiError, Call, NoParams, Reply, ServerState};

/// The maximum number of watched files that are listed as not applied.
const LISTED_FILES: usize = 100;

#[derive(Serialize, ToSchema)]
pub(crate) struct ServerStatus {
    epoch: u64,
    /// Either `writer` or `standby`. A server without a shared log is always the writer.
    #[schema(value_type = String)]
    role: Role,
    shared_log: Option<SharedLog>,
    /// The oldest epoch that `as_of` can read.
    oldest_epoch: u64,
    watermark: Option<String>,
    horizon: Option<String>,
    received: u64,
    counted: u64,
    duplicates: u64,
    late: u64,
    rejected: BTreeMap<&'static str, u64>,
    unpriced: u64,
    conflicts: u64,
    /// The number of ads in the catalog.
    catalog_ads: usize,
    /// The number of ads that have events and no row in the catalog. It is null without a catalog, and until the first
    /// count is done.
    uncatalogued_ads: Option<u64>,
    warnings: Vec<String>,
    sources: Vec<SourceRow>,
    sinks: Vec<SinkRow>,
    /// The history of the validity rules, with one entry for each change.
    rules: Vec<RulesRow>,
    unapplied_files: Vec<UnappliedFile>,
    /// The long correction that writes are waiting for, if there is one.
    applying: Option<Progress>,
    storage: Storage,
    reconciliation: Option<Reconciliation>,
    peers: Option<Vec<String>>,
    /// The time that the server's clock follows: `wall` or `event`.
    #[schema(value_type = String)]
    clock: Follow,
    version: &'static str,
}

#[derive(Serialize, ToSchema)]
struct SharedLog {
    /// The first epoch of the latest writer, which rises with each takeover.
    term: u64,
    /// The host and port of that writer.
    writer: Option<String>,
    /// The time since this server last knew that it had every epoch.
    lag_seconds: f64,
    /// The epoch of the store's latest checkpoint.
    checkpoint_epoch: u64,
    problem: Option<String>,
    checkpoint_problem: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct SourceRow {
    name: String,
    received: u64,
    rejected: u64,
    last_arrived: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    warnings: Option<BTreeMap<&'static str, u64>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    last_warned: Option<String>,
    #[serde(flatten)]
    logged: Option<TopicOffsets>,
    #[serde(flatten)]
    reading: Option<TopicState>,
}

/// How far a Kafka topic has been written to the log. `offsets` has the next offset of each partition.
#[derive(Serialize, ToSchema)]
struct TopicOffsets {
    #[schema(value_type = BTreeMap<String, i64>)]
    offsets: BTreeMap<i32, i64>,
    skipped: u64,
    gaps: u64,
    lost: u64,
}

/// The state of a Kafka topic's reader, and its lag.
#[derive(Serialize, ToSchema)]
struct TopicState {
    /// The reader's state: `starting`, `reading`, `paused`, `failing` or `stopped`.
    state: &'static str,
    problem: Option<String>,
    lag_records: u64,
    lag_seconds: Option<u64>,
}

#[derive(Serialize, ToSchema)]
struct SinkRow {
    name: String,
    /// Which counts the sink receives: `live` or `settled`.
    #[schema(value_type = String)]
    form: Form,
    epoch: Option<u64>,
    rows: u64,
    /// How many times since the server started the target was found to have lost rows, which were then written again.
    losses: u64,
    problem: Option<String>,
}

/// The validity rules that apply from the time `from`. A rule that is off is null, false or missing.
#[derive(Serialize, ToSchema)]
struct RulesRow {
    from: Option<String>,
    blocked: bool,
    bot: bool,
    score: Option<f64>,
    ip_rate: Option<u32>,
    subnet_rate: Option<u32>,
    repeat_ms: Option<u16>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    prefetch: bool,
    /// The number of ranges of addresses that the `data_center` rule has.
    #[serde(skip_serializing_if = "Option::is_none")]
    data_center: Option<usize>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    impressions: bool,
}

#[derive(Serialize, ToSchema)]
struct Progress {
    cause: String,
    percent: u32,
    /// An estimate of how much longer writes will wait.
    seconds_left: u64,
}

#[derive(Serialize, ToSchema)]
struct UnappliedFile {
    file: String,
    problem: String,
}

#[derive(Serialize, ToSchema)]
struct Storage {
    checkpoint_epoch: u64,
    archived_epoch: u64,
    log_bytes: u64,
    state_bytes: u64,
    filter_bytes: u64,
    loaded_filter_bytes: u64,
    state_problem: Option<String>,
    archive_problem: Option<String>,
}

pub(crate) async fn get(Call { server, params, .. }: Call, _: NoParams) -> Answer<ServerStatus> {
    let uncatalogued = uncatalogued(&server).await?;
    let App { service, feeds, last, .. } = &**server.app()?;
    let files = feeds.refused_files().into_iter().take(LISTED_FILES);
    let StorageStatus { archived_epoch, archive_problem, log_bytes, state: health } = service.storage();
    let reconciliation = last.lock().reconciliation.as_ref().map(Reconciliation::from);
    let sinks = feeds.sinks.iter().map(|sink| {
        let SinkStatus { epoch, rows, losses, problem, .. } = sink.status();
        SinkRow { name: sink.settings.name.clone(), form: sink.settings.form, epoch, rows, losses, problem }
    });
    let applying = service.applying().map(|it| Progress {
        percent: (it.done * 100.0) as u32,
        seconds_left: it.time_left().as_secs() + 1,
        cause: it.cause,
    });
    let shared_log = service.shared_log().zip(service.shared_log_progress()).map(|(status, progress)| {
        let SharedLogStatus { term, writer, problem, checkpoint_problem, .. } = status.borrow().clone();
        let (lag_seconds, checkpoint_epoch) =
            (progress.lag.as_millis() as f64 / 1000.0, progress.checkpoint_epoch);
        SharedLog { term, writer, lag_seconds, checkpoint_epoch, problem, checkpoint_problem }
    });
    let state = service.state();
    let rules = std::collections::BTreeSet::from_iter(state.schedule.starts()).into_iter().map(|from| {
        let (rules, extra) = (state.schedule.at(from), state.schedule.extra_at(from));
        let (prefetch, impressions) = (extra.prefetch, extra.impressions);
        let data_center = Some(extra.data_centers.ranges().len()).filter(|ranges| *ranges > 0);
        let Rules { blocked, bot, score, ip_rate, subnet_rate, repeat_ms } = rules;
        let (from, score) = (format_instant(i64::from(from) * 60_000), score.map(Score::value));
        RulesRow {
            from,
            blocked,
            bot,
            score,
            ip_rate,
            subnet_rate,
            repeat_ms,
            prefetch,
            data_center,
            impressions,
        }
    });
    let Published { snapshot, times } = state.history.latest();
    Ok(Reply::json(&ServerStatus {
        epoch: snapshot.epoch,
        role: service.role(),
        shared_log,
        oldest_epoch: state.history.oldest(),
        watermark: format_instant(times.watermark_ms(Kind::Click)),
        horizon: format_instant(i64::from(snapshot.horizon) * 60_000),
        received: state.sources.values().map(|source| source.received).sum(),
        counted: snapshot.totals.counted,
        duplicates: snapshot.totals.duplicates,
        late: snapshot.totals.late,
        rejected: state.rejected.iter().map(|(reason, rows)| (reason.word(), *rows)).collect(),
        unpriced: snapshot.totals.unpriced,
        conflicts: snapshot.totals.conflicts,
        catalog_ads: snapshot.catalog.len(),
        uncatalogued_ads: uncatalogued.as_ref().map(|it| it.ads),
        warnings: service
            .clock_warning()
            .into_iter()
            .chain(warnings(&state, &params.caller.hidden))
            .chain(uncatalogued.as_ref().and_then(|it| it.warning()))
            .chain(relabelled_warning(last_currency(&state), &server.settings.billing.currency))
            .collect(),
        sources: sources(feeds, &state),
        sinks: sinks.collect(),
        rules: rules.collect(),
        unapplied_files: files.map(|(file, problem)| UnappliedFile { file, problem }).collect(),
        applying,
        storage: Storage {
            checkpoint_epoch: health.checkpoint_epoch,
            archived_epoch,
            log_bytes,
            state_bytes: health.usage.disk_bytes,
            filter_bytes: health.usage.filter_bytes,
            loaded_filter_bytes: health.usage.loaded_filter_bytes,
            state_problem: health.problem,
            archive_problem,
        },
        reconciliation,
        peers: server.cluster().map(|cluster| cluster.place().1.to_vec()),
        clock: server.settings.service.clock.follow,
        version: env!("CARGO_PKG_VERSION"),
    }))
}

/// Returns the ads that have events and no row, if there is a catalog. A count that takes over a second goes on in the
/// background, and the one before is returned.
async fn uncatalogued(server: &ServerState) -> Result<Option<Uncatalogued>, ApiError> {
    let app = server.app()?;
    if app.service.state().history.latest().snapshot.catalog.is_empty() {
        return Ok(None);
    }
    let shared = Arc::clone(app);
    let _ = tokio::time::timeout(
        Duration::from_secs(1),
        tokio::task::spawn_blocking(move || count_uncatalogued(&shared)),
    )
    .await;
    Ok(app.last.lock().uncatalogued.clone())
}

/// Returns every source that has sent anything or is being read.
fn sources(feeds: &Feeds, state: &ServiceState) -> Vec<SourceRow> {
    let topics = BTreeMap::from_iter(feeds.topics.iter().map(|topic| (topic.name(), topic.status())));
    let row = |name: &String| {
        let (totals, warned) =
            (state.sources.get(name).cloned().unwrap_or_default(), state.warnings.get(name));
        SourceRow {
            name: name.clone(),
            received: totals.received,
            rejected: totals.rejected,
            last_arrived: format_instant(totals.arrival_ms),
            warnings: warned.map(|it| it.warnings.counts()),
            last_warned: warned.and_then(|it| format_instant(it.arrival_ms)),
            logged: state.offsets.get(name).map(|it| TopicOffsets {
                offsets: it.next.clone(),
                skipped: it.skipped,
                gaps: it.gaps,
                lost: it.lost,
            }),
            reading: topics.get(name).map(|it| TopicState {
                state: it.state(),
                problem: it.gap.as_ref().map(ToString::to_string).or(it.problem.clone()),
                lag_records: it.lag_records,
                lag_seconds: it.lag_seconds(),
            }),
        }
    };
    BTreeSet::from_iter(state.sources.keys().chain(state.warnings.keys()).chain(topics.keys()))
        .into_iter()
        .map(row)
        .collect()
}

/// Returns the text of each source's warnings. Conflicts are reported once for all sources, because the conflicting
/// copies of an event may come from different sources.
fn warnings(state: &ServiceState, hidden: &Hidden) -> Vec<String> {
    let of_sources = state.warnings.iter().flat_map(|(source, it)| {
        let own =
            hidden.messages(&it.warnings).into_iter().filter(|text| !WarningKind::Conflict.is_kind_of(text));
        own.map(move |warning| format!("{source}: {warning}"))
    });
    hidden
        .messages(&state.history.latest().snapshot.conflict_warning())
        .into_iter()
        .chain(of_sources)
        .collect()
}

/// Returns what the deployment's currency was at the latest close or invoice.
fn last_currency(state: &ServiceState) -> Option<&str> {
    let days = state.days.values().map(|it| (it.epoch, &it.day.currency));
    let invoices = state.ledger.invoices.last().map(|it| (it.epoch, &it.invoice.default_currency));
    days.chain(invoices).max().map(|(_, currency)| currency.as_str())
}

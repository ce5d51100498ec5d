//! Evaluates the alerts, which are conditions on the counts or the pipeline. They are computed on demand, never stored.

use std::collections::BTreeMap;
use std::ops::Range;

use clicktally_connectors::format_minute;
use clicktally_dataflow::{By, DAY, Dimension, Filter, Kind, Metrics, Minute, Query, minute_of};
use clicktally_engine::Rows;
use clicktally_engine::service::{AuditError, Published, Unavailable};

use crate::credits::named_ads;
use crate::seams::{SeamRow, check_seams};
use crate::settings::Thresholds;
use crate::state::App;

const KINDS: [&str; 12] = [
    "no_conversions",
    "budget_exhausted",
    "traffic",
    "dead_letters",
    "drift",
    "seam",
    "lag",
    "clock",
    "refused_file",
    "source",
    "sink",
    "storage",
];
/// The traffic alert compares the clicks in this many of the latest settled minutes with the usual number.
const TRAFFIC_MINUTES: Minute = 10;
/// The traffic alert fires only if the current or the usual number of clicks is at least this.
const TRAFFIC_CLICKS: i64 = 100;

/// A condition that a person should look at.
#[derive(serde::Serialize, utoipa::ToSchema)]
pub struct Alert {
    /// The kind of alert, such as `budget_exhausted`.
    pub kind: &'static str,
    /// What the alert is about, such as an ad, a campaign or a source.
    pub subject: String,
    /// A description of the problem, for a person to read.
    pub message: String,
}

fn alert(kind: &'static str, subject: impl Into<String>, message: String) -> Alert {
    Alert { kind, subject: subject.into(), message }
}

/// Returns the latest epoch and its alerts. With a filter, checks only the matching traffic and skips the pipeline.
pub fn check_alerts(
    app: &App,
    thresholds: &Thresholds,
    filter: &Filter,
) -> Result<(u64, Vec<Alert>), AuditError> {
    let at = app.service.state().history.latest().clone();
    let mut alerts = no_conversions(app, thresholds, &at, filter)?;
    for it in app.paces()?.2.into_iter().filter(|pace| pace.is_exhausted() && pace.passes(filter)) {
        let [daily, total] = [it.limits.daily, it.limits.total]
            .map(|limit| limit.map(|it| format!(" of {it}")).unwrap_or_default());
        let message = format!(
            "it has spent {}{daily} today, and {}{total} in all, in {}",
            it.today, it.total, it.currency
        );
        alerts.push(alert("budget_exhausted", it.campaign_id, message));
    }
    alerts.extend(traffic(thresholds, &at, filter));
    if *filter == Filter::default() {
        alerts.extend(pipeline(app, thresholds));
        alerts.extend(failures(app));
        app.last.lock().alerts =
            KINDS.map(|kind| (kind, alerts.iter().filter(|it| it.kind == kind).count())).into();
    }
    Ok((at.snapshot.epoch, alerts))
}

/// Returns an alert for each ad that has had many clicks and no conversion in about the last day.
fn no_conversions(
    app: &App,
    thresholds: &Thresholds,
    at: &Published,
    filter: &Filter,
) -> Result<Vec<Alert>, AuditError> {
    // The range starts on a whole hour, so that the rollups can answer the query.
    let minutes = at.snapshot.now.saturating_sub(DAY).next_multiple_of(60)..at.snapshot.now + 1;
    let query = Query {
        minutes: minutes.clone(),
        filter: filter.clone(),
        by: vec![By::Dimension(Dimension::AdId)],
        ..Query::default()
    };
    let ((max_bytes, folder), least) = (&app.settings.spill, thresholds.clicks_without_conversions as i64);
    let rows = Rows::within(&at.snapshot.counts, &query, *max_bytes, folder)?;
    let mut idle: Vec<_> =
        rows.iter().filter(|row| row.metrics.clicks >= least && row.metrics.conversions == 0).collect();
    rows.finish()?;
    if !idle.is_empty() {
        let named = named_ads(&app.service, minutes.clone(), app.settings.scanned_clicks)?;
        idle.retain(|row| !named.contains(row.labels.first()));
    }
    let message =
        |clicks| format!("it has {clicks} clicks and no conversion since {}", format_minute(minutes.start));
    Ok(idle
        .iter()
        .map(|row| alert("no_conversions", row.labels.first(), message(row.metrics.clicks)))
        .collect())
}

/// Returns an alert if the latest settled minutes have far more or far fewer clicks than usual.
///
/// The usual number is the median for the same minutes on those of the past seven days that had clicks in them. If none
/// had, it is the median over the preceding hour.
fn traffic(thresholds: &Thresholds, at: &Published, filter: &Filter) -> Option<Alert> {
    let end = at.times.first_open(Kind::Click);
    let read = |minutes: Range<Minute>| {
        let table = at
            .snapshot
            .counts
            .table(&Query { minutes, filter: filter.clone(), ..Query::default() }, 1)
            .ok()?;
        Some(table.rows().next().map_or(Metrics::default(), |row| row.metrics).clicks)
    };
    let clicks = |ago: Minute| read(end.checked_sub(ago + TRAFFIC_MINUTES)?..end - ago);
    let mut usual: Vec<_> =
        (1..=7).filter_map(|days| clicks(days * DAY)).filter(|clicks| *clicks > 0).collect();
    if usual.is_empty() {
        usual = (1..=6).filter_map(|steps| clicks(steps * TRAFFIC_MINUTES)).collect();
    }
    usual.sort_unstable();
    let (now, usual) = (clicks(0)?, *usual.get(usual.len() / 2).filter(|usual| **usual > 0)?);
    let (low, high) = (now.min(usual), now.max(usual));
    let message = format!(
        "the {TRAFFIC_MINUTES} minutes to {} have {now} clicks, and usually {usual}",
        format_minute(end)
    );
    (high >= TRAFFIC_CLICKS && high as f64 >= low as f64 * thresholds.traffic_factor)
        .then(|| alert("traffic", "clicks", message))
}

/// Returns an alert for each watched file, source, sink and store that cannot go on.
fn failures(app: &App) -> Vec<Alert> {
    let files =
        app.feeds.refused_files().into_iter().map(|(file, problem)| alert("refused_file", file, problem));
    let topics = app.feeds.topics.iter().filter_map(|topic| {
        let status = topic.status();
        Some(alert("source", topic.name(), status.gap.as_ref().map(ToString::to_string).or(status.problem)?))
    });
    let sinks =
        app.feeds.sinks.iter().filter_map(|it| Some(alert("sink", &it.settings.name, it.status().problem?)));
    let storage = app.service.storage();
    let unwritable = app.service.check_writable().err().filter(|it| !matches!(it, Unavailable::SharedLog(_)));
    let unwritable = unwritable.map(|error| error.to_string());
    let shared = app.service.shared_log().map(|status| status.borrow().clone()).unwrap_or_default();
    let stores = [
        ("shared log", shared.problem.or(shared.checkpoint_problem)),
        ("data folder", storage.state.problem.or(unwritable)),
        ("archive", storage.archive_problem),
    ];
    let stores = stores.into_iter().filter_map(|(name, problem)| Some(alert("storage", name, problem?)));
    files.chain(topics).chain(sinks).chain(stores).collect()
}

/// Returns the alerts about the pipeline in this hour and the one before.
fn pipeline(app: &App, thresholds: &Thresholds) -> Vec<Alert> {
    let now = minute_of(jiff::Timestamp::now().as_millisecond());
    let (mut alerts, mut sources) = (Vec::new(), BTreeMap::<String, (u64, u64)>::new());
    match check_seams(app, now.saturating_sub(60)..now + 1) {
        Err(error) => alerts.push(alert("seam", "archive", error.to_string())),
        Ok((_, rows)) => {
            for SeamRow { source, rejected, logged, flags, .. } in rows {
                alerts.extend(flags.into_iter().map(|flag| alert("seam", &source, flag)));
                let sums = sources.entry(source).or_default();
                *sums = (sums.0 + rejected, sums.1 + rejected + logged);
            }
        }
    }
    for (source, (rejected, rows)) in sources {
        if rejected as f64 > rows as f64 * thresholds.dead_letter_rate {
            let message = format!("{rejected} of its last {rows} rows were rejected; see /v1/rejects");
            alerts.push(alert("dead_letters", source, message));
        }
    }
    if let Some(rows @ 1..) = app.last.lock().reconciliation.as_ref().map(|it| it.drift_rows) {
        let message = format!("{rows} rows are served otherwise than the raw records give");
        alerts.push(alert("drift", "reconciliation", message));
    }
    alerts.extend(app.service.clock_warning().map(|message| alert("clock", "wall clock", message)));
    let kept = thresholds.kafka_retention.as_secs();
    for topic in &app.feeds.topics {
        if let Some(seconds) = topic.status().lag_seconds().filter(|seconds| seconds * 2 >= kept) {
            alerts.push(alert(
                "lag",
                topic.name(),
                format!("it is {seconds} s behind, and Kafka keeps {kept} s"),
            ));
        }
    }
    alerts
}

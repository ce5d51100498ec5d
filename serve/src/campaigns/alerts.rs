//! `GET /v1/alerts`, and the same as a metric. An alert is a condition that holds now; none is kept.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use clicktally_connectors::format_minute;
use clicktally_dataflow::{By, DAY, Dimension, Filter, Kind, Metrics, Minute, Money, Query, minute_of};
use clicktally_engine::Rows;
use clicktally_engine::service::{Published, Service};
use serde_json::{Value, json};
use warp::reply::Response;

use crate::app::App;
use crate::audit;
use crate::error::ApiError;
use crate::params::Params;
use crate::render::json_response;

const KINDS: [&str; 7] =
    ["no_conversions", "budget_exhausted", "traffic", "dead_letters", "drift", "seam", "lag"];
const LISTED: usize = 1000;
/// Traffic is judged by so many settled minutes, if they or the usual have so many clicks.
const TRAFFIC_MINUTES: Minute = 10;
const TRAFFIC_CLICKS: i64 = 100;

/// When there is an alert.
#[derive(Debug, Clone, Copy)]
pub struct Thresholds {
    /// An ad has so many clicks in a day, and no conversion.
    pub clicks_without_conversions: u64,
    /// Clicks are so many times over or under the usual.
    pub traffic_factor: f64,
    /// Over this share of a source's rows are rejected.
    pub dead_letter_rate: f64,
    /// A topic lags by half of this.
    pub kafka_retention: Duration,
}

impl Default for Thresholds {
    fn default() -> Self {
        Self {
            clicks_without_conversions: 10_000,
            traffic_factor: 3.0,
            dead_letter_rate: 0.01,
            kafka_retention: Duration::from_secs(7 * 86_400),
        }
    }
}

/// Its kind, what it is about, and what to tell a person.
type Alert = (&'static str, String, String);

pub(crate) async fn get(app: &Arc<App>, params: Params) -> Result<Response, ApiError> {
    let filter = params.question(&params.words())?.filter;
    let (epoch, alerts) = audit::report(app, move |app, service| check(app, service, &filter)).await?;
    let listed = alerts
        .iter()
        .take(LISTED)
        .map(|(kind, subject, message)| json!({"kind": kind, "subject": subject, "message": message}));
    Ok(json_response(&json!({"epoch": epoch, "total": alerts.len(), "alerts": listed.collect::<Value>()})))
}

/// Keeps the metric fresh, in at most a fiftieth of a core.
pub(crate) async fn keep_checking(app: Arc<App>) {
    let mut took = Duration::ZERO;
    loop {
        tokio::time::sleep((took * 50).max(Duration::from_secs(15))).await;
        let timed = |app: &App, service: &Service| {
            let start = Instant::now();
            check(app, service, &Filter::default()).map(|_| start.elapsed())
        };
        match audit::report(&app, timed).await {
            Ok(time) => took = time,
            Err(error) => tracing::debug!(error = error.message, "the alerts could not be checked"),
        }
    }
}

/// With a filter, only those of the traffic that passes it.
fn check(app: &App, service: &Service, filter: &Filter) -> Result<(u64, Vec<Alert>), ApiError> {
    let at = service.state().history.latest().clone();
    let paces = service.paces(&app.settings.billing.tz.1)?.2.into_iter();
    let exhausted = paces.filter(|pace| pace.is_exhausted() && super::budgets::passes(filter, pace));
    let of = |limit: Option<Money>| limit.map(|it| format!(" of {it}")).unwrap_or_default();
    let mut alerts = no_conversions(app, service, &at, filter)?;
    alerts.extend(exhausted.map(|it| {
        (
            "budget_exhausted",
            it.campaign_id,
            format!(
                "it has spent {}{} today, and {}{} in all",
                it.today,
                of(it.limits.daily),
                it.total,
                of(it.limits.total)
            ),
        )
    }));
    alerts.extend(traffic(app, &at, filter));
    if *filter == Filter::default() {
        alerts.extend(pipeline(app, service));
        app.audits.last().alerts =
            KINDS.map(|kind| (kind, alerts.iter().filter(|alert| alert.0 == kind).count())).into();
    }
    Ok((at.snapshot.epoch, alerts))
}

fn no_conversions(
    app: &App,
    service: &Service,
    at: &Published,
    filter: &Filter,
) -> Result<Vec<Alert>, ApiError> {
    // From a whole hour, so that the rollups answer it.
    let minutes = at.snapshot.now.saturating_sub(DAY).next_multiple_of(60)..at.snapshot.now + 1;
    let query = Query {
        minutes: minutes.clone(),
        filter: filter.clone(),
        by: vec![By::Dimension(Dimension::AdId)],
        ..Query::default()
    };
    let ((max_bytes, folder), least) = (app.spill(), app.settings.alerts.clicks_without_conversions as i64);
    let rows = Rows::within(&at.snapshot.counts, &query, max_bytes, &folder)?;
    let mut idle: Vec<_> =
        rows.iter().filter(|row| row.metrics.clicks >= least && row.metrics.conversions == 0).collect();
    rows.finish()?;
    if !idle.is_empty() {
        let named = service.named_ads(minutes.clone(), app.settings.limits.scanned_clicks)?;
        idle.retain(|row| !named.contains(row.labels.first()));
    }
    let message =
        |clicks| format!("it has {clicks} clicks and no conversion since {}", format_minute(minutes.start));
    Ok(idle
        .iter()
        .map(|row| ("no_conversions", row.labels.first().to_owned(), message(row.metrics.clicks)))
        .collect())
}

/// The usual is the median of the same minutes on the past days that had any; without such, of the hour before.
fn traffic(app: &App, at: &Published, filter: &Filter) -> Option<Alert> {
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
    (high >= TRAFFIC_CLICKS && high as f64 >= low as f64 * app.settings.alerts.traffic_factor)
        .then(|| ("traffic", "clicks".into(), message))
}

/// Those of the way that events take, in this hour and the one before.
fn pipeline(app: &App, service: &Service) -> Vec<Alert> {
    let (thresholds, now, mut alerts) =
        (app.settings.alerts, minute_of(jiff::Timestamp::now().as_millisecond()), Vec::new());
    let mut sources = BTreeMap::<String, (u64, u64)>::new();
    match audit::reports::seam_rows(app, service, now.saturating_sub(60)..now + 1) {
        Err(error) => alerts.push(("seam", "archive".into(), error.message)),
        Ok((_, rows)) => {
            for row in rows {
                let (text, number) = (
                    |it: &Value| it.as_str().unwrap_or_default().to_owned(),
                    |name| row[name].as_u64().unwrap_or(0),
                );
                alerts.extend(
                    row["flags"]
                        .as_array()
                        .into_iter()
                        .flatten()
                        .map(|flag| ("seam", text(&row["source"]), text(flag))),
                );
                let sums = sources.entry(text(&row["source"])).or_default();
                *sums = (sums.0 + number("rejected"), sums.1 + number("rejected") + number("logged"));
            }
        }
    }
    for (source, (rejected, rows)) in sources {
        if rejected as f64 > rows as f64 * thresholds.dead_letter_rate {
            alerts.push((
                "dead_letters",
                source,
                format!("{rejected} of its last {rows} rows were rejected; see /v1/rejects"),
            ));
        }
    }
    if let Some(rows) = app.audits.last().reconciliation["drift_rows"].as_u64().filter(|rows| *rows > 0) {
        alerts.push((
            "drift",
            "reconciliation".into(),
            format!("{rows} rows are served otherwise than the raw records give"),
        ));
    }
    for (source, seconds) in app.feeds.get().into_iter().flat_map(|feeds| feeds.lags()) {
        if seconds * 2 >= thresholds.kafka_retention.as_secs() {
            alerts.push((
                "lag",
                source,
                format!(
                    "it is {seconds} s behind, and Kafka keeps {} s",
                    thresholds.kafka_retention.as_secs()
                ),
            ));
        }
    }
    alerts
}

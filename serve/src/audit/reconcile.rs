//! `POST /v1/reconcile`, and the same on a schedule.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use clicktally_connectors::format_minute;
use clicktally_dataflow::{Dimension, Filter, Kind, Metric, Minute};
use clicktally_engine::Times;
use clicktally_engine::audit::{Drift, Reconciled};
use clicktally_engine::service::{Published, RawEventReader};
use serde_json::Value;
use warp::reply::Response;

use crate::app::App;
use crate::error::ApiError;
use crate::params::Params;
use crate::render::{self, format_instant, json_response};

pub(crate) async fn post(app: &Arc<App>, params: Params) -> Result<Response, ApiError> {
    let ((minutes, _), apply) = (super::selection(app, &params)?, params.flag("apply")?);
    super::run(app, &app.audits.recounts, move |app, service| {
        let mut answer = reconcile(app, &service.raw_events()?, minutes)?;
        answer["rebuilding"] = (apply && answer["drift_rows"] != 0).into();
        if answer["rebuilding"] == true {
            service.start_over()?;
            app.restart.send_replace(Some("its state is to be made anew, to mend drift".into()));
        }
        Ok(json_response(&answer))
    })
    .await
}

pub(super) fn reconcile(
    app: &App,
    raw_events: &RawEventReader<'_>,
    minutes: Range<Minute>,
) -> Result<Value, ApiError> {
    let Reconciled { clicks, drift_rows, drift_clicks, drift, after_adjustments } =
        raw_events.reconcile(minutes.clone())?;
    let mut answer = render::heading(raw_events.at.snapshot.epoch, &minutes);
    (answer["clicks"], answer["drift_rows"], answer["drift_clicks"]) =
        (clicks.into(), drift_rows.into(), drift_clicks.into());
    answer["finished"] = format_instant(jiff::Timestamp::now().as_millisecond()).into();
    app.audits.last().reconciliation = answer.clone();
    if drift_rows > 0 {
        tracing::error!(%answer, "what is served differs from the raw records; see `clicktally reconcile`");
    }
    let late = (after_adjustments > 0).then(|| {
        format!("events have come after an adjustment of their ad and minute, which may have stood for them ({after_adjustments} in all)")
    });
    answer["warnings"] = unsettled(&raw_events.at, &minutes).into_iter().chain(late).collect();
    answer["rows"] = drift.iter().map(spell).collect();
    Ok(answer)
}

/// The first minute that has not settled for every type of event that is billed.
pub(super) fn first_open(times: &Times) -> Minute {
    [Kind::Click, Kind::Impression, Kind::Conversion]
        .map(|kind| times.first_open(kind))
        .into_iter()
        .min()
        .unwrap_or(0)
}

pub(super) fn unsettled(at: &Published, minutes: &Range<Minute>) -> Option<String> {
    let open = first_open(&at.times);
    (minutes.end > open).then(|| {
        format!(
            "the range has not settled: events from {} on may still come",
            format_minute(open.max(minutes.start))
        )
    })
}

fn spell(drift: &Drift) -> Value {
    let mut row: Value = Dimension::ALL.iter().map(|it| it.word()).zip(drift.labels.texts()).collect();
    let metrics = &Metric::ALL[..Metric::ALL.len() - 1];
    (row["time"], row["cause"]) = (format_minute(drift.time).into(), drift.cause().into());
    (row["served"], row["recounted"]) =
        (render::metrics(metrics, &drift.served), render::metrics(metrics, &drift.recounted));
    row
}

/// Every so often, reconciles and bridges what has settled in twice that time, so that each minute is seen twice.
pub(crate) async fn keep_checking(app: Arc<App>, every: Duration) {
    loop {
        tokio::time::sleep(every).await;
        let checked = super::run(&app, &app.audits.recounts, move |app, service| {
            let raw_events = service.raw_events()?;
            let (end, horizon) = (first_open(&raw_events.at.times), raw_events.at.snapshot.horizon);
            let start = u64::from(end).saturating_sub(every.as_secs().div_ceil(60) * 2) as Minute;
            let minutes = start.max(horizon)..end.max(horizon);
            reconcile(app, &raw_events, minutes.clone())?;
            let funnel = raw_events.bridge(minutes, Kind::Impression, &Filter::default(), |_| Ok(()))?;
            app.audits.last().funnel = funnel;
            Ok(())
        });
        if let Err(error) = checked.await {
            tracing::warn!(error = error.message, "the scheduled reconciliation failed");
        }
    }
}

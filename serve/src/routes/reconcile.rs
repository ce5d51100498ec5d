//! `POST /v1/reconcile`, which recounts a range from its raw events and compares the result with the served counts, and
//! the background task that does so on a schedule.

use std::sync::Arc;
use std::time::Duration;

use clicktally_app::{Reconciled, check_settled, reconcile, unsettled_warning};
use clicktally_connectors::{format_instant, format_minute};
use clicktally_dataflow::{By, Dimension, Metric};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::http::{Answer, Call, DimensionValues, Heading, MetricValues, Reply, ServerState};

#[derive(Deserialize, IntoParams)]
pub(crate) struct ReconcileRequest {
    /// If the counts differ from the raw events, restarts the server and rebuilds all derived state.
    apply: Option<bool>,
}

/// The totals of a reconciliation.
#[derive(Serialize, ToSchema)]
pub(crate) struct Reconciliation {
    #[serde(flatten)]
    heading: Heading,
    clicks: i64,
    drift_rows: u64,
    drift_clicks: u64,
    finished: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct ReconcileAnswer {
    #[serde(flatten)]
    totals: Reconciliation,
    warnings: Vec<String>,
    rows: Vec<DriftRow>,
    rebuilding: bool,
}

/// A row whose served metrics differ from the recount.
#[derive(Serialize, ToSchema)]
struct DriftRow {
    #[serde(flatten)]
    labels: DimensionValues,
    time: String,
    cause: &'static str,
    served: MetricValues,
    recounted: MetricValues,
}

pub(crate) async fn post(call: Call, request: ReconcileRequest) -> Answer<ReconcileAnswer> {
    let ((minutes, _), restart) = (call.selection()?, call.server.restart.clone());
    let extras = call.server.settings.declarations.extras();
    call.server
        .recount(move |app| {
        let raw_events = app.service.raw_events()?;
        let mut warnings = Vec::from_iter(unsettled_warning(&raw_events.at, &minutes));
        let found = reconcile(app, &raw_events, minutes)?;
        drop(raw_events);
        if found.after_adjustments > 0 {
            let late = "events have come after an adjustment of their ad and minute, which may have stood for them";
            warnings.push(format!("{late} ({} in all)", found.after_adjustments));
        }
        let rebuilding = request.apply == Some(true) && found.drift_rows > 0;
        if rebuilding {
            app.service.start_over()?;
            restart.send_replace(Some("its state is to be made anew, to mend drift".into()));
        }
        let judges_impressions = app.service.state().schedule.extra_changes().iter().any(|(_, it)| it.impressions);
        let is_compared = |it: &Metric| *it != Metric::UniqueUsers && (*it != Metric::InvalidImpressions || judges_impressions);
        let metrics = &Vec::from_iter(Metric::ALL.iter().copied().filter(is_compared));
        let extras = extras.into_iter().map(By::Extra);
            let by: Vec<_> = Dimension::ALL.iter().copied().map(By::Dimension).chain(extras).collect();
            let rows = found.drift.iter().map(|drift| DriftRow {
            labels: DimensionValues::new(&by, drift.labels.texts()),
            time: format_minute(drift.time),
            cause: drift.cause(),
            served: MetricValues::new(metrics, &drift.served),
            recounted: MetricValues::new(metrics, &drift.recounted),
        });
        Ok(Reply::json(&ReconcileAnswer { totals: (&found).into(), warnings, rows: rows.collect(), rebuilding }))
    }).await
}

impl From<&Reconciled> for Reconciliation {
    fn from(found: &Reconciled) -> Self {
        let (heading, finished) =
            (Heading::new(found.epoch, &found.minutes), format_instant(found.finished_ms));
        let Reconciled { clicks, drift_rows, drift_clicks, .. } = *found;
        Self { heading, clicks, drift_rows, drift_clicks, finished }
    }
}

/// Reconciles the recently settled minutes at intervals of `every`, forever.
pub(crate) async fn keep_checking(server: Arc<ServerState>, every: Duration) {
    loop {
        tokio::time::sleep(every).await;
        if let Err(error) = server.recount(move |app| Ok(check_settled(app, every)?)).await {
            tracing::warn!(error = error.message, "the scheduled reconciliation failed");
        }
    }
}

//! `GET /v1/alerts`, and the background task that keeps the Prometheus metric of alerts up to date.

use std::sync::Arc;
use std::time::{Duration, Instant};

use clicktally_app::{Alert, check_alerts};
use clicktally_dataflow::Filter;
use serde::Serialize;
use utoipa::ToSchema;

use crate::http::{Answer, Call, NoParams, Reply, ServerState};

/// The maximum number of alerts in a response.
const LISTED: usize = 1000;

#[derive(Serialize, ToSchema)]
pub(crate) struct Alerts {
    epoch: u64,
    total: usize,
    /// The first 1,000 alerts. `total` counts them all.
    alerts: Vec<Alert>,
}

pub(crate) async fn get(Call { server, params, .. }: Call, _: NoParams) -> Answer<Alerts> {
    let filter = params.question(&params.words())?.filter;
    let (epoch, alerts) = server.report(move |app| Ok(check_alerts(app, &filter)?)).await?;
    Ok(Reply::json(&Alerts { epoch, total: alerts.len(), alerts: alerts.into_iter().take(LISTED).collect() }))
}

/// Checks the alerts periodically, forever. Pauses for at least 15 seconds, and for 50 times as long as the last check
/// took, so that the checks use at most 2% of a core.
pub(crate) async fn keep_checking(server: Arc<ServerState>) {
    let mut took = Duration::ZERO;
    loop {
        tokio::time::sleep((took * 50).max(Duration::from_secs(15))).await;
        let timed = server.report(|app| {
            let start = Instant::now();
            check_alerts(app, &Filter::default())?;
            Ok(start.elapsed())
        });
        match timed.await {
            Ok(time) => took = time,
            Err(error) => tracing::debug!(error = error.message, "the alerts could not be checked"),
        }
    }
}

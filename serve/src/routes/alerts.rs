//! `GET /v1/alerts`, and the background task that keeps the Prometheus metric of alerts up to date and
//! posts them to the webhook.

use std::sync::Arc;
use std::time::{Duration, Instant};

use clicktally_app::{Alert, Notifier, check_alerts};
use clicktally_dataflow::Filter;
use clicktally_engine::Role;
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
    let thresholds = server.current().alerts;
    let (epoch, alerts) = server.report(move |app| Ok(check_alerts(app, &thresholds, &filter)?)).await?;
    Ok(Reply::json(&Alerts { epoch, total: alerts.len(), alerts: alerts.into_iter().take(LISTED).collect() }))
}

/// Checks the alerts periodically, forever. Pauses for at least 15 seconds, or 2 with a webhook, and for 50 times as long
/// as the last check took, so that the checks use at most 2% of a core.
pub(crate) async fn keep_checking(server: Arc<ServerState>) {
    let (mut took, mut notifier, mut is_failing) = (Duration::ZERO, None, false);
    loop {
        let least = Duration::from_secs(if server.current().webhook.is_some() { 2 } else { 15 });
        let mut reloaded = server.reloadable.subscribe();
        let _ = tokio::time::timeout((took * 50).max(least), reloaded.changed()).await;
        let (settings, thresholds) = (server.current(), server.current().alerts);
        let timed = server.report(move |app| {
            let start = Instant::now();
            Ok((check_alerts(app, &thresholds, &Filter::default())?, start.elapsed()))
        });
        let found = timed
            .await
            .inspect_err(|error| tracing::debug!(error = error.message, "the alerts could not be checked"));
        let (Ok(((epoch, alerts), time)), webhook) = (found, settings.webhook.clone()) else { continue };
        took = time;
        let service = server.service().ok().filter(|service| service.role() == Role::Writer);
        let (Some(webhook), Some(service)) = (webhook, service) else { continue };
        let outcome = tokio::task::block_in_place(|| {
            let unsaved = |error| format!("the state of the alerts: {error}");
            let notifier = match &mut notifier {
                Some(notifier) => notifier,
                none => none.insert(Notifier::open(&server.settings.data_dir, service).map_err(unsaved)?),
            };
            let saved = notifier.observe(epoch, &alerts).map_err(unsaved);
            let delivered = notifier.deliver(&webhook);
            server.metrics.notices_waiting.set(notifier.waiting() as i64);
            server.metrics.notices_dropped.inc_by(std::mem::take(&mut notifier.dropped));
            delivered.and(saved)
        });
        if let (false, Err(error)) = (std::mem::replace(&mut is_failing, outcome.is_err()), outcome) {
            tracing::error!(error, "alerts cannot be posted to the webhook; this is tried again");
        }
    }
}

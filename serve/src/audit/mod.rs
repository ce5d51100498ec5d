//! The routes that check and explain the counts.

pub(crate) mod billing;
pub(crate) mod explain;
pub(crate) mod export;
pub(crate) mod reconcile;
pub(crate) mod reports;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use clicktally_dataflow::{Filter, Kind, Minute};
use clicktally_engine::BillingError;
use clicktally_engine::audit::Funnel;
use clicktally_engine::service::{AuditError, Service};
use parking_lot::{Mutex, MutexGuard};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use serde_json::Value;
use tokio::sync::Semaphore;

use crate::app::{App, in_turn};
use crate::error::{ApiError, Code};
use crate::params::Params;

/// About how many times more memory an event takes in a report than in a count of users.
pub(crate) const WEIGHT: usize = 8;

/// What they share.
pub(crate) struct Audits {
    /// One recount at a time, and beside it one report, since each takes a share of the memory.
    recounts: Arc<Semaphore>,
    reports: Arc<Semaphore>,
    last: Mutex<Last>,
}

/// The latest results, for the status and the metrics.
#[derive(Default)]
pub(crate) struct Last {
    pub(crate) reconciliation: Value,
    pub(crate) funnel: Funnel,
    /// How many there were of each kind.
    pub(crate) alerts: Vec<(&'static str, usize)>,
}

impl Last {
    pub(crate) fn register(&self, registry: &mut Registry) {
        for (name, help) in [
            ("drift_rows", "Rows that differed in the last reconciliation"),
            ("drift_clicks", "By how many clicks, up or down"),
        ] {
            self.reconciliation[name]
                .as_i64()
                .into_iter()
                .for_each(|value| registry.register(name, help, ConstGauge::new(value)));
        }
        let alerts = Family::<[(&str, &str); 1], Gauge>::default();
        self.alerts
            .iter()
            .for_each(|(kind, count)| _ = alerts.get_or_create(&[("kind", kind)]).set(*count as i64));
        registry.register("alerts", "Alerts that held at the last check", alerts);
        let ratios = Family::<[(&str, &str); 1], Gauge<f64, AtomicU64>>::default();
        for stage in &self.funnel {
            stage.ratio.map(|ratio| ratios.get_or_create(&[("step", stage.step)]).set(ratio));
        }
        registry.register("bridge_ratio", "Each step of the last bridge over the one before", ratios);
    }
}

impl Default for Audits {
    fn default() -> Self {
        let [recounts, reports] = [(); 2].map(|()| Arc::new(Semaphore::new(1)));
        Self { recounts, reports, last: Mutex::default() }
    }
}

impl Audits {
    pub(crate) fn last(&self) -> MutexGuard<'_, Last> {
        self.last.lock()
    }
}

/// Runs blocking work on the service once one of the `turns` is free.
async fn run<T: Send + 'static>(
    app: &Arc<App>,
    turns: &Arc<Semaphore>,
    work: impl FnOnce(&App, &Service) -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let (_place, app) = (app.wait_to_read()?, Arc::clone(app));
    in_turn(turns, move || work(&app, app.service()?)).await
}

/// Runs a report in its turn.
pub(crate) async fn report<T: Send + 'static>(
    app: &Arc<App>,
    work: impl FnOnce(&App, &Service) -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    run(app, &app.audits.reports, work).await
}

/// The range and the filter that a request asks about; by default the last hour.
fn selection(app: &App, params: &Params) -> Result<(Range<Minute>, Filter), ApiError> {
    let query =
        params.question(&params.ranged_words())?.at(app.service()?.state().history.latest().snapshot.now);
    Ok((query.minutes, query.filter))
}

fn kind(params: &Params, default: Kind) -> Result<Kind, ApiError> {
    params
        .get("type")
        .map_or(Ok(default), str::parse)
        .map_err(|error| Code::BadParameter.because(format!("type: {error}")))
}

impl From<AuditError> for ApiError {
    fn from(error: AuditError) -> Self {
        match error {
            AuditError::Counts(error) => error.into(),
            AuditError::Service(error) => error.into(),
            AuditError::Forgotten { .. } => Code::Gone.because(error),
            AuditError::TooMany(_) => Code::TooManyClicks.because(error),
            AuditError::Archive(_) => Code::ArchiveFailing.because(error),
            AuditError::File(_) | AuditError::Io(_) => Code::Internal.because(error),
        }
    }
}

impl From<BillingError> for ApiError {
    fn from(error: BillingError) -> Self {
        AuditError::from(error).into()
    }
}

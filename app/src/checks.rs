//! Runs the audits on a live service, and records their latest results for the status and the metrics.

use std::ops::Range;
use std::time::Duration;

use clicktally_connectors::format_minute;
use clicktally_dataflow::{Filter, Kind, Minute};
use clicktally_engine::Times;
use clicktally_engine::service::{AuditError, Published, RawEventReader};

use crate::audit::{Explanation, Reconciled, Subject, bridge, explain, recount};
use crate::state::App;

/// Recounts a range from its raw events, and compares the result with the counts that are served.
pub fn reconcile(
    app: &App,
    raw: &RawEventReader<'_>,
    minutes: Range<Minute>,
) -> Result<Reconciled, AuditError> {
    let (found, finished_ms) = (
        recount(raw, minutes.clone(), &app.settings.declarations.extras())?,
        jiff::Timestamp::now().as_millisecond(),
    );
    let found = Reconciled { epoch: raw.at.snapshot.epoch, minutes, finished_ms, ..found };
    let Reconciled { epoch, drift_rows, drift_clicks, .. } = found;
    if drift_rows > 0 {
        tracing::error!(
            epoch,
            drift_rows,
            drift_clicks,
            "what is served differs from the raw records; see `clicktally reconcile`"
        );
    }
    app.last.lock().reconciliation =
        Some(Reconciled { drift: Vec::new(), minutes: found.minutes.clone(), ..found });
    Ok(found)
}

/// Reconciles the most recently settled minutes, and computes their impression funnel.
///
/// `every` is the interval between calls. The range is twice that long, so that each minute is checked twice.
pub fn check_settled(app: &App, every: Duration) -> Result<(), AuditError> {
    let raw = app.service.raw_events()?;
    let (end, horizon) = (first_unsettled(&raw.at.times), raw.at.snapshot.horizon);
    let start = u64::from(end).saturating_sub(every.as_secs().div_ceil(60) * 2) as Minute;
    let minutes = start.max(horizon)..end.max(horizon);
    reconcile(app, &raw, minutes.clone())?;
    let funnel = bridge(&raw, minutes, Kind::Impression, &Filter::default(), |_| Ok(()))?;
    app.last.lock().funnel = funnel;
    Ok(())
}

/// Lists the events and adjustments that make up a count. Fails if there are more events than a report may hold.
pub fn explain_count(app: &App, subject: Subject) -> Result<Explanation, AuditError> {
    explain(&app.service, subject, app.settings.report_events())
}

/// Returns the first minute that is still unsettled for at least one of the billed event types.
pub(crate) fn first_unsettled(times: &Times) -> Minute {
    let billed = [Kind::Click, Kind::Impression, Kind::Conversion];
    billed.map(|kind| times.first_open(kind)).into_iter().min().unwrap_or(0)
}

/// Returns a warning if events may still come for some of `minutes`.
pub fn unsettled_warning(at: &Published, minutes: &Range<Minute>) -> Option<String> {
    let open = first_unsettled(&at.times);
    let from = format_minute(open.max(minutes.start));
    (minutes.end > open).then(|| format!("the range has not settled: events from {from} on may still come"))
}

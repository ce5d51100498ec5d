//! Closes a day for billing: checks that the day is ready, records any warnings about it, and freezes its statement.

use clicktally_connectors::format_minute;
use clicktally_dataflow::{WarningKind, Warnings, minute_of};
use clicktally_engine::service::{AuditError, RawEventReader};
use clicktally_engine::{ClosedDay, Day};
use jiff::civil::Date;

use crate::audit::doubts;
use crate::checks::{first_unsettled, reconcile};
use crate::scoring::{NotScored, check_scored};
use crate::settings::BillingSettings;
use crate::state::App;

/// The reason that a day could not be closed.
#[derive(Debug, thiserror::Error)]
pub enum CloseError {
    /// The day lies in the future.
    #[error("{0} has not begun, and a close is for good; check the date")]
    NotBegun(String),
    /// The watermark has not passed the end of the day, so more events may come.
    #[error(
        "the day ends at {end}, and the watermark is at {watermark}; wait, confirm the clock if /v1/status warns of a jump, or add force=true"
    )]
    NotSettled {
        /// The end of the day, as a formatted time.
        end: String,
        /// The first minute that has not settled.
        watermark: String,
    },
    /// The model has yet to score some of the day's clicks.
    #[error(transparent)]
    NotScored(#[from] NotScored),
    /// The day starts before the horizon, so its event ids have been forgotten and it cannot be reconciled.
    #[error("the day is behind the horizon, so it cannot be reconciled; add force=true")]
    BehindHorizon,
    /// The day's counts differ from a recount of its raw events.
    #[error(
        "the day's counts differ from its raw records; run `clicktally reconcile --apply`, or add force=true"
    )]
    Drift,
    /// The day's events or counts could not be read, or the close could not be logged or archived.
    #[error(transparent)]
    Audit(#[from] AuditError),
}

impl BillingSettings {
    /// Returns the billing day for a date such as `2026-05-28`, or `None` unless it is a valid date from 2000 to 2999.
    pub fn day(&self, date: &str) -> Option<Day> {
        let date =
            Date::strptime("%Y-%m-%d", date).ok().filter(|date| (2000..3000).contains(&date.year()))?;
        let start = |date: Date| {
            Some(minute_of(date.to_zoned_datetime(self.tz.1.clone()).ok()?.timestamp().as_millisecond()))
        };
        Some(Day {
            date: date.to_string(),
            tz: self.tz.0.clone(),
            minutes: start(date)?..start(date.tomorrow().ok()?)?,
            currency: self.currency.clone(),
            epoch: 0,
            is_forced: false,
            doubts: Warnings::default(),
        })
    }
}

/// Closes a day unless it is already closed. Returns the closed day, and whether this call closed it.
pub fn close_day(app: &App, day: Day, by: Option<String>) -> Result<(ClosedDay, bool), CloseError> {
    check_begun(&day)?;
    let (service, date) = (&app.service, day.date.clone());
    let is_new = !service.state().days.contains_key(&date);
    if is_new {
        let scored = check_scored(app.scoring.as_deref(), day.minutes.end);
        let raw = service.raw_events()?;
        if !day.is_forced {
            check_ready(app, &raw, &day)?;
            scored?;
        }
        service.close_day(Day { doubts: doubts_of(app, &raw, &day)?, ..day }, &raw.at.snapshot, by)?;
    }
    let closed = service.state().days[&date].clone();
    // Wait for the close to be archived. Otherwise losing this disk could lose a day that was already billed.
    if service.has_archive_elsewhere() {
        service.wait_until_archived(closed.epoch).map_err(AuditError::from)?;
    }
    Ok((closed, is_new))
}

/// Returns the day as a close would record it now, and what would make a close without force fail.
pub fn preview_close(app: &App, day: Day) -> Result<(Day, Option<CloseError>), CloseError> {
    check_begun(&day)?;
    let scored = check_scored(app.scoring.as_deref(), day.minutes.end);
    let raw = app.service.raw_events()?;
    let obstacle = match check_ready(app, &raw, &day).and(scored.map_err(CloseError::from)) {
        Err(CloseError::Audit(error)) if !day.is_forced => return Err(error.into()),
        outcome => outcome.err(),
    };
    let day = Day { is_forced: day.is_forced || obstacle.is_some(), epoch: raw.at.snapshot.epoch, ..day };
    Ok((Day { doubts: doubts_of(app, &raw, &day)?, ..day }, obstacle))
}

fn check_begun(day: &Day) -> Result<(), CloseError> {
    let has_begun = day.minutes.start <= minute_of(jiff::Timestamp::now().as_millisecond());
    if has_begun { Ok(()) } else { Err(CloseError::NotBegun(day.date.clone())) }
}

/// Checks that the day has settled, is not behind the horizon, and matches a recount of its raw events.
fn check_ready(app: &App, raw: &RawEventReader<'_>, day: &Day) -> Result<(), CloseError> {
    let open = first_unsettled(&raw.at.times);
    if open < day.minutes.end {
        Err(CloseError::NotSettled { end: format_minute(day.minutes.end), watermark: format_minute(open) })
    } else if day.minutes.start < raw.at.snapshot.horizon {
        Err(CloseError::BehindHorizon)
    } else if reconcile(app, raw, day.minutes.clone())?.drift_rows > 0 {
        Err(CloseError::Drift)
    } else {
        Ok(())
    }
}

/// Returns the warnings to record with the close, such as lost rows, unpriced events and stopped sources.
fn doubts_of(app: &App, raw: &RawEventReader<'_>, day: &Day) -> Result<Warnings, AuditError> {
    let (mut all, totals) = (app.service.losses_since(day.minutes.start), raw.at.snapshot.totals);
    // A forced close should be quick, so it reads the raw events only if some day has unpriced or conflicting events.
    if !day.is_forced || totals.unpriced + totals.conflicts > 0 {
        match doubts(raw, &day.minutes) {
            Ok(found) => all.extend(found.iter()),
            Err(error) if day.is_forced => all.add(WarningKind::Unchecked, "", &error.to_string()),
            Err(error) => return Err(error),
        }
    }
    let last = app.service.state().days.values().max_by_key(|it| it.epoch).map(|it| it.day.clone());
    if let Some(last) = last.filter(|last| (&last.tz, &last.currency) != (&day.tz, &day.currency)) {
        all.add(
            WarningKind::OtherSettings,
            "",
            &format!("{} in {} and {}", last.date, last.tz, last.currency),
        );
    }
    app.feeds.refused_files().keys().for_each(|file| all.add(WarningKind::RefusedFile, "", file));
    let stopped = app.feeds.topics.iter().filter(|it| matches!(it.status().state(), "stopped" | "failing"));
    stopped.for_each(|topic| all.add(WarningKind::StoppedSource, "", &topic.name()));
    Ok(all)
}

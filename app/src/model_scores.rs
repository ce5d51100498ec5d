//! Names the corrections that hold a model's scores. There is one for nearly every minute, so reports read only those
//! near their range.

use std::ops::Range;

use clicktally_dataflow::{Correction, Minute, minute_of, minute_start};
use clicktally_engine::service::{AuditError, InForce, RawEventReader, correction_id};

const TIME: &str = "%Y%m%dT%H%MZ";

/// Returns the id of a correction with a model's scores for one minute. It ends in a hash of the rows, so the same scores
/// are never logged twice, and stay reverted once they have been.
pub(crate) fn scores_id(model: &str, minute: Minute, rows: &Correction) -> String {
    format!("model-{model}-{}-{}", minute_start(minute).strftime(TIME), &correction_id(rows)[..12])
}

/// Returns the model and the minute of a correction that holds a model's scores.
pub fn parse_scores_id(id: &str) -> Option<(&str, Minute)> {
    let ["model", model, time, hash] = Vec::from_iter(id.split('-'))[..] else { return None };
    let time =
        jiff::tz::TimeZone::UTC.to_timestamp(jiff::civil::DateTime::strptime(TIME, time).ok()?).ok()?;
    (hash.len() == 12).then(|| (model, minute_of(time.as_millisecond().max(0))))
}

/// Returns the corrections in force, without a model's scores for minutes that are over `margin` away from `minutes`.
pub(crate) fn corrections_near(
    raw: &RawEventReader<'_>,
    minutes: &Range<Minute>,
    margin: Minute,
) -> Result<Vec<InForce>, AuditError> {
    let near = minutes.start.saturating_sub(margin)..minutes.end.saturating_add(margin);
    raw.corrections_where(|id| parse_scores_id(id).is_none_or(|(_, minute)| near.contains(&minute)))
}

/// Returns the corrections in force, without any of a model's scores.
pub(crate) fn corrections_without_scores(raw: &RawEventReader<'_>) -> Result<Vec<InForce>, AuditError> {
    corrections_near(raw, &(0..0), 0)
}

//! Finds the events that put a range's bill in doubt: those with a price but no pricing, or with conflicting copies.

use std::collections::HashSet;
use std::io;
use std::ops::Range;

use clicktally_batch::Truth;
use clicktally_dataflow::{DAY, Key, Minute, Schedule, WarningKind, Warnings, minute_of};
use clicktally_engine::service::{AuditError, RawEventReader};
use clicktally_engine::{WORST_IDS, conflict_warning, sort_worst_first};

use super::recount::BucketedCorrections;
use super::spool::{Spool, bucket};

/// Returns the warnings about the events in `minutes`. An id's copies are looked for up to a day outside the range.
pub(crate) fn doubts(raw: &RawEventReader<'_>, minutes: &Range<Minute>) -> Result<Warnings, AuditError> {
    raw.check_retention(minutes)?;
    let (corrections, mut by_id) =
        (crate::model_scores::corrections_without_scores(raw)?, Spool::new(raw.folder, raw.max_bytes / 2)?);
    let dealt = BucketedCorrections::new(corrections.iter().map(|it| &*it.rows));
    raw.copies(minutes, minutes.start.saturating_sub(DAY)..minutes.end + DAY, |copy| {
        by_id.push(bucket(copy.record.key()), copy.record, ())
    })?;
    let (mut warnings, mut conflicts, mut worst) = (Warnings::default(), 0, Vec::new());
    by_id.drain(|lot| {
        let (copies, corrections) = (|| lot.iter().map(|(copy, ())| copy), dealt.of(lot.buckets.clone()));
        let truth = Truth::new(copies().map(|copy| copy.full()), &corrections, &Schedule::default());
        for (event, _) in truth.events().filter(|(it, _)| minutes.contains(&minute_of(it.ts_ms))) {
            if event.price_micros.is_some() && event.pricing.is_none() {
                warnings.add(WarningKind::Unpriced, "", &event.id.to_string());
            }
        }
        let inside: HashSet<_> =
            copies().filter(|it| minutes.contains(&it.minute())).map(|it| it.key()).collect();
        for ((kind, id), count) in truth.conflicts() {
            let key = Key::new(kind, id).map_err(io::Error::other)?;
            if inside.contains(key.bytes()) {
                conflicts += u64::from(count);
                worst.push((key, count));
            }
        }
        sort_worst_first(&mut worst);
        worst.truncate(WORST_IDS);
        io::Result::Ok(())
    })?;
    warnings.extend(conflict_warning(conflicts, &worst).iter());
    Ok(warnings)
}

//! Compares the ingest counters with the rows that the archive actually holds.

use std::ops::Range;

use clicktally_dataflow::{Minute, WarningKind, Warnings};

use super::api::Service;
use super::audit_error::AuditError;
use super::counters::IngestCounters;

/// The [`IngestCounters`] of one source and hour, with the number of those rows found in the archive.
pub struct CheckedCounters {
    /// The first minute of the hour in which the rows arrived.
    pub hour: Minute,
    /// The name of the source that sent the rows.
    pub source: String,
    /// The counters that were recorded at ingest.
    pub seam: IngestCounters,
    /// The number of rows found by reading the archive's files.
    pub archived: u64,
    /// Whether `archived` should equal the number of logged rows: all of them are uploaded, and retention has deleted
    /// nothing from the archive.
    pub is_due: bool,
}

impl Service {
    /// Returns warnings about the rows rejected and the Kafka offsets lost since the start of `minute`'s hour.
    pub fn losses_since(&self, minute: Minute) -> Warnings {
        let mut warnings = Warnings::default();
        for ((_, source), seam) in self.state().seams.0.range((minute / 60 * 60, String::new())..) {
            warnings.add_many(WarningKind::Rejected, "", seam.rejected, [format!("from {source}")]);
            warnings.add_many(WarningKind::LostOffsets, "", seam.lost, [format!("from {source}")]);
        }
        warnings
    }

    /// Returns the latest epoch and the checked counters of the hours that overlap `minutes`. Blocks while it reads the
    /// archive.
    pub fn seams(&self, minutes: Range<Minute>) -> Result<(u64, Vec<CheckedCounters>), AuditError> {
        let _pin = self.raw.pin.read();
        let (archived_epoch, state) = (self.storage().archived_epoch, self.state());
        let seams = state
            .seams
            .0
            .range((minutes.start / 60 * 60, String::new())..)
            .take_while(|((hour, _), _)| *hour < minutes.end);
        let (epoch, seams) = (
            state.history.latest().snapshot.epoch,
            seams.map(|(key, it)| (key.clone(), *it)).collect::<Vec<_>>(),
        );
        drop(state);
        let spans = || seams.iter().filter_map(|(_, seam)| seam.epochs);
        let epochs = spans().map(|it| it.0).min().unwrap_or(1)
            ..=spans().map(|it| it.1).max().unwrap_or(0).min(archived_epoch);
        let (archive, is_any) = (&self.raw.archive, !epochs.is_empty());
        let (counts, is_whole) =
            if is_any { (archive.count(epochs)?, archive.kept_from()? == 0) } else { Default::default() };
        let check = |(key, seam): ((Minute, String), IngestCounters)| CheckedCounters {
            archived: counts.get(&key).copied().unwrap_or(0),
            is_due: seam.epochs.is_none_or(|(_, last)| is_whole && last <= archived_epoch),
            hour: key.0,
            source: key.1,
            seam,
        };
        Ok((epoch, seams.into_iter().map(check).collect()))
    }
}

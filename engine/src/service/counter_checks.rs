//! Compares the ingest counters with what the archive really holds.

use std::ops::Range;

use clicktally_dataflow::{Minute, WarningKind, Warnings};

use super::api::Service;
use super::audit_error::AuditError;
use super::counters::IngestCounters;

/// A [`IngestCounters`], and what the archive has of it.
pub struct CheckedCounters {
    /// The hour's first minute.
    pub hour: Minute,
    /// The source.
    pub source: String,
    /// What was logged.
    pub seam: IngestCounters,
    /// The rows that are in the archive's files, by reading them.
    pub archived: u64,
    /// Whether that should be all that were logged: none is still on its way, and retention has deleted none.
    pub is_due: bool,
}

impl Service {
    /// Returns the warnings about the rows that were rejected, and the offsets that were lost, since a minute.
    pub fn losses_since(&self, minute: Minute) -> Warnings {
        let mut warnings = Warnings::default();
        for ((_, source), seam) in self.state().seams.0.range((minute / 60 * 60, String::new())..) {
            warnings.add_many(WarningKind::Rejected, "", seam.rejected, [format!("from {source}")]);
            warnings.add_many(WarningKind::LostOffsets, "", seam.lost, [format!("from {source}")]);
        }
        warnings
    }

    /// The latest epoch, and the seams of the hours that overlap `minutes`. It blocks.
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

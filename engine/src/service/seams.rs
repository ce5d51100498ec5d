//! How many rows have passed each point on their way, by the hour that they came in and their source.

use std::collections::BTreeMap;
use std::ops::Range;

use clicktally_dataflow::{Minute, WarningKind, Warnings, minute_of};

use super::Service;
use crate::audit::AuditError;
use crate::log::{Entry, Item};

/// Over ten years of one source. Beyond that the oldest hours go.
const MAX_SEAMS: usize = 100_000;

/// One source's hour.
#[derive(Debug, Clone, Copy, Default)]
pub struct Seam {
    /// Rows that were read, and turned away for lack of room. Their sender was told to try again.
    pub refused: u64,
    /// Rows that were no events.
    pub rejected: u64,
    /// Rows that were accepted.
    pub logged: u64,
    /// Those of them that brought a new id. The rest are duplicates.
    pub counted: u64,
    /// Offsets in Kafka's gaps that were accepted.
    pub lost: u64,
    /// The first and the last epoch that logged any row.
    pub epochs: Option<(u64, u64)>,
}

#[derive(Default)]
pub(super) struct Seams(pub(super) BTreeMap<(Minute, String), Seam>);

impl Seams {
    /// Enters an epoch whose batches `accepted` so many rows each, and which `counted` so many new ids. An epoch
    /// has one source; in a log from before that was so, the earlier batches get the credit.
    pub(super) fn enter(&mut self, entry: &Entry, accepted: &[u64], mut counted: u64) {
        let (hour, mut accepted) = (minute_of(entry.arrival_ms) / 60 * 60, accepted.iter().copied());
        for item in &entry.items {
            match item {
                Item::Batch(batch) => {
                    let (logged, rejected) =
                        (accepted.next().unwrap_or(0), batch.rejected.values().sum::<u64>());
                    let (seam, new) =
                        (self.0.entry((hour, batch.source.clone())).or_default(), logged.min(counted));
                    (seam.logged, seam.rejected, seam.counted) =
                        (seam.logged + logged, seam.rejected + rejected, seam.counted + new);
                    counted -= new;
                    if logged > 0 {
                        seam.epochs =
                            Some((seam.epochs.map_or(entry.epoch, |(first, _)| first), entry.epoch));
                    }
                }
                Item::Refused { source, rows } => {
                    self.0.entry((hour, source.clone())).or_default().refused += rows
                }
                Item::Offsets { source, offsets } => {
                    self.0.entry((hour, source.clone())).or_default().lost += offsets.lost
                }
                _ => {}
            }
        }
        while self.0.len() > MAX_SEAMS {
            self.0.pop_first();
        }
    }
}

/// A [`Seam`], and what the archive has of it.
pub struct Checked {
    /// The hour's first minute.
    pub hour: Minute,
    /// The source.
    pub source: String,
    /// What was logged.
    pub seam: Seam,
    /// The rows that are in the archive's files, by reading them.
    pub archived: u64,
    /// Whether that should be all that were logged: none is still on its way, and retention has deleted none.
    pub is_due: bool,
}

impl Service {
    /// Returns the warnings about the rows that were rejected, and the offsets that were lost, since a minute.
    pub fn losses_since(&self, minute: Minute) -> Warnings {
        let mut warnings = Warnings::default();
        for ((_, source), seam) in self.books().seams.0.range((minute / 60 * 60, String::new())..) {
            warnings.add_many(WarningKind::Rejected, "", seam.rejected, [format!("from {source}")]);
            warnings.add_many(WarningKind::LostOffsets, "", seam.lost, [format!("from {source}")]);
        }
        warnings
    }

    /// The latest epoch, and the seams of the hours that overlap `minutes`. It blocks.
    pub fn seams(&self, minutes: Range<Minute>) -> Result<(u64, Vec<Checked>), AuditError> {
        let _pin = self.raw.pin.read();
        let (archived_epoch, books) = (self.storage().archived_epoch, self.books());
        let seams = books
            .seams
            .0
            .range((minutes.start / 60 * 60, String::new())..)
            .take_while(|((hour, _), _)| *hour < minutes.end);
        let (epoch, seams) = (
            books.history.latest().snapshot.epoch,
            seams.map(|(key, it)| (key.clone(), *it)).collect::<Vec<_>>(),
        );
        drop(books);
        let spans = || seams.iter().filter_map(|(_, seam)| seam.epochs);
        let epochs = spans().map(|it| it.0).min().unwrap_or(1)
            ..=spans().map(|it| it.1).max().unwrap_or(0).min(archived_epoch);
        let (archive, is_any) = (&self.raw.archive, !epochs.is_empty());
        let (counts, is_whole) =
            if is_any { (archive.count(epochs)?, archive.kept_from()? == 0) } else { Default::default() };
        let check = |(key, seam): ((Minute, String), Seam)| Checked {
            archived: counts.get(&key).copied().unwrap_or(0),
            is_due: seam.epochs.is_none_or(|(_, last)| is_whole && last <= archived_epoch),
            hour: key.0,
            source: key.1,
            seam,
        };
        Ok((epoch, seams.into_iter().map(check).collect()))
    }
}

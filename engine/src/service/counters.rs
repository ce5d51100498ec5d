//! How many rows have passed each point on their way, by the hour that they came in and their source.

use std::collections::BTreeMap;

use clicktally_dataflow::{Minute, minute_of};

use crate::format::{Entry, Item};

/// Over ten years of one source. Beyond that the oldest hours go.
const MAX_SEAMS: usize = 100_000;

/// One source's hour.
#[derive(Debug, Clone, Copy, Default)]
pub struct IngestCounters {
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
pub(super) struct CountersByHour(pub(super) BTreeMap<(Minute, String), IngestCounters>);

impl CountersByHour {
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

//! Counts the rows that pass each stage of ingest, by hour of arrival and by source.

use std::collections::BTreeMap;

use clicktally_dataflow::{Minute, minute_of};

use crate::format::{Entry, Item};

/// The most (hour, source) entries that are kept, which is over ten years of one source. The oldest are evicted first.
const MAX_HOURLY_COUNTERS: usize = 100_000;

/// The row counts of one source in one hour of arrival.
#[derive(Debug, Clone, Copy, Default)]
pub struct IngestCounters {
    /// Rows that were read but refused for lack of room. Their sender was told to retry.
    pub refused: u64,
    /// Rows that were rejected as dead letters.
    pub rejected: u64,
    /// Rows that were accepted and written to the log.
    pub logged: u64,
    /// Logged rows that had a new id. The other logged rows are duplicates.
    pub counted: u64,
    /// Kafka offsets that were lost in accepted gaps.
    pub lost: u64,
    /// The first and the last epoch that logged any row.
    pub epochs: Option<(u64, u64)>,
}

/// The ingest counters, keyed by the first minute of the hour and the source's name.
#[derive(Default)]
pub(super) struct CountersByHour(pub(super) BTreeMap<(Minute, String), IngestCounters>);

impl CountersByHour {
    /// Records an epoch. `accepted` has the number of rows accepted from each batch, and `counted` is the number of new
    /// ids. An epoch has one source, except in old logs, where the new ids are credited to the earliest batches.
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
        while self.0.len() > MAX_HOURLY_COUNTERS {
            self.0.pop_first();
        }
    }
}

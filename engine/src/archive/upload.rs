//! Opens an archive, and uploads segments of the write-ahead log to it.

use std::collections::BTreeMap;
use std::time::Duration;

use clicktally_dataflow::{Minute, Record, Records};

use super::columns::TableWriter;
use super::file::File;
use super::tables::{self, Command};
use crate::env::{ArchiveError, Location, Objects};
use crate::format::{Entry, Item};

pub(super) const EVENTS: &str = "events";

pub(super) const CORRECTIONS: &str = "corrections";

pub(super) const COMMANDS: &str = "commands";

/// The folder of the retention marker: an empty object that is named for the first minute whose events are kept.
pub(super) const RETENTION: &str = "_retention";

pub(crate) struct Archive {
    pub(crate) location: Location,
    pub(super) objects: Objects,
}

impl Archive {
    pub(crate) fn open(location: Location) -> Result<Self, ArchiveError> {
        Ok(Self { objects: Objects::open(&location)?, location })
    }

    /// Returns whether the store answers at all within `timeout`.
    pub(crate) fn answers_within(&self, timeout: Duration) -> bool {
        self.objects.answers_within(timeout)
    }

    /// Returns the last epoch that is committed to the archive, or 0 if the archive is empty.
    pub(crate) fn last_epoch(&self) -> Result<u64, ArchiveError> {
        Ok(File::list(&self.objects, COMMANDS)?.0.last().map_or(0, |file| file.last))
    }

    /// Returns the first minute whose events are retained, or 0 if retention has deleted none.
    pub(crate) fn kept_from(&self) -> Result<Minute, ArchiveError> {
        let marks = self.objects.list(RETENTION)?;
        Ok(marks.iter().filter_map(|(path, _)| path.rsplit('/').next()?.parse().ok()).max().unwrap_or(0))
    }

    /// Uploads `entries`, which must directly follow the archive's last epoch, and calls `added` for each file written.
    pub(crate) fn append(
        &self,
        entries: Vec<Entry>,
        mut added: impl FnMut(File),
    ) -> Result<(), ArchiveError> {
        let Some((first, last)) = entries.first().zip(entries.last()).map(|(a, b)| (a.epoch, b.epoch)) else {
            return Ok(());
        };
        tracing::debug!(first, last, "uploading epochs");
        let mut put = |folder: String, table: TableWriter| {
            let bytes = table.finish()?;
            let file = File { folder, first, last, size_bytes: bytes.len() as u64 };
            self.objects.put(&file.path(), bytes).map(|()| added(file))
        };
        let mut hours: BTreeMap<Minute, Vec<(u32, Record<'_>)>> = BTreeMap::new();
        let batches = entries.iter().flat_map(|entry| entry.batches().map(move |batch| (entry, batch)));
        let batches: Vec<_> = batches.collect();
        for (index, (_, batch)) in (0..).zip(&batches) {
            for record in batch.events.iter().flat_map(Records::iter) {
                hours.entry(record.minute() / 60 * 60).or_default().push((index, record));
            }
        }
        for (hour, records) in hours {
            let mut table = TableWriter::new(tables::EVENTS)?;
            for (index, record) in records {
                let (entry, batch) = batches[index as usize];
                table.number(Some(entry.epoch as i64)).number(Some(entry.arrival_ms)).text(&batch.source);
                tables::write_event(&mut table, &record.event())?;
            }
            put(folder_of(hour), table)?;
        }

        let mut corrections = None;
        let mut commands = TableWriter::new(tables::COMMANDS)?;
        for mut entry in entries {
            for item in &entry.items {
                let (id, rows) = match item {
                    Item::Correct { id, correction } => (id, Some(&**correction)),
                    Item::Revert { id } => (id, None),
                    _ => continue,
                };
                let table = match &mut corrections {
                    Some(table) => table,
                    none => none.insert(TableWriter::new(&tables::corrections())?),
                };
                tables::write_correction(table, &entry, id, rows)?;
            }
            Command { accepted: entry.take_events().1, entry }.write(&mut commands)?;
        }
        corrections.map_or(Ok(()), |table| put(CORRECTIONS.into(), table))?;
        put(COMMANDS.into(), commands)
    }
}

/// Returns the folder for the events of an hour. The folders' names sort in the order of their hours.
pub(super) fn folder_of(hour: Minute) -> String {
    format!("{EVENTS}/{}", clicktally_dataflow::minute_start(hour).strftime("date=%Y-%m-%d/hour=%H"))
}

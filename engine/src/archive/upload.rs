//! Opens an archive, and uploads segments of the write-ahead log to it.

use std::collections::BTreeMap;
use std::time::Duration;

use clicktally_dataflow::{Minute, Record, Records};

use super::file::File;
use super::tables::{self, Command};
use crate::env::{ArchiveError, Location, Objects};
use crate::format::{Arrival, Entry};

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

    /// Makes this the archive of a shared log, which other servers change too, and this one only while `may_write`.
    pub(crate) fn fence(&mut self, may_write: impl Fn() -> bool + Send + Sync + 'static) {
        self.objects.fence = Some(std::sync::Arc::new(may_write));
    }

    /// Copies the committed objects to an archive that is empty, or has the start of the same history.
    pub(crate) fn copy_to(&self, other: &Self) -> Result<(), ArchiveError> {
        let (own, theirs) = (self.last_epoch()?, other.last_epoch()?);
        if theirs > 0 && self.arrival_ms(theirs)? != other.arrival_ms(theirs)? {
            return Err(ArchiveError::Foreign(format!(
                "{} has another history; give an empty one",
                other.location
            )));
        } else if theirs < own {
            tracing::info!(from = %self.location, to = %other.location, "copying the archive");
            self.copy(|path, bytes| other.objects.put(path, bytes.into()).map_err(std::io::Error::other))?;
        }
        Ok(())
    }

    /// Deletes every object.
    pub(crate) fn clear(&self) -> Result<(), ArchiveError> {
        for folder in [COMMANDS, CORRECTIONS, EVENTS, RETENTION] {
            self.objects.list(folder)?.iter().try_for_each(|(path, _)| self.objects.delete(path))?;
        }
        Ok(())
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

    /// Passes the path and the contents of each committed object to `put`, and returns the last epoch among them. No
    /// object may be deleted or replaced meanwhile.
    pub(crate) fn copy(
        &self,
        mut put: impl FnMut(&str, &[u8]) -> std::io::Result<()>,
    ) -> Result<u64, ArchiveError> {
        let (last, mut objects) = (self.last_epoch()?, self.objects.list(RETENTION)?);
        for table in [EVENTS, CORRECTIONS, COMMANDS] {
            let files = File::list(&self.objects, table)?.0.into_iter().filter(|file| file.last <= last);
            objects.extend(files.map(|file| (file.path(), file.size_bytes)));
        }
        for (path, size_bytes) in objects {
            put(
                &path,
                &if size_bytes > 0 { self.objects.get(&path, 0..size_bytes)? } else { Default::default() },
            )?;
        }
        Ok(last)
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
        let mut put = |folder: String, bytes: Vec<u8>| {
            let file = File::new(&folder, first, last, bytes.len() as u64);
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
            let rows = records.iter().map(|&(index, record)| {
                let (&Entry { epoch, arrival_ms, .. }, batch) = batches[index as usize];
                Arrival { record, epoch, arrival_ms, source: &batch.source }
            });
            put(folder_of(hour), tables::events_file(rows)?)?;
        }
        tables::corrections_file(&entries)?.map_or(Ok(()), |file| put(CORRECTIONS.into(), file))?;
        let commands =
            entries.into_iter().map(|mut entry| Command { accepted: entry.take_events().1, entry });
        put(COMMANDS.into(), tables::commands_file(commands)?)
    }
}

/// Returns the folder for the events of an hour. The folders' names sort in the order of their hours.
pub(super) fn folder_of(hour: Minute) -> String {
    format!("{EVENTS}/{}", clicktally_dataflow::minute_start(hour).strftime("date=%Y-%m-%d/hour=%H"))
}

//! Searches the archive: scans events by event time, reads selected epochs, and counts the archived rows.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Range, RangeInclusive};

use clicktally_dataflow::{DAY, Minute, OwnedRecord, minute_of};

use super::file::File;
use super::tables::{self, Command};
use super::upload::{Archive, COMMANDS, EVENTS, folder_of};
use crate::env::ArchiveError;
use crate::format::{Arrival, Entry};

/// A range of up to this many days is listed with one request per day. A longer one lists the whole `events` table.
const LISTED_DAYS: u32 = 4;

impl Archive {
    /// Returns the first minute of each hour that overlaps `minutes` and has a file of events.
    pub(crate) fn hours(&self, minutes: &Range<Minute>) -> Result<BTreeSet<Minute>, ArchiveError> {
        Ok(self.files(minutes)?.into_iter().map(|(hour, _)| hour).collect())
    }

    /// Visits the events whose time is in `minutes` and that were logged no later than `last_epoch`. Only the file at
    /// index `share` is read, and every `shares`th after it.
    pub(crate) fn scan<E: From<ArchiveError>>(
        &self,
        minutes: &Range<Minute>,
        last_epoch: u64,
        (share, shares): (usize, usize),
        mut visit: impl FnMut(Arrival<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let files = self.files(minutes)?.into_iter().filter(|(_, file)| file.first <= last_epoch);
        for (_, file) in files.skip(share).step_by(shares) {
            self.scan_file(&file, minutes, last_epoch, &mut visit)?;
        }
        Ok(())
    }

    /// Works like [`Self::scan`] on one file.
    pub(super) fn scan_file<E: From<ArchiveError>>(
        &self,
        file: &File,
        minutes: &Range<Minute>,
        last_epoch: u64,
        mut visit: impl FnMut(Arrival<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut buffers = Default::default();
        file.read(&self.objects, tables::EVENTS, &(0..=last_epoch), |group| {
            for mut row in group.rows() {
                let head = (row.number(), row.number(), row.text());
                let ((Some(epoch), Some(arrival_ms), Some(source)), Some(event)) =
                    (head, tables::read_event(&mut row, &mut buffers))
                else {
                    return Err(file.damaged("a row is no event").into());
                };
                if epoch as u64 <= last_epoch && minutes.contains(&minute_of(event.ts_ms)) {
                    let record = OwnedRecord::from_full(&event).map_err(|error| file.damaged(error))?;
                    visit(Arrival { record: record.record(), epoch: epoch as u64, arrival_ms, source })?;
                }
            }
            Ok(())
        })
    }

    /// Visits the log entries of `epochs`, without their events.
    pub(crate) fn pick(
        &self,
        epochs: &BTreeSet<u64>,
        mut visit: impl FnMut(Entry),
    ) -> Result<(), ArchiveError> {
        for file in File::list(&self.objects, COMMANDS)?.0 {
            let mut wanted = epochs.range(file.first..=file.last).copied();
            let Some(first) = wanted.next() else { continue };
            file.read(
                &self.objects,
                tables::COMMANDS,
                &(first..=wanted.next_back().unwrap_or(first)),
                |group| {
                    group.rows().try_for_each(|mut row| {
                        if row.number().is_some_and(|epoch| epochs.contains(&(epoch as u64))) {
                            visit(Command::decode(row.bytes()).map_err(|error| file.damaged(error))?.entry);
                        }
                        Ok::<(), ArchiveError>(())
                    })
                },
            )?;
        }
        Ok(())
    }

    /// Counts the rows of `epochs` that are actually in the event files, by hour of arrival and by source.
    pub(crate) fn count(
        &self,
        epochs: RangeInclusive<u64>,
    ) -> Result<BTreeMap<(Minute, String), u64>, ArchiveError> {
        let mut counts = BTreeMap::new();
        for file in File::list(&self.objects, EVENTS)?.0.iter().filter(|file| file.overlaps(&epochs)) {
            file.read(&self.objects, &tables::EVENTS[..3], &epochs, |group| {
                let rows =
                    group.rows().filter_map(|mut row| Some((row.number()?, row.number()?, row.bytes())));
                let rows: Vec<_> = rows
                    .filter(|row| epochs.contains(&(row.0 as u64)))
                    .map(|row| (minute_of(row.1) / 60 * 60, row.2))
                    .collect();
                for run in rows.chunk_by(|a, b| a == b) {
                    *counts.entry((run[0].0, String::from_utf8_lossy(run[0].1).into_owned())).or_default() +=
                        run.len() as u64;
                }
                Ok::<(), ArchiveError>(())
            })?;
        }
        Ok(counts)
    }

    /// Returns the event files of the hours that overlap `minutes`, each with the first minute of its hour.
    fn files(&self, minutes: &Range<Minute>) -> Result<Vec<(Minute, File)>, ArchiveError> {
        let days = minutes.start / DAY..minutes.end.div_ceil(DAY);
        let folders = match days.end.saturating_sub(days.start) {
            ..=LISTED_DAYS => days.map(|day| folder_of(day * DAY).replace("/hour=00", "")).collect(),
            _ => vec![EVENTS.to_owned()],
        };
        let hour_of = |file: &File| {
            let text =
                file.folder.strip_prefix(EVENTS)?.strip_prefix("/date=")?.replace("/hour=", "T") + ":00Z";
            Some(minute_of(text.parse::<jiff::Timestamp>().ok()?.as_millisecond()))
        };
        let mut files = Vec::new();
        for folder in folders {
            files.extend(
                File::list(&self.objects, &folder)?
                    .0
                    .into_iter()
                    .filter_map(|file| Some((hour_of(&file)?, file))),
            );
        }
        files.retain(|(hour, _)| *hour < minutes.end && minutes.start < hour + 60);
        Ok(files)
    }
}

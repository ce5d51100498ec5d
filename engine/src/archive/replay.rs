//! Rebuilds the entries of the write-ahead log from the archive, for replay.

use std::ops::RangeInclusive;

use clicktally_dataflow::Records;

use super::file::File;
use super::tables::{self, Command};
use super::upload::{Archive, COMMANDS, EVENTS};
use crate::env::ArchiveError;
use crate::format::{Entry, Item};

/// The approximate memory that one event takes during a replay.
const EVENT_BYTES: usize = 100;
/// The approximate memory that one epoch takes during a replay, besides its events and its encoded entry.
const EPOCH_BYTES: usize = 1000;

impl Archive {
    /// Returns the time at which an epoch was logged, or `None` if the archive lacks it. The time distinguishes the
    /// epoch from one with the same number in a diverged history.
    pub(crate) fn arrival_ms(&self, epoch: u64) -> Result<Option<i64>, ArchiveError> {
        let mut found = None;
        self.commands::<ArchiveError>(&(epoch..=epoch), |command| {
            found = Some(command.entry.arrival_ms);
            Ok(())
        })?;
        Ok(found)
    }

    /// Passes the entry of each of `epochs` to `apply`, in order, and buffers about `max_bytes` at a time.
    ///
    /// Returns the number of their events that are missing. Missing events are an error unless `may_lack` is set and
    /// retention has deleted events from this archive.
    pub(crate) fn replay<E: From<ArchiveError>>(
        &self,
        epochs: RangeInclusive<u64>,
        max_bytes: usize,
        may_lack: bool,
        mut apply: impl FnMut(Entry) -> Result<(), E>,
    ) -> Result<u64, E> {
        let (files, is_whole) = (File::list(&self.objects, EVENTS)?.0, !may_lack || self.kept_from()? == 0);
        let (mut waiting, mut size_bytes, mut next, mut deleted) = (Vec::new(), 0, *epochs.start(), 0);
        self.commands(&epochs, |command| {
            if command.entry.epoch != next {
                return Err(ArchiveError::Incomplete(format!("epoch {next}")).into());
            }
            next += 1;
            size_bytes += command.entry.encode_command(&command.accepted).len();
            size_bytes += EPOCH_BYTES + command.accepted.iter().sum::<u64>() as usize * EVENT_BYTES;
            waiting.push(command);
            if size_bytes < max_bytes && next <= *epochs.end() {
                return Ok(());
            }
            let events = self.events(&files, &(next - waiting.len() as u64..=next - 1))?;
            for (command, events) in waiting.drain(..).zip(events) {
                let (accepted, found) = (command.accepted.iter().sum::<u64>(), events.len() as u64);
                if found > accepted || (found < accepted && is_whole) {
                    let epoch = command.entry.epoch;
                    let what = format!("the right events of epoch {epoch}: it has {found}, not {accepted}");
                    return Err(ArchiveError::Incomplete(what).into());
                }
                deleted += accepted - found;
                apply(join(command, &events))?;
            }
            size_bytes = 0;
            Ok::<(), E>(())
        })?;
        if next <= *epochs.end() {
            Err(ArchiveError::Incomplete(format!("epoch {next}")).into())
        } else {
            Ok(deleted)
        }
    }

    pub(super) fn commands<E: From<ArchiveError>>(
        &self,
        epochs: &RangeInclusive<u64>,
        mut visit: impl FnMut(Command) -> Result<(), E>,
    ) -> Result<(), E> {
        for file in File::list(&self.objects, COMMANDS)?.0.iter().filter(|file| file.overlaps(epochs)) {
            file.read(&self.objects, tables::COMMANDS, epochs, |group| {
                group.rows().try_for_each(|mut row| match row.number() {
                    Some(epoch) if !epochs.contains(&(epoch as u64)) => Ok(()),
                    _ => visit(Command::decode(row.bytes()).map_err(|error| file.damaged(error))?),
                })
            })?;
        }
        Ok(())
    }

    /// Reads the events of `epochs` from `files`, and returns one `Records` for each epoch, in order.
    fn events(&self, files: &[File], epochs: &RangeInclusive<u64>) -> Result<Vec<Records>, ArchiveError> {
        let (mut events, mut buffers) =
            (vec![Records::default(); epochs.clone().count()], Default::default());
        for file in files.iter().filter(|file| file.overlaps(epochs)) {
            file.read(&self.objects, tables::EVENTS, epochs, |group| {
                for mut row in group.rows() {
                    let Some(epoch) = row.number().map(|it| it as u64).filter(|it| epochs.contains(it))
                    else {
                        continue;
                    };
                    let _arrived_and_source = (row.number(), row.bytes());
                    let event = tables::read_event(&mut row, &mut buffers)
                        .ok_or_else(|| file.damaged("a row is no event"))?;
                    events[(epoch - epochs.start()) as usize]
                        .push_full(&event)
                        .map_err(|error| file.damaged(error))?;
                }
                Ok::<(), ArchiveError>(())
            })?;
        }
        Ok(events)
    }
}

/// Distributes an epoch's events among its batches. An event may land in a different batch than it arrived in, which
/// changes no result as long as each batch gets its original number of events.
fn join(Command { mut entry, accepted }: Command, events: &Records) -> Entry {
    let mut events = events.iter();
    let batches =
        entry.items.iter_mut().filter_map(|item| if let Item::Batch(it) = item { Some(it) } else { None });
    for (batch, accepted) in batches.zip(accepted) {
        batch.events = vec![events.by_ref().take(accepted as usize).collect()];
    }
    entry
}

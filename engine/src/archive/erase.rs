//! Rewrites the archive's files that hold erased values, each under its own name.
//!
//! Every step can be taken again after a crash, and leaves an archive from which a rebuild gives the same numbers.

use std::collections::{BTreeMap, BTreeSet};

use clicktally_dataflow::{ALL_TIME, Eraser, Key, OwnedRecord, Record};

use super::file::File;
use super::tables;
use super::upload::{Archive, COMMANDS, CORRECTIONS, EVENTS};
use crate::env::ArchiveError;
use crate::format::{Arrival, Item};

impl Archive {
    /// Returns the folders that an erasure has to go through: that of each hour's events, and that of the commands.
    pub(crate) fn folders(&self) -> Result<Vec<String>, ArchiveError> {
        let hours = File::list(&self.objects, EVENTS)?.0.into_iter().map(|file| file.folder);
        Ok(BTreeSet::from_iter(hours.chain([COMMANDS.to_owned()])).into_iter().collect())
    }

    /// Takes the values of the erasure of `epoch` out of one of the [folders](Self::folders). Returns the number of
    /// copies that still hold a value, in their id or in a dimension. No reader may have listed the files.
    pub(crate) fn erase(&self, folder: &str, eraser: &Eraser, epoch: u64) -> Result<u64, ArchiveError> {
        let mut files = self.tidy(folder)?;
        files.retain(|file| file.first < epoch);
        if folder == COMMANDS {
            self.tidy(CORRECTIONS)?;
            return files
                .iter()
                .try_for_each(|file| self.erase_commands(file.first..=file.last, eraser))
                .map(|()| 0);
        }
        let (mut ids, mut holding, mut remaining, mut has_begun) =
            (BTreeSet::new(), BTreeSet::new(), 0, false);
        for file in &files {
            self.visit(file, epoch, |record| {
                let erased = eraser.record(record);
                remaining +=
                    u64::from(eraser.cannot_erase(erased.as_ref().map_or(record, OwnedRecord::record)));
                has_begun |= eraser.has_pseudonym(record);
                ids.extend(erased.is_some().then(|| record.to_key()));
                holding.extend(erased.is_some().then_some(file.first));
            })?;
        }
        if !ids.is_empty() && !has_begun {
            holding.extend(self.keep_winners(&mut files, &ids, eraser, epoch)?);
        }
        for file in files.iter_mut().filter(|file| holding.contains(&file.first)) {
            self.rewrite(file, |copy| eraser.record(copy.record))?;
        }
        Ok(remaining)
    }

    /// Replaces each losing copy of `ids` that would win under its pseudonym with the copy that has won. Such copies have
    /// the same time, so they are in one folder. Returns the first epochs of the files that it has rewritten.
    fn keep_winners(
        &self,
        files: &mut [File],
        ids: &BTreeSet<Key>,
        eraser: &Eraser,
        epoch: u64,
    ) -> Result<Vec<u64>, ArchiveError> {
        let erase = |record: Record<'_>| eraser.record(record).unwrap_or_else(|| record.to_owned());
        let mut copies = BTreeMap::<Key, BTreeSet<(OwnedRecord, u64)>>::new();
        for file in &*files {
            self.visit(file, epoch, |record| {
                if ids.contains(record.key()) {
                    copies.entry(record.to_key()).or_default().insert((record.to_owned(), file.first));
                }
            })?;
        }
        let (mut winners, mut changed) = (BTreeMap::new(), BTreeSet::new());
        for (copies, (winner, _)) in copies.values().filter_map(|copies| Some((copies, copies.first()?))) {
            for (copy, file) in
                copies.iter().filter(|(copy, _)| erase(copy.record()) < erase(winner.record()))
            {
                winners.insert(copy.record(), winner);
                changed.insert(*file);
            }
        }
        for file in files.iter_mut().filter(|file| changed.contains(&file.first)) {
            self.rewrite(file, |copy| {
                winners.iter().find(|it| *it.0 == copy.record && copy.epoch < epoch).map(|it| (*it.1).clone())
            })?;
        }
        Ok(changed.into_iter().collect())
    }

    /// Visits the events of a file that were logged before `epoch`.
    fn visit(&self, file: &File, epoch: u64, mut visit: impl FnMut(Record<'_>)) -> Result<(), ArchiveError> {
        self.scan_file(file, &ALL_TIME, epoch, |copy| {
            visit(copy.record);
            Ok(())
        })
    }

    /// Writes a file of events again, with each event for which `replace` returns another.
    fn rewrite(
        &self,
        file: &mut File,
        replace: impl Fn(&Arrival<'_>) -> Option<OwnedRecord>,
    ) -> Result<(), ArchiveError> {
        let (mut records, mut runs) =
            (clicktally_dataflow::Records::default(), Vec::<(u64, i64, String, usize)>::new());
        self.scan_file(file, &ALL_TIME, u64::MAX, |copy| {
            records.push_record(replace(&copy).as_ref().map_or(copy.record, OwnedRecord::record));
            match runs.last_mut().filter(|run| (run.0, run.2.as_str()) == (copy.epoch, copy.source)) {
                Some(run) => run.3 += 1,
                None => runs.push((copy.epoch, copy.arrival_ms, copy.source.to_owned(), 1)),
            }
            Ok::<(), ArchiveError>(())
        })?;
        let (records, heads) =
            (Vec::from_iter(records.iter()), runs.iter().flat_map(|run| std::iter::repeat_n(run, run.3)));
        let rows = records.iter().zip(heads).map(|(&record, &(epoch, arrival_ms, ref source, _))| Arrival {
            record,
            epoch,
            arrival_ms,
            source,
        });
        let bytes = tables::events_file(rows)?;
        file.size_bytes = bytes.len() as u64;
        self.objects.put(&file.path(), bytes)
    }

    /// Rewrites the file of commands that has these epochs, if it holds an erased value. The files of corrections are
    /// written first and from the commands, so that they are found again after a crash.
    fn erase_commands(
        &self,
        epochs: std::ops::RangeInclusive<u64>,
        eraser: &Eraser,
    ) -> Result<(), ArchiveError> {
        let read = |epochs| {
            let (mut commands, mut changed) = (Vec::new(), BTreeSet::new());
            self.commands(&epochs, |mut command| {
                changed.extend(command.entry.erase(eraser).then_some(command.entry.epoch));
                commands.push(command);
                Ok::<(), ArchiveError>(())
            })?;
            Ok::<_, ArchiveError>((commands, changed))
        };
        let (commands, changed) = read(epochs.clone())?;
        if changed.is_empty() {
            return Ok(());
        }
        for file in File::list(&self.objects, CORRECTIONS)?.0 {
            if changed.range(file.first..=file.last).next().is_some() {
                let entries: Vec<_> =
                    read(file.first..=file.last)?.0.into_iter().map(|it| it.entry).collect();
                tables::corrections_file(&entries)?
                    .map_or(Ok(()), |bytes| self.objects.put(&file.path(), bytes))?;
            }
        }
        let file = File::new(COMMANDS, *epochs.start(), *epochs.end(), 0);
        self.objects.put(&file.path(), tables::commands_file(commands)?)
    }

    /// Returns the epochs of the erasures that the archive is known to be rid of.
    pub(crate) fn finished_erasures(&self) -> Result<BTreeSet<u64>, ArchiveError> {
        let mut finished = BTreeSet::new();
        self.commands(&(0..=u64::MAX), |command| {
            let ends = command.entry.items.iter();
            finished.extend(
                ends.filter_map(
                    |item| if let Item::Erased { epoch, .. } = item { Some(*epoch) } else { None },
                ),
            );
            Ok::<(), ArchiveError>(())
        })?;
        Ok(finished)
    }
}

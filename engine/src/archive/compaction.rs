//! Merges the archive's small files into larger ones, and deletes the events that are past retention.
//!
//! A compaction writes one file that covers the epochs of several, and then deletes those. Listings skip any file that
//! another file covers, so a crash between the two steps neither loses nor duplicates a row.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use clicktally_dataflow::Minute;

use super::columns::TableWriter;
use super::file::{File, LARGE_BYTES};
use super::tables;
use super::upload::{Archive, COMMANDS, CORRECTIONS, EVENTS, RETENTION, folder_of};
use crate::env::{ArchiveError, Objects, elapsed, now};

/// The number of consecutive small files that triggers a compaction. In a folder that has gone quiet, two suffice.
const MANY_FILES: usize = 8;

/// Compacts the archive and applies retention, from a cached list of its files. After any error the cache may be wrong,
/// so start again from [`Self::new`].
pub(crate) struct Compactor {
    /// For each folder that may need compaction, its files and the time at which the latest was added.
    folders: BTreeMap<String, (Vec<File>, Instant)>,
    kept_from: Minute,
}

impl Compactor {
    /// Lists the archive, and deletes what a crash or a failure left in it: partial uploads, files that a compacted
    /// file covers, and uncommitted files with epochs after `last_epoch`. A shared log's uncommitted files stay: they have true
    /// epochs, and their writer may yet commit them.
    pub(crate) fn new(archive: &Archive, last_epoch: u64) -> Result<Self, ArchiveError> {
        Objects::delete_drafts(&archive.location)?;
        let mut compactor = Self { folders: BTreeMap::new(), kept_from: 0 };
        for table in [EVENTS, CORRECTIONS, COMMANDS] {
            let (files, covered) = File::list(&archive.objects, table)?;
            let (files, uncommitted): (Vec<_>, Vec<_>) =
                files.into_iter().partition(|it| it.first <= last_epoch || archive.objects.fence.is_some());
            covered.iter().chain(&uncommitted).try_for_each(|file| archive.objects.delete(&file.path()))?;
            files.into_iter().for_each(|file| compactor.add(file));
        }
        Ok(compactor)
    }

    /// Records a file that is in the archive, and restarts its folder's quiet period.
    pub(crate) fn add(&mut self, file: File) {
        let (files, added) = self.folders.entry(file.folder.clone()).or_insert((Vec::new(), now()));
        files.push(file);
        *added = now();
    }

    /// Runs at most one compaction. Returns `true` if any folder was due, in which case the caller should call again. A
    /// folder is quiet once no file has been added to it for the duration `quiet`.
    pub(crate) fn compact(&mut self, archive: &Archive, quiet: Duration) -> Result<bool, ArchiveError> {
        let is_due = |(files, added): &(Vec<File>, Instant)| {
            elapsed(*added) >= quiet
                || files.windows(2).any(|it| it[0].last >= it[1].first)
                || small_run(files, MANY_FILES).is_some()
        };
        let Some((folder, (_, added))) = self.folders.iter().find(|(_, it)| is_due(it)) else {
            return Ok(false);
        };
        let (folder, added) = (folder.clone(), *added);
        // List the folder again, because the cache forgets the files of a folder that went quiet. The new file's range
        // of epochs must not cover any file other than its inputs.
        let files = archive.tidy(&folder)?;
        let is_quiet = elapsed(added) >= quiet;
        let Some(parts) = small_run(&files, if is_quiet { 2 } else { MANY_FILES }) else {
            if is_quiet {
                self.folders.remove(&folder)
            } else {
                self.folders.insert(folder, (files, added))
            };
            return Ok(true);
        };
        archive.merge(parts)?;
        Ok(true)
    }

    /// Deletes the events of every hour that ends at or before the minute `from`.
    pub(crate) fn keep_from(&mut self, archive: &Archive, from: Minute) -> Result<(), ArchiveError> {
        let (from, objects) = (from / 60 * 60, &archive.objects);
        if from <= self.kept_from {
            return Ok(());
        }
        let (first, (files, _)) = (folder_of(from), File::list(objects, EVENTS)?);
        let old = &files[..files.partition_point(|file| file.folder < first)];
        if !old.is_empty() {
            // Write the retention marker before deleting, so that a replay knows why the events are missing.
            let (marks, mark) =
                (objects.list(RETENTION)?, format!("{RETENTION}/{}", from.max(archive.kept_from()?)));
            objects.put(&mark, Vec::new())?;
            let paths = marks.into_iter().map(|(path, _)| path).filter(|path| *path != mark);
            paths.chain(old.iter().map(File::path)).try_for_each(|path| objects.delete(&path))?;
            tracing::info!(before = %clicktally_dataflow::minute_start(from), files = old.len(), "deleted raw events");
        }
        self.kept_from = from;
        Ok(())
    }
}

impl Archive {
    /// Leaves each epoch of a folder in one file, for readers that take every file, and returns the files.
    ///
    /// Files that overlap are merged and never split. Each deletion thus rests on a larger file, so two servers that do
    /// this at once cannot each delete the other's copy of a row.
    pub(super) fn tidy(&self, folder: &str) -> Result<Vec<File>, ArchiveError> {
        loop {
            let (files, covered) = File::list(&self.objects, folder)?;
            covered.iter().try_for_each(|file| self.objects.delete(&file.path()))?;
            match files.windows(2).find(|pair| pair[1].from > pair[1].first) {
                Some(pair) => self.merge(pair)?,
                None => return Ok(files),
            }
        }
    }

    /// Replaces consecutive files of one folder with a single file.
    fn merge(&self, parts: &[File]) -> Result<(), ArchiveError> {
        let folder = &parts[0].folder;
        tracing::debug!(folder, files = parts.len(), "compacting files");
        let schema = match folder.as_str() {
            COMMANDS => tables::COMMANDS.to_vec(),
            CORRECTIONS => tables::corrections(),
            _ => tables::EVENTS.to_vec(),
        };
        let further = parts.iter().map(|part| part.further_columns(&self.objects, &schema));
        let mut table = TableWriter::new(
            &schema,
            further.collect::<Result<Vec<_>, _>>()?.into_iter().flatten().collect(),
        )?;
        for part in parts {
            part.read(&self.objects, &schema, &(0..=u64::MAX), |rows| {
                Ok::<_, ArchiveError>(table.copy(&rows)?)
            })?;
        }
        let whole = File { last: parts[parts.len() - 1].last, ..parts[0].clone() };
        self.objects.put(&whole.path(), table.finish()?)?;
        parts.iter().try_for_each(|part| self.objects.delete(&part.path()))
    }
}

/// Returns the first run of at least `least` consecutive small files. The run is cut off at the file that brings its
/// total size to eight times `LARGE_BYTES`.
fn small_run(files: &[File], least: usize) -> Option<&[File]> {
    let run = files.split(|file| file.size_bytes >= LARGE_BYTES).find(|run| run.len() >= least)?;
    let sums = run.iter().scan(0, |sum, file| Some(std::mem::replace(sum, *sum + file.size_bytes)));
    Some(&run[..sums.take_while(|&before| before < LARGE_BYTES * 8).count()])
}

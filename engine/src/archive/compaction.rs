//! Keeps the archive in few files, and deletes the events that retention gives up.
//!
//! A compaction puts one file that covers the epochs of several, and then deletes those. Whoever lists the
//! archive passes over a file that another covers, so a crash in between changes nothing.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use clicktally_dataflow::Minute;

use super::columns::TableWriter;
use super::file::File;
use super::tables;
use super::upload::{Archive, COMMANDS, CORRECTIONS, EVENTS, RETENTION, folder_of};
use crate::env::{ArchiveError, Location, delete_drafts};

/// A file of this size is left as it is.
const LARGE_BYTES: u64 = 2 << 20;
/// So many small files in a row are compacted at once; fewer only when their folder has gone quiet.
const MANY_FILES: usize = 8;

/// What it knows of the archive. After any failure, start again from [`Self::new`].
pub(crate) struct Compactor {
    /// For each folder that may have something to compact: its files, and when the last was added.
    folders: BTreeMap<String, (Vec<File>, Instant)>,
    kept_from: Minute,
}

impl Compactor {
    /// Deletes what a crash or a failure left: covered files, and those of epochs after `last_epoch`.
    pub(crate) fn new(archive: &Archive, last_epoch: u64) -> Result<Self, ArchiveError> {
        if let Location::Folder(folder) = &archive.location {
            delete_drafts(folder)?;
        }
        let mut compactor = Self { folders: BTreeMap::new(), kept_from: 0 };
        for table in [EVENTS, CORRECTIONS, COMMANDS] {
            let (files, covered) = File::list(&archive.objects, table)?;
            let (files, uncommitted): (Vec<_>, Vec<_>) =
                files.into_iter().partition(|it| it.last <= last_epoch);
            covered.iter().chain(&uncommitted).try_for_each(|file| archive.objects.delete(&file.path()))?;
            files.into_iter().for_each(|file| compactor.add(file));
        }
        Ok(compactor)
    }

    pub(crate) fn add(&mut self, file: File) {
        let (files, added) = self.folders.entry(file.folder.clone()).or_insert((Vec::new(), Instant::now()));
        files.push(file);
        *added = Instant::now();
    }

    /// Does one compaction, if any is due, and says so. A folder is quiet once it has had no file for `quiet`.
    pub(crate) fn compact(&mut self, archive: &Archive, quiet: Duration) -> Result<bool, ArchiveError> {
        let is_due = |(files, added): &(Vec<File>, Instant)| {
            added.elapsed() >= quiet || small_run(files, MANY_FILES).is_some()
        };
        let Some((folder, (_, added))) = self.folders.iter().find(|(_, it)| is_due(it)) else {
            return Ok(false);
        };
        let (folder, added) = (folder.clone(), *added);
        // Listed anew, since a folder that went quiet is forgotten, and a file must cover none but its parts.
        let files = File::list(&archive.objects, &folder)?.0;
        let is_quiet = added.elapsed() >= quiet;
        let Some(parts) = small_run(&files, if is_quiet { 2 } else { MANY_FILES }) else {
            if is_quiet {
                self.folders.remove(&folder)
            } else {
                self.folders.insert(folder, (files, added))
            };
            return Ok(true);
        };
        tracing::debug!(folder, files = parts.len(), "compacting files");
        let schema = match folder.as_str() {
            COMMANDS => tables::COMMANDS.to_vec(),
            CORRECTIONS => tables::corrections(),
            _ => tables::EVENTS.to_vec(),
        };
        let mut table = TableWriter::new(&schema)?;
        for part in parts {
            part.read(&archive.objects, &schema, &(0..=u64::MAX), |rows| {
                Ok::<_, ArchiveError>(table.copy(&rows)?)
            })?;
        }
        let whole = File { last: parts[parts.len() - 1].last, ..parts[0].clone() };
        archive.objects.put(&whole.path(), table.finish()?)?;
        parts.iter().try_for_each(|part| archive.objects.delete(&part.path()))?;
        Ok(true)
    }

    /// Deletes the events of each hour that ends by `from`.
    pub(crate) fn keep_from(&mut self, archive: &Archive, from: Minute) -> Result<(), ArchiveError> {
        let (from, objects) = (from / 60 * 60, &archive.objects);
        if from <= self.kept_from {
            return Ok(());
        }
        let (first, (files, _)) = (folder_of(from), File::list(objects, EVENTS)?);
        let old = &files[..files.partition_point(|file| file.folder < first)];
        if !old.is_empty() {
            // First, so that a replay knows why they are gone.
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

/// The first run of at least so many small files, cut once they come to a few large ones.
fn small_run(files: &[File], least: usize) -> Option<&[File]> {
    let run = files.split(|file| file.size_bytes >= LARGE_BYTES).find(|run| run.len() >= least)?;
    let sums = run.iter().scan(0, |sum, file| Some(std::mem::replace(sum, *sum + file.size_bytes)));
    Some(&run[..sums.take_while(|&before| before < LARGE_BYTES * 8).count()])
}

//! Makes a process's part of a checkpoint out of the parts of a cluster of another size.
//!
//! SSTables are copied whole, and the new checkpoint records which share of each is this process's. Readers skip the
//! rest, and compaction drops it later. The old checkpoint stays as it is until every process has staged the new one.

use std::collections::HashSet;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use clicktally_dataflow::Partition;

use super::checkpoint::{Checkpoint, Stamp};
use super::part::{Part, READ_BYTES};
use super::share::Share;
use super::sstable::SsTable;
use crate::env::fs::{self, File, Mode};
use crate::env::{FileError, numbered};

/// Stages the part `new` in `folder`. `old` is a stamp of the checkpoint to take it from, and `fetch` returns each part
/// of that one that is needed and is not in `folder` already.
pub(crate) fn stage(
    folder: &Path,
    old: Stamp,
    new: Stamp,
    mut fetch: impl FnMut(Stamp) -> io::Result<Part>,
) -> Result<(), FileError> {
    let mut next_number = delete_abandoned(folder, old)?;
    let (own, mut staged) = (Share::of(new.process, new.processes), Checkpoint::default());
    for stamp in (0..old.processes).map(|process| Stamp { process, ..old }) {
        let whole = Share::of(stamp.process, stamp.processes);
        if whole.overlap(own).is_none() {
            continue;
        }
        let local = Part::in_folder(folder, stamp)?;
        let is_local = local.is_some();
        let mut part = local.map_or_else(|| fetch(stamp), Ok).map_err(FileError::at(folder))?;
        let source = Checkpoint::decode(&part.contents.checkpoint, folder)?;
        // All parts have the policy and the catalog. Part 0, which is the leader's first, has the rest of the state too.
        let is_first = staged.stamp != new;
        if is_first {
            (staged.stamp, staged.kept, staged.rest) = (new, source.kept, source.rest);
        }
        for (partition, mut number) in source.sstables {
            let before = source.shares.get(&number).copied();
            let share = match (partition, before.unwrap_or(whole).overlap(own)) {
                (Partition::Corrections, _) if !is_first => continue,
                (Partition::Corrections, _) if stamp.process == 0 && new.process > 0 => Some(own),
                (Partition::Corrections, _) => before,
                (_, None) => continue,
                (_, Some(share)) if share == whole => before,
                (_, share) => share,
            };
            if !is_local {
                let path = SsTable::path(folder, next_number);
                copy(&mut part, number, &path).map_err(FileError::at(&path))?;
                (number, next_number) = (next_number, next_number + 1);
            }
            // The parts have no key in common, so their SSTables may follow each other in any order.
            staged.sstables.push((partition, number));
            staged.shares.extend(share.map(|share| (number, share)));
        }
    }
    staged.write_as(&folder.join(format!("{:020}.{}", new.id, Checkpoint::STAGED)))
}

fn copy(part: &mut Part, number: u64, path: &Path) -> io::Result<()> {
    let mut file = BufWriter::with_capacity(READ_BYTES, File::open(path, Mode::Replace)?);
    io::copy(&mut part.reader(number), &mut file)?;
    file.flush().and_then(|()| file.get_ref().sync())
}

/// Deletes what interrupted attempts have staged, except for the checkpoint `kept`. Returns an unused SSTable number.
fn delete_abandoned(folder: &Path, kept: Stamp) -> Result<u64, FileError> {
    let mut listed = HashSet::new();
    for (path, Checkpoint { stamp, sstables, .. }) in Checkpoint::all(folder)? {
        if stamp.id != kept.id && path.extension().is_some_and(|it| it == Checkpoint::STAGED) {
            fs::remove(&path).map_err(FileError::at(&path))?;
        } else {
            listed.extend(sstables.into_iter().map(|(_, number)| number));
        }
    }
    fs::sync_folder(folder).map_err(FileError::at(folder))?;
    for (_, path) in numbered(folder, "layer")?.into_iter().filter(|(number, _)| !listed.contains(number)) {
        fs::remove(&path).map_err(FileError::at(&path))?;
    }
    Ok(listed.into_iter().max().unwrap_or(0) + 1)
}

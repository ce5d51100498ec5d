//! Rewrites the SSTables that hold erased values, and tells when the files that they replace are gone.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::sync::Arc;

use clicktally_dataflow::format::{decode_prefix, encode};
use clicktally_dataflow::{Correction, Eraser, Partition};

use super::checkpoint::Checkpoint;
use super::shared::Shared;
use super::sstable::{Footer, SsTable};
use super::table_set::TableSet;
use super::writer::Plan;
use crate::env::{self, numbered};
use crate::format::v1;

type KeyAndValue = (Vec<u8>, Vec<u8>);
/// The entries whose keys an erasure changes, which move to another place in the order.
type Moved = BTreeMap<Vec<u8>, Vec<u8>>;

impl Shared {
    /// Replaces each SSTable that holds an erased value, and tells `progress` the share that is done. This may be called
    /// again after an error.
    pub(crate) fn erase(&self, eraser: &Eraser, progress: &mut dyn FnMut(f64)) -> io::Result<()> {
        let _no_compaction = env::lock(&self.compacting);
        let tables = self.tables();
        let (total_bytes, mut done_bytes) = (tables.usage().disk_bytes.max(1), 0);
        for (&partition, sstables) in &tables.partitions {
            for old in sstables {
                // The entries of other processes are not looked at, so an SSTable that has any is replaced in any case.
                let (moved, has_any) = find_erased(eraser, partition, old)?;
                if has_any || old.share.is_some() {
                    let new = self.rewrite(eraser, partition, old, moved)?.map(Arc::new);
                    let replace =
                        |it: &mut TableSet| it.replace(partition, std::slice::from_ref(old), new.clone());
                    self.commit(None, new.as_slice(), replace)?;
                }
                done_bytes += old.size_bytes;
                progress(done_bytes as f64 / total_bytes as f64);
            }
        }
        let last_number = tables.partitions.values().flatten().map(|sstable| sstable.number).max();
        *self.stale_through.lock() = Some((tables.stamp.epoch, last_number.unwrap_or(0)));
        Ok(())
    }

    /// Writes a copy of an SSTable without the erased values, unless it would be empty.
    fn rewrite(
        &self,
        eraser: &Eraser,
        partition: Partition,
        old: &SsTable,
        moved: Moved,
    ) -> io::Result<Option<SsTable>> {
        let Footer { entries, is_compressed, id_prefixes, .. } = &old.footer;
        let plan = Plan { ids: *entries, id_prefixes: id_prefixes.clone(), is_compressed: *is_compressed };
        let (mut writer, mut moved) = (self.create(partition, plan)?, moved.into_iter().peekable());
        visit(old, |key, value| {
            while let Some((key, value)) = moved.next_if(|(earlier, _)| &earlier[..] < key) {
                writer.put(&key, &value)?;
            }
            match erase_entry(eraser, partition, key, value)? {
                None => Ok(writer.put(key, value)?),
                Some((new_key, value)) if new_key == key => Ok(writer.put(key, &value)?),
                Some(_) => Ok(()),
            }
        })?;
        moved.try_for_each(|(key, value)| writer.put(&key, &value))?;
        Ok(writer.finish()?)
    }

    /// Returns whether a checkpoint from before the last erasure, or an SSTable that has been replaced, is still on disk.
    /// Such a file stays for as long as a restart may need it, or a reader uses it.
    pub(crate) fn has_stale_files(&self) -> bool {
        let Some((epoch, last_number)) = *self.stale_through.lock() else { return false };
        let live: HashSet<_> = self.tables().partitions.values().flatten().map(|it| it.number).collect();
        let has_any = |extension, is_stale: &dyn Fn(u64) -> bool| {
            numbered(&self.folder, extension)
                .map_or(true, |files| files.iter().any(|(number, _)| is_stale(*number)))
        };
        let has_stale = has_any(Checkpoint::EXTENSION, &|number| number <= epoch)
            || has_any("layer", &|number| number <= last_number && !live.contains(&number));
        self.stale_through.lock().take_if(|_| !has_stale);
        has_stale
    }
}

/// Returns the entries that move, and whether the SSTable holds any erased value.
fn find_erased(eraser: &Eraser, partition: Partition, sstable: &SsTable) -> io::Result<(Moved, bool)> {
    let (mut moved, mut has_any) = (Moved::new(), false);
    visit(sstable, |key, value| {
        let entry = erase_entry(eraser, partition, key, value)?;
        has_any |= entry.is_some();
        moved.extend(entry.filter(|(new_key, _)| new_key != key));
        Ok(())
    })?;
    Ok((moved, has_any))
}

fn visit(sstable: &SsTable, mut visit: impl FnMut(&[u8], &[u8]) -> io::Result<()>) -> io::Result<()> {
    let mut cursor = sstable.cursor();
    cursor.seek(&[0])?;
    while let Some((key, value)) = cursor.entry() {
        visit(key, value)?;
        cursor.step()?;
    }
    Ok(())
}

fn erase_entry(
    eraser: &Eraser,
    partition: Partition,
    key: &[u8],
    value: &[u8],
) -> io::Result<Option<KeyAndValue>> {
    // The key of a correction's rows is its number, whose first byte is zero.
    if partition != Partition::Corrections || key[0] != 0 {
        return partition.erase(eraser, key, value);
    }
    let mut rows = Correction::from(decode_prefix::<v1::Correction>(value)?.0);
    Ok(eraser.correction(&mut rows).then(|| (key.to_vec(), encode(&v1::Correction::from(&rows)))))
}

//! Rewrites the SSTables that hold erased values, and tells when the files that they replace are gone.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::sync::Arc;

use clicktally_dataflow::format::{decode_prefix, encode};
use clicktally_dataflow::{Correction, Eraser, Partition};

use super::checkpoint::Checkpoint;
use super::shared::Shared;
use super::sstable::{Footer, SsTable};
use super::writer::Plan;
use crate::env::{self, numbered};
use crate::format::v1;

type KeyAndValue = (Vec<u8>, Vec<u8>);

impl Shared {
    /// Replaces each SSTable that holds an erased value, and tells `progress` the share that is done. This may be called
    /// again after an error.
    pub(crate) fn erase(&self, eraser: &Eraser, progress: &mut dyn FnMut(f64)) -> io::Result<()> {
        let _no_compaction = env::lock(&self.compacting);
        let tables = self.tables();
        let (total_bytes, mut done_bytes) = (tables.usage().disk_bytes.max(1), 0);
        for (&partition, sstables) in &tables.partitions {
            for (index, old) in sstables.iter().enumerate() {
                if let Some(new) = self.rewrite(eraser, partition, old)?.map(Arc::new) {
                    let replace = |all: &mut Vec<_>| all[index] = Arc::clone(&new);
                    self.commit(None, std::slice::from_ref(&new), |it| {
                        _ = it.partitions.entry(partition).and_modify(replace)
                    })?;
                }
                done_bytes += old.size_bytes;
                progress(done_bytes as f64 / total_bytes as f64);
            }
        }
        let last_number = tables.partitions.values().flatten().map(|sstable| sstable.number).max();
        *self.stale_through.lock() = Some((tables.stamp.epoch, last_number.unwrap_or(0)));
        Ok(())
    }

    /// Writes a copy of an SSTable without the erased values, or returns `None` if it has none.
    fn rewrite(&self, eraser: &Eraser, partition: Partition, old: &SsTable) -> io::Result<Option<SsTable>> {
        // An entry whose key changes moves to another place in the order, so all of those are found first.
        let (mut moved, mut has_any) = (BTreeMap::new(), false);
        visit(old, |key, value| {
            let entry = erase_entry(eraser, partition, key, value)?;
            has_any |= entry.is_some();
            moved.extend(entry.filter(|(new_key, _)| new_key != key));
            Ok(())
        })?;
        if !has_any {
            return Ok(None);
        }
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

//! An immutable snapshot of the SSTables of every partition. It is the [`Store`] that the dataflow reads.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use clicktally_dataflow::{Catalog, Cursor, DAY, Found, Keyspace, Minute, Partition, RetentionBounds, Store};

use super::filter::{Residence, divide};
use super::merged::Merged;
use super::share::CATALOG;
use super::sstable::SsTable;
use crate::env::{FileError, MemoryBudget};

#[derive(Clone, Default)]
pub(crate) struct TableSet {
    /// The SSTables of each partition, oldest first. A partition without any has no entry.
    pub(super) partitions: BTreeMap<Partition, Vec<Arc<SsTable>>>,
    pub(super) kept: RetentionBounds,
    pub(crate) stamp: super::checkpoint::Stamp,
    /// Each open cursor over a day has a weak reference to this. All of a folder's successive sets share it.
    readers: Arc<()>,
}

impl TableSet {
    /// Returns whether a cursor over a day is open, in this set or in an earlier one.
    pub(super) fn is_being_read(&self) -> bool {
        Arc::weak_count(&self.readers) > 0
    }

    pub(super) fn sstables(&self, partition: Partition) -> &[Arc<SsTable>] {
        self.partitions.get(&partition).map_or(&[], Vec::as_slice)
    }

    /// Puts `new` in the place of the adjacent SSTables `old`.
    pub(super) fn replace(&mut self, partition: Partition, old: &[Arc<SsTable>], new: Option<Arc<SsTable>>) {
        let all = self.partitions.entry(partition).or_default();
        let start =
            all.iter().position(|it| it.number == old[0].number).expect("one task at a time takes layers");
        all.splice(start..start + old.len(), new);
        self.partitions.retain(|_, sstables| !sstables.is_empty());
    }

    /// Loads, folds or evicts Bloom filters so that they fit in the budget, beside those of the set that this one replaces.
    ///
    /// Ids that start with their time leave older SSTables behind, where only a copy or a late event is looked up. The
    /// filters of those SSTables take no memory from other uses.
    pub(super) fn load_filters(&self, replaced: &Self, budget: MemoryBudget) -> Result<(), FileError> {
        let all = self.sstables(Partition::Ids);
        let newest = all.last().and_then(|sstable| sstable.footer.id_prefixes.as_ref());
        let is_behind = |sstable: &&Arc<SsTable>| {
            sstable
                .footer
                .id_prefixes
                .as_ref()
                .zip(newest)
                .is_some_and(|(own, newest)| own.end() < newest.start())
        };
        let (behind, current): (Vec<_>, Vec<_>) = all.iter().partition(is_behind);
        let whole_bytes =
            |sstables: &[&Arc<SsTable>]| sstables.iter().map(|it| it.filter_bytes() as usize).sum();
        let current_bytes: usize = whole_bytes(&current);
        let loaded_bytes = replaced.usage().loaded_filter_bytes as usize;
        let added = Vec::from_iter(all.iter().filter(|it| it.filter.size_bytes() == 0));
        // The inputs of a compaction keep their filters until their readers are done, if there is room for both.
        if loaded_bytes + whole_bytes(&added) > budget.least_filters() {
            let is_gone = |old: &&Arc<SsTable>| all.iter().all(|new| new.number != old.number);
            let mut gone = replaced.sstables(Partition::Ids).iter().filter(is_gone);
            gone.try_for_each(|sstable| sstable.load_filter(Residence::default()))?;
        }
        let mut plan = Vec::new();
        for (sstables, max_bytes) in
            [(behind, budget.least_filters().saturating_sub(current_bytes)), (current, budget.most_filters())]
        {
            let blocks = Vec::from_iter(sstables.iter().map(|sstable| sstable.footer.filter_blocks));
            plan.extend(sstables.into_iter().zip(divide(&blocks, max_bytes)));
        }
        // The filters that are already in memory go first, since they may have to make room.
        plan.sort_by_key(|(sstable, _)| std::cmp::Reverse(sstable.filter.size_bytes()));
        plan.into_iter().try_for_each(|(sstable, residence)| sstable.load_filter(residence))
    }

    /// Returns the value of `key`, if the partition has it. This is not meant for the keys of counts.
    pub(crate) fn get(&self, partition: Partition, key: &[u8]) -> io::Result<Option<Vec<u8>>> {
        let mut cursor = Merged::new(partition, self.sstables(partition).iter());
        cursor.seek(key)?;
        Ok(cursor.entry().filter(|(found, _)| *found == key).map(|(_, value)| value.to_vec()))
    }

    /// Visits the [`CallerRecords`](super::CallerRecords) of all seals, in the order of their keys.
    pub(crate) fn records(&self, mut visit: impl FnMut(&[u8], &[u8]) -> io::Result<()>) -> io::Result<()> {
        let mut cursor = Merged::new(Partition::Corrections, self.sstables(Partition::Corrections).iter());
        cursor.seek(&[1])?;
        while let Some((key, value)) = cursor.entry().filter(|(key, _)| key[0] != CATALOG) {
            visit(key, value)?;
            cursor.step()?;
        }
        Ok(())
    }

    /// Returns the catalog as of the last seal.
    pub(crate) fn catalog(&self) -> io::Result<Catalog> {
        let mut cursor = Merged::new(Partition::Corrections, self.sstables(Partition::Corrections).iter());
        let mut bytes = Vec::new();
        cursor.seek(&[CATALOG])?;
        while let Some((key, rows)) = cursor.entry() {
            if !rows.is_empty() {
                bytes.extend([&key[1..], &[0], &(rows.len() as u32).to_be_bytes(), rows].concat());
            }
            cursor.step()?;
        }
        Catalog::from_bytes(bytes).ok_or_else(|| io::Error::other("the sealed catalog cannot be decoded"))
    }

    pub(crate) fn usage(&self) -> super::health::Usage {
        let sstables = || self.partitions.values().flatten();

        super::health::Usage {
            sstables: sstables().count() as u64,
            disk_bytes: sstables().map(|sstable| sstable.size_bytes).sum(),
            filter_bytes: self.sstables(Partition::Ids).iter().map(|it| it.filter_bytes()).sum(),
            loaded_filter_bytes: self
                .sstables(Partition::Ids)
                .iter()
                .map(|it| it.filter.size_bytes() as u64)
                .sum(),
        }
    }
}

impl Store for TableSet {
    fn find_ids(&self, hashes: &[u64], visit: &mut Found<'_>) -> io::Result<()> {
        self.find_ids_by_prefix(hashes, &[], visit)
    }

    fn find_ids_by_prefix(&self, hashes: &[u64], prefixes: &[u128], visit: &mut Found<'_>) -> io::Result<()> {
        let mut wanted = Vec::with_capacity(hashes.len());
        for sstable in self.sstables(Partition::Ids).iter().rev() {
            let range = sstable.footer.id_prefixes.clone().unwrap_or(0..=u128::MAX);
            let is_in_range =
                |(_, index): &(u64, usize)| prefixes.get(*index).is_none_or(|it| range.contains(it));
            wanted.clear();
            wanted.extend(hashes.iter().copied().zip(0..).filter(is_in_range));
            let mut maybe = sstable.filter.sift(&wanted);
            maybe.sort_unstable();
            let mut cursor = sstable.cursor();
            for alike in maybe.chunk_by(|a, b| a.0 == b.0) {
                let prefix = alike[0].0.to_be_bytes();
                cursor.seek(&prefix)?;
                while let Some((key, value)) = cursor.entry().filter(|(key, _)| key.starts_with(&prefix)) {
                    alike.iter().for_each(|(_, index)| visit(*index, key, value));
                    cursor.step()?;
                }
            }
        }
        Ok(())
    }

    fn days(&self, minutes: &Range<Minute>) -> Vec<Minute> {
        if minutes.is_empty() {
            return Vec::new();
        }
        let days =
            self.partitions.range(Partition::Day(minutes.start / DAY * DAY)..Partition::Day(minutes.end));
        days.filter_map(|(it, _)| if let Partition::Day(day) = it { Some(*day) } else { None }).collect()
    }

    fn cursor(&self, keyspace: Keyspace, minutes: &Range<Minute>) -> Box<dyn Cursor + '_> {
        let partition = Partition::Day(minutes.start / DAY * DAY);
        let overlaps = |it: &&Arc<SsTable>| {
            it.span(keyspace).start < minutes.end && minutes.start < it.span(keyspace).end
        };
        Box::new(
            Merged::new(partition, self.sstables(partition).iter().filter(overlaps))
                .counted_in(&self.readers),
        )
    }

    fn last_minute(&self) -> Option<Minute> {
        // Once retention has dropped a day's counts by minute, use the end of the day instead.
        let end = |sstable: &Arc<SsTable>| match (
            sstable.span(Keyspace::Minutes).end,
            sstable.span(Keyspace::Days).end,
        ) {
            (0, day @ 1..) => day - 1 + DAY,
            (end, _) => end,
        };
        self.partitions.values().flatten().map(end).max()?.checked_sub(1)
    }

    fn kept(&self) -> RetentionBounds {
        self.kept
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_set_knows_of_a_cursor_until_it_is_dropped() {
        let earlier = TableSet::default();
        let (later, cursor) = (earlier.clone(), earlier.cursor(Keyspace::Minutes, &(0..1)));
        assert!(later.is_being_read());
        drop(cursor);
        assert!(!later.is_being_read());
    }
}

//! Size-tiered compaction: merges adjacent SSTables of similar size, drops tombstones and expired entries, and
//! compresses what is unlikely to be merged again soon.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use clicktally_dataflow::{Cursor, DAY, Keyspace, Partition, Store};

use super::merged::Merged;
use super::shared::Shared;
use super::sstable::SsTable;
use super::table_set::TableSet;
use super::writer::Plan;
use crate::env;

/// The fewest SSTables that a size-tiered compaction merges. No input may exceed a third of the inputs' total size, so
/// an entry is rewritten about log₃ n times.
const LEAST_SSTABLES: usize = 4;
/// The same for the days of a single run of `aggregate`, which are seldom read before its end.
const LEAST_SCRATCH_SSTABLES: usize = 16;
/// Smaller SSTables count as this size, because their cost is an open file and a read, however small they are.
const LEAST_BYTES: u64 = 256 << 10;
/// The number of entries after which a long compaction pauses to check for shutdown and to run much smaller ones.
const PAUSE_ENTRIES: u64 = 1 << 18;
/// The longest that one pause waits for readers, so that endless reads slow a compaction down but never stop it.
const MAX_WAIT_FOR_READERS: Duration = Duration::from_secs(2);

/// A compaction of this many bytes is compressed even if its day has not ended. Compressing a smaller one, which will
/// be merged again, would take too much time from ingest.
const COMPRESSED_BYTES: u64 = 2 << 30;

/// A planned compaction of adjacent SSTables of one partition.
struct Merge {
    partition: Partition,
    sstables: Vec<Arc<SsTable>>,
    /// Whether the inputs include the partition's oldest SSTable. Only then can tombstones be dropped.
    has_oldest: bool,
}

impl Merge {
    fn size_bytes(&self) -> u64 {
        self.sstables.iter().map(|sstable| sstable.size_bytes).sum()
    }

    /// Returns the plan of the output. `is_past` says whether the partition is a day that has ended, and ingest is quiet.
    fn plan(&self, is_past: bool) -> Plan {
        let ranges: Option<Vec<_>> = self.sstables.iter().map(|it| it.footer.id_prefixes.clone()).collect();
        Plan {
            ids: self.sstables.iter().map(|sstable| sstable.footer.entries).sum(),
            id_prefixes: ranges
                .into_iter()
                .flatten()
                .reduce(|a, b| *a.start().min(b.start())..=*a.end().max(b.end())),
            is_compressed: is_past
                || self.sstables.iter().any(|sstable| sstable.footer.is_compressed)
                || (matches!(self.partition, Partition::Day(_)) && self.size_bytes() >= COMPRESSED_BYTES),
        }
    }
}

/// Runs the smallest compaction that is due, if its inputs total at most `max_bytes`, and returns whether one was
/// completed. `busy` has the numbers of the SSTables that paused compactions are reading.
pub(super) fn merge_some(shared: &Shared, busy: &[u64], max_bytes: u64) -> io::Result<bool> {
    let tables = shared.tables();
    // The state of a single run of `aggregate` is deleted before compression would pay.
    let last_minute = tables.last_minute().filter(|_| shared.is_durable && shared.is_quiet()).unwrap_or(0);
    let is_past = |partition| matches!(partition, Partition::Day(day) if day + DAY + 60 <= last_minute);
    let has_enough = |partition: &&Partition| {
        shared.is_durable
            || **partition == Partition::Ids
            || tables.sstables(**partition).len() >= LEAST_SCRATCH_SSTABLES
    };
    let partitions = tables.partitions.keys().filter(has_enough);
    let due = partitions.filter_map(|&partition| due(&tables, partition, is_past(partition), busy));
    let Some(merge) = due.min_by_key(Merge::size_bytes).filter(|it| it.size_bytes() <= max_bytes) else {
        return Ok(false);
    };
    let (Merge { partition, sstables, has_oldest }, kept) = (&merge, tables.kept);
    drop(tables);
    tracing::debug!(?partition, sstables = sstables.len(), bytes = merge.size_bytes(), "merging layers");
    let busy: Vec<_> = sstables.iter().map(|sstable| sstable.number).chain(busy.iter().copied()).collect();
    let mut writer = shared.create(*partition, merge.plan(is_past(*partition)))?;
    let (mut cursor, mut entries) = (Merged::new(*partition, sstables.iter()), 0);
    cursor.seek(&[0])?;
    while let Some((key, value)) = cursor.entry() {
        // In a day's partition, an empty value is a tombstone.
        let is_tombstone = value.is_empty() && *has_oldest && matches!(partition, Partition::Day(_));
        if !is_tombstone
            && partition.date(key).is_none_or(|(keyspace, minute)| minute >= kept.first(keyspace))
        {
            writer.put(key, value)?;
        }
        cursor.step()?;
        entries += 1;
        if entries % PAUSE_ENTRIES == 0 {
            if sstables.len() == 1 {
                wait_for_readers(shared);
            }
            if shared.is_closing.load(Ordering::Relaxed) {
                return Ok(false);
            }
            while merge_some(shared, &busy, merge.size_bytes() / 8)? {}
        }
    }
    let merged = writer.finish()?.map(Arc::new);
    shared.commit(None, merged.as_slice(), |tables| tables.replace(*partition, sstables, merged.clone()))?;
    Ok(true)
}

/// Lets reads finish before the rewrite of a single SSTable goes on, since that only saves disk space. Long reads have a low
/// priority, and would otherwise get a tenth of a core that they share with it.
fn wait_for_readers(shared: &Shared) {
    let start = env::now();
    while shared.tables().is_being_read() && env::elapsed(start) < MAX_WAIT_FOR_READERS {
        env::sleep(Duration::from_millis(20));
    }
}

/// Returns the compaction that a partition needs, among the SSTables that are newer than all `busy` ones. It merges
/// SSTables of similar size, or else rewrites one SSTable in which all entries of some keyspace have expired or some are
/// other processes', or else compresses the rest of a day that is past.
fn due(tables: &TableSet, partition: Partition, is_past: bool, busy: &[u64]) -> Option<Merge> {
    let all = tables.sstables(partition);
    let start = all.iter().rposition(|sstable| busy.contains(&sstable.number)).map_or(0, |last| last + 1);
    let is_stale = |sstable: &Arc<SsTable>| {
        sstable.share.is_some()
            || Keyspace::ALL
                .iter()
                .any(|&keyspace| (1..=tables.kept.first(keyspace)).contains(&sstable.span(keyspace).end))
    };
    let sizes: Vec<_> = all[start..].iter().map(|sstable| sstable.size_bytes).collect();
    let is_bulky = |it: &Arc<SsTable>| is_past && !it.footer.is_compressed && it.size_bytes >= LEAST_BYTES;
    let chosen = similar_run(&sizes)
        .or_else(|| all[start..].iter().position(is_stale).map(|at| at..at + 1))
        .or_else(|| all[start..].iter().position(is_bulky).map(|at| at..sizes.len()))?;
    Some(Merge { partition, has_oldest: start + chosen.start == 0, sstables: all[start..][chosen].to_vec() })
}

/// Returns the longest run of adjacent SSTables whose sizes are similar enough to merge.
fn similar_run(sizes: &[u64]) -> Option<Range<usize>> {
    let lengths = (LEAST_SSTABLES..=sizes.len()).rev();
    let mut windows = lengths.flat_map(|length| (0..=sizes.len() - length).map(move |at| at..at + length));
    windows.find(|window| {
        let sizes = sizes[window.clone()].iter().map(|&size| size.max(LEAST_BYTES));
        sizes.clone().max().unwrap_or(0) * 3 <= sizes.sum()
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn layers_stay_few_and_are_seldom_rewritten() {
        let (mut sizes, mut most, mut rewritten) = (Vec::new(), 0, 0);
        for _ in 0..10_000 {
            sizes.push(1 << 20);
            most = most.max(sizes.len());
            while let Some(window) = super::similar_run(&sizes) {
                let sum: u64 = sizes[window.clone()].iter().sum();
                sizes.splice(window, [sum]);
                rewritten += sum >> 20;
            }
        }
        assert!(most <= 20 && rewritten <= 10_000 * 6, "{most} layers, {rewritten} rewritten");
    }
}

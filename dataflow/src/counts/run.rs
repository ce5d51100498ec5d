//! Runs and batches, the storage of the arrangement. A run holds sorted changes to the counts of one minute, and a
//! batch is a list of runs.

use std::ops::Range;
use std::sync::Arc;

use differential_dataflow::difference::{IsZero, Semigroup};

use super::directory::{Ad, Directory};
use crate::model::{Entry, Labels, Minute};

/// The number of entries in a block. Blocks of equal size reuse each other's memory, whereas one allocation per run
/// would fragment the heap. A block is just under 256 KiB, which leaves room for the allocator's header.
const BLOCK_ENTRIES: usize = 4000;
/// The approximate memory overhead of a run, excluding its entries.
const RUN_BYTES: usize = 200;

/// The sorted, non-zero entries of one minute, at most one per group. A run is cheap to clone.
#[derive(Clone)]
pub(crate) struct Run {
    pub(crate) minute: Minute,
    pub(crate) len: usize,
    pub(crate) size_bytes: usize,
    /// The entries. Every block is full except the last, which is never empty.
    blocks: Arc<[Vec<Entry>]>,
    directory: Arc<Directory>,
}

impl Run {
    /// Builds a run from sorted, consolidated entries of one minute. There must be at least one entry.
    pub(crate) fn new(entries: &[Entry]) -> Self {
        Self::of_blocks(entries.chunks(BLOCK_ENTRIES).map(<[_]>::to_vec).collect())
    }

    fn of_blocks(blocks: Arc<[Vec<Entry>]>) -> Self {
        Self {
            minute: blocks[0][0].0.minute,
            len: blocks.iter().map(Vec::len).sum(),
            size_bytes: RUN_BYTES
                + blocks
                    .iter()
                    .flatten()
                    .map(|it| size_of::<Entry>() + it.0.labels.heap_bytes())
                    .sum::<usize>(),
            directory: Arc::default(),
            blocks,
        }
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.blocks.iter().flatten()
    }

    /// Prefetches the slot where a search for `ad` starts. Calling this on many runs in a row overlaps their cache
    /// misses.
    #[inline]
    pub(crate) fn touch(&self, ad: &Ad) -> u64 {
        self.directory.touch(ad)
    }

    /// Returns the entries of `ad`.
    pub(crate) fn entries_of<'a>(&'a self, ad: &'a Ad) -> impl Iterator<Item = &'a Entry> {
        let is_of_ad = |(group, _): &&Entry| group.labels.has_first(&ad.labels);
        let entry = |index: usize| &self.blocks[index / BLOCK_ENTRIES][index % BLOCK_ENTRIES];
        let start = self
            .directory
            .find(ad, self.len, || self.entries(), |index| is_of_ad(&entry(index)))
            .unwrap_or_else(|| self.position(&ad.labels));
        (start..self.len).map(entry).take_while(is_of_ad)
    }

    /// Returns the number of entries whose labels are less than `labels`.
    pub(super) fn position(&self, labels: &Labels) -> usize {
        let is_before = |(group, _): &Entry| group.labels < *labels;
        let block = self.blocks[1..].partition_point(|block| is_before(&block[0]));
        block * BLOCK_ENTRIES + self.blocks[block].partition_point(is_before)
    }

    /// Returns the entries at these positions.
    pub(super) fn slice(&self, positions: Range<usize>) -> impl Iterator<Item = &Entry> {
        let blocks = self.blocks[positions.start / BLOCK_ENTRIES..].iter();
        blocks.flatten().skip(positions.start % BLOCK_ENTRIES).take(positions.len())
    }

    /// Returns the sum of two runs of the same minute, or `None` if they cancel completely.
    pub(crate) fn merge(&self, other: &Self) -> Option<Self> {
        let (mut lefts, mut rights) = (self.blocks.iter(), other.blocks.iter());
        let (mut left, mut right): (&[Entry], &[Entry]) = (&[], &[]);
        let mut blocks = Vec::new();
        let mut block = Vec::with_capacity(BLOCK_ENTRIES.min(self.len + other.len));
        loop {
            if left.is_empty() {
                left = lefts.next().map_or(left, Vec::as_slice);
            }
            if right.is_empty() {
                right = rights.next().map_or(right, Vec::as_slice);
            }
            let order = match (left, right) {
                ([(a, _), ..], [(b, _), ..]) => a.cmp(b),
                ([], []) => break,
                _ => right.len().cmp(&left.len()),
            };
            let least = if order.is_le() { &left[..1] } else { &right[..1] };
            let sum = order.is_eq().then(|| {
                let mut sum = left[0].1;
                sum.plus_equals(&right[0].1);
                sum
            });
            (left, right) = (&left[order.is_le().into()..], &right[order.is_ge().into()..]);
            if sum.is_none_or(|sum| !sum.is_zero()) {
                if block.len() == BLOCK_ENTRIES {
                    blocks.push(std::mem::replace(&mut block, Vec::with_capacity(BLOCK_ENTRIES)));
                }
                // Unlike `push`, this clones the entry straight into its place.
                block.extend_from_slice(least);
                sum.into_iter().zip(block.last_mut()).for_each(|(sum, entry)| entry.1 = sum);
            }
        }
        block.shrink_to_fit();
        let is_empty = block.is_empty();
        blocks.push(block);
        (!is_empty).then(|| Self::of_blocks(blocks.into()))
    }
}

/// Changes to the counts, as runs ordered by minute. A minute may have several runs.
#[derive(Clone)]
pub(crate) struct Batch {
    pub(crate) runs: Arc<[Run]>,
}

impl Batch {
    pub(crate) fn new(runs: Vec<Run>) -> Option<Self> {
        (!runs.is_empty()).then(|| Self { runs: runs.into() })
    }

    pub(crate) fn runs(&self, minutes: Range<Minute>) -> &[Run] {
        let runs = &self.runs[self.runs.partition_point(|run| run.minute < minutes.start)..];
        &runs[..runs.partition_point(|run| run.minute < minutes.end)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Group, Kind, Labels, Tally};

    fn ad(number: usize) -> Labels {
        Labels::new([format!("{number:06}").as_str()])
    }

    fn run(ads: impl Iterator<Item = usize>, count: i64) -> Run {
        let group = |number| Group { minute: 1, labels: ad(number), kind: Kind::Click, invalid: None };
        Run::new(&ads.map(|number| (group(number), Tally { count, ..Tally::default() })).collect::<Vec<_>>())
    }

    #[test]
    fn runs_of_many_blocks_merge_and_seek() {
        let merged = run((0..30_000).step_by(2), 1).merge(&run((0..40_000).step_by(3), -1)).unwrap();
        let count = |number: usize| {
            i64::from(number.is_multiple_of(2) && number < 30_000) - i64::from(number.is_multiple_of(3))
        };
        let expected: Vec<_> =
            (0..40_000).map(|number| (ad(number), count(number))).filter(|(_, count)| *count != 0).collect();
        assert_eq!(
            merged.entries().map(|(group, tally)| (group.labels.clone(), tally.count)).collect::<Vec<_>>(),
            expected
        );
        assert_eq!(merged.len, expected.len());
        // There are enough seeks that the first ones use binary search and the rest use the directory.
        for number in (0..41_000).map(|turn| turn * 7919 % 41_000) {
            let found: Vec<_> =
                merged.entries_of(&Ad::new(ad(number).first_bytes())).map(|(_, tally)| tally.count).collect();
            assert_eq!(
                found,
                Vec::from_iter(Some(count(number)).filter(|&count| count != 0 && number < 40_000))
            );
        }
        assert!(run(0..9, 1).merge(&run(0..9, -1)).is_none());
    }
}

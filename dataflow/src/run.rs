//! Sorted changes to one minute's counts: what the arrangement's batches are made of.

use std::sync::Arc;

use differential_dataflow::difference::{IsZero, Semigroup};

use crate::tally::Entry;
use crate::{Labels, Minute};

/// Blocks of one size reuse each other's memory, where whole runs would fragment the heap. Just under
/// 256 KiB, which leaves room for the allocator's header.
const BLOCK_ENTRIES: usize = 62 * FENCE_ENTRIES;
const FENCE_ENTRIES: usize = 64;

/// At most one entry for each group, none zero, and all of one minute. Cheap to clone.
#[derive(Clone)]
pub(crate) struct Run {
    pub(crate) minute: Minute,
    pub(crate) len: usize,
    /// All are full but the last, which is not empty.
    blocks: Arc<[Vec<Entry>]>,
    /// The labels that each [`FENCE_ENTRIES`] entries end with. Together they are few enough to stay cached.
    fences: Arc<[Labels]>,
}

impl Run {
    /// Takes consolidated entries of one minute, at least one.
    pub(crate) fn new(entries: &[Entry]) -> Self {
        Self::of_blocks(entries.chunks(BLOCK_ENTRIES).map(<[_]>::to_vec).collect())
    }

    fn of_blocks(blocks: Arc<[Vec<Entry>]>) -> Self {
        let ends =
            blocks.iter().flat_map(|block| block.iter().skip(FENCE_ENTRIES - 1).step_by(FENCE_ENTRIES));
        let fences = ends.map(|(group, _)| group.labels.clone()).collect();
        Self { minute: blocks[0][0].0.minute, len: blocks.iter().map(Vec::len).sum(), fences, blocks }
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.blocks.iter().flatten()
    }

    /// The entries from an index on.
    pub(crate) fn entries_from(&self, index: usize) -> impl Iterator<Item = &Entry> {
        let (first, later) = self.blocks[index / BLOCK_ENTRIES..]
            .split_first()
            .map_or((&[][..], &[][..]), |(it, later)| (it, later));
        first[index % BLOCK_ENTRIES..].iter().chain(later.iter().flatten())
    }

    /// In each run, the index of the first entry whose labels are `least` or greater.
    pub(crate) fn seek_all(runs: &[Self], least: &Labels) -> Vec<usize> {
        let between_fences =
            |run: &Self| run.fences.partition_point(|fence| fence.is_before(least)) * FENCE_ENTRIES;
        let mut found: Vec<usize> = runs.iter().map(between_fences).collect();
        // From here nearly each probe misses the cache, so the searches go in step and their misses overlap.
        for stride in (0..FENCE_ENTRIES.ilog2()).rev().map(|power| 1 << power) {
            for (run, found) in runs.iter().zip(&mut found) {
                let end = run.len.min(*found + stride);
                let (group, _) = &run.blocks[(end - 1) / BLOCK_ENTRIES][(end - 1) % BLOCK_ENTRIES];
                *found = std::hint::select_unpredictable(group.labels.is_before(least), end, *found);
            }
        }
        found
    }

    /// The sum of two runs of one minute, unless they cancel.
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
            let (group, mut tally) = if order.is_le() { &left[0] } else { &right[0] }.clone();
            if order.is_eq() {
                tally.plus_equals(&right[0].1);
            }
            (left, right) = (&left[order.is_le().into()..], &right[order.is_ge().into()..]);
            if !tally.is_zero() {
                if block.len() == BLOCK_ENTRIES {
                    blocks.push(std::mem::replace(&mut block, Vec::with_capacity(BLOCK_ENTRIES)));
                }
                block.push((group, tally));
            }
        }
        block.shrink_to_fit();
        let is_empty = block.is_empty();
        blocks.push(block);
        (!is_empty).then(|| Self::of_blocks(blocks.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Kind;
    use crate::tally::{Group, Tally};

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
        for index in (0..200).chain([BLOCK_ENTRIES - 1, BLOCK_ENTRIES, BLOCK_ENTRIES + 1, expected.len() - 1])
        {
            assert_eq!(
                merged
                    .entries_from(Run::seek_all(std::slice::from_ref(&merged), &expected[index].0)[0])
                    .count(),
                expected.len() - index
            );
        }
        let full = [run(0..BLOCK_ENTRIES, 1), run(0..1, 1)];
        assert_eq!(Run::seek_all(&full, &ad(99_999)), [BLOCK_ENTRIES, 1]);
        assert_eq!(full[0].entries_from(BLOCK_ENTRIES).count(), 0);
        assert!(run(0..9, 1).merge(&run(0..9, -1)).is_none());
    }
}

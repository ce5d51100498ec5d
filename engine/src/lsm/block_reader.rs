//! Steps and seeks through the entries of one [block](super::block).

use std::ops::Range;

use super::block::{common_prefix, read_lengths};
use super::compression::Values;

/// A cursor over one block. It does not validate `bytes`, so the caller must have verified their checksum.
#[derive(Default)]
pub(super) struct BlockReader {
    pub(super) bytes: Vec<u8>,
    /// The values of a compressed block, which `bytes` then lack.
    pub(super) values: Option<Values>,
    /// The current key, which is empty until the first entry is read.
    pub(super) key: Vec<u8>,
    value: Range<usize>,
    /// The offset of the next entry.
    next: usize,
}

impl BlockReader {
    /// Moves to the first entry. Call this after loading a block.
    pub(super) fn rewind(&mut self) {
        (self.value, self.next) = (0..0, 0);
        if let Some((shared, _)) = self.uniform() {
            self.next = 2 + shared;
            self.key.clear();
            self.key.extend_from_slice(&self.bytes[2..self.next]);
        }
        self.step();
    }

    /// Moves to the next entry. At the end of the block, stays in place and returns `false`.
    #[inline]
    pub(super) fn step(&mut self) -> bool {
        if self.next == self.bytes.len() {
            return false;
        }
        let (shared, rest) = self.pass_entry();
        self.key.truncate(shared);
        self.key.extend_from_slice(&self.bytes[rest]);
        true
    }

    /// Advances to the first key that is at least `key`. The block must contain such a key.
    #[inline]
    pub(super) fn seek(&mut self, key: &[u8]) {
        let mut matched = common_prefix(&self.key, key);
        if self.key.get(matched) >= key.get(matched) {
            return;
        }
        if let Some((shared, width)) = self.uniform() {
            let mut count = (self.bytes.len() - self.next) / width;
            while count > 0 {
                let middle = self.next + count / 2 * width;
                let is_before = self.bytes[middle..middle + width] < key[shared..];
                (self.next, count) =
                    if is_before { (middle + width, (count - 1) / 2) } else { (self.next, count / 2) };
            }
            self.step();
            return;
        }
        // The keys that are passed are not assembled. Each is less than `key`, and shares `matched` bytes with it.
        loop {
            let (shared, rest) = self.pass_entry();
            if shared <= matched {
                let (rest, wanted) = (&self.bytes[rest], &key[shared..]);
                let common = if rest.first() == wanted.first() { common_prefix(rest, wanted) } else { 0 };
                if rest.get(common) >= wanted.get(common) {
                    self.key.clear();
                    self.key.extend_from_slice(&key[..shared]);
                    return self.key.extend_from_slice(rest);
                }
                matched = shared + common;
            }
        }
    }

    #[inline]
    pub(super) fn value(&self) -> &[u8] {
        &self.values.as_ref().map_or(&self.bytes[..], Values::bytes)[self.value.clone()]
    }

    /// For a uniform block, returns the length of the prefix that its keys share, and that of the rest of each.
    #[inline(always)]
    fn uniform(&self) -> Option<(usize, usize)> {
        (self.bytes[0] != 0).then(|| (self.bytes[1].into(), (self.bytes[0] - self.bytes[1]).into()))
    }

    /// Moves to the next entry's value. Returns how much its key shares with the one before, and where the rest lies.
    #[inline(always)]
    fn pass_entry(&mut self) -> (usize, Range<usize>) {
        let ([shared, more, length], at) = match self.uniform() {
            Some((shared, width)) => ([shared, width, 0], self.next),
            None => read_lengths(&self.bytes, self.next),
        };
        let (start, next) =
            if self.values.is_some() { (self.value.end, at + more) } else { (at + more, at + more + length) };
        (self.value, self.next) = (start..start + length, next);
        (shared, at..at + more)
    }
}

//! A block: a few KiB of sorted, prefix-compressed entries, and the unit in which an SSTable is read.
//!
//! An entry is three varints (the length of the prefix shared with the previous key, the length of the rest of the key,
//! and the length of the value), then the rest of the key, then the value.

use std::ops::Range;

#[derive(Default)]
pub(super) struct BlockWriter {
    pub(super) bytes: Vec<u8>,
    /// The last key that was written. It outlasts the block, so that key order is also checked across blocks.
    pub(super) key: Vec<u8>,
}

impl BlockWriter {
    /// Appends an entry. Panics unless `key` is greater than the previous key.
    #[inline]
    pub(super) fn put(&mut self, key: &[u8], value: &[u8]) {
        let common = self.key.iter().zip(key).take_while(|(a, b)| a == b).count();
        assert!(key.get(common) > self.key.get(common), "a layer's keys are out of order");
        let shared = if self.bytes.is_empty() { 0 } else { common };
        for mut number in [shared, key.len() - shared, value.len()] {
            while number >= 0x80 {
                self.bytes.push(number as u8 | 0x80);
                number >>= 7;
            }
            self.bytes.push(number as u8);
        }
        self.bytes.extend_from_slice(&key[shared..]);
        self.bytes.extend_from_slice(value);
        self.key.clear();
        self.key.extend_from_slice(key);
    }
}

/// A cursor over one block. It does not validate `bytes`, so the caller must have verified their checksum.
#[derive(Default)]
pub(super) struct BlockReader {
    pub(super) bytes: Vec<u8>,
    /// The current key, which is empty until the first entry is read.
    pub(super) key: Vec<u8>,
    value: Range<usize>,
}

impl BlockReader {
    /// Moves to the first entry. Call this after loading a block into `bytes`.
    pub(super) fn rewind(&mut self) {
        self.value = 0..0;
        self.step();
    }

    /// Moves to the next entry. At the end of the block, stays in place and returns `false`.
    #[inline]
    pub(super) fn step(&mut self) -> bool {
        let mut at = self.value.end;
        if at == self.bytes.len() {
            return false;
        }
        let [shared, more, length] = [(); 3].map(|()| {
            let (mut number, mut shift) = (0, 0);
            loop {
                let byte = self.bytes[at];
                (at, number, shift) = (at + 1, number | usize::from(byte & 0x7f) << shift, shift + 7);
                if byte < 0x80 {
                    return number;
                }
            }
        });
        self.key.truncate(shared);
        self.key.extend_from_slice(&self.bytes[at..at + more]);
        self.value = at + more..at + more + length;
        true
    }

    /// Advances to the first key that is at least `key`. The block must contain such a key.
    #[inline]
    pub(super) fn seek(&mut self, key: &[u8]) {
        while self.key.as_slice() < key && self.step() {}
    }

    #[inline]
    pub(super) fn value(&self) -> &[u8] {
        &self.bytes[self.value.clone()]
    }
}

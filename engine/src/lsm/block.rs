//! Sorted entries in a few KiB: the unit that a layer is read in.
//!
//! An entry is three varints (how much of the key before it shares, how much more key there is, and the
//! value's length), then the rest of its key, then its value.

use std::ops::Range;

#[derive(Default)]
pub(super) struct BlockWriter {
    pub(super) bytes: Vec<u8>,
    /// The last that was put.
    pub(super) key: Vec<u8>,
}

impl BlockWriter {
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

/// Reads bytes whose checksum has been checked.
#[derive(Default)]
pub(super) struct BlockReader {
    pub(super) bytes: Vec<u8>,
    /// Empty before the first entry.
    pub(super) key: Vec<u8>,
    value: Range<usize>,
}

impl BlockReader {
    /// Goes to the first entry of new bytes.
    pub(super) fn rewind(&mut self) {
        self.value = 0..0;
        self.step();
    }

    /// Goes to the next entry, if there is one.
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

    /// Goes to the first key that is not below this one, which the block has.
    #[inline]
    pub(super) fn seek(&mut self, key: &[u8]) {
        while self.key.as_slice() < key && self.step() {}
    }

    #[inline]
    pub(super) fn value(&self) -> &[u8] {
        &self.bytes[self.value.clone()]
    }
}

//! A block: a few KiB of sorted, prefix-compressed entries, and the unit in which an SSTable is read.
//!
//! An entry is three varints (the length of the prefix shared with the previous key, the length of the rest of the key,
//! and the length of the value), then the rest of the key, then the value.
//!
//! A block whose keys have one length and no values, as most of those of ids do, is **uniform** instead. It holds that
//! length, the length of the prefix that all keys share, that prefix, and the rest of each key. It is smaller, and allows
//! a binary search. Its first byte is never 0, as that of any other block is.

#[derive(Default)]
pub(super) struct BlockWriter {
    bytes: Vec<u8>,
    /// The last key that was written. It outlasts the block, so that key order is also checked across blocks.
    pub(super) key: Vec<u8>,
    /// The whole keys of the block, for as long as it can be uniform.
    uniform: Vec<u8>,
    pub(super) may_be_uniform: bool,
}

impl BlockWriter {
    /// Returns about how many bytes the block has.
    #[inline]
    pub(super) fn size_bytes(&self) -> usize {
        self.bytes.len() + self.uniform.len()
    }

    /// Passes the finished block to `write`, and starts the next.
    pub(super) fn end<T>(&mut self, write: impl FnOnce(&[u8]) -> T) -> T {
        if !self.uniform.is_empty() {
            let (width, shared) =
                (self.key.len(), common_prefix(&self.uniform, &self.key).min(self.key.len() - 1));
            self.bytes.extend([width as u8, shared as u8].iter().chain(&self.key[..shared]));
            self.uniform.chunks(width).for_each(|key| self.bytes.extend_from_slice(&key[shared..]));
        }
        let written = write(&self.bytes);
        self.bytes.clear();
        self.uniform.clear();
        written
    }

    /// Appends an entry. Panics unless `key` is greater than the previous key.
    #[inline]
    pub(super) fn put(&mut self, key: &[u8], value: &[u8]) {
        if self.may_be_uniform && self.bytes.is_empty() {
            if value.is_empty() && key.len() < 256 && (self.uniform.is_empty() || key.len() == self.key.len())
            {
                self.advance(key);
                return self.uniform.extend_from_slice(key);
            }
            if !self.uniform.is_empty() {
                let (keys, width) = (std::mem::take(&mut self.uniform), std::mem::take(&mut self.key).len());
                keys.chunks(width).for_each(|key| self.put_entry(key, &[]));
            }
        }
        self.put_entry(key, value);
    }

    /// Makes `key` the last key, and returns how many bytes it shares with the one before.
    #[inline(always)]
    fn advance(&mut self, key: &[u8]) -> usize {
        let common = common_prefix(&self.key, key);
        assert!(key.get(common) > self.key.get(common), "a layer's keys are out of order");
        self.key.clear();
        self.key.extend_from_slice(key);
        common
    }

    #[inline]
    fn put_entry(&mut self, key: &[u8], value: &[u8]) {
        let common = self.advance(key);
        let shared = if self.bytes.is_empty() { 0 } else { common };
        let lengths = [shared, key.len() - shared, value.len()];
        if key.len() | value.len() < 0x80 {
            self.bytes.extend_from_slice(&lengths.map(|length| length as u8));
        } else {
            for mut number in lengths {
                while number >= 0x80 {
                    self.bytes.push(number as u8 | 0x80);
                    number >>= 7;
                }
                self.bytes.push(number as u8);
            }
        }
        self.bytes.extend_from_slice(&key[shared..]);
        self.bytes.extend_from_slice(value);
    }
}

/// Returns the number of leading bytes that two keys share. It compares eight at a time.
#[inline]
pub(super) fn common_prefix(a: &[u8], b: &[u8]) -> usize {
    let mut at = 0;
    for (a, b) in a.as_chunks().0.iter().zip(b.as_chunks().0) {
        match u64::from_le_bytes(*a) ^ u64::from_le_bytes(*b) {
            0 => at += 8,
            bits => return at + bits.trailing_zeros() as usize / 8,
        }
    }
    at + a[at..].iter().zip(&b[at..]).take_while(|(a, b)| a == b).count()
}

/// Returns the three lengths of the entry at the offset `at`, and the offset after them.
#[inline]
pub(super) fn read_lengths(bytes: &[u8], mut at: usize) -> ([usize; 3], usize) {
    if let Some(&[a, b, c]) = bytes[at..].first_chunk()
        && a | b | c < 0x80
    {
        return ([a.into(), b.into(), c.into()], at + 3);
    }
    let mut lengths = [0; 3];
    for length in &mut lengths {
        let end = at + bytes[at..].iter().take_while(|&&byte| byte >= 0x80).count() + 1;
        *length = bytes[at..end].iter().rfold(0, |number, byte| number << 7 | usize::from(byte & 0x7f));
        at = end;
    }
    (lengths, at)
}

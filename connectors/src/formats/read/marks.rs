//! Finds the bytes of a chunk that may end a value, in one pass with vector instructions.
//!
//! The splitters of JSON and CSV then jump from one such byte to the next, and never read the bytes between them. The
//! instructions are chosen at run time. A portable loop gives the same result, and a test holds the two equal.

use std::sync::LazyLock;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, u8x64};

/// The bytes that one step of the pass takes.
const BLOCK_BYTES: usize = 64;

/// Returns whether the environment turns the vector instructions off.
pub(super) fn is_portable_asked() -> bool {
    static IS_ASKED: LazyLock<bool> =
        LazyLock::new(|| std::env::var_os("CLICKTALLY_PORTABLE").is_some_and(|it| it == "1"));
    *IS_ASKED
}

/// A bit for each byte of a text, which is set for a quote, a control character, and one more byte of the format's own.
/// Every offset past the end of the text counts as marked.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Marks {
    pub(super) special: u8,
    bits: Vec<u8>,
}

impl Marks {
    pub(super) fn new(text: &[u8], special: u8, is_portable: bool) -> Self {
        let (blocks, rest) = text.as_chunks();
        // The padding is a control character, and the last word lets a search read eight bytes from any offset.
        let mut last = [0; BLOCK_BYTES];
        last[..rest.len()].copy_from_slice(rest);
        let mut words = vec![[0xff; 8]; blocks.len() + 2];
        words[blocks.len()] = portable(&last, special);
        if is_portable {
            words.iter_mut().zip(blocks).for_each(|(word, block)| *word = portable(block, special));
        } else {
            dispatch!(Level::new(), simd => vector(simd, blocks, special, &mut words));
        }
        Self { special, bits: words.into_flattened() }
    }

    /// Returns the marks of the row that starts at offset `start`.
    #[inline]
    pub(super) fn of_row(&self, start: usize) -> RowMarks<'_> {
        RowMarks { bits: &self.bits, start }
    }
}

/// The marks of one row, by offsets in that row.
#[derive(Clone, Copy)]
pub(super) struct RowMarks<'a> {
    bits: &'a [u8],
    start: usize,
}

impl RowMarks<'_> {
    /// Returns the first marked offset from `from` on, which may lie past the row. `from` may not lie past the row's end.
    #[inline(always)]
    pub(super) fn next(self, from: usize) -> usize {
        let mut at = self.start.wrapping_add(from);
        loop {
            let bytes = self.bits[at / 8..].first_chunk().expect("the last word has every bit set");
            match u64::from_le_bytes(*bytes) >> (at % 8) {
                // The shift leaves at least 57 bits.
                0 => at = at.wrapping_add(56),
                word => return at.wrapping_add(word.trailing_zeros() as usize).wrapping_sub(self.start),
            }
        }
    }
}

fn portable(block: &[u8; BLOCK_BYTES], special: u8) -> [u8; 8] {
    let is_marked = |byte: u8| byte == b'"' || byte == special || byte < b' ';
    block.iter().rfold(0, |bits, &byte| bits << 1 | u64::from(is_marked(byte))).to_le_bytes()
}

#[inline(always)]
fn vector<S: Simd>(simd: S, blocks: &[[u8; BLOCK_BYTES]], special: u8, words: &mut [[u8; 8]]) {
    for (word, block) in words.iter_mut().zip(blocks) {
        let bytes = u8x64::from_slice(simd, block);
        *word =
            (bytes.simd_eq(b'"') | bytes.simd_eq(special) | bytes.simd_lt(b' ')).to_bitmask().to_le_bytes();
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::Xoshiro256PlusPlus;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn both_passes_find_what_a_search_finds() {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(3);
        for length in 0..400 {
            let share = [1.0, 0.05][length % 2];
            let text = Vec::from_iter(
                (0..length).map(|_| if random.random_bool(share) { random.random() } else { b'a' }),
            );
            let (special, start) = (random.random(), random.random_range(0..=length));
            let marks = Marks::new(&text, special, false);
            assert_eq!(marks, Marks::new(&text, special, true));
            for from in 0..=length - start {
                let plain =
                    text[start + from..].iter().take_while(|&&it| it != b'"' && it != special && it >= 0x20);
                assert_eq!(marks.of_row(start).next(from), from + plain.count());
            }
        }
    }
}

//! A short tuple of strings that is fast to sort, hash and clone. It holds the dimension values of a count or a row.

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::bytes::{first_nul, utf8};

const INLINE_BYTES: usize = 24;

/// A tuple of strings without NULs, ordered bytewise, one string after another. Strings past the end count as empty.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Labels {
    /// The first bytes of the strings joined by NUL, padded with NUL. These bytes decide most comparisons.
    head: [u8; INLINE_BYTES],
    /// All of the joined bytes, if they do not fit in `head`.
    whole: Option<Arc<Vec<u8>>>,
}

impl Labels {
    /// Builds labels from strings, which must not contain NUL.
    pub fn new<'a>(texts: impl IntoIterator<Item = &'a str>) -> Self {
        Self::join(texts.into_iter().map(str::as_bytes), &mut Vec::new())
    }

    /// Iterates over the strings, followed by an endless run of empty ones.
    pub fn texts(&self) -> impl Iterator<Item = &str> {
        utf8(self.bytes()).split('\0').chain(std::iter::repeat(""))
    }

    /// Iterates over the names and values of the extra dimensions, which follow the six built-in values in the labels
    /// of a count.
    pub fn extras(&self) -> impl Iterator<Item = (&str, &str)> {
        let mut texts = self.texts().skip(6);
        std::iter::from_fn(move || texts.next().filter(|name| !name.is_empty()).zip(texts.next()))
    }

    /// Returns the first string.
    pub fn first(&self) -> &str {
        utf8(self.first_bytes())
    }

    /// Iterates like [`Self::texts`], but yields bytes and so avoids the cost of validating UTF-8.
    #[inline]
    pub fn parts(&self) -> impl Iterator<Item = &[u8]> + Clone {
        self.bytes().split(|&byte| byte == 0).chain(std::iter::repeat(&[][..]))
    }

    #[inline]
    pub(crate) fn join<'a>(parts: impl IntoIterator<Item = &'a [u8]>, scratch: &mut Vec<u8>) -> Self {
        scratch.clear();
        for part in parts {
            scratch.extend_from_slice(part);
            scratch.push(0);
        }
        Self::from_joined(scratch)
    }

    /// Builds labels from NUL-separated strings. Trailing NULs are insignificant, so equal tuples give equal labels.
    #[inline]
    pub(crate) fn from_joined(mut bytes: &[u8]) -> Self {
        while let [front @ .., 0] = bytes
            && bytes.len() > INLINE_BYTES
        {
            bytes = front;
        }
        let inline = bytes.len().min(INLINE_BYTES);
        let mut head = [0; INLINE_BYTES];
        head[..inline].copy_from_slice(&bytes[..inline]);
        Self { head, whole: (bytes.len() > INLINE_BYTES).then(|| Arc::new(bytes.to_vec())) }
    }

    /// Builds labels from the NUL-terminated strings at the start of `bytes` whose bit is set in `wanted`. Each other
    /// string is left empty or, without `keeps_places`, left out.
    ///
    /// This works on whole words, in registers. It returns `None` if a string has 16 bytes or more, if it starts in the
    /// last 15 bytes, or if the labels would not be inline.
    #[inline(always)]
    pub(crate) fn pick_short(mut bytes: &[u8], mut wanted: u8, keeps_places: bool) -> Option<Self> {
        let (mut low, mut high, mut bits) = (0u128, 0u128, 0u32);
        while wanted != 0 {
            let word: &[u8; 16] = bytes.first_chunk()?;
            let length = if word[0] == 0 { 0 } else { first_nul(*word)? };
            if wanted & 1 != 0 && length > 0 {
                let text = u128::from_le_bytes(*word) & !(u128::MAX << (length * 8));
                low |= text.unbounded_shl(bits);
                high |= if bits < 128 { text.unbounded_shr(128 - bits) } else { text << (bits - 128) };
                bits += length as u32 * 8;
                (bits <= INLINE_BYTES as u32 * 8).then_some(())?;
            }
            bits += 8 * u32::from(keeps_places || wanted & 1 != 0);
            (bytes, wanted) = (&bytes[length + 1..], wanted >> 1);
        }
        let mut head = [0; INLINE_BYTES];
        head[..16].copy_from_slice(&low.to_le_bytes());
        head[16..].copy_from_slice(&(high as u64).to_le_bytes());
        Some(Self { head, whole: None })
    }

    /// Returns the strings whose bit is set in `wanted`, or `None` where [`Self::pick_short`] would.
    #[inline(always)]
    pub(crate) fn pick(&self, wanted: u8) -> Option<Self> {
        let mut padded = [0; INLINE_BYTES + 24];
        padded[..INLINE_BYTES].copy_from_slice(&self.head);
        Self::pick_short(self.whole.as_ref().map_or(&padded[..], |whole| whole), wanted, false)
    }

    #[inline]
    pub(crate) fn first_bytes(&self) -> &[u8] {
        first_nul(self.prefix().to_be_bytes())
            .map_or_else(|| self.parts().next().unwrap_or_default(), |end| &self.head[..end])
    }

    #[inline]
    fn bytes(&self) -> &[u8] {
        self.whole.as_ref().map_or(&self.head[..], |whole| whole)
    }

    /// Appends all the strings to `out`, and at least `count`, each ending in NUL.
    #[inline]
    pub(crate) fn put_terminated(&self, count: usize, out: &mut Vec<u8>) {
        let bytes = self.bytes();
        let bytes = &bytes[..bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)];
        let ends = bytes.iter().filter(|&&byte| byte == 0).take(count).count();
        out.extend_from_slice(bytes);
        out.resize(out.len() + count.saturating_sub(ends).max(1), 0);
    }

    /// Returns an estimate of the heap memory that the labels use, in bytes.
    #[inline]
    pub(crate) fn heap_bytes(&self) -> usize {
        self.whole.as_ref().map_or(0, |whole| 56 + whole.len())
    }

    /// Returns whether the first string equals that of `other`, which must have only one string.
    #[inline]
    pub(crate) fn has_first(&self, other: &Self) -> bool {
        // This is the length in bits of `other`'s string and its NUL. If they fit in the prefix, the prefixes decide.
        match 128 - other.prefix().trailing_zeros() / 8 * 8 + 8 {
            bits @ ..=128 => (self.prefix() ^ other.prefix()).leading_zeros() >= bits,
            _ => self.first_bytes() == other.first_bytes(),
        }
    }

    /// Returns the first 16 bytes as a number. Labels whose prefixes differ sort as their prefixes do.
    #[inline]
    pub(crate) fn prefix(&self) -> u128 {
        self.words().0
    }

    #[inline]
    fn words(&self) -> (u128, u64) {
        let mut reader = super::packing::Reader(&self.head);
        (u128::from_be_bytes(reader.array()), u64::from_be_bytes(reader.array()))
    }
}

impl Ord for Labels {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        match (self.prefix(), other.prefix()) {
            (ours, theirs) if ours != theirs => {
                if ours < theirs {
                    Ordering::Less
                } else {
                    Ordering::Greater
                }
            }
            _ => (self.words().1, &self.whole).cmp(&(other.words().1, &other.whole)),
        }
    }
}

impl PartialOrd for Labels {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Hash for Labels {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        match &self.whole {
            None => self.words().hash(state),
            Some(whole) => state.write(whole),
        }
    }
}

impl std::fmt::Debug for Labels {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(utf8(self.bytes()).trim_end_matches('\0').split('\0')).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_sort_as_tuples_whether_inline_or_not() {
        let long = "a".repeat(25);
        let texts = [
            "",
            "a",
            "a\u{1}",
            "b",
            "é",
            &long[..15],
            &long[..16],
            &long[..22],
            &long[..23],
            &long[..24],
            &long,
        ];
        let tuples: Vec<[&str; 2]> = texts.iter().flat_map(|&a| texts.map(|b| [a, b])).collect();
        for tuple in &tuples {
            let joined = format!("{}\0left out\0{}\0{}", tuple[0], tuple[1], "x".repeat(16));
            for (keeps_places, expected) in [(true, vec![tuple[0], "", tuple[1]]), (false, tuple.to_vec())] {
                let is_short = tuple.iter().all(|it| it.len() < 16)
                    && expected.join(",").trim_end_matches(',').len() <= 24;
                assert_eq!(
                    Labels::pick_short(joined.as_bytes(), 0b101, keeps_places),
                    is_short.then(|| Labels::new(expected))
                );
            }
            assert_eq!(Labels::new(*tuple).texts().take(2).collect::<Vec<_>>(), tuple);
            for other in &tuples {
                assert_eq!(Labels::new(*tuple).has_first(&Labels::new([other[0]])), tuple[0] == other[0]);
                assert_eq!(Labels::new(*tuple).cmp(&Labels::new(*other)), tuple.cmp(other));
            }
        }
    }
}

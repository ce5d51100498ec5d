//! Splits a JSON row into cells.
//!
//! Nearly every row is a flat object without escapes, with the same keys as the row before. [`plain`] reads such rows
//! several times faster than a general parser can. [`full`] reads all others with serde_json.

use std::borrow::Cow;

use clicktally_dataflow::Rejection;

use super::error::Fault;
use super::field::Field;
use super::json_text::{INFINITY, Members, Nesting, repaired};
use super::layout::{Layout, Slots, clean};
use super::paths::children;
use super::row::{MAX_DEPTH, check_utf8};

/// The maximum number of distinct keys that the fast path caches.
const MAX_KEYS: usize = 256;

/// A cache of the keys seen so far, which saves the fast path from looking up each key's slot in every row.
#[derive(Default)]
pub(super) struct Keys {
    /// For each key: its raw bytes from the opening quote through the colon, its slot, and that slot as a bit mask.
    known: Vec<(Box<[u8]>, Option<usize>, Slots)>,
    pub(super) present: Slots,
}

impl Keys {
    /// Returns the index in `known` of the key that `text` starts with, adding the key if it is new. Returns `None` if
    /// `text` does not start with a key without escapes, or if the key is new and the cache is full.
    #[cold]
    fn find(&mut self, text: &str, layout: &Layout<'_>) -> Option<usize> {
        let bytes = text.as_bytes();
        if let Some(index) = self.known.iter().position(|(key, ..)| bytes.starts_with(key)) {
            return Some(index);
        }
        let end = (bytes.first() == Some(&b'"')).then(|| string_end(bytes, 1))??;
        let colon = skip_spaces(bytes, end + 1);
        (bytes.get(colon) == Some(&b':') && self.known.len() < MAX_KEYS).then(|| {
            let slot = layout.slot(&text[1..end]);
            self.known.push((bytes[..=colon].into(), slot, slot.map_or(0, |slot| 1 << slot)));
            self.known.len() - 1
        })
    }
}

/// Fills `cells` from a flat object without escapes. `None` means only that this fast path cannot read
/// the row, which may still be valid.
#[inline]
pub(super) fn plain<'t>(
    text: &'t str,
    layout: &Layout<'_>,
    keys: &mut Keys,
    cells: &mut [&'t str],
) -> Option<()> {
    let bytes = text.as_bytes();
    let mut at = skip_spaces(bytes, 0);
    let (mut separator, mut index, mut present) = (b'{', 0, 0);
    while *bytes.get(at)? == separator {
        at = skip_spaces(bytes, at + 1);
        if !keys.known.get(index).is_some_and(|(key, ..)| starts_with(&bytes[at..], key)) {
            index = keys.find(text.get(at..)?, layout)?;
        }
        let (key, slot, bit) = &keys.known[index];
        at = skip_spaces(bytes, at + key.len());
        let (value, end) = match bytes.get(at)? {
            b'"' => string_end(bytes, at + 1).map(|end| (at + 1..end, end + 1))?,
            _ => scalar_end(bytes, at).map(|end| (at..end, end))?,
        };
        if let Some(slot) = *slot {
            if present & bit != 0 {
                return None;
            }
            present |= bit;
            cells[slot] = clean(text.get(value)?);
        }
        (at, separator, index) = (skip_spaces(bytes, end), b',', index + 1);
    }
    (separator == b',' && bytes[at] == b'}' && skip_spaces(bytes, at + 1) == bytes.len())
        .then(|| keys.present |= present)
}

/// Returns whether `bytes` starts with `key`, avoiding a call to `memcmp` for keys of the usual lengths.
#[inline]
fn starts_with(bytes: &[u8], key: &[u8]) -> bool {
    fn same_ends<const N: usize>(a: &[u8], b: &[u8]) -> bool {
        a.first_chunk::<N>() == b.first_chunk() && a.last_chunk::<N>() == b.last_chunk()
    }
    bytes.get(..key.len()).is_some_and(|start| match key.len() {
        4..8 => same_ends::<4>(start, key),
        8..=16 => same_ends::<8>(start, key),
        _ => start == key,
    })
}

#[inline]
fn skip_spaces(bytes: &[u8], mut at: usize) -> usize {
    while bytes.get(at) == Some(&b' ') {
        at += 1;
    }
    at
}

/// Returns the offset of the closing quote of the string whose content starts at `at`. Returns `None` if the string is
/// not closed, or has an escape or a control character.
#[inline]
fn string_end(bytes: &[u8], mut at: usize) -> Option<usize> {
    const ONES: u64 = u64::from_ne_bytes([1; 8]);
    // Sets the top bit of the first byte that is below `limit`, and of no byte before it.
    let below = |word: u64, limit: u64| word.wrapping_sub(ONES * limit) & !word & ONES << 7;
    while let Some(word) = bytes.get(at..)?.first_chunk().map(|word| u64::from_le_bytes(*word)) {
        let special = below(word ^ (ONES * u64::from(b'"')), 1)
            | below(word ^ (ONES * u64::from(b'\\')), 1)
            | below(word, 0x20);
        at += special.trailing_zeros() as usize / 8;
        if special != 0 {
            return (bytes[at] == b'"').then_some(at);
        }
    }
    at += bytes[at..].iter().position(|byte| matches!(byte, b'"' | b'\\' | ..0x20))?;
    (bytes[at] == b'"').then_some(at)
}

/// Returns the offset just past the `true`, `false`, `null` or number at `start`. An exponent is not consumed.
#[inline]
fn scalar_end(bytes: &[u8], start: usize) -> Option<usize> {
    let digits_end =
        |from: usize| from + bytes[from..].iter().take_while(|byte| byte.is_ascii_digit()).count();
    let first = start + usize::from(bytes[start] == b'-');
    let end = digits_end(first);
    match end - first {
        0 => ["null", "true", "false"]
            .iter()
            .find(|word| bytes[start..].starts_with(word.as_bytes()))
            .map(|word| start + word.len()),
        2.. if bytes[first] == b'0' => None,
        _ if bytes.get(end) == Some(&b'.') => Some(digits_end(end + 1)).filter(|&last| last > end + 1),
        _ => Some(end),
    }
}

/// Parses any row with serde_json and returns its cells by slot. This is the slow path for rows that
/// [`plain`] declines.
pub(super) fn full<'t>(
    text: &'t str,
    layout: &Layout<'_>,
    keys: &mut Keys,
) -> Result<Vec<Cow<'t, str>>, Fault> {
    // A Kafka message may start with a byte-order mark.
    let text = text.trim_start_matches('\u{feff}');
    let mut nesting = Nesting::default();
    nesting.end(text.as_bytes());
    if nesting.deepest > MAX_DEPTH {
        return Err(Fault::new(
            Rejection::TooLarge,
            format!("the row nests deeper than the limit of {MAX_DEPTH}"),
        ));
    }
    members(text, "", layout, keys)
}

/// Returns the wanted members of an object by slot, with `prefix` before each name.
pub(super) fn members<'t>(
    text: &'t str,
    prefix: &str,
    layout: &Layout<'_>,
    keys: &mut Keys,
) -> Result<Vec<Cow<'t, str>>, Fault> {
    let mut cells = vec![None; layout.slots()];
    let Err(fault) = gather(text, prefix, layout, keys, &mut cells) else {
        return Ok(cells.into_iter().map(Option::unwrap_or_default).collect());
    };
    let repaired = repaired(text).ok_or(fault)?;
    let mut cells = vec![None; layout.slots()];
    gather(&repaired.text, prefix, layout, keys, &mut cells)?;
    let cells: Vec<_> = cells.iter().map(|cell| cell.as_deref().unwrap_or_default()).collect();
    if let Some(slot) = (0..cells.len())
        .find(|&slot| cells[slot].trim_start_matches('-') == INFINITY && !layout.takes_any_text(slot))
    {
        return Err(Fault::new(Rejection::BadField, format!("{} is infinite", layout.name(slot))));
    }
    if repaired.is_lossy && check_utf8(&cells, layout).is_err() {
        return Err(Fault::new(
            Rejection::Malformed,
            "a field has half of a character, as an escape like \\ud83d alone is",
        ));
    }
    Ok(cells.into_iter().map(|cell| cell.to_owned().into()).collect())
}

/// Stores the wanted members of `object` in `cells`, recursing into nested objects that hold a wanted column. `prefix`
/// is the dotted path to `object`.
fn gather<'t>(
    object: &'t str,
    prefix: &str,
    layout: &Layout<'_>,
    keys: &mut Keys,
    cells: &mut [Option<Cow<'t, str>>],
) -> Result<(), Fault> {
    let malformed = |error: serde_json::Error| {
        let cause = error.to_string().replace("at line 1 column", "at column");
        Fault::new(
            Rejection::Malformed,
            format!("not a JSON object: {}", &cause[..cause.floor_char_boundary(200)]),
        )
    };
    let mut nested = None;
    for (key, value) in serde_json::from_str::<Members<'_>>(object).map_err(malformed)?.0 {
        let (path, value) = (format!("{prefix}{key}"), value.get());
        if value.starts_with('{') && layout.reaches_into(&path) {
            gather(value, &format!("{path}."), layout, keys, cells)?;
            continue;
        }
        let Some(slot) = layout.slot(&path) else { continue };
        // A dotted path is followed into a list later, as it is into JSON that is held as text.
        if value.starts_with('[') && layout.reaches_into(&path) {
            cells[slot] = Some(Cow::Borrowed(value));
            continue;
        }
        if layout.optional & 1 << slot != 0 && (value.starts_with(['{', '[']) || cells[slot].is_some()) {
            continue;
        }
        keys.present |= 1 << slot;
        let cell = match value.as_bytes()[0] {
            b'[' if slot == Field::IdParts as usize => {
                let parts = serde_json::from_str::<Vec<String>>(value)
                    .ok()
                    .filter(|parts| !parts.concat().contains('\0'));
                Cow::Owned(
                    parts
                        .ok_or_else(|| {
                            Fault::value(Rejection::BadField, &path, value, "is not a list of texts")
                        })?
                        .join("\0"),
                )
            }
            b'{' | b'[' => {
                let cause = layout.not_a_value(slot, value);
                // The other members are still read, so that the file is not taken to lack them.
                nested.get_or_insert(Fault::value(Rejection::BadField, &path, value, cause));
                continue;
            }
            b'"' => match serde_json::from_str(value) {
                Err(_) if layout.optional & 1 << slot != 0 && !layout.reaches_into(&path) => continue,
                text => Cow::Owned(text.map_err(malformed)?),
            },
            _ => Cow::Borrowed(value),
        };
        if cells[slot].as_ref().is_some_and(|earlier| *earlier != cell) {
            return Err(Fault::given_twice(layout.name(slot)));
        }
        cells[slot] = Some(cell);
    }
    nested.map_or(Ok(()), Err)
}

/// Returns the keys of a row, with the keys of nested objects, and of the first object in a list, as dotted paths.
pub(super) fn columns(row: &[u8]) -> Option<Vec<String>> {
    let row = std::str::from_utf8(row).ok().filter(|row| row.trim_start().starts_with('{'))?;
    let names = children(row).into_iter().flat_map(|(mut key, mut value)| {
        if let Some((_, first)) =
            value.starts_with('[').then(|| children(&value).into_iter().next()).flatten()
        {
            (key, value) = (key + ".0", first);
        }
        match value.starts_with('{') {
            true => children(&value).iter().map(|(name, _)| format!("{key}.{name}")).collect(),
            false => vec![key],
        }
    });
    Some(names.collect::<Vec<_>>()).filter(|names| !names.is_empty())
}

#[cfg(test)]
mod tests {
    use rand::rngs::Xoshiro256PlusPlus;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::formats::read::flags::ReadingFlags;

    #[test]
    fn the_fast_path_agrees_with_serde_json_on_mutated_rows() {
        let reading = ReadingFlags::default().parse().unwrap();
        let layout = Layout::new(&reading, false);
        let row = r#"{"click_id":"c-1 é", "Ad ID" : 10,"ts":1780000000.5,"x":true,"ip":null,"price":-0.25,"device":""}"#;
        let alphabet: Vec<char> = "{}[]\":,\\ .-0e1tn\t\u{1}é".chars().collect();
        let (mut random, mut keys, mut taken) = (Xoshiro256PlusPlus::seed_from_u64(7), Keys::default(), 0);
        for round in 0..30_000 {
            let mut text: Vec<char> = row.chars().collect();
            for _ in 0..random.random_range(0..3) {
                let at = random.random_range(0..text.len());
                let inserted =
                    random.random_bool(0.7).then(|| alphabet[random.random_range(0..alphabet.len())]);
                text.splice(at..at + random.random_range(0..2), inserted);
            }
            let text: String = text.into_iter().collect();
            if round % 100 == 0 {
                keys = Keys::default();
            }
            let mut cells = vec![""; layout.slots()];
            if plain(&text, &layout, &mut keys, &mut cells).is_some() {
                let expected =
                    full(&text, &layout, &mut keys).unwrap_or_else(|fault| panic!("{text}: {fault:?}"));
                assert_eq!(cells, expected.iter().map(|cell| clean(cell)).collect::<Vec<_>>(), "{text}");
                taken += 1;
            }
        }
        assert!(taken > 10_000, "the fast path took only {taken} rows");
    }
}

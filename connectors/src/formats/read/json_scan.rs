//! The fast path that splits a JSON row into cells, whether the row is flat or nested, and with or without escapes.
//!
//! Rows of one file nearly always have the same keys in the same order. The scanner therefore first tries the
//! [shape](super::json_shape) of an earlier row. For other rows it remembers which key followed which, and checks its guess
//! with one comparison. It declines whatever is invalid or unusual, such as a member
//! that is given twice, and leaves that row to [`json::full`](super::json::full), which defines what a row means.

use super::json_shape::{Shape, Value};
use super::json_tokens::{Literal, MAX_DEPTH, scalar_end, skip_whitespace, string_end, value_end};
use super::layout::{Layout, Slots, clean};
use super::marks::RowMarks;

/// The most keys that a scanner remembers.
const MAX_KEYS: usize = 256;
/// The most shapes that a scanner tries one after another. Making a shape costs as much as scanning several rows.
const MAX_SHAPES: usize = 8;

/// A key of an object, as it is spelled in the file.
struct Key {
    /// The text from the `{` or `,` before the key through the colon and the whitespace after it.
    text: Literal,
    /// The index of the key whose value is the object that has this key.
    parent: usize,
    /// The index of the key that followed this one the last time, at any depth.
    next: usize,
    /// The key's dotted path, with a dot at the end.
    prefix: String,
    slot: Option<usize>,
    /// The slot as a set, which is empty if the key is not wanted.
    bit: Slots,
    /// Whether a wanted column lies inside the key's value.
    is_entered: bool,
}

/// A scanner of the rows of one chunk.
pub(super) struct Scanner {
    /// The keys seen so far. The first one stands for the row itself.
    keys: Vec<Key>,
    shape: Option<Shape>,
    /// The number of shapes that have been made.
    shapes: usize,
    /// The values of the latest row that did not have the shape.
    values: Vec<Value>,
    /// The slots that hold a cell of the latest row.
    filled: Slots,
    /// The slots for which any row had a member.
    pub(super) present: Slots,
    /// The cells of the latest row that had escapes, decoded. They replace the cells of the same slots.
    pub(super) unescaped: Vec<(usize, String)>,
}

impl Default for Scanner {
    fn default() -> Self {
        let (text, prefix) = (Literal::new(b"\0"), String::new());
        let root = Key { text, parent: usize::MAX, next: 0, prefix, slot: None, bit: 0, is_entered: true };
        Self {
            keys: vec![root],
            shape: None,
            shapes: 0,
            values: Vec::new(),
            filled: 0,
            present: 0,
            unescaped: Vec::new(),
        }
    }
}

impl Scanner {
    /// Fills `cells`, which must be empty or as the last call left them. `marks` must mark backslashes. `None` means
    /// only that the scanner cannot read the row, which may still be valid.
    #[inline]
    pub(super) fn scan<'t>(
        &mut self,
        text: &'t str,
        marks: RowMarks<'_>,
        layout: &Layout<'_>,
        cells: &mut [&'t str],
    ) -> Option<()> {
        let mut stale = std::mem::take(&mut self.filled);
        self.unescaped.clear();
        let outcome = match &self.shape {
            Some(shape) if shape.split(text, marks, cells).is_some() => Some(shape.slots),
            shape => {
                stale |= shape.as_ref().map_or(0, |shape| shape.slots);
                self.members(text, marks, layout, cells)
            }
        };
        // A declined row may have left a cell in any slot.
        self.filled = outcome.unwrap_or(Slots::MAX >> (Slots::BITS as usize - cells.len()));
        stale &= !self.filled;
        while stale != 0 {
            cells[stale.trailing_zeros() as usize] = "";
            stale &= stale - 1;
        }
        outcome.map(drop)
    }

    /// Stores the wanted members of a row in `cells`, and returns their slots.
    #[inline(never)]
    fn members<'t>(
        &mut self,
        text: &'t str,
        marks: RowMarks<'_>,
        layout: &Layout<'_>,
        cells: &mut [&'t str],
    ) -> Option<Slots> {
        let (bytes, mut filled, mut lists) = (text.as_bytes(), 0, 0);
        let (mut at, mut object, mut depth, mut index) = (skip_whitespace(bytes, 0), 0, 1, 0);
        let mut separator = b'{';
        self.values.clear();
        loop {
            if *bytes.get(at)? != separator {
                at = skip_whitespace(bytes, at);
                match *bytes.get(at)? {
                    b'}' if separator == b',' && depth == 1 => break,
                    b'}' if separator == b',' => {
                        (at, object, depth) = (at + 1, self.keys[object].parent, depth - 1)
                    }
                    byte if byte == separator => {}
                    _ => return None,
                }
                continue;
            }
            let guess = self.keys[index].next;
            let is_right = self.keys[guess].parent == object && self.keys[guess].text.starts(&bytes[at..]);
            index = if is_right { guess } else { self.learn(index, object, text.get(at..)?, layout)? };
            let key = &self.keys[index];
            (at, separator) = (at + key.text.len(), b',');
            if *bytes.get(at)? <= b' ' {
                at = skip_whitespace(bytes, at);
            }
            let start = at;
            let value = match *bytes.get(at)? {
                b'"' => {
                    let end = marks.next(at + 1);
                    at = if *bytes.get(end)? == b'"' { end + 1 } else { string_end(bytes, end, marks)? };
                    if let Some(slot) = key.slot.filter(|_| at != end + 1) {
                        self.unescaped.push((slot, serde_json::from_str(text.get(start..at)?).ok()?));
                    }
                    start + 1..at - 1
                }
                b'{' if key.is_entered && depth < MAX_DEPTH => {
                    match bytes.get(at + 1) {
                        Some(b'}') => at += 2,
                        _ => (object, depth, separator) = (index, depth + 1, b'{'),
                    }
                    continue;
                }
                bracket @ (b'{' | b'[') => {
                    at = value_end(bytes, at, marks, depth)?;
                    if key.bit & !layout.optional == 0 && !key.is_entered {
                        self.values.push(Value { range: start..at, slot: None, depth });
                        continue;
                    }
                    // A dotted path is followed into a list later.
                    lists |= (bracket == b'[' && key.is_entered).then_some(key.bit)?;
                    start..at
                }
                _ => {
                    at = scalar_end(bytes, at)?;
                    start..at
                }
            };
            self.values.push(Value { range: start..at, slot: key.slot, depth });
            if let Some(slot) = key.slot {
                if filled & key.bit != 0 {
                    return None;
                }
                filled |= key.bit;
                cells[slot] = clean(text.get(value)?);
            }
        }
        (skip_whitespace(bytes, at + 1) == bytes.len()).then(|| self.present |= filled & !lists)?;
        if self.shapes < MAX_SHAPES {
            (self.shape, self.shapes) = (Some(Shape::of(bytes, &self.values, filled)), self.shapes + 1);
        }
        Some(filled)
    }

    /// Returns the index of the key of `object` that `text` starts with, and notes that it follows the key `before`.
    /// Returns `None` if the key has an escape, or if it is new and there is no room for it.
    #[cold]
    fn learn(&mut self, before: usize, object: usize, text: &str, layout: &Layout<'_>) -> Option<usize> {
        let known = self.keys.iter().position(|key| key.parent == object && key.text.starts(text.as_bytes()));
        let index = known.unwrap_or(self.keys.len());
        if known.is_none() {
            let key =
                (index < MAX_KEYS).then(|| Key::parse(text, object, &self.keys[object].prefix, layout))??;
            self.keys.push(key);
        }
        self.keys[before].next = index;
        Some(index)
    }
}

impl Key {
    /// Reads the key that follows the first byte of `text`, in an object whose members have this `prefix`.
    fn parse(text: &str, parent: usize, prefix: &str, layout: &Layout<'_>) -> Option<Self> {
        let (bytes, start) = (text.as_bytes(), skip_whitespace(text.as_bytes(), 1));
        let (name, _) = text[start..].strip_prefix('"')?.split_once('"')?;
        let colon = skip_whitespace(bytes, start + name.len() + 2);
        if bytes.get(colon) != Some(&b':') || name.bytes().any(|byte| byte == b'\\' || byte < b' ') {
            return None;
        }
        let (text, path) = (&bytes[..skip_whitespace(bytes, colon + 1)], format!("{prefix}{name}"));

        let (slot, is_entered) = (layout.slot(&path), layout.reaches_into(&path));
        let bit = slot.map_or(0, |slot| 1 << slot);
        Some(Self { text: Literal::new(text), parent, next: 0, prefix: path + ".", slot, bit, is_entered })
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::Xoshiro256PlusPlus;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::formats::read::flags::ReadingFlags;
    use crate::formats::read::json::full;
    use crate::formats::read::marks::Marks;

    #[test]
    fn the_scanner_agrees_with_serde_json_on_mutated_rows() {
        let map =
            ["country=geo.country", "device=geo.os.name", "campaign_id=ads.0.id"].map(String::from).into();
        let reading = ReadingFlags { map, ..ReadingFlags::default() }.parse().unwrap();
        let layout = Layout::new(&reading, false);
        let rows = [
            r#"{"click_id":"c-1 é", "Ad ID" : 10,"ts":1780000000.5,"x":true,"ip":null,"price":-0.25e1,"user_id":""}"#,
            r#"{"geo":{"os":{"name":"i\u00d6S"},"ts":1,"country":"DE"},"ts":2,"ads":[{"id":3}],"event":{"a":[1,{}]}}"#,
            r#"{"url":"\/a\\\"\ud83d","user_agent":" a\/b\n","a_key_of_over_sixteen_bytes":[[],"\t",1E5],"geo":{}}"#,
            "{\n\t\"geo\": { \"country\": \"FR\" },\r\n\t\"geo.os\": {\"name\": 0}, \"ts\": 1, \"ip\": \"x\"\n}",
        ];
        let alphabet: Vec<char> = "{}[]\":,\\ .-0e1tnu\t\u{1}é".chars().collect();
        let mut random = Xoshiro256PlusPlus::seed_from_u64(7);
        let mut mutated = || {
            let mut text: Vec<char> = rows[random.random_range(0..rows.len())].chars().collect();
            for _ in 0..random.random_range(0..3) {
                let at = random.random_range(0..text.len());
                let inserted =
                    random.random_bool(0.7).then(|| alphabet[random.random_range(0..alphabet.len())]);
                text.splice(at..at + random.random_range(0..2), inserted);
            }
            String::from_iter(text)
        };
        let mut taken = 0;
        for _ in 0..300 {
            let texts = Vec::from_iter(rows.map(String::from).into_iter().chain((0..100).map(|_| mutated())));
            let (marks, mut start) = (Marks::new(texts.concat().as_bytes(), b'\\', false), 0);
            let (mut scanner, mut cells, mut present) = (Scanner::default(), vec![""; layout.slots()], 0);
            for text in &texts {
                if scanner.scan(text, marks.of_row(start), &layout, &mut cells).is_some() {
                    let expected =
                        full(text, &layout, &mut present).unwrap_or_else(|fault| panic!("{text}: {fault:?}"));
                    let mut cells = cells.clone();
                    scanner.unescaped.iter().for_each(|(slot, cell)| cells[*slot] = clean(cell));
                    assert_eq!(cells, Vec::from_iter(expected.iter().map(|cell| clean(cell))), "{text}");
                    assert_eq!(scanner.present, present, "{text}");
                    taken += 1;
                } else {
                    assert!(!rows.contains(&text.as_str()), "{text}");
                }
                start += text.len();
            }
        }
        assert!(taken > 12_000, "the scanner took only {taken} rows");
    }
}

//! Takes JSON text apart without interpreting its values.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

/// An object's members in order, with their values unparsed so that a number keeps its digits as written.
pub(super) struct Members<'t>(pub(super) Vec<(String, &'t RawValue)>);

impl<'t> Deserialize<'t> for Members<'t> {
    fn deserialize<D: Deserializer<'t>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Members(Vec::new()))
    }
}

impl<'t> Visitor<'t> for Members<'t> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'t>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}

/// A scanner that tracks the brackets and strings of one JSON value, without validating anything else.
#[derive(Clone, Default)]
pub(super) struct Nesting {
    pub(super) depth: usize,
    pub(super) deepest: usize,
    in_string: bool,
    escaped: bool,
}

impl Nesting {
    /// Scans more of the value, and returns how many of these bytes belong to it if it ends among them.
    pub(super) fn end(&mut self, bytes: &[u8]) -> Option<usize> {
        for (at, byte) in bytes.iter().enumerate() {
            match (byte, self.in_string) {
                _ if self.escaped => self.escaped = false,
                (b'\\', true) => self.escaped = true,
                (b'"', _) => self.in_string = !self.in_string,
                (_, true) => {}
                (b'{' | b'[', _) => {
                    self.depth += 1;
                    self.deepest = self.deepest.max(self.depth);
                }
                (b',' | b'\n' | b']' | b'}', _) if self.depth == 0 => return Some(at),
                (b'}' | b']', _) => {
                    self.depth -= 1;
                    if self.depth == 0 {
                        return Some(at + 1);
                    }
                }
                _ => {}
            }
        }
        None
    }
}

/// JSON in which what common programs write against the standard has been replaced. Every byte keeps its offset.
pub(super) struct Repaired {
    pub(super) text: String,
    /// Whether half of a surrogate pair, as in an emoji that was cut, has become U+FFFD.
    pub(super) is_lossy: bool,
}

/// Replaces `NaN` with a missing value, `Infinity` with a number that no field takes, and half of a surrogate pair with
/// U+FFFD. Returns `None` if the text has none of them.
pub(super) fn repaired(text: &str) -> Option<Repaired> {
    let unit = |bytes: &[u8]| {
        u16::from_str_radix(std::str::from_utf8(bytes.strip_prefix(b"\\u")?.get(..4)?).ok()?, 16).ok()
    };
    let (mut bytes, mut at, mut in_string, mut is_lossy) = (text.as_bytes().to_vec(), 0, false, false);
    while let Some(rest @ [first, ..]) = bytes.get(at..) {
        let (length, replacement) = match (first, in_string) {
            (b'"', _) => {
                in_string = !in_string;
                (1, None)
            }
            (b'\\', true) => match (unit(rest), rest.get(6..).and_then(unit)) {
                (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => (12, None),
                (Some(0xd800..0xe000), _) => (6, Some("\\ufffd")),
                _ => (2, None),
            },
            (b'N', false) if rest.starts_with(b"NaN") => (3, Some("\"\" ")),
            (b'I', false) if rest.starts_with(b"Infinity") => (8, Some(INFINITY)),
            _ => (1, None),
        };
        if let Some(replacement) = replacement {
            bytes[at..at + length].copy_from_slice(replacement.as_bytes());
            is_lossy |= in_string;
        }
        at += length;
    }
    String::from_utf8(bytes).ok().filter(|new| new != text).map(|text| Repaired { text, is_lossy })
}

/// The number that stands for `Infinity` in repaired text.
pub(super) const INFINITY: &str = "1e999999";

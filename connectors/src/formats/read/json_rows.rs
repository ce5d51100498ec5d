//! Where the rows of a JSON file end: at each line's end, or at the end of each value.

use super::error::Problem;
use super::row::{Cut, count_lines, cut_line};

#[derive(Clone)]
pub(super) enum JsonRows {
    /// One value a line, so a broken one harms no other. Holds the byte that ends a line.
    Lines(u8),
    /// The elements of arrays, or objects that span lines.
    Values { in_array: bool, skipped: Nesting },
}

impl JsonRows {
    /// `Some` if the file starts as JSON does. An empty one is JSON without rows.
    pub(super) fn sniff(head: &[u8], line_end: u8) -> Option<Self> {
        let values = Self::Values { in_array: false, skipped: Nesting::default() };
        let head = head.trim_ascii_start();
        match head {
            [] => Some(Self::Lines(line_end)),
            [b'[', rest @ ..] => match rest.trim_ascii_start() {
                [] | [b'{' | b']', ..] => Some(values),
                _ => first_value(head).filter(|&end| head[end..].trim_ascii().is_empty()).map(|_| values),
            },
            [b'{', rest @ ..] if matches!(rest.trim_ascii_start(), [] | [b'"' | b'}', ..]) => {
                let spans_lines = first_value(head).is_some_and(|end| head[..end].contains(&line_end));
                Some(if spans_lines { values } else { Self::Lines(line_end) })
            }
            _ => None,
        }
    }

    /// Whether a file that starts as neither JSON nor CSV does is meant to be JSON lines.
    pub(super) fn is_likely(name: &str, head: &[u8], line_end: u8) -> bool {
        let name = name.trim_end_matches(".gz").trim_end_matches(".zst");
        [".jsonl", ".ndjson", ".json"].iter().any(|suffix| name.ends_with(suffix))
            || head
                .split(|&byte| byte == line_end)
                .take(100)
                .any(|line| line.trim_ascii_start().starts_with(b"{"))
    }

    pub(super) fn line_end(&self) -> u8 {
        if let Self::Lines(line_end) = self { *line_end } else { b'\n' }
    }

    #[inline]
    pub(super) fn cut(&mut self, bytes: &[u8], ended: bool, line: u64) -> Result<Cut, Problem> {
        let in_array = match self {
            Self::Lines(line_end) => {
                return Ok(cut_line(bytes, memchr::memchr(*line_end, bytes), ended, |_| false));
            }
            Self::Values { in_array, .. } => in_array,
        };
        match (bytes[0], *in_array) {
            (b'[', false) | (b']', true) => *in_array = !*in_array,
            (b',' | b' ' | b'\t' | b'\r' | b'\n', _) => {}
            (b']' | b'}', _) => {
                return Err(Problem::Damaged(format!("line {line} closes a bracket that is not open")));
            }
            _ => {
                return match Nesting::default().end(bytes) {
                    Some(taken) => {
                        Ok(Cut::Row { text: 0..taken, taken, lines: count_lines(&bytes[..taken], b'\n') })
                    }
                    None if ended => Err(Problem::Damaged(format!("the value on line {line} does not end"))),
                    None => Ok(Cut::More),
                };
            }
        }
        Ok(Cut::Gap { taken: 1, lines: (bytes[0] == b'\n').into() })
    }

    /// Where a row that is too large ends, given its bytes piece by piece.
    pub(super) fn skip(&mut self, bytes: &[u8]) -> Option<usize> {
        match self {
            Self::Lines(line_end) => memchr::memchr(*line_end, bytes),
            Self::Values { skipped, .. } => skipped.end(bytes),
        }
    }

    /// Fails if the file ended too soon.
    pub(super) fn finish(&self) -> Result<(), Problem> {
        match self {
            Self::Values { in_array, skipped } if *in_array || skipped.depth > 0 => {
                Err(Problem::Damaged("the JSON ends before its closing bracket".into()))
            }
            _ => Ok(()),
        }
    }
}

fn first_value(bytes: &[u8]) -> Option<usize> {
    let mut values = serde_json::Deserializer::from_slice(bytes).into_iter::<serde::de::IgnoredAny>();
    values.next()?.ok().map(|_| values.byte_offset())
}

/// Follows the brackets and strings of one value, without checking anything else.
#[derive(Clone, Default)]
pub(super) struct Nesting {
    depth: usize,
    pub(super) deepest: usize,
    in_string: bool,
    escaped: bool,
}

impl Nesting {
    /// How many of these bytes belong to the value, if it ends among them.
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

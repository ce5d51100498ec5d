//! Finds where the rows of a JSON file end: at the end of each line, or at the end of each value.

use super::error::Problem;
use super::row::{Cut, count_lines, cut_line};

/// The way that a JSON file is divided into rows.
#[derive(Clone)]
pub(super) enum JsonRows {
    /// One value per line, so a broken row does not affect the others. Holds the byte that ends a line.
    Lines(u8),
    /// The rows are array elements, or objects that span lines. `skipped` tracks an oversized row while it is skipped.
    Values { in_array: bool, skipped: Nesting },
}

impl JsonRows {
    /// Detects how the rows are divided, or returns `None` if the file does not start like JSON. An empty file counts
    /// as JSON with no rows.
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

    /// Guesses from its name and first 100 lines whether a file that starts like neither JSON nor CSV is JSON lines.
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

    /// Scans the next piece of an oversized row, and returns the offset at which the row ends, if it
    /// ends in this piece.
    pub(super) fn skip(&mut self, bytes: &[u8]) -> Option<usize> {
        match self {
            Self::Lines(line_end) => memchr::memchr(*line_end, bytes),
            Self::Values { skipped, .. } => skipped.end(bytes),
        }
    }

    /// Fails if the file ended inside an array or inside an oversized row's brackets.
    pub(super) fn finish(&self) -> Result<(), Problem> {
        match self {
            Self::Values { in_array, skipped } if *in_array || skipped.depth > 0 => {
                Err(Problem::Damaged("the JSON ends before its closing bracket".into()))
            }
            _ => Ok(()),
        }
    }
}

/// Returns the offset at which the first JSON value ends, if that value is valid.
fn first_value(bytes: &[u8]) -> Option<usize> {
    let mut values = serde_json::Deserializer::from_slice(bytes).into_iter::<serde::de::IgnoredAny>();
    values.next()?.ok().map(|_| values.byte_offset())
}

/// A scanner that tracks the brackets and strings of one JSON value, without validating anything else.
#[derive(Clone, Default)]
pub(super) struct Nesting {
    depth: usize,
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

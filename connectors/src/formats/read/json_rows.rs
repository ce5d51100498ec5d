//! Finds where the rows of a JSON file end: at the end of each line, or at the end of each value.

use super::error::Problem;
use super::json_text::{Nesting, repaired};
use super::row::{Cut, count_lines, cut_line};

/// The way that a JSON file is divided into rows.
#[derive(Clone)]
pub(super) enum JsonRows {
    /// One value per line, so a broken row does not affect the others. Holds the byte that ends a line.
    Lines(u8),
    /// Like `Lines`, but a line may hold several objects with nothing between them.
    Packed(u8),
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
                Some(match first_value(head) {
                    Some(end) if head[..end].contains(&line_end) => values,
                    _ if packed_end(head, line_end).is_some() => Self::Packed(line_end),
                    // A first value that is longer than `head` may span lines too.
                    None if is_cut_short(head) && head.trim_ascii_end().contains(&line_end) => values,
                    _ => Self::Lines(line_end),
                })
            }
            _ => None,
        }
    }

    /// Guesses from its name and first 100 lines whether a file that starts like neither JSON nor CSV is JSON lines.
    pub(super) fn is_likely(name: &str, head: &[u8], line_end: u8) -> bool {
        let name =
            [".gz", ".zst", ".bz2", ".xz"].iter().fold(name, |name, suffix| name.trim_end_matches(suffix));
        [".jsonl", ".ndjson", ".json"].iter().any(|suffix| name.ends_with(suffix))
            || head
                .split(|&byte| byte == line_end)
                .take(100)
                .any(|line| line.trim_ascii_start().starts_with(b"{"))
    }

    pub(super) fn line_end(&self) -> u8 {
        if let Self::Lines(line_end) | Self::Packed(line_end) = self { *line_end } else { b'\n' }
    }

    #[inline]
    pub(super) fn cut(&mut self, bytes: &[u8], ended: bool, line: u64) -> Result<Cut, Problem> {
        let in_array = match self {
            Self::Packed(line_end) if let Some(taken) = packed_end(bytes, *line_end) => {
                return Ok(Cut::Row { text: 0..taken, taken, lines: 0 });
            }
            Self::Lines(line_end) | Self::Packed(line_end) => {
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
            Self::Lines(line_end) | Self::Packed(line_end) => memchr::memchr(*line_end, bytes),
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
    parse_first(bytes).ok()
}

/// Returns whether `bytes` end inside their first value, which is valid up to there.
fn is_cut_short(bytes: &[u8]) -> bool {
    parse_first(bytes).is_err_and(|error| error.is_eof())
}

fn parse_first(bytes: &[u8]) -> serde_json::Result<usize> {
    let parse = |bytes: &[u8]| {
        let mut values = serde_json::Deserializer::from_slice(bytes).into_iter::<serde::de::IgnoredAny>();
        values.next().transpose().map(|_| values.byte_offset())
    };
    let valid = || bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    parse(bytes).or_else(|error| repaired(valid()).map_or(Err(error), |it| parse(it.text.as_bytes())))
}

/// Returns where the object at the start of `bytes` ends, if another one follows it on the same line.
fn packed_end(bytes: &[u8], line_end: u8) -> Option<usize> {
    let mut nesting = Nesting::default();
    // The line is scanned in pieces, since it may be the whole file.
    for (index, piece) in bytes.chunks(256).enumerate() {
        let length = memchr::memchr(line_end, piece);
        match nesting.end(&piece[..length.unwrap_or(piece.len())]) {
            Some(end) => {
                let end = index * 256 + end;
                let next = bytes[end..].iter().find(|byte| !matches!(byte, b' ' | b'\t'));
                return (end > 0 && next == Some(&b'{')).then_some(end);
            }
            None if length.is_some() => break,
            None => {}
        }
    }
    None
}

//! Detects the format of a text stream, and cuts the stream into chunks of whole rows.

use std::io::Read;
use std::ops::Range;
use std::sync::Arc;

use super::compression::Stream;
use super::csv;
use super::error::Problem;
use super::joined::{self, BYTE_ORDER_MARK, Joint};
use super::json_rows::JsonRows;
use super::layout::Layout;
use super::logs::Log;
use super::row::{Cut, Header, MAX_ROW_BYTES, count_lines, cut_line};
use super::syntax::{Part, Syntax, TextRows};
use super::wrappers::{MAX_WRAPPER_BYTES, Outer, unwrap};

/// The bytes from which the format is detected, which are also the first chunk.
const HEAD_BYTES: usize = 1 << 19;
/// The size of a later chunk. It fits in a core's own cache, beside the records that are made of it.
const CHUNK_BYTES: usize = 1 << 18;

/// A text stream that is being cut into rows. `pending` holds the bytes that have been read but not yet cut.
pub(super) struct Text {
    stream: Stream,
    pending: Vec<u8>,
    ended: bool,
    /// Whether all whole rows have been cut from `pending`.
    is_spent: bool,
    line: u64,
    /// Whether `pending` starts inside a row that was too large.
    skipping: bool,
    is_transcoded: bool,
    later_headers: u64,
}

impl Text {
    /// Reads the start of a stream, which has about `size` bytes if that is known.
    pub(super) fn open(stream: Stream, is_transcoded: bool, size: Option<u64>) -> Result<Self, Problem> {
        let pending = Vec::with_capacity(size.map_or(HEAD_BYTES, |bytes| HEAD_BYTES.min(bytes as usize + 1)));
        let mut text = Self {
            stream,
            is_transcoded,
            pending,
            ended: false,
            is_spent: false,
            line: 1,
            skipping: false,
            later_headers: 0,
        };
        text.fill(HEAD_BYTES).map(|()| text)
    }

    /// Reads up to `bytes` more into `pending`.
    fn fill(&mut self, bytes: usize) -> Result<(), Problem> {
        if !self.ended {
            self.ended = self.stream.by_ref().take(bytes as u64).read_to_end(&mut self.pending)? < bytes;
        }
        Ok(())
    }

    /// Detects the format from the first bytes. For CSV, also consumes the header and the lines above it.
    pub(super) fn sniff(
        &mut self,
        name: &str,
        layout: &Layout<'_>,
    ) -> Result<(Syntax, Option<Header>), Problem> {
        let head = &self.pending[..];
        let start = &head[..head.len().min(256)];
        if start.iter().filter(|&&byte| byte == 0).count() * 8 > start.len() {
            let cause = "this is not text, or is UTF-16 without a byte-order mark, which takes --encoding utf-16le or utf-16be";
            return Err(Problem::Format(cause.into()));
        }
        let is_binary =
            start.iter().filter(|&&byte| matches!(byte, 0 | 2..=8 | 14..=26)).count() * 24 > start.len();
        let line_end = line_end(head);
        if let Some(rows) = JsonRows::sniff(head, line_end) {
            return Ok((Syntax::Json(rows), None));
        }
        if layout.reading.columns.is_empty()
            && layout.reading.delimiter.is_none()
            && let Some(log) = Log::sniff(head, line_end, layout)?
        {
            let header = Header { columns: log.columns.clone(), present: log.present, ..Header::default() };
            return Ok((Syntax::Log(log.into()), Some(header)));
        }
        match csv::Dialect::sniff(head, self.ended, line_end, layout) {
            Ok((dialect, header, (taken, lines))) => {
                self.pending.drain(..taken);
                self.line += lines;
                Ok((Syntax::Csv(Arc::new(dialect)), Some(header)))
            }
            Err(_) if is_binary => Err(Problem::Format(
                "this is binary data, and not CSV, JSON, a server's log, Parquet or an Avro container file"
                    .into(),
            )),
            // The file may be JSON lines whose first rows are broken. Such rows are rejected one by one.
            Err(_) if JsonRows::is_likely(name, head, line_end) => {
                Ok((Syntax::Json(JsonRows::Lines(line_end)), None))
            }
            Err(problem) => Err(problem),
        }
    }

    pub(super) fn next(
        &mut self,
        syntax: &mut Syntax,
        layout: &Layout<'_>,
    ) -> Result<Option<TextRows<'static>>, Problem> {
        loop {
            if std::mem::replace(&mut self.is_spent, true) && !self.ended {
                // The buffer doubles while one value fills it, so that a large value is not scanned again and again.
                let more = CHUNK_BYTES.max(self.pending.len());
                self.pending.reserve_exact(more);
                self.fill(more)?;
            }
            // Splitting a line that was one rejected row would renumber the rows after it, and so change their ids.
            if let Syntax::Json(JsonRows::Lines(line_end)) = *syntax
                && !layout.reading.id_from_row
                && memchr::memmem::find(&self.pending, b"}{").is_some()
            {
                *syntax = Syntax::Json(JsonRows::Packed(line_end));
            }
            let mut rows = Vec::with_capacity(self.pending.len() / 128);
            let mut parts = vec![Part::new(0, syntax, self.later_headers)];
            let taken = self.cut(syntax, layout, &mut rows, &mut parts)?;
            let rest = self.pending[taken..].to_vec();
            let bytes = std::mem::replace(&mut self.pending, rest);
            if rows.is_empty() && self.ended {
                return match syntax {
                    Syntax::Json(rows) => rows.finish().map(|()| None),
                    _ => Ok(None),
                };
            }

            if !rows.is_empty() {
                return Ok(Some(TextRows {
                    bytes: bytes.into(),
                    rows,
                    parts,
                    is_transcoded: self.is_transcoded,
                }));
            }
        }
    }

    /// Appends the complete rows in `pending` to `rows`, and returns the number of bytes consumed. Adds a part to
    /// `parts` for each header and each wrapper among them.
    fn cut(
        &mut self,
        syntax: &mut Syntax,
        layout: &Layout<'_>,
        rows: &mut Vec<(u64, Range<usize>)>,
        parts: &mut Vec<Part>,
    ) -> Result<usize, Problem> {
        let wrapped_at = layout.reading.rows.as_deref().filter(|_| matches!(syntax, Syntax::Json(_)));
        let max_bytes = if wrapped_at.is_some() { MAX_WRAPPER_BYTES } else { MAX_ROW_BYTES };
        let mut at = 0;
        while at < self.pending.len() {
            let rest = &self.pending[at..];
            let cut = match (&mut *syntax, self.skipping) {
                // Concatenated files can have byte-order marks in the middle.
                (_, false) if rest.starts_with(BYTE_ORDER_MARK) => {
                    Cut::Gap { taken: BYTE_ORDER_MARK.len(), lines: 0 }
                }
                (Syntax::Csv(dialect), false) => match dialect.cut(rest, self.ended) {
                    Cut::Row { text, taken, lines } => {
                        match joined::find(dialect, &rest[text.clone()], layout) {
                            None => Cut::Row { text, taken, lines },
                            Some(Joint::Inside(end)) => Cut::Row { text: 0..end, taken: end, lines: 0 },
                            Some(Joint::Header) => {
                                *dialect =
                                    joined::read_header(dialect, rest, taken, self.line, layout)?.into();
                                self.later_headers += 1;
                                parts.push(Part::new(rows.len(), syntax, self.later_headers));
                                Cut::Gap { taken, lines }
                            }
                        }
                    }
                    other => other,
                },
                (Syntax::Json(json), false) => json.cut(rest, self.ended, self.line)?,
                (Syntax::Log(log), false) => {
                    match cut_line(rest, memchr::memchr(log.line_end, rest), self.ended, |_| false) {
                        Cut::Row { text, taken, lines } if log.is_w3c && rest[0] == b'#' => {
                            let next = Log::of_directive(&rest[text], log.line_end, layout);
                            if let Some(next) = next.map_err(|problem| Problem::Joined {
                                line: self.line,
                                problem: problem.into(),
                            })? {
                                *log = next.into();
                                parts.push(Part::new(rows.len(), syntax, 0));
                            }
                            Cut::Gap { taken, lines }
                        }
                        Cut::Row { text, taken, lines }
                            if text.end == rest.len()
                                && let fault @ Some(_) = log.cut_short(rest) =>
                        {
                            parts.push(Part {
                                outer: Some(Outer { fault, ..Outer::default() }),
                                ..Part::new(rows.len(), syntax, 0)
                            });
                            Cut::Row { text, taken, lines }
                        }
                        other => other,
                    }
                }
                (_, true) => {
                    let (end, line_end) = match syntax {
                        Syntax::Csv(dialect) => (memchr::memchr(dialect.line_end, rest), dialect.line_end),
                        Syntax::Json(json) => (json.skip(rest), json.line_end()),
                        Syntax::Log(log) => (memchr::memchr(log.line_end, rest), log.line_end),
                    };
                    self.skipping = end.is_none();
                    let taken = end.unwrap_or(rest.len());
                    Cut::Gap { taken, lines: count_lines(&rest[..taken], line_end) }
                }
            };
            let (taken, lines) = match cut {
                Cut::Row { text, taken, lines } if let Some(path) = wrapped_at => {
                    let (outer, ranges) = unwrap(&rest[text.clone()], path, layout);
                    parts.push(Part { outer: Some(outer), ..Part::new(rows.len(), syntax, 0) });
                    let (mut line, mut counted) = (self.line, 0);
                    for Range { start, end } in ranges {
                        (line, counted) = (
                            line + count_lines(&rest[counted..text.start + start], b'\n'),
                            text.start + start,
                        );
                        rows.push((line, at + counted..at + text.start + end));
                    }
                    (taken, lines)
                }
                Cut::Row { text, taken, lines } => {
                    rows.push((self.line, at + text.start..at + text.end));
                    (taken, lines)
                }
                Cut::Gap { taken, lines } => (taken, lines),
                Cut::More if rest.len() > max_bytes && wrapped_at.is_some() => {
                    let cure = "write its rows as JSON lines";
                    return Err(Problem::Format(format!(
                        "the value on line {} is over the limit of 256 MiB; {cure}",
                        self.line
                    )));
                }
                Cut::More if rest.len() > max_bytes => {
                    rows.push((self.line, at..self.pending.len()));
                    self.skipping = true;
                    continue;
                }
                Cut::More => break,
            };
            at += taken;
            self.line += lines;
        }
        Ok(at)
    }
}

/// Returns CR if a file's lines end in a bare CR, and otherwise LF. The first line that is not blank decides, since later
/// cells may hold either.
fn line_end(head: &[u8]) -> u8 {
    let (text, mut is_quoted) = (head.trim_ascii_start(), false);
    let is_end = |byte: &u8| {
        is_quoted ^= *byte == b'"';
        *byte == b'\n' || (*byte == b'\r' && !is_quoted)
    };
    let ending = &text[text.iter().position(is_end).unwrap_or(text.len())..];
    let is_bare = ending.iter().find(|&&byte| byte != b'\r').is_some_and(|&byte| byte != b'\n');
    // One stray CR does not outweigh a file full of LFs.
    let (crs, lfs) = (count_lines(head, b'\r'), count_lines(head, b'\n'));
    if (is_bare && crs * 8 >= lfs) || (crs > 0 && lfs == 0) { b'\r' } else { b'\n' }
}

//! Detects a file's format, and cuts the file into chunks of whole rows that any thread can parse.

use std::io::Read;
use std::ops::Range;
use std::sync::Arc;

use clicktally_dataflow::Rejection;

use super::error::{Fault, Problem};
use super::joined::{self, BYTE_ORDER_MARK, Joint};
use super::json_rows::JsonRows;
use super::layout::{Layout, Slots};
use super::row::{Cut, Header, MAX_ROW_BYTES, Origin, Row, Seen, check_utf8, count_lines};
use super::source::{Content, Source, Stream};
use super::{csv, json, parquet};

const CHUNK_BYTES: usize = 1 << 19;

/// A text format, with the state needed to find where its rows end.
#[derive(Clone)]
enum Syntax {
    Csv(Arc<csv::Dialect>),
    Json(JsonRows),
}

/// A reader that yields the chunks of one source in order.
pub(super) struct Chunks<'a> {
    source: &'a Source,
    reader: Reader,
    rows: u64,
    /// The CSV header or Parquet schema, which is known before any row is read. JSON has none.
    pub(super) header: Option<Header>,
}

enum Reader {
    Text(Text, Syntax),
    Parquet(Box<parquet::Reader>),
}

pub(super) struct Chunk {
    /// The number of rows in the file before this chunk.
    pub(super) rows_before: u64,
    body: Body,
}

enum Body {
    /// Text, with each row's line number and byte range. The range of an oversized row may cover only its start.
    Text {
        bytes: Vec<u8>,
        rows: Vec<(u64, Range<usize>)>,
        /// The first part starts at row 0. In concatenated CSV files, each later header starts another part.
        parts: Vec<Part>,
        is_transcoded: bool,
    },
    Parquet(parquet::Batch),
}

/// A run of rows in a chunk that share one syntax, from `first_row` up to the next part.
struct Part {
    first_row: usize,
    syntax: Syntax,
    later_headers: u64,
}

impl<'a> Chunks<'a> {
    pub(super) fn open(source: &'a Source, layout: &Layout<'_>) -> Result<Self, Problem> {
        let (reader, header) = match source.open()? {
            Content::Parquet(file) => {
                let (reader, header) = parquet::Reader::open(file, source.max_bytes, layout)?;
                (Reader::Parquet(Box::new(reader)), Some(header))
            }
            Content::Text { stream, is_transcoded } => {
                let mut text = Text {
                    stream,
                    is_transcoded,
                    pending: Vec::new(),
                    ended: false,
                    line: 1,
                    skipping: false,
                    later_headers: 0,
                };
                text.fill(
                    source.size_bytes().map_or(CHUNK_BYTES, |bytes| CHUNK_BYTES.min(bytes as usize + 1)),
                )?;
                let (syntax, header) = text.sniff(source.name(), layout)?;
                (Reader::Text(text, syntax), header)
            }
        };
        Ok(Self { source, reader, rows: 0, header })
    }

    pub(super) fn next(&mut self, layout: &Layout<'_>) -> Result<Option<Chunk>, Problem> {
        let body = match &mut self.reader {
            Reader::Text(text, syntax) => text.next(syntax, layout)?,
            Reader::Parquet(reader) => {
                self.source.set_read_bytes(
                    (reader.progress() * self.source.size_bytes().unwrap_or(0) as f64) as u64,
                );
                reader.next()?.map(Body::Parquet)
            }
        };
        Ok(body.map(|body| {
            let chunk = Chunk { rows_before: self.rows, body };
            self.rows += chunk.rows() as u64;
            chunk
        }))
    }
}

impl Chunk {
    pub(super) fn rows(&self) -> usize {
        match &self.body {
            Body::Text { rows, .. } => rows.len(),
            Body::Parquet(batch) => batch.rows,
        }
    }

    /// Splits each row into cells and passes it to `visit`.
    pub(super) fn parse(&self, layout: &Layout<'_>, visit: impl FnMut(Row<'_>)) -> Seen {
        let visit = rewriting(layout, visit);
        match &self.body {
            Body::Text { bytes, rows, parts, is_transcoded } => Seen {
                present: parse_text(bytes, rows, parts, *is_transcoded, layout, visit),
                ..Seen::default()
            },
            Body::Parquet(batch) => {
                Seen { warnings: batch.parse(self.rows_before, layout, visit), present: 0 }
            }
        }
    }

    /// Parses JSON rows that the caller has already delimited, and passes each to `visit`. Each entry of `rows` is the
    /// number to report as the row's line, and the row's range in `bytes`.
    pub(super) fn parse_json(
        bytes: &[u8],
        rows: &[(u64, Range<usize>)],
        layout: &Layout<'_>,
        visit: impl FnMut(Row<'_>),
    ) {
        let part = Part { first_row: 0, syntax: Syntax::Json(JsonRows::Lines(b'\n')), later_headers: 0 };
        parse_text(bytes, rows, &[part], false, layout, rewriting(layout, visit));
    }

    /// Returns the column names of the first JSON row that has any, for use in error messages.
    pub(super) fn columns(&self) -> Vec<String> {
        let Body::Text { bytes, rows, .. } = &self.body else { return Vec::new() };
        rows.iter().find_map(|(_, text)| json::columns(&bytes[text.clone()])).unwrap_or_default()
    }
}

/// Wraps `visit` so that each row first has partition columns, `--missing` and `--integer` applied to it.
#[inline]
fn rewriting(layout: &Layout<'_>, mut visit: impl FnMut(Row<'_>)) -> impl FnMut(Row<'_>) {
    let rewrites = layout.rewrites_cells();
    move |row| match row.cells {
        Ok(cells) if rewrites => {
            let mut cells = cells.to_vec();
            layout.rewrite(&mut cells);
            visit(Row { cells: Ok(&cells), origin: Origin { may_have_nul: true, ..row.origin }, ..row });
        }
        _ => visit(row),
    }
}

/// Passes each row of a text chunk to `visit`, and returns the slots for which the rows had columns. If
/// `is_transcoded`, a U+FFFD may have come from the UTF-16 decoder, so it is treated as invalid UTF-8.
#[inline]
fn parse_text(
    bytes: &[u8],
    rows: &[(u64, Range<usize>)],
    parts: &[Part],
    is_transcoded: bool,
    layout: &Layout<'_>,
    mut visit: impl FnMut(Row<'_>),
) -> Slots {
    let bytes = &bytes[..rows.last().map_or(0, |(_, text)| text.end)];
    // One search finds both NUL and 0xef, the first byte of U+FFFD.
    let is_unusual = memchr::memchr2(0, 0xef, bytes).is_some();
    let valid = simdutf8::basic::from_utf8(bytes).ok().filter(|_| !(is_transcoded && is_unusual));
    let (mut cells, mut keys, mut present) = (vec![""; layout.slots()], json::Keys::default(), 0);
    let ends = parts.iter().skip(1).map(|part| part.first_row).chain([rows.len()]);
    for (Part { first_row, syntax, later_headers }, end) in parts.iter().zip(ends) {
        let mut origin = Origin {
            later_headers: *later_headers,
            may_have_replacement: is_unusual,
            may_have_nul: is_unusual,
            ..Origin::default()
        };
        if let Syntax::Csv(dialect) = syntax {
            (origin.mark, present) = (dialect.mark, present | dialect.present);
        }
        for (line, range) in &rows[*first_row..end] {
            let line = *line;
            if range.len() > MAX_ROW_BYTES {
                let cells = Err(Fault::new(Rejection::TooLarge, "the row is over the limit of 1 MiB"));
                visit(Row { line, text: &String::from_utf8_lossy(&bytes[range.clone()]), cells, origin });
            } else if let Some(text) = valid.and_then(|valid| valid.get(range.clone())) {
                syntax.parse(text, layout, &mut keys, &mut cells, origin, |cells, origin| {
                    visit(Row { line, text, cells, origin })
                });
            } else {
                // Invalid UTF-8 rejects the row only if it is in a cell whose text matters.
                let text = &*String::from_utf8_lossy(&bytes[range.clone()]);
                let is_valid = !is_transcoded && text.as_bytes() == &bytes[range.clone()];
                syntax.parse(
                    text,
                    layout,
                    &mut keys,
                    &mut vec![""; layout.slots()],
                    origin,
                    |cells, origin| {
                        let cells = cells
                            .and_then(|cells| if is_valid { Ok(cells) } else { check_utf8(cells, layout) });
                        visit(Row { line, text, cells, origin });
                    },
                );
            }
        }
    }
    present | keys.present
}

impl Syntax {
    /// Splits one row into cells and passes them to `visit`. Tries the format's fast path before its full parser.
    #[inline]
    fn parse<'t>(
        &self,
        text: &'t str,
        layout: &Layout<'_>,
        keys: &mut json::Keys,
        cells: &mut [&'t str],
        origin: Origin,
        visit: impl FnOnce(Result<&[&str], Fault>, Origin),
    ) {
        cells.fill("");
        let is_plain = match self {
            Self::Csv(dialect) => dialect.plain(text, cells),
            Self::Json(_) => json::plain(text, layout, keys, cells).is_some(),
        };
        if is_plain {
            return visit(Ok(cells), origin);
        }
        let unescaped = match self {
            Self::Csv(dialect) => dialect.full(text, layout),
            Self::Json(_) => json::full(text, layout, keys),
        };
        // An escape sequence can produce any character, even one that the search of the raw bytes did not find.
        let origin = Origin { may_have_replacement: true, may_have_nul: true, ..origin };
        match unescaped {
            Ok(cells) => {
                visit(Ok(&cells.iter().map(|cell| super::layout::clean(cell)).collect::<Vec<_>>()), origin)
            }
            Err(fault) => visit(Err(fault), origin),
        }
    }
}

/// A text stream that is being cut into rows. `pending` holds the bytes that have been read but not yet cut.
struct Text {
    stream: Stream,
    pending: Vec<u8>,
    ended: bool,
    line: u64,
    /// Whether `pending` starts inside a row that was too large.
    skipping: bool,
    is_transcoded: bool,
    later_headers: u64,
}

impl Text {
    /// Reads up to [`CHUNK_BYTES`] more into `pending`, after reserving room for `expected` bytes.
    fn fill(&mut self, expected: usize) -> Result<(), Problem> {
        if !self.ended {
            self.pending.reserve_exact(expected);
            self.ended =
                self.stream.by_ref().take(CHUNK_BYTES as u64).read_to_end(&mut self.pending)? < CHUNK_BYTES;
        }
        Ok(())
    }

    /// Detects JSON or CSV from the first bytes. For CSV, also consumes the header and the lines above it.
    fn sniff(&mut self, name: &str, layout: &Layout<'_>) -> Result<(Syntax, Option<Header>), Problem> {
        let head = &self.pending[..];
        let start = &head[..head.len().min(256)];
        if start.iter().filter(|&&byte| byte == 0).count() * 8 > start.len() {
            let cause =
                "this is not text, or is UTF-16 without a byte-order mark; save it as UTF-8 CSV or JSON";
            return Err(Problem::Format(cause.into()));
        }
        let line_end = if head.contains(&b'\r') && !head.contains(&b'\n') { b'\r' } else { b'\n' };
        if let Some(rows) = JsonRows::sniff(head, line_end) {
            return Ok((Syntax::Json(rows), None));
        }
        match csv::Dialect::sniff(head, self.ended, line_end, layout) {
            Ok((dialect, header, (taken, lines))) => {
                self.pending.drain(..taken);
                self.line += lines;
                Ok((Syntax::Csv(Arc::new(dialect)), Some(header)))
            }
            // The file may be JSON lines whose first rows are broken. Such rows are rejected one by one.
            Err(_) if JsonRows::is_likely(name, head, line_end) => {
                Ok((Syntax::Json(JsonRows::Lines(line_end)), None))
            }
            Err(problem) => Err(problem),
        }
    }

    fn next(&mut self, syntax: &mut Syntax, layout: &Layout<'_>) -> Result<Option<Body>, Problem> {
        loop {
            let mut rows = Vec::with_capacity(self.pending.len() / 128);
            let mut parts =
                vec![Part { first_row: 0, syntax: syntax.clone(), later_headers: self.later_headers }];
            let taken = self.cut(syntax, layout, &mut rows, &mut parts)?;
            let mut rest =
                Vec::with_capacity(if self.ended { 0 } else { self.pending.len() - taken + CHUNK_BYTES });
            rest.extend_from_slice(&self.pending[taken..]);
            let bytes = std::mem::replace(&mut self.pending, rest);
            if rows.is_empty() && self.ended {
                return match syntax {
                    Syntax::Json(rows) => rows.finish().map(|()| None),
                    Syntax::Csv(_) => Ok(None),
                };
            }
            self.fill(CHUNK_BYTES)?;
            if !rows.is_empty() {
                return Ok(Some(Body::Text { bytes, rows, parts, is_transcoded: self.is_transcoded }));
            }
        }
    }

    /// Appends the complete rows in `pending` to `rows`, and returns the number of bytes consumed. Adds a part to
    /// `parts` for each CSV header among them.
    fn cut(
        &mut self,
        syntax: &mut Syntax,
        layout: &Layout<'_>,
        rows: &mut Vec<(u64, Range<usize>)>,
        parts: &mut Vec<Part>,
    ) -> Result<usize, Problem> {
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
                                parts.push(Part {
                                    first_row: rows.len(),
                                    syntax: syntax.clone(),
                                    later_headers: self.later_headers,
                                });
                                Cut::Gap { taken, lines }
                            }
                        }
                    }
                    other => other,
                },
                (Syntax::Json(json), false) => json.cut(rest, self.ended, self.line)?,
                (_, true) => {
                    let (end, line_end) = match syntax {
                        Syntax::Csv(dialect) => (memchr::memchr(dialect.line_end, rest), dialect.line_end),
                        Syntax::Json(json) => (json.skip(rest), json.line_end()),
                    };
                    self.skipping = end.is_none();
                    let taken = end.unwrap_or(rest.len());
                    Cut::Gap { taken, lines: count_lines(&rest[..taken], line_end) }
                }
            };
            let (taken, lines) = match cut {
                Cut::Row { text, taken, lines } => {
                    rows.push((self.line, at + text.start..at + text.end));
                    (taken, lines)
                }
                Cut::Gap { taken, lines } => (taken, lines),
                Cut::More if rest.len() > MAX_ROW_BYTES => {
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

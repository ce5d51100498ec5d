//! Reads delimited text: detects the dialect and the header, finds where rows end, and splits rows into cells.
//!
//! The usual CSV crates never fail on a stray quote, and let it swallow the rows after it. This parser rejects such a
//! row and resumes at the next line.

use std::borrow::Cow;
use std::ops::Range;

use clicktally_dataflow::Rejection;

use super::error::{Fault, Problem};
use super::field::normalize_name;
use super::layout::{Layout, Slots, clean};
use super::marks::RowMarks;
use super::numbers::Mark;
use super::row::{Cut, Header, MAX_ROW_BYTES, count_lines, cut_line};
use crate::formats::formula::unguard;

/// The number of rows at the top of a file that are searched for the header.
const HEADER_ROWS: usize = 20;

pub(super) const DELIMITERS: [u8; 4] = *b",\t;|";

/// The syntax of one CSV file, and the mapping from its columns to slots.
#[derive(Clone, Default)]
pub(super) struct Dialect {
    pub(super) delimiter: u8,
    pub(super) mark: Mark,
    /// The column names in the header. The list is empty if the file has no header.
    pub(super) columns: Vec<String>,
    /// The slots that the file's columns fill.
    pub(super) present: Slots,
    /// The length of the header line, without its line end.
    pub(super) header_bytes: usize,
    pub(super) line_end: u8,
    /// Each column's slot, or `None` if the column is not wanted.
    slots: Vec<Option<usize>>,
    /// The minimum number of cells in a row.
    pub(super) width: usize,
    /// Whether a row may have non-empty cells beyond the known columns.
    is_open_ended: bool,
}

/// How a quote is written inside a quoted cell.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Escape {
    Doubled,
    /// With a backslash before it, as Spark and MySQL write it. Two backslashes then stand for one.
    Backslash,
}

/// The position of one cell in the bytes being split.
struct Span {
    text: Range<usize>,
    has_escapes: bool,
    /// The offset of the delimiter or line end after the cell, or the length of the bytes if there is neither.
    end: usize,
}

enum BadQuote {
    Unclosed,
    Stray,
}

/// A possible header: a row near the top of the file, split with one of the delimiters.
struct Candidate {
    dialect: Dialect,
    cells: Vec<String>,
    lines_above: u64,
    /// The number of bytes and of lines from the start of the file to the end of this row.
    taken: (usize, u64),
}

impl Dialect {
    /// Detects the delimiter and the header. Also returns the number of bytes and of lines before the first data row.
    pub(super) fn sniff(
        head: &[u8],
        ended: bool,
        line_end: u8,
        layout: &Layout<'_>,
    ) -> Result<(Self, Header, (usize, u64)), Problem> {
        // A diff file that is read with the same flags as the events may have a usual delimiter all the same.
        let usual = DELIMITERS.into_iter().filter(|_| layout.reading.delimiter.is_none() || layout.is_diff);
        let dialects = layout.reading.delimiter.into_iter().chain(usual);
        let dialects =
            dialects.map(|delimiter| Self { delimiter, line_end, is_open_ended: true, ..Self::default() });
        let candidates: Vec<_> = dialects.map(|dialect| dialect.candidates(head, ended)).collect();
        let names = &layout.reading.columns;
        let has_header =
            names.is_empty() || (layout.is_diff && !names.iter().any(|name| normalize_name(name) == "diff"));
        let best = if has_header {
            // Pick the first row that has all required columns, or else the row that looks most like a header.
            candidates.into_iter().flatten().min_by_key(|row| {
                let present = row
                    .cells
                    .iter()
                    .filter_map(|cell| layout.slot(cell))
                    .fold(0, |set: Slots, slot| set | 1 << slot);
                let present = layout.reachable(present) & !layout.optional;
                let will_do = layout.lacks(present).is_none();
                let (known, cells) = (present.count_ones(), row.cells.len());
                (
                    !will_do,
                    will_do.then_some(row.lines_above),
                    std::cmp::Reverse((known, cells > 1)),
                    row.lines_above,
                    usize::MAX - cells,
                )
            })
        } else {
            // Pick the delimiter that gives the most rows enough cells. Break ties by how many rows are equally wide.
            let by_fit = candidates.into_iter().rev().max_by_key(|rows| {
                let widths = || rows.iter().map(|row| row.cells.len());
                let usual = widths()
                    .map(|width| (widths().filter(|&other| other == width && width > 1).count(), width))
                    .max();
                (widths().filter(|&width| width >= names.len()).count(), usual)
            });
            let first = by_fit.and_then(|rows| rows.into_iter().next());
            first.map(|row| Candidate { cells: names.clone(), lines_above: 0, taken: (0, 0), ..row })
        };
        let Candidate { mut dialect, cells: columns, lines_above, taken } = best.ok_or_else(|| {
            Problem::Format("no row ends in the first 512 KiB, so this is not CSV or JSON".into())
        })?;
        let (slots, present) = layout.assign(&columns)?;
        layout.require(present, &columns)?;
        dialect.width =
            columns.iter().rposition(|name| !matches!(name.trim(), "" | "_")).map_or(0, |last| last + 1);
        (dialect.slots, dialect.is_open_ended) = (slots, !has_header);
        dialect.present = present;
        if has_header {
            dialect.columns.clone_from(&columns);
        }
        dialect.detect_mark(head);
        Ok((dialect, Header { columns, present, lines_above, is_archive: false }, taken))
    }

    /// Sets the decimal mark from the first rows of the file.
    pub(super) fn detect_mark(&mut self, head: &[u8]) {
        self.mark =
            if self.delimiter == b';' && has_decimal_commas(head) { Mark::Comma } else { Mark::Point };
    }

    /// Returns the number of cells in a row, or `None` if its quoting is malformed.
    pub(super) fn count_cells(&self, row: &[u8]) -> Option<usize> {
        self.cells(&String::from_utf8_lossy(row)).try_fold(0, |count, cell| cell.ok().map(|_| count + 1))
    }

    fn candidates(&self, head: &[u8], ended: bool) -> Vec<Candidate> {
        let (mut rows, mut at, mut line, mut lines_above) = (Vec::new(), 0, 0, 0);
        while at < head.len() && rows.len() < HEADER_ROWS {
            let (text, taken, lines) = match self.cut(&head[at..], ended) {
                Cut::Row { text, taken, lines } => {
                    (Some(String::from_utf8_lossy(&head[at..][text])), taken, lines)
                }
                Cut::Gap { taken, lines } => (None, taken, lines),
                Cut::More => break,
            };
            (at, line) = (at + taken, line + lines);
            if let Some(text) = text {
                let cells = self.cells(&text).map(|cell| cell.map(Cow::into_owned)).collect::<Result<_, _>>();
                let cells = cells.unwrap_or_else(|_| vec![text.to_string()]);
                rows.push(Candidate {
                    dialect: Self { header_bytes: text.len(), ..self.clone() },
                    cells,
                    lines_above,
                    taken: (at, line),
                });
                lines_above += lines;
            }
        }
        rows
    }

    /// Cuts the next row from `bytes`. Quoted cells may span lines only if the resulting row is well formed and has a
    /// valid width and size. Otherwise only the first line is cut, so a stray quote cannot swallow later rows.
    #[inline]
    pub(super) fn cut(&self, bytes: &[u8], ended: bool) -> Cut {
        let is_blank = |byte| byte == self.delimiter || byte == b'"';
        let first = memchr::memchr2(self.line_end, b'"', bytes);
        if first.is_none_or(|at| bytes[at] == self.line_end) {
            return cut_line(bytes, first, ended, is_blank);
        }
        let first_line = || cut_line(bytes, memchr::memchr(self.line_end, bytes), ended, is_blank);
        let can_wait = !ended && bytes.len() <= MAX_ROW_BYTES;
        let end = |escape| match self.row_end(bytes, escape) {
            Ok((end, _)) if end == bytes.len() && can_wait => Err(Cut::More),
            Err(BadQuote::Unclosed) if can_wait => Err(Cut::More),
            found => {
                Ok(found.ok().filter(|&(end, cells)| self.fits(cells) && end <= MAX_ROW_BYTES).map(|it| it.0))
            }
        };
        let line = || &bytes[..memchr::memchr(self.line_end, bytes).unwrap_or(bytes.len())];
        let end = match end(Escape::Doubled) {
            Ok(Some(end)) if !bytes[..end].contains(&self.line_end) => Ok(Some(end)),
            _ if self.escape(line()) == Escape::Backslash => return first_line(),
            Ok(None) if self.may_have_backslashes(line()) => end(Escape::Backslash),
            other => other,
        };
        let end = match end {
            Ok(Some(end)) => end,
            Ok(None) => return first_line(),
            Err(more) => return more,
        };
        match cut_line(bytes, (end < bytes.len()).then_some(end), ended, is_blank) {
            Cut::Row { text, taken, .. } => {
                Cut::Row { text, taken, lines: count_lines(&bytes[..end], self.line_end) + 1 }
            }
            _ => first_line(),
        }
    }

    /// Returns where the row at the start of `bytes` ends, and its number of cells.
    #[inline]
    fn row_end(&self, bytes: &[u8], escape: Escape) -> Result<(usize, usize), BadQuote> {
        let (mut at, mut cells) = (0, 1);
        loop {
            let Span { end, .. } = self.span(bytes, at, escape)?;
            if bytes.get(end) != Some(&self.delimiter) {
                return Ok((end, cells));
            }
            (at, cells) = (end + 1, cells + 1);
        }
    }

    fn fits(&self, cells: usize) -> bool {
        cells >= self.width && (self.is_open_ended || cells <= self.slots.len())
    }

    fn may_have_backslashes(&self, row: &[u8]) -> bool {
        self.delimiter != b'\t' && memchr::memmem::find(row, b"\\\"").is_some()
    }

    /// Returns how a whole row escapes its quotes. Backslashes are assumed only if the row is well formed with them,
    /// and not without them.
    fn escape(&self, row: &[u8]) -> Escape {
        let is_whole =
            |escape| self.row_end(row, escape).is_ok_and(|(end, cells)| end == row.len() && self.fits(cells));
        match self.may_have_backslashes(row) && !is_whole(Escape::Doubled) && is_whole(Escape::Backslash) {
            true => Escape::Backslash,
            false => Escape::Doubled,
        }
    }

    /// Fills `cells` from a row that has the right width and no escaped quote. Returns false for any other row, which
    /// must go through [`Self::full`]. `marks` must mark the delimiter.
    #[inline]
    pub(super) fn plain<'t>(&self, text: &'t str, marks: RowMarks<'_>, cells: &mut [&'t str]) -> bool {
        let (bytes, mut at) = (text.as_bytes(), 0);
        for slot in &self.slots {
            if at > bytes.len() {
                return false;
            }
            let end = marks.next(at).min(bytes.len());
            let span = match bytes.get(end).is_none_or(|&byte| byte == self.delimiter) {
                true => Ok(Span { text: at..end, has_escapes: false, end }),
                false => self.span(bytes, at, Escape::Doubled),
            };
            let Ok(span @ Span { has_escapes: false, .. }) = span else { return false };
            if let Some(slot) = *slot {
                cells[slot] = clean(unguard(&text[span.text]));
            }
            at = span.end + 1;
        }
        self.is_open_ended || at > text.len()
    }

    /// Splits and unescapes any row, and returns its cells by slot. Fails on malformed quoting or a wrong cell count.
    pub(super) fn full<'t>(&self, text: &'t str, layout: &Layout<'_>) -> Result<Vec<Cow<'t, str>>, Fault> {
        let malformed = |message: String| Fault::new(Rejection::Malformed, message);
        let mut cells = vec![Cow::Borrowed(""); layout.slots()];
        let (mut count, mut has_extra) = (0, false);
        for cell in self.cells(text) {
            let cell = cell.map_err(|quote| match quote {
                BadQuote::Unclosed => malformed(format!("the quote in cell {} is not closed", count + 1)),
                BadQuote::Stray => malformed(format!(
                    "cell {} has text after its closing quote; double any inner quotes",
                    count + 1
                )),
            })?;
            match self.slots.get(count) {
                Some(Some(slot)) => cells[*slot] = Cow::Owned(unguard(&cell).to_owned()),
                Some(None) => {}
                None => has_extra |= !self.is_open_ended && !cell.trim().is_empty(),
            }
            count += 1;
        }
        if count < self.width || has_extra {
            let hint = if has_extra { "; quote any cell that holds the delimiter" } else { "" };
            return Err(malformed(format!(
                "the row has {count} cells for {} columns{hint}",
                self.slots.len()
            )));
        }
        Ok(cells)
    }

    /// Returns the cells of a row by column, up to any whose quoting is malformed.
    pub(super) fn split<'t>(&self, text: &'t str) -> Vec<Cow<'t, str>> {
        self.cells(text).map_while(Result::ok).collect()
    }

    fn cells<'t>(&self, text: &'t str) -> impl Iterator<Item = Result<Cow<'t, str>, BadQuote>> {
        let (mut at, escape) = (0, self.escape(text.as_bytes()));
        std::iter::from_fn(move || {
            let span = (at <= text.len()).then(|| self.span(text.as_bytes(), at, escape))?;
            at = span.as_ref().map_or(text.len(), |span| span.end) + 1;
            Some(span.map(|span| match span.has_escapes {
                true if escape == Escape::Backslash => {
                    let parts = text[span.text].split("\\\\").map(|part| part.replace("\\\"", "\""));
                    Cow::Owned(parts.collect::<Vec<_>>().join("\\"))
                }
                true => Cow::Owned(text[span.text].replace("\"\"", "\"")),
                false => Cow::Borrowed(&text[span.text]),
            }))
        })
    }

    /// Finds the extent of the cell that starts at `start`.
    #[inline]
    fn span(&self, bytes: &[u8], start: usize, escape: Escape) -> Result<Span, BadQuote> {
        let ends_cell = |byte: &u8| *byte == self.delimiter || *byte == self.line_end;
        let bare = || {
            let end = bytes[start..].iter().position(ends_cell).map_or(bytes.len(), |length| start + length);
            Span { text: start..end, has_escapes: false, end }
        };
        let opening =
            start + bytes[start..].iter().take_while(|&&byte| byte == b' ' && byte != self.delimiter).count();
        if bytes.get(opening) != Some(&b'"') {
            return Ok(bare());
        }
        let (mut at, mut has_escapes) = (opening + 1, false);
        let quoted = loop {
            let Some(closing) = memchr::memchr(b'"', &bytes[at..]).map(|length| at + length) else {
                break Err(BadQuote::Unclosed);
            };
            let backslashes = || bytes[at..closing].iter().rev().take_while(|&&byte| byte == b'\\').count();
            if escape == Escape::Backslash && backslashes() % 2 == 1 {
                (at, has_escapes) = (closing + 1, true);
                continue;
            } else if escape == Escape::Doubled && bytes.get(closing + 1) == Some(&b'"') {
                (at, has_escapes) = (closing + 2, true);
                continue;
            }
            let padding = bytes[closing + 1..]
                .iter()
                .take_while(|byte| matches!(byte, b' ' | b'\r') && !ends_cell(byte));
            let end = closing + 1 + padding.count();
            let span = Span { text: opening + 1..closing, has_escapes, end };
            break if bytes.get(end).is_none_or(ends_cell) { Ok(span) } else { Err(BadQuote::Stray) };
        };
        // Tab-separated logs seldom quote, so in them a quote that encloses no cell of this line is ordinary text.
        match quoted {
            Ok(span) if self.delimiter == b'\t' && self.swallows_a_row(&bytes[span.text.clone()]) => {
                Ok(bare())
            }
            Err(BadQuote::Stray) if self.delimiter == b'\t' => Ok(bare()),
            Err(BadQuote::Unclosed) if self.delimiter == b'\t' && !bytes.contains(&self.line_end) => {
                Ok(bare())
            }
            quoted => quoted,
        }
    }

    fn swallows_a_row(&self, cell: &[u8]) -> bool {
        cell.contains(&self.line_end) && cell.contains(&self.delimiter)
    }
}

/// Returns whether some cell in the start of a semicolon-separated file is a number with a decimal comma.
fn has_decimal_commas(head: &[u8]) -> bool {
    head.split(|byte| b";\r\n\"-".contains(byte)).any(|cell| {
        let parts = || cell.trim_ascii().split(|&byte| byte == b',');
        parts().count() == 2 && parts().all(|part| !part.is_empty() && part.iter().all(u8::is_ascii_digit))
    })
}

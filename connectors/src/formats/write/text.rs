//! Writes rows of results as CSV or JSON lines, through a buffer.

use std::io::{self, Write};

use clicktally_dataflow::Minute;

use super::cell::{Cell, Column, Format};
use crate::formats::formula::needs_guard;

const BUFFER_BYTES: usize = 1 << 16;
const DAY_MINUTES: u32 = 24 * 60;

/// Formats a minute as RFC 3339 in UTC, such as `2026-05-28T20:26:00Z`.
pub fn format_minute(minute: Minute) -> String {
    jiff::Timestamp::from_second(i64::from(minute) * 60).unwrap_or(jiff::Timestamp::MAX).to_string()
}

pub(super) struct Writer<W> {
    out: W,
    lines: Lines,
}

/// Rows of CSV or JSON lines in memory. Any thread can format some, for [`Sheet::append`](super::Sheet::append).
#[derive(Clone)]
pub struct Lines {
    format: Format,
    columns: Vec<Column>,
    buffer: Vec<u8>,
    /// The number of the last day written, and a formatted time on that day. Most rows reuse its date part.
    day: (u32, String),
}

impl<W: Write> Writer<W> {
    pub(super) fn new(out: W, format: Format, columns: Vec<Column>) -> Self {
        let names: Vec<_> = columns.iter().map(|column| column.name()).collect();
        let buffer =
            if format == Format::JsonLines { Vec::new() } else { (names.join(",") + "\n").into_bytes() };
        Self { out, lines: Lines { format, columns, buffer, day: (0, format_minute(0)) } }
    }

    pub(super) fn blank_lines(&self) -> Lines {
        Lines { buffer: Vec::new(), ..self.lines.clone() }
    }

    pub(super) fn append(&mut self, lines: &Lines) -> io::Result<()> {
        self.empty_buffer()?;
        self.out.write_all(&lines.buffer)
    }

    #[inline]
    pub(super) fn row<'a>(&mut self, cells: impl IntoIterator<Item = Cell<'a>>) -> io::Result<()> {
        self.lines.row(cells)?;
        if self.lines.buffer.len() < BUFFER_BYTES { Ok(()) } else { self.empty_buffer() }
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        self.empty_buffer()?;
        self.out.flush()
    }

    fn empty_buffer(&mut self) -> io::Result<()> {
        self.out.write_all(&self.lines.buffer).map(|()| self.lines.buffer.clear())
    }
}

impl Lines {
    /// Appends a row, which must have one cell of the matching type for each column.
    #[inline]
    pub fn row<'a>(&mut self, cells: impl IntoIterator<Item = Cell<'a>>) -> io::Result<()> {
        // Unlike a `for` loop, `try_for_each` runs each part of a chained iterator as its own loop,
        // which is much faster.
        cells.into_iter().enumerate().try_for_each(|(index, cell)| self.cell(index, cell))?;
        self.buffer.extend((self.format == Format::JsonLines).then_some(b'}'));
        self.buffer.push(b'\n');
        Ok(())
    }

    #[inline(always)]
    fn cell(&mut self, index: usize, cell: Cell<'_>) -> io::Result<()> {
        let is_json = self.format == Format::JsonLines;
        if is_json {
            let opening = if index == 0 { "{\"" } else { ",\"" };
            [opening, self.columns[index].name(), "\":"]
                .iter()
                .for_each(|part| self.buffer.extend(part.as_bytes()));
        } else if index > 0 {
            self.buffer.push(b',');
        }
        match cell {
            Cell::Text(text) if is_json => {
                serde_json::to_writer(&mut self.buffer, &String::from_utf8_lossy(text))?
            }
            Cell::Text(text) => self.csv_text(text),
            Cell::Number(number) => self.buffer.extend(itoa::Buffer::new().format(number).as_bytes()),
            Cell::Flag(flag) => self.buffer.extend(if flag { "true" } else { "false" }.as_bytes()),
            Cell::Time(minute) => {
                self.buffer.extend(is_json.then_some(b'"'));
                self.time(minute);
                self.buffer.extend(is_json.then_some(b'"'));
            }
            Cell::Money(amount) | Cell::Price(Some(amount)) if is_json => {
                write!(self.buffer, "\"{amount}\"")?
            }
            Cell::Money(amount) | Cell::Price(Some(amount)) | Cell::Fraction(Some(amount)) => {
                write!(self.buffer, "{amount}")?
            }
            Cell::Price(None) | Cell::Fraction(None) => {
                self.buffer.extend(if is_json { &b"null"[..] } else { b"" })
            }
            Cell::Instant(unix_ms) => {
                let quote = if is_json { "\"" } else { "" };
                write!(self.buffer, "{quote}{}{quote}", format_instant(unix_ms).unwrap_or_default())?
            }
        }
        Ok(())
    }

    #[inline]
    fn csv_text(&mut self, text: &[u8]) {
        // Semicolons and tabs force quoting too: a spreadsheet may split on them and find a formula after one.
        let is_quoted = text.iter().any(|byte| matches!(byte, b',' | b'"' | b'\n' | b'\r' | b';' | b'\t'));
        self.buffer.extend(is_quoted.then_some(b'"'));
        self.buffer.extend((self.format == Format::Csv && needs_guard(text)).then_some(b'\''));
        if !is_quoted {
            return self.buffer.extend(text);
        }
        for &byte in text {
            self.buffer.extend(std::iter::repeat_n(byte, if byte == b'"' { 2 } else { 1 }));
        }
        self.buffer.push(b'"');
    }

    #[inline]
    fn time(&mut self, minute: Minute) {
        if self.day.0 != minute / DAY_MINUTES {
            self.day = (minute / DAY_MINUTES, format_minute(minute));
        }
        let (hour, minute) = ((minute % DAY_MINUTES / 60) as u8, (minute % 60) as u8);
        self.buffer.extend(&self.day.1.as_bytes()[.."2026-05-28T".len()]);
        self.buffer.extend([
            b'0' + hour / 10,
            b'0' + hour % 10,
            b':',
            b'0' + minute / 10,
            b'0' + minute % 10,
        ]);
        self.buffer.extend(b":00Z");
    }
}

/// Formats Unix milliseconds as RFC 3339. Zero stands for never, and gives `None`.
pub fn format_instant(unix_ms: i64) -> Option<String> {
    jiff::Timestamp::from_millisecond(unix_ms).ok().filter(|_| unix_ms > 0).map(|time| time.to_string())
}

//! Writes rows of results one at a time, in any of the output formats.

use std::io::{self, Write};

use super::cell::{Cell, Column, Format};
use super::text::Lines;
use super::{parquet, text};

/// A streaming writer for one file of results. Call [`Self::finish`] after the last row.
pub struct Sheet<W: Write + Send>(Writer<W>);

enum Writer<W: Write + Send> {
    Text(text::Writer<W>),
    Parquet(Box<parquet::Writer<W>>),
}

impl<W: Write + Send> Sheet<W> {
    /// Starts a file. Nothing reaches `out` until rows fill a buffer or are flushed.
    pub fn new(out: W, format: Format, columns: Vec<Column>) -> io::Result<Self> {
        Ok(Self(match format {
            Format::Parquet => Writer::Parquet(Box::new(parquet::Writer::new(out, &columns)?)),
            _ => Writer::Text(text::Writer::new(out, format, columns)),
        }))
    }

    /// Appends a row, which must have one cell of the matching type for each column.
    #[inline]
    pub fn row<'a>(&mut self, cells: impl IntoIterator<Item = Cell<'a>>) -> io::Result<()> {
        match &mut self.0 {
            Writer::Text(writer) => writer.row(cells),
            Writer::Parquet(writer) => writer.row(cells),
        }
    }

    /// Returns an empty buffer for rows of this file, or `None` for Parquet, which has no lines.
    pub fn blank_lines(&self) -> Option<Lines> {
        if let Writer::Text(writer) = &self.0 { Some(writer.blank_lines()) } else { None }
    }

    /// Appends the rows of a buffer that [`Self::blank_lines`] gave.
    pub fn append(&mut self, lines: &Lines) -> io::Result<()> {
        match &mut self.0 {
            Writer::Text(writer) => writer.append(lines),
            Writer::Parquet(_) => Err(io::Error::other("Parquet takes no lines of text")),
        }
    }

    /// Flushes the buffered rows to the output. Does nothing for Parquet, which cannot be read until it is finished.
    pub fn flush(&mut self) -> io::Result<()> {
        match &mut self.0 {
            Writer::Text(writer) => writer.flush(),
            Writer::Parquet(_) => Ok(()),
        }
    }

    /// Writes the remaining rows and, for Parquet, the footer, and then flushes the output.
    pub fn finish(self) -> io::Result<()> {
        match self.0 {
            Writer::Text(mut writer) => writer.flush(),
            Writer::Parquet(writer) => writer.finish(),
        }
    }
}

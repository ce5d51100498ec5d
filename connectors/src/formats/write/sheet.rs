//! Writes rows in any of the formats, one at a time.

use std::io::{self, Write};

use super::cell::{Cell, Column, Format};
use super::{parquet, text};

/// A file of results that is being written.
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

    /// Adds a row: one cell of the right type for each column.
    #[inline]
    pub fn row<'a>(&mut self, cells: impl IntoIterator<Item = Cell<'a>>) -> io::Result<()> {
        match &mut self.0 {
            Writer::Text(writer) => writer.row(cells),
            Writer::Parquet(writer) => writer.row(cells),
        }
    }

    /// Passes on the rows so far, if the format can be read before its end.
    pub fn flush(&mut self) -> io::Result<()> {
        match &mut self.0 {
            Writer::Text(writer) => writer.flush(),
            Writer::Parquet(_) => Ok(()),
        }
    }

    /// Ends the file.
    pub fn finish(self) -> io::Result<()> {
        match self.0 {
            Writer::Text(mut writer) => writer.flush(),
            Writer::Parquet(writer) => writer.finish(),
        }
    }
}

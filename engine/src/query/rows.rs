//! The rows of an answer that may not fit in memory: sorted runs in a temporary file, merged as they are read.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use clicktally_dataflow::{Counts, Query, QueryError, Records, Row, Table};

/// An answer's rows. After reading them, call [`Self::finish`].
pub struct Rows {
    table: Table,
    file: Option<File>,
    /// Where each run starts in the file, and how many rows it has.
    runs: Vec<(u64, usize)>,
    failure: RefCell<Option<io::Error>>,
}

impl Rows {
    /// Answers a query in memory.
    pub fn whole(counts: &Counts, query: &Query) -> Result<Self, QueryError> {
        let table = counts.table(query, usize::MAX)?;
        Ok(Self { table, file: None, runs: Vec::new(), failure: RefCell::default() })
    }

    /// Answers a query in about `max_bytes`, with the rest in a nameless file in `folder`.
    pub fn within(
        counts: &Counts,
        query: &Query,
        max_bytes: usize,
        folder: &Path,
    ) -> Result<Self, QueryError> {
        let (mut file, mut runs) = (None, Vec::new());
        let table = counts.tables(query, max_bytes, |table| {
            let file = match &mut file {
                Some(file) => file,
                none => none.insert(tempfile::tempfile_in(folder)?),
            };
            let (start, mut rows, mut out) = (file.stream_position()?, 0, BufWriter::new(file));
            for row in table.rows() {
                bincode::serialize_into(&mut out, &row).map_err(io::Error::other)?;
                rows += 1;
            }
            runs.push((start, rows));
            out.flush()
        })?;
        Ok(Self { table, file, runs, failure: RefCell::default() })
    }

    /// See [`Table::count_users`].
    pub fn count_users(&mut self, query: &Query, clicks: &[Records]) -> i64 {
        self.table.count_users(query, clicks)
    }

    /// The rows, by labels and then by time. They end early if the file fails.
    pub fn iter(&self) -> Box<dyn Iterator<Item = Row> + '_> {
        let Some(file) = &self.file else { return Box::new(self.table.rows()) };
        let mut sources: Vec<Box<dyn Iterator<Item = Row>>> = vec![Box::new(self.table.rows())];
        for &(offset, rows) in &self.runs {
            let mut reader = BufReader::new(At(file, offset));
            let fail = |error| _ = self.failure.replace(Some(io::Error::other(error)));
            sources.push(Box::new(
                (0..rows).map_while(move |_| bincode::deserialize_from(&mut reader).map_err(fail).ok()),
            ));
        }
        let (mut heads, mut metrics) = (BinaryHeap::new(), vec![Default::default(); sources.len()]);
        let mut spent: Vec<usize> = (0..sources.len()).collect();
        Box::new(std::iter::from_fn(move || {
            for (index, row) in spent.drain(..).filter_map(|index| Some((index, sources[index].next()?))) {
                heads.push(Reverse((row.labels, row.time, index)));
                metrics[index] = row.metrics;
            }
            let Reverse((labels, time, first)) = heads.pop().filter(|_| self.failure.borrow().is_none())?;
            let mut row = Row { labels, time, metrics: metrics[first] };
            spent.push(first);
            while let Some(&Reverse((_, _, index))) =
                heads.peek().filter(|it| (&it.0.0, it.0.1) == (&row.labels, time))
            {
                row.metrics += metrics[index];
                spent.push(index);
                heads.pop();
            }
            Some(row)
        }))
    }

    /// Fails if the rows that were read ended early.
    pub fn finish(self) -> Result<(), QueryError> {
        self.failure.take().map_or(Ok(()), |error| Err(error.into()))
    }
}

/// Reads a file from an offset of its own.
struct At<'a>(&'a File, u64);

impl Read for At<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(buffer, self.1).inspect(|&count| self.1 += count as u64)
    }
}

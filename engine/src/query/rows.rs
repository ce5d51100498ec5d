//! Query results that may not fit in memory. Sorted runs spill to a temporary file and are merged as they are read.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io::{self, Read, Write};
use std::path::Path;

use clicktally_dataflow::format::encode;
use clicktally_dataflow::{Counts, Query, QueryError, Records, Row, Table};

use crate::env::fs::File;

/// The number of rows that are written and read together.
const BLOCK_ROWS: usize = 256;

/// The rows of a query result. After reading them, call [`Self::finish`] to learn of any read error.
pub struct Rows {
    /// The rows that stayed in memory.
    table: Table,
    file: Option<File>,
    /// Where each run starts in the file, and the size of each of its blocks.
    runs: Vec<(u64, Vec<usize>)>,
    /// The error that ended an iteration early, if any.
    failure: RefCell<Option<io::Error>>,
}

impl Rows {
    /// Runs a query entirely in memory.
    pub fn whole(counts: &Counts, query: &Query) -> Result<Self, QueryError> {
        let table = counts.table(query, usize::MAX)?;
        Ok(Self { table, file: None, runs: Vec::new(), failure: RefCell::default() })
    }

    /// Runs a query in about `max_bytes` of memory, and spills the rest to an unnamed temporary file in `folder`.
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
                none => none.insert(File::temporary(folder)?),
            };
            let (start, mut rows, mut blocks) = (file.size()?, table.rows().peekable(), Vec::new());
            while rows.peek().is_some() {
                let block = encode(&Vec::from_iter(rows.by_ref().take(BLOCK_ROWS)));
                file.write_all(&block)?;
                blocks.push(block.len());
            }
            runs.push((start, blocks));
            Ok(())
        })?;
        Ok(Self { table, file, runs, failure: RefCell::default() })
    }

    /// Fills in `unique_users` and returns the number of distinct users in all rows. See [`Table::count_users`].
    pub fn count_users(&mut self, query: &Query, clicks: &[Records]) -> i64 {
        self.table.count_users(query, clicks)
    }

    /// Returns the rows, sorted by labels and then by time. The iterator ends early if the file cannot be read.
    pub fn iter(&self) -> Box<dyn Iterator<Item = Row> + '_> {
        let Some(file) = &self.file else { return Box::new(self.table.rows()) };
        let mut sources: Vec<Box<dyn Iterator<Item = Row>>> = vec![Box::new(self.table.rows())];
        for (offset, blocks) in &self.runs {
            let mut reader = file.reader(*offset);
            let mut read = move |bytes: &usize| {
                let mut block = vec![0; *bytes];
                reader.read_exact(&mut block)?;
                bincode::deserialize::<Vec<Row>>(&block).map_err(io::Error::other)
            };
            let fail = |error| _ = self.failure.replace(Some(error));
            sources.push(Box::new(
                blocks.iter().map_while(move |bytes| read(bytes).map_err(fail).ok()).flatten(),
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

    /// Returns an error if a failed read of the temporary file cut the rows short.
    pub fn finish(self) -> Result<(), QueryError> {
        self.failure.take().map_or(Ok(()), |error| Err(error.into()))
    }
}

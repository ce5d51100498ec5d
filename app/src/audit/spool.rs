//! Sorts records into numbered buckets through a nameless file, to be worked on a few buckets at a time.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use clicktally_dataflow::{Record, Records};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A record takes about so many times its own size while `batch` works on it.
const BLOAT: usize = 12;

/// Spreads keys over few enough buckets that each piece in the file is worth its read.
pub fn bucket(key: &[u8]) -> u32 {
    crc32fast::hash(key) % 2048
}

/// Records, each with a tag.
pub struct Spool<T> {
    file: File,
    length: u64,
    /// Where each bucket's pieces are in the file.
    pieces: BTreeMap<u32, Vec<(u64, usize)>>,
    open: hashbrown::HashMap<u32, (Records, Vec<T>)>,
    open_bytes: usize,
    max_bytes: usize,
}

/// The records of some buckets.
pub struct Lot<T> {
    /// Which.
    pub buckets: Range<u32>,
    pieces: Vec<(Records, Vec<T>)>,
}

impl<T> Lot<T> {
    /// In no order.
    pub fn iter(&self) -> impl Iterator<Item = (Record<'_>, &T)> {
        self.pieces.iter().flat_map(|(records, tags)| records.iter().zip(tags))
    }
}

impl<T: Serialize + DeserializeOwned> Spool<T> {
    /// One that takes about `max_bytes` of memory, with the work on a lot.
    pub fn new(folder: &Path, max_bytes: usize) -> io::Result<Self> {
        let (pieces, open, max_bytes) = (BTreeMap::new(), Default::default(), max_bytes.max(1 << 20));
        Ok(Self { file: tempfile::tempfile_in(folder)?, length: 0, pieces, open, open_bytes: 0, max_bytes })
    }

    /// Adds a record to a bucket.
    pub fn push(&mut self, bucket: u32, record: Record<'_>, tag: T) -> io::Result<()> {
        let (records, tags) = self.open.entry(bucket).or_default();
        let before = records.size_bytes();
        records.push_record(record);
        tags.push(tag);
        self.open_bytes += records.size_bytes() - before + size_of::<T>();
        if self.open_bytes < self.max_bytes / 4 { Ok(()) } else { self.write() }
    }

    /// Visits lots that between them cover every bucket there could be, in order. A bucket is never split.
    pub fn drain<E: From<io::Error>>(
        mut self,
        mut visit: impl FnMut(Lot<T>) -> Result<(), E>,
    ) -> Result<(), E> {
        self.write()?;
        let (mut lot, mut size_bytes) = (Lot { buckets: 0..u32::MAX, pieces: Vec::new() }, 0);
        for (&bucket, pieces) in &self.pieces {
            if size_bytes >= self.max_bytes / BLOAT {
                lot.buckets.end = bucket;
                visit(std::mem::replace(&mut lot, Lot { buckets: bucket..u32::MAX, pieces: Vec::new() }))?;
                size_bytes = 0;
            }
            for &(offset, length) in pieces {
                let mut bytes = vec![0; length];
                self.file.read_exact_at(&mut bytes, offset)?;
                lot.pieces.push(bincode::deserialize(&bytes).map_err(io::Error::other)?);
                size_bytes += length;
            }
        }
        visit(lot)
    }

    fn write(&mut self) -> io::Result<()> {
        let mut out = io::BufWriter::with_capacity(1 << 18, &self.file);
        for (bucket, piece) in self.open.drain() {
            let bytes = bincode::serialize(&piece).map_err(io::Error::other)?;
            out.write_all(&bytes)?;
            self.pieces.entry(bucket).or_default().push((self.length, bytes.len()));
            self.length += bytes.len() as u64;
        }
        self.open_bytes = 0;
        out.flush()
    }
}

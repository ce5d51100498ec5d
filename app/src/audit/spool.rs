//! Partitions records into numbered buckets in a temporary file, so that more records than fit in memory can be
//! processed a few buckets at a time.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use clicktally_connectors::map_in_order;
use clicktally_dataflow::{Record, Records};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The approximate factor by which a record grows in memory while `clicktally-batch` processes it.
const BLOAT: usize = 12;

/// The size from which [`Spool::map`] ends a lot. What `clicktally-batch` makes of it stays in the processor's cache.
const SMALL_LOT_BYTES: usize = 1 << 17;

/// Hashes a key to a bucket. Buckets are few, so that each chunk in the file is large enough to be worth a read.
pub fn bucket(key: &[u8]) -> u32 {
    crc32fast::hash(key) % 2048
}

/// A disk-backed collection of records, grouped by bucket. Each record carries a tag of type `T`.
pub struct Spool<T> {
    file: File,
    length: u64,
    /// The offset and length of each of a bucket's chunks in the file.
    pieces: BTreeMap<u32, Vec<(u64, usize)>>,
    /// The records and tags that are not yet written to the file, by bucket.
    open: hashbrown::HashMap<u32, (Records, Vec<T>)>,
    open_bytes: usize,
    max_bytes: usize,
}

/// The records of a range of buckets, loaded into memory.
pub struct Lot<T> {
    /// The bucket numbers that this lot covers.
    pub buckets: Range<u32>,
    pieces: Vec<(Records, Vec<T>)>,
}

impl<T> Lot<T> {
    /// Iterates over the records and their tags, in no particular order.
    pub fn iter(&self) -> impl Iterator<Item = (Record<'_>, &T)> {
        self.pieces.iter().flat_map(|(records, tags)| records.iter().zip(tags))
    }
}

impl<T: Serialize + DeserializeOwned> Spool<T> {
    /// Creates a spool in `folder` that uses about `max_bytes` of memory, including the caller's work on each lot.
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

    /// Visits the records one lot at a time, in bucket order. The lots' ranges together cover every possible bucket,
    /// even the empty ones, and a bucket is never split between lots.
    pub fn drain<E: From<io::Error>>(
        mut self,
        mut visit: impl FnMut(Lot<T>) -> Result<(), E>,
    ) -> Result<(), E> {
        self.write()?;
        self.lots(self.max_bytes / BLOAT).into_iter().try_for_each(|(buckets, _)| visit(self.load(buckets)?))
    }

    /// Works like [`Self::drain`] with small lots, which `map` takes on all cores, or on as many as the memory allows.
    /// `map` can [load](Self::load) other buckets too. `consume` gets the results in bucket order.
    pub(super) fn map<U: Send, E: From<io::Error> + Send>(
        mut self,
        map: impl Fn(&Self, Lot<T>) -> Result<U, E> + Sync,
        mut consume: impl FnMut(U) -> Result<(), E>,
    ) -> Result<(), E>
    where
        T: Sync,
    {
        self.write()?;
        let lots = self.lots(SMALL_LOT_BYTES.min(self.max_bytes / BLOAT));
        let largest = lots.iter().map(|(_, bytes)| *bytes).fold(1, usize::max);
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = (self.max_bytes / BLOAT / largest).clamp(1, cores.min(lots.len()));
        let map = |(buckets, _)| map(&self, self.load(buckets)?);
        map_in_order(lots.into_iter(), (threads, threads * 4), map, |result| consume(result?))
    }

    /// Reads some buckets from the file.
    pub(super) fn load(&self, buckets: Range<u32>) -> io::Result<Lot<T>> {
        let read = |&(offset, length): &(u64, usize)| {
            let mut bytes = vec![0; length];
            self.file.read_exact_at(&mut bytes, offset)?;
            bincode::deserialize(&bytes).map_err(io::Error::other)
        };
        let pieces = self.pieces.range(buckets.clone()).flat_map(|(_, pieces)| pieces).map(read);
        Ok(Lot { pieces: pieces.collect::<io::Result<_>>()?, buckets })
    }

    /// Divides all buckets into ranges that each end once they have `lot_bytes`, and returns each with its size.
    fn lots(&self, lot_bytes: usize) -> Vec<(Range<u32>, usize)> {
        let (mut lots, mut start, mut size_bytes) = (Vec::new(), 0, 0);
        for (&bucket, pieces) in &self.pieces {
            if size_bytes >= lot_bytes {
                lots.push((std::mem::replace(&mut start, bucket)..bucket, std::mem::take(&mut size_bytes)));
            }
            size_bytes += pieces.iter().map(|(_, length)| length).sum::<usize>();
        }
        lots.push((start..u32::MAX, size_bytes));
        lots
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

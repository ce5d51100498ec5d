//! Writes an [SSTable](super::sstable) in one pass and in little memory.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use clicktally_dataflow::Partition;

use super::block::BlockWriter;
use super::filter::FilterWriter;
use super::sstable::{Extent, FORMAT, Footer, SsTable};
use crate::env::fs::{self, File, Mode};
use crate::env::{FileError, PREAMBLE_BYTES};

const BLOCK_BYTES: usize = 4000;
/// The number of bytes between syncs of a growing file. Without these syncs, the WAL's next fsync could have to wait
/// for the whole file to be flushed.
const SYNC_BYTES: u64 = 8 << 20;

/// The writer of one SSTable. Dropping it unfinished deletes the file.
pub(super) struct SsTableWriter {
    pub(super) partition: Partition,
    number: u64,
    out: Output,
    data: BlockWriter,
    index: BlockWriter,
    filter: Option<FilterWriter>,
    footer: Footer,
}

struct Output {
    path: PathBuf,
    file: BufWriter<File>,
    length: u64,
    is_durable: bool,
    is_finished: bool,
}

impl SsTableWriter {
    /// Creates the file. An SSTable of [`Partition::Ids`] also gets a Bloom filter, sized for `entries` ids.
    pub(super) fn create(
        folder: &Path,
        number: u64,
        partition: Partition,
        entries: u64,
        is_durable: bool,
    ) -> Result<Self, FileError> {
        let path = SsTable::path(folder, number);
        let mut file = BufWriter::with_capacity(
            1 << 18,
            File::open(&path, Mode::Replace).map_err(FileError::at(&path))?,
        );
        file.write_all(&FORMAT.preamble()).map_err(FileError::at(&path))?;
        let out = Output { path, file, length: PREAMBLE_BYTES, is_durable, is_finished: false };
        let filter = (partition == Partition::Ids).then(|| FilterWriter::new(entries));
        let (data, index, footer) = Default::default();
        Ok(Self { partition, number, out, data, index, filter, footer })
    }

    /// Appends an entry. Keys must be in strictly ascending order.
    #[inline]
    pub(super) fn put(&mut self, key: &[u8], value: &[u8]) -> Result<(), FileError> {
        self.footer.entries += 1;
        if let Some((keyspace, minute)) = self.partition.date(key) {
            let span = &mut self.footer.spans[keyspace as usize];
            let start = if span.end == 0 { minute } else { span.start.min(minute) };
            *span = start..span.end.max(minute + 1);
        }
        if let Some((filter, hash)) =
            self.filter.as_mut().zip(key.first_chunk().copied().map(u64::from_be_bytes))
        {
            while let Some(chunk) = filter.chunk_before(Some(hash)) {
                self.footer.filter_chunks.push(self.out.write(&chunk)?);
            }
            filter.insert(hash);
        }
        self.data.put(key, value);
        if self.data.bytes.len() < BLOCK_BYTES { Ok(()) } else { self.end_block(false) }
    }

    /// Writes the footer and opens the SSTable for reading. If it has no entries, deletes the file and returns `None`.
    pub(super) fn finish(mut self) -> Result<Option<SsTable>, FileError> {
        if self.footer.entries == 0 {
            return Ok(None);
        }
        self.end_block(true)?;
        if let Some(filter) = &mut self.filter {
            self.footer.filter_blocks = filter.blocks;
            while let Some(chunk) = filter.chunk_before(None) {
                self.footer.filter_chunks.push(self.out.write(&chunk)?);
            }
        }
        let footer = self.out.write(&self.footer.encode())?;
        self.out.write(&footer.to_bytes())?;
        self.out.sync().map_err(FileError::at(&self.out.path))?;
        let sstable = SsTable::open(self.out.path.parent().unwrap_or(Path::new("")), self.number)?;
        self.out.is_finished = true;
        Ok(Some(sstable))
    }

    /// Writes the current data block, and also the current index block if that is full or `is_last` is set.
    fn end_block(&mut self, is_last: bool) -> Result<(), FileError> {
        if !self.data.bytes.is_empty() {
            self.index.put(&self.data.key, &self.out.write(&self.data.bytes)?.to_bytes());
            self.data.bytes.clear();
        }
        if self.index.bytes.len() >= if is_last { 1 } else { BLOCK_BYTES } {
            self.footer.root.push((self.index.key.clone(), self.out.write(&self.index.bytes)?));
            self.index.bytes.clear();
        }
        Ok(())
    }
}

impl Output {
    /// Appends `bytes` and their CRC-32, and returns the extent of `bytes`.
    fn write(&mut self, bytes: &[u8]) -> Result<Extent, FileError> {
        let extent = Extent { offset: self.length, length: bytes.len() as u64 };
        self.length += extent.length + 4;
        let is_due = self.length / SYNC_BYTES > extent.offset / SYNC_BYTES;
        (self.file.write_all(bytes))
            .and_then(|()| self.file.write_all(&crc32fast::hash(bytes).to_le_bytes()))
            .and_then(|()| if is_due { self.sync() } else { Ok(()) })
            .map_err(FileError::at(&self.path))?;
        Ok(extent)
    }

    fn sync(&mut self) -> io::Result<()> {
        self.file.flush()?;
        if self.is_durable { self.file.get_ref().sync() } else { Ok(()) }
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        if !self.is_finished {
            // If this fails, the next start deletes the file.
            let _ = fs::remove(&self.path);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use rand::rngs::Xoshiro256PlusPlus;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::lsm::filter::Filter;

    /// Writes an SSTable with enough ids for several index blocks and filter chunks, and returns their sorted hashes
    /// too.
    fn written() -> (tempfile::TempDir, SsTable, Vec<u64>) {
        let (folder, mut random) = (tempfile::tempdir().unwrap(), Xoshiro256PlusPlus::seed_from_u64(1));
        let mut hashes: Vec<u64> = (0..300_000).map(|_| random.random::<u64>() & !1).collect();
        hashes.sort_unstable();
        let mut writer = SsTableWriter::create(folder.path(), 1, Partition::Ids, 300_000, false).unwrap();
        hashes.iter().for_each(|&hash| writer.put(&key(hash), &value(hash)).unwrap());
        (folder, writer.finish().unwrap().unwrap(), hashes)
    }

    fn key(hash: u64) -> Vec<u8> {
        [&hash.to_be_bytes()[..], &[1]].concat()
    }

    fn value(hash: u64) -> Vec<u8> {
        vec![7; if hash.is_multiple_of(9998) { 20_000 } else { hash as usize % 5 }]
    }

    #[test]
    fn a_layer_steps_and_seeks_across_its_blocks() {
        let (_folder, sstable, hashes) = written();
        assert!(sstable.footer.root.len() > 5);
        for stride in [1, 7, 300, 70_001] {
            let mut cursor = sstable.cursor();
            for pair in hashes.windows(2).step_by(stride + 1) {
                cursor.seek(&key(pair[0] - stride as u64 % 2)).unwrap();
                cursor.seek(&[0]).unwrap();
                for &hash in pair {
                    assert_eq!(cursor.entry(), Some((&key(hash)[..], &value(hash)[..])));
                    cursor.step().unwrap();
                }
            }
            cursor.seek(&[255; 9]).unwrap();
            assert_eq!(cursor.entry(), None);
        }
    }

    #[test]
    fn a_filter_never_denies_an_id_however_little_of_it_is_in_memory() {
        let (_folder, sstable, hashes) = written();
        let others: Vec<_> = hashes.iter().map(|hash| hash + 1).collect();
        let mut filter = Filter::new(sstable.footer.filter_blocks);
        for (chunks, wrong) in [(3, 1..1000), (1, 170_000..175_000), (0, 300_000..300_001)] {
            filter.resize(chunks, |index| sstable.read(sstable.footer.filter_chunks[index])).unwrap();
            assert_eq!(filter.sift(&hashes).len(), hashes.len());
            let others: Vec<_> = others.iter().map(|hash| hash.rotate_left(32)).collect();
            assert!(wrong.contains(&filter.sift(&others).len()), "{}", filter.sift(&others).len());
        }
    }

    #[test]
    fn damage_is_an_error_that_names_the_file() {
        let (folder, sstable, _) = written();
        let (path, size) = (SsTable::path(folder.path(), 1), sstable.size_bytes as usize);
        let whole = fs::read(&path).unwrap();
        for at in [0, 20, size - 30, size - 10, size - 1] {
            let mut damaged = whole.clone();
            damaged[at] ^= 4;
            fs::write(&path, damaged).unwrap();
            let error =
                SsTable::open(folder.path(), 1).and_then(|sstable| sstable.cursor().seek(&[0])).unwrap_err();
            assert!(error.to_string().contains("000000000001.layer: corrupt at offset"), "{error}");
        }
    }
}

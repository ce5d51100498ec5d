//! Writes an [SSTable](super::sstable) in one pass and in little memory.

use std::io::{self, BufWriter, Write};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use clicktally_dataflow::Partition;

use super::block::BlockWriter;
use super::compression::compress;
use super::filter::FilterWriter;
use super::sstable::{Extent, FORMAT, Footer, SsTable};
use crate::env::fs::{self, File, Mode};
use crate::env::{FileError, PREAMBLE_BYTES};

const BLOCK_BYTES: usize = 4000;
/// The size of a data block before it is compressed. A larger one would compress better, and make a look-up slower.
const COMPRESSED_BLOCK_BYTES: usize = 16_000;
/// The number of bytes between syncs of a growing file. Without these syncs, the WAL's next fsync could have to wait
/// for the whole file to be flushed.
const SYNC_BYTES: u64 = 8 << 20;

/// What must be known of an SSTable before it is written.
#[derive(Clone, Default)]
pub(super) struct Plan {
    /// The most ids that it will hold, which sizes its Bloom filter.
    pub(super) ids: u64,
    pub(super) id_prefixes: Option<RangeInclusive<u128>>,
    pub(super) is_compressed: bool,
}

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
    /// Creates the file. An SSTable of [`Partition::Ids`] also gets a Bloom filter.
    pub(super) fn create(
        folder: &Path,
        number: u64,
        partition: Partition,
        Plan { ids, id_prefixes, is_compressed }: Plan,
        is_durable: bool,
    ) -> Result<Self, FileError> {
        let path = SsTable::path(folder, number);
        let mut file = BufWriter::with_capacity(
            1 << 18,
            File::open(&path, Mode::Replace).map_err(FileError::at(&path))?,
        );
        file.write_all(&FORMAT.preamble()).map_err(FileError::at(&path))?;
        let out = Output { path, file, length: PREAMBLE_BYTES, is_durable, is_finished: false };
        let filter = (partition == Partition::Ids).then(|| FilterWriter::new(ids));
        let footer = Footer {
            is_compressed,
            id_prefixes: id_prefixes.filter(|_| filter.is_some()),
            ..Footer::default()
        };
        let (mut data, index) = (BlockWriter::default(), BlockWriter::default());
        data.may_be_uniform = partition == Partition::Ids && !is_compressed;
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
        let block_bytes = if self.footer.is_compressed { COMPRESSED_BLOCK_BYTES } else { BLOCK_BYTES };
        if self.data.size_bytes() < block_bytes { Ok(()) } else { self.end_block(false) }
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
        if self.data.size_bytes() > 0 {
            let extent = self.data.end(|block| match self.footer.is_compressed {
                true => self.out.write(&compress(block).map_err(FileError::at(&self.out.path))?),
                false => self.out.write(block),
            })?;
            self.index.put(&self.data.key, &extent.to_bytes());
        }
        if self.index.size_bytes() >= if is_last { 1 } else { BLOCK_BYTES } {
            let extent = self.index.end(|block| self.out.write(block))?;
            self.footer.root.push((self.index.key.clone(), extent));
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
    use crate::lsm::filter::Residence;

    /// Writes an SSTable with enough ids for several index blocks and filter chunks, and returns their sorted hashes
    /// too.
    fn written(is_compressed: bool) -> (tempfile::TempDir, SsTable, Vec<u64>) {
        let (folder, mut random) = (tempfile::tempdir().unwrap(), Xoshiro256PlusPlus::seed_from_u64(1));
        let mut hashes: Vec<u64> = (0..300_000).map(|_| random.random::<u64>() & !1).collect();
        hashes.sort_unstable();
        let plan = Plan { ids: 300_000, is_compressed, ..Plan::default() };
        let mut writer = SsTableWriter::create(folder.path(), 1, Partition::Ids, plan, false).unwrap();
        hashes.iter().for_each(|&hash| writer.put(&key(hash), &value(hash)).unwrap());
        (folder, writer.finish().unwrap().unwrap(), hashes)
    }

    fn key(hash: u64) -> Vec<u8> {
        [&hash.to_be_bytes()[..], &[1]].concat()
    }

    /// The lower hashes seldom have a value, so their blocks are of both kinds.
    fn value(hash: u64) -> Vec<u8> {
        let has_value = hash >> 63 == 1 || hash.is_multiple_of(1002);
        vec![7; if hash.is_multiple_of(9998) { 20_000 } else { usize::from(has_value) * (hash as usize % 5) }]
    }

    #[test]
    fn a_layer_steps_and_seeks_across_its_blocks() {
        let tables = [false, true].map(written);
        assert!(
            tables[0].1.footer.root.len() > 5 && tables[1].1.size_bytes < tables[0].1.size_bytes * 9 / 10
        );
        for ((_, sstable, hashes), stride) in
            tables.iter().flat_map(|it| [1, 7, 300, 70_001].map(|stride| (it, stride)))
        {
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
        let (_folder, sstable, hashes) = written(false);
        let others = Vec::from_iter(hashes.iter().map(|hash| (hash + 1).rotate_left(32)).zip(0..));
        let hashes = Vec::from_iter(hashes.into_iter().zip(0..));
        for (chunks, folds, wrong) in [
            (3, 0, 1..1000),
            (3, 1, 9000..11_000),
            (3, 2, 90_000..105_000),
            (1, 0, 170_000..175_000),
            (0, 0, 300_000..300_001),
        ] {
            sstable.load_filter(Residence { chunks, folds }).unwrap();
            assert_eq!(sstable.filter.sift(&hashes), hashes);
            let found = sstable.filter.sift(&others).len();
            assert!(wrong.contains(&found), "{found}");
        }
    }

    #[test]
    fn damage_is_an_error_that_names_the_file() {
        let (folder, sstable, _) = written(false);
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

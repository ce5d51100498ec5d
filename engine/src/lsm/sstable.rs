//! Reads an SSTable: an immutable file of sorted entries. `docs/storage.md` has the format.
//!
//! The index has two levels. Index blocks list the data blocks, and only the root, which lists the index blocks, is
//! kept in memory. Every block's checksum is verified when it is read.

use std::io::{self, Read};
use std::ops::{Range, RangeInclusive};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clicktally_dataflow::format::{decode, encode};
use clicktally_dataflow::{Keyspace, Minute, Partition};

use super::block_reader::BlockReader;
use super::compression::decompress;
use super::filter::{Filter, Residence};
use super::share::Share;
use crate::env::fs::{CachedFile, File};
use crate::env::{FileError, Format};
use crate::format::{same_fields, v1, v4};

pub(super) const FORMAT: Format =
    Format { name: "layer", magic: b"clicktally-S", version: 4, cure: super::checkpoint::CURE };

/// A range of bytes within an SSTable. Their CRC-32 follows them, and is not counted in `length`.
#[derive(Debug, Clone, Copy)]
pub(super) struct Extent {
    pub(super) offset: u64,
    pub(super) length: u64,
}

impl Extent {
    pub(super) fn to_bytes(self) -> [u8; 16] {
        (u128::from(self.length) << 64 | u128::from(self.offset)).to_le_bytes()
    }

    fn from_bytes(bytes: &[u8]) -> Self {
        let number = u128::from_le_bytes(bytes.first_chunk().copied().unwrap_or_default());
        Self { offset: number as u64, length: (number >> 64) as u64 }
    }
}

#[derive(Debug, Default)]
pub(super) struct Footer {
    pub(super) entries: u64,
    /// For each keyspace, the range of minutes that its entries span.
    pub(super) spans: [Range<Minute>; 6],
    /// The last key and the extent of each index block.
    pub(super) root: Vec<(Vec<u8>, Extent)>,
    pub(super) filter_blocks: u64,
    pub(super) filter_chunks: Vec<Extent>,
    pub(super) is_compressed: bool,
    /// A range that has the [prefix](clicktally_dataflow::id_prefix) of every id in the SSTable, if one is known.
    pub(super) id_prefixes: Option<RangeInclusive<u128>>,
}

same_fields!(Extent, v1::Extent { offset, length });

impl Footer {
    pub(super) fn encode(&self) -> Vec<u8> {
        let id_prefixes = self.id_prefixes.as_ref().map(|range| [*range.start(), *range.end()]);
        let footer = v1::Footer {
            entries: self.entries,
            spans: self.spans.clone(),
            root: self.root.iter().map(|(key, extent)| (key.clone(), extent.into())).collect(),
            filter_blocks: self.filter_blocks,
            filter_chunks: self.filter_chunks.iter().map(Into::into).collect(),
        };
        encode(&(footer, v4::FooterAdditions { is_compressed: self.is_compressed, id_prefixes }))
    }

    fn decode(bytes: &[u8]) -> io::Result<Self> {
        let (footer, v4::FooterAdditions { is_compressed, id_prefixes }) = decode(bytes)?;
        let v1::Footer { entries, spans, root, filter_blocks, filter_chunks } = footer;
        let root = root.into_iter().map(|(key, extent)| (key, extent.into())).collect();
        Ok(Self {
            entries,
            spans,
            root,
            filter_blocks,
            filter_chunks: filter_chunks.into_iter().map(Into::into).collect(),
            is_compressed,
            id_prefixes: id_prefixes.map(|[least, greatest]| least..=greatest),
        })
    }
}

pub(super) struct SsTable {
    pub(super) number: u64,
    pub(super) size_bytes: u64,
    pub(super) footer: Footer,
    pub(super) file: CachedFile,
    pub(super) filter: Filter,
    /// If the file also has other processes' entries, its partition and this process's share. Cursors skip the rest.
    pub(super) share: Option<(Partition, Share)>,
}

impl SsTable {
    pub(super) fn path(folder: &Path, number: u64) -> PathBuf {
        folder.join(format!("{number:012}.layer"))
    }

    pub(super) fn open(folder: &Path, number: u64) -> Result<Self, FileError> {
        let file = CachedFile::new(Self::path(folder, number));
        let mut sstable = Self {
            number,
            size_bytes: 0,
            footer: Footer::default(),
            file,
            filter: Filter::new(0),
            share: None,
        };
        let (file, path) = (sstable.open_file()?, sstable.file.path.clone());
        FORMAT.check(file.reader(0), &path)?;
        sstable.size_bytes = file.size().map_err(FileError::at(&path))?;
        let last = Extent { offset: sstable.size_bytes.saturating_sub(20), length: 16 };
        let footer = Extent::from_bytes(&sstable.read(last)?);
        sstable.footer = Footer::decode(&sstable.read(footer)?)
            .map_err(|error| FORMAT.corrupt(&path, footer.offset, error))?;
        sstable.filter = Filter::new(sstable.footer.filter_blocks);
        Ok(sstable)
    }

    /// Returns the size of the whole Bloom filter.
    pub(super) fn filter_bytes(&self) -> u64 {
        self.footer.filter_chunks.iter().map(|chunk| chunk.length).sum()
    }

    pub(super) fn load_filter(&self, residence: Residence) -> Result<(), FileError> {
        self.filter.load(residence, |index| self.read(self.footer.filter_chunks[index]))
    }

    /// Reads every block and filter chunk, which verifies their checksums.
    pub(super) fn verify(&self) -> Result<(), FileError> {
        let mut cursor = self.cursor();
        cursor.seek(&[0])?;
        while cursor.entry().is_some() {
            cursor.step()?;
        }
        self.footer.filter_chunks.iter().try_for_each(|chunk| self.read(*chunk).map(drop))
    }

    fn open_file(&self) -> Result<Arc<File>, FileError> {
        self.file.get().map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => FORMAT.corrupt(&self.file.path, 0, "it is missing"),
            _ => FileError::at(&self.file.path)(error),
        })
    }

    pub(super) fn span(&self, keyspace: Keyspace) -> &Range<Minute> {
        &self.footer.spans[keyspace as usize]
    }

    /// Reads the bytes of an extent and verifies their checksum.
    pub(super) fn read(&self, extent: Extent) -> Result<Vec<u8>, FileError> {
        let mut bytes = Vec::new();
        self.read_into(extent, &mut bytes).map(|()| bytes)
    }

    fn read_into(&self, Extent { offset, length }: Extent, bytes: &mut Vec<u8>) -> Result<(), FileError> {
        if offset.saturating_add(length).saturating_add(4) > self.size_bytes {
            return Err(FORMAT.corrupt(&self.file.path, offset, "it is cut short"));
        }
        bytes.resize(length as usize + 4, 0);
        self.open_file()?.reader(offset).read_exact(bytes).map_err(FileError::at(&self.file.path))?;
        let (payload, checksum) = bytes.split_at(length as usize);
        if crc32fast::hash(payload).to_le_bytes() != checksum {
            return Err(FORMAT.corrupt(&self.file.path, offset, "a checksum does not match"));
        }
        bytes.truncate(length as usize);
        Ok(())
    }

    /// Returns a cursor that is not yet positioned. Call `seek` on it before `entry` or `step`.
    pub(super) fn cursor(&self) -> SsTableCursor<'_> {
        SsTableCursor {
            sstable: self,
            root_at: 0,
            index: BlockReader::default(),
            data: BlockReader::default(),
        }
    }
}

pub(super) struct SsTableCursor<'a> {
    sstable: &'a SsTable,
    /// The position in the footer's `root` of the current index block, or `root.len()` once the cursor is exhausted.
    root_at: usize,
    index: BlockReader,
    data: BlockReader,
}

impl SsTableCursor<'_> {
    #[inline]
    pub(super) fn key(&self) -> Option<&[u8]> {
        (self.root_at < self.sstable.footer.root.len()).then_some(&self.data.key)
    }

    #[inline]
    pub(super) fn entry(&self) -> Option<(&[u8], &[u8])> {
        Some((self.key()?, self.data.value()))
    }

    /// Advances to the first key that is at least `key`, which must not be empty. The cursor never moves backwards.
    pub(super) fn seek(&mut self, key: &[u8]) -> Result<(), FileError> {
        let root = &self.sstable.footer.root;
        if self.key().is_none_or(|current| current >= key) {
            return Ok(());
        }
        if self.index.key.as_slice() < key {
            if self.index.key.is_empty() || root[self.root_at].0.as_slice() < key {
                self.root_at = root.partition_point(|(last, _)| last.as_slice() < key);
                if !self.load_index()? {
                    return Ok(());
                }
            }
            self.index.seek(key);
            self.load_data()?;
        }
        self.data.seek(key);
        self.skip_foreign()
    }

    #[inline]
    pub(super) fn step(&mut self) -> Result<(), FileError> {
        self.advance()?;
        if self.sstable.share.is_some() { self.skip_foreign() } else { Ok(()) }
    }

    /// Advances to the first entry that belongs to this process.
    fn skip_foreign(&mut self) -> Result<(), FileError> {
        while let Some(((partition, share), key)) = self.sstable.share.zip(self.key())
            && !share.has(partition, key)
        {
            self.advance()?;
        }
        Ok(())
    }

    #[inline]
    fn advance(&mut self) -> Result<(), FileError> {
        if self.data.step() {
            return Ok(());
        }
        if !self.index.step() {
            self.root_at += 1;
            if !self.load_index()? {
                return Ok(());
            }
        }
        self.load_data()
    }

    /// Loads the index block at `root_at`. Returns `false` if there are no more index blocks.
    fn load_index(&mut self) -> Result<bool, FileError> {
        let Some((_, extent)) = self.sstable.footer.root.get(self.root_at) else { return Ok(false) };
        self.sstable.read_into(*extent, &mut self.index.bytes)?;
        self.index.rewind();
        Ok(true)
    }

    /// Loads the data block that the current index entry points to.
    fn load_data(&mut self) -> Result<(), FileError> {
        let (sstable, extent) = (self.sstable, Extent::from_bytes(self.index.value()));
        sstable.read_into(extent, &mut self.data.bytes)?;
        if sstable.footer.is_compressed {
            let corrupt = |error| FORMAT.corrupt(&sstable.file.path, extent.offset, error);
            self.data.values = Some(decompress(&mut self.data.bytes).map_err(corrupt)?);
        }
        self.data.rewind();
        Ok(())
    }
}

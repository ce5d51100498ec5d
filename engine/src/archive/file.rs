//! Lists and reads the archive's Parquet files. Each file is named for the first and the last epoch that it covers.

use std::ops::RangeInclusive;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use clicktally_dataflow::ARCHIVE_FORMAT_KEY;
use parquet::errors::ParquetError;
use parquet::file::metadata::{FileMetaData, ParquetMetaDataReader, RowGroupMetaData};
use parquet::file::properties::ReaderProperties;
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::serialized_reader::SerializedRowGroupReader;
use parquet::file::statistics::Statistics;

use super::columns::{Group, Schema, VERSIONS};
use crate::env::{ArchiveError, Objects};

/// The number of bytes first fetched from the end of a file. One request then usually gets the whole footer, and all of
/// a small file.
const TAIL_BYTES: u64 = 256 << 10;

/// One Parquet file of the archive, which covers the epochs `first..=last`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct File {
    pub(super) folder: String,
    pub(super) first: u64,
    pub(super) last: u64,
    pub(super) size_bytes: u64,
}

impl File {
    /// Lists the archive's files under a folder, and ignores other objects. Returns the current files, sorted by folder
    /// and first epoch, and separately the files that a compacted file covers and that have yet to be deleted.
    pub(super) fn list(objects: &Objects, folder: &str) -> Result<(Vec<Self>, Vec<Self>), ArchiveError> {
        let parse = |(path, size_bytes): (String, u64)| {
            let (folder, name) = path.rsplit_once('/')?;
            let (first, last) = name.strip_suffix(".parquet")?.split_once('-')?;
            let file = Self {
                folder: folder.into(),
                first: first.parse().ok()?,
                last: last.parse().ok()?,
                size_bytes,
            };
            (file.path() == path).then_some(file)
        };
        let mut all: Vec<_> = objects.list(folder)?.into_iter().filter_map(parse).collect();
        all.sort_by(|a, b| (&a.folder, a.first, b.last).cmp(&(&b.folder, b.first, a.last)));
        let (mut files, mut covered) = (Vec::<Self>::new(), Vec::new());
        for file in all {
            let is_covered = files.last().is_some_and(|it| it.folder == file.folder && it.last >= file.last);
            (if is_covered { &mut covered } else { &mut files }).push(file);
        }
        Ok((files, covered))
    }

    pub(super) fn path(&self) -> String {
        format!("{}/{:020}-{:020}.parquet", self.folder, self.first, self.last)
    }

    pub(super) fn overlaps(&self, epochs: &RangeInclusive<u64>) -> bool {
        self.first <= *epochs.end() && *epochs.start() <= self.last
    }

    /// Visits the row groups that may have rows of `epochs`. The caller must skip their rows of other epochs.
    pub(super) fn read<E: From<ArchiveError>>(
        &self,
        objects: &Objects,
        schema: &Schema,
        epochs: &RangeInclusive<u64>,
        mut visit: impl FnMut(Group) -> Result<(), E>,
    ) -> Result<(), E> {
        let (path, size) = (self.path(), self.size_bytes);
        let start = size.saturating_sub(TAIL_BYTES);
        let tail = Window(start, objects.get(&path, start..size)?);
        let fetch = |start: u64, end: u64| match tail.get_bytes(start, end.saturating_sub(start) as usize) {
            Ok(bytes) => Ok(bytes),
            Err(_) => objects.get(&path, start..end),
        };
        let length = tail.1.last_chunk::<8>().map_or(0, |end| end.as_slice().get_u32_le());
        let footer = fetch(size.saturating_sub(8 + u64::from(length)), size.saturating_sub(8))?;
        let metadata =
            ParquetMetaDataReader::decode_metadata(&footer).map_err(|error| self.damaged(error))?;
        if !is_readable(metadata.file_metadata()) {
            return Err(self
                .damaged("it is not in a format that this release reads; is it from a later one?")
                .into());
        }
        for (index, group) in metadata.row_groups().iter().enumerate().filter(|(_, it)| may_have(it, epochs))
        {
            let ranges = || group.columns().iter().map(|column| column.byte_range());
            let start = ranges().map(|(start, _)| start).min().unwrap_or(0);
            let end = ranges().map(|(start, length)| start + length).max().unwrap_or(0);
            let (window, properties) =
                (Window(start, fetch(start, end)?), ReaderProperties::builder().build());
            let pages = parquet::file::metadata::page_index::RowGroupPageIndex::new(index, None);
            let reader = SerializedRowGroupReader::new(Arc::new(window), group, pages, Arc::new(properties));
            visit(
                reader
                    .and_then(|reader| Group::read(&reader, schema))
                    .map_err(|error| self.damaged(error))?,
            )?;
        }
        Ok(())
    }

    pub(super) fn damaged(&self, what: impl ToString) -> ArchiveError {
        ArchiveError::Damaged { path: self.path(), what: what.to_string() }
    }
}

/// Returns whether a Parquet file is marked as the archive's, in a version that this release reads.
pub(super) fn is_readable(metadata: &FileMetaData) -> bool {
    let mut marks = metadata.key_value_metadata().into_iter().flatten();
    marks.any(|mark| {
        mark.key == ARCHIVE_FORMAT_KEY && VERSIONS.contains(&mark.value.as_deref().unwrap_or_default())
    })
}

/// Returns whether a row group may have rows of `epochs`, by the statistics of its first column, which is the epoch.
fn may_have(group: &RowGroupMetaData, epochs: &RangeInclusive<u64>) -> bool {
    let Some(Statistics::Int64(of)) = group.columns().first().and_then(|it| it.statistics()) else {
        return true;
    };
    of.min_opt().is_none_or(|&min| min as u64 <= *epochs.end())
        && of.max_opt().is_none_or(|&max| max as u64 >= *epochs.start())
}

/// A fetched part of a file: its offset within the file, and its bytes.
struct Window(u64, Bytes);

impl Length for Window {
    fn len(&self) -> u64 {
        self.0 + self.1.len() as u64
    }
}

impl ChunkReader for Window {
    type T = bytes::buf::Reader<Bytes>;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        Ok(self.get_bytes(start, self.len().saturating_sub(start) as usize)?.reader())
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        let start =
            start.checked_sub(self.0).ok_or_else(|| ParquetError::EOF("before the bytes at hand".into()))?;
        self.1.get_bytes(start, length)
    }
}

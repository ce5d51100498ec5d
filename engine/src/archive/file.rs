//! Lists and reads the archive's Parquet files. Each file is named for the first and the last epoch that it covers.

use std::collections::BTreeSet;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use bytes::{Buf, Bytes};
use clicktally_dataflow::ARCHIVE_FORMAT_KEY;
use parquet::errors::ParquetError;
use parquet::file::metadata::{FileMetaData, ParquetMetaData, ParquetMetaDataReader, RowGroupMetaData};
use parquet::file::properties::ReaderProperties;
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::serialized_reader::SerializedRowGroupReader;
use parquet::file::statistics::Statistics;

use super::checksums::{Checksums, MAGIC, footer_range, group_range};
use super::columns::{Group, Schema, VERSIONS, fixed};
use crate::env::{ArchiveError, Objects};

/// The number of bytes first fetched from the end of a file. One request then usually gets the whole footer, and all of
/// a small file.
const TAIL_BYTES: u64 = 256 << 10;

/// The size at which a file is too large to be compacted further.
pub(super) const LARGE_BYTES: u64 = 2 << 20;
/// How many listings may be spoiled by another server's compactions before a read gives up.
const LISTINGS: usize = 20;

/// One Parquet file of the archive, which covers the epochs `first..=last`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct File {
    pub(super) folder: String,
    pub(super) first: u64,
    pub(super) last: u64,
    pub(super) size_bytes: u64,
    /// The first epoch that is read from this file. It is after `first` if the file before has some of the same epochs,
    /// which happens when two writers of a shared log have cut the same history at different epochs.
    pub(super) from: u64,
}

impl File {
    pub(super) fn new(folder: &str, first: u64, last: u64, size_bytes: u64) -> Self {
        Self { folder: folder.into(), first, last, size_bytes, from: first }
    }

    /// Lists the archive's files under a folder, and ignores other objects. Returns the current files, sorted by folder
    /// and first epoch, and separately the files that a compacted file covers and that have yet to be deleted.
    pub(super) fn list(objects: &Objects, folder: &str) -> Result<(Vec<Self>, Vec<Self>), ArchiveError> {
        let parse = |(path, size_bytes): (String, u64)| {
            let (folder, name) = path.rsplit_once('/')?;
            let (first, last) = name.strip_suffix(".parquet")?.split_once('-')?;
            let file = Self::new(folder, first.parse().ok()?, last.parse().ok()?, size_bytes);
            (file.path() == path).then_some(file)
        };
        let mut all: Vec<_> = stable_listing(objects, folder)?.into_iter().filter_map(parse).collect();
        all.sort_by(|a, b| (&a.folder, a.first, b.last).cmp(&(&b.folder, b.first, a.last)));
        let (mut files, mut covered) = (Vec::<Self>::new(), Vec::new());
        for file in all {
            match files.last().filter(|it| it.folder == file.folder).map(|it| it.last) {
                Some(last) if last >= file.last => covered.push(file),
                last => files.push(Self { from: last.map_or(0, |last| last + 1).max(file.first), ..file }),
            }
        }
        Ok((files, covered))
    }

    pub(super) fn path(&self) -> String {
        format!("{}/{:020}-{:020}.parquet", self.folder, self.first, self.last)
    }

    pub(super) fn overlaps(&self, epochs: &RangeInclusive<u64>) -> bool {
        self.from <= *epochs.end() && *epochs.start() <= self.last
    }

    /// Returns the names of the file's columns beyond those that every file of its table has.
    pub(super) fn further_columns(
        &self,
        objects: &Objects,
        schema: &Schema,
    ) -> Result<Vec<String>, ArchiveError> {
        let path = self.path();
        let footer = Footer::read(&path, self.size_bytes, &|range| objects.get(&path, range))?;
        let columns = footer.metadata.file_metadata().schema_descr().columns();
        Ok(columns.iter().skip(fixed(schema).len()).map(|column| column.name().to_owned()).collect())
    }

    /// Visits the row groups that may have rows of `epochs`. The caller must skip their rows of other epochs.
    pub(super) fn read<E: From<ArchiveError>>(
        &self,
        objects: &Objects,
        schema: &Schema,
        epochs: &RangeInclusive<u64>,
        mut visit: impl FnMut(Group) -> Result<(), E>,
    ) -> Result<(), E> {
        let (file, tail) = self.open(objects)?;
        let (path, size) = (file.path(), file.size_bytes);
        let fetch = |Range { start, end }: Range<u64>| match tail
            .get_bytes(start, end.saturating_sub(start) as usize)
        {
            Ok(bytes) => Ok(bytes),
            Err(_) => objects.get(&path, start..end),
        };
        let footer = Footer::read(&path, size, &fetch)?;
        for (index, group) in
            footer.metadata.row_groups().iter().enumerate().filter(|(_, it)| may_have(it, epochs))
        {
            let (window, properties) =
                (footer.fetch_group(index, &fetch)?, ReaderProperties::builder().build());
            let pages = parquet::file::metadata::page_index::RowGroupPageIndex::new(index, None);
            let reader = SerializedRowGroupReader::new(Arc::new(window), group, pages, Arc::new(properties));
            let group = reader.and_then(|reader| Group::read(&reader, schema));
            visit(group.map_err(|error| file.damaged(error))?.within(self.from..=self.last))?;
        }
        Ok(())
    }

    /// Fetches the end of the file. Another server may compact a small file at any time, so such a file is fetched whole,
    /// and if it is gone, the one that has replaced it is opened.
    fn open(&self, objects: &Objects) -> Result<(Self, Window), ArchiveError> {
        let (path, size, is_shared) = (self.path(), self.size_bytes, objects.fence.is_some());
        let start = if is_shared && size < LARGE_BYTES { 0 } else { size.saturating_sub(TAIL_BYTES) };
        match objects.get(&path, start..size) {
            Err(error) if is_shared && error.is_not_found() => {
                let covers = |it: &Self| it.first <= self.first && self.last <= it.last && it.path() != path;
                Self::list(objects, &self.folder)?.0.into_iter().find(covers).ok_or(error)?.open(objects)
            }
            tail => Ok((self.clone(), Window(start, tail?))),
        }
    }

    pub(super) fn damaged(&self, what: impl ToString) -> ArchiveError {
        ArchiveError::Damaged { path: self.path(), what: what.to_string() }
    }
}

/// Lists a folder. A listing that runs during another server's compaction can miss both the new file and some of its
/// parts. It then has the first part, which is deleted first, so it is right if the next listing still has all its files.
fn stable_listing(objects: &Objects, folder: &str) -> Result<Vec<(String, u64)>, ArchiveError> {
    let mut listing = objects.list(folder)?;
    if objects.fence.is_none() {
        return Ok(listing);
    }
    for _ in 0..LISTINGS {
        let next = BTreeSet::from_iter(objects.list(folder)?);
        if listing.iter().all(|object| next.contains(object)) {
            return Ok(listing);
        }
        listing = next.into_iter().collect();
    }
    Err(std::io::Error::other("the archive keeps changing while it is listed; retry shortly").into())
}

/// Gets a range of a file's bytes.
pub(super) type Fetch<'a> = dyn Fn(Range<u64>) -> Result<Bytes, ArchiveError> + 'a;

/// A file's footer, which has been verified if the file's version has checksums.
pub(super) struct Footer<'a> {
    path: &'a str,
    metadata: ParquetMetaData,
    checksums: Option<Checksums>,
}

impl<'a> Footer<'a> {
    pub(super) fn read(path: &'a str, size: u64, fetch: &Fetch<'_>) -> Result<Self, ArchiveError> {
        let damaged =
            |what: &dyn ToString| ArchiveError::Damaged { path: path.into(), what: what.to_string() };
        let tail = fetch(size.saturating_sub(8)..size)?;
        let range = footer_range(size, &tail);
        if !tail.ends_with(MAGIC) || range.is_empty() {
            return Err(damaged(&"it does not end as a Parquet file does"));
        }
        let bytes = fetch(range)?;
        let metadata = ParquetMetaDataReader::decode_metadata(&bytes).map_err(|error| damaged(&error))?;
        let checksums = Checksums::read(&bytes, &metadata).map_err(|what| damaged(&what))?;
        match version(metadata.file_metadata()) {
            Some("1" | "2") => {}
            Some("3" | "4") if checksums.is_some() => {}
            Some("3" | "4") => return Err(damaged(&"its checksums are missing")),
            _ => {
                return Err(damaged(
                    &"it is not in a format that this release reads; is it from a later one?",
                ));
            }
        }
        Ok(Self { path, metadata, checksums })
    }

    /// Verifies the rest of the file, and returns whether the file has checksums.
    pub(super) fn verify(&self, fetch: &Fetch<'_>) -> Result<bool, ArchiveError> {
        if fetch(0..MAGIC.len() as u64)? != MAGIC {
            return Err(self.damaged("it does not start as a Parquet file does"));
        }
        (0..self.metadata.num_row_groups()).try_for_each(|index| self.fetch_group(index, fetch).map(drop))?;
        Ok(self.checksums.is_some())
    }

    fn fetch_group(&self, index: usize, fetch: &Fetch<'_>) -> Result<Window, ArchiveError> {
        let range = group_range(self.metadata.row_group(index));
        let window = Window(range.start, fetch(range)?);
        let matches = self.checksums.as_ref().is_none_or(|checksums| checksums.matches(index, &window.1));
        if matches { Ok(window) } else { Err(self.damaged("the checksum of a row group does not match")) }
    }

    fn damaged(&self, what: &str) -> ArchiveError {
        ArchiveError::Damaged { path: self.path.into(), what: what.into() }
    }
}

/// Returns the version of the archive's format that a Parquet file is marked with.
fn version(metadata: &FileMetaData) -> Option<&str> {
    metadata.key_value_metadata()?.iter().find(|mark| mark.key == ARCHIVE_FORMAT_KEY)?.value.as_deref()
}

/// Returns whether a Parquet file is marked as the archive's, in a version that this release reads.
pub(super) fn is_readable(metadata: &FileMetaData) -> bool {
    version(metadata).is_some_and(|version| VERSIONS.contains(&version))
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
pub(super) struct Window(u64, Bytes);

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

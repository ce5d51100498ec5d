//! The checksums of an archive file: a CRC-32 of each row group, and one of the footer.
//!
//! They are a value in the footer's metadata, which other Parquet readers ignore. The footer's own checksum is taken
//! with zeros in its place. Files of versions 1 and 2 have no checksums.

use std::ops::Range;

use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::{KeyValue, ParquetMetaData, ParquetMetaDataReader, RowGroupMetaData};

/// The metadata key. Its value is hexadecimal: eight digits for each row group, and then eight for the footer.
const KEY: &str = "clicktally.crc32";
const DIGITS: usize = 8;
/// The bytes that start and end a Parquet file.
pub(super) const MAGIC: &[u8] = b"PAR1";

/// Returns the metadata that reserves room for the checksums of a file with this many row groups.
pub(super) fn placeholder(groups: usize) -> KeyValue {
    KeyValue::new(KEY.into(), "0".repeat((groups + 1) * DIGITS))
}

/// Replaces the placeholder in a finished file with its checksums.
pub(super) fn fill_in(file: &mut [u8]) -> Result<()> {
    let footer = footer_range(file.len() as u64, file);
    let (body, rest) = file.split_at_mut(footer.start as usize);
    let footer = &mut rest[..(footer.end - footer.start) as usize];
    let metadata = ParquetMetaDataReader::decode_metadata(footer)?;
    let place =
        locate(footer, &metadata).ok_or_else(|| ParquetError::General("it has no placeholder".into()))?;
    let groups = metadata.row_groups().iter().map(group_range);
    let digits = String::from_iter(groups.map(|range| hex(&body[range.start as usize..range.end as usize])));
    footer[place.start..][..digits.len()].copy_from_slice(digits.as_bytes());
    let own = hex(footer);
    footer[place.end - DIGITS..place.end].copy_from_slice(own.as_bytes());
    Ok(())
}

/// Returns where the footer is in a file of `size` bytes that ends with `tail`.
pub(super) fn footer_range(size: u64, tail: &[u8]) -> Range<u64> {
    let length = tail.last_chunk::<8>().map_or(0, |end| u32::from_le_bytes([end[0], end[1], end[2], end[3]]));
    size.saturating_sub(8 + u64::from(length))..size.saturating_sub(8)
}

/// Returns where a row group is in its file.
pub(super) fn group_range(group: &RowGroupMetaData) -> Range<u64> {
    let start = |column: &parquet::file::metadata::ColumnChunkMetaData| {
        column.dictionary_page_offset().unwrap_or(column.data_page_offset()) as u64
    };
    let ends =
        group.columns().iter().map(|column| start(column).saturating_add(column.compressed_size() as u64));
    group.columns().iter().map(start).min().unwrap_or(0)..ends.max().unwrap_or(0)
}

/// The checksums of a file's row groups, from a footer that matches its own.
pub(super) struct Checksums(Vec<u8>);

impl Checksums {
    /// Returns `None` if the footer has no checksums, and fails if it does not match its own.
    pub(super) fn read(
        footer: &[u8],
        metadata: &ParquetMetaData,
    ) -> std::result::Result<Option<Self>, &'static str> {
        let Some(place) = locate(footer, metadata) else { return Ok(None) };
        let (mut zeroed, own) = (footer.to_vec(), place.end - DIGITS..place.end);
        zeroed[own.clone()].fill(b'0');
        let matches = hex(&zeroed).as_bytes() == &footer[own];
        if matches {
            Ok(Some(Self(footer[place].to_vec())))
        } else {
            Err("the checksum of its footer does not match")
        }
    }

    pub(super) fn matches(&self, group: usize, bytes: &[u8]) -> bool {
        self.0.chunks(DIGITS).nth(group) == Some(hex(bytes).as_bytes())
    }
}

/// Returns where the value of [`KEY`] is in a footer.
fn locate(footer: &[u8], metadata: &ParquetMetaData) -> Option<Range<usize>> {
    let mut pairs = metadata.file_metadata().key_value_metadata()?.iter();
    let value = pairs.find(|pair| pair.key == KEY)?.value.as_ref().filter(|value| value.len() >= DIGITS)?;
    let start = footer.windows(value.len()).rposition(|bytes| bytes == value.as_bytes())?;
    Some(start..start + value.len())
}

fn hex(bytes: &[u8]) -> String {
    format!("{:08x}", crc32fast::hash(bytes))
}

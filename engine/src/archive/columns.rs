//! Writes and reads flat Parquet tables row by row, through buffers that hold one row group by column.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::Write;
use std::sync::Arc;

use bytes::Bytes;
use clicktally_dataflow::ARCHIVE_FORMAT_KEY;
use parquet::basic::{Compression, ZstdLevel};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl};
use parquet::column::writer::{ColumnWriter, ColumnWriterImpl};
use parquet::data_type::{ByteArray, DataType};
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::reader::RowGroupReader;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;

use super::checksums;

/// The versions of the archive format that this release reads. It writes the last one.
pub(super) const VERSIONS: [&str; 4] = ["1", "2", "3", "4"];
/// The number of rows in a row group. It is small, so that reading a few epochs does not fetch many others.
const GROUP_ROWS: usize = 1 << 15;

/// The type of a column. Every column is nullable.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Type {
    /// Text with few distinct values, which is dictionary-encoded.
    Word,
    Text,
    Bytes,
    Number,
    /// A timestamp in Unix milliseconds.
    Time,
    Flag,
    Fraction,
    /// An amount in billionths of the currency unit, stored as `DECIMAL(38, 9)`.
    Money,
    /// Stands for any number of further columns of text, at the end of a table. Their names differ from file to file.
    Further,
}

pub(super) type Schema = [(&'static str, Type)];

/// Returns the columns that every file of a table has.
pub(super) fn fixed(schema: &Schema) -> &Schema {
    schema.strip_suffix(&[("", Type::Further)]).unwrap_or(schema)
}

/// The buffered cells of one column of the row group that is being written.
#[derive(Default)]
struct Column {
    /// The Parquet definition level of each row: 0 for a null, and otherwise 1.
    levels: Vec<i16>,
    /// For each cell that is not null, its number, or the offset in `bytes` at which its bytes end.
    values: Vec<i64>,
    bytes: Vec<u8>,
}

/// Builds a Parquet file in memory, one cell at a time. The cells of each row are written from left to right.
pub(super) struct TableWriter {
    file: SerializedFileWriter<Vec<u8>>,
    columns: Vec<Column>,
    /// The index of the column that the next cell goes to.
    next: usize,
    /// The names of the [further](Type::Further) columns.
    pub(super) further: Arc<[String]>,
}

impl TableWriter {
    pub(super) fn new(schema: &Schema, further: BTreeSet<String>) -> Result<Self> {
        let further: Arc<[String]> = further.into_iter().collect();
        let schema = Vec::from_iter(
            fixed(schema).iter().copied().chain(further.iter().map(|it| (it.as_str(), Type::Word))),
        );
        let mut properties = WriterProperties::builder()
            .set_compression(Compression::ZSTD(ZstdLevel::try_new(1)?))
            .set_statistics_enabled(EnabledStatistics::None)
            // Without the offset index, the checksums of the row groups and the footer cover the whole file.
            .set_offset_index_disabled(true)
            .set_key_value_metadata(Some(vec![KeyValue::new(
                ARCHIVE_FORMAT_KEY.into(),
                VERSIONS[VERSIONS.len() - 1].to_owned(),
            )]));
        let mut fields = String::new();
        for &(name, sort) in &schema {
            let (physical, logical) = match sort {
                Type::Word | Type::Text | Type::Further => ("binary", "(STRING)"),
                Type::Bytes => ("binary", ""),
                Type::Number => ("int64", ""),
                Type::Time => ("int64", "(TIMESTAMP(MILLIS, true))"),
                Type::Flag => ("boolean", ""),
                Type::Fraction => ("double", ""),
                Type::Money => ("fixed_len_byte_array(16)", "(DECIMAL(38, 9))"),
            };
            fields += &format!("optional {physical} {name} {logical};");
            properties = properties.set_column_dictionary_enabled(name.into(), sort == Type::Word);
            if matches!(sort, Type::Number | Type::Time) {
                properties = properties.set_column_statistics_enabled(name.into(), EnabledStatistics::Chunk);
            }
        }
        let message = parse_message_type(&format!("message clicktally {{ {fields} }}"))?;
        let file = SerializedFileWriter::new(Vec::new(), Arc::new(message), Arc::new(properties.build()))?;
        Ok(Self { file, columns: schema.iter().map(|_| Column::default()).collect(), next: 0, further })
    }

    /// Writes a cell that holds a number, a time, a flag, or the bits of an `f64`.
    #[inline]
    pub(super) fn number(&mut self, number: Option<i64>) -> &mut Self {
        let column = &mut self.columns[self.next];
        column.levels.push(number.is_some().into());
        column.values.extend(number);
        self.next += 1;
        self
    }

    /// Writes a cell of bytes. An empty slice is written as null.
    #[inline]
    pub(super) fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        let all = &mut self.columns[self.next].bytes;
        all.extend_from_slice(bytes);
        let end = all.len() as i64;
        self.number((!bytes.is_empty()).then_some(end))
    }

    #[inline]
    pub(super) fn text(&mut self, text: &str) -> &mut Self {
        self.bytes(text.as_bytes())
    }

    /// Writes a cell of text with the value's `Display` form, or null for `None`.
    #[inline]
    pub(super) fn show(&mut self, value: Option<impl Display>) -> &mut Self {
        let all = &mut self.columns[self.next].bytes;
        let end = value.and_then(|value| write!(all, "{value}").ok()).map(|()| all.len() as i64);
        self.number(end)
    }

    #[inline]
    pub(super) fn money(&mut self, nanos: Option<i128>) -> &mut Self {
        self.bytes(nanos.map(i128::to_be_bytes).as_ref().map_or(&[], |bytes| bytes))
    }

    /// Ends the row, and fills its remaining cells with nulls.
    #[inline]
    pub(super) fn end_row(&mut self) -> Result<()> {
        self.columns[std::mem::take(&mut self.next)..].iter_mut().for_each(|column| column.levels.push(0));
        if self.columns[0].levels.len() < GROUP_ROWS { Ok(()) } else { self.end_group() }
    }

    /// Appends all rows of a row group, which must have this writer's schema, and may lack some further columns.
    pub(super) fn copy(&mut self, rows: &Group) -> Result<()> {
        let (fixed, further) = rows.columns.split_at(rows.columns.len() - rows.further.len());
        let absent = Cells::Bytes(Vec::new());
        let find =
            |name| rows.further.iter().position(|it| it == name).map_or(&absent, |index| &further[index]);
        let columns: Vec<_> = fixed.iter().chain(self.further.iter().map(find)).collect();
        for row in rows.rows.clone() {
            for cells in &columns {
                match cells {
                    Cells::Numbers(numbers) => self.number(numbers.get(row).copied().flatten()),
                    Cells::Bytes(bytes) => {
                        self.bytes(bytes.get(row).and_then(Option::as_ref).map_or(&[], ByteArray::data))
                    }
                };
            }
            self.end_row()?;
        }
        Ok(())
    }

    pub(super) fn finish(mut self) -> Result<Vec<u8>> {
        if !self.columns[0].levels.is_empty() {
            self.end_group()?;
        }
        self.file.append_key_value_metadata(checksums::placeholder(self.file.flushed_row_groups().len()));
        let mut bytes = self.file.into_inner()?;
        checksums::fill_in(&mut bytes).map(|()| bytes)
    }

    fn end_group(&mut self) -> Result<()> {
        fn write<T: DataType>(
            to: &mut ColumnWriterImpl<'_, T>,
            levels: &[i16],
            values: impl Iterator<Item = T::T>,
        ) -> Result<usize> {
            to.write_batch(&values.collect::<Vec<_>>(), Some(levels), None)
        }
        let mut group = self.file.next_row_group()?;
        for Column { levels, values, bytes } in &mut self.columns {
            let Some(mut column) = group.next_column()? else { break };
            let (all, mut start) = (Bytes::copy_from_slice(bytes), 0);
            let arrays = values.iter().map(|&end| {
                ByteArray::from(all.slice(std::mem::replace(&mut start, end as usize)..end as usize))
            });
            match column.untyped() {
                ColumnWriter::Int64ColumnWriter(to) => to.write_batch(values, Some(levels), None),
                ColumnWriter::BoolColumnWriter(to) => write(to, levels, values.iter().map(|&it| it != 0)),
                ColumnWriter::DoubleColumnWriter(to) => {
                    write(to, levels, values.iter().map(|&it| f64::from_bits(it as u64)))
                }
                ColumnWriter::ByteArrayColumnWriter(to) => write(to, levels, arrays),
                ColumnWriter::FixedLenByteArrayColumnWriter(to) => write(to, levels, arrays.map(Into::into)),
                _ => unreachable!("no type is stored so"),
            }?;
            column.close()?;
            levels.clear();
            values.clear();
            bytes.clear();
        }
        group.close().map(drop)
    }
}

/// A row group that has been decoded into memory.
pub(super) struct Group {
    /// The indexes of the rows that are read.
    rows: std::ops::Range<usize>,
    columns: Vec<Cells>,
    /// The names of the last columns, which are the [further](Type::Further) ones.
    further: Vec<String>,
}

enum Cells {
    Numbers(Vec<Option<i64>>),
    Bytes(Vec<Option<ByteArray>>),
}

impl Group {
    /// Decodes the columns in `schema`, which may be only a prefix of the row group's columns.
    pub(super) fn read(group: &dyn RowGroupReader, schema: &Schema) -> Result<Self> {
        fn read<T: DataType, U>(
            mut from: ColumnReaderImpl<T>,
            len: usize,
            cell: impl Fn(T::T) -> U,
        ) -> Result<Vec<Option<U>>> {
            let (mut levels, mut values) = (Vec::new(), Vec::new());
            from.read_records(len, Some(&mut levels), None, &mut values)?;
            // Many columns are entirely null. An empty vector reads as all nulls, and saves the allocation.
            if values.is_empty() && levels.len() == len {
                return Ok(Vec::new());
            }
            let mut values = values.into_iter().map(cell);
            let cells: Vec<_> =
                levels.iter().map(|&level| (level > 0).then(|| values.next()).flatten()).collect();
            if cells.len() == len {
                Ok(cells)
            } else {
                Err(ParquetError::General("a column is cut short".into()))
            }
        }
        let mut names = group.metadata().columns().iter().map(|it| it.column_descr().name());
        let (has_further, schema) = (fixed(schema).len() < schema.len(), fixed(schema));
        if !names.by_ref().take(schema.len()).eq(schema.iter().map(|it| it.0)) {
            return Err(ParquetError::General("its columns are not the archive's".into()));
        }
        let further: Vec<_> = names.filter(|_| has_further).map(str::to_owned).collect();
        let len = group.metadata().num_rows() as usize;
        let columns =
            (0..schema.len() + further.len()).map(|index| match group.get_column_reader(index)? {
                ColumnReader::Int64ColumnReader(from) => read(from, len, |it| it).map(Cells::Numbers),
                ColumnReader::BoolColumnReader(from) => read(from, len, i64::from).map(Cells::Numbers),
                ColumnReader::DoubleColumnReader(from) => {
                    read(from, len, |it| it.to_bits() as i64).map(Cells::Numbers)
                }
                ColumnReader::ByteArrayColumnReader(from) => read(from, len, |it| it).map(Cells::Bytes),
                ColumnReader::FixedLenByteArrayColumnReader(from) => {
                    read(from, len, Into::into).map(Cells::Bytes)
                }
                _ => Err(ParquetError::General("a column has another type than the archive's".into())),
            });
        Ok(Self { rows: 0..len, columns: columns.collect::<Result<_>>()?, further })
    }

    /// Leaves out the rows of other epochs. Every table is sorted by its first column, which is the epoch.
    pub(super) fn within(self, epochs: std::ops::RangeInclusive<u64>) -> Self {
        let Some(Cells::Numbers(all)) = self.columns.first() else { return self };
        let before = |epoch: u64| all.partition_point(|it| it.is_some_and(|it| (it as u64) < epoch));
        Self { rows: before(*epochs.start())..before(epochs.end() + 1), ..self }
    }

    pub(super) fn rows(&self) -> impl Iterator<Item = RowReader<'_>> {
        self.rows.clone().map(|row| RowReader { columns: self.columns.iter(), further: &self.further, row })
    }
}

/// Reads a row's cells from left to right.
pub(super) struct RowReader<'a> {
    columns: std::slice::Iter<'a, Cells>,
    further: &'a [String],
    row: usize,
}

impl<'a> RowReader<'a> {
    /// Reads the further columns, which must come next, and returns each with its name.
    pub(super) fn further(&mut self) -> Option<Vec<(&'a str, &'a str)>> {
        self.further.iter().map(|name| Some((name.as_str(), self.text()?))).collect()
    }

    pub(super) fn skip(&mut self, cells: usize) -> &mut Self {
        self.columns.by_ref().take(cells).for_each(drop);
        self
    }

    #[inline]
    pub(super) fn number(&mut self) -> Option<i64> {
        if let Cells::Numbers(numbers) = self.columns.next()? { *numbers.get(self.row)? } else { None }
    }

    /// Reads a cell of bytes. A null reads as an empty slice.
    #[inline]
    pub(super) fn bytes(&mut self) -> &'a [u8] {
        match self.columns.next() {
            Some(Cells::Bytes(bytes)) => {
                bytes.get(self.row).and_then(Option::as_ref).map_or(&[], ByteArray::data)
            }
            _ => &[],
        }
    }

    /// Reads a cell of text. A null reads as an empty string, and invalid UTF-8 as `None`.
    #[inline]
    pub(super) fn text(&mut self) -> Option<&'a str> {
        match self.bytes() {
            [] => Some(""),
            bytes => std::str::from_utf8(bytes).ok(),
        }
    }
}

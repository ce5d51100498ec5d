//! Decodes a batch of one Parquet column into cells of text, so that the same field rules apply as for CSV and JSON.

use std::fmt::Display;
use std::io::Write;

use clicktally_dataflow::Id;
use parquet::basic::{ConvertedType, LogicalType, TimeUnit};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl};
use parquet::data_type::DataType;
use parquet::errors::ParquetError;
use parquet::schema::types::ColumnDescriptor;

use super::typed;

/// A wanted column that has one value in each row.
#[derive(Clone, Copy)]
pub(super) struct Column {
    pub(super) index: usize,
    pub(super) slot: usize,
    meaning: Meaning,
    /// The definition level of a value that is not null.
    defined: i16,
}

/// The logical type of a column, which decides how its stored values are formatted.
#[derive(Clone, Copy)]
enum Meaning {
    Plain,
    Unsigned,
    Decimal { scale: i32 },
    Time { unit_ns: i128, is_utc: bool },
    Date,
    Uuid,
}

/// A column's cells, concatenated. A null is the empty string.
#[derive(Default)]
pub(super) struct Texts<T = String> {
    text: T,
    /// The offset in `text` at which each cell ends.
    ends: Vec<usize>,
    /// The rows whose bytes are not UTF-8.
    pub(super) not_utf8: Vec<usize>,
    /// The rows whose float is too large to tell neighbouring integers apart.
    pub(super) inexact: Vec<usize>,
}

/// Cells that have yet to be checked for UTF-8, which is faster for a whole column than for each value.
type Unchecked = Texts<Vec<u8>>;

impl Texts {
    pub(super) fn of(cells: &[String]) -> Self {
        let mut texts = Unchecked::default();
        cells.iter().for_each(|cell| texts.put_bytes(cell.as_bytes()));
        texts.checked()
    }

    #[inline]
    pub(super) fn get(&self, row: usize) -> &str {
        &self.text[row.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[row]]
    }

    pub(super) fn contains(&self, character: char) -> bool {
        memchr::memmem::find(self.text.as_bytes(), character.encode_utf8(&mut [0; 4]).as_bytes()).is_some()
    }
}

impl Unchecked {
    #[inline]
    fn put_bytes(&mut self, bytes: &[u8]) {
        self.text.extend_from_slice(bytes);
        self.ends.push(self.text.len());
    }

    fn put(&mut self, value: impl Display) {
        write!(self.text, "{value}").expect("a Vec takes any bytes");
        self.ends.push(self.text.len());
    }

    fn put_float(&mut self, value: impl Into<f64> + Display + Copy, mantissa_bits: u32) {
        let number: f64 = value.into();
        if number.abs() >= 2f64.powi(mantissa_bits as i32) {
            self.inexact.push(self.ends.len());
        }
        self.put(typed::float(value));
    }

    /// Replaces the bytes that are not UTF-8, and notes their rows.
    fn checked(self) -> Texts {
        let Self { text, mut ends, mut not_utf8, inexact } = self;
        let bytes = match String::from_utf8(text) {
            Ok(text) if ends.iter().all(|&end| text.is_char_boundary(end)) => {
                return Texts { text, ends, not_utf8, inexact };
            }
            other => other.map_or_else(|error| error.into_bytes(), String::into_bytes),
        };
        let (mut text, mut start) = (String::new(), 0);
        for (row, end) in ends.iter_mut().enumerate() {
            let cell = &bytes[std::mem::replace(&mut start, *end)..*end];
            not_utf8.extend(std::str::from_utf8(cell).is_err().then_some(row));
            text += &String::from_utf8_lossy(cell);
            *end = text.len();
        }
        Texts { text, ends, not_utf8, inexact }
    }
}

impl Column {
    pub(super) fn new(index: usize, slot: usize, leaf: &ColumnDescriptor) -> Self {
        Self { index, slot, meaning: Meaning::of(leaf), defined: leaf.max_def_level() }
    }

    /// Decodes the next `rows` values of the column.
    pub(super) fn read(self, reader: &mut ColumnReader, rows: usize) -> Result<Texts, ParquetError> {
        let meaning = self.meaning;
        let is_unsigned = matches!(meaning, Meaning::Unsigned);
        match reader {
            ColumnReader::BoolColumnReader(reader) => self.values(reader, rows, |it, out| out.put(it)),
            ColumnReader::FloatColumnReader(reader) => {
                self.values(reader, rows, |it, out| out.put_float(*it, f32::MANTISSA_DIGITS))
            }
            ColumnReader::DoubleColumnReader(reader) => {
                self.values(reader, rows, |it, out| out.put_float(*it, f64::MANTISSA_DIGITS))
            }
            ColumnReader::Int32ColumnReader(reader) => self.values(reader, rows, |&it, out| {
                meaning.integer(if is_unsigned { it.cast_unsigned().into() } else { it.into() }, out);
            }),
            ColumnReader::Int64ColumnReader(reader) => self.values(reader, rows, |&it, out| {
                meaning.integer(if is_unsigned { it.cast_unsigned().into() } else { it.into() }, out);
            }),
            ColumnReader::Int96ColumnReader(reader) => self.values(reader, rows, |it, out| {
                Meaning::Time { unit_ns: 1_000_000, is_utc: true }.integer(it.to_millis().into(), out);
            }),
            ColumnReader::ByteArrayColumnReader(reader) => {
                self.values(reader, rows, |it, out| meaning.bytes(it.data(), out))
            }
            ColumnReader::FixedLenByteArrayColumnReader(reader) => {
                self.values(reader, rows, |it, out| meaning.bytes(it.data(), out))
            }
        }
    }

    fn values<T: DataType>(
        self,
        reader: &mut ColumnReaderImpl<T>,
        rows: usize,
        format_into: impl Fn(&T::T, &mut Unchecked),
    ) -> Result<Texts, ParquetError> {
        let (mut levels, mut values) = (Vec::with_capacity(rows), Vec::with_capacity(rows));
        if reader.read_records(rows, Some(&mut levels), None, &mut values)?.0 < rows {
            return Err(ParquetError::EOF("a column has fewer values than its row group has rows".into()));
        }
        let (text, ends, mut values) =
            (Vec::with_capacity(rows * 16), Vec::with_capacity(rows), values.iter());
        let mut texts = Unchecked { text, ends, ..Unchecked::default() };
        for row in 0..rows {
            let is_defined = levels.get(row).is_none_or(|&level| level == self.defined);
            match is_defined.then(|| values.next()).flatten() {
                Some(value) => format_into(value, &mut texts),
                None => texts.put_bytes(&[]),
            }
        }
        Ok(texts.checked())
    }
}

impl Meaning {
    fn of(leaf: &ColumnDescriptor) -> Self {
        match (leaf.logical_type_ref(), leaf.converted_type()) {
            (Some(LogicalType::Timestamp(time)), _) => {
                let unit_ns = match time.unit {
                    TimeUnit::MILLIS => 1_000_000,
                    TimeUnit::MICROS => 1000,
                    TimeUnit::NANOS => 1,
                };
                Self::Time { unit_ns, is_utc: time.is_adjusted_to_u_t_c }
            }
            (Some(LogicalType::Uuid), _) => Self::Uuid,
            (_, ConvertedType::TIMESTAMP_MILLIS) => Self::Time { unit_ns: 1_000_000, is_utc: true },
            (_, ConvertedType::TIMESTAMP_MICROS) => Self::Time { unit_ns: 1000, is_utc: true },
            (_, ConvertedType::DECIMAL) => Self::Decimal { scale: leaf.type_scale() },
            (_, ConvertedType::DATE) => Self::Date,
            (_, ConvertedType::UINT_32 | ConvertedType::UINT_64) => Self::Unsigned,
            _ => Self::Plain,
        }
    }

    fn integer(self, value: i128, out: &mut Unchecked) {
        match self {
            Self::Decimal { scale } => out.put(typed::decimal(value, scale.into())),
            Self::Time { unit_ns, is_utc } => out.put(typed::time(value * unit_ns, is_utc)),
            Self::Date => out.put(typed::date(value)),
            _ => match i64::try_from(value) {
                Ok(value) => out.put_bytes(itoa::Buffer::new().format(value).as_bytes()),
                Err(_) => out.put(value),
            },
        }
    }

    #[inline]
    fn bytes(self, value: &[u8], out: &mut Unchecked) {
        match (self, <[u8; 16]>::try_from(value)) {
            (Self::Uuid, Ok(uuid)) => out.put(Id::Uuid(uuid)),
            (Self::Decimal { scale }, _) => out.put(typed::decimal_bytes(value, scale.into())),
            _ => out.put_bytes(value),
        }
    }
}

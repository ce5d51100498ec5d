//! Reads the wanted columns of a Parquet file in batches. Each value is formatted as text, so that the same field rules
//! apply as for CSV and JSON.

use std::borrow::Cow;

use std::collections::BTreeSet;
use std::fmt::Write;
use std::fs::File;

use clicktally_dataflow::{ARCHIVE_FORMAT_KEY, Id, WarningKind, Warnings};

use parquet::basic::{ConvertedType, LogicalType, TimeUnit};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl};
use parquet::data_type::DataType;
use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::schema::types::ColumnDescriptor;

use super::error::Problem;
use super::guard::guarded;
use super::layout::{Layout, clean};
use super::parquet_records::Records;
use super::row::{Header, Origin, Row, check_utf8};
use super::typed;

const BATCH_ROWS: usize = 8192;

pub(super) struct Reader {
    file: SerializedFileReader<File>,
    columns: Vec<Column>,
    next_group: usize,
    /// The column readers of the current row group. `rows_left` counts its unread rows.
    readers: Vec<ColumnReader>,
    rows_left: usize,
    /// The reader of lists and maps, if a flag reaches into one, and of whole rows for `--id-from content`.
    records: Option<Records>,
}

#[derive(Clone, Copy)]
struct Column {
    index: usize,
    slot: usize,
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

/// A closure that owns one batch of a column's values and formats them as text, so that the formatting
/// can run on a parsing thread.
type CellFormatter = Box<dyn Fn() -> Texts + Send>;

/// A column's values as text, concatenated. A null is the empty string.
#[derive(Default)]
struct Texts {
    text: String,
    /// The offset in `text` at which each value ends.
    ends: Vec<usize>,
    /// The rows whose bytes are not UTF-8.
    not_utf8: Vec<usize>,
    /// The rows whose float is too large to tell neighbouring integers apart.
    inexact: Vec<usize>,
}

impl Texts {
    fn formatter(cells: Vec<String>) -> CellFormatter {
        Box::new(move || {
            let mut texts = Self::default();
            cells.iter().for_each(|cell| texts.put(cell));
            texts
        })
    }

    fn put(&mut self, value: impl std::fmt::Display) {
        write!(self.text, "{value}").expect("a String takes any text");
        self.ends.push(self.text.len());
    }

    fn get(&self, row: usize) -> &str {
        &self.text[row.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[row]]
    }

    fn put_float(&mut self, value: impl Into<f64> + std::fmt::Display + Copy, mantissa_bits: u32) {
        let number: f64 = value.into();
        if number.abs() >= 2f64.powi(mantissa_bits as i32) {
            self.inexact.push(self.ends.len());
        }
        self.put(typed::float(value));
    }
}

/// Up to [`BATCH_ROWS`] decoded rows, held as a slot and a formatter for each wanted column.
pub(super) struct Batch {
    pub(super) rows: usize,
    columns: Vec<(usize, CellFormatter)>,
    /// The hash of each whole row. It is filled only for `--id-from content`.
    pub(super) hashes: Vec<u128>,
}

impl Reader {
    pub(super) fn open(file: File, max_bytes: u64, layout: &Layout<'_>) -> Result<(Self, Header), Problem> {
        let again = file.try_clone()?;
        let file = guarded(|| SerializedFileReader::new(file)).map_err(Problem::Damaged)?;
        // Dictionary encoding makes a row nearly free on disk, so each row counts as at least a short line, 64 bytes,
        // towards the size limit.
        let sizes = file
            .metadata()
            .row_groups()
            .iter()
            .map(|it| it.total_byte_size().max(it.num_rows().saturating_mul(64)));
        if sizes.fold(0, |sum: u64, size| sum.saturating_add(size.unsigned_abs())) > max_bytes {
            return Err(super::compression::too_large().into());
        }
        let leaves = file.metadata().file_metadata().schema_descr().columns();
        let names: Vec<_> = leaves.iter().map(|leaf| leaf.path().string()).collect();
        let records = Records::open(again, &file, layout)?;
        let (slots, mut present) = layout.assign(&names)?;
        present |= records.as_ref().map_or(0, Records::slots);
        layout.require(present, &names)?;
        let mut columns = Vec::new();
        for (index, leaf) in leaves.iter().enumerate() {
            let Some(slot) = slots[index] else {
                if let [outer, _, ..] = leaf.path().parts()
                    && layout.slot(outer).is_some_and(|slot| layout.optional & 1 << slot == 0)
                    && !layout.reaches_into(outer)
                {
                    let part =
                        if leaf.max_rep_level() > 0 { format!("{outer}.0") } else { names[index].clone() };
                    let cure = layout.cure_for_nested(layout.slot(outer).unwrap_or_default(), &part);
                    return Err(Problem::Format(format!(
                        "column {outer} is a list or a struct, and a field takes one value; {cure}"
                    )));
                }
                continue;
            };
            if leaf.max_rep_level() > 0
                && (layout.optional & 1 << slot != 0 || layout.reaches_into(&names[index]))
            {
                continue;
            } else if leaf.max_rep_level() > 0 {
                return Err(Problem::Format(format!(
                    "column {} is a list, and a field takes one value; {}",
                    names[index],
                    layout.cure_for_nested(slot, &format!("{}.0", leaf.path().parts()[0]))
                )));
            }
            columns.push(Column { index, slot, meaning: Meaning::of(leaf), defined: leaf.max_def_level() });
        }
        let mut marks = file.metadata().file_metadata().key_value_metadata().into_iter().flatten();
        let is_archive = marks.any(|mark| mark.key == ARCHIVE_FORMAT_KEY);
        let reader = Self { file, columns, next_group: 0, readers: Vec::new(), rows_left: 0, records };
        Ok((reader, Header { columns: names, present, lines_above: 0, is_archive }))
    }

    /// Returns the fraction of the row groups that have been started.
    pub(super) fn progress(&self) -> f64 {
        self.next_group as f64 / self.file.num_row_groups().max(1) as f64
    }

    pub(super) fn next(&mut self) -> Result<Option<Batch>, Problem> {
        guarded(|| {
            while self.rows_left == 0 {
                if self.next_group == self.file.num_row_groups() {
                    return Ok(None);
                }
                let group = self.file.get_row_group(self.next_group)?;
                self.readers = self
                    .columns
                    .iter()
                    .map(|it| group.get_column_reader(it.index))
                    .collect::<Result<_, _>>()?;
                self.rows_left = usize::try_from(group.metadata().num_rows())?;
                self.next_group += 1;
            }
            let rows = self.rows_left.min(BATCH_ROWS);
            self.rows_left -= rows;
            let columns = self
                .columns
                .iter()
                .zip(&mut self.readers)
                .map(|(it, reader)| Ok((it.slot, it.read(reader, rows)?)));
            let mut batch =
                Batch { rows, columns: columns.collect::<Result<_, ParquetError>>()?, hashes: Vec::new() };
            if let Some(records) = &mut self.records {
                let nested;
                (nested, batch.hashes) = records.read(rows)?;
                batch.columns.extend(nested.into_iter().map(|(slot, cells)| (slot, Texts::formatter(cells))));
            }
            Ok::<_, ParquetError>(Some(batch))
        })
        .map_err(Problem::Damaged)
    }
}

impl Batch {
    /// Calls `visit` for each row. Returns warnings about ids stored as floats too large to be exact, which only the
    /// column types reveal.
    pub(super) fn parse(
        &self,
        rows_before: u64,
        layout: &Layout<'_>,
        mut visit: impl FnMut(Row<'_>),
    ) -> Warnings {
        let columns: Vec<_> = self.columns.iter().map(|(slot, speller)| (*slot, speller())).collect();
        let holds = |c: char| columns.iter().any(|(_, texts)| texts.text.contains(c));
        let origin = Origin {
            may_have_replacement: holds(char::REPLACEMENT_CHARACTER),
            may_have_nul: holds('\0'),
            ..Origin::default()
        };
        let not_utf8: BTreeSet<_> = columns.iter().flat_map(|(_, texts)| &texts.not_utf8).collect();
        let mut cells = vec![""; layout.slots()];
        for row in 0..self.rows {
            for (slot, texts) in &columns {
                cells[*slot] = clean(texts.get(row));
            }
            let origin = Origin { is_lossy: not_utf8.contains(&row), ..origin };
            let cells = if origin.is_lossy { check_utf8(&cells, layout) } else { Ok(&cells[..]) };
            visit(Row { line: rows_before + row as u64 + 1, text: "", cells, origin });
        }
        let mut warnings = Warnings::default();
        for (slot, texts) in
            columns.iter().filter(|(slot, _)| layout.identifiers & 1 << slot != 0 || layout.id.contains(slot))
        {
            let examples = texts.inexact.iter().map(|&row| texts.get(row));
            warnings.add_many(
                WarningKind::RoundedId,
                layout.name(*slot),
                texts.inexact.len() as u64,
                examples,
            );
        }
        warnings
    }
}

impl Column {
    fn read(self, reader: &mut ColumnReader, rows: usize) -> Result<CellFormatter, ParquetError> {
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
            ColumnReader::Int32ColumnReader(reader) => self.values(reader, rows, move |&it, out| {
                meaning.integer(if is_unsigned { it.cast_unsigned().into() } else { it.into() }, out);
            }),
            ColumnReader::Int64ColumnReader(reader) => self.values(reader, rows, move |&it, out| {
                meaning.integer(if is_unsigned { it.cast_unsigned().into() } else { it.into() }, out);
            }),
            ColumnReader::Int96ColumnReader(reader) => self.values(reader, rows, |it, out| {
                Meaning::Time { unit_ns: 1_000_000, is_utc: true }.integer(it.to_millis().into(), out);
            }),
            ColumnReader::ByteArrayColumnReader(reader) => {
                self.values(reader, rows, move |it, out| meaning.bytes(it.data(), out))
            }
            ColumnReader::FixedLenByteArrayColumnReader(reader) => {
                self.values(reader, rows, move |it, out| meaning.bytes(it.data(), out))
            }
        }
    }

    /// Decodes the next `rows` values of the column, and returns a closure that formats them.
    fn values<T: DataType>(
        self,
        reader: &mut ColumnReaderImpl<T>,
        rows: usize,
        format_into: impl Fn(&T::T, &mut Texts) + Send + 'static,
    ) -> Result<CellFormatter, ParquetError> {
        let (mut levels, mut values) = (Vec::new(), Vec::new());
        if reader.read_records(rows, Some(&mut levels), None, &mut values)?.0 < rows {
            return Err(ParquetError::EOF("a column has fewer values than its row group has rows".into()));
        }
        Ok(Box::new(move || {
            let (mut values, mut texts) = (values.iter(), Texts::default());
            let out = &mut texts;
            for row in 0..rows {
                match levels
                    .get(row)
                    .is_none_or(|&level| level == self.defined)
                    .then(|| values.next())
                    .flatten()
                {
                    Some(value) => format_into(value, out),
                    None => out.put(""),
                }
            }
            texts
        }))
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

    fn integer(self, value: i128, out: &mut Texts) {
        match self {
            Self::Decimal { scale } => out.put(typed::decimal(value, scale.into())),
            Self::Time { unit_ns, is_utc } => out.put(typed::time(value * unit_ns, is_utc)),
            Self::Date => out.put(typed::date(value)),
            _ => out.put(value),
        }
    }

    fn bytes(self, value: &[u8], out: &mut Texts) {
        match (self, <[u8; 16]>::try_from(value)) {
            (Self::Uuid, Ok(uuid)) => out.put(Id::Uuid(uuid)),
            (Self::Decimal { scale }, _) => out.put(typed::decimal_bytes(value, scale.into())),
            _ => {
                let text = String::from_utf8_lossy(value);
                out.not_utf8.extend(matches!(text, Cow::Owned(_)).then_some(out.ends.len()));
                out.put(text);
            }
        }
    }
}

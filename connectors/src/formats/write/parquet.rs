//! Writes rows of results as Parquet, buffering one row group at a time.

use std::io::{self, Write};
use std::sync::Arc;

use parquet::basic::Compression;
use parquet::data_type::{
    BoolType, ByteArray, ByteArrayType, FixedLenByteArray, FixedLenByteArrayType, Int64Type,
};
use parquet::errors::ParquetError;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;

use super::cell::{Cell, Column};

const GROUP_ROWS: usize = 1 << 17;

pub(super) struct Writer<W: Write + Send> {
    file: SerializedFileWriter<W>,
    columns: Vec<Values>,
    rows: usize,
}

/// The buffered values of one column of the current row group.
enum Values {
    Texts(Vec<ByteArray>),
    Numbers(Vec<i64>),
    Flags(Vec<bool>),
    Amounts(Vec<FixedLenByteArray>),
    /// The amounts that are not missing, and for each row 1 if it has one, or else 0.
    OptionalAmounts(Vec<FixedLenByteArray>, Vec<i16>),
}

impl<W: Write + Send> Writer<W> {
    pub(super) fn new(out: W, columns: &[Column]) -> io::Result<Self> {
        let (fields, columns): (String, Vec<_>) = (columns.iter())
            .map(|column| match column {
                Column::Text(name) => {
                    (format!("required binary {name} (STRING);"), Values::Texts(Vec::new()))
                }
                Column::Time(name) | Column::Instant(name) => {
                    (format!("required int64 {name} (TIMESTAMP(MILLIS, true));"), Values::Numbers(Vec::new()))
                }
                Column::Flag(name) => (format!("required boolean {name};"), Values::Flags(Vec::new())),
                Column::Number(name) => (format!("required int64 {name};"), Values::Numbers(Vec::new())),
                Column::Decimal(name) => (
                    format!("optional fixed_len_byte_array(16) {name} (DECIMAL(38, 9));"),
                    Values::OptionalAmounts(Vec::new(), Vec::new()),
                ),
                Column::Money(name) => (
                    format!("required fixed_len_byte_array(16) {name} (DECIMAL(38, 9));"),
                    Values::Amounts(Vec::new()),
                ),
            })
            .unzip();
        let schema = parse_message_type(&format!("message clicktally {{ {fields} }}")).map_err(to_io)?;
        let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
        let file = SerializedFileWriter::new(out, Arc::new(schema), Arc::new(properties)).map_err(to_io)?;
        Ok(Self { file, columns, rows: 0 })
    }

    pub(super) fn row<'a>(&mut self, cells: impl IntoIterator<Item = Cell<'a>>) -> io::Result<()> {
        for (values, cell) in self.columns.iter_mut().zip(cells) {
            match (values, cell) {
                (Values::Texts(values), Cell::Text(text)) => values.push(text.to_vec().into()),
                (Values::Flags(values), Cell::Flag(flag)) => values.push(flag),
                (Values::Numbers(values), Cell::Time(minute)) => values.push(i64::from(minute) * 60_000),
                (Values::Numbers(values), Cell::Number(number) | Cell::Instant(number)) => {
                    values.push(number)
                }
                (Values::OptionalAmounts(values, levels), Cell::Fraction(amount) | Cell::Price(amount)) => {
                    levels.push(amount.is_some().into());
                    values.extend(amount.map(|it| it.nanos().to_be_bytes().to_vec().into()));
                }
                (Values::Amounts(values), Cell::Money(amount)) => {
                    values.push(amount.nanos().to_be_bytes().to_vec().into())
                }
                _ => {
                    return Err(io::Error::new(
                        io::ErrorKind::InvalidInput,
                        "a cell is not of its column's type",
                    ));
                }
            }
        }
        self.rows += 1;
        if self.rows < GROUP_ROWS { Ok(()) } else { self.write_group().map_err(to_io) }
    }

    pub(super) fn finish(mut self) -> io::Result<()> {
        if self.rows > 0 {
            self.write_group().map_err(to_io)?;
        }
        self.file.finish().map_err(to_io)?;
        self.file.inner_mut().flush()
    }

    fn write_group(&mut self) -> Result<(), ParquetError> {
        let mut group = self.file.next_row_group()?;
        for values in &mut self.columns {
            let Some(mut column) = group.next_column()? else { break };
            match values {
                Values::Texts(it) => {
                    column.typed::<ByteArrayType>().write_batch(&std::mem::take(it), None, None)
                }
                Values::Flags(it) => column.typed::<BoolType>().write_batch(&std::mem::take(it), None, None),
                Values::Numbers(it) => {
                    column.typed::<Int64Type>().write_batch(&std::mem::take(it), None, None)
                }
                Values::OptionalAmounts(it, levels) => column.typed::<FixedLenByteArrayType>().write_batch(
                    &std::mem::take(it),
                    Some(&std::mem::take(levels)),
                    None,
                ),
                Values::Amounts(it) => {
                    column.typed::<FixedLenByteArrayType>().write_batch(&std::mem::take(it), None, None)
                }
            }?;
            column.close()?;
        }
        self.rows = 0;
        group.close().map(drop)
    }
}

/// Converts a Parquet error, keeping the kind of any I/O error inside it so that callers can recognize a closed pipe.
fn to_io(error: ParquetError) -> io::Error {
    match error {
        ParquetError::External(cause) => {
            let mut causes =
                std::iter::successors(Some(&*cause as &dyn std::error::Error), |cause| cause.source());
            let kind = causes.find_map(|cause| cause.downcast_ref::<io::Error>()).map(io::Error::kind);
            io::Error::new(kind.unwrap_or(io::ErrorKind::Other), cause)
        }
        error => io::Error::other(error),
    }
}

//! Reads a Parquet file record by record, which is slow. It serves only the flags that need more than flat columns:
//! a path into a list or a map, and `--id-from content`.

use std::fs::File;
use std::sync::Arc;

use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use parquet::record::reader::RowIter;
use parquet::schema::types::Type;

use super::content_ids::hash;
use super::error::Problem;
use super::guard::guarded;
use super::layout::{Layout, Slots};
use super::typed::{self, Json};

/// Each nested column's slot, and its values as JSON text.
type Nested = Vec<(usize, Vec<String>)>;

pub(super) struct Records {
    rows: RowIter<'static>,
    /// For each top-level column that is read, its slot if a flag reaches into a list or a map in it.
    columns: Vec<Option<usize>>,
    hashes_rows: bool,
}

impl Records {
    /// Returns a reader of `file`, whose metadata `opened` has, or `None` if no flag needs one.
    pub(super) fn open(
        file: File,
        opened: &dyn FileReader,
        layout: &Layout<'_>,
    ) -> Result<Option<Self>, Problem> {
        let schema = opened.metadata().file_metadata().schema_descr();
        let slot = |name: &str| {
            let mut leaves = schema.columns().iter().filter(|leaf| leaf.path().parts()[0] == name);
            let is_reached = leaves.any(|leaf| leaf.max_rep_level() > 0) && layout.reaches_into(name);
            layout.slot(name).filter(|_| is_reached)
        };
        let hashes_rows = layout.content.is_some();
        let fields =
            schema.root_schema().get_fields().iter().filter(|it| hashes_rows || slot(it.name()).is_some());
        let fields: Vec<_> = fields.map(Arc::clone).collect();
        if fields.is_empty() {
            return Ok(None);
        }
        let columns = fields.iter().map(|field| slot(field.name())).collect();
        let rows = guarded(|| {
            let projection = Type::group_type_builder(schema.name()).with_fields(fields).build()?;
            RowIter::from_file_into(Box::new(SerializedFileReader::new(file)?)).project(Some(projection))
        });
        Ok(Some(Self { rows: rows.map_err(Problem::Damaged)?, columns, hashes_rows }))
    }

    pub(super) fn slots(&self) -> Slots {
        self.columns.iter().flatten().fold(0, |slots, slot| slots | 1 << slot)
    }

    /// Reads the next `count` rows. Returns their nested columns and, for `--id-from content`, their hashes.
    pub(super) fn read(&mut self, count: usize) -> Result<(Nested, Vec<u128>), ParquetError> {
        let mut nested: Nested = self.columns.iter().flatten().map(|&slot| (slot, Vec::new())).collect();
        let (mut hashes, mut text) = (Vec::new(), Vec::new());
        for _ in 0..count {
            let row = self.rows.next().ok_or_else(|| ParquetError::EOF("it has too few rows".into()))??;
            let mut cells = nested.iter_mut().map(|(_, cells)| cells);
            text.clear();
            for ((_, field), slot) in row.get_column_iter().zip(&self.columns) {
                let start = text.len();
                write(&mut Json(&mut text), field);
                if let Some(cells) = slot.and_then(|_| cells.next()) {
                    cells.push(String::from_utf8_lossy(&text[start..]).into_owned());
                }
                text.push(b',');
            }
            hashes.extend(self.hashes_rows.then(|| hash([&text[..]])));
        }
        Ok((nested, hashes))
    }
}

/// Returns the first rows of a file as JSON objects.
pub(super) fn first_rows(file: File, count: usize) -> Result<Vec<String>, Problem> {
    let as_json = |row| {
        let mut text = Vec::new();
        write(&mut Json(&mut text), &Field::Group(row));
        String::from_utf8_lossy(&text).into_owned()
    };
    let rows =
        || SerializedFileReader::new(file)?.into_iter().take(count).map(|row| row.map(as_json)).collect();
    guarded::<_, ParquetError>(rows).map_err(Problem::Damaged)
}

fn write(json: &mut Json<'_>, field: &Field) {
    match field {
        Field::Null => json.literal("null"),
        Field::Bool(value) => json.literal(value),
        Field::Byte(value) => json.integer(*value),
        Field::Short(value) => json.integer(*value),
        Field::Int(value) => json.integer(*value),
        Field::Long(value) => json.integer(*value),
        Field::UByte(value) => json.integer(*value),
        Field::UShort(value) => json.integer(*value),
        Field::UInt(value) => json.integer(*value),
        Field::ULong(value) => json.integer(*value),
        Field::Float16(value) => json.quoted(typed::float(value.to_f32())),
        Field::Float(value) => json.float(*value, f32::MANTISSA_DIGITS),
        Field::Double(value) => json.float(*value, f64::MANTISSA_DIGITS),
        Field::Decimal(value) => json.quoted(typed::decimal_bytes(value.data(), value.scale().into())),
        Field::Str(text) => json.text(text),
        Field::Bytes(bytes) => json.bytes(bytes.data()),
        Field::Date(days) => json.quoted(typed::date((*days).into())),
        Field::TimeMillis(value) => json.quoted(typed::time_of_day(i128::from(*value) * 1_000_000)),
        Field::TimeMicros(value) => json.quoted(typed::time_of_day(i128::from(*value) * 1000)),
        Field::TimestampMillis(value) => json.quoted(typed::time(i128::from(*value) * 1_000_000, true)),
        Field::TimestampMicros(value) => json.quoted(typed::time(i128::from(*value) * 1000, true)),
        Field::Group(row) => json.object(row.get_column_iter(), write),
        Field::ListInternal(list) => json.list(list.elements(), write),
        Field::MapInternal(map) => {
            let key = |key: &Field| if let Field::Str(text) = key { text.clone() } else { key.to_string() };
            json.object(map.entries().iter().map(|(name, value)| (key(name), value)), write);
        }
    }
}

//! Reads the wanted columns of a Parquet file in batches.

use std::collections::BTreeSet;

use std::fs::File;

use clicktally_dataflow::{ARCHIVE_FORMAT_KEY, WarningKind, Warnings};
use parquet::column::reader::ColumnReader;
use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};

use super::error::Problem;
use super::guard::guarded;
use super::layout::{Layout, clean};
use super::parquet_columns::{Column, Texts};
use super::parquet_records::Records;
use super::row::{Header, Origin, Row, check_utf8};

/// The number of rows in a batch, whose cells then fit in a core's own cache.
const BATCH_ROWS: usize = 2048;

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

/// Up to [`BATCH_ROWS`] decoded rows, held as a slot and the cells of each wanted column.
pub(super) struct Batch {
    pub(super) rows: usize,
    columns: Vec<(usize, Texts)>,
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
            columns.push(Column::new(index, slot, leaf));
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
                batch.columns.extend(nested.into_iter().map(|(slot, cells)| (slot, Texts::of(&cells))));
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
        let columns = &self.columns;
        let holds = |c: char| columns.iter().any(|(_, texts)| texts.contains(c));
        let origin = Origin {
            may_have_replacement: holds(char::REPLACEMENT_CHARACTER),
            may_have_nul: holds('\0'),
            ..Origin::default()
        };
        let not_utf8: BTreeSet<_> = columns.iter().flat_map(|(_, texts)| &texts.not_utf8).collect();
        let mut cells = vec![""; layout.slots()];
        for row in 0..self.rows {
            for (slot, texts) in columns {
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

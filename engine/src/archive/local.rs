//! Reads single files of an archive from the local disk, so that `aggregate` can recount it without a server.

use std::fs::File;
use std::path::Path;

use clicktally_dataflow::{Catalog, Correction};
use parquet::file::reader::{FileReader, SerializedFileReader};

use super::columns::{Group, RowReader, Schema, fixed};
use super::file;
use super::tables::{self, Command};
use crate::env::ArchiveError;
use crate::format::Item;

/// A correction, or the revert of one, as a server logged it.
#[derive(Debug)]
pub struct ArchivedCorrection {
    /// The epoch in which the server applied the correction or the revert.
    pub epoch: u64,
    /// The id of the correction that was applied or reverted.
    pub id: String,
    /// The correction's rows, or `None` for its revert.
    pub rows: Option<Correction>,
}

/// Reads a file of the archive's `corrections` table. Returns `None` if the file is not from that table.
pub fn read_corrections(path: &Path) -> Result<Option<Vec<ArchivedCorrection>>, ArchiveError> {
    let mut all = Vec::<ArchivedCorrection>::new();
    let is_table = visit_rows(path, &tables::corrections(), |row| {
        let (epoch, id, action) = (row.number()? as u64, row.skip(1).text()?, row.text()?);
        if all.last().is_none_or(|last| last.epoch != epoch || last.id != id) {
            let rows = (action != "revert").then(Correction::default);
            all.push(ArchivedCorrection { epoch, id: id.to_owned(), rows });
        }
        all.last_mut()?.rows.as_mut().map_or(Some(()), |rows| tables::read_correction_row(row, action, rows))
    })?;
    Ok(is_table.then_some(all))
}

/// What an archive's `commands` table says about how its server counted.
#[derive(Default)]
pub struct ArchivedSettings {
    /// Whether the server had a horizon.
    pub has_horizon: bool,
    /// The server's catalog.
    pub catalog: Catalog,
    /// The last epoch that was read.
    epoch: u64,
}

impl ArchivedSettings {
    /// Adds a file of the table. The files must come in the order of their names.
    pub fn read(&mut self, path: &Path) -> Result<(), ArchiveError> {
        let add = |row: &mut RowReader<'_>| {
            let entry = Command::decode(row.skip(1).bytes()).ok()?.entry;
            // A compaction briefly leaves the same rows in two files.
            for item in entry.items.iter().filter(|_| entry.epoch > self.epoch) {
                match item {
                    Item::Horizon(_) => self.has_horizon = true,
                    Item::Catalog(patch) => self.catalog = self.catalog.patched(patch),
                    _ => {}
                }
            }
            self.epoch = self.epoch.max(entry.epoch);
            Some(())
        };
        visit_rows(path, tables::COMMANDS, add).map(drop)
    }
}

/// Visits the rows of a file if it belongs to the table with this schema, and returns whether it does. If `visit`
/// returns `None`, the file is reported as damaged.
fn visit_rows(
    path: &Path,
    schema: &Schema,
    mut visit: impl FnMut(&mut RowReader<'_>) -> Option<()>,
) -> Result<bool, ArchiveError> {
    let damaged = |what: &dyn ToString| ArchiveError::Damaged {
        path: path.display().to_string(),
        what: what.to_string(),
    };
    // Open only regular files. A pipe can be read only once, so it must be left unread for the caller's other readers.
    let opened = path.is_file().then(|| File::open(path)).transpose()?;
    let Some(Ok(reader)) = opened.map(SerializedFileReader::new) else { return Ok(false) };
    let metadata = reader.metadata().file_metadata();
    let names = metadata.schema_descr().columns().iter().map(|column| column.name());
    if !file::is_readable(metadata)
        || !names.take(fixed(schema).len()).eq(fixed(schema).iter().map(|(name, _)| *name))
    {
        return Ok(false);
    }
    for index in 0..reader.num_row_groups() {
        let group = reader.get_row_group(index).and_then(|group| Group::read(&*group, schema));
        let group = group.map_err(|error| damaged(&error))?;
        group
            .rows()
            .try_for_each(|mut row| visit(&mut row))
            .ok_or_else(|| damaged(&"a row makes no sense"))?;
    }
    Ok(true)
}

/// Verifies the checksums of a file in an archive's folder, if its version has any.
pub fn verify_file(path: &Path) -> Result<(), ArchiveError> {
    let (bytes, name) = (bytes::Bytes::from(std::fs::read(path)?), path.display().to_string());
    let cut = || ArchiveError::Damaged { path: name.clone(), what: "it is cut short".into() };
    let fetch = |range: std::ops::Range<u64>| {
        bytes.get(range.start as usize..range.end as usize).map(|part| bytes.slice_ref(part)).ok_or_else(cut)
    };
    file::Footer::read(&name, bytes.len() as u64, &fetch)?.verify(&fetch).map(drop)
}

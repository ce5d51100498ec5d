//! Applies one watched file.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use clicktally_engine::correction_id;
use clicktally_engine::service::{Batch, FileMark, Service, Unavailable};

use super::{Stamp, stamp};
use crate::{Epochs, Problem, ReadError, Reading, Source, is_diff_file, read_diff, read_events};

/// A batch is sent once it covers so many rows.
const BATCH_ROWS: u64 = 50_000;

/// Why a file was not applied, or not to its end.
#[derive(Debug, thiserror::Error)]
pub(super) enum Skip {
    #[error("its last row is cut short")]
    Cut,
    #[error("it changed while it was read")]
    Changed,
    #[error(
        "it was applied, and has grown since, so its first rows would apply twice; drop the new rows as a file of their own"
    )]
    Grown,
    #[error("{}", .0.problem)]
    Read(#[from] ReadError),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Service(#[from] Unavailable),
}

/// `is_wary` leaves a file alone if its end looks unfinished.
pub(super) fn take(
    path: &Path,
    name: &str,
    found: Stamp,
    is_wary: bool,
    reading: &Reading,
    service: &Service,
) -> Result<(), Skip> {
    let (size_bytes, modified_ns) = found;
    let mut mark = FileMark {
        hash: hash(path, size_bytes)?,
        name: name.to_owned(),
        size_bytes,
        modified_ns,
        rows: 0,
        is_done: false,
    };
    match service.books().files.get(&mark.hash) {
        Some(logged) if logged.is_done => return Ok(()),
        logged => mark.rows = logged.map_or(0, |logged| logged.rows),
    }
    let mut last_byte = [0];
    File::open(path)?.read_exact_at(&mut last_byte, size_bytes - 1)?;
    let may_be_cut = is_wary && last_byte != *b"\n";
    let unchanged = || if stamp(path) == Some(found) { Ok(()) } else { Err(Skip::Changed) };
    let source = Source::file(path);

    if is_diff_file(&source, reading)? {
        let mut diff = read_diff(&source, reading).map_err(|error| match error.problem {
            Problem::Refused { .. } if may_be_cut => Skip::Cut,
            _ => error.into(),
        })?;
        let correction = diff.corrections.remove(&0).unwrap_or_default();
        // Voids and asserts can be repeated; adjustments add up.
        if !correction.adjustments.is_empty() && has_grown(path, &mark, service)? {
            return Err(Skip::Grown);
        }
        unchanged()?;
        let id = correction_id(&correction);
        let receipt = service
            .correct(id.clone(), correction, false, Some(FileMark { is_done: true, ..mark }))?
            .wait()?;
        let unknown_voids = receipt.published.snapshot.unknown_voids.len();
        tracing::info!(file = name, id, status = ?receipt.status, unknown_voids, "took a diff file");
        return Ok(());
    }

    // Read it through first, so that nothing is taken of a file that turns out to be cut short.
    let mut ends_badly = false;
    let findings = read_events::<Skip>(&source, reading, Epochs::ONE, 1, |parsed| {
        ends_badly = parsed.ends_in_reject;
        Ok(())
    })?;
    if ends_badly && may_be_cut {
        return Err(Skip::Cut);
    }
    findings.iter().for_each(|finding| tracing::warn!(file = name, "{finding}"));
    // Ids made of a file's hash and row number are all new once the file has grown.
    if reading.makes_ids_from_rows() && has_grown(path, &mark, service)? {
        return Err(Skip::Grown);
    }
    let (mut batch, mut sent_rows) = (Batch::default(), mark.rows);
    let send = |batch: &mut Batch, mark: &FileMark| {
        unchanged()?;
        service
            .ingest(Batch { source: "watch".into(), ..std::mem::take(batch) }, Some(mark.clone()))?
            .wait()?;
        Ok::<(), Skip>(())
    };
    read_events(&source, reading, Epochs { rows_done: mark.rows, ..Epochs::ONE }, 1, |parsed| {
        mark.rows += parsed.rows;
        parsed.add_to(&mut batch);
        if mark.rows - sent_rows < BATCH_ROWS {
            return Ok(());
        }
        sent_rows = mark.rows;
        send(&mut batch, &mark)
    })?;
    mark.is_done = true;
    send(&mut batch, &mark)?;
    tracing::info!(file = name, rows = mark.rows, "took an event file");
    Ok(())
}

/// Whether a file of this name was taken before, whose bytes are the start of this one's.
fn has_grown(path: &Path, mark: &FileMark, service: &Service) -> io::Result<bool> {
    let is_earlier = |logged: &&FileMark| logged.name == mark.name && logged.size_bytes < mark.size_bytes;
    let earlier: Vec<_> =
        service.books().files.values().filter(is_earlier).map(|it| (it.size_bytes, it.hash)).collect();
    earlier
        .into_iter()
        .try_fold(false, |grown, (size_bytes, logged)| Ok(grown || hash(path, size_bytes)? == logged))
}

fn hash(path: &Path, size_bytes: u64) -> io::Result<[u8; 32]> {
    Ok(blake3::Hasher::new().update_reader(File::open(path)?.take(size_bytes))?.finalize().into())
}

//! Applies one file from the watched folder, resuming after any rows that are already logged.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use clicktally_engine::service::{CorrectionRequest, Receipt, Service, Unavailable};
use clicktally_engine::{Batch, FileMark, Mark};

use crate::formats::{Epochs, Problem, ReadError, Reading, Source, is_diff_file, read_diff, read_events};

/// The source name under which the watched folder's rows are logged.
const SOURCE: &str = "watch";

/// The number of rows at which a batch is sent to the service.
const BATCH_ROWS: u64 = 50_000;

/// The reason that a file was not applied, or was applied only in part.
#[derive(Debug, thiserror::Error)]
pub(super) enum Skip {
    /// The file may be incomplete. Holds how long it must stay unchanged before it is tried again.
    #[error("its last row is cut short")]
    Cut(Duration),
    #[error("it changed while it was read")]
    Changed,
    #[error(
        "it starts with a file that was applied and has grown since, so those rows would apply twice; drop the new rows as a file of their own"
    )]
    Grown,
    #[error("{}", .0.problem)]
    Read(#[from] ReadError),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Service(#[from] Unavailable),
}

impl Skip {
    /// Returns whether the system failed, as for lack of permission or of disk space, and not the file's contents.
    pub(super) fn may_pass(&self) -> bool {
        matches!(self, Self::Io(error) | Self::Read(ReadError { problem: Problem::Io(error), .. }) if error.raw_os_error().is_some() || matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied | io::ErrorKind::StorageFull))
    }
}

/// Applies the file at `path`, unless a file with the same contents was already applied.
///
/// `found` is the stamp that the caller saw, and `quiet` is how long the file has had that stamp.
pub(super) fn take(
    path: &Path,
    name: &str,
    found: Stamp,
    quiet: Duration,
    reading: &Reading,
    service: &Service,
) -> Result<(), Skip> {
    let (size_bytes, modified_ns) = found;
    let mut mark = FileMark {
        hash: blake3::Hasher::new().update_reader(File::open(path)?)?.finalize().into(),
        name: name.to_owned(),
        size_bytes,
        modified_ns,
        rows: 0,
        is_done: false,
    };
    match service.state().files.get(&mark.hash) {
        Some(logged) if logged.is_done => return Ok(()),
        logged => mark.rows = logged.map_or(0, |logged| logged.rows),
    }
    let mut last_byte = [0];
    File::open(path)?.read_exact_at(&mut last_byte, size_bytes - 1)?;
    let source = Source::file(path);
    let is_unended = last_byte != *b"\n" && source.is_plain_text()?;
    // A CSV row that is cut off in its last cell still parses, with a wrong value. A JSON row has a closing bracket.
    if is_unended && !matches!(&last_byte, b"}" | b"]") && quiet < QUIET_IF_UNENDED {
        return Err(Skip::Cut(QUIET_IF_UNENDED));
    }
    let may_be_cut = is_unended && quiet < QUIET_IF_BROKEN;
    let unchanged = || if stamp(path) == Some(found) { Ok(()) } else { Err(Skip::Changed) };

    if is_diff_file(&source, reading)? {
        let mut diff = read_diff(&source, reading).map_err(|error| match error.problem {
            Problem::Refused { .. } if may_be_cut => Skip::Cut(QUIET_IF_BROKEN),
            _ => error.into(),
        })?;
        let correction = diff.corrections.remove(&0).unwrap_or_default();
        unchanged()?;
        mark.rows =
            (correction.actions.len() + correction.adjustments.len() + correction.blocks.len()) as u64;
        let mark = Some(Mark::File(FileMark { is_done: true, ..mark }));
        let request = CorrectionRequest {
            correction,
            source: SOURCE.into(),
            warnings: diff.warnings,
            mark,
            ..Default::default()
        };
        let Receipt { id, status, warnings, .. } = service.correct(request)?.wait()?;
        warnings.iter().for_each(|warning| tracing::warn!(file = name, "{warning}"));
        tracing::info!(file = name, id, ?status, "took a diff file");
        return Ok(());
    }

    // Parse the whole file first, so that no row is applied from a file that turns out to be cut short.
    let mut ends_badly = false;
    let warnings = read_events::<Skip>(&source, reading, Epochs::ONE, 1, |parsed| {
        ends_badly = parsed.ends_in_reject;
        Ok(())
    })?;
    if ends_badly && may_be_cut {
        return Err(Skip::Cut(QUIET_IF_BROKEN));
    }

    // Generated ids consist of the file's hash and the row number, so a grown file's old rows would count again.
    if reading.makes_ids_from_rows() && has_grown(path, &mark, service)? {
        return Err(Skip::Grown);
    }
    let (mut batch, mut sent_rows) = (Batch::default(), mark.rows);
    let send = |batch: &mut Batch, mark: &FileMark| {
        unchanged()?;
        service
            .ingest(Batch { source: SOURCE.into(), ..std::mem::take(batch) }, Some(Mark::File(mark.clone())))?
            .wait()?;
        Ok::<(), Skip>(())
    };
    let reading = reading.with_horizon(service.state().history.latest().snapshot.horizon);
    read_events(&source, &reading, Epochs { rows_done: mark.rows, ..Epochs::ONE }, 1, |parsed| {
        mark.rows += parsed.rows;
        parsed.add_to(&mut batch);
        if mark.rows - sent_rows < BATCH_ROWS {
            return Ok(());
        }
        sent_rows = mark.rows;
        send(&mut batch, &mark)
    })?;
    (mark.is_done, batch.warnings) = (true, warnings.clone());
    send(&mut batch, &mark)?;
    warnings.iter().for_each(|warning| tracing::warn!(file = name, "{warning}"));
    tracing::info!(file = name, rows = mark.rows, "took an event file");
    Ok(())
}

/// Returns whether rows were already applied from a file, of any name, whose contents are a prefix of this file.
fn has_grown(path: &Path, mark: &FileMark, service: &Service) -> io::Result<bool> {
    let is_shorter = |logged: &&FileMark| logged.rows > 0 && logged.size_bytes < mark.size_bytes;
    let mut shorter: Vec<_> =
        service.state().files.values().filter(is_shorter).map(|it| (it.size_bytes, it.hash)).collect();
    shorter.sort_unstable();
    let (mut file, mut hasher) = (File::open(path)?, blake3::Hasher::new());
    for (size_bytes, hash) in shorter {
        let more = file.by_ref().take(size_bytes - hasher.count());
        if hasher.update_reader(more)?.finalize() == hash {
            return Ok(true);
        }
    }
    Ok(false)
}

/// How long a file must be unchanged if its last row has no line ending, since its writer may still continue.
const QUIET_IF_UNENDED: Duration = Duration::from_secs(10);

/// How long a file must be unchanged if its last row has no line ending and is also invalid.
const QUIET_IF_BROKEN: Duration = Duration::from_secs(60);

/// A file's size in bytes, and its modification time in Unix nanoseconds.
pub(super) type Stamp = (u64, u128);

pub(super) fn stamp(path: &Path) -> Option<Stamp> {
    let metadata = path.metadata().ok().filter(|metadata| metadata.is_file())?;
    Some((
        metadata.len(),
        metadata.modified().ok()?.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos(),
    ))
}

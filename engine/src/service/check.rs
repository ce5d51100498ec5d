//! Verifies every checksum of a data folder and of its archive, and changes neither.

use std::path::Path;

use clicktally_dataflow::{DataflowError, Minute};

use super::archiver::check_lineage;
use super::recovery::{OpenError, locate};
use super::state::ServiceState;
use crate::archive::Archive;
use crate::billing::read_pages;
use crate::cluster::{given_parts, sealed_notes};
use crate::env::{ArchiveError, FileError, FolderLock, Location, MemoryBudget, fs};
use crate::lsm::Disk;
use crate::wal;

/// What [`check`] found.
#[derive(Debug, Default)]
pub struct Checked {
    /// The number of files and objects that are intact.
    pub intact: usize,
    /// How many of those are archive files of a version without checksums, which could only be decoded.
    pub without_checksums: usize,
    /// A description of each damage, which names the file and says how to mend it.
    pub damage: Vec<String>,
}

impl Checked {
    fn note(&mut self, outcome: Result<(), impl ToString>) {
        match outcome {
            Ok(()) => self.intact += 1,
            Err(error) => self.damage.push(error.to_string()),
        }
    }
}

/// Checks a data folder that is not being served, and its archive, which by default is the one that it last used.
pub fn check(folder: &Path, archive: Option<Location>) -> Result<Checked, FileError> {
    let (state, log) = (folder.join("state"), folder.join("log"));
    if !fs::exists(&state) && !fs::exists(&log) {
        return Err(FileError::at(folder)(std::io::Error::other(
            "this is no data folder: it has no `log` or `state`",
        )));
    }
    let (_lock, mut checked) = (FolderLock::take(folder)?, Checked::default());
    let checkpoint =
        fs::exists(&state).then(|| Disk::verify(&state, &mut |it| checked.note(it))).transpose()?;
    for part in given_parts(folder)? {
        Disk::verify(&part, &mut |it| checked.note(it))?;
    }
    let (stamp, rest) = checkpoint.flatten().unwrap_or_default();
    // A follower has only its sealed state.
    if stamp.process > 0 {
        return Ok(checked);
    }
    let sealed =
        sealed_notes(&rest).and_then(|notes| ServiceState::decode(&notes)).map_err(DataflowError::Store);
    let sealed = sealed.map_err(|error| checked.damage.push(error.to_string())).unwrap_or_default();
    if sealed.ledger.files.invoices.length > 0 {
        checked.note(sealed.ledger.files.verify(folder));
    }
    for closed in sealed.days.values() {
        checked.note(read_pages::<crate::billing::BillingError>(folder, closed, |_| Ok(())));
    }

    let (segments, mut next) = (if fs::exists(&log) { wal::segments(&log)? } else { Vec::new() }, None);
    let damage_before = checked.damage.len();
    for (index, (first, path)) in segments.iter().enumerate() {
        let outcome = wal::verify(*first, path, next.take(), index + 1 == segments.len());
        checked.note(outcome.map(|end| next = Some(end)));
    }
    let is_log_intact = checked.damage.len() == damage_before;
    let (location, is_log_whole) = (locate(folder, archive)?, matches!(segments[..], [(1, _), ..]));
    // A log that starts at the first epoch needs no archive of the folder's own, and the next start makes one from it.
    if is_log_whole
        && location == Location::Folder(folder.join("archive"))
        && !fs::exists(&folder.join("archive"))
    {
        return Ok(checked);
    }
    // A crash while a restore restarts the log can leave it without an epoch to compare.
    let has_epochs = |next: &u64| segments.first().is_some_and(|(first, _)| first < next);
    let shared = next.filter(|next| is_log_intact && has_epochs(next)).map(|next| (&*log, next));
    match check_archive(location, shared, &mut checked) {
        Err(error) => checked.damage.push(format!("the archive: {error}")),
        Ok(kept_from) if kept_from > 0 && stamp.epoch == 0 && !is_log_whole => {
            checked.note(Err(OpenError::Forgotten))
        }
        Ok(_) => {}
    }
    Ok(checked)
}

/// Checks the archive's files, and returns the first minute that retention has kept. Given an intact log and the epoch
/// after its last, also checks that the two have the same history.
fn check_archive(
    location: Location,
    log: Option<(&Path, u64)>,
    checked: &mut Checked,
) -> Result<Minute, ArchiveError> {
    if matches!(&location, Location::Folder(folder) if !fs::exists(folder)) {
        return Err(ArchiveError::Incomplete(format!("its folder, {location}")));
    }
    let (archive, damage_before) = (Archive::open(location)?, checked.damage.len());
    let last = archive.verify(MemoryBudget::LEAST.events(), |outcome| {
        checked.without_checksums += usize::from(matches!(outcome, Ok(false)));
        checked.note(outcome.map(drop).map_err(|error| format!("the archive: {error}")));
    })?;
    // An archive that is ahead of the log is no fault: a start replays the rest.
    if let Some((log, next)) = log.filter(|_| checked.damage.len() == damage_before) {
        check_lineage(&archive, last.min(next - 1), log)?;
    }
    archive.kept_from()
}

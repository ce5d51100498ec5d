//! Brings a data folder to a shared log before it is replayed, founds a log from a folder, and takes a folder out again.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use clicktally_dataflow::Plan;

use super::settings::{LogPlace, Settings};
use crate::archive::Archive;
use crate::cluster::delete_given_parts;
use crate::env::{self, FileError, Location, fs, numbered};
use crate::shared_log::{Header, Kind, Logged, Membership, Origin, Reader, SharedLogError, Store, download};
use crate::wal::{self, Log};

/// How many times a download is started. A checkpoint that two later ones replace meanwhile is deleted.
const DOWNLOADS: usize = 3;

/// A data folder's place in a shared log.
pub(super) struct Joining {
    pub(super) store: Arc<Store>,
    /// The folder's membership, or `None` if it has a history with which it is to found the log.
    pub(super) membership: Option<Membership>,
    /// The log's origin, unless the store is down or the log is yet to be founded.
    pub(super) origin: Option<Origin>,
    pub(super) is_leaving: bool,
}

impl Joining {
    /// Returns `None` if the folder has a log of its own. Otherwise downloads a checkpoint if the folder needs one.
    pub(super) fn begin(
        folder: &Path,
        settings: &Settings,
        is_copy: bool,
    ) -> Result<Option<Self>, SharedLogError> {
        let (known, is_leaving) = (Membership::read(folder)?, settings.log.place == Some(LogPlace::Local));
        let location = match (&settings.log.place, &known) {
            (Some(LogPlace::Shared(given)), Some(known))
                if *given != known.location && !known.is_founding =>
            {
                return Err(SharedLogError::Elsewhere(known.location.clone()));
            }
            (Some(LogPlace::Shared(location)), _) | (_, Some(Membership { location, .. })) => {
                location.clone()
            }
            (_, None) => return Ok(None),
        };
        check_settings(settings, is_leaving)?;
        let (store, last_epoch) = (Arc::new(Store::open(location)?), last_epoch(folder)?);
        known.iter().filter(|it| !it.is_founding).for_each(|it| store.expect_id(it.log_id));
        let mut joining = Self { store, membership: known.clone(), origin: None, is_leaving };
        let is_member = known.as_ref().is_some_and(|it| !it.is_founding);
        let origin = match joining.store.prove_condition().and_then(|()| joining.store.origin()) {
            // Reads go on while the store is down, and so does a start.
            Err(error) if error.may_pass() && is_member && last_epoch > 0 && !is_leaving => {
                return Ok(Some(joining));
            }
            origin => origin?,
        };
        let is_own = |origin: &Origin| known.as_ref().is_some_and(|it| it.log_id == origin.id);
        let is_empty = last_epoch == 0 && !has_checkpoint(folder);
        let origin = match origin {
            Some(origin) if is_own(&origin) => origin,
            None if is_member => return Err(SharedLogError::Missing),
            _ if is_leaving && !is_member => return Ok(Membership::remove(folder).map(|()| None)?),
            Some(origin) if is_empty => origin,
            Some(_) => return Err(SharedLogError::Foreign),
            None if is_empty => joining.store.found(&new_origin(0, settings.archive.as_ref())?)?,
            None => return Ok(Some(Self { membership: None, ..joining })),
        };
        let archive = joining.store.archive(&origin)?;
        if settings.archive.as_ref().is_some_and(|given| absolute(given) != archive) {
            return Err(SharedLogError::OtherArchive(archive));
        }
        // A copy gets an id of its own, or it would take its original's end of the log for its own.
        if !is_member || !is_own(&origin) || is_copy {
            joining.membership = Some(enrol(folder, &joining.store, &origin, false)?);
        }
        if !can_go_on(&joining.store, &origin, folder, last_epoch)? {
            fetch_checkpoint(&joining.store, &origin, folder, last_epoch)?;
        }
        Ok(Some(Self { origin: Some(origin), ..joining }))
    }

    /// Replaces the folder's state with the store's checkpoint, if there is one. A cluster that lacks a part needs this.
    pub(super) fn replace_state(&self, folder: &Path) -> Result<(), SharedLogError> {
        let fetch = |origin| fetch_checkpoint(&self.store, origin, folder, last_epoch(folder)?);
        self.origin.as_ref().map_or(Ok(()), fetch)
    }

    /// Returns the log's archive, or `None` if the one that the folder remembers is to be used.
    pub(super) fn archive(&self) -> Result<Option<Location>, SharedLogError> {
        self.origin.as_ref().map(|origin| self.store.archive(origin)).transpose()
    }

    /// Deletes the copies of events that no erasure would reach: torn writes, and an archive that has been moved.
    pub(super) fn delete_leftovers(&self, folder: &Path) -> Result<(), SharedLogError> {
        for path in
            fs::list(&folder.join("log"))?.iter().filter(|it| it.extension().is_some_and(|it| it == "torn"))
        {
            wal::delete(path)?;
        }
        let own = folder.join("archive");
        let is_in_use = |it: &Location| matches!(it, Location::Folder(path) if path.canonicalize().ok() == own.canonicalize().ok());
        if let Some(shared) = self.archive()?.filter(|it| fs::exists(&own) && !is_in_use(it)) {
            let own = Archive::open(Location::Folder(own.clone()))?;
            let last = own.last_epoch()?;
            if last > 0 && own.arrival_ms(last)? == Archive::open(shared)?.arrival_ms(last)? {
                own.clear()?;
            }
        }
        Ok(())
    }

    /// Founds the log after the folder's `last_epoch`. Its `archive` is copied unless it is in a bucket already.
    pub(super) fn found(
        &mut self,
        folder: &Path,
        given: Option<&Location>,
        archive: &Archive,
        last_epoch: u64,
    ) -> Result<(), SharedLogError> {
        let in_bucket = Some(&archive.location).filter(|it| matches!(it, Location::S3(..)));
        let origin = new_origin(last_epoch, given.or(in_bucket))?;
        archive.copy_to(&Archive::open(self.store.archive(&origin)?)?)?;
        enrol(folder, &self.store, &origin, true)?;
        if self.store.found(&origin)? != origin {
            Membership::remove(folder)?;
            return Err(SharedLogError::Foreign);
        }
        self.membership = Some(enrol(folder, &self.store, &origin, false)?);
        tracing::info!(log = %self.store.location, "this data folder has founded a shared log");
        if absolute(&archive.location) != self.store.archive(&origin)?
            && archive.location != Location::Folder(folder.join("archive"))
        {
            tracing::warn!(archive = %archive.location, "this archive has been copied to the shared log's, and erasures no longer reach it; delete it");
        }
        self.origin = Some(origin);
        Ok(())
    }

    /// Passes the log's epochs after `last_epoch` to `apply`, and returns a reader at the end of the log. If the folder
    /// is leaving, ends the log there instead, and returns `None`.
    pub(super) fn catch_up<E: From<SharedLogError>>(
        &self,
        last_epoch: u64,
        mut apply: impl FnMut(Logged) -> Result<(), E>,
    ) -> Result<Option<Reader>, E> {
        let mut reader = Reader::new(Arc::clone(&self.store), last_epoch);
        let folder_id = self.membership.as_ref().map_or(0, |it| it.folder_id);
        let mut is_deserted = false;
        while self.origin.is_some() {
            let position = reader.position;
            match reader.next() {
                Err(error) if error.may_pass() && !self.is_leaving => break,
                Err(error) => return Err(error.into()),
                Ok(Some(object)) if object.header.kind == Kind::End => {
                    self.store.check_kept(position)?;
                    let is_own = self.is_leaving && object.header.writer == folder_id;
                    return if is_own { Ok(None) } else { Err(SharedLogError::Ended.into()) };
                }
                Ok(Some(object)) if is_deserted => {
                    return Err(SharedLogError::InUse(object.header.address).into());
                }
                // A writer that is alive writes a heartbeat well within half of its patience.
                Ok(None) if self.is_leaving && !is_deserted => {
                    reader.recall();
                    let writer = reader.last.as_ref().filter(|it| it.kind != Kind::Resignation);
                    env::sleep(writer.map_or(Duration::ZERO, |it| Duration::from_millis(it.patience_ms / 2)));
                    is_deserted = true;
                }
                Ok(Some(object)) => object.logged.map_or(Ok(()), &mut apply)?,
                Ok(None) if self.is_leaving => {
                    let (address, patience_ms, archived_epoch, checkpoint_epoch) = Default::default();
                    let (kind, writer, term) = (Kind::End, folder_id, position.epoch);
                    let end =
                        Header { kind, writer, term, address, patience_ms, archived_epoch, checkpoint_epoch };
                    self.store.offer(position, &end)?;
                }
                Ok(None) => {
                    reader.recall();
                    break;
                }
            }
        }
        Ok(Some(reader))
    }
}

fn check_settings(settings: &Settings, is_leaving: bool) -> Result<(), SharedLogError> {
    let faults = [
        (settings.options.plan != Plan::Tuned, "the reference plan has no checkpoints; use the tuned plan"),
        (
            settings.log.address.is_none() && !is_leaving,
            "other servers need an address for this one; give --advertise HOST:PORT",
        ),
    ];
    faults.into_iter().find(|(holds, _)| *holds).map_or(Ok(()), |(_, why)| Err(SharedLogError::Settings(why)))
}

fn new_origin(after_epoch: u64, archive: Option<&Location>) -> io::Result<Origin> {
    Ok(Origin { id: env::random()?, after_epoch, archive: archive.map(|it| absolute(it).to_string()) })
}

/// Returns a location that means the same in another server's working directory.
fn absolute(location: &Location) -> Location {
    match location {
        Location::Folder(path) => std::path::absolute(path).map_or(location.clone(), Location::Folder),
        Location::S3(..) => location.clone(),
    }
}

fn enrol(
    folder: &Path,
    store: &Store,
    origin: &Origin,
    is_founding: bool,
) -> Result<Membership, SharedLogError> {
    let (location, log_id, folder_id) = (store.location.clone(), origin.id, env::random()?);
    let membership = Membership { location, log_id, folder_id, is_founding };
    membership.write(folder)?;
    if !is_founding {
        store.expect_id(log_id);
    }
    Ok(membership)
}

/// Returns the last epoch in the folder's own log, or 0 if it has none.
fn last_epoch(folder: &Path) -> Result<u64, FileError> {
    match &wal::segments(&folder.join("log"))?[..] {
        [] => Ok(0),
        [(first, path)] => {
            wal::verify(*first, path, None, true).map(|next| if next > *first { next - 1 } else { 0 })
        }
        [.., (first, path)] => Ok(wal::verify(*first, path, None, true)? - 1),
    }
}

fn has_checkpoint(folder: &Path) -> bool {
    numbered(&folder.join("state"), "checkpoint").is_ok_and(|all| !all.is_empty())
}

/// Returns whether the store still has every epoch that follows the folder's own.
fn can_go_on(store: &Store, origin: &Origin, folder: &Path, last_epoch: u64) -> Result<bool, SharedLogError> {
    let is_whole = has_checkpoint(folder) || matches!(wal::segments(&folder.join("log"))?[..], [(1, _), ..]);
    Ok(last_epoch > 0 && is_whole && last_epoch + 1 >= store.floor()?.max(origin.after_epoch + 1))
}

/// Replaces the folder's contents with the store's checkpoint.
///
/// The folder's log is deleted first and written last, so a start after a crash in between finds it empty and downloads
/// again.
fn fetch_checkpoint(
    store: &Arc<Store>,
    origin: &Origin,
    folder: &Path,
    last_epoch: u64,
) -> Result<(), SharedLogError> {
    let log = folder.join("log");
    let make_room = || {
        for part in
            ["log", "state", "billing"].map(|name| folder.join(name)).iter().filter(|it| fs::exists(it))
        {
            let mut paths = fs::list(part).map_err(FileError::at(part))?;
            paths.sort();
            // Deleting the newest segment first leaves a shorter log after a crash, and never one with a gap.
            paths.iter().rev().try_for_each(|path| wal::delete(path).map_err(FileError::at(path)))?;
        }
        delete_given_parts(folder)
    };
    let attempt = || {
        let Some(epoch) = download(store, folder, make_room)? else {
            let can_replay = origin.after_epoch == 0 || last_epoch >= origin.after_epoch;
            return if can_replay { Ok(()) } else { Err(SharedLogError::NoCheckpoint) };
        };
        let mut reader = Reader::new(Arc::clone(store), epoch - 1);
        loop {
            if let Some(Logged { entry, .. }) = reader.next()?.ok_or(SharedLogError::Trimmed)?.logged {
                return Ok(Log::open::<FileError>(&log, 0, u64::MAX, |_| Ok(()))?.restart_at(&entry)?);
            }
        }
    };
    (1..DOWNLOADS).fold(attempt(), |outcome, _| outcome.or_else(|_| attempt()))
}

//! Takes an erasure that has been logged through to its end.
//!
//! ```text
//! logged → the state is rewritten in that epoch → the archive is rewritten → the old log and state are deleted → done
//! ```
//!
//! The archiver thread takes the last three steps, a little in each of its rounds, and starts over after a crash.

use std::path::Path;

use clicktally_dataflow::Eraser;
use crossbeam_channel::Sender;
use parking_lot::RwLock;

use super::request::Request;
use super::state::Erasure;
use crate::archive::Archive;
use crate::env::{ArchiveError, fs};
use crate::format::Item;
use crate::lsm::Health;
use crate::wal;

/// How far the archiver has come with the oldest erasure that is not done.
pub(super) struct Erasing {
    pub(super) epoch: u64,
    eraser: Eraser,
    /// The archive's folders that are still to be gone through, once the archive has all that came before the erasure.
    folders: Option<Vec<String>>,
    remaining: u64,
}

/// What the archiver knows in one round.
pub(super) struct Round<'a> {
    pub(super) archive: &'a Archive,
    pub(super) archived_epoch: u64,
    pub(super) log: &'a Path,
    /// The epoch before which the shared log's store has been emptied, if there is a shared log.
    pub(super) shared_floor: Option<u64>,
    pub(super) health: Health,
    pub(super) pin: &'a RwLock<()>,
    pub(super) requests: &'a Sender<Request>,
}

impl Erasing {
    pub(super) fn new(erasure: &Erasure) -> Self {
        Self { epoch: erasure.epoch, eraser: erasure.values.clone().into(), folders: None, remaining: 0 }
    }

    /// Takes the next step, and returns whether another can follow at once.
    pub(super) fn advance(&mut self, round: &Round<'_>) -> Result<bool, ArchiveError> {
        // A request that finds the queue full is sent again in the next round.
        let send = |request| _ = round.requests.try_send(request);
        if round.archived_epoch < self.epoch {
            send(Request::Roll);
            return Ok(false);
        }
        let folders = match &mut self.folders {
            Some(folders) => folders,
            none => none.insert(round.archive.folders()?),
        };
        if let Some(folder) = folders.last() {
            let Some(_alone) = round.pin.try_write() else { return Ok(false) };
            self.remaining += round.archive.erase(folder, &self.eraser, self.epoch)?;
            folders.pop();
            return Ok(true);
        }
        let has_old_log = wal::segments(round.log)
            .map_err(std::io::Error::from)?
            .first()
            .is_some_and(|(first, _)| *first < self.epoch);
        let has_old_objects = round.shared_floor.is_some_and(|floor| floor < self.epoch);
        if has_old_log
            || has_old_objects
            || round.health.checkpoint_epoch < self.epoch
            || round.health.has_stale_files
        {
            // Each checkpoint takes an epoch.
            send(Request::Log(Vec::new()));
            return Ok(false);
        }
        for path in fs::list(round.log)?.iter().filter(|path| path.extension().is_some_and(|it| it == "torn"))
        {
            wal::delete(path)?;
        }
        send(Request::Log(vec![Item::Erased { epoch: self.epoch, remaining: self.remaining }]));
        Ok(false)
    }
}

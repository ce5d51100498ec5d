//! Starts erasures, and sees them through.
//!
//! ```text
//! logged → the state is rewritten in that epoch → the archive is rewritten → the old log and state are deleted → done
//! ```
//!
//! The archiver thread takes the last three steps, a little in each of its rounds, and starts over after a crash.

use std::path::Path;

use clicktally_dataflow::{ErasedValue, Eraser, Ip};
use crossbeam_channel::Sender;
use parking_lot::RwLock;

use super::api::Service;
use super::audit_error::AuditError;
use super::receipt::Unavailable;
use super::request::{Request, Work};
use super::state::Erasure;
use crate::archive::Archive;
use crate::env::{self, ArchiveError, fs};
use crate::format::Item;
use crate::lsm::Health;
use crate::wal;

/// A value that identifies a person.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Person {
    /// A `user_id`.
    User(String),
    /// An `ip`, which is one address or an opaque text.
    Ip(String),
}

impl Service {
    /// Starts an erasure, and returns its index in the list of erasures. Blocks until the state is rid of the values.
    pub fn erase(&self, people: &[Person], by: Option<String>) -> Result<usize, AuditError> {
        if self.raw.is_reference_plan {
            return Err(Unavailable::ReferencePlan.into());
        }
        loop {
            // An address's pseudonym must stay within every network that a block has ever named.
            let (corrections, has_ips) =
                (self.state().corrections.len(), people.iter().any(|it| matches!(it, Person::Ip(_))));
            let blocks = if has_ips { self.raw_events()?.blocks()? } else { Vec::new() };
            let salt = (u128::from(env::random()?) << 64 | u128::from(env::random()?)).to_be_bytes();
            let value = |person: &Person| match person {
                Person::User(user) => (user.clone(), ErasedValue::user(user, salt)),
                Person::Ip(ip) => (Ip::new(ip).to_string(), ErasedValue::ip(Ip::new(ip), salt, &blocks)),
            };
            let work = Work::Erase {
                values: people.iter().map(value).collect(),
                corrections: has_ips.then_some(corrections),
            };
            match self.write_as(by.clone(), 0, work)?.wait() {
                Err(Unavailable::Overtaken) => env::sleep(std::time::Duration::from_millis(20)),
                receipt => {
                    let epoch = receipt?.published.snapshot.epoch;
                    return Ok(self.state().erasures.partition_point(|it| it.epoch < epoch));
                }
            }
        }
    }
}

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
        if has_old_log || round.health.checkpoint_epoch < self.epoch || round.health.has_stale_files {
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

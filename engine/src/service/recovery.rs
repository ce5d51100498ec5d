//! Recovers a data folder: loads its checkpoint, replays its log, and fetches from the archive any epochs they lack.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::time::Duration;

use clicktally_dataflow::{DataflowError, Options, Plan};

use super::archiver::{check_lineage, foreign};
use super::joining::Joining;
use super::receipt::Unavailable;
use super::registry::{CorrectionRegistry, Inconsistent};
use super::settings::Settings;
use super::state_machine::StateMachine;
use crate::archive::Archive;
use crate::cluster::{
    ClusterError, Command, Followers, Gathering, Joined, Start, choose, delete_given_parts, given_parts,
    stamps_in,
};
use crate::env::{self, ArchiveError, FileError, FolderLock, Location, create_folder, fs, write_whole};
use crate::format::Entry;
use crate::lsm::Disk;
use crate::shared_log::{Logged, Membership, Reader, SharedLogError};
use crate::wal::{self, AppendError, Log};

/// The name of a marker file in the data folder. While it exists, recovery ignores the checkpoints.
pub(super) const START_OVER: &str = "start-over";
/// The name of the file that says where the archive is, if it is outside the data folder.
pub(super) const LOCATION: &str = "archive-location";
/// How long a start waits for a sign of life from an archive that it can do without.
const TIMEOUT: Duration = Duration::from_secs(3);

/// Why a data folder cannot be opened.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    /// The folder holds the shard of the follower with this process number, which serving the folder would delete.
    #[error("{}: this data folder is process {}'s; start it with --peers and --process, or give another", .0.display(), .1)]
    Follower(PathBuf, usize),
    /// The leader's folder is new but the followers have checkpoints, which starting would delete.
    #[error(
        "process 0's data folder is new, and the others' are not; give it the one that it had, or make one with `clicktally rebuild`, or empty the others to start afresh"
    )]
    NewLeader,
    /// The state would have to be rebuilt by replay, but retention has deleted raw events that the replay needs.
    #[error(
        "there is no checkpoint to start from, and retention has deleted raw events that a replay needs; use the same folders and plan as before, copy the folder of each process that has left into `parts/` in process 0's, restore a backup, or give up those hours with `clicktally rebuild`"
    )]
    Forgotten,
    /// The cluster cannot be formed.
    #[error(transparent)]
    Cluster(#[from] ClusterError),
    /// A file in the data folder cannot be used.
    #[error(transparent)]
    File(#[from] FileError),
    /// The archive is needed and cannot be read, or it belongs to another data folder.
    #[error("the archive: {0}")]
    Archive(#[from] ArchiveError),
    /// The data folder is a copy, and the archive cannot be asked whether it has gone further.
    #[error(
        "this data folder has been copied or restored, so it starts only once its archive says whether it has later epochs: {0}"
    )]
    Unchecked(ArchiveError),
    /// The data folder is a copy, and the archive that it remembers is empty, as it is on a volume that is not mounted.
    #[error(
        "this data folder has been copied or restored, and its archive, {0}, is empty, so later epochs may be missing; put the archive back or, if it is lost for good, delete the folder's file `archive-location`"
    )]
    EmptyArchive(Location),
    /// The shared log cannot be joined or left.
    #[error("the shared log: {0}")]
    SharedLog(#[from] SharedLogError),
    /// A change of the validity rules could not be logged. Serving would apply rules that a replay would not know.
    #[error("the change of the validity rules could not be logged: {0}")]
    Rules(Unavailable),
    /// The log contradicts itself.
    #[error(transparent)]
    Replay(#[from] Inconsistent),
    /// The log sets a horizon, which only the tuned plan supports.
    #[error("the data folder has a horizon, which the reference plan cannot follow; use the tuned plan")]
    Horizon,
    /// The dataflow failed.
    #[error(transparent)]
    Stopped(#[from] DataflowError),
}

/// A summary of the data folder that [`rebuild`] made.
#[derive(Debug, Clone, Copy)]
pub struct Rebuilt {
    /// The last epoch that was replayed.
    pub epoch: u64,
    /// The number of distinct events.
    pub counted: u64,
    /// The number of rows that the folder lacks because retention had deleted them from the archive.
    pub deleted: u64,
}

/// Builds a data folder from the archive that `settings` names, or finishes an interrupted rebuild.
pub fn rebuild(folder: &Path, settings: &Settings) -> Result<Rebuilt, OpenError> {
    let mut recovery = Recovery::run(folder, settings, true)?;
    recovery.state_machine.seal_now()?;
    let latest = recovery.state_machine.engine.latest();
    Ok(Rebuilt { epoch: latest.epoch, counted: latest.totals.counted, deleted: recovery.deleted })
}

/// A locked data folder whose recovery is complete.
pub(super) struct Recovery {
    pub(super) lock: FolderLock,
    pub(super) state_machine: StateMachine,
    pub(super) registry: CorrectionRegistry,
    pub(super) log: Log,
    pub(super) archive: Archive,
    /// A reader at the end of the shared log, if there is one, and whether that log has had no writer yet.
    pub(super) shared: Option<(Reader, bool)>,

    /// The number of rows that replay skipped because retention had deleted them.
    deleted: u64,
}

/// The state that epochs are replayed into.
struct Replay {
    state_machine: StateMachine,
    registry: CorrectionRegistry,
    max_bytes: usize,
    is_rebuild: bool,
    is_tuned: bool,
    /// The epochs of the erasures that have nothing to rewrite, because all state comes from an archive without their
    /// values.
    finished_erasures: BTreeSet<u64>,
    deleted: u64,
}

impl Recovery {
    pub(super) fn run(folder: &Path, settings: &Settings, is_rebuild: bool) -> Result<Self, OpenError> {
        create_folder(folder)?;
        let (lock, log_folder) = (FolderLock::take(folder)?, folder.join("log"));
        let is_tuned = settings.options.plan == Plan::Tuned;
        create_folder(&log_folder)?;
        let mut joining = Joining::begin(folder, settings, lock.is_copy()?)?;
        let mut given = joining.as_ref().map_or(Ok(settings.archive.clone()), Joining::archive)?;
        let mut archive = Archive::open(locate(folder, given.clone())?)?;
        let is_member = joining.as_ref().is_some_and(|it| it.membership.is_some());
        if is_member {
            remember(folder, given.as_ref())?;
            archive.fence(|| false);
        }
        let state_machine = resume(folder, settings, &archive, joining.as_ref(), is_rebuild)?;
        let (registry, max_bytes) = (
            state_machine.state.read().registry(&state_machine.engine).map_err(DataflowError::Store)?,
            settings.budget.events(),
        );
        let mut replay = Replay {
            state_machine,
            registry,
            max_bytes,
            is_rebuild,
            is_tuned,
            finished_erasures: BTreeSet::new(),
            deleted: 0,
        };

        let first = wal::segments(&log_folder)?.first().map_or(1, |(first, _)| *first);
        replay.archived(&archive, replay.epoch() + 1..=first - 1)?;
        let mut log = Log::open(&log_folder, replay.epoch(), max_bytes as u64, |entry| replay.apply(entry))?;

        if !is_member {
            replay.compare_archive(folder, &lock, &archive, &mut log)?;
        }
        let mut shared = None;
        if let Some(joining) = &mut joining {
            if !is_member {
                joining.found(folder, settings.archive.as_ref(), &archive, log.last_epoch())?;
                given = joining.archive()?;
            }
            archive = Archive::open(locate(folder, given.clone())?)?;
            remember(folder, given.as_ref())?;
            shared = replay.follow(folder, joining, &mut log)?;
        }
        remember(folder, given.as_ref())?;
        lock.adopt()?;
        let Replay { state_machine, registry, deleted, .. } = replay;
        Ok(Self { lock, state_machine, registry, log, archive, shared, deleted })
    }
}

impl Replay {
    fn epoch(&self) -> u64 {
        self.state_machine.engine.latest().epoch
    }

    fn apply(&mut self, entry: Entry) -> Result<(), OpenError> {
        if !self.is_tuned && entry.items.iter().any(|item| matches!(item, crate::format::Item::Horizon(_))) {
            return Err(OpenError::Horizon);
        }
        let mut commands = self.registry.commands(&entry)?;
        commands
            .retain(|it| !(matches!(it, Command::Erase(_)) && self.finished_erasures.contains(&entry.epoch)));
        self.state_machine.apply(entry, commands)?;
        Ok(self.state_machine.seal_if_due()?)
    }

    /// Checks that the archive has the folder's history, and replays any epochs that only the archive has.
    fn compare_archive(
        &mut self,
        folder: &Path,
        lock: &FolderLock,
        archive: &Archive,
        log: &mut Log,
    ) -> Result<(), OpenError> {
        // A copy may be a backup that the archive has outrun. Serving it unchecked would start a second history.
        let is_copy = lock.is_copy()?;
        let is_needed = is_copy || self.is_rebuild || log.last_epoch() < self.epoch();
        let is_asked = is_needed || archive.answers_within(TIMEOUT);
        match if is_asked { archive.last_epoch() } else { Err(ArchiveError::Silent(TIMEOUT.as_secs())) } {
            Err(error) if is_copy => return Err(OpenError::Unchecked(error)),
            Err(error) if is_needed => return Err(error.into()),
            // Start without the archive. The archiver reports the failure, and makes these checks before it writes.
            Err(_) => {}
            Ok(0) if self.is_rebuild => {
                return Err(
                    ArchiveError::Foreign(format!("{} is empty; check its name", archive.location)).into()
                );
            }
            Ok(0) if is_copy && fs::exists(&folder.join(LOCATION)) && log.last_epoch() > 0 => {
                return Err(OpenError::EmptyArchive(archive.location.clone()));
            }
            Ok(last) if last > log.last_epoch() || log.last_epoch() < self.epoch() => {
                self.catch_up(archive, last, log)?;
            }
            Ok(last) => match check_lineage(archive, last, &folder.join("log")) {
                Err(ArchiveError::Store(_) | ArchiveError::Silent(_)) if !is_copy => {}
                outcome => outcome?,
            },
        }
        Ok(())
    }

    /// Replays the shared log to its end. Returns what [`Recovery::shared`] holds.
    fn follow(
        &mut self,
        folder: &Path,
        joining: &Joining,
        log: &mut Log,
    ) -> Result<Option<(Reader, bool)>, OpenError> {
        joining.delete_leftovers(folder)?;
        let reader = joining.catch_up(log.last_epoch(), |Logged { entry, frame }| {
            let appended = log.append_shared(&entry, &frame);
            appended
                .map_err(|(AppendError::Refused(it) | AppendError::Fatal(it))| FileError::at(folder)(it))?;
            self.apply(entry)
        })?;
        if reader.is_none() {
            Membership::remove(folder)?;
            tracing::info!(
                "this data folder has left the shared log, which has ended; the archive stays where it is"
            );
        }
        let is_new = joining.origin.as_ref().is_some_and(|origin| origin.after_epoch == log.last_epoch());
        Ok(reader.map(|reader| (reader, is_new)))
    }

    /// Replays `epochs` from the archive.
    fn archived(&mut self, archive: &Archive, epochs: RangeInclusive<u64>) -> Result<(), OpenError> {
        if epochs.is_empty() {
            return Ok(());
        }
        tracing::info!(archive = %archive.location, ?epochs, "replaying epochs from the archive");
        if *epochs.start() == 1 {
            self.finished_erasures = archive.finished_erasures()?;
        }
        let is_rebuild = self.is_rebuild;
        let (mut told, last) = (env::now(), *epochs.end());
        self.deleted += archive.replay(epochs, self.max_bytes, is_rebuild, |entry| {
            if env::elapsed(told) > Duration::from_secs(10) {
                told = env::now();
                tracing::info!(epoch = entry.epoch, of = last, "replaying");
            }
            self.apply(entry)
        })?;
        Ok(())
    }

    /// Replays the archive up to its `last` epoch and restarts the log there. This is needed when the log is behind the
    /// archive or the checkpoint, as in a restored backup.
    fn catch_up(&mut self, archive: &Archive, last: u64, log: &mut Log) -> Result<(), OpenError> {
        let (epoch, arrival_ms) = (self.epoch(), self.state_machine.state.read().arrival_ms);
        if last < epoch {
            let what = format!("epochs {} to {epoch}, which the data folder's log has lost", last + 1);
            return Err(ArchiveError::Incomplete(what).into());
        }
        if if epoch == 0 { !self.is_rebuild } else { archive.arrival_ms(epoch)? != Some(arrival_ms) } {
            return Err(foreign().into());
        }
        self.archived(archive, epoch + 1..=last)?;
        // Without a checkpoint, a crash while the log is empty would leave what looks like a new folder.
        self.state_machine.seal_now()?;
        archive
            .replay(last..=last, 0, true, |entry| log.restart_at(&entry).map_err(OpenError::from))
            .map(drop)
    }
}

/// Returns the archive's location: the given one, or else the remembered one, or else the folder's own `archive`.
pub(super) fn locate(folder: &Path, given: Option<Location>) -> Result<Location, FileError> {
    let path = folder.join(LOCATION);
    match (given, fs::read(&path).and_then(|bytes| String::from_utf8(bytes).map_err(std::io::Error::other))) {
        (Some(location), _) => Ok(location),
        (None, Ok(text)) => {
            text.trim_end().parse().map_err(|how| FileError::at(&path)(std::io::Error::other(how)))
        }
        (None, Err(error)) if error.kind() != std::io::ErrorKind::NotFound => {
            Err(FileError::at(&path)(error))
        }
        (None, Err(_)) => Ok(Location::Folder(folder.join("archive"))),
    }
}

/// Saves the given archive location for later starts. The folder's own archive is not saved by path, so that a copy of
/// the folder uses its own copy of the archive.
fn remember(folder: &Path, given: Option<&Location>) -> Result<(), FileError> {
    let path = folder.join(LOCATION);
    let named = match given {
        None => return Ok(()),
        Some(Location::Folder(archive)) => {
            let archive = archive.canonicalize().map_err(FileError::at(archive))?;
            (folder.join("archive").canonicalize().ok().as_ref() != Some(&archive))
                .then(|| archive.display().to_string())
        }
        Some(location) => Some(location.to_string()),
    };
    // An unchanged location is not written again, so that a server can start on a full disk.
    let written = match named.map(|text| format!("{text}\n").into_bytes()) {
        Some(text) if fs::read(&path).is_ok_and(|old| old == text) => Ok(()),
        Some(text) => write_whole(&path, &text).map(drop),
        None if fs::exists(&path) => fs::remove(&path),
        None => Ok(()),
    };
    written.and_then(|()| fs::sync_folder(folder)).map_err(FileError::at(&path))
}

/// Chooses the checkpoint to start from, together with any followers, and starts the state machine there.
fn resume(
    folder: &Path,
    settings: &Settings,
    archive: &Archive,
    joining: Option<&Joining>,
    is_rebuild: bool,
) -> Result<StateMachine, OpenError> {
    let (state_folder, is_tuned) = (folder.join("state"), settings.options.plan == Plan::Tuned);
    let (own, start_over) = (Disk::stamps(&state_folder)?, folder.join(START_OVER));
    if let Some(stamp) = own.iter().find(|stamp| stamp.process > 0) {
        return Err(OpenError::Follower(folder.to_owned(), stamp.process));
    }
    let is_new = own.is_empty() && wal::segments(&folder.join("log"))?.is_empty();
    let has_checkpoint = !own.is_empty() && is_tuned && !fs::exists(&start_over);
    let is_standby = joining.is_some_and(|it| !it.is_leaving);
    settings.cluster.iter().for_each(|cluster| cluster.is_standby.store(is_standby, Ordering::Relaxed));
    let gathering = settings.cluster.as_ref().map(Gathering::gather).transpose()?;
    let others = gathering.as_ref().map_or(&[][..], |it| &it.stamps);
    let choose = || {
        let stamps = [&[Disk::stamps(&state_folder)?], others].concat();
        Ok::<_, FileError>(choose(&stamps, &stamps_in(&given_parts(folder)?)?))
    };
    let mut start = if has_checkpoint { choose()? } else { None };
    if let Some(joining) = joining.filter(|_| has_checkpoint && start.is_none()) {
        start = joining.replace_state(folder).map(|()| choose())??;
    }
    // Starting over deletes the checkpoints, so first make sure that replay can reproduce all that they hold.
    match (&start, is_new || is_rebuild) {
        (None, true) if joining.is_none() && others.iter().any(|it| !it.is_empty()) => {
            return Err(OpenError::NewLeader);
        }
        (None, false) => has_everything(&folder.join("log"), archive, has_checkpoint)?,
        _ => {}
    }
    if start.is_none() && has_checkpoint {
        tracing::warn!(
            "the processes have no checkpoint in common, as after a lost disk or without --peers; all is replayed"
        );
    }
    let (mesh, stamp, followers) = match (gathering, start) {
        (Some(gathering), start) => {
            let Joined { mesh, stamp, orders } =
                gathering.start(start, &state_folder, given_parts(folder)?)?;
            (Some(mesh), stamp, orders)
        }
        (None, Some(Start::Move(plan))) => {
            let id = env::random().map_err(FileError::at(folder))?;
            (None, Some(plan.stage(id, &state_folder, given_parts(folder)?, None)?), Followers::default())
        }
        (None, Some(Start::Resume(stamp))) => (None, Some(stamp), Followers::default()),
        (None, None) => (None, None, Followers::default()),
    };
    if is_tuned {
        delete_given_parts(folder)?;
    }
    let disk = is_tuned.then(|| Disk::open_at(&state_folder, settings.budget, stamp)).transpose()?;
    if is_tuned && fs::exists(&start_over) {
        fs::remove(&start_over).map_err(FileError::at(&start_over))?;
    }
    Ok(StateMachine::start(folder, settings, Options { mesh, ..settings.options.clone() }, disk, followers)?)
}

/// Checks that the archive and the log together have every event.
fn has_everything(log: &Path, archive: &Archive, has_checkpoint: bool) -> Result<(), OpenError> {
    if wal::segments(log)?.first().is_some_and(|(first, _)| *first == 1) {
        return Ok(());
    }
    // A restored backup's log may be behind the archive.
    match check_lineage(archive, archive.last_epoch()?, log) {
        Err(ArchiveError::Foreign(_)) if !has_checkpoint => {}
        outcome => outcome?,
    }
    if archive.kept_from()? > 0 { Err(OpenError::Forgotten) } else { Ok(()) }
}

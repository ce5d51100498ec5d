//! The state machine, which runs logged epochs through the engine, publishes them, and only then acknowledges them. It
//! also decides when to write a checkpoint.

use std::sync::Arc;
use std::time::{Duration, Instant};

use clicktally_dataflow::{Correction, DataflowError, Key, Options, Records, Warnings};
use crossbeam_channel::{Receiver, RecvTimeoutError};
use parking_lot::{Mutex, RwLock};
use tokio::sync::{oneshot, watch};

use super::admission::Permit;
use super::history::{History, Published};
use super::meters::Meters;
use super::receipt::{Receipt, Status, Unavailable};
use super::retention::Retention;
use super::scanner::{Scan, ScanError, Scanner};
use super::settings::Settings;
use super::state::{ServiceState, SharedState};
use crate::billing::Billing;
use crate::cluster::{Command, Engine, Followers, Snapshot, conflict_warning};
use crate::env::fatal;
use crate::format::Entry;
use crate::lsm::{Disk, Health};

/// A checkpoint is due once a restart would have to replay this many bytes, even if memory is not full.
const MAX_REPLAY_BYTES: usize = 128 << 20;
/// The fixed cost of one epoch, which counts toward `MAX_REPLAY_BYTES` on top of its events.
const EPOCH_BYTES: usize = 8 << 10;
/// A checkpoint is also due once this much time has passed since the previous one, or since the start.
const MAX_REPLAY_AGE: Duration = Duration::from_secs(3600);

/// A unit of work that the sequencer sends to the state machine.
pub(super) enum Job {
    /// A logged epoch to apply, with its commands, the callers to acknowledge, and how long it took to log.
    Epoch(Entry, Vec<Command>, Vec<Waiter>, Duration),
    /// A dry run of a correction. `number` is the number that it would get, and `replaced` is the number of the
    /// correction that it would replace.
    Preview {
        number: u64,
        correction: Arc<Correction>,
        replaced: Option<u64>,
        waiter: Waiter,
    },
    /// A request that changes nothing. It is answered once all earlier epochs are visible.
    Answer(Waiter),
    Scan(Scan, Waiter),
}

/// A caller that waits for a receipt, with the queue space that its request holds.
pub(super) struct Waiter {
    pub(super) reply: oneshot::Sender<Result<Receipt, Unavailable>>,
    pub(super) permit: Permit,
    /// The receipt, as far as it has been filled in.
    pub(super) receipt: Receipt,
}

impl Waiter {
    pub(super) fn with(mut self, status: Status) -> Self {
        self.receipt.status = status;
        self
    }

    pub(super) fn fail(self, cause: Unavailable) {
        self.send(Err(cause));
    }

    fn answer(mut self, published: Published) {
        let mut receipt = Receipt { published, ..std::mem::take(&mut self.receipt) };
        receipt.warnings.extend(receipt.published.snapshot.correction_warnings().iter());
        self.send(Ok(receipt));
    }

    fn send(self, outcome: Result<Receipt, Unavailable>) {
        // Release the permit first, so that a caller who sends more at once finds the room free.
        drop(self.permit);
        // A caller that has gone away will retry, and the retry is deduplicated.
        let _ = self.reply.send(outcome);
    }
}

pub(super) struct StateMachine {
    pub(super) engine: Engine,
    pub(super) state: SharedState,
    pub(super) epochs: watch::Sender<u64>,
    pub(super) meters: Meters,
    /// The engine's health, refreshed after each epoch and once a second while idle.
    pub(super) health: Arc<Mutex<Health>>,
    billing: Billing,
    retention: Retention,
    /// Roughly how many bytes have been logged since the last checkpoint began.
    logged_bytes: usize,
    /// When the last checkpoint began, or when the state machine started if none has.
    sealed: Instant,
}

impl StateMachine {
    /// Starts from the disk's checkpoint, or from the empty state if there is no disk.
    pub(super) fn start(
        folder: &std::path::Path,
        settings: &Settings,
        options: Options,
        disk: Option<Disk>,
        followers: Followers,
    ) -> Result<Self, DataflowError> {
        let (engine, notes) = Engine::open(options, disk, followers)?;
        let mut state = ServiceState::decode(&notes)?;
        let latest = Published { snapshot: Arc::clone(engine.latest()), times: state.times };
        state.history = History::new(latest, settings.history_bytes);
        Ok(Self {
            epochs: watch::Sender::new(engine.latest().epoch),
            health: Arc::new(Mutex::new(engine.health().unwrap_or_default())),
            engine,
            state: Arc::new(RwLock::new(state)),
            meters: Meters::new(),
            billing: Billing { data_folder: folder.to_owned(), max_bytes: settings.budget.rows() },

            retention: settings.retention,
            logged_bytes: 0,
            sealed: Instant::now(),
        })
    }

    pub(super) fn run(mut self, jobs: Receiver<Job>) {
        loop {
            let outcome = match jobs.recv_timeout(Duration::from_secs(1)) {
                Ok(job) => self.work(job),
                // Even while idle, free the memory of a finished checkpoint and start one that is due.
                Err(RecvTimeoutError::Timeout) => {
                    self.engine.make_room_everywhere().and_then(|()| self.seal_if_due())
                }
                Err(RecvTimeoutError::Disconnected) => return,
            };
            outcome.unwrap_or_else(|error| fatal(&error));
        }
    }

    fn work(&mut self, job: Job) -> Result<(), DataflowError> {
        match job {
            Job::Epoch(entry, commands, mut waiters, logging) => {
                let (start, conflicts_before) = (Instant::now(), self.engine.latest().totals.conflicts);
                // When requests share an epoch, each is told only of the conflicts among its own ids.
                let batches: Vec<_> =
                    entry.batches().filter(|_| waiters.len() > 1).map(|it| it.events.clone()).collect();
                self.apply(entry, commands)?;
                let Snapshot { totals, conflicting_ids, .. } = &**self.engine.latest();
                for (index, waiter) in waiters.iter_mut().enumerate().filter(|_| !conflicting_ids.is_empty())
                {
                    let warning = match batches.get(index) {
                        Some(events) => conflicts_among(events, conflicting_ids),
                        None => conflict_warning(totals.conflicts - conflicts_before, conflicting_ids),
                    };
                    waiter.receipt.warnings.extend(warning.iter());
                }
                self.meters.dataflow_seconds.observe(start.elapsed().as_secs_f64());
                let slowest = &self.meters.slowest_epoch_seconds;
                slowest.set(slowest.get().max((logging + start.elapsed()).as_secs_f64()));
                waiters
                    .into_iter()
                    .for_each(|waiter| waiter.answer(self.published(Arc::clone(self.engine.latest()))));
            }
            Job::Preview { number, correction, replaced, waiter } => {
                let preview = self.engine.preview(number, correction, replaced)?;
                waiter.with(Status::DryRun).answer(self.published(preview));
            }
            Job::Scan(Scan(max_events, select), waiter) => {
                let published = self.published(Arc::clone(self.engine.latest()));
                let events = match select(&mut Scanner { engine: &mut self.engine, max_events }) {
                    Ok(events) => Ok(Some(events)),
                    Err(ScanError::TooMany) => Ok(None),
                    Err(ScanError::Forgotten) => Err(Unavailable::Forgotten(
                        clicktally_dataflow::minute_start(published.snapshot.horizon),
                    )),
                    Err(ScanError::Stopped(error)) => return Err(error),
                };
                waiter.send(events.map(|events| Receipt { published, events, ..Receipt::default() }));
            }
            Job::Answer(waiter) => {
                let unchanged = Snapshot {
                    changes: Default::default(),
                    unknown_voids: Vec::new(),
                    revived: Vec::new(),
                    ..(**self.engine.latest()).clone()
                };
                waiter.answer(self.published(Arc::new(unchanged)));
            }
        }
        Ok(())
    }

    fn published(&self, snapshot: Arc<Snapshot>) -> Published {
        Published { snapshot, times: self.state.read().times }
    }

    /// Applies and publishes one epoch, then starts a checkpoint if one is due. Replay uses this same path.
    pub(super) fn apply(
        &mut self,
        mut entry: Entry,
        mut commands: Vec<Command>,
    ) -> Result<(), DataflowError> {
        let (events, accepted) = entry.take_events();
        self.logged_bytes += EPOCH_BYTES + events.iter().map(Records::size_bytes).sum::<usize>();
        commands.extend(events.into_iter().map(Command::Events));
        self.engine.make_room()?;
        let snapshot = Arc::clone(self.engine.advance(entry.epoch, commands)?);
        let epoch = entry.epoch;
        let kept_from = self.engine.health().map_or(0, |health| health.rollups[0]);
        let days = self
            .billing
            .enter(&self.state.read().days, &entry, &snapshot, kept_from)
            .map_err(std::io::Error::other)?;
        let replaced = self.state.write().enter(entry, accepted, snapshot, days);
        self.epochs.send_replace(epoch);
        // Freeing merged batches takes time, which readers should not wait for.
        drop(replaced);
        self.seal_if_due()
    }

    /// Writes the latest epoch as a checkpoint, and blocks until it is durable.
    pub(super) fn seal_now(&mut self) -> Result<(), DataflowError> {
        self.engine.finish_sealing()?;
        self.seal()?;
        self.engine.finish_sealing()
    }

    /// Starts a checkpoint if memory is full, retention has counts to delete, or replay would take too long.
    fn seal_if_due(&mut self) -> Result<(), DataflowError> {
        let Some(Health { is_full, rollups, .. }) = self.engine.health() else { return Ok(()) };
        let gives_up_more =
            self.retention.rollups_at(self.engine.latest()).iter().zip(rollups).any(|(due, it)| *due > it);
        if is_full
            || gives_up_more
            || self.logged_bytes >= MAX_REPLAY_BYTES
            || self.sealed.elapsed() >= MAX_REPLAY_AGE
        {
            self.seal()?;
        }
        *self.health.lock() = self.engine.health().unwrap_or_default();
        Ok(())
    }

    fn seal(&mut self) -> Result<(), DataflowError> {
        let rollups = self.retention.rollups_at(self.engine.latest());
        let notes = || self.state.read().encode();
        if self.engine.seal(rollups, notes)? {
            (self.logged_bytes, self.sealed) = (0, Instant::now());
        }
        Ok(())
    }
}

/// Returns the warning about those of an epoch's conflicting ids that occur among `events`.
fn conflicts_among(events: &[Records], conflicting_ids: &[(Key, u32)]) -> Warnings {
    let keys: hashbrown::HashSet<_> =
        events.iter().flat_map(Records::iter).map(|event| event.key()).collect();
    let own = || conflicting_ids.iter().filter(|(key, _)| keys.contains(key.bytes()));
    conflict_warning(own().map(|(_, count)| u64::from(*count)).sum(), own())
}

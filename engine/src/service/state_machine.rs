//! The state machine, which runs logged epochs through the engine and publishes them. Replay uses it too.

use std::sync::Arc;
use std::time::{Duration, Instant};

use clicktally_dataflow::{DataflowError, Options, Records};
use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

use super::history::{History, Published};
use super::job::Waiter;
use super::machine_status::MachineStatus;
use super::meters::Meters;
use super::retention::Retention;
use super::settings::Settings;
use super::state::{ServiceState, SharedState};
use crate::billing::{Billing, PageFile, enter_days};
use crate::cluster::{Command, Engine, Followers};
use crate::env::{self, MemoryBudget};
use crate::format::{Entry, Invoice};
use crate::lsm::Disk;

/// The fixed cost of replaying one epoch, as a number of bytes of events.
const EPOCH_BYTES: usize = 8 << 10;
/// How often the progress of a long epoch is written to the diagnostic log.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

pub(super) struct StateMachine {
    pub(super) engine: Engine,
    pub(super) state: SharedState,
    pub(super) epochs: watch::Sender<u64>,
    pub(super) meters: Meters,
    pub(super) status: Arc<Mutex<MachineStatus>>,
    billing: Billing,
    pub(super) retention: Retention,
    pub(super) budget: MemoryBudget,
    /// The callers who wait for a snapshot of the events.
    pub(super) scans: Vec<Waiter>,
    /// Roughly how many bytes have been logged since the last checkpoint began.
    pub(super) logged_bytes: usize,
    /// When the last checkpoint began, or when the state machine started if none has.
    pub(super) sealed: Instant,
    /// When an epoch last brought more than the time.
    pub(super) last_input: Instant,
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
        let (mut engine, notes) = Engine::open(options, disk, followers)?;
        let mut state = ServiceState::decode(&notes)?;
        engine.records(|key, value| state.load_record(key, value))?;
        // The extra rules may be large, so a checkpoint has only the dataflow's copy of them.
        state.schedule = engine.latest().policy.schedule().clone();
        let latest = Published { snapshot: Arc::clone(engine.latest()), times: state.times };
        state.history = History::new(latest, settings.history_bytes);
        let health = engine.health().unwrap_or_default();
        let status = Arc::new(Mutex::new(MachineStatus { health, ..MachineStatus::default() }));
        engine.on_progress = Box::new(progress_reporter(Arc::clone(&status)));
        Ok(Self {
            epochs: watch::Sender::new(engine.latest().epoch),
            status,
            engine,
            state: Arc::new(RwLock::new(state)),
            meters: Meters::new(),
            billing: Billing { data_folder: folder.to_owned(), max_bytes: settings.budget.rows() },
            retention: settings.retention,
            budget: settings.budget,
            scans: Vec::new(),
            logged_bytes: 0,
            sealed: env::now(),
            last_input: env::now(),
        })
    }

    pub(super) fn latest(&self) -> Published {
        Published { snapshot: Arc::clone(self.engine.latest()), times: self.state.read().times }
    }

    /// Applies and publishes one epoch.
    pub(super) fn apply(
        &mut self,
        mut entry: Entry,
        mut commands: Vec<Command>,
    ) -> Result<(), DataflowError> {
        if entry.source().is_some() || entry.cause().is_some() {
            self.last_input = env::now();
        }
        let (events, accepted) = entry.take_events();
        self.logged_bytes += EPOCH_BYTES + events.iter().map(Records::size_bytes).sum::<usize>();
        commands.extend(events.into_iter().map(Command::Events));
        self.engine.make_room()?;
        let epoch = entry.epoch;
        let is_erasure = commands.iter().any(|command| matches!(command, Command::Erase(_)));
        let snapshot = self
            .reporting(entry.cause().or(is_erasure.then(|| "an erasure".into())), |engine| {
                engine.advance(epoch, commands).cloned()
            })?;
        let kept_from = self.engine.health().map_or(0, |health| health.rollups[0]);
        let billed = {
            let state = self.state.read();
            let may_have_moved = |it: &Invoice| {
                it.minutes.start >= kept_from
                    && state.changed_minutes.since(it.epoch, it.minutes.clone()).next().is_some()
            };
            let ledger = state.ledger.enter(&self.billing, &entry, &snapshot, may_have_moved);
            ledger.and_then(|ledger| {
                Ok((ledger, enter_days(&self.billing, &state.days, &entry, &snapshot, kept_from)?))
            })
        };
        let ((mut files, issued), mut days) = billed.map_err(std::io::Error::other)?;
        let changed =
            days.iter_mut().map(|closed| &mut closed.file).chain([&mut files.invoices, &mut files.movements]);
        if let Some(problem) = self.write_pages(changed) {
            self.set_billing_problem(Some(problem));
        }
        let mut state = self.state.write();
        state.ledger.files = files;
        issued.into_iter().for_each(|issued| state.ledger.push(issued));
        let replaced = state.enter(entry, accepted, snapshot, days);
        drop(state);
        self.epochs.send_replace(epoch);
        // Freeing merged batches takes time, which readers should not wait for.
        drop(replaced);
        Ok(())
    }

    /// Runs `work` on the engine, and shows its progress under the name `cause` if it takes several steps.
    pub(super) fn reporting<T>(&mut self, cause: Option<String>, work: impl FnOnce(&mut Engine) -> T) -> T {
        self.status.lock().work = cause.map(|cause| (cause, env::now()));
        let outcome = work(&mut self.engine);
        let status = &mut *self.status.lock();
        (status.work, status.done) = (None, None);
        outcome
    }

    /// Tries again to write the pages of closed days and invoices that the disk has refused.
    pub(super) fn retry_billing(&mut self) {
        if self.status.lock().billing_problem.is_none() {
            return;
        }
        let mut days: Vec<_> =
            self.state.read().days.values().filter(|it| !it.file.is_written()).cloned().collect();
        let mut files = self.state.read().ledger.files.clone();
        let problem = self.write_pages(
            days.iter_mut().map(|it| &mut it.file).chain([&mut files.invoices, &mut files.movements]),
        );
        let mut state = self.state.write();
        state.days.extend(days.into_iter().map(|closed| (closed.day.date.clone(), closed)));
        state.ledger.files = files;
        drop(state);
        self.set_billing_problem(problem);
    }

    /// Writes the files' unwritten pages, and returns the last error if the disk refuses any.
    fn write_pages<'a>(&self, files: impl Iterator<Item = &'a mut PageFile>) -> Option<String> {
        files.fold(None, |problem, file| {
            file.write(&self.billing.data_folder).err().map(|it| it.to_string()).or(problem)
        })
    }

    fn set_billing_problem(&self, problem: Option<String>) {
        let before = std::mem::replace(&mut self.status.lock().billing_problem, problem.clone());
        if let (None, Some(error)) = (before, problem) {
            tracing::error!(
                error,
                "a closed day or an invoice cannot be written; nothing is accepted until it can"
            );
        }
    }
}

/// Returns the engine's callback, which shows the progress of a long epoch in the status and in the diagnostic log.
fn progress_reporter(status: Arc<Mutex<MachineStatus>>) -> impl FnMut(f64) + Send {
    let mut told = env::now();
    move |done| {
        status.lock().done = Some(done);
        let applying = status.lock().applying();
        if let Some(it) = applying.filter(|it| it.elapsed.min(env::elapsed(told)) >= PROGRESS_INTERVAL) {
            told = env::now();
            let (percent, seconds_left) = ((done * 100.0) as u32, it.time_left().as_secs());
            tracing::info!(percent, seconds_left, "applying {}; writes wait until it is done", it.cause);
        }
    }
}

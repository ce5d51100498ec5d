//! An engine behind a durable log and a clock, for many callers at once.
//!
//! ```text
//! callers → gate → sequencer: order, log, fsync → applier: dataflow, publish, acknowledge
//! ```
//!
//! The two are threads, so one epoch is synced while the one before is applied. A failed fsync or a
//! panic in either, or in a worker, ends the process: a restart is exact, and going on would not be.

mod applier;
mod books;
mod clock;
mod gate;
mod history;
mod receipt;
mod rules;
mod sequencer;

use std::fs::{File, TryLockError};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard};
use std::thread::JoinHandle;
use std::time::Instant;

use clicktally_dataflow::{Correction, Kind, Minute, Options, Rules, Stopped};
use crossbeam_channel::{Sender, TrySendError, bounded};
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use tokio::sync::{oneshot, watch};

pub use self::books::{Books, Contents, Kept, Listed, SourceTotals};
pub use self::clock::{ClockSettings, Follow};
pub use self::history::{History, NoEpoch, Published, Step, Trail};
pub use self::receipt::{Pending, Receipt, Status, Unavailable};
pub use crate::log::{Batch, DeadLetter, FileMark, LogError, Times};

use self::applier::{Applier, Waiter};
use self::clock::Clock;
use self::gate::Gate;
use self::sequencer::{Request, Sequencer, Work};
use crate::log::{Item, Log, create_folder};
use crate::{Engine, Ledger, Question};

/// The most requests that wait for the log, however small.
const QUEUE_REQUESTS: usize = 8192;

/// How a service runs. None of it is needed to read the log back.
#[derive(Debug, Clone)]
pub struct Settings {
    /// The dataflow.
    pub options: Options,
    /// The clock.
    pub clock: ClockSettings,
    /// The validity rules. If they are not the last that were logged, the change is logged.
    pub rules: Rules,
    /// The minute that they apply from. By default it is the first that restates no minute up to now.
    pub rules_from: Option<Minute>,
    /// How many bytes of events may be accepted and not yet visible.
    pub queue_bytes: usize,
    /// How many bytes of changes are kept, to read past epochs by.
    pub history_bytes: usize,
}

/// A data folder that cannot be served.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    /// Another process has it.
    #[error("{}: the data folder is locked by another clicktally; stop that one, or use another folder", .0.display())]
    Locked(PathBuf),
    /// Its log cannot be read.
    #[error(transparent)]
    Log(#[from] LogError),
    /// Serving would judge clicks by rules that a replay would not know.
    #[error("the change of the validity rules could not be logged: {0}")]
    Rules(Unavailable),
    /// The dataflow failed.
    #[error(transparent)]
    Stopped(#[from] Stopped),
}

/// What the service measures of itself.
#[derive(Debug, Clone)]
pub struct Meters {
    /// Writing and syncing each epoch.
    pub log_seconds: Histogram,
    /// Applying and publishing each epoch.
    pub dataflow_seconds: Histogram,
    /// 1 if the last write to the log failed.
    pub log_failing: Gauge,
}

impl Meters {
    /// A histogram from 0.1 ms to 13 s.
    pub fn latency() -> Histogram {
        Histogram::new(exponential_buckets(0.0001, 2.0, 18))
    }
}

/// A data folder that is being served.
pub struct Service {
    requests: Sender<Request>,
    gate: Gate,
    books: Arc<RwLock<Books>>,
    epochs: watch::Receiver<u64>,
    clock: ClockSettings,
    meters: Meters,
    threads: Mutex<Vec<JoinHandle<()>>>,
    _lock: File,
}

impl Service {
    /// Locks the folder, creating it if need be, and replays its log.
    pub fn open(folder: &Path, settings: Settings) -> Result<Self, OpenError> {
        let lock = lock(folder)?;
        let meters = Meters {
            log_seconds: Meters::latency(),
            dataflow_seconds: Meters::latency(),
            log_failing: Gauge::default(),
        };
        let engine = Engine::start(settings.options)?;
        let books = Arc::new(RwLock::new(Books::new(History::new(
            Arc::clone(engine.latest()),
            settings.history_bytes,
        ))));
        let (epoch_sender, epochs) = watch::channel(0);
        let mut applier =
            Applier { engine, books: Arc::clone(&books), epochs: epoch_sender, meters: meters.clone() };

        let (mut ledger, mut epoch, mut times) = (Ledger::default(), 0, Times::default());
        let log = Log::open::<OpenError>(&folder.join("log"), |entry| {
            (epoch, times) = (entry.epoch, entry.times);
            let commands = sequencer::commands(&mut ledger, &entry);
            Ok(applier.apply(entry, commands)?)
        })?;

        let ((jobs, job_receiver), (requests, request_receiver)) = (bounded(0), bounded(QUEUE_REQUESTS));
        let clock = Clock::new(settings.clock, &times, Instant::now());
        let mut sequencer = Sequencer { log, ledger, clock, epoch, times, jobs, meters: meters.clone() };
        let applier = spawn("applier", move || applier.run(job_receiver))?;
        let gate = Gate::new(settings.queue_bytes);
        // The first read must not see the clock as it was before the restart.
        sequencer.tick();
        let (caught_up, receipt) = waiter(&gate, 0, true).map_err(|_| Stopped::Panic)?;
        sequencer.send(applier::Job::Answer(caught_up));
        let before = receipt.wait().map_err(|_| Stopped::Panic)?.published;
        let schedule = books.read().unwrap_or_else(PoisonError::into_inner).schedule.clone();
        if let Some(from) = rules::change(&schedule, settings.rules, settings.rules_from, &before.snapshot) {
            let (waiter, receipt) = waiter(&gate, 0, true).map_err(OpenError::Rules)?;
            sequencer.commit(vec![Item::Rules { from, rules: settings.rules }], vec![waiter]);
            rules::report(
                from,
                settings.rules,
                &receipt.wait().map_err(OpenError::Rules)?.published.snapshot,
            );
        }

        let threads =
            Mutex::new(vec![spawn("sequencer", move || sequencer.run(&request_receiver))?, applier]);
        Ok(Self { requests, gate, books, epochs, clock: settings.clock, meters, threads, _lock: lock })
    }

    /// Logs and counts a batch, with how far it takes its file, if it has one.
    pub fn ingest(&self, batch: Batch, file: Option<FileMark>) -> Result<Pending, Unavailable> {
        let is_billable =
            batch.events.iter().flat_map(|records| records.iter()).any(|it| it.kind() != Kind::Delivery);
        self.submit(batch.size_bytes(), is_billable, Work::Ingest(batch, file))
    }

    /// Applies a correction as an epoch of its own, or only tries it.
    pub fn correct(
        &self,
        id: String,
        correction: Correction,
        dry_run: bool,
        file: Option<FileMark>,
    ) -> Result<Pending, Unavailable> {
        let size_bytes =
            (correction.actions.len() + correction.adjustments.len() + correction.blocks.len()) * 128;
        self.submit(size_bytes, true, Work::Correct { id, correction: Arc::new(correction), dry_run, file })
    }

    /// Takes a correction out of force, as an epoch of its own.
    pub fn revert(&self, id: String) -> Result<Pending, Unavailable> {
        self.submit(id.len(), true, Work::Revert { id })
    }

    /// Finds the clicks that a question selects, between two epochs, if they are at most `max_clicks`.
    pub fn scan(&self, question: Question, max_clicks: usize) -> Result<Pending, Unavailable> {
        self.submit(0, true, Work::Scan(applier::Scan(question, max_clicks)))
    }

    /// What has been published. Epochs wait while this is held, so take what is needed and let go.
    pub fn books(&self) -> RwLockReadGuard<'_, Books> {
        self.books.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// The number of each epoch as it is published.
    pub fn epochs(&self) -> watch::Receiver<u64> {
        self.epochs.clone()
    }

    /// The watermark of clicks at this instant, given the latest epoch's times.
    pub fn watermark_ms(&self, times: &Times) -> i64 {
        self.clock.live_watermark_ms(times, clock::wall_ms())
    }

    /// How many bytes are accepted and not yet visible.
    pub fn queued_bytes(&self) -> usize {
        self.gate.used_bytes()
    }

    /// What the service measures of itself.
    pub fn meters(&self) -> &Meters {
        &self.meters
    }

    /// Finishes what is queued, and closes the log. Reads go on working.
    pub fn close(&self) {
        let _ = self.requests.send(Request::Close);
        // The threads do not panic: they end the process.
        self.threads
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .drain(..)
            .for_each(|thread| drop(thread.join()));
    }

    fn submit(&self, size_bytes: usize, is_billable: bool, work: Work) -> Result<Pending, Unavailable> {
        let (waiter, pending) = waiter(&self.gate, size_bytes, is_billable)?;
        match self.requests.try_send(Request::Work(work, waiter)) {
            Ok(()) => Ok(pending),
            Err(TrySendError::Full(_)) => Err(Unavailable::Full),
            Err(TrySendError::Disconnected(_)) => Err(Unavailable::Closed),
        }
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.close();
    }
}

fn waiter(gate: &Gate, size_bytes: usize, is_billable: bool) -> Result<(Waiter, Pending), Unavailable> {
    let pass = gate.admit(size_bytes, is_billable).ok_or(if is_billable {
        Unavailable::Full
    } else {
        Unavailable::Shed
    })?;
    let (reply, receipt) = oneshot::channel();
    Ok((Waiter { reply, status: Status::Applied, pass }, Pending(receipt)))
}

/// The system releases the lock when the process ends, however it ends.
fn lock(folder: &Path) -> Result<File, OpenError> {
    create_folder(folder)?;
    let path = folder.join("lock");
    let file = File::create(&path).map_err(LogError::at(&path))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(OpenError::Locked(folder.to_owned())),
        Err(TryLockError::Error(error)) => Err(LogError::at(&path)(error).into()),
    }
}

fn spawn(name: &'static str, run: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>, Stopped> {
    let guarded = move || {
        catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|_| fatal(&format_args!("the {name} panicked")))
    };
    std::thread::Builder::new()
        .name(name.into())
        .spawn(guarded)
        .map_err(|error| Stopped::Start(error.to_string()))
}

fn fatal(cause: &dyn std::fmt::Display) -> ! {
    tracing::error!(%cause, "stopping rather than serve stale numbers; a restart recovers all that was acknowledged");
    std::process::exit(1)
}

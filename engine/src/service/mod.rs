//! An engine behind a durable log and a clock, for many callers at once.
//!
//! ```text
//! callers → gate → sequencer: order, log, fsync → applier: dataflow, publish, acknowledge
//!                              └→ archiver: upload, truncate    └→ sealer, merger: checkpoints
//! ```
//!
//! Each is a thread, so one epoch is synced while the one before is applied. A failed fsync or a
//! panic in any, or in a worker, ends the process: a restart is exact, and going on would not be.

mod applier;
mod archiver;
mod billing;
mod books;
mod budgets;
mod clock;
mod correcting;
mod evidence;
mod gate;
mod history;
mod meters;
mod open;
mod receipt;
mod recovery;
mod retention;
mod rules;
mod scanner;
mod seams;
mod sequencer;
mod settings;
mod stored;
mod touched;

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::{Arc, Mutex, RwLockReadGuard};
use std::thread::JoinHandle;
use std::time::Duration;

use clicktally_dataflow::{Kind, QueryRequest, Records, Selection};
use crossbeam_channel::{Receiver, Sender, TrySendError};
use tokio::sync::{oneshot, watch};

pub use self::billing::{Closed, Day, Line, Lines, Page};
pub use self::books::{Books, Contents, Kept, Listed, SourceTotals, SourceWarnings};
pub use self::budgets::{Limits, Pace};
pub use self::clock::{ClockSettings, Follow};
pub use self::correcting::CorrectionRequest;
pub use self::evidence::Evidence;
pub use self::history::{History, NoEpoch, Published, Step, Trail};
pub use self::meters::{Meters, StorageStatus};
pub use self::receipt::{Pending, Receipt, Status, Unavailable};
pub use self::recovery::{OpenError, Rebuilt, rebuild};
pub use self::retention::Retention;
pub(crate) use self::scanner::{Scanner, Unscanned};
pub use self::seams::{Checked, Seam};
pub use self::settings::Settings;
pub use self::touched::Touched;

use self::applier::Waiter;
use self::archiver::Progress;
use self::books::SharedBooks;
use self::clock::Holds;
use self::evidence::Raw;
use self::gate::Gate;
use self::sequencer::{Request, Work};
use crate::archive::Location;
use crate::health::Health;
use crate::log::{Batch, Mark, Times};
use crate::store::lock;

/// How long closing waits for the archive. What it lacks then stays in the log.
const LAST_UPLOAD: Duration = Duration::from_secs(5);

/// How long a caller waits for an archive that is behind, and for one that fails. The second outlasts the
/// archiver's longest pause, so that a retry succeeds once the store is back.
const SLOW_ARCHIVE: Duration = Duration::from_secs(50);
const FAILING_ARCHIVE: Duration = Duration::from_secs(12);

/// A data folder that is being served.
pub struct Service {
    requests: Sender<Request>,
    gate: Gate,
    books: SharedBooks,
    epochs: watch::Receiver<u64>,
    clock: ClockSettings,
    holds: Holds,
    meters: Meters,
    threads: Mutex<Vec<JoinHandle<()>>>,
    health: Arc<Mutex<Health>>,
    archiving: Arc<Progress>,
    /// Disconnects when the archiver ends.
    archived: Receiver<()>,
    raw: Raw,
    spend: Mutex<budgets::Spend>,
    refused: Arc<Mutex<BTreeMap<String, u64>>>,
    _lock: File,
}

impl Service {
    /// Logs and counts a batch, with how far it takes its source, if that is known.
    pub fn ingest(&self, batch: Batch, mark: Option<Mark>) -> Result<Pending, Unavailable> {
        let (source, rows) = (batch.source.clone(), batch.rows());
        let submitted = self
            .check_room()
            .and_then(|()| self.submit(batch.size_bytes(), is_billable(&batch), Work::Ingest(batch, mark)));
        submitted.inspect_err(|_| *lock(&self.refused).entry(source).or_default() += rows)
    }

    /// The same, but it waits for room in the queue, calling `waiting` now and then.
    pub fn ingest_patiently(
        &self,
        batch: Batch,
        mark: Mark,
        waiting: impl Fn(),
    ) -> Result<Pending, Unavailable> {
        let (size_bytes, is_billable) = (batch.size_bytes(), is_billable(&batch));
        loop {
            self.check_room()?;
            if let Ok((waiter, pending)) = waiter(&self.gate, size_bytes, is_billable) {
                let sent = self.requests.send(Request::Work(Work::Ingest(batch, Some(mark)), waiter));
                return sent.map(|()| pending).map_err(|_| Unavailable::Closed);
            }
            waiting();
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    /// Says that one of [`Settings::sources`] has had everything logged up to a time in Unix milliseconds.
    pub fn release_watermark(&self, source: &str, complete_ms: i64) {
        self.holds.release(source, complete_ms);
    }

    /// Applies a correction as an epoch of its own, or only tries it.
    pub fn correct(&self, request: CorrectionRequest) -> Result<Pending, Unavailable> {
        self.submit(Contents::from(&request.correction).rows() * 128, true, Work::Correct(request))
    }

    /// Takes a correction out of force, as an epoch of its own.
    pub fn revert(&self, id: String) -> Result<Pending, Unavailable> {
        self.submit(id.len(), true, Work::Revert { id })
    }

    /// Finds the clicks that a question selects, between two epochs, if they are at most `max_clicks`.
    pub fn scan(&self, question: QueryRequest, max_clicks: usize) -> Result<Pending, Unavailable> {
        self.select(max_clicks, move |scanner| scanner.select(Selection::Users(question.at(scanner.now()))))
    }

    pub(crate) fn select(
        &self,
        max_events: usize,
        select: impl FnOnce(&mut Scanner<'_>) -> Result<Vec<Records>, Unscanned> + Send + 'static,
    ) -> Result<Pending, Unavailable> {
        self.submit(0, true, Work::Scan(scanner::Scan(max_events, Box::new(select))))
    }

    /// What has been published. Epochs wait while this is held, so take what is needed and let go.
    pub fn books(&self) -> RwLockReadGuard<'_, Books> {
        self.books.read()
    }

    /// The number of each epoch as it is published.
    pub fn epochs(&self) -> watch::Receiver<u64> {
        self.epochs.clone()
    }

    /// The watermark of clicks at this instant, given the latest epoch's times.
    pub fn watermark_ms(&self, times: &Times) -> i64 {
        self.clock.live_watermark_ms(times, clock::wall_ms().min(self.holds.slowest_ms()))
    }

    /// How many bytes are accepted and not yet visible.
    pub fn queued_bytes(&self) -> usize {
        self.gate.used_bytes()
    }

    /// How far the data folder and the archive have come.
    pub fn storage(&self) -> StorageStatus {
        self.archiving.status(lock(&self.health).clone())
    }

    /// Blocks until the archive has `epoch`, and fails if it does not get there in time.
    pub fn wait_until_archived(&self, epoch: u64) -> Result<(), Unavailable> {
        let start = std::time::Instant::now();
        if self.storage().archived_epoch < epoch {
            self.requests.send(Request::Roll).map_err(|_| Unavailable::Closed)?;
        }
        loop {
            let StorageStatus { archived_epoch, archive_problem, .. } = self.storage();
            if archived_epoch >= epoch {
                return Ok(());
            } else if start.elapsed() > if archive_problem.is_some() { FAILING_ARCHIVE } else { SLOW_ARCHIVE }
            {
                return Err(Unavailable::Unarchived(archive_problem.unwrap_or("it is behind".into())));
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    /// Returns whether the archive is outside the data folder, so that it would survive the loss of that.
    pub fn has_archive_elsewhere(&self) -> bool {
        let own = self.raw.folder.join("archive").canonicalize().ok();
        !matches!(&self.raw.archive.location, Location::Folder(folder) if folder.canonicalize().ok() == own)
    }

    /// What the service measures of itself.
    pub fn meters(&self) -> &Meters {
        &self.meters
    }

    /// Finishes what is queued, and closes the log. Reads go on working.
    pub fn close(&self) {
        let _ = self.requests.send(Request::Close);
        // The threads do not panic: they end the process.
        let threads = std::mem::take(&mut *lock(&self.threads));
        if threads.into_iter().map(JoinHandle::join).count() > 0 {
            let _ = self.archived.recv_timeout(LAST_UPLOAD);
            let (archived_epoch, epoch) = (self.storage().archived_epoch, *self.epochs.borrow());
            if archived_epoch < epoch {
                tracing::warn!(
                    archived_epoch,
                    epoch,
                    "the archive is behind; only this data folder has the rest, which its next start uploads"
                );
            }
        }
    }

    fn check_room(&self) -> Result<(), Unavailable> {
        match &*lock(&self.health) {
            Health { is_full: true, failure: Some(failure), .. } => Err(Unavailable::Disk(failure.clone())),
            _ => Ok(()),
        }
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

fn is_billable(batch: &Batch) -> bool {
    batch.events.iter().flat_map(|records| records.iter()).any(|event| event.kind() != Kind::Delivery)
}

fn waiter(gate: &Gate, size_bytes: usize, is_billable: bool) -> Result<(Waiter, Pending), Unavailable> {
    let pass = gate.admit(size_bytes, is_billable).ok_or(if is_billable {
        Unavailable::Full
    } else {
        Unavailable::Shed
    })?;
    let (reply, receipt) = oneshot::channel();
    Ok((Waiter { reply, pass, receipt: Receipt::default() }, Pending(receipt)))
}

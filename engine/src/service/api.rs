//! The [`Service`], through which callers submit work and read what has been published.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use clicktally_dataflow::{Key, Kind, QueryRequest, Records, Selection};
use crossbeam_channel::{Receiver, Sender, TrySendError};
use parking_lot::{Mutex, RwLockReadGuard};
use tokio::sync::{oneshot, watch};

use super::admission::AdmissionControl;
use super::archiver::Progress;
use super::clock::{ClockSettings, Holds};
use super::meters::{Meters, StorageStatus};
use super::raw::Raw;
use super::receipt::{MAX_BUDGETS, Pending, Receipt, Unavailable};
use super::request::{CorrectionRequest, Request, Work};
use super::scanner::{self, ScanError, Scanner};
use super::state::{Contents, ServiceState, SharedState};
use super::state_machine::Waiter;
use crate::env::Location;
use crate::format::{Batch, CampaignBudget, Mark, Times};
use crate::lsm::Health;

/// How long `close` waits for the last upload. Epochs that the archive still lacks after that stay in the log.
const LAST_UPLOAD: Duration = Duration::from_secs(5);

/// How long `wait_until_archived` waits for an archive that works but is behind.
const SLOW_ARCHIVE: Duration = Duration::from_secs(50);

/// How long `wait_until_archived` waits for an archive that is failing. This exceeds the archiver's longest backoff, so
/// that a retried request succeeds once the store is back.
const FAILING_ARCHIVE: Duration = Duration::from_secs(12);

/// A running service on one data folder. Any number of threads may submit work to it and read its published state.
pub struct Service {
    pub(super) requests: Sender<Request>,
    pub(super) admission: AdmissionControl,
    pub(super) state: SharedState,
    pub(super) epochs: watch::Receiver<u64>,
    pub(super) clock: ClockSettings,
    pub(super) holds: Holds,
    pub(super) meters: Meters,
    pub(super) threads: Mutex<Vec<JoinHandle<()>>>,
    pub(super) health: Arc<Mutex<Health>>,
    pub(super) archiving: Arc<Progress>,
    /// A channel that carries no messages and disconnects when the archiver thread ends.
    pub(super) archived: Receiver<()>,
    pub(super) raw: Raw,
    /// The number of refused rows per source, shared with the sequencer, which logs them with its next epoch.
    pub(super) refused: Arc<Mutex<BTreeMap<String, u64>>>,
    pub(super) _lock: File,
}

impl Service {
    /// Queues a batch to be logged and counted, or fails at once if the queue is full. `mark` is the source's read
    /// position after the batch, if known, and is logged in the same epoch.
    pub fn ingest(&self, batch: Batch, mark: Option<Mark>) -> Result<Pending, Unavailable> {
        let (source, rows) = (batch.source.clone(), batch.rows());
        let submitted = self
            .check_unsealed_memory()
            .and_then(|()| self.submit(batch.size_bytes(), is_billable(&batch), Work::Ingest(batch, mark)));
        submitted.inspect_err(|_| *self.refused.lock().entry(source).or_default() += rows)
    }

    /// Queues a batch like [`Self::ingest`], but blocks until the queue has room. Calls `waiting` before each retry.
    pub fn ingest_patiently(
        &self,
        batch: Batch,
        mark: Mark,
        waiting: impl Fn(),
    ) -> Result<Pending, Unavailable> {
        let (size_bytes, is_billable) = (batch.size_bytes(), is_billable(&batch));
        loop {
            self.check_unsealed_memory()?;
            if let Ok((waiter, pending)) = waiter(&self.admission, size_bytes, is_billable) {
                let sent = self.requests.send(Request::Work(Work::Ingest(batch, Some(mark)), waiter));
                return sent.map(|()| pending).map_err(|_| Unavailable::Closed);
            }
            waiting();
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    /// Reports that all events of `source` up to `complete_ms` (Unix milliseconds) are logged, so the watermark may
    /// advance that far. `source` is one of [`Settings::sources`](super::Settings::sources).
    pub fn release_watermark(&self, source: &str, complete_ms: i64) {
        self.holds.release(source, complete_ms);
    }

    /// Queues a correction to be applied in an epoch of its own, or only previewed if the request is a dry run.
    pub fn correct(&self, request: CorrectionRequest) -> Result<Pending, Unavailable> {
        self.submit(Contents::from(&request.correction).rows() * 128, true, Work::Correct(request))
    }

    /// Queues the revert of a correction, which takes an epoch of its own.
    pub fn revert(&self, id: String) -> Result<Pending, Unavailable> {
        self.submit(id.len(), true, Work::Revert { id })
    }

    /// Queues a scan for the clicks that match a query and have a user. The scan runs between two epochs, and its
    /// receipt has no events if there are more than `max_clicks`.
    pub fn scan(&self, question: QueryRequest, max_clicks: usize) -> Result<Pending, Unavailable> {
        self.select(max_clicks, move |scanner| scanner.select(Selection::Users(question.at(scanner.now()))))
    }

    /// Queues `select` to run between two epochs, and puts the events that it returns in the receipt. Each selection
    /// that it makes is limited to `max_events`. Later epochs wait while it runs.
    pub fn select(
        &self,
        max_events: usize,
        select: impl FnOnce(&mut Scanner<'_>) -> Result<Vec<Records>, ScanError> + Send + 'static,
    ) -> Result<Pending, Unavailable> {
        self.submit(0, true, Work::Scan(scanner::Scan(max_events, Box::new(select))))
    }

    /// Returns the published state under a read lock. The lock blocks new epochs, so hold it only briefly.
    pub fn state(&self) -> RwLockReadGuard<'_, ServiceState> {
        self.state.read()
    }

    /// Returns a channel that holds the number of the latest published epoch.
    pub fn epochs(&self) -> watch::Receiver<u64> {
        self.epochs.clone()
    }

    /// Returns the current click watermark in Unix milliseconds, given the latest epoch's `times`.
    pub fn watermark_ms(&self, times: &Times) -> i64 {
        self.clock.live_watermark_ms(times, crate::env::wall_ms().min(self.holds.slowest_ms()))
    }

    /// Returns how many bytes have been accepted but are not yet visible to readers.
    pub fn queued_bytes(&self) -> usize {
        self.admission.used_bytes()
    }

    /// Returns the status of the log, the checkpoints and the archive.
    pub fn storage(&self) -> StorageStatus {
        self.archiving.status(self.health.lock().clone())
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

    /// Returns whether the archive is somewhere other than the data folder's own `archive` folder, and so could survive
    /// the loss of the data folder.
    pub fn has_archive_elsewhere(&self) -> bool {
        let own = self.raw.folder.join("archive").canonicalize().ok();
        !matches!(&self.raw.archive.location, Location::Folder(folder) if folder.canonicalize().ok() == own)
    }

    /// Returns the service's metrics.
    pub fn meters(&self) -> &Meters {
        &self.meters
    }

    /// Finishes the queued work, closes the log, and waits briefly for the last upload. Reads still work afterwards.
    pub fn close(&self) {
        let _ = self.requests.send(Request::Shutdown);
        // The results of the joins can be ignored, because a panic in one of these threads ends the process.
        let threads = std::mem::take(&mut *self.threads.lock());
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

    /// Fails if the memory for unsealed state is used up and no checkpoint can be written to free it.
    fn check_unsealed_memory(&self) -> Result<(), Unavailable> {
        match &*self.health.lock() {
            Health { is_full: true, failure: Some(failure), .. } => Err(Unavailable::Disk(failure.clone())),
            _ => Ok(()),
        }
    }

    pub(super) fn submit(
        &self,
        size_bytes: usize,
        is_billable: bool,
        work: Work,
    ) -> Result<Pending, Unavailable> {
        let (waiter, pending) = waiter(&self.admission, size_bytes, is_billable)?;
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

/// Returns whether the batch has any event other than a delivery.
fn is_billable(batch: &Batch) -> bool {
    batch.events.iter().flat_map(|records| records.iter()).any(|event| event.kind() != Kind::Delivery)
}

/// Reserves room in the queue, and returns both ends of the request's reply channel.
pub(super) fn waiter(
    admission: &AdmissionControl,
    size_bytes: usize,
    is_billable: bool,
) -> Result<(Waiter, Pending), Unavailable> {
    let permit = admission.admit(size_bytes, is_billable).ok_or(if is_billable {
        Unavailable::Full
    } else {
        Unavailable::Shed
    })?;
    let (reply, receipt) = oneshot::channel();
    Ok((Waiter { reply, permit, receipt: Receipt::default() }, Pending(receipt)))
}

impl Service {
    /// Queues a lookup of the events with these keys, whatever their time. For a voided event, the receipt has the
    /// version that would count without the void.
    pub fn find(&self, keys: BTreeSet<Key>) -> Result<Pending, Unavailable> {
        self.select(keys.len(), |scanner| scanner.select(Selection::Keys(keys)))
    }
}

impl Service {
    /// Queues a change of a campaign's budget, which takes an epoch of its own. `None` removes the budget.
    pub fn set_budget(
        &self,
        campaign_id: String,
        limits: Option<CampaignBudget>,
    ) -> Result<Pending, Unavailable> {
        let is_full =
            |budgets: &BTreeMap<_, _>| budgets.len() >= MAX_BUDGETS && !budgets.contains_key(&campaign_id);
        if is_full(&self.state().budgets) {
            return Err(Unavailable::TooManyBudgets);
        }
        self.submit(campaign_id.len(), true, Work::Budget(campaign_id, limits))
    }
}

//! The [`Service`], through which callers submit work and read what has been published.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use clicktally_dataflow::Kind;
use crossbeam_channel::{Receiver, Sender, TrySendError};
use parking_lot::{Mutex, RwLockReadGuard};
use tokio::sync::{oneshot, watch};

use super::admission::AdmissionControl;
use super::archiver::Progress;
use super::clock::Holds;
use super::gate::Gate;
use super::job::Waiter;
use super::machine_status::{Applying, MachineStatus};
use super::meters::{Meters, StorageStatus};
use super::raw::Raw;
use super::receipt::{MAX_BUDGETS, Pending, Receipt, Unavailable};
use super::request::{CorrectionRequest, Request, Work};
use super::scanner::Scanner;
use super::state::{Contents, ServiceState, SharedState};
use super::wall::{jump_warning, today};
use crate::env::{self, FolderLock, Location, MemoryBudget, Thread};
use crate::format::{Batch, CampaignBudget, Item, Mark};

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
    pub(super) budget: MemoryBudget,
    /// How far the clock is held behind a wall clock that has jumped, in milliseconds.
    pub(super) behind_ms: Arc<AtomicI64>,
    pub(super) holds: Holds,
    pub(super) meters: Meters,
    pub(super) threads: Mutex<Vec<Thread>>,
    pub(super) status: Arc<Mutex<MachineStatus>>,
    pub(super) archiving: Arc<Progress>,
    /// A channel that carries no messages and disconnects when the archiver thread ends.
    pub(super) archived: Receiver<()>,
    pub(super) raw: Raw,
    /// The number of refused rows per source, shared with the sequencer, which logs them with its next epoch.
    pub(super) refused: Arc<Mutex<BTreeMap<String, u64>>>,
    /// These locks are held while an invoice is made, and while the catalog is changed.
    pub(super) invoicing: Mutex<()>,
    pub(super) cataloguing: Mutex<()>,
    pub(super) gate: Option<Gate>,
    pub(super) _lock: FolderLock,
}

impl Service {
    /// Queues a batch to be logged and counted, or fails at once if the queue is full. `mark` is the source's read
    /// position after the batch, if known, and is logged in the same epoch.
    pub fn ingest(&self, batch: Batch, mark: Option<Mark>) -> Result<Pending, Unavailable> {
        let (source, rows) = (batch.source.clone(), batch.rows());
        let submitted = self.write(batch.size_bytes(), is_billable(&batch), Work::Ingest(batch, mark));
        submitted.inspect_err(|_| *self.refused.lock().entry(source).or_default() += rows)
    }

    /// Queues a batch like [`Self::ingest`], but blocks until the queue has room. Calls `waiting` before each retry.
    pub fn ingest_patiently(
        &self,
        batch: Batch,
        mark: Option<Mark>,
        waiting: impl Fn(),
    ) -> Result<Pending, Unavailable> {
        let (size_bytes, is_billable) = (batch.size_bytes(), is_billable(&batch));
        loop {
            self.check_room()?;
            if let Ok((waiter, pending)) = waiter(&self.admission, size_bytes, is_billable) {
                let sent = env::send(&self.requests, Request::Work(Work::Ingest(batch, mark), waiter));
                return sent.map(|()| pending).map_err(|_| Unavailable::Closed);
            }
            waiting();
            env::sleep(Duration::from_millis(2));
        }
    }

    /// Reports that all events of `source` up to `complete_ms` (Unix milliseconds) are logged, so the watermark may
    /// advance that far. `source` is one of [`Settings::sources`](super::Settings::sources).
    pub fn release_watermark(&self, source: &str, complete_ms: i64) {
        self.holds.release(source, complete_ms);
    }

    /// Queues a correction to be applied in an epoch of its own, or only previewed if the request is a dry run.
    pub fn correct(&self, mut request: CorrectionRequest) -> Result<Pending, Unavailable> {
        let rows = Contents::from(&request.correction).rows();
        if rows > self.budget.correction_rows() {
            return Err(Unavailable::TooManyRows(self.budget.correction_rows()));
        }
        self.write_as(request.by.take(), rows * 128, Work::Correct(request))
    }

    /// Queues the revert of a correction, which takes an epoch of its own. `by` names the caller's token.
    pub fn revert(&self, id: String, by: Option<String>) -> Result<Pending, Unavailable> {
        self.write_as(by, id.len(), Work::Revert { id })
    }

    /// Returns a reader of the latest epoch's individual events. This blocks until the earlier requests are visible, and
    /// may wait for a seal; later epochs do not wait for the reader.
    pub fn scanner(&self) -> Result<Scanner, Unavailable> {
        let Receipt { published, events, .. } = self.submit(None, 0, true, Work::Scan)?.wait()?;
        Ok(Scanner { at: published, events: events.expect("a scan is answered with events") })
    }

    /// Writes the latest epoch as a checkpoint, and blocks until that is durable. Later epochs wait meanwhile.
    pub fn checkpoint(&self) -> Result<(), Unavailable> {
        self.submit(None, 0, true, Work::Checkpoint)?.wait().map(drop)
    }

    /// Returns a warning while the clock is held behind a wall clock that has jumped ahead.
    pub fn clock_warning(&self) -> Option<String> {
        Some(self.behind_ms.load(Ordering::Relaxed)).filter(|ms| *ms > 0).map(jump_warning)
    }

    /// Makes the clock follow the wall clock past a jump. `date` must be the wall clock's date in UTC, so that a script
    /// cannot confirm a later jump by accident.
    pub fn confirm_clock(&self, date: &str) -> Result<Pending, Unavailable> {
        if date == today() {
            self.write(0, true, Work::ConfirmClock)
        } else {
            Err(Unavailable::WrongDate(today()))
        }
    }

    /// Returns the progress of the long correction that writes are waiting for, if there is one.
    pub fn applying(&self) -> Option<Applying> {
        self.status.lock().applying()
    }

    /// Fails while writes are being refused because the data folder or the shared log cannot be written, and on a standby.
    pub fn check_writable(&self) -> Result<(), Unavailable> {
        match self.meters.log_failing.get() {
            0 => self.check_room(),
            _ => Err(Unavailable::Disk("the last write to the log failed".into())),
        }
    }

    /// Returns the published state under a read lock. The lock blocks new epochs, so hold it only briefly.
    pub fn state(&self) -> RwLockReadGuard<'_, ServiceState> {
        self.state.read()
    }

    /// Returns a channel that holds the number of the latest published epoch.
    pub fn epochs(&self) -> watch::Receiver<u64> {
        self.epochs.clone()
    }

    /// Returns how many bytes have been accepted but are not yet visible to readers.
    pub fn queued_bytes(&self) -> usize {
        self.admission.used_bytes()
    }

    /// Returns the status of the log, the checkpoints and the archive.
    pub fn storage(&self) -> StorageStatus {
        let status = self.status.lock();
        let mut health = status.health.clone();
        health.problem = health.problem.or(status.billing_problem.clone());
        self.archiving.status(health)
    }

    /// Blocks until the archive has `epoch`, and fails if it does not get there in time.
    pub fn wait_until_archived(&self, epoch: u64) -> Result<(), Unavailable> {
        let start = env::now();
        if self.storage().archived_epoch < epoch {
            env::send(&self.requests, Request::Roll).map_err(|_| Unavailable::Closed)?;
        }
        loop {
            let StorageStatus { archived_epoch, archive_problem, .. } = self.storage();
            if archived_epoch >= epoch {
                return Ok(());
            } else if env::elapsed(start)
                > if archive_problem.is_some() { FAILING_ARCHIVE } else { SLOW_ARCHIVE }
            {
                return Err(Unavailable::Unarchived(archive_problem.unwrap_or("it is behind".into())));
            }
            env::sleep(Duration::from_millis(10));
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
        let _ = env::send(&self.requests, Request::Shutdown);

        let threads = std::mem::take(&mut *self.threads.lock());
        if threads.into_iter().map(Thread::join).count() > 0 {
            let _ = env::receive(&self.archived, LAST_UPLOAD);
            let (archived_epoch, epoch) = (self.storage().archived_epoch, *self.epochs.borrow());
            if archived_epoch < epoch && self.gate.is_none() {
                tracing::warn!(
                    archived_epoch,
                    epoch,
                    "the archive is behind; only this data folder has the rest, which its next start uploads"
                );
            }
        }
    }

    /// Fails if what a write would add could be neither written nor kept in memory.
    fn check_room(&self) -> Result<(), Unavailable> {
        self.gate.as_ref().map_or(Ok(()), Gate::check)?;
        self.status.lock().refusal().map_or(Ok(()), |cause| Err(Unavailable::Disk(cause)))
    }

    /// Queues work that is to be logged.
    pub(super) fn write(
        &self,
        size_bytes: usize,
        is_billable: bool,
        work: Work,
    ) -> Result<Pending, Unavailable> {
        self.check_room().and_then(|()| self.submit(None, size_bytes, is_billable, work))
    }

    /// Queues a change that is to be logged with `by`, the name of the caller's token.
    pub(super) fn write_as(
        &self,
        by: Option<String>,
        size_bytes: usize,
        work: Work,
    ) -> Result<Pending, Unavailable> {
        self.check_room().and_then(|()| self.submit(by, size_bytes, true, work))
    }

    fn submit(
        &self,
        by: Option<String>,
        size_bytes: usize,
        is_billable: bool,
        work: Work,
    ) -> Result<Pending, Unavailable> {
        let (waiter, pending) = waiter(&self.admission, size_bytes, is_billable)?;
        match self.requests.try_send(Request::Work(work, Waiter { by, ..waiter })) {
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
fn waiter(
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
    Ok((Waiter { reply, permit, by: None, receipt: Receipt::default() }, Pending(receipt)))
}

impl Service {
    /// Queues a change of a campaign's budget, which takes an epoch of its own. `None` removes the budget.
    pub fn set_budget(
        &self,
        campaign_id: String,
        limits: Option<CampaignBudget>,
        currency: Option<String>,
        by: Option<String>,
    ) -> Result<Pending, Unavailable> {
        let is_full =
            |budgets: &BTreeMap<_, _>| budgets.len() >= MAX_BUDGETS && !budgets.contains_key(&campaign_id);
        if limits.is_some() && is_full(&self.state().budgets) {
            return Err(Unavailable::TooManyBudgets);
        }
        let currency =
            currency.map(|currency| Item::BudgetCurrency { campaign_id: campaign_id.clone(), currency });
        let (bytes, budget) = (campaign_id.len(), Item::Budget { campaign_id, limits });
        self.write_as(by, bytes, Work::Log([budget].into_iter().chain(currency).collect()))
    }
}

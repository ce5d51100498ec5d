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
use super::scanner::{self, Scanner, Unscanned};
use super::state::{Contents, ServiceState, SharedState};
use super::state_machine::Waiter;
use crate::env::Location;
use crate::format::{Batch, CampaignBudget, Mark, Times};
use crate::lsm::Health;

/// How long closing waits for the archive. What it lacks then stays in the log.
const LAST_UPLOAD: Duration = Duration::from_secs(5);

/// How long a caller waits for an archive that is behind, and for one that fails. The second outlasts the
/// archiver's longest pause, so that a retry succeeds once the store is back.
const SLOW_ARCHIVE: Duration = Duration::from_secs(50);

const FAILING_ARCHIVE: Duration = Duration::from_secs(12);

/// A data folder that is being served.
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
    /// Disconnects when the archiver ends.
    pub(super) archived: Receiver<()>,
    pub(super) raw: Raw,
    pub(super) refused: Arc<Mutex<BTreeMap<String, u64>>>,
    pub(super) _lock: File,
}

impl Service {
    /// Logs and counts a batch, with how far it takes its source, if that is known.
    pub fn ingest(&self, batch: Batch, mark: Option<Mark>) -> Result<Pending, Unavailable> {
        let (source, rows) = (batch.source.clone(), batch.rows());
        let submitted = self
            .check_room()
            .and_then(|()| self.submit(batch.size_bytes(), is_billable(&batch), Work::Ingest(batch, mark)));
        submitted.inspect_err(|_| *self.refused.lock().entry(source).or_default() += rows)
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
            if let Ok((waiter, pending)) = waiter(&self.admission, size_bytes, is_billable) {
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

    pub fn select(
        &self,
        max_events: usize,
        select: impl FnOnce(&mut Scanner<'_>) -> Result<Vec<Records>, Unscanned> + Send + 'static,
    ) -> Result<Pending, Unavailable> {
        self.submit(0, true, Work::Scan(scanner::Scan(max_events, Box::new(select))))
    }

    /// What has been published. Epochs wait while this is held, so take what is needed and let go.
    pub fn state(&self) -> RwLockReadGuard<'_, ServiceState> {
        self.state.read()
    }

    /// The number of each epoch as it is published.
    pub fn epochs(&self) -> watch::Receiver<u64> {
        self.epochs.clone()
    }

    /// The watermark of clicks at this instant, given the latest epoch's times.
    pub fn watermark_ms(&self, times: &Times) -> i64 {
        self.clock.live_watermark_ms(times, crate::env::wall_ms().min(self.holds.slowest_ms()))
    }

    /// How many bytes are accepted and not yet visible.
    pub fn queued_bytes(&self) -> usize {
        self.admission.used_bytes()
    }

    /// How far the data folder and the archive have come.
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

    fn check_room(&self) -> Result<(), Unavailable> {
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

fn is_billable(batch: &Batch) -> bool {
    batch.events.iter().flat_map(|records| records.iter()).any(|event| event.kind() != Kind::Delivery)
}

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
    /// The events with these keys, whenever they happened. For one that is voided, the version that would count.
    pub fn find(&self, keys: BTreeSet<Key>) -> Result<Pending, Unavailable> {
        self.select(keys.len(), |scanner| scanner.select(Selection::Keys(keys)))
    }
}

impl Service {
    /// Sets a campaign's budget, or with `None` takes it away, as an epoch of its own.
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

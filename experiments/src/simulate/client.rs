//! The client inside one simulated process: it opens the service, sends it requests, and checks its answers.

use std::collections::VecDeque;
use std::path::Path;
use std::time::Duration;

use clicktally_dataflow::{ALL_TIME, DAY, Minute, minute_of, minute_start};
use clicktally_engine::service::{
    AuditError, CorrectionRequest, OpenError, Pending, Service, Settings, Unavailable,
};
use clicktally_engine::simulated::{Faults, Machine};
use clicktally_engine::{ArchiveError, Batch, Mark, Offsets};
use rand::RngExt;

use super::model::{Mismatch, Model, SOURCE, Write, expect, unreadable};
use super::work::{PAUSE, Request};
use crate::random::Random;
use crate::scenario::FIRST_MINUTE;

pub(super) const FOLDER: &str = "/data";

/// How long the service may take to work again once the faults have stopped. Its longest backoff is 30 s.
const RECOVERY_TIME: Duration = Duration::from_secs(45);

/// Everything that the client keeps from one process to the next.
pub(super) struct Client {
    pub(super) random: Random,
    pub(super) settings: Settings,
    pub(super) requests: VecDeque<Request>,
    pub(super) model: Model,
    /// The faults that the present process started with.
    pub(super) faults: Faults,
    /// The number of batches sent so far, which gives each attempt a number of its own.
    pub(super) batches: i32,
    /// Whether the folder has been opened on a disk that had room.
    pub(super) is_established: bool,
    /// Whether the service has promised to discard its checkpoints at the next start.
    pub(super) starts_over: bool,
    /// Whether the folder is a backup of a log that was not all synced, and has not been opened since its restore.
    pub(super) may_have_forked: bool,
}

impl Client {
    /// Opens the service, and checks what it has recovered. Returns `None` if a fault may rightly keep it from opening.
    pub(super) fn open(&mut self, may_need_room: bool) -> Result<Option<Service>, Mismatch> {
        let Faults { write_fails, sync_fails, store_fails, store_delay, room_bytes, .. } = self.faults;
        let is_excused = write_fails + sync_fails + store_fails > 0.0
            || store_delay > Duration::from_secs(60)
            || (room_bytes.is_some() && may_need_room);
        self.starts_over = false;
        let service = match Service::open(Path::new(FOLDER), self.settings.clone()) {
            Ok(service) => service,
            Err(_) if is_excused => return Ok(None),
            Err(OpenError::Archive(ArchiveError::Foreign(_))) if self.may_have_forked => {
                return Err(Mismatch::Forked);
            }
            Err(error) => return Err(unreadable(format!("the service does not start: {error}"))),
        };
        self.is_established |= room_bytes.is_none();
        self.may_have_forked = false;
        self.model.rules = self.settings.rules;
        self.model.resolve(&service);
        self.model.compare(&service).map(|()| Some(service))
    }

    /// Sends up to `count` requests. After a refusal, the faults stop, and the request must then succeed.
    pub(super) fn send(
        &mut self,
        machine: &Machine,
        service: &Service,
        count: usize,
    ) -> Result<(), Mismatch> {
        for _ in 0..count.min(self.requests.len()) {
            machine.sleep(Duration::from_millis(self.random.random_range(0..150)));
            if self.attempt(machine, service).is_err() {
                self.model.compare(service)?;
                // The process may well end while the disk is still as it is.
                if self.random.random_bool(0.3) {
                    return Ok(());
                }
                self.recover(machine, service)?;
                self.attempt(machine, service)
                    .map_err(|error| Mismatch::Wrong(format!("without faults: {error}")))?;
            }
            match self.random.random_range(0..12) {
                0..3 => self.model.compare(service)?,
                3 => self.count_raw_events(service)?,
                4 => drop(service.checkpoint()),
                _ => {}
            }
        }
        Ok(())
    }

    /// Stops all faults but a crash, and waits until the service says that it can be written again.
    pub(super) fn recover(&mut self, machine: &Machine, service: &Service) -> Result<(), Mismatch> {
        let calm = |it: &mut Faults| {
            *it =
                Faults { crash_after: it.crash_after, clock_ahead_ms: it.clock_ahead_ms, ..Faults::default() }
        };
        machine.set_faults(calm);
        let deadline_ms = machine.now_ms() + RECOVERY_TIME.as_millis() as i64;
        while let Some(problem) =
            service.check_writable().err().map(|it| it.to_string()).or(service.storage().state.failure)
        {
            expect(
                &format!("the faults have stopped, and still {problem}"),
                machine.now_ms() < deadline_ms,
                true,
            )?;
            machine.sleep(Duration::from_millis(400));
        }
        Ok(())
    }

    /// Checks that the log and the archive together have every copy once.
    pub(super) fn count_raw_events(&self, service: &Service) -> Result<(), Mismatch> {
        let mut copies = 0;
        let scanned = service.raw_events().and_then(|raw| {
            raw.scan(&(self.model.kept_from..ALL_TIME.end), |_| {
                copies += 1;
                Ok(())
            })
        });
        match scanned {
            Err(AuditError::Archive(ArchiveError::Store(_) | ArchiveError::Silent(_)))
                if self.faults.store_fails > 0.0 || !self.faults.store_delay.is_zero() =>
            {
                Ok(())
            }
            scanned => scanned
                .map_err(unreadable)
                .and_then(|()| expect("the raw events", copies, self.model.kept_copies())),
        }
    }

    /// Sends the next request, and takes it off the list if it succeeds.
    fn attempt(&mut self, machine: &Machine, service: &Service) -> Result<(), AuditError> {
        if service.clock_warning().is_some() && self.faults.clock_ahead_ms == 0 {
            let today = minute_start(minute_of(machine.now_ms())).strftime("%Y-%m-%d").to_string();
            service.confirm_clock(&today)?.wait()?;
        }
        let mut pending = Vec::<Result<Pending, Unavailable>>::new();
        match self.requests[0].clone() {
            Request::Ingest(batches) => {
                for records in batches {
                    self.batches += 1;
                    let offsets = Offsets { next: [(self.batches, 0)].into(), ..Offsets::default() };
                    let batch =
                        Batch { source: SOURCE.into(), events: vec![records.clone()], ..Batch::default() };
                    self.model.unanswered.push(Write::Batch(self.batches, records));
                    pending.push(service.ingest(batch, Some(Mark::Offsets(SOURCE.into(), offsets))));
                }
            }
            Request::Correct(id, rows) => {
                self.model.unanswered.push(Write::Correct(id.clone(), rows.clone()));
                let (id, correction) = (Some(id), (*rows).clone());
                let request = |dry_run| CorrectionRequest {
                    id: id.clone(),
                    correction: correction.clone(),
                    dry_run,
                    ..Default::default()
                };
                if self.random.random_bool(0.3) {
                    let _ = service.correct(request(true)).and_then(Pending::wait);
                }
                pending.push(service.correct(request(false)));
            }
            Request::Revert(id) => {
                self.model.unanswered.push(Write::Revert(id.clone()));
                pending.push(service.revert(id, None));
            }
            Request::Close(day) if service.state().days.contains_key(&day.date) => {}
            Request::Close(day) => {
                self.model.unanswered.push(Write::Close(day.clone(), self.model.statement(&day)));
                let at = service.state().history.latest().snapshot.clone();
                let outcome = service.close_day(day, &at, None);
                self.model.known.extend(self.model.unanswered.pop().filter(|_| outcome.is_ok()));
                outcome?;
            }
            Request::Pause => {
                let has_retention = self.settings.retention.horizon.is_some();
                self.model.kept_from = Minute::from(has_retention) * ((FIRST_MINUTE + PAUSE) / DAY * DAY);
                machine.skip(Duration::from_secs(u64::from(PAUSE) * 60));
            }
        }
        let mut outcome = Ok(());
        for pending in pending {
            let receipt = pending.and_then(Pending::wait);
            self.model.known.extend(Some(self.model.unanswered.remove(0)).filter(|_| receipt.is_ok()));
            outcome = outcome.and(receipt.map(drop));
        }
        Ok(outcome.map(|()| drop(self.requests.pop_front()))?)
    }
}

//! The client inside one simulated server of a shared log: it writes while its server is the writer, and checks each
//! answer against those that any server has ever given.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use clicktally_dataflow::ALL_TIME;
use clicktally_engine::service::{AuditError, CorrectionRequest, OpenError, Service, Settings};
use clicktally_engine::simulated::Machine;
use clicktally_engine::{ArchiveError, Batch, Mark, Offsets, Role, SharedLogError};
use rand::RngExt;

use super::model::{Mismatch, Model, SOURCE, Write, expect, unreadable};
use super::work::Request;
use crate::random::Random;

/// What the clients of all servers know together. It is never locked while a thread waits.
#[derive(Default)]
pub(super) struct Ledger {
    pub(super) requests: Vec<Request>,
    pub(super) model: Model,
    pub(super) failure: Option<Mismatch>,
    /// Whether each server is to compare its answers with the oracle's.
    pub(super) is_comparing: bool,
    /// The number of requests that have been acknowledged.
    acknowledged: usize,
    batches: i32,
    /// The writer's incarnation, the events and the duplicates of each epoch that any server has shown.
    epochs: BTreeMap<u64, [u64; 3]>,
}

impl Ledger {
    pub(super) fn is_done(&self) -> bool {
        self.acknowledged == self.requests.len()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Following,
    Writing,
    /// The server is to shut down cleanly.
    Closing,
    /// The server has stopped, or could not start, and is to be started again.
    Ended,
    Compared,
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) struct Replica {
    pub(super) machine: Machine,
    pub(super) random: Random,
    pub(super) ledger: Arc<Mutex<Ledger>>,
    pub(super) phase: Arc<Mutex<Phase>>,
}

/// Returns whether an error is one that a failing store explains.
fn is_outage(error: &ArchiveError) -> bool {
    matches!(error, ArchiveError::Store(_) | ArchiveError::Silent(_) | ArchiveError::Io(_))
}

impl Replica {
    pub(super) fn run(mut self, folder: &Path, settings: Settings) {
        let opened = Service::open(folder, settings);
        let outcome = match &opened {
            Ok(service) => self.serve(service),
            Err(OpenError::SharedLog(SharedLogError::Store(error))) if is_outage(error) => Ok(()),
            Err(OpenError::SharedLog(SharedLogError::Trimmed)) => Ok(()),
            Err(error) => Err(unreadable(format!("a server does not start: {error}"))),
        };
        if let Err(mismatch) = outcome {
            lock(&self.ledger).failure.get_or_insert(mismatch);
        }
        *lock(&self.phase) = Phase::Ended;
        // The service runs on until the server is killed, as a real one does until it restarts in place.
        self.machine.sleep(Duration::from_secs(86_400));
    }

    fn serve(&mut self, service: &Service) -> Result<(), Mismatch> {
        while service.shared_log().is_some_and(|status| status.borrow().stopped.is_none()) {
            let (phase, is_writer) = (*lock(&self.phase), service.role() == Role::Writer);
            match phase {
                Phase::Closing => service.close(),
                Phase::Compared => {}
                _ => *lock(&self.phase) = if is_writer { Phase::Writing } else { Phase::Following },
            }
            if is_writer {
                // A request that is refused is sent again, here or on another server.
                let _ = self.attempt(service);
            }
            self.observe(service)?;
            let is_current = lock(&self.ledger).epochs.keys().last() == Some(&service.epochs().borrow());
            if is_current && phase != Phase::Compared && lock(&self.ledger).is_comparing {
                self.compare(service)?;
            } else if self.random.random_bool(0.1) {
                count_raw_events(service)?;
            }
            self.machine.sleep(Duration::from_millis(self.random.random_range(0..1200)));
        }
        Ok(())
    }

    /// Checks that the latest epoch is what every other server has shown under its number.
    fn observe(&self, service: &Service) -> Result<(), Mismatch> {
        let state = service.state();
        let at = &state.history.latest().snapshot;
        let shown = [state.incarnation_of(at.epoch), at.totals.counted, at.totals.duplicates];
        let known = *lock(&self.ledger).epochs.entry(at.epoch).or_insert(shown);
        expect(&format!("the writer and the totals of epoch {}", at.epoch), shown, known)
    }

    fn compare(&self, service: &Service) -> Result<(), Mismatch> {
        let mut model = lock(&self.ledger).model.clone();
        model.resolve(service);
        model.compare(service)?;
        if count_raw_events(service)? {
            *lock(&self.phase) = Phase::Compared;
        }
        Ok(())
    }

    /// Sends the first request that is not acknowledged.
    fn attempt(&self, service: &Service) -> Result<(), AuditError> {
        let index = lock(&self.ledger).acknowledged;
        let Some(request) = lock(&self.ledger).requests.get(index).cloned() else { return Ok(()) };
        let write = match request {
            Request::Ingest(batches) => {
                for records in batches {
                    let number = {
                        let ledger = &mut *lock(&self.ledger);
                        ledger.batches += 1;
                        ledger.model.unanswered.push(Write::Batch(ledger.batches, records.clone()));
                        ledger.batches
                    };
                    let offsets = Offsets { next: [(number, 0)].into(), ..Offsets::default() };
                    let batch = Batch { source: SOURCE.into(), events: vec![records], ..Batch::default() };
                    service.ingest(batch, Some(Mark::Offsets(SOURCE.into(), offsets)))?.wait()?;
                    let model = &mut lock(&self.ledger).model;
                    model.known.extend(
                        model
                            .unanswered
                            .extract_if(.., |it| matches!(it, Write::Batch(it, _) if *it == number))
                            .next(),
                    );
                }
                None
            }
            Request::Correct(id, rows) => {
                let request = CorrectionRequest {
                    id: Some(id.clone()),
                    correction: (*rows).clone(),
                    ..Default::default()
                };
                service.correct(request)?.wait()?;
                Some(Write::Correct(id, rows))
            }
            Request::Revert(id) => {
                service.revert(id.clone(), None)?.wait().map(|_| Some(Write::Revert(id)))?
            }
            Request::Close(day) => {
                let (statement, at) = (
                    lock(&self.ledger).model.statement(&day),
                    service.state().history.latest().snapshot.clone(),
                );
                service.close_day(day.clone(), &at, None)?;
                Some(Write::Close(day, statement))
            }
            Request::Pause => None,
        };
        let ledger = &mut *lock(&self.ledger);
        if ledger.acknowledged == index {
            ledger.model.known.extend(write);
            ledger.acknowledged += 1;
        }
        Ok(())
    }
}

/// Checks that the server's log and the shared archive have each received event once. Returns `false` if the store fails.
fn count_raw_events(service: &Service) -> Result<bool, Mismatch> {
    let (raw, mut copies) = (service.raw_events().map_err(unreadable)?, 0);
    let scanned = raw.scan(&ALL_TIME, |_| {
        copies += 1;
        Ok(())
    });
    let totals = &raw.at.snapshot.totals;
    match scanned {
        Err(AuditError::Archive(error)) if is_outage(&error) => Ok(false),
        Err(error) => Err(unreadable(error)),
        Ok(()) => expect("the raw events", copies, totals.counted + totals.duplicates).map(|()| true),
    }
}

//! The sequencer thread, which orders requests, groups them into epochs, and makes each epoch durable in the
//! write-ahead log before it is applied.
//!
//! Batches that queue up during one fsync share the next one (group commit), so load does not multiply the fsyncs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, Instant};

use clicktally_dataflow::{ErasedValue, Eraser, Minute, Warnings, minute_of};
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use parking_lot::Mutex;

use super::clock::{Clock, is_a_tick};
use super::gate::Sharing;
use super::job::{Job, Waiter};
use super::machine_status::MachineStatus;
use super::meters::Meters;
use super::receipt::{MAX_ERASED, Status, Unavailable};
use super::registry::CorrectionRegistry;
use super::request::{CatalogRequest, Request, Work};
use super::settings::Settings;
use super::state::SharedState;
use super::wall::jump_warning;
use crate::env::{self, fatal, wall_ms};
use crate::format::{Batch, Day, Entry, Item, Lines, Mark, Times};

use crate::wal::{AppendError, Log};

/// An epoch takes no further batch once it has this many events.
const EPOCH_EVENTS: u64 = 25_000;
/// How often the sequencer reads the clock while no request arrives.
const TICK: Duration = Duration::from_millis(200);
/// A log segment that holds only clock ticks is closed after this many archive intervals, instead of after one.
const IDLE_INTERVALS: u32 = 60;
/// How often a log that has refused a write is checked for room.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Sequencer {
    pub(super) log: Log,
    pub(super) registry: CorrectionRegistry,
    pub(super) clock: Clock,
    /// The last epoch that was logged.
    pub(super) epoch: u64,
    /// The clock and watermarks of the last logged epoch.
    pub(super) times: Times,
    pub(super) jobs: Sender<Job>,
    pub(super) meters: Meters,
    pub(super) state: SharedState,
    pub(super) status: Arc<Mutex<MachineStatus>>,
    /// How far the clock is held behind a wall clock that has jumped, in milliseconds.
    pub(super) behind_ms: Arc<AtomicI64>,
    /// When to check next whether the log can be written again, or `None` if it can be.
    pub(super) probe_at: Option<Instant>,

    /// The last horizon that was logged.
    pub(super) horizon: Minute,

    /// When the open segment is due to be closed, or `None` if nothing was logged since the last roll.
    pub(super) roll_at: Option<Instant>,
    /// The channel that wakes the archiver when a segment is closed.
    pub(super) rolled: Sender<()>,
    /// The random number that identifies this start. It is `None` once it has been logged.
    pub(super) incarnation: Option<u64>,
    /// The number of refused rows per source that the log does not record yet.
    pub(super) refused: Arc<Mutex<BTreeMap<String, u64>>>,
    /// The billing days that the log records as closed.
    pub(super) closed: Vec<Day>,
    /// The values that the log records as erased, which are taken out of every later entry.
    pub(super) eraser: Eraser,
    pub(super) settings: Settings,
    pub(super) sharing: Option<Sharing>,
}

impl Sequencer {
    pub(super) fn run(mut self, requests: &Receiver<Request>) {
        let mut next = None;
        loop {
            match next.take().map_or_else(|| env::receive(requests, TICK), Ok) {
                Ok(Request::Work(Work::Scan, waiter)) => self.send(Job::Scan(waiter)),
                Ok(Request::Work(Work::Checkpoint, waiter)) => self.send(Job::Checkpoint(waiter)),
                Ok(Request::Work(work, waiter)) if let Err(cause) = self.check_gate() => {
                    if let Work::Ingest(batch, _) = work {
                        *self.refused.lock().entry(batch.source.clone()).or_default() += batch.rows();
                    }
                    waiter.fail(cause);
                }
                Ok(Request::Replicate(logged, waiter)) => self.replicate(logged, vec![waiter], env::now()),
                Ok(Request::Lead) => self.lead(),
                Ok(Request::Work(Work::Ingest(batch, mark), waiter)) => {
                    next = self.ingest((batch, mark, waiter), requests)
                }
                Ok(Request::Work(Work::Correct(request), waiter)) => self.correct(request, waiter),
                Ok(Request::Roll) => self.roll_at = Some(env::now()),
                Ok(Request::Work(Work::Revert { id }, waiter)) => self.revert(id, waiter),
                Ok(Request::Work(Work::ConfirmClock, waiter)) => {
                    self.clock.guard.confirm();
                    self.commit(Vec::new(), vec![waiter]);
                }
                Ok(Request::Work(Work::CloseDay(day, statement), waiter)) => {
                    self.close_day(day, statement, waiter)
                }
                Ok(Request::Work(Work::Log(items), waiter)) => _ = self.commit(items, vec![waiter]),
                Ok(Request::Work(Work::Catalog(request), waiter)) => self.change_catalog(request, waiter),
                Ok(Request::Work(Work::Erase { values, corrections }, waiter)) => {
                    self.erase(values, corrections, waiter)
                }
                Ok(Request::Log(items)) => _ = self.commit(items, Vec::new()),
                Ok(Request::Shutdown) | Err(RecvTimeoutError::Disconnected) => break,
                Err(RecvTimeoutError::Timeout) if self.refused.lock().is_empty() => {}
                Err(RecvTimeoutError::Timeout) => _ = self.commit(Vec::new(), Vec::new()),
            }
            self.open_gate();
            self.tick();
            if self.roll_at.is_some_and(|due| due <= env::now()) {
                self.roll();
            }
            if self.probe_at.is_some_and(|due| due <= env::now()) {
                let outcome = self.log.probe();
                self.note_outcome(&outcome);
            }
        }
        // Close the segment so that it is archived, and so that recovery cannot mistake damage to the last entry for a
        // torn write.
        self.roll();
        self.resign();
    }

    /// Closes the log's open segment and wakes the archiver. If the log refuses, the roll stays due.
    fn roll(&mut self) {
        match self.log.roll() {
            Ok(()) => (self.roll_at, _) = (None, self.rolled.try_send(())),
            Err(AppendError::Refused(_)) => {}
            Err(AppendError::Fatal(error)) => fatal(&format_args!("the log could not be synced: {error}")),
        }
    }

    /// Logs an epoch without events if the clock has moved far enough to change an answer or the horizon.
    pub(super) fn tick(&mut self) {
        let times = self.read_clock();
        if is_a_tick(&self.times, &times) || self.due_horizon(&times) > self.horizon {
            self.commit(Vec::new(), Vec::new());
        }
    }

    /// Logs `first`, and the batches of the same source queued directly behind it, as one epoch. Returns any other
    /// request that it took from the queue.
    ///
    /// An epoch has only one source, so that its new ids can be attributed to that source.
    fn ingest(
        &mut self,
        first: (Batch, Option<Mark>, Waiter),
        requests: &Receiver<Request>,
    ) -> Option<Request> {
        // Lateness is decided by the watermark from before these events, since they may advance it themselves.
        let (found, clock) = (self.read_clock(), self.clock.clone());
        let (mut items, mut waiters, mut events, mut other) = (Vec::new(), Vec::new(), 0, None);
        let (source, mut next, mut warnings) = (first.0.source.clone(), Some(first), Warnings::default());
        while let Some((mut batch, mark, mut waiter)) = next.take() {
            waiter.receipt.expired = batch.expire(self.horizon);
            waiter.receipt.warnings = std::mem::take(&mut batch.warnings);
            warnings.extend(waiter.receipt.warnings.iter());
            for records in &mut batch.events {
                records.mark_late(|record| record.minute() < found.first_open(record.kind()));
                self.clock.observe(records, env::now());
            }
            events += batch.accepted();
            items.extend([Item::Batch(batch)].into_iter().chain(mark.map(Item::from)));
            waiters.push(waiter);
            match (events < EPOCH_EVENTS).then(|| requests.try_recv().ok()).flatten() {
                Some(Request::Work(Work::Ingest(batch, mark), waiter)) if batch.source == source => {
                    next = Some((batch, mark, waiter))
                }
                request => other = request,
            }
        }
        items.extend((!warnings.is_empty()).then_some(Item::Warnings { source, warnings }));
        if !self.commit(items, waiters) {
            self.clock = clock;
        }
        other
    }

    /// Logs a day as closed, unless it is closed already or overlaps a closed day.
    fn close_day(&mut self, day: Day, statement: Lines, waiter: Waiter) {
        let overlaps = |it: &&Day| it.minutes.start < day.minutes.end && day.minutes.start < it.minutes.end;
        if self.closed.iter().any(|closed| closed.date == day.date) {
            self.send(Job::Answer(waiter.with(Status::AlreadyApplied)));
        } else if let Some(closed) = self.closed.iter().find(overlaps) {
            waiter.fail(Unavailable::Overlap(closed.date.clone()));
        } else {
            self.commit(vec![Item::Close { day, statement }], vec![waiter]);
        }
    }

    /// Logs or previews the patch that makes the catalog what the request says, back to the horizon.
    fn change_catalog(
        &mut self,
        CatalogRequest { rows, is_whole, dry_run }: CatalogRequest,
        mut waiter: Waiter,
    ) {
        let current = self.state.read().history.latest().snapshot.catalog.clone();
        let (patch, frozen_ads) = current.patch_to(&rows, is_whole, self.horizon);
        drop(rows);
        (waiter.receipt.changed_ads, waiter.receipt.frozen_ads) = (patch.len(), frozen_ads);
        let may_not_fit = current.bytes().len() + patch.bytes().len() > self.settings.budget.catalog();
        if may_not_fit
            && current.patched(&patch).bytes().len()
                > self.settings.budget.catalog().max(current.bytes().len())
        {
            waiter.fail(Unavailable::CatalogTooLarge(self.settings.budget.catalog()));
        } else if patch.is_empty() {
            self.send(Job::Answer(waiter.with(if dry_run {
                Status::DryRun
            } else {
                Status::AlreadyApplied
            })));
        } else if dry_run {
            self.send(Job::Preview(vec![self.registry.patch_catalog(patch)], waiter));
        } else {
            self.commit(vec![Item::Catalog(patch)], vec![waiter]);
        }
    }

    /// Logs an erasure of those values that are not erased yet, at the start of a segment so that all before can go.
    fn erase(&mut self, values: Vec<(String, ErasedValue)>, corrections: Option<usize>, waiter: Waiter) {
        if corrections.is_some_and(|seen| seen as u64 != self.registry.next_number()) {
            return waiter.fail(Unavailable::Overtaken);
        } else if self.eraser.len() + values.len() > MAX_ERASED {
            return waiter.fail(Unavailable::TooManyErased);
        }
        let is_new = |(text, value): &(String, ErasedValue)| {
            self.eraser.find(value.is_ip(), text.as_bytes()).is_none()
        };
        let values: Vec<_> = values.into_iter().filter(is_new).map(|(_, value)| value).collect();
        self.roll();
        if self.log.open_from() <= self.epoch {
            waiter.fail(Unavailable::Disk("the log cannot start a segment".into()));
        } else {
            self.commit(vec![Item::Erase(values)], vec![waiter]);
        }
    }

    /// Logs the items as the next epoch and sends it to the state machine. Returns `false` if the log refuses the
    /// write, in which case the waiters fail and the sequencer's state does not advance.
    pub(super) fn commit(&mut self, mut items: Vec<Item>, waiters: Vec<Waiter>) -> bool {
        if !self.may_commit() {
            let cause = Unavailable::SharedLog("this server is not ready to write".into());
            waiters.into_iter().for_each(|waiter| waiter.fail(cause.clone()));
            return false;
        }
        let (times, is_tick) = (self.read_clock(), items.is_empty());
        // The horizon moves only in an epoch of its own, because an epoch's items were checked against the previous
        // horizon.
        let horizon = if is_tick { self.horizon.max(self.due_horizon(&times)) } else { self.horizon };
        items.extend((horizon > self.horizon).then_some(Item::Horizon(horizon)));
        items.extend(self.incarnation.map(Item::Incarnation));
        let refused = std::mem::take(&mut *self.refused.lock());
        items.extend(refused.iter().map(|(source, &rows)| Item::Refused { source: source.clone(), rows }));
        items.extend(waiters.first().and_then(|waiter| waiter.by.clone()).map(Item::By));
        let mut entry = Entry { epoch: self.epoch + 1, arrival_ms: wall_ms(), times, items };
        entry.erase(&self.eraser);
        let outcome = match self.sharing.as_ref().map(|sharing| sharing.gate.clone()) {
            Some(gate) => self.share(&gate, entry, waiters),
            None => self.append(entry, waiters, is_tick).map_err(Some),
        };
        if let Err(Some(unsent)) = &outcome {
            let batches = unsent.batches().map(|batch| (batch.source.clone(), batch.rows()));
            let rows = refused.into_iter().chain(batches);
            rows.for_each(|(source, rows)| *self.refused.lock().entry(source).or_default() += rows);
        }
        outcome.is_ok()
    }

    /// Writes an entry to the folder's own log, and then applies it. Gives the entry back if the log refuses it.
    fn append(&mut self, entry: Entry, waiters: Vec<Waiter>, is_tick: bool) -> Result<(), Entry> {
        let (start, open_from) = (env::now(), self.log.open_from());
        let outcome = self.log.append(&entry);
        // A tick is so small that it may fit where no real write would.
        if outcome.is_err() || !is_tick {
            self.note_outcome(&outcome);
        }
        if let Err(AppendError::Fatal(error) | AppendError::Refused(error)) = outcome {
            waiters.into_iter().for_each(|waiter| waiter.fail(Unavailable::Disk(error.to_string())));
            return Err(entry);
        }
        self.advance(entry, waiters, open_from, start);
        Ok(())
    }

    /// Takes note of an entry that is durable, and sends it to the state machine. Its logging began at `start`, when the
    /// open segment began at the epoch `open_from`.
    pub(super) fn advance(&mut self, entry: Entry, waiters: Vec<Waiter>, open_from: u64, start: Instant) {
        self.meters.log_seconds.observe(env::elapsed(start).as_secs_f64());
        (self.epoch, self.times) = (entry.epoch, entry.times);
        let mut is_tick = true;
        for item in &entry.items {
            is_tick &= matches!(item, Item::Horizon(_) | Item::Incarnation(_) | Item::Refused { .. });
            match item {
                Item::Incarnation(number) => _ = self.incarnation.take_if(|own| own == number),
                Item::Horizon(minute) => self.horizon = *minute,
                Item::Close { day, .. } => self.closed.push(day.clone()),
                Item::Erase(values) => self.eraser.extend(values.clone()),
                _ => {}
            }
        }
        if self.log.open_from() != open_from {
            (self.roll_at, _) = (None, self.rolled.try_send(()));
        }
        let due = start + self.settings.archive_interval * if is_tick { IDLE_INTERVALS } else { 1 };
        self.roll_at = Some(self.roll_at.map_or(due, |sooner| sooner.min(due)));
        let commands = self.registry.commands(&entry).unwrap_or_else(|error| fatal(&error));
        self.send(Job::Epoch(entry, commands, waiters, env::elapsed(start)));
    }

    /// Records whether the log took a write. Exits if the log is in an unknown state.
    fn note_outcome(&mut self, outcome: &Result<(), AppendError>) {
        match outcome {
            Err(AppendError::Fatal(error)) => fatal(&format_args!("the log could not be synced: {error}")),
            Err(AppendError::Refused(error)) if self.probe_at.is_none() => {
                tracing::error!(%error, "the log cannot be written; nothing is accepted until it can")
            }
            _ => {}
        }
        self.probe_at = outcome.is_err().then(|| env::now() + PROBE_INTERVAL);
        self.meters.log_failing.set(outcome.is_err().into());
    }

    /// Returns where the horizon should be at `times`. A lagging source holds the horizon back, because its events
    /// would otherwise expire before they arrive.
    fn due_horizon(&self, times: &Times) -> Minute {
        self.settings.retention.horizon_at(minute_of(times.clock_ms.min(self.clock.holds.slowest_ms())))
    }

    fn read_clock(&mut self) -> Times {
        let (times, behind_ms) =
            (self.clock.read(&self.times, wall_ms(), env::now()), self.clock.guard.behind_ms);
        if self.behind_ms.swap(behind_ms, Ordering::Relaxed) == 0 && behind_ms > 0 {
            tracing::error!("{}", jump_warning(behind_ms));
        }
        times
    }

    pub(super) fn send(&self, job: Job) {
        if env::send(&self.jobs, job).is_err() {
            fatal(&"the thread that applies epochs is gone");
        }
    }
}

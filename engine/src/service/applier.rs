//! Runs logged epochs through the engine, publishes them, and only then acknowledges them.

use std::sync::{Arc, PoisonError, RwLock};
use std::time::Instant;

use clicktally_dataflow::{Correction, Stopped};
use crossbeam_channel::Receiver;
use tokio::sync::{oneshot, watch};

use super::gate::Pass;
use super::{Books, Meters, Published, Receipt, Status, Unavailable, fatal};
use crate::log::{Entry, Item};
use crate::{Command, Engine, Question, Snapshot};

pub(super) enum Job {
    Epoch(Entry, Vec<Command>, Vec<Waiter>),
    /// A dry run, under the number that the correction would get.
    Preview(u64, Arc<Correction>, Waiter),
    /// Nothing to do but answer.
    Answer(Waiter),
    Scan(Scan, Waiter),
}

/// A question whose clicks are wanted, and how many at most.
pub(super) struct Scan(pub(super) Question, pub(super) usize);

/// Somebody who waits for a receipt, and their room in the queue.
pub(super) struct Waiter {
    pub(super) reply: oneshot::Sender<Result<Receipt, Unavailable>>,
    pub(super) status: Status,
    pub(super) pass: Pass,
}

impl Waiter {
    pub(super) fn with(self, status: Status) -> Self {
        Self { status, ..self }
    }

    pub(super) fn fail(self, cause: Unavailable) {
        self.send(Err(cause));
    }

    fn answer(self, published: Published) {
        let status = self.status;
        self.send(Ok(Receipt { status, published, clicks: None }));
    }

    fn send(self, outcome: Result<Receipt, Unavailable>) {
        // First, so that a caller who sends more at once finds the room free.
        drop(self.pass);
        // A caller who has gone will retry, and that is a copy.
        let _ = self.reply.send(outcome);
    }
}

pub(super) struct Applier {
    pub(super) engine: Engine,
    pub(super) books: Arc<RwLock<Books>>,
    pub(super) epochs: watch::Sender<u64>,
    pub(super) meters: Meters,
}

impl Applier {
    pub(super) fn run(mut self, jobs: Receiver<Job>) {
        for job in jobs {
            if let Err(error) = self.work(job) {
                fatal(&error);
            }
        }
    }

    fn work(&mut self, job: Job) -> Result<(), Stopped> {
        match job {
            Job::Epoch(entry, commands, waiters) => {
                let start = Instant::now();
                self.apply(entry, commands)?;
                self.meters.dataflow_seconds.observe(start.elapsed().as_secs_f64());
                waiters
                    .into_iter()
                    .for_each(|waiter| waiter.answer(self.published(Arc::clone(self.engine.latest()))));
            }
            Job::Preview(number, correction, waiter) => {
                let preview = self.engine.preview(number, correction)?;
                waiter.with(Status::DryRun).answer(self.published(preview));
            }
            Job::Scan(Scan(question, max_clicks), waiter) => {
                let published = self.published(Arc::clone(self.engine.latest()));
                let clicks = self.engine.clicks(&question.at(published.snapshot.now), max_clicks)?;
                waiter.send(Ok(Receipt { status: Status::Applied, published, clicks }));
            }
            Job::Answer(waiter) => {
                let unchanged = Snapshot {
                    changes: Default::default(),
                    unknown_voids: Vec::new(),
                    ..(**self.engine.latest()).clone()
                };
                waiter.answer(self.published(Arc::new(unchanged)));
            }
        }
        Ok(())
    }

    fn published(&self, snapshot: Arc<Snapshot>) -> Published {
        Published {
            snapshot,
            times: self.books.read().unwrap_or_else(PoisonError::into_inner).history.latest().times,
        }
    }

    /// The same for a new epoch and for one that is replayed.
    pub(super) fn apply(&mut self, mut entry: Entry, mut commands: Vec<Command>) -> Result<(), Stopped> {
        let mut accepted = Vec::new();
        for item in &mut entry.items {
            if let Item::Batch(batch) = item {
                accepted.push(batch.accepted());
                commands.extend(batch.events.drain(..).map(Command::Events));
            }
        }
        let snapshot = Arc::clone(self.engine.advance(entry.epoch, commands)?);
        let epoch = entry.epoch;
        let replaced =
            self.books.write().unwrap_or_else(PoisonError::into_inner).enter(entry, accepted, snapshot);
        self.epochs.send_replace(epoch);
        // Freeing merged batches takes time, which readers should not wait for.
        drop(replaced);
        Ok(())
    }
}

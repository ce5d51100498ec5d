//! Runs the graph on timely workers, one step at a time.
//!
//! A step ends on every worker before the next starts on any. That is the backpressure which timely
//! lacks, and it lets operators act on what arrives at once, since all of it belongs to one time.

use std::io;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use timely::communication::WorkerGuards;
use timely::worker::Worker;
use timely::{CommunicationConfig, WorkerConfig};

use crate::graph::Graph;
use crate::policy::Policy;
use crate::{
    ALL_TIME, Input, Kind, Leaders, MemoryStore, Minute, Options, Output, Query, Records, Store, leaders,
};

/// How long a worker that waits for a peer sleeps before it checks that the peer is alive.
const PATIENCE: Duration = Duration::from_millis(100);

/// The dataflow has failed for good, and its counts may be incomplete.
#[derive(Debug, thiserror::Error)]
pub enum Stopped {
    /// Threads could not be made.
    #[error("the workers could not start: {0}; try fewer")]
    Start(String),
    /// A call to the [`Store`] failed.
    #[error("the store of operator state failed: {0}")]
    Store(#[from] io::Error),
    /// A bug.
    #[error("a dataflow worker panicked; please report this, with the message above")]
    Panic,
}

type Job = Box<dyn FnOnce(&mut Worker, &mut Graph) + Send>;

/// A running dataflow. Dropping it ends its threads.
pub struct Dataflow {
    // Dropped before the guards, which wait for the workers to see their queues close.
    queues: Vec<mpsc::Sender<Job>>,
    failed: Arc<AtomicBool>,
    depths: Vec<usize>,
    policy: Arc<Policy>,
    _guards: WorkerGuards<()>,
}

impl Dataflow {
    /// Starts the workers, each with a [`MemoryStore`].
    pub fn start(options: Options) -> Result<Self, Stopped> {
        Self::with_stores(options, |_| Box::new(MemoryStore::default()))
    }

    /// Starts the workers, each with the store that `store` makes for its index.
    pub fn with_stores(
        options: Options,
        mut store: impl FnMut(usize) -> Box<dyn Store>,
    ) -> Result<Self, Stopped> {
        let workers = options.workers.max(1);
        let (queues, kits): (Vec<_>, Vec<_>) = (0..workers)
            .map(|index| (mpsc::channel::<Job>(), store(index)))
            .map(|((queue, jobs), store)| (queue, Mutex::new(Some((jobs, store)))))
            .unzip();
        let communication = match (workers, options.serialize) {
            // Alone there is nobody to serialize for, and timely would hand an input's buffer back
            // uncleared, so that differential sent its updates twice.
            (1, _) => CommunicationConfig::Thread,
            (_, true) => CommunicationConfig::ProcessBinary(workers),
            (_, false) => CommunicationConfig::Process(workers),
        };
        let depths = options.rankings.iter().map(|ranking| ranking.depth).collect();
        let failed = Arc::new(AtomicBool::new(false));
        let alarm = Arc::clone(&failed);
        let config = timely::Config { communication, worker: WorkerConfig::default() };
        let guards = timely::execute(config, move |worker| {
            let Some((jobs, store)) = kits[worker.index()].lock().ok().and_then(|mut kit| kit.take()) else {
                return;
            };
            let outcome = catch_unwind(AssertUnwindSafe(|| {
                let mut graph = Graph::build(worker, &options, store);
                jobs.into_iter().for_each(|job| job(worker, &mut graph));
            }));
            alarm.fetch_or(outcome.is_err(), Ordering::Relaxed);
            // Timely would otherwise run the graph to its end, and wait for ever if a peer is gone.
            worker.installed_dataflows().into_iter().for_each(|dataflow| worker.drop_dataflow(dataflow));
        });
        Ok(Self { queues, failed, depths, policy: Arc::default(), _guards: guards.map_err(Stopped::Start)? })
    }

    /// Feeds `input` and waits until every output reflects it.
    pub fn step(&mut self, mut input: Input) -> Result<Output, Stopped> {
        input.clock = input.clock.map(|now| now.min(ALL_TIME.end));
        let revision = self.policy.revised(&input);
        self.policy = Arc::clone(revision.as_ref().map_or(&self.policy, |revision| &revision.policy));
        let events = std::mem::take(&mut input.events);
        let mut shares = vec![input];
        shares.resize_with(self.queues.len(), Input::default);
        for (index, records) in events.into_iter().enumerate() {
            shares[index % self.queues.len()].events.push(records);
        }
        let failed = Arc::clone(&self.failed);
        let outputs = self.run(shares, move |share, worker, graph| {
            graph.feed(share, revision.clone());
            worker
                .step_or_park_while(Some(PATIENCE), || graph.is_behind() && !failed.load(Ordering::Relaxed));
            if graph.is_behind() { Err(Stopped::Panic) } else { Ok(graph.finish()?) }
        })?;
        let mut whole = Output { leaders: vec![Leaders::new(); self.depths.len()], ..Output::default() };
        for output in outputs {
            whole.counts.parts.extend(output.counts.parts);
            whole.changes.parts.extend(output.changes.parts);
            whole.leaders.iter_mut().zip(output.leaders).for_each(|(all, list)| all.extend(list));
            output.notes.into_iter().for_each(|(note, diff)| *whole.notes.entry(note).or_default() += diff);
        }
        whole.notes.retain(|_, diff| *diff != 0);
        whole.leaders =
            whole.leaders.into_iter().zip(&self.depths).map(|(all, &depth)| leaders(all, depth)).collect();
        Ok(whole)
    }

    /// The clicks with a user that `query` selects, for [`Table::count_users`](crate::Table::count_users).
    /// `None` if there are over `max_clicks`. Steps wait while the workers scan the query's range.
    pub fn clicks(&mut self, query: &Query, max_clicks: usize) -> Result<Option<Vec<Records>>, Stopped> {
        let Query { minutes, filter, .. } = query.clone();
        let shares = self.run(std::iter::repeat(()), move |(), _, graph| {
            let mut clicks = Records::default();
            graph.state.borrow_mut().scan(&minutes, &mut |event| {
                let is_wanted = || {
                    event.kind() == Kind::Click
                        && filter.passes(event.dimensions())
                        && !event.visitor().user.is_empty()
                };
                if clicks.len() <= max_clicks && is_wanted() {
                    clicks.push_record(event);
                }
            })?;
            Ok(clicks)
        })?;
        Ok(Some(shares).filter(|shares| shares.iter().map(Records::len).sum::<usize>() <= max_clicks))
    }

    /// Moves the operator state of the chosen minutes to the stores. The reference plan keeps its own.
    pub fn evict(&mut self, chosen: impl Fn(Minute) -> bool + Send + Sync + 'static) -> Result<(), Stopped> {
        self.run(std::iter::repeat(()), move |(), _, graph| Ok(graph.state.borrow_mut().evict(&chosen)?))
            .map(drop)
    }

    /// Runs `job` on every worker, with a share each, and waits for all.
    fn run<S: Send + 'static, T: Send + 'static>(
        &mut self,
        shares: impl IntoIterator<Item = S>,
        job: impl Fn(S, &mut Worker, &mut Graph) -> Result<T, Stopped> + Send + Sync + 'static,
    ) -> Result<Vec<T>, Stopped> {
        if self.failed.load(Ordering::Relaxed) {
            return Err(Stopped::Panic);
        }
        let job = Arc::new(job);
        let (reply, replies) = mpsc::channel();
        for (queue, share) in self.queues.iter().zip(shares) {
            let (job, reply) = (Arc::clone(&job), reply.clone());
            // A worker that is gone drops its `reply`, which is noticed below.
            let _ = queue.send(Box::new(move |worker, graph| drop(reply.send(job(share, worker, graph)))));
        }
        drop(reply);
        let results: Result<Vec<T>, _> =
            self.queues.iter().map(|_| replies.recv().unwrap_or(Err(Stopped::Panic))).collect();
        self.failed.fetch_or(results.is_err(), Ordering::Relaxed);
        results
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;
    use crate::{Event, Id, Labels, Record, SavedCell};

    /// Takes what it is given, and fails or panics when it is asked for it.
    struct Broken {
        panics: bool,
    }

    impl Store for Broken {
        fn save_winners(&mut self, _: &Records) -> io::Result<()> {
            Ok(())
        }

        fn load_winners(&mut self, _: &[&[u8]]) -> io::Result<Records> {
            assert!(!self.panics, "this panic is the test's");
            Err(io::Error::other("the disk is gone"))
        }

        fn scan_winners(&mut self, _: &Range<Minute>, _: &mut dyn FnMut(Record<'_>)) -> io::Result<()> {
            Ok(())
        }

        fn save_cells(&mut self, _: Vec<SavedCell>) -> io::Result<()> {
            Ok(())
        }

        fn load_cells(&mut self, _: &[(Minute, Labels)]) -> io::Result<Vec<SavedCell>> {
            Ok(Vec::new())
        }
    }

    #[test]
    fn one_worker_that_fails_stops_them_all_for_good() {
        let mut records = Records::default();
        records.push(&Event::click(Id::Text("c"), "a", 1)).unwrap();
        let input = Input { events: vec![records], ..Input::default() };
        for (panics, message) in [(false, "the disk is gone"), (true, "worker panicked")] {
            let mut dataflow = Dataflow::with_stores(Options { workers: 3, ..Options::default() }, |_| {
                Box::new(Broken { panics })
            })
            .unwrap();
            dataflow.step(input.clone()).unwrap();
            dataflow.evict(|_| true).unwrap();
            assert!(dataflow.step(input.clone()).err().unwrap().to_string().contains(message));
            assert!(dataflow.step(Input::default()).is_err());
        }
    }
}

//! Runs the dataflow graph on timely worker threads, one step at a time.
//!
//! A step ends on every worker before the next one starts on any. This supplies the backpressure that timely lacks. It
//! also lets operators process input as soon as it arrives, because all input in flight has the same timestamp.

use std::io;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use timely::communication::WorkerGuards;
use timely::worker::Worker;
use timely::{CommunicationConfig, WorkerConfig};

use super::events::EventSnapshot;
use super::frozen::Frozen;
use super::graph::Graph;
use super::step::{Input, Options, Output};
use crate::counts::{Counts, Sealed};
use crate::model::findings::Findings;
use crate::model::{
    ALL_TIME, Adjustment, Catalog, Eraser, ExtraRules, Minute, Policy, PolicyState, Records, Revision,
    Selection, TopK, leaders,
};
use crate::plan::{Base, select};
use crate::store::Store;

/// How long a worker that waits for a peer sleeps before it checks that the peer is alive.
const PATIENCE: Duration = Duration::from_millis(100);

/// A fatal error of the dataflow. It cannot take further steps, and its counts may be incomplete.
#[derive(Debug, thiserror::Error)]
pub enum DataflowError {
    /// The workers could not start, for example because their threads could not be created.
    #[error("the workers could not start: {0}")]
    Start(String),
    /// A call to the [`Store`] failed.
    #[error("the store of operator state failed: {0}")]
    Store(#[from] io::Error),
    /// A worker panicked, which is a bug. Calls that follow any other failure of a worker also return this error.
    #[error("a dataflow worker has failed; if the message above is of a panic, please report it")]
    Panic,
}

type Job = Box<dyn FnOnce(&mut Worker, &mut Graph) + Send>;

/// A running dataflow. Dropping it ends its threads.
pub struct Dataflow {
    // Declared before `_guards` so that it is dropped first: the guards join the workers, which exit only when their
    // queues close.
    queues: Vec<mpsc::Sender<Job>>,
    failed: Arc<AtomicBool>,
    /// The length of each ranking's top-k list.
    depths: Vec<usize>,
    policy_state: PolicyState,
    sealed: Option<Arc<Sealed>>,
    /// The frozen counts that are being written to the store.
    frozen: Option<Counts>,
    findings: Findings,
    /// About how many clicks a change of the policy may evaluate again in one step.
    max_resent_clicks: usize,
    /// The change of the policy that further steps must continue, and the minute that it has reached.
    unfinished: Option<(Revision, f64)>,
    _guards: WorkerGuards<()>,
}

impl Dataflow {
    /// Starts the workers with empty state.
    pub fn start(options: Options) -> Result<Self, DataflowError> {
        Self::spawn(options, PolicyState::default())
    }

    /// Starts the workers on the state that a [freeze](Self::freeze) saved to `store`. Only the tuned plan can resume.
    /// The number of workers may differ from the number that wrote the state.
    pub fn resume(
        options: Options,
        store: Arc<dyn Store>,
        policy_state: PolicyState,
    ) -> Result<Self, DataflowError> {
        if options.plan != super::step::Plan::Tuned {
            return Err(DataflowError::Start("only the tuned plan reads a store".into()));
        }
        let mut dataflow = Self::spawn(options, policy_state)?;
        dataflow.rebase(store)?;
        Ok(dataflow)
    }

    fn spawn(options: Options, policy_state: PolicyState) -> Result<Self, DataflowError> {
        let workers = options.workers.max(1);
        let (queues, kits): (Vec<_>, Vec<_>) = (0..workers)
            .map(|_| mpsc::channel::<Job>())
            .map(|(queue, jobs)| (queue, Mutex::new(Some(jobs))))
            .unzip();
        let communication = match (workers, options.serialize) {
            // A single worker has no peer to serialize for. With a serializing channel, timely would also hand an
            // input's buffer back uncleared, and differential would send its updates twice.
            (1, _) => CommunicationConfig::Thread,
            (_, true) => CommunicationConfig::ProcessBinary(workers),
            (_, false) => CommunicationConfig::Process(workers),
        };
        let depths = options.rankings.iter().map(|ranking| ranking.depth).collect();
        let failed = Arc::new(AtomicBool::new(false));
        let (alarm, first_state) = (Arc::clone(&failed), policy_state.clone());
        let allocators = match &options.mesh {
            Some(mesh) => mesh.allocators(workers).map(|builders| (builders, Box::new(()) as _)),
            None => communication.try_build(),
        };
        let too_many = |cause| DataflowError::Start(format!("{cause}; try fewer"));
        let (builders, others) = allocators.map_err(too_many)?;
        let guards =
            timely::execute::execute_from(builders, others, WorkerConfig::default(), move |worker| {
                let Some(jobs) = kits[worker.index() % workers].lock().ok().and_then(|mut kit| kit.take())
                else {
                    return;
                };
                let outcome = catch_unwind(AssertUnwindSafe(|| {
                    let mut graph = Graph::build(worker, &options, &first_state);
                    jobs.into_iter().for_each(|job| job(worker, &mut graph));
                }));
                alarm.fetch_or(outcome.is_err(), Ordering::Relaxed);
                // Without this, timely would run the graph to completion, and wait forever if a peer is gone.
                worker.installed_dataflows().into_iter().for_each(|dataflow| worker.drop_dataflow(dataflow));
            });
        Ok(Self {
            queues,
            failed,
            depths,
            policy_state,
            sealed: None,
            frozen: None,
            findings: Findings::default(),
            max_resent_clicks: usize::MAX,
            unfinished: None,
            _guards: guards.map_err(too_many)?,
        })
    }

    /// Feeds `input` and waits until every output reflects it.
    pub fn step(&mut self, mut input: Input) -> Result<Output, DataflowError> {
        input.clock = input.clock.map(|now| now.min(ALL_TIME.end));
        let revision = {
            let blocks = |all: &[(u64, Arc<crate::model::Correction>)]| {
                Vec::from_iter(all.iter().flat_map(|(_, it)| it.blocks.clone()))
            };
            self.policy_state.policy.revised(blocks(&input.applied), blocks(&input.reverted), &input.rules)
        };
        let (max_clicks, has_rows) = (self.max_resent_clicks / self.queues.len(), input.has_rows());
        let revision = match (self.unfinished.take(), revision) {
            (None, revision) if has_rows => revision,
            (None, revision) => revision.map(|revision| Revision { max_clicks, ..revision }),
            (Some((unfinished, _)), revision) => {
                assert!(revision.is_none() && !has_rows, "a change of the policy must be finished first");
                Some(Revision { is_continued: true, ..unfinished })
            }
        };
        self.run_step(input, revision, Vec::new())
    }

    /// Runs a step that gives the ads of `patch` their new rows, and moves their counts back to the horizon. The patch
    /// must not change a minute before the horizon, as one from [`Catalog::patch_to`] does not.
    ///
    /// `adjustments` must have every adjustment in force of those ads, because the dataflow does not keep them. In a
    /// cluster every process takes this step, and only one is given the adjustments. Like a change of the policy, this may
    /// leave [further steps](Self::limit_resent_clicks) to take.
    pub fn patch_catalog(
        &mut self,
        patch: &Catalog,
        adjustments: &[Adjustment],
    ) -> Result<Output, DataflowError> {
        assert!(self.unfinished.is_none(), "a change of the policy must be finished first");
        let revision = Revision::of_catalog(&self.policy_state, patch);
        let catalogs =
            revision.catalog.iter().flat_map(|(new, _)| [(&self.policy_state.catalog, -1), (new, 1)]);
        let moved = catalogs.flat_map(|(catalog, diff)| {
            adjustments.iter().map(move |it| (catalog.fill_adjustment(it), diff))
        });
        let (moved, max_clicks) = (moved.collect(), self.max_resent_clicks / self.queues.len());
        self.run_step(Input::default(), Some(Revision { max_clicks, ..revision }), moved)
    }

    /// Runs a step that puts extra validity rules in force from the minute `from` on. In a cluster every process takes this
    /// step. It may leave [further steps](Self::limit_resent_clicks) to take.
    pub fn set_extra_rules(&mut self, from: Minute, rules: ExtraRules) -> Result<Output, DataflowError> {
        assert!(self.unfinished.is_none(), "a change of the policy must be finished first");
        let (revision, max_clicks) = (
            Revision::of_extra_rules(&self.policy_state, from, rules),
            self.max_resent_clicks / self.queues.len(),
        );
        self.run_step(Input::default(), Some(Revision { max_clicks, ..revision }), Vec::new())
    }

    /// Returns the rules and the block lists as of the latest step.
    pub fn policy(&self) -> &Arc<Policy> {
        self.policy_state.policy()
    }

    /// Returns the catalog as of the latest step.
    pub fn catalog(&self) -> &Catalog {
        &self.policy_state.catalog
    }

    /// Runs a step that replaces the erased values among the blocks. All other state must be in the store, and be
    /// [rewritten](crate::Partition::erase) there before the next event or correction.
    pub fn erase_blocks(&mut self, eraser: &Eraser) -> Result<Output, DataflowError> {
        self.run_step(Input::default(), Some(Revision::of_erasure(&self.policy_state, eraser)), Vec::new())
    }

    fn run_step(
        &mut self,
        mut input: Input,
        revision: Option<Revision>,
        adjustments: Vec<(Adjustment, i64)>,
    ) -> Result<Output, DataflowError> {
        self.policy_state.horizon = self.policy_state.horizon.max(input.horizon.unwrap_or(0));
        if let Some(Revision { policy, catalog, .. }) = &revision {
            self.policy_state.policy = Arc::clone(policy);
            catalog.iter().for_each(|(new, _)| self.policy_state.catalog = new.clone());
        }
        let events = std::mem::take(&mut input.events);
        let mut shares = vec![input];
        shares.resize_with(self.queues.len(), Input::default);
        for (index, records) in events.into_iter().enumerate() {
            shares[index % self.queues.len()].events.push(records);
        }
        let (failed, policy_state, sent) =
            (Arc::clone(&self.failed), self.policy_state.clone(), revision.clone());
        let shares = shares.into_iter().zip([adjustments].into_iter().chain(std::iter::repeat(Vec::new())));
        let outputs = self.run(shares, move |(share, adjustments), worker, graph| {
            graph.adjust(&adjustments);
            graph.feed(share, &policy_state, revision.clone());
            worker
                .step_or_park_while(Some(PATIENCE), || graph.is_behind() && !failed.load(Ordering::Relaxed));
            if graph.is_behind() {
                Err(DataflowError::Panic)
            } else {
                Ok((graph.finish()?, graph.state.resent_until()))
            }
        })?;
        self.unfinished = sent.zip(outputs.iter().filter_map(|(_, minute)| *minute).reduce(f64::min));
        let (outputs, findings): (_, Vec<_>) = outputs.into_iter().map(|(output, _)| output).unzip();
        self.findings = Findings::default();
        findings.into_iter().for_each(|share| self.findings.merge(share));
        Ok(self.join(Output { counts: self.base().counts, ..Output::default() }, outputs))
    }

    /// Limits the events that a change of the rules, blocks or catalog evaluates again in one step, and so its memory. The
    /// limit holds for the tuned plan, and for a step without events, voids, asserts or scores.
    ///
    /// While [`Self::unfinished`] returns a range, the counts are not final, and each further step must have an empty
    /// input. The state may be frozen and sealed between those steps.
    pub fn limit_resent_clicks(&mut self, max_clicks: usize) {
        self.max_resent_clicks = max_clicks;
    }

    /// Returns the event time, in minutes, whose clicks a change of the policy has yet to evaluate again.
    pub fn unfinished(&self) -> Option<Range<f64>> {
        self.unfinished.as_ref().map(|(revision, minute)| *minute..revision.minutes.end.into())
    }

    /// Returns the events as of the latest step, to scan on another thread. This copies the state that is not frozen.
    pub fn events(&mut self) -> Result<EventSnapshot, DataflowError> {
        let events = self.run(std::iter::repeat(()), |(), _, graph| Ok(graph.state.snapshot()))?;
        Ok(EventSnapshot(events, self.catalog().clone()))
    }

    /// Returns the findings of the latest step in this process, such as ids whose copies conflict.
    pub fn findings(&self) -> &Findings {
        &self.findings
    }

    /// Merges into `whole` the outputs that other processes produced for the same step.
    pub fn join(&self, mut whole: Output, others: Vec<Output>) -> Output {
        whole.leaders.resize(self.depths.len(), TopK::new());
        for output in others {
            whole.counts.parts.extend(output.counts.parts);
            whole.changes.parts.extend(output.changes.parts);
            whole.unsealed_bytes += output.unsealed_bytes;
            whole.leaders.iter_mut().zip(output.leaders).for_each(|(all, list)| all.extend(list));
            output.notes.into_iter().for_each(|(note, diff)| *whole.notes.entry(note).or_default() += diff);
        }
        whole.notes.retain(|_, diff| *diff != 0);
        whole.leaders =
            whole.leaders.into_iter().zip(&self.depths).map(|(all, &depth)| leaders(all, depth)).collect();
        whole
    }

    /// Returns the events that match `selection`, or `None` if there are more than `max_events`. No step can run while
    /// the workers scan.
    pub fn select(
        &mut self,
        selection: &Selection,
        max_events: usize,
    ) -> Result<Option<Vec<Records>>, DataflowError> {
        let catalog = self.catalog().clone();
        let shares = self.run(std::iter::repeat(selection.clone()), move |selection, _, graph| {
            let mut found = Ok(Records::default());
            graph.state.with_events(&mut |events| {
                found = select(events, &catalog, &selection, max_events, &false.into())
            });
            Ok(found?)
        })?;
        Ok(Some(shares).filter(|shares| shares.iter().map(Records::len).sum::<usize>() <= max_events))
    }

    /// Freezes all state that has changed since the last freeze, so that it can be written to the store while steps
    /// continue. Call [`Self::seal`] before freezing again. The reference plan keeps its state and returns no entries.
    pub fn freeze(&mut self) -> Result<Frozen, DataflowError> {
        let mut frozen =
            Frozen { policy_state: self.policy_state.clone(), store: self.base().store, ..Frozen::default() };
        for share in self.run(std::iter::repeat(()), |(), _, graph| Ok(graph.freeze()))? {
            frozen.workers.extend(share.workers);
            frozen.counts.parts.extend(share.counts.parts);
        }
        self.frozen = Some(frozen.counts.clone());
        self.share_base().map(|()| frozen)
    }

    /// Releases the frozen state and switches to `store`, which must contain that state. The counts from `recent_from`
    /// on stay cached in memory, as many of the latest minutes as fit in `recent_bytes`.
    pub fn seal(
        &mut self,
        store: Arc<dyn Store>,
        recent_from: Minute,
        recent_bytes: usize,
    ) -> Result<(), DataflowError> {
        let (mut counts, mut from) = (self.frozen.take().unwrap_or_default(), recent_from);
        if let Some(sealed) = &self.sealed {
            counts.add(&sealed.recent, ALL_TIME);
            from = from.max(sealed.recent_from);
        }
        let (recent, recent_from) = counts.latest(from, recent_bytes);
        self.sealed = Some(Arc::new(Sealed { store, recent, recent_from }));
        self.share_base()
    }

    /// Switches to another store that holds the same state, for example after a compaction.
    pub fn rebase(&mut self, store: Arc<dyn Store>) -> Result<(), DataflowError> {
        self.sealed = Some(Arc::new(match &self.sealed {
            Some(old) => Sealed { store, recent: old.recent.clone(), recent_from: old.recent_from },
            None => Sealed::new(store),
        }));
        self.share_base()
    }

    /// Returns the current sealed and frozen state.
    fn base(&self) -> Base {
        let mut counts = self.sealed.clone().map(Counts::sealed).unwrap_or_default();
        self.frozen.iter().for_each(|frozen| counts.add(frozen, ALL_TIME));
        let store = self.sealed.as_ref().map(|sealed| Arc::clone(&sealed.store));
        Base { store, has_frozen: self.frozen.is_some(), counts }
    }

    /// Sends the current sealed and frozen state to every worker.
    fn share_base(&mut self) -> Result<(), DataflowError> {
        self.run(std::iter::repeat(self.base()), |base, _, graph| {
            graph.state.rebase(base);
            Ok(())
        })
        .map(drop)
    }

    /// Runs `job` on every worker, each with one item of `shares`, and waits for the results. After any error, all
    /// later calls fail.
    fn run<S: Send + 'static, T: Send + 'static>(
        &mut self,
        shares: impl IntoIterator<Item = S>,
        job: impl Fn(S, &mut Worker, &mut Graph) -> Result<T, DataflowError> + Send + Sync + 'static,
    ) -> Result<Vec<T>, DataflowError> {
        if self.failed.load(Ordering::Relaxed) {
            return Err(DataflowError::Panic);
        }
        let job = Arc::new(job);
        let (reply, replies) = mpsc::channel();
        for (queue, share) in self.queues.iter().zip(shares) {
            let (job, reply) = (Arc::clone(&job), reply.clone());
            // A worker that has exited drops its `reply` sender, which the `recv` below detects.
            let _ = queue.send(Box::new(move |worker, graph| drop(reply.send(job(share, worker, graph)))));
        }
        drop(reply);
        let results: Result<Vec<T>, _> =
            self.queues.iter().map(|_| replies.recv().unwrap_or(Err(DataflowError::Panic))).collect();
        self.failed.fetch_or(results.is_err(), Ordering::Relaxed);
        results
    }
}

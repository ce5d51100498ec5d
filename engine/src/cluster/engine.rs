//! The [`Engine`], which applies each epoch's commands to the dataflow, in this process and in any followers, and
//! produces one immutable snapshot per epoch.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use clicktally_dataflow::{
    Catalog, Correction, DataflowError, Diagnostic, Eraser, Input, Minute, Options, Records, RetentionBounds,
    Selection,
};

use super::command::Command;
use super::events::ClusterEvents;
use super::followers::{Followers, LeaderRequest};
use super::notes::{decode_notes, encode_notes};
use super::parts::SealedState;
use super::snapshot::{Snapshot, WORST_IDS, sort_worst_first};
use super::steps::{Sum, split};
use crate::env;
use crate::lsm::{CallerRecords, Disk, Health, Stamp};
use crate::shard::{Shard, Step};

/// A running dataflow and its latest snapshot.
pub struct Engine {
    shard: Shard,
    followers: Followers,
    latest: Arc<Snapshot>,
    /// A callback that is told, between the steps of a large epoch, what share of the epoch is done.
    pub(crate) on_progress: Box<dyn FnMut(f64) + Send>,
    /// Whether state has been sealed in the middle of an epoch since the last checkpoint.
    pub(crate) has_spilled: bool,
}

impl Engine {
    /// Starts an empty engine at epoch 0, which keeps all its state in memory.
    pub fn start(options: Options) -> Result<Self, DataflowError> {
        Ok(Self::open(options, None, Followers::default())?.0)
    }

    /// Starts the tuned plan from the disk's checkpoint. Also returns the `notes` that [`Self::seal`] stored in it.
    pub fn resume(options: Options, disk: Disk) -> Result<(Self, Vec<u8>), DataflowError> {
        Self::open(options, Some(disk), Followers::default())
    }

    pub(crate) fn open(
        options: Options,
        disk: Option<Disk>,
        followers: Followers,
    ) -> Result<(Self, Vec<u8>), DataflowError> {
        let (shard, notes) = Shard::open(options, disk)?;
        let (sealed, callers) = if notes.is_empty() { Default::default() } else { decode_notes(&notes)? };
        let Snapshot { epoch, now, horizon, .. } = sealed;
        let mut engine = Self {
            shard,
            followers,
            latest: Arc::new(sealed),
            on_progress: Box::new(drop),
            has_spilled: false,
        };
        engine.advance(epoch, vec![Command::Clock(now), Command::Horizon(horizon)])?;
        Ok((engine, callers))
    }

    /// Returns the snapshot of the latest epoch.
    pub fn latest(&self) -> &Arc<Snapshot> {
        &self.latest
    }

    /// Applies the commands together as `epoch`, and returns the new snapshot.
    pub fn advance(&mut self, epoch: u64, commands: Vec<Command>) -> Result<&Arc<Snapshot>, DataflowError> {
        let (mut input, mut last_steps) = (Input::default(), Vec::new());
        let mut currencies = Arc::clone(&self.latest.currencies);
        for command in commands {
            command.note_currencies(&mut currencies);
            match command {
                Command::Events(records) => input.events.push(records),
                Command::Apply(number, correction) => {
                    self.shard.corrections.insert(number, Arc::clone(&correction));
                    input.applied.push((number, correction));
                }
                Command::Revert(number) => {
                    input.reverted.push((number, self.shard.correction(number)?));
                    self.shard.corrections.remove(&number);
                }
                Command::Horizon(minute) => input.horizon = Some(minute),
                Command::Clock(now) => input.clock = Some(now),
                Command::Rules(from, rules) => input.rules.push((from, rules)),
                Command::Catalog(..) | Command::ExtraRules(..) | Command::Erase(_) => {
                    last_steps.push(command)
                }
            }
        }
        // A plan may process a step's corrections in any order, so drop those that are both applied and reverted in
        // this step.
        let fleeting: Vec<u64> = input
            .reverted
            .iter()
            .map(|(number, _)| *number)
            .filter(|number| input.applied.iter().any(|(other, _)| other == number))
            .collect();
        input.applied.retain(|(number, _)| !fleeting.contains(number));
        input.reverted.retain(|(number, _)| !fleeting.contains(number));

        let now = input.clock.unwrap_or(self.latest.now);
        let horizon = self.latest.horizon.max(input.horizon.unwrap_or(0));
        let applied: Vec<u64> = input.applied.iter().map(|(number, _)| *number).collect();
        let mut totals = self.latest.totals;
        totals.duplicates += input.events.iter().map(|records| records.len() as u64).sum::<u64>();
        let mut sum = self.run_steps(input, now)?;
        for command in last_steps {
            match command {
                Command::Catalog(patch, adjusting) => self.patch_catalog(patch, &adjusting, now, &mut sum)?,
                Command::ExtraRules(from, rules) => {
                    self.finish_step(Step::ExtraRules(from, rules), now, &mut sum, |done| done)?
                }
                Command::Erase(eraser) => self.erase(eraser, now, &mut sum)?,
                _ => {}
            }
        }
        let (changes, findings) = (sum.take_changes(&self.latest.counts), sum.findings);
        totals.conflicts += findings.conflicts;
        let mut conflicting_ids = findings.conflicting_ids;
        sort_worst_first(&mut conflicting_ids);
        // An id's conflict count only grows, so the overall worst ids are among the previous worst and this epoch's
        // worst.
        let mut worst_ids = conflicting_ids[..conflicting_ids.len().min(WORST_IDS)].to_vec();
        let earlier =
            self.latest.worst_ids.iter().filter(|(key, _)| conflicting_ids.iter().all(|(it, _)| it != key));
        worst_ids.extend(earlier.cloned());
        sort_worst_first(&mut worst_ids);
        worst_ids.truncate(WORST_IDS);
        let revived = findings.revived.into_iter().filter(|(number, _)| applied.contains(number));
        let mut revived: Vec<_> = revived.map(|(_, key)| key).collect();
        revived.sort_unstable();
        let mut unknown_voids = Vec::new();
        for (note, diff) in sum.diagnostics.into_iter().filter(|(_, diff)| *diff != 0) {
            match note {
                Diagnostic::Counted => {
                    totals.counted = totals.counted.strict_add_signed(diff);
                    totals.duplicates = totals.duplicates.strict_sub_signed(diff);
                }
                Diagnostic::Late => totals.late = totals.late.strict_add_signed(diff),
                Diagnostic::Unpriced => totals.unpriced = totals.unpriced.strict_add_signed(diff),
                Diagnostic::UnknownVoid { correction, key } if applied.contains(&correction) => {
                    unknown_voids.push(key)
                }
                Diagnostic::UnknownVoid { .. } => {}
            }
        }

        self.latest = Arc::new(Snapshot {
            epoch,
            now,
            horizon,
            counts: sum.latest.counts,
            catalog: self.shard.dataflow.catalog().clone(),
            policy: Arc::clone(self.shard.dataflow.policy()),
            currencies,
            changes,
            changes_are_sealed: sum.has_overflowed,
            minutes: sum.minutes.into_iter().collect(),
            leaders: sum.latest.leaders,
            totals,
            unknown_voids,
            revived,
            conflicting_ids,
            worst_ids,
        });
        Ok(&self.latest)
    }

    /// Runs an epoch's input through the dataflow. With a disk, a large epoch takes several steps, and the state is sealed
    /// between them whenever it fills its memory.
    fn run_steps(&mut self, input: Input, now: Minute) -> Result<Sum, DataflowError> {
        let mut sum = Sum::default();
        let Some(budget) = self.shard.budget() else {
            return self.step(Step::Input(input), now, &mut sum).map(|_| sum);
        };
        let inputs = split(input, budget.step_rows());
        let count = inputs.len() as f64;
        for (index, input) in inputs.enumerate() {
            if index > 0 {
                self.between_steps(index as f64 / count)?;
            }
            self.finish_step(Step::Input(input), now, &mut sum, |done| (index as f64 + done) / count)?;
        }
        Ok(sum)
    }

    /// Runs a step, and then the steps that continue it. `share` turns the share of it that is done into that of the epoch.
    fn finish_step(
        &mut self,
        step: Step,
        now: Minute,
        sum: &mut Sum,
        share: impl Fn(f64) -> f64,
    ) -> Result<(), DataflowError> {
        let mut unfinished = self.step(step, now, sum)?;
        let Some(Range { start, end }) = unfinished else { return Ok(()) };
        let end = end.min(f64::from(sum.latest.counts.last_minute().unwrap_or(0)) + 1.0);
        while let Some(rest) = unfinished {
            self.between_steps(share(
                ((rest.start - start.floor()) / (end - start.floor())).clamp(0.0, 1.0),
            ))?;
            unfinished = self.step(Step::Input(Input::default()), now, sum)?;
        }
        Ok(())
    }

    /// Moves the events and the adjustments of the patch's ads. `adjusting` has the corrections that have adjustments.
    fn patch_catalog(
        &mut self,
        patch: Catalog,
        adjusting: &[u64],
        now: Minute,
        sum: &mut Sum,
    ) -> Result<(), DataflowError> {
        let mut adjustments = Vec::new();
        for &number in adjusting {
            let rows = self.shard.correction(number)?;
            adjustments.extend(
                rows.adjustments
                    .iter()
                    .filter(|it| patch.find(it.dimensions[0].as_bytes()).is_some())
                    .cloned(),
            );
        }
        self.finish_step(Step::Catalog(patch, adjustments), now, sum, |done| done)
    }

    /// Seals all state, and rewrites the SSTables that hold erased values. The next checkpoint commits them.
    fn erase(&mut self, eraser: Eraser, now: Minute, sum: &mut Sum) -> Result<(), DataflowError> {
        if self.shard.shared().is_none() {
            return Ok(());
        }
        let await_seal = |engine: &mut Self| {
            while engine.await_seal()?.is_some() {
                env::sleep(Duration::from_millis(100));
            }
            Ok::<(), DataflowError>(())
        };
        await_seal(self).and_then(|()| self.spill()).and_then(|()| await_seal(self))?;
        self.step(Step::Erase(eraser), now, sum).map(drop)
    }

    /// Runs one step in every process, and returns the minutes that a change of the policy has yet to evaluate again.
    fn step(&mut self, step: Step, now: Minute, sum: &mut Sum) -> Result<Option<Range<f64>>, DataflowError> {
        let (own, mut others) =
            self.followers.broadcast(&LeaderRequest::Step(step.for_others(), now), || {
                self.shard.step(step, now, &mut self.on_progress)
            })?;
        others.minutes.extend(own.changes.minutes());
        others.findings.merge(self.shard.dataflow.findings().clone());
        let max_bytes = self.shard.budget().map_or(usize::MAX, |budget| budget.rows());
        sum.add(self.shard.dataflow.join(own, others.outputs), others.minutes, others.findings, max_bytes);
        let unfinished = others.unfinished.into_iter().chain(self.shard.dataflow.unfinished());
        Ok(unfinished.min_by(|a, b| a.start.total_cmp(&b.start)))
    }

    /// Reports progress, and seals the state if it is full. That writes no checkpoint, because the state is that of no
    /// epoch. While the disk refuses the seal, the state stays in memory: the epoch is logged, and must be finished.
    fn between_steps(&mut self, done: f64) -> Result<(), DataflowError> {
        (self.on_progress)(done);
        self.make_room_everywhere()?;
        if self.health().is_some_and(|health| health.is_full) && self.await_seal()?.is_none() {
            self.spill()?;
        }
        Ok(())
    }

    /// Starts a seal in the middle of an epoch.
    fn spill(&mut self) -> Result<(), DataflowError> {
        let (epoch, horizon) = (self.health().map_or(0, |it| it.checkpoint_epoch), self.latest.horizon);
        self.has_spilled = true;
        self.start_seal(epoch, RetentionBounds { horizon, rollups: [0; 3] }, Default::default())
    }

    /// Returns the snapshot that corrections, reverts or a patch of the catalog would produce, and leaves the state
    /// unchanged. They run through the dataflow and are then undone, so the preview comes from the same code as the result.
    pub(crate) fn preview(&mut self, commands: Vec<Command>) -> Result<Arc<Snapshot>, DataflowError> {
        let before = Arc::clone(&self.latest);
        let undo = |command: &Command| {
            Ok(match command {
                Command::Apply(number, _) => Command::Revert(*number),
                Command::Revert(number) => Command::Apply(*number, self.shard.correction(*number)?),
                Command::Catalog(patch, adjusting) => Command::Catalog(
                    before.catalog.patched(patch).patch_to(&before.catalog, true, 0).0,
                    adjusting.clone(),
                ),
                other => unreachable!("{other:?} cannot be undone"),
            })
        };
        let undo = commands.iter().map(undo).collect::<io::Result<_>>()?;
        let preview = Arc::clone(self.advance(before.epoch, commands)?);
        let catalog = self.advance(before.epoch, undo)?.catalog.clone();
        self.latest = Arc::new(Snapshot { catalog, ..Arc::unwrap_or_clone(before) });
        Ok(preview)
    }

    /// Returns a handle to the sealed state of all processes, if the engine has a disk.
    pub(crate) fn sealed_state(&self) -> Option<SealedState> {
        Some(SealedState { own: Arc::clone(self.shard.shared()?), cluster: self.followers.cluster() })
    }

    /// Returns the rows of a correction that is in force.
    pub(crate) fn correction(&self, number: u64) -> io::Result<Arc<Correction>> {
        self.shard.correction(number)
    }

    /// Returns the events that match `selection` as of the latest epoch, or `None` if there are over `max_events`.
    pub fn select(
        &mut self,
        selection: &Selection,
        max_events: usize,
    ) -> Result<Option<Vec<Records>>, DataflowError> {
        assert_eq!(self.followers.len(), 0, "a cluster's events are read through `Engine::events`");
        self.shard.dataflow.select(selection, max_events)
    }

    /// Returns the latest epoch's events, to scan on another thread. This copies the ids that are not yet frozen.
    pub(crate) fn events(&mut self) -> Result<ClusterEvents, DataflowError> {
        let (own, others) =
            self.followers.broadcast(&LeaderRequest::HoldEvents, || self.shard.dataflow.events())?;
        Ok(ClusterEvents(own, others.events))
    }

    /// Visits the records that were given to [`Self::seal`], up to the checkpoint that the engine started from.
    pub(crate) fn records(&self, visit: impl FnMut(&[u8], &[u8]) -> io::Result<()>) -> io::Result<()> {
        self.shard.records(visit)
    }

    /// Returns the memory and disk status of all processes together, or `None` if the engine has no disk.
    pub fn health(&self) -> Option<Health> {
        self.shard.health().map(|own| self.followers.health(own))
    }

    /// Frees the state that a finished checkpoint has written, after a short wait if the checkpoint lags behind ingest.
    /// With a disk, call this before each epoch.
    pub fn make_room(&mut self) -> Result<(), DataflowError> {
        self.shard.make_room(self.latest.now)
    }

    /// Frees sealed state in every process. Followers also do so at each step, so they need this call only when idle.
    pub(crate) fn make_room_everywhere(&mut self) -> Result<(), DataflowError> {
        let now = self.latest.now;
        self.followers.broadcast(&LeaderRequest::MakeRoom(now), || self.shard.make_room(now)).map(drop)
    }

    /// Starts to write the latest epoch as a checkpoint, and returns whether it did. It does not if there is no disk, if
    /// that epoch is a checkpoint already, or if the previous seal is not done.
    ///
    /// Each rollup is dropped before its minute in `rollups`. `own` gives the caller's bytes for the checkpoint, and the
    /// caller's records that have changed since the last one.
    pub fn seal(
        &mut self,
        rollups: [Minute; 3],
        own: impl FnOnce() -> (Vec<u8>, CallerRecords),
    ) -> Result<bool, DataflowError> {
        let Snapshot { epoch, horizon, .. } = *self.latest;
        if self.health().is_none_or(|health| health.is_sealing || health.checkpoint_epoch == epoch) {
            return Ok(false);
        }
        let (notes, records) = own();
        self.has_spilled = false;
        self.start_seal(
            epoch,
            RetentionBounds { horizon, rollups },
            (encode_notes(&self.latest, &notes), records),
        )?;
        Ok(true)
    }

    fn start_seal(
        &mut self,
        epoch: u64,
        kept: RetentionBounds,
        own: (Vec<u8>, CallerRecords),
    ) -> Result<(), DataflowError> {
        let stamp = Stamp { epoch, id: env::random()?, process: 0, processes: 1 + self.followers.len() };
        self.followers
            .broadcast(&LeaderRequest::Seal(stamp, kept), || self.shard.seal(stamp, kept, own))
            .map(drop)
    }

    /// Waits until the checkpoint that is being written is durable, or fails with what keeps it from being written.
    pub fn finish_sealing(&mut self) -> Result<(), DataflowError> {
        self.await_seal()?.map_or(Ok(()), |failure| Err(io::Error::other(failure).into()))
    }

    /// Waits until no seal is in progress, or until it fails. Returns the failure in that case.
    fn await_seal(&mut self) -> Result<Option<String>, DataflowError> {
        loop {
            self.make_room_everywhere()?;
            match self.health().filter(|health| health.is_sealing).map(|health| health.failure) {
                Some(None) => env::sleep(Duration::from_millis(2)),
                failure => return Ok(failure.flatten()),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use clicktally_dataflow::{Event, Id, Query, Rules};

    use super::*;
    use crate::env::MemoryBudget;

    /// Returns one click on the same ad by each of `users` in each of 20 minutes, `second` seconds into the minute.
    fn clicks(users: std::ops::Range<u32>, second: i64) -> Command {
        let mut records = Records::default();
        for (minute, user) in (0..20).flat_map(|minute| users.clone().map(move |user| (minute, user))) {
            let (id, user_id) = (format!("{minute}-{second}-{user}"), &format!("u{user}"));
            let click = Event::click(Id::Text(&id), "busy", (29_000_000 + minute) * 60_000 + second * 1000);
            records.push(&Event { user_id, ..click }).unwrap();
        }
        Command::Events(records)
    }

    #[test]
    fn late_clicks_for_busy_sealed_minutes_are_judged_within_the_budget() {
        let folder = tempfile::tempdir().unwrap();
        let disk = Disk::scratch(folder.path(), MemoryBudget(4 << 20)).unwrap();
        let mut engine = Engine::resume(Options::default(), disk).unwrap().0;
        engine.advance(1, vec![Command::Rules(0, Rules::ALL), clicks(0..1000, 30)]).unwrap();
        assert!(engine.health().unwrap().is_full);
        // The click at 25 s makes the user's click at 30 s a repeat. The click at 20 s does the same to the one at 25
        // s. The click at 35 s is itself a repeat.
        for (epoch, second, invalid) in [(2, 25, 20), (3, 20, 40), (4, 35, 60)] {
            assert!(engine.seal([0; 3], Default::default).unwrap());
            if epoch != 3 {
                engine.finish_sealing().unwrap();
            }
            let counts = &engine.advance(epoch, vec![clicks(7..8, second)]).unwrap().counts;
            let metrics = counts.table(&Query::default(), 1).unwrap().rows().next().unwrap().metrics;
            assert_eq!((metrics.clicks, metrics.invalid_clicks), (20_000 + invalid, invalid));
            assert!(!engine.health().unwrap().is_full);
            engine.finish_sealing().unwrap();
        }
    }
}

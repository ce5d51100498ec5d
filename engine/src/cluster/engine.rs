//! Commands in, one snapshot for each epoch out.

use std::io;
use std::sync::Arc;

use clicktally_dataflow::format::{decode, encode};
use clicktally_dataflow::{
    Correction, DataflowError, Diagnostic, Input, Minute, Options, Records, RetentionBounds, Rules, Selection,
};

use super::followers::{Followers, LeaderRequest};
use super::snapshot::{Snapshot, Totals, WORST_IDS, sort_worst_first};
use crate::format::{v1, v2};
use crate::lsm::{Disk, Health, Stamp};
use crate::shard::Shard;

/// Something that changes an answer.
#[derive(Debug, Clone)]
pub enum Command {
    /// Events, copies included.
    Events(Records),
    /// Applies a correction, under the number that the [`Ledger`](crate::Ledger) gave it.
    Apply(u64, Arc<Correction>),
    /// Reverts a correction that is in force.
    Revert(u64),
    /// Sets the current minute.
    Clock(Minute),
    /// Puts validity rules in force from a minute on.
    Rules(Minute, Rules),
    /// Forgets ids and freezes counts before a minute.
    Horizon(Minute),
}

/// A dataflow, and its latest snapshot.
pub struct Engine {
    shard: Shard,
    followers: Followers,
    latest: Arc<Snapshot>,
}

impl Engine {
    /// Starts with nothing, at epoch 0, and keeps everything in memory.
    pub fn start(options: Options) -> Result<Self, DataflowError> {
        Ok(Self::open(options, None, Followers::default())?.0)
    }

    /// Starts the tuned plan at the disk's checkpoint, and gives the notes that were [sealed](Self::seal) in it.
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
        let mut engine = Self { shard, followers, latest: Arc::new(sealed) };
        engine.advance(epoch, vec![Command::Clock(now), Command::Horizon(horizon)])?;
        Ok((engine, callers))
    }

    /// The latest snapshot.
    pub fn latest(&self) -> &Arc<Snapshot> {
        &self.latest
    }

    /// Carries out the commands together, as `epoch`.
    pub fn advance(&mut self, epoch: u64, commands: Vec<Command>) -> Result<&Arc<Snapshot>, DataflowError> {
        let mut input = Input::default();
        for command in commands {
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
            }
        }
        // A plan may take a step's corrections in any order, so none may both come and go in one.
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
        let (own, others) =
            self.followers.order(&LeaderRequest::Step(input.for_others(), now), || self.shard.step(input))?;
        let minutes = own.changes.minutes().union(&others.minutes).copied().collect();
        let output = self.shard.dataflow.join(own, others.outputs);
        let mut findings = others.findings;
        findings.merge(self.shard.dataflow.findings().clone());
        totals.conflicts += findings.conflicts;
        let mut conflicting_ids = findings.conflicting_ids;
        sort_worst_first(&mut conflicting_ids);
        // An id's count only grows, so the worst of all are among the worst before and the worst of this epoch.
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
        for (note, diff) in output.notes {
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
        let (counts, changes, leaders) = (output.counts, output.changes, output.leaders);
        self.latest = Arc::new(Snapshot {
            epoch,
            now,
            horizon,
            counts,
            changes,
            minutes,
            leaders,
            totals,
            unknown_voids,
            revived,
            conflicting_ids,
            worst_ids,
        });
        Ok(&self.latest)
    }

    /// What a correction would leave, without it leaving anything. It runs through the dataflow and is
    /// taken back, so the preview is exact by the same code.
    pub(crate) fn preview(
        &mut self,
        number: u64,
        correction: Arc<Correction>,
        replaced: Option<u64>,
    ) -> Result<Arc<Snapshot>, DataflowError> {
        let before = Arc::clone(&self.latest);
        let (mut commands, mut undo) =
            (vec![Command::Apply(number, correction)], vec![Command::Revert(number)]);
        if let Some(replaced) = replaced {
            commands.push(Command::Revert(replaced));
            undo.push(Command::Apply(replaced, self.shard.correction(replaced)?));
        }
        let preview = Arc::clone(self.advance(before.epoch, commands)?);
        self.advance(before.epoch, undo)?;
        self.latest = before;
        Ok(preview)
    }

    /// Returns the rows of a correction that is in force.
    pub(crate) fn correction(&self, number: u64) -> io::Result<Arc<Correction>> {
        self.shard.correction(number)
    }

    /// The latest epoch's events that are selected; `None` if they are over `max_events`.
    pub fn select(
        &mut self,
        selection: &Selection,
        max_events: usize,
    ) -> Result<Option<Vec<Records>>, DataflowError> {
        let order = LeaderRequest::Select(selection.clone(), max_events);
        let (own, others) =
            self.followers.order(&order, || self.shard.dataflow.select(selection, max_events))?;
        let all = own
            .zip(others.events)
            .map(|(own, others)| [own, others].into_iter().flatten().collect::<Vec<_>>());
        Ok(all.filter(|all| all.iter().map(Records::len).sum::<usize>() <= max_events))
    }

    /// How it stands with its memory and disk; `None` if it has no disk.
    pub fn health(&self) -> Option<Health> {
        self.shard.health().map(|own| self.followers.health(own))
    }

    /// Lets go of state that has been written, having waited a little if the writing lags. With a disk, call
    /// this before each epoch.
    pub fn make_room(&mut self) -> Result<(), DataflowError> {
        self.shard.make_room(self.latest.now)
    }

    /// The same in every process. The others need it only while no epoch comes.
    pub(crate) fn make_room_everywhere(&mut self) -> Result<(), DataflowError> {
        let now = self.latest.now;
        self.followers.order(&LeaderRequest::MakeRoom(now), || self.shard.make_room(now)).map(drop)
    }

    /// Starts to write the latest epoch as a checkpoint, with the caller's `notes`, and says so; unless it has
    /// no disk, is one already, or the one before is not done. Each rollup is given up before its minute in
    /// `rollups`.
    pub fn seal(
        &mut self,
        rollups: [Minute; 3],
        notes: impl FnOnce() -> Vec<u8>,
    ) -> Result<bool, DataflowError> {
        let Snapshot { epoch, horizon, .. } = *self.latest;
        if self.health().is_none_or(|health| health.is_sealing || health.checkpoint_epoch == epoch) {
            return Ok(false);
        }
        let notes = encode_notes(&self.latest, &notes());
        let id = getrandom::u64().map_err(io::Error::other)?;
        let (stamp, kept) = (
            Stamp { epoch, id, process: 0, processes: 1 + self.followers.len() },
            RetentionBounds { horizon, rollups },
        );
        self.followers
            .order(&LeaderRequest::Seal(stamp, kept), || self.shard.seal(stamp, kept, notes))
            .map(|_| true)
    }

    /// Waits until the checkpoint that is being written is durable, or fails with what keeps it from being.
    pub fn finish_sealing(&mut self) -> Result<(), DataflowError> {
        loop {
            self.make_room_everywhere()?;
            match self.health().filter(|health| health.is_sealing).map(|health| health.failure) {
                None => return Ok(()),
                Some(Some(failure)) => return Err(io::Error::other(failure).into()),
                Some(None) => std::thread::sleep(std::time::Duration::from_millis(1)),
            }
        }
    }
}

/// Encodes what a checkpoint keeps of a snapshot, followed by the caller's own bytes.
fn encode_notes(snapshot: &Snapshot, callers: &[u8]) -> Vec<u8> {
    let Snapshot { epoch, now, horizon, .. } = *snapshot;
    let Totals { counted, duplicates, late, unpriced, conflicts } = snapshot.totals;
    let notes = v1::Notes {
        epoch,
        now,
        horizon,
        totals: v1::Totals { counted, duplicates, late, unpriced },
        callers,
    };
    let worst_ids = snapshot.worst_ids.iter().map(|(key, count)| (key.into(), *count)).collect();
    encode(&(notes, v2::NotesAdditions { conflicts, worst_ids }))
}

fn decode_notes(bytes: &[u8]) -> io::Result<(Snapshot, Vec<u8>)> {
    let (v1::Notes { epoch, now, horizon, totals, callers }, v2::NotesAdditions { conflicts, worst_ids }) =
        decode(bytes)?;
    let v1::Totals { counted, duplicates, late, unpriced } = totals;
    let totals = Totals { counted, duplicates, late, unpriced, conflicts };
    let worst_ids = worst_ids.into_iter().map(|(key, count)| (key.into(), count)).collect();
    Ok((Snapshot { epoch, now, horizon, totals, worst_ids, ..Snapshot::default() }, callers.to_vec()))
}

#[cfg(test)]
mod tests {
    use clicktally_dataflow::{Event, Id, Query};

    use super::*;
    use crate::env::MemoryBudget;

    /// In each of 20 minutes, a click on one ad by each of these users, so many seconds in.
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
        // At 25 s a user makes their click at 30 s a repeat; at 20 s, the one at 25 s; at 35 s, is one.
        for (epoch, second, invalid) in [(2, 25, 20), (3, 20, 40), (4, 35, 60)] {
            assert!(engine.seal([0; 3], Vec::new).unwrap());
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

//! Commands in, one snapshot for each epoch out.

use std::sync::Arc;

use clicktally_dataflow::{
    Correction, Counts, Dataflow, Input, Key, Leaders, Minute, Note, Options, Query, Records, Rules, Stopped,
};

/// Something that changes an answer.
#[derive(Debug, Clone)]
pub enum Command {
    /// Events, copies included.
    Events(Records),
    /// Applies a correction, under the number that the [`Ledger`](crate::Ledger) gave it.
    Apply(u64, Arc<Correction>),
    /// Reverts a correction.
    Revert(u64, Arc<Correction>),
    /// Sets the current minute.
    Clock(Minute),
    /// Puts validity rules in force from a minute on.
    Rules(Minute, Rules),
}

/// What became of the events so far. Corrections change only `unpriced`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Totals {
    /// Distinct events.
    pub counted: u64,
    /// Further copies of them.
    pub duplicates: u64,
    /// Distinct events that arrived after their minute had settled.
    pub late: u64,
    /// Events that cost nothing because they have a price and no pricing.
    pub unpriced: u64,
}

/// Everything as of one epoch. It never changes, and any thread may read it.
#[derive(Clone, Default)]
pub struct Snapshot {
    /// The epoch.
    pub epoch: u64,
    /// The current minute.
    pub now: Minute,
    /// All counts.
    pub counts: Counts,
    /// What this epoch changed in them.
    pub changes: Counts,
    /// The list of each of the engine's rankings.
    pub leaders: Vec<Leaders>,
    /// What became of the events so far.
    pub totals: Totals,
    /// The ids that this epoch's corrections voided without any such event being known.
    pub unknown_voids: Vec<Key>,
}

/// A dataflow, and its latest snapshot.
pub struct Engine {
    dataflow: Dataflow,
    latest: Arc<Snapshot>,
}

impl Engine {
    /// Starts with nothing, at epoch 0.
    pub fn start(options: Options) -> Result<Self, Stopped> {
        let leaders = vec![Leaders::new(); options.rankings.len()];
        Ok(Self {
            dataflow: Dataflow::start(options)?,
            latest: Arc::new(Snapshot { leaders, ..Snapshot::default() }),
        })
    }

    /// The latest snapshot.
    pub fn latest(&self) -> &Arc<Snapshot> {
        &self.latest
    }

    /// Carries out the commands together, as `epoch`.
    pub fn advance(&mut self, epoch: u64, commands: Vec<Command>) -> Result<&Arc<Snapshot>, Stopped> {
        let mut input = Input::default();
        for command in commands {
            match command {
                Command::Events(records) => input.events.push(records),
                Command::Apply(number, correction) => input.applied.push((number, correction)),
                Command::Revert(number, correction) => input.reverted.push((number, correction)),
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
        let applied: Vec<u64> = input.applied.iter().map(|(number, _)| *number).collect();
        let mut totals = self.latest.totals;
        totals.duplicates += input.events.iter().map(|records| records.len() as u64).sum::<u64>();
        let output = self.dataflow.step(input)?;
        let mut unknown_voids = Vec::new();
        for (note, diff) in output.notes {
            match note {
                Note::Counted => {
                    totals.counted = totals.counted.strict_add_signed(diff);
                    totals.duplicates = totals.duplicates.strict_sub_signed(diff);
                }
                Note::Late => totals.late = totals.late.strict_add_signed(diff),
                Note::Unpriced => totals.unpriced = totals.unpriced.strict_add_signed(diff),
                Note::UnknownVoid { correction, key } if applied.contains(&correction) => {
                    unknown_voids.push(key)
                }
                Note::UnknownVoid { .. } => {}
            }
        }
        let (counts, changes, leaders) = (output.counts, output.changes, output.leaders);
        self.latest = Arc::new(Snapshot { epoch, now, counts, changes, leaders, totals, unknown_voids });
        Ok(&self.latest)
    }

    /// What a correction would leave, without it leaving anything. It runs through the dataflow and is
    /// taken back, so the preview is exact by the same code.
    pub(crate) fn preview(
        &mut self,
        number: u64,
        correction: Arc<Correction>,
    ) -> Result<Arc<Snapshot>, Stopped> {
        let before = Arc::clone(&self.latest);
        let preview =
            Arc::clone(self.advance(before.epoch, vec![Command::Apply(number, Arc::clone(&correction))])?);
        self.advance(before.epoch, vec![Command::Revert(number, correction)])?;
        self.latest = before;
        Ok(preview)
    }

    /// The latest epoch's clicks that `query` selects, to count their users; `None` if over `max_clicks`.
    pub fn clicks(&mut self, query: &Query, max_clicks: usize) -> Result<Option<Vec<Records>>, Stopped> {
        self.dataflow.clicks(query, max_clicks)
    }

    /// Moves the operator state of the chosen minutes to the store. No answer changes.
    pub fn evict(&mut self, chosen: impl Fn(Minute) -> bool + Send + Sync + 'static) -> Result<(), Stopped> {
        self.dataflow.evict(chosen)
    }
}

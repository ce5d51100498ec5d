//! What readers can see. It all changes under one lock, so it is all of one epoch.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use clicktally_dataflow::{Action, Correction, DeadLetter, Minute, Rejection, Schedule, Warnings, minute_of};
use parking_lot::RwLock;
use serde::Serialize;

use super::changed_minutes::ChangedMinutes;
use super::counters::CountersByHour;
use super::history::{History, Published};
use super::registry::{CorrectionRegistry, Fingerprint};
use crate::billing::ClosedDay;
use crate::cluster::{Engine, Snapshot, conflict_warning};
use crate::format::{Batch, CampaignBudget, Entry, FileMark, Item, Offsets, Times};

const MAX_INCARNATIONS: usize = 1000;

pub(super) type SharedState = Arc<RwLock<ServiceState>>;

/// Everything that the log adds up to. A checkpoint holds it.
#[derive(Default)]
pub struct ServiceState {
    /// The counts, now and of late.
    pub history: History,
    /// How many rows were rejected, for each reason.
    pub rejected: BTreeMap<Rejection, u64>,
    /// What each source has sent.
    pub sources: BTreeMap<String, SourceTotals>,
    /// What has been doubtful in the rows of each source.
    pub warnings: BTreeMap<String, SourceWarnings>,
    /// The latest dead letters, oldest first.
    pub dead_letters: VecDeque<ListedReject>,
    /// Every correction, in the order they were applied.
    pub corrections: Vec<ListedCorrection>,
    /// The file of each correction that came from the watched folder, by the correction's id.
    pub(super) watched: BTreeMap<String, String>,
    /// The watched files that have been taken, by their hash.
    pub files: HashMap<[u8; 32], FileMark>,
    /// The validity rules of each minute.
    pub schedule: Schedule,
    /// How far each topic has been read, by its name as a source.
    pub offsets: BTreeMap<String, Offsets>,
    /// When each minute last changed.
    pub changed_minutes: ChangedMinutes,
    /// The days that are closed, by their date.
    pub days: BTreeMap<String, ClosedDay>,
    /// The budgets, by their campaign.
    pub budgets: BTreeMap<String, CampaignBudget>,
    pub(super) seams: CountersByHour,
    /// The first start's random number, which every backup and rebuild of the folder has too; 0 before that.
    pub origin: u64,
    /// The latest starts: each one's first epoch, and its random number.
    pub(super) incarnations: VecDeque<(u64, u64)>,
    /// Those of the latest epoch.
    pub(super) arrival_ms: i64,
    pub(super) times: Times,
}

/// What one source has sent.
#[derive(Debug, Clone, Copy, Default)]
pub struct SourceTotals {
    /// Rows, rejected ones included.
    pub received: u64,
    /// Rejected rows.
    pub rejected: u64,
    /// When the last came, in Unix milliseconds.
    pub arrival_ms: i64,
}

/// What has been doubtful in the rows of one source.
#[derive(Debug, Clone, Default)]
pub struct SourceWarnings {
    /// One warning for each kind and column.
    pub warnings: Warnings,
    /// When the last case came, in Unix milliseconds.
    pub arrival_ms: i64,
}

/// A dead letter, and how it came.
#[derive(Debug, Clone)]
pub struct ListedReject {
    /// The row.
    pub letter: DeadLetter,
    /// Its source.
    pub source: String,
    /// Its file, if it had one.
    pub file: Option<String>,
    /// Its partition, if it came from Kafka.
    pub partition: Option<i32>,
    /// Its epoch.
    pub epoch: u64,
    /// When it came, in Unix milliseconds.
    pub arrival_ms: i64,
}

/// A correction that was applied.
#[derive(Debug, Clone)]
pub struct ListedCorrection {
    /// Its id.
    pub id: String,
    /// Its epoch.
    pub epoch: u64,
    /// When it came, in Unix milliseconds.
    pub arrival_ms: i64,
    /// The epoch that reverted it.
    pub reverted_epoch: Option<u64>,
    /// What it holds.
    pub contents: Contents,
    pub(super) rows: Fingerprint,
    /// The earliest minute whose events reverting it would change, as far as was known when it applied.
    pub(super) reaches: Option<Minute>,
}

/// How many rows of each sort a correction has. A replacement is one assert.
#[derive(Debug, Clone, Copy, Default, Serialize)]
pub struct Contents {
    pub(super) voids: usize,
    pub(super) asserts: usize,
    pub(super) scores: usize,
    /// The number of adjustment rows.
    pub adjustments: usize,
    pub(super) blocks: usize,
}

impl Contents {
    pub(super) fn rows(&self) -> usize {
        self.voids + self.asserts + self.scores + self.adjustments + self.blocks
    }

    pub(super) fn names_ids(&self) -> bool {
        self.voids + self.asserts + self.scores > 0
    }

    pub fn has_blocks(&self) -> bool {
        self.blocks > 0
    }
}

impl From<&Correction> for Contents {
    fn from(correction: &Correction) -> Self {
        let mut contents = Self {
            adjustments: correction.adjustments.len(),
            blocks: correction.blocks.len(),
            ..Self::default()
        };
        for (_, action) in &correction.actions {
            match action {
                Action::Void => contents.voids += 1,
                Action::Assert(_) => contents.asserts += 1,
                Action::Score(_) => contents.scores += 1,
            }
        }
        contents
    }
}

impl ServiceState {
    /// Tells an epoch from one of the same number that another copy of the folder went on to; 0 if that is not known.
    pub fn life_of(&self, epoch: u64) -> u64 {
        self.incarnations
            .iter()
            .rfind(|(first, _)| *first <= epoch)
            .map_or(0, |(_, incarnation)| *incarnation)
    }

    /// The ledger that has had these corrections.
    pub(super) fn registry(&self, engine: &Engine) -> std::io::Result<CorrectionRegistry> {
        let mut registry = CorrectionRegistry::default();
        for listed in &self.corrections {
            let adjusts = listed.reverted_epoch.is_none() && listed.contents.adjustments > 0;
            let rows = adjusts.then(|| engine.correction(registry.next_number())).transpose()?;
            registry.enter(&listed.id, listed.rows, rows.as_ref().map_or(&[], |rows| &rows.adjustments));
            if listed.reverted_epoch.is_some() {
                registry.revert(&listed.id);
            }
        }
        Ok(registry)
    }

    /// Counts an epoch's warnings under its source. Each is logged only the first time that the source has it.
    fn enter_warnings(&mut self, entry: &Entry, snapshot: &Snapshot) {
        let conflicts = snapshot.totals.conflicts - self.history.latest().snapshot.totals.conflicts;
        let mut warnings = conflict_warning(conflicts, &snapshot.conflicting_ids);
        warnings.extend(snapshot.correction_warnings().iter());
        for item in &entry.items {
            if let Item::Warnings { warnings: logged, .. } = item {
                warnings.extend(logged.iter());
            }
        }
        let Some(source) = entry.source().filter(|_| !warnings.is_empty()) else { return };
        let known = self.warnings.entry(source.to_owned()).or_default();
        for warning in warnings.iter() {
            if !known.warnings.iter().any(|it| it.kind == warning.kind && it.column == warning.column) {
                tracing::warn!(source, "{warning}");
            }
        }
        known.warnings.extend(warnings.iter());
        known.arrival_ms = entry.arrival_ms;
    }

    /// Enters an epoch whose batches `accepted` so many events each, and which closed or restated `days`.
    /// Returns what was the latest.
    pub(super) fn enter(
        &mut self,
        entry: Entry,
        accepted: Vec<u64>,
        snapshot: Arc<Snapshot>,
        days: Vec<ClosedDay>,
    ) -> Published {
        self.seams.enter(
            &entry,
            &accepted,
            snapshot.totals.counted.saturating_sub(self.history.latest().snapshot.totals.counted),
        );
        self.days.extend(days.into_iter().map(|closed| (closed.day.date.clone(), closed)));
        self.enter_warnings(&entry, &snapshot);
        let cause = entry.cause();
        let Entry { epoch, arrival_ms, times, items } = entry;
        (self.arrival_ms, self.times) = (arrival_ms, times);
        self.changed_minutes.enter(epoch, &snapshot.minutes);
        let (mut accepted, mut items) = (accepted.into_iter(), items.into_iter().peekable());
        while let Some(item) = items.next() {
            match item {
                Item::Batch(Batch { source, rejected, dead_letters, .. }) => {
                    let totals = self.sources.entry(source.clone()).or_default();
                    totals.rejected += rejected.values().sum::<u64>();
                    let received = rejected.values().copied().chain(accepted.next()).sum::<u64>();
                    totals.received += received;
                    totals.arrival_ms = if received > 0 { arrival_ms } else { totals.arrival_ms };
                    rejected
                        .into_iter()
                        .for_each(|(reason, rows)| *self.rejected.entry(reason).or_default() += rows);
                    let (file, partition) = match items.peek() {
                        Some(Item::File(mark)) => (Some(&mark.name), None),
                        Some(Item::Offsets { offsets, .. }) => (None, offsets.next.keys().next().copied()),
                        _ => (None, None),
                    };
                    let keep = |letter| ListedReject {
                        letter,
                        source: source.clone(),
                        file: file.cloned(),
                        partition,
                        epoch,
                        arrival_ms,
                    };
                    self.dead_letters.extend(dead_letters.into_iter().map(keep));
                    self.dead_letters
                        .drain(..self.dead_letters.len().saturating_sub(Batch::MAX_DEAD_LETTERS));
                }
                Item::Watched { id, file } => _ = self.watched.insert(id, file),
                Item::Correct { id, correction } => {
                    if let Some(Item::File(mark)) = items.peek() {
                        self.watched.insert(id.clone(), mark.name.clone());
                    }
                    // Only an adjustment changes a minute behind the horizon.
                    let changed = snapshot.minutes.iter().copied().find(|&minute| minute >= snapshot.horizon);
                    self.corrections.push(ListedCorrection {
                        id,
                        epoch,
                        arrival_ms,
                        reverted_epoch: None,
                        contents: (&*correction).into(),
                        rows: (&*correction).into(),
                        // A block may be lifted at any time. What it did behind the horizon then stays.
                        reaches: [reach(&correction), changed]
                            .into_iter()
                            .flatten()
                            .min()
                            .filter(|_| !correction.actions.is_empty()),
                    });
                }
                Item::Revert { id } => {
                    self.corrections
                        .iter_mut()
                        .filter(|listed| listed.id == id)
                        .for_each(|it| it.reverted_epoch = Some(epoch));
                }
                Item::Rules { from, rules } => self.schedule.set(from, rules),
                Item::File(mark) => drop(self.files.insert(mark.hash, mark)),
                Item::Offsets { source, offsets } => self.offsets.entry(source).or_default().add(offsets),
                Item::Incarnation(incarnation) => {
                    self.origin = if self.incarnations.is_empty() { incarnation } else { self.origin };
                    self.incarnations.push_back((epoch, incarnation));
                    self.incarnations.drain(..self.incarnations.len().saturating_sub(MAX_INCARNATIONS));
                }
                Item::Budget { campaign_id, limits: Some(limits) } => {
                    drop(self.budgets.insert(campaign_id, limits))
                }
                Item::Budget { campaign_id, limits: None } => drop(self.budgets.remove(&campaign_id)),
                Item::Horizon(_) | Item::Refused { .. } | Item::Warnings { .. } | Item::Close { .. } => {}
            }
        }
        self.history.push(Published { snapshot, times }, cause)
    }
}

/// The earliest minute that a correction asserts an event in, or that one of its blocks ends in.
pub(super) fn reach(correction: &Correction) -> Option<Minute> {
    let asserts = correction.actions.iter().filter_map(|(_, action)| match action {
        Action::Assert(version) => Some(version.record().minute()),
        Action::Void | Action::Score(_) => None,
    });
    let blocks = correction.blocks.iter().map(|block| minute_of(block.to_ms.saturating_sub(1)));
    asserts.chain(blocks).min()
}

//! The state that a service publishes to readers. One lock covers all of it, so a reader sees exactly one epoch.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use clicktally_dataflow::{
    Action, Correction, DeadLetter, ErasedValue, Eraser, Minute, Rejection, Schedule, Warnings, minute_of,
};
use parking_lot::RwLock;
use serde::Serialize;

use super::changed_minutes::ChangedMinutes;
use super::counters::CountersByHour;
use super::history::{History, Published};
use super::registry::{CorrectionRegistry, Fingerprint};
use crate::billing::{ClosedDay, Ledger};
use crate::cluster::{Engine, Snapshot, conflict_warning};
use crate::format::{
    Batch, CampaignBudget, Entry, FileMark, Item, Offsets, Times, erase_letter, erase_sender,
};

const MAX_INCARNATIONS: usize = 1000;

pub(super) type SharedState = Arc<RwLock<ServiceState>>;

/// The state that results from applying the whole log. Each checkpoint stores it.
#[derive(Default)]
pub struct ServiceState {
    /// The counts of the latest epoch and of recent ones.
    pub history: History,
    /// How many rows were rejected, for each reason.
    pub rejected: BTreeMap<Rejection, u64>,
    /// The row totals of each source, by its name.
    pub sources: BTreeMap<String, SourceTotals>,
    /// The warnings about the rows of each source, by its name.
    pub warnings: BTreeMap<String, SourceWarnings>,
    /// The latest dead letters, oldest first.
    pub dead_letters: VecDeque<ListedReject>,
    /// Every correction, in the order they were applied.
    pub corrections: Vec<ListedCorrection>,
    /// The file of each correction that came from the watched folder, by the correction's id.
    pub(super) watched: BTreeMap<String, String>,
    /// The watched files that have been read, by their hash.
    pub files: HashMap<[u8; 32], FileMark>,
    /// The validity rules of each minute.
    pub schedule: Schedule,
    /// How far each Kafka topic has been read, by its source name.
    pub offsets: BTreeMap<String, Offsets>,
    /// The last epoch that changed each minute's counts.
    pub changed_minutes: ChangedMinutes,
    /// The closed billing days, by date.
    pub days: BTreeMap<String, ClosedDay>,
    /// The campaign budgets, by campaign id.
    pub budgets: BTreeMap<String, CampaignBudget>,
    /// The epoch that set each budget, by campaign id. A budget from before version 3 has none.
    pub budget_epochs: BTreeMap<String, u64>,
    /// The currency of each budget that names one, by campaign id.
    pub budget_currencies: BTreeMap<String, String>,
    /// The epoch that last changed the catalog, or 0 if none has.
    pub catalog_epoch: u64,
    /// The invoices.
    pub ledger: Ledger,
    /// Every erasure, oldest first.
    pub erasures: Vec<Erasure>,
    /// The name of the token that made an epoch's change, by epoch.
    pub authors: BTreeMap<u64, String>,
    /// The ingest counters of each hour and source.
    pub(super) seams: CountersByHour,
    /// The incarnation of the folder's first start, or 0 until that is logged. Backups and rebuilds of the folder keep
    /// this number, so it identifies their common history.
    pub origin: u64,
    /// The first epoch and the incarnation (a random number) of each recent start, oldest first.
    pub(super) incarnations: VecDeque<(u64, u64)>,
    /// When the latest epoch was logged, in Unix milliseconds.
    pub(super) arrival_ms: i64,
    /// The clock and watermarks of the latest epoch.
    pub(super) times: Times,
    /// The entries of the long lists that have changed since the last checkpoint.
    pub(super) unsealed: BTreeSet<ListKey>,
}

/// An entry of one of the lists that are stored in SSTables.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ListKey {
    Correction(usize),
    Watched(String),
    File([u8; 32]),
    Invoice(usize),
    Erasure(usize),
    Author(u64),
}

/// An erasure of some people's values.
#[derive(Debug, Clone)]
pub struct Erasure {
    /// The epoch that started the erasure.
    pub epoch: u64,
    /// When the erasure was logged, in Unix milliseconds.
    pub arrival_ms: i64,
    /// What is kept of each value that was not erased before.
    pub values: Vec<ErasedValue>,
    /// The number of archived copies whose id or dimensions still hold a value, or `None` until the erasure has ended.
    pub remaining: Option<u64>,
}

/// The totals of the rows that one source has sent.
#[derive(Debug, Clone, Copy, Default)]
pub struct SourceTotals {
    /// The number of rows received, including rejected ones.
    pub received: u64,
    /// The number of rows that were rejected as dead letters.
    pub rejected: u64,
    /// When the latest row arrived, in Unix milliseconds.
    pub arrival_ms: i64,
}

/// The warnings about the rows of one source.
#[derive(Debug, Clone, Default)]
pub struct SourceWarnings {
    /// One warning for each kind and column.
    pub warnings: Warnings,
    /// When the latest warning occurred, in Unix milliseconds.
    pub arrival_ms: i64,
}

/// A dead letter, with where and when it arrived.
#[derive(Debug, Clone)]
pub struct ListedReject {
    /// The rejected row and the reason for rejecting it.
    pub letter: DeadLetter,
    /// The name of the source that sent the row.
    pub source: String,
    /// The watched file that held the row, or the [sender](Batch::sender) of its batch.
    pub sender: Option<String>,
    /// The row's partition, if it came from Kafka.
    pub partition: Option<i32>,
    /// The epoch that logged the row.
    pub epoch: u64,
    /// When the row arrived, in Unix milliseconds.
    pub arrival_ms: i64,
}

/// A correction that was applied, and that may have been reverted since.
#[derive(Debug, Clone)]
pub struct ListedCorrection {
    /// The id that the caller gave, or else a hash of the correction's rows.
    pub id: String,
    /// The epoch that applied the correction.
    pub epoch: u64,
    /// When the correction was logged, in Unix milliseconds.
    pub arrival_ms: i64,
    /// The epoch that reverted the correction, or `None` while it is in force.
    pub reverted_epoch: Option<u64>,
    /// How many rows of each kind the correction has.
    pub contents: Contents,
    pub(super) rows: Fingerprint,
    /// The earliest minute whose events a revert would change, as far as was known when the correction was applied.
    pub(super) reaches: Option<Minute>,
}

/// How many rows of each kind a correction has. Replacing an event counts as one assert.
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

    /// Returns whether any row refers to an event by its id.
    pub(super) fn names_ids(&self) -> bool {
        self.voids + self.asserts + self.scores > 0
    }

    /// Returns whether the correction has at least one block row.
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
    /// Returns the incarnation that logged `epoch`, or 0 if it is unknown. Two copies of a data folder that diverge use
    /// the same epoch numbers, and the incarnation tells their epochs apart.
    pub fn incarnation_of(&self, epoch: u64) -> u64 {
        self.incarnations
            .iter()
            .rfind(|(first, _)| *first <= epoch)
            .map_or(0, |(_, incarnation)| *incarnation)
    }

    /// Rebuilds the correction registry from the list of corrections.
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

    /// Adds an epoch's warnings to those of its source. Only a source's first warning of each kind and column is
    /// written to the server's diagnostic log.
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

    /// Records an epoch, and returns the epoch that it replaces as the latest. `accepted` has the number of events
    /// accepted from each batch, and `days` has the days that the epoch closed or restated.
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
                Item::Batch(Batch { source, rejected, dead_letters, sender, .. }) => {
                    let totals = self.sources.entry(source.clone()).or_default();
                    totals.rejected += rejected.values().sum::<u64>();
                    let received = rejected.values().copied().chain(accepted.next()).sum::<u64>();
                    totals.received += received;
                    totals.arrival_ms = if received > 0 { arrival_ms } else { totals.arrival_ms };
                    rejected
                        .into_iter()
                        .for_each(|(reason, rows)| *self.rejected.entry(reason).or_default() += rows);
                    let (sender, partition) = match items.peek() {
                        Some(Item::File(mark)) => (Some(&mark.name), None),
                        Some(Item::Offsets { offsets, .. }) => (None, offsets.next.keys().next().copied()),
                        _ => (sender.as_ref(), None),
                    };
                    let keep = |letter| ListedReject {
                        letter,
                        source: source.clone(),
                        sender: sender.cloned(),
                        partition,
                        epoch,
                        arrival_ms,
                    };
                    self.dead_letters.extend(dead_letters.into_iter().map(keep));
                    self.dead_letters
                        .drain(..self.dead_letters.len().saturating_sub(Batch::MAX_DEAD_LETTERS));
                }
                Item::Watched { id, file } => self.set_watched(id, file),
                Item::Correct { id, correction } => {
                    if let Some(Item::File(mark)) = items.peek() {
                        self.set_watched(id.clone(), mark.name.clone());
                    }
                    // Only an adjustment changes a minute behind the horizon.
                    let changed = snapshot.minutes.iter().copied().find(|&minute| minute >= snapshot.horizon);
                    self.unsealed.insert(ListKey::Correction(self.corrections.len()));
                    self.corrections.push(ListedCorrection {
                        id,
                        epoch,
                        arrival_ms,
                        reverted_epoch: None,
                        contents: (&*correction).into(),
                        rows: (&*correction).into(),
                        // Blocks do not restrict a revert: a block may be lifted at any time, and its effects behind
                        // the horizon then stay.
                        reaches: [reach(&correction), changed]
                            .into_iter()
                            .flatten()
                            .min()
                            .filter(|_| !correction.actions.is_empty()),
                    });
                }
                Item::Revert { id } => {
                    if let Some(number) = self.corrections.iter().rposition(|listed| listed.id == id) {
                        self.corrections[number].reverted_epoch = Some(epoch);
                        self.unsealed.insert(ListKey::Correction(number));
                    }
                }
                Item::Rules { from, rules } => self.schedule.set(from, rules),
                Item::ExtraRules { from, rules } => self.schedule.set_extra(from, rules),
                Item::File(mark) => {
                    self.unsealed.insert(ListKey::File(mark.hash));
                    self.files.insert(mark.hash, mark);
                }
                Item::Offsets { source, offsets } => self.offsets.entry(source).or_default().add(offsets),
                Item::Incarnation(incarnation) => {
                    self.origin = if self.incarnations.is_empty() { incarnation } else { self.origin };
                    self.incarnations.push_back((epoch, incarnation));
                    self.incarnations.drain(..self.incarnations.len().saturating_sub(MAX_INCARNATIONS));
                }
                Item::Budget { campaign_id, limits: Some(limits) } => {
                    self.budget_currencies.remove(&campaign_id);
                    self.budget_epochs.insert(campaign_id.clone(), epoch);
                    self.budgets.insert(campaign_id, limits);
                }
                Item::Budget { campaign_id, limits: None } => {
                    self.budget_currencies.remove(&campaign_id);
                    self.budget_epochs.remove(&campaign_id);
                    self.budgets.remove(&campaign_id);
                }
                Item::BudgetCurrency { campaign_id, currency } => {
                    _ = self.budget_currencies.insert(campaign_id, currency)
                }
                Item::Catalog(_) => self.catalog_epoch = epoch,
                Item::Invoice(..) => {
                    _ = self.unsealed.insert(ListKey::Invoice(self.ledger.invoices.len() - 1))
                }
                Item::Erase(values) => {
                    self.start_erasure(Erasure { epoch, arrival_ms, values, remaining: None })
                }
                Item::Erased { epoch, remaining } => {
                    if let Some(index) = self.erasures.iter().rposition(|it| it.epoch == epoch) {
                        self.erasures[index].remaining.get_or_insert(remaining);
                        self.unsealed.insert(ListKey::Erasure(index));
                    }
                }
                Item::By(name) => {
                    self.unsealed.insert(ListKey::Author(epoch));
                    self.authors.insert(epoch, name);
                }
                Item::Horizon(_) | Item::Refused { .. } | Item::Warnings { .. } | Item::Close { .. } => {}
            }
        }
        self.history.push(Published { snapshot, times }, cause)
    }

    /// Lists an erasure, and takes its values out of the dead letters and the warnings.
    fn start_erasure(&mut self, erasure: Erasure) {
        let eraser = Eraser::from(erasure.values.clone());
        for ListedReject { letter, sender, .. } in &mut self.dead_letters {
            erase_letter(&eraser, letter);
            erase_sender(&eraser, sender);
        }
        let of_sources = self.warnings.values_mut().map(|it| &mut it.warnings);
        let warnings = of_sources.chain(self.days.values_mut().map(|closed| &mut closed.day.doubts));
        warnings.for_each(|warnings| _ = warnings.drop_examples(|example| eraser.is_in(example)));
        self.unsealed.insert(ListKey::Erasure(self.erasures.len()));
        self.erasures.push(erasure);
    }

    /// Returns the erasures that have not ended, oldest first. They end in the order in which they started.
    pub(super) fn pending_erasures(&self) -> &[Erasure] {
        &self.erasures[self.erasures.partition_point(|it| it.remaining.is_some())..]
    }

    fn set_watched(&mut self, id: String, file: String) {
        self.unsealed.insert(ListKey::Watched(id.clone()));
        self.watched.insert(id, file);
    }
}

/// Returns the earliest minute in which a correction asserts an event or one of its blocks ends.
pub(super) fn reach(correction: &Correction) -> Option<Minute> {
    let asserts = correction.actions.iter().filter_map(|(_, action)| match action {
        Action::Assert(version) => Some(version.record().minute()),
        Action::Void | Action::Score(_) => None,
    });
    let blocks = correction.blocks.iter().map(|block| minute_of(block.to_ms.saturating_sub(1)));
    asserts.chain(blocks).min()
}

//! The ordered list of corrections. It makes applying and reverting them idempotent, and detects when the same rows are
//! sent again under another id.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use clicktally_dataflow::format::encode;
use clicktally_dataflow::{
    Action, Adjustment, Catalog, Correction, Dimension, Eraser, FullEvent, Minute, OwnedRecord, Pairs,
    minute_of,
};

use crate::cluster::Command;
use crate::format::{Entry as LogEntry, Item, erased, v1};

/// The most that all adjustments together may move `clicks`, so that no sum of them overflows.
const MAX_ADJUSTED_CLICKS: u128 = 1_000_000_000_000_000_000;

const COUNTRY: usize = Dimension::Country as usize;

/// Returns the id of a correction that was given none: a hash of its rows.
pub fn correction_id(correction: &Correction) -> String {
    Fingerprint::from(correction).id()
}

/// The hash that identifies a correction's rows, with the sum of the absolute click counts of its adjustments.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Fingerprint {
    pub(crate) digest: [u8; 32],
    pub(crate) adjusted_clicks: u128,
}

impl Fingerprint {
    /// Returns the default id of the correction: the first 32 hex digits of its digest.
    pub(crate) fn id(&self) -> String {
        blake3::Hash::from(self.digest).to_hex()[..32].to_owned()
    }
}

impl From<&Correction> for Fingerprint {
    /// Hashes the version-1 encoding, which never changes. With a different hash, a resent correction would apply
    /// twice.
    fn from(correction: &Correction) -> Self {
        let clicks =
            correction.adjustments.iter().map(|adjustment| u128::from(adjustment.clicks.unsigned_abs()));
        let digest = blake3::hash(&encode(&v1::Correction::from(correction))).into();
        Self { digest, adjusted_clicks: clicks.sum() }
    }
}

/// Returns the correction with the country `GB` written as `UK`. Format version 1 did not normalize `UK`, so a resent
/// file may have been applied in this form. Returns `None` if no row has that country.
fn with_uk(correction: &Correction) -> Option<Correction> {
    let asserts_gb = |action: &Action| matches!(action, Action::Assert(it) if it.record().event().dimensions[COUNTRY] == "GB");
    let adjusts_gb = correction.adjustments.iter().any(|it| it.dimensions[COUNTRY] == "GB");
    if !adjusts_gb && !correction.actions.iter().any(|(_, action)| asserts_gb(action)) {
        return None;
    }
    let mut correction = correction.clone();
    for adjustment in correction.adjustments.iter_mut().filter(|it| it.dimensions[COUNTRY] == "GB") {
        adjustment.dimensions[COUNTRY] = "UK".into();
    }
    correction.adjustments.sort();
    for (_, action) in &mut correction.actions {
        if let Action::Assert(record) = action {
            let mut event = record.record().full();
            if event.dimensions[COUNTRY] == "GB" {
                event.event.dimensions[COUNTRY] = "UK";
                *record = OwnedRecord::from_full(&event).expect("the event was packed before");
            }
        }
    }
    Some(correction)
}

/// Returns the correction without its extra dimensions and kept fields, or `None` if it has none. A resent file may have
/// been applied in this form, before those columns were read.
fn without_extras(correction: &Correction) -> Option<Correction> {
    let has_more = |(_, action): &(_, Action)| matches!(action, Action::Assert(it) if it.record().full() != FullEvent::from(it.record().event()));
    if !correction.actions.iter().any(has_more)
        && correction.adjustments.iter().all(|it| it.extras().is_empty())
    {
        return None;
    }
    let mut correction = correction.clone();
    correction.adjustments =
        correction.adjustments.into_iter().map(|it| it.with_extras(Pairs::default())).collect();
    correction.adjustments.sort();
    for (_, action) in &mut correction.actions {
        if let Action::Assert(record) = action {
            *record = OwnedRecord::new(&record.record().event()).expect("the event was packed before");
        }
    }
    Some(correction)
}

/// Hashes one adjustment row, treating the countries `UK` and `GB` as equal.
fn adjustment_hash(adjustment: &Adjustment) -> u64 {
    let mut adjustment = adjustment.clone();
    if adjustment.dimensions[COUNTRY] == "UK" {
        adjustment.dimensions[COUNTRY] = "GB".into();
    }
    let hash = blake3::hash(&encode(&v1::Adjustment::from(&adjustment)));
    u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash has 32 bytes"))
}

/// The status of a correction id.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum CorrectionStatus {
    /// The id is unused.
    New,
    /// The correction is in force.
    Applied,
    /// The correction was reverted. Its id cannot be used again.
    Reverted,
}

/// How a requested correction relates to the earlier ones.
#[derive(Debug)]
pub(crate) struct Verdict {
    /// The id that the caller gave, or else the id of a correction with the same rows, or else a hash of the rows.
    pub(crate) id: String,
    pub(crate) standing: CorrectionStatus,
    /// The other corrections in force that have the same rows.
    pub(crate) same_as: Vec<String>,
    /// The other corrections in force that share an adjustment row with this one.
    pub(crate) shares_with: Vec<String>,
}

/// Why a correction cannot be applied or reverted.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// The id belongs to a correction with different rows.
    #[error("correction {0:?} exists with other rows; give this one another id")]
    Conflict(String),
    /// The adjustments in force would be large enough to overflow a count.
    #[error("the adjustments in force would move over 10^18 clicks in all; revert some first")]
    TooLarge,
    /// The request would change events behind the horizon, which are frozen.
    #[error(
        "the correction reaches {reaches}, and events before {horizon} are frozen by the horizon; correct their counts with an adjustment"
    )]
    Expired {
        /// The earliest time that the correction affects.
        reaches: jiff::Timestamp,
        /// The horizon, before which events cannot change.
        horizon: jiff::Timestamp,
    },
    /// The request would adjust counts that retention has deleted.
    #[error(
        "an adjustment is for {reaches}, and retention keeps counts by the minute only from {kept}; enter it under a later time"
    )]
    Deleted {
        /// The earliest time that the correction adjusts.
        reaches: jiff::Timestamp,
        /// The first minute whose counts are still kept.
        kept: jiff::Timestamp,
    },
    /// The correction to replace has already been reverted or replaced.
    #[error("correction {0:?} has been reverted or replaced; name the one in force, or leave replaces out")]
    NotInForce(String),
    /// The replacement has been applied before, so it cannot replace another correction.
    #[error(
        "these rows have been applied before as {id:?}; to replace {replaced:?} with them, give a new id"
    )]
    UsedReplacement {
        /// The id that the rows were applied under.
        id: String,
        /// The correction that stays in force.
        replaced: String,
    },
    /// A watched file would apply an adjustment a second time.
    #[error(
        "{file} shares an adjustment row with correction {id}, which came from the watched file {other_file}, so that row would apply twice; \
         drop only the new rows as a file of their own, or revert that correction and touch this file"
    )]
    SharedAdjustment {
        /// The name of the refused file.
        file: String,
        /// The id of the correction in force that has the same adjustment row.
        id: String,
        /// The watched file that correction `id` came from.
        other_file: String,
    },
}

/// A logged correction or revert that cannot be carried out. The cause is a bug, or a log that mixes two histories.
#[derive(Debug, thiserror::Error)]
#[error(
    "epoch {epoch} of the log cannot be applied: correction {id:?} {why}; restore a backup, and please report this"
)]
pub struct Inconsistent {
    epoch: u64,
    id: String,
    why: String,
}

/// Every correction ever applied. A correction's number is its index in the list.
#[derive(Debug, Default)]
pub struct CorrectionRegistry {
    entries: Vec<Entry>,
    numbers: HashMap<String, u64>,
    /// The digest and number of each correction in force.
    digests: BTreeSet<([u8; 32], u64)>,
    /// The hash of each adjustment row in force, with the number of its correction.
    adjustments: BTreeSet<(u64, u64)>,
    /// The sum of the absolute click counts of all adjustments in force.
    adjusted_clicks: u128,
}

#[derive(Debug)]
struct Entry {
    id: String,
    rows: Fingerprint,
    is_in_force: bool,
    /// The hashes of the correction's adjustment rows. A revert empties the list.
    adjustments: Vec<u64>,
    /// The earliest minute that the correction adjusts.
    adjusts_from: Option<Minute>,
}

impl CorrectionRegistry {
    /// Checks whether a correction may be applied, with `replaces` reverted in the same epoch. Changes nothing.
    pub(crate) fn check(
        &self,
        id: Option<&str>,
        correction: &Correction,
        replaces: Option<&str>,
        eraser: &Eraser,
    ) -> Result<Verdict, Refusal> {
        let own = Fingerprint::from(correction);
        let (plain, of) =
            (without_extras(correction), |rows: Option<&Correction>| rows.map_or(own, Fingerprint::from));
        let uk = of(with_uk(plain.as_ref().unwrap_or(correction)).as_ref());
        let spellings = [own, of(plain.as_ref()), uk, of(erased(eraser, correction).as_ref())];
        let same = spellings.iter().flat_map(|it| self.digests.range((it.digest, 0)..=(it.digest, u64::MAX)));
        let same = self.ids(same.map(|(_, number)| *number));
        let id = id.map(str::to_owned).unwrap_or_else(|| {
            let hashed = spellings.map(|it| it.id());
            let in_force = same.iter().min_by_key(|id| (Some(id.as_str()) != replaces, !hashed.contains(id)));
            in_force.or(hashed.iter().find(|id| self.numbers.contains_key(*id))).unwrap_or(&hashed[0]).clone()
        });
        let standing = self.judge(&id, &spellings)?;
        match (standing, replaces.map(|replaced| (replaced.to_owned(), self.standing_of(replaced)))) {
            (CorrectionStatus::New, Some((replaced, CorrectionStatus::Reverted))) => {
                return Err(Refusal::NotInForce(replaced));
            }
            (
                CorrectionStatus::Applied | CorrectionStatus::Reverted,
                Some((replaced, CorrectionStatus::Applied)),
            ) if replaced != id => {
                return Err(Refusal::UsedReplacement { id, replaced });
            }
            _ => {}
        }
        let hashes = correction.adjustments.iter().map(adjustment_hash);
        let sharing = hashes.flat_map(|hash| self.adjustments.range((hash, 0)..=(hash, u64::MAX)));
        let others = |mut ids: Vec<String>| {
            ids.retain(|other| *other != id && Some(other.as_str()) != replaces);
            ids
        };
        let (same_as, shares_with) = (others(same), others(self.ids(sharing.map(|(_, number)| *number))));
        Ok(Verdict { id, standing, same_as, shares_with })
    }

    /// Registers a correction and returns the command that applies it, or `None` if it is already registered.
    pub fn apply(&mut self, id: &str, correction: Arc<Correction>) -> Result<Option<Command>, Refusal> {
        let rows = Fingerprint::from(&*correction);
        let is_new = self.judge(id, &[rows])? == CorrectionStatus::New;
        Ok(is_new.then(|| Command::Apply(self.enter(id, rows, &correction.adjustments), correction)))
    }

    /// Returns the command that applies a patch of the catalog. Register the epoch's corrections and reverts first.
    pub fn patch_catalog(&self, patch: Catalog) -> Command {
        let adjusting = (0..).zip(&self.entries).filter(|(_, entry)| !entry.adjustments.is_empty());
        Command::Catalog(patch, adjusting.map(|(number, _)| number).collect())
    }

    /// Registers a logged epoch's corrections and reverts, and returns all of its commands except the events.
    ///
    /// Only valid requests are logged, so one that cannot be applied is an error. Skipping it would change a bill.
    pub(super) fn commands(&mut self, entry: &LogEntry) -> Result<Vec<Command>, Inconsistent> {
        let mut commands = Vec::new();
        for item in &entry.items {
            let fail = |id: &str, why: &dyn std::fmt::Display| Inconsistent {
                epoch: entry.epoch,
                id: id.to_owned(),
                why: why.to_string(),
            };
            commands.push(match item {
                Item::Correct { id, correction } => {
                    let applied = self
                        .apply(id, Arc::clone(correction))
                        .map_err(|why| fail(id, &format!("is refused ({why})")))?;
                    applied.ok_or_else(|| fail(id, &"was applied before"))?
                }
                Item::Revert { id } => self.revert(id).ok_or_else(|| fail(id, &"is not in force"))?,
                Item::Rules { from, rules } => Command::Rules(*from, *rules),
                Item::ExtraRules { from, rules } => Command::ExtraRules(*from, rules.clone()),
                Item::Horizon(minute) => Command::Horizon(*minute),
                Item::Catalog(patch) => self.patch_catalog(patch.clone()),
                Item::Erase(values) if !values.is_empty() => Command::Erase(values.clone().into()),
                _ => continue,
            });
        }
        commands.push(Command::Clock(minute_of(entry.times.clock_ms)));
        Ok(commands)
    }

    /// Appends a correction as in force, without any checks, and returns its number.
    pub(crate) fn enter(&mut self, id: &str, rows: Fingerprint, adjustments: &[Adjustment]) -> u64 {
        let (number, adjusts_from) = (self.next_number(), adjustments.iter().map(|it| it.minute).min());
        let adjustments: Vec<_> = adjustments.iter().map(adjustment_hash).collect();
        self.adjusted_clicks += rows.adjusted_clicks;
        self.digests.insert((rows.digest, number));
        self.adjustments.extend(adjustments.iter().map(|&hash| (hash, number)));
        self.numbers.insert(id.to_owned(), number);
        self.entries.push(Entry { id: id.to_owned(), rows, is_in_force: true, adjustments, adjusts_from });
        number
    }

    /// Marks a correction as reverted and returns the command that reverts it, or `None` if it is not in force.
    pub fn revert(&mut self, id: &str) -> Option<Command> {
        let number = self.number(id)?;
        let entry = Some(&mut self.entries[number as usize]).filter(|entry| entry.is_in_force)?;
        entry.is_in_force = false;
        self.adjusted_clicks -= entry.rows.adjusted_clicks;
        self.digests.remove(&(entry.rows.digest, number));
        std::mem::take(&mut entry.adjustments)
            .into_iter()
            .for_each(|hash| _ = self.adjustments.remove(&(hash, number)));
        Some(Command::Revert(number))
    }

    /// Returns the status of the correction with this id.
    pub(crate) fn standing_of(&self, id: &str) -> CorrectionStatus {
        self.entry(id).map_or(CorrectionStatus::New, |entry| {
            if entry.is_in_force { CorrectionStatus::Applied } else { CorrectionStatus::Reverted }
        })
    }

    /// Returns the earliest minute that the correction with this id adjusts.
    pub(crate) fn adjusts_from(&self, id: &str) -> Option<Minute> {
        self.entry(id)?.adjusts_from
    }

    pub(crate) fn number(&self, id: &str) -> Option<u64> {
        self.numbers.get(id).copied()
    }

    pub(crate) fn next_number(&self) -> u64 {
        self.entries.len() as u64
    }

    /// Returns the status of `id`. Fails if the id belongs to rows that match none of `spellings`, or if it is new and
    /// its adjustments would exceed the limit.
    fn judge(&self, id: &str, spellings: &[Fingerprint]) -> Result<CorrectionStatus, Refusal> {
        match self.entry(id) {
            Some(entry) if spellings.iter().all(|it| it.digest != entry.rows.digest) => {
                Err(Refusal::Conflict(id.to_owned()))
            }
            None if self.adjusted_clicks + spellings[0].adjusted_clicks > MAX_ADJUSTED_CLICKS => {
                Err(Refusal::TooLarge)
            }
            _ => Ok(self.standing_of(id)),
        }
    }

    fn entry(&self, id: &str) -> Option<&Entry> {
        self.entries.get(self.number(id)? as usize)
    }

    /// Returns the ids of the corrections with these numbers, each once and oldest first.
    fn ids(&self, numbers: impl Iterator<Item = u64>) -> Vec<String> {
        BTreeSet::from_iter(numbers)
            .into_iter()
            .map(|number| self.entries[number as usize].id.clone())
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use clicktally_dataflow::Money;

    use super::*;

    #[test]
    fn a_logged_correction_that_cannot_apply_stops_the_replay() {
        let mut registry = CorrectionRegistry::default();
        let mut replay = |item| {
            let entry = LogEntry { epoch: 7, arrival_ms: 0, times: Default::default(), items: vec![item] };
            registry.commands(&entry).map(|commands| commands.len()).map_err(|error| error.why)
        };
        let correct = |clicks| Item::Correct { id: "a".into(), correction: adjusting(clicks) };
        assert_eq!(replay(correct(1)), Ok(2));
        assert_eq!(replay(correct(1)), Err("was applied before".into()));
        assert!(replay(correct(2)).unwrap_err().starts_with("is refused"));
        assert_eq!(replay(Item::Revert { id: "b".into() }), Err("is not in force".into()));
    }

    fn adjusting(clicks: i64) -> Arc<Correction> {
        let adjustment =
            Adjustment { minute: 1, dimensions: Default::default(), clicks, cost: Money::default() };
        Arc::new(Correction { adjustments: vec![adjustment], ..Correction::default() })
    }

    fn standing(
        registry: &CorrectionRegistry,
        id: &str,
        correction: &Correction,
    ) -> Result<CorrectionStatus, Refusal> {
        registry.check(Some(id), correction, None, &Default::default()).map(|verdict| verdict.standing)
    }

    /// The expected id is the one that the first release gave to this row.
    #[test]
    fn the_id_of_an_unnamed_correction_is_pinned() {
        let dimensions = ["shoes", "", "acme", "", "", ""].map(String::from);
        let adjustment = Adjustment {
            minute: 29_666_666,
            dimensions,
            clicks: -40,
            cost: Money::from_nanos(-10_000_000_000),
        };
        assert_eq!(
            correction_id(&Correction { adjustments: vec![adjustment], ..Correction::default() }),
            "8eb39c5262d32622f70ce88cea06204f"
        );
    }

    #[test]
    fn a_correction_that_version_1_applied_with_uk_is_known_with_gb() {
        let [uk, gb] = ["UK", "GB"].map(|country| {
            let mut correction = (*adjusting(-3)).clone();
            correction.adjustments[0].dimensions[COUNTRY] = country.into();
            correction
        });
        let (mut registry, id) = (CorrectionRegistry::default(), correction_id(&uk));
        registry.apply(&id, Arc::new(uk)).unwrap();
        let verdict = registry.check(None, &gb, None, &Default::default()).unwrap();
        assert_eq!((verdict.id, verdict.standing), (id, CorrectionStatus::Applied));
    }

    #[test]
    fn an_id_applies_once_and_stays_used() {
        let mut registry = CorrectionRegistry::default();
        assert!(matches!(registry.apply("x", adjusting(1)), Ok(Some(Command::Apply(0, _)))));
        assert!(matches!(registry.apply("x", adjusting(1)), Ok(None)));
        assert_eq!(standing(&registry, "x", &adjusting(2)), Err(Refusal::Conflict("x".into())));
        assert!(matches!(registry.revert("x"), Some(Command::Revert(0))));
        assert!(registry.revert("x").is_none());
        assert_eq!(standing(&registry, "x", &adjusting(1)), Ok(CorrectionStatus::Reverted));
    }

    #[test]
    fn adjustments_cannot_overflow_a_count() {
        let mut registry = CorrectionRegistry::default();
        registry.apply("x", adjusting(1_000_000_000_000_000_000)).unwrap();
        assert_eq!(standing(&registry, "y", &adjusting(-1)), Err(Refusal::TooLarge));
        registry.revert("x");
        assert_eq!(standing(&registry, "y", &adjusting(-1)), Ok(CorrectionStatus::New));
    }
}

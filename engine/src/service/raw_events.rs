//! The raw records and the corrections as of one epoch: in the log as far back as that goes, and before that in
//! the archive.

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clicktally_dataflow::{Correction, DAY, Minute, Records, Schedule};
use parking_lot::RwLockReadGuard;

use super::api::Service;
use super::audit_error::AuditError;
use super::history::Published;
use crate::env::ArchiveError;
use crate::format::{Arrival, Entry, Item};
use crate::wal;

/// A correction that is in force.
pub struct InForce {
    pub id: String,
    pub epoch: u64,
    pub rows: Arc<Correction>,
}

/// All that an epoch's counts were made from. Its methods block. The log is not truncated while it is held.
pub struct RawEventReader<'a> {
    /// The epoch.
    pub at: Published,
    pub schedule: Schedule,
    /// For temporary files.
    pub folder: &'a Path,
    pub max_bytes: usize,
    pub service: &'a Service,
    /// Each with its first and last epoch up to `at`, and its hours.
    segments: Vec<(Range<u64>, PathBuf, Arc<BTreeSet<Minute>>)>,
    /// The last epoch that is read from the archive.
    archived: u64,
    _pin: RwLockReadGuard<'a, ()>,
}

impl Service {
    /// That of the latest epoch.
    pub fn raw_events(&self) -> Result<RawEventReader<'_>, AuditError> {
        let at = self.state().history.latest().clone();
        self.raw_events_at(at)
    }

    pub fn raw_events_at(&self, at: Published) -> Result<RawEventReader<'_>, AuditError> {
        let (raw, end) = (&self.raw, at.snapshot.epoch + 1);
        let pin = raw.pin.read();
        let (all, mut segments) = (wal::segments(&raw.folder.join("log"))?, Vec::new());
        raw.hours.lock().retain(|first, _| all.first().is_some_and(|(oldest, _)| first >= oldest));
        for (index, (first, path)) in all.iter().enumerate().filter(|(_, (first, _))| *first < end) {
            let next = all.get(index + 1).map(|(next, _)| *next).filter(|next| *next <= end);
            let (epochs, known) = (*first..next.unwrap_or(end), raw.hours.lock().get(first).cloned());
            let hours = known.map_or_else(|| hours_of(&epochs, path), Ok)?;
            raw.hours.lock().extend(next.map(|_| (*first, Arc::clone(&hours))));
            segments.push((epochs, path.clone(), hours));
        }
        let (archived, schedule) =
            (segments.first().map_or(end, |(epochs, ..)| epochs.start) - 1, self.state().schedule.clone());
        Ok(RawEventReader {
            at,
            schedule,
            folder: &raw.folder,
            max_bytes: raw.max_bytes,
            service: self,
            segments,
            archived,
            _pin: pin,
        })
    }

    /// Has the next start discard the sealed state, and make it anew from the archive and the log.
    pub fn start_over(&self) -> Result<(), AuditError> {
        self.raw_events()?.check_retention(&(0..1))?;
        Ok(crate::env::write_whole(&self.raw.folder.join(super::recovery::START_OVER), &[]).map(drop)?)
    }
}

fn hours_of(epochs: &Range<u64>, path: &Path) -> Result<Arc<BTreeSet<Minute>>, AuditError> {
    let (mut hours, mut last) = (BTreeSet::new(), None);
    wal::visit::<AuditError>(epochs, path, |entry| {
        let all = entry
            .batches()
            .flat_map(|batch| &batch.events)
            .flat_map(Records::iter)
            .map(|it| it.minute() / 60 * 60);
        hours.extend(all.filter(|hour| last.replace(*hour) != Some(*hour)));
        Ok(())
    })?;
    Ok(Arc::new(hours))
}

impl RawEventReader<'_> {
    /// Visits every copy whose time is in `minutes`.
    pub fn scan(
        &self,
        minutes: &Range<Minute>,
        mut visit: impl FnMut(Arrival<'_>) -> io::Result<()>,
    ) -> Result<(), AuditError> {
        if minutes.is_empty() {
            return Ok(());
        }
        if self.archived > 0 {
            self.service.raw.archive.scan::<AuditError>(minutes, self.archived, |copy| Ok(visit(copy)?))?;
        }
        let hours = minutes.start / 60 * 60..minutes.end;
        for (epochs, path, _) in
            self.segments.iter().filter(|(.., has)| has.range(hours.clone()).next().is_some())
        {
            wal::visit::<AuditError>(epochs, path, |entry| {
                Ok(entry
                    .arrivals()
                    .filter(|it| minutes.contains(&it.record.minute()))
                    .try_for_each(&mut visit)?)
            })?;
        }
        Ok(())
    }

    /// Visits every copy in `minutes`, and those in the rest of `around` that may share an id with one.
    pub fn copies(
        &self,
        minutes: &Range<Minute>,
        around: Range<Minute>,
        mut visit: impl FnMut(Arrival<'_>) -> io::Result<()>,
    ) -> Result<(), AuditError> {
        let (mut seen, hasher) =
            (vec![0u8; (self.max_bytes / 8).max(1 << 16)], hashbrown::DefaultHashBuilder::default());
        let bit = |copy: &Arrival<'_>, bytes: usize| {
            let hash = hasher.hash_one(copy.record.key());
            ((hash >> 3) as usize % bytes, 1 << (hash & 7))
        };
        self.scan(minutes, |copy| {
            let (byte, mask) = bit(&copy, seen.len());
            seen[byte] |= mask;
            visit(copy)
        })?;
        [around.start..minutes.start, minutes.end..around.end].iter().try_for_each(|minutes| {
            self.scan(minutes, |copy| {
                let (byte, mask) = bit(&copy, seen.len());
                if seen[byte] & mask == 0 { Ok(()) } else { visit(copy) }
            })
        })
    }

    /// The part of `minutes` in each day of UTC that has a record or a count.
    pub fn days(&self, minutes: &Range<Minute>) -> Result<Vec<Range<Minute>>, AuditError> {
        self.check_retention(minutes)?;
        let mut days: BTreeSet<_> = self.hours(minutes)?.into_iter().map(|hour| hour / DAY).collect();
        days.extend(
            self.service.state().changed_minutes.since(0, minutes.clone()).map(|minute| minute / DAY),
        );
        Ok(days
            .into_iter()
            .map(|day| (day * DAY).max(minutes.start)..((day + 1) * DAY).min(minutes.end))
            .filter(|it| !it.is_empty())
            .collect())
    }

    /// Whether there may be a record before a minute.
    pub fn has_before(&self, minute: Minute) -> Result<bool, AuditError> {
        Ok(!self.hours(&(0..minute))?.is_empty())
    }

    /// Those in force, oldest first.
    pub fn corrections(&self) -> Result<Vec<InForce>, AuditError> {
        let (epoch, state) = (self.at.snapshot.epoch, self.service.state());
        let listed = state
            .corrections
            .iter()
            .filter(|it| it.epoch <= epoch && it.reverted_epoch.is_none_or(|it| it > epoch));
        let (wanted, mut found): (BTreeSet<_>, _) = (listed.map(|it| it.epoch).collect(), Vec::new());
        drop(state);
        let mut take = |entry: Entry| {
            for item in entry.items.into_iter().filter(|_| wanted.contains(&entry.epoch)) {
                if let Item::Correct { id, correction } = item {
                    found.push(InForce { id, epoch: entry.epoch, rows: correction });
                }
            }
        };
        let archived: BTreeSet<_> = wanted.range(..=self.archived).copied().collect();
        if !archived.is_empty() {
            self.service.raw.archive.pick(&archived, &mut take)?;
        }
        for (epochs, path, _) in
            self.segments.iter().filter(|(epochs, ..)| wanted.range(epochs.clone()).next().is_some())
        {
            wal::visit::<AuditError>(epochs, path, |entry| {
                take(entry);
                Ok(())
            })?;
        }
        if found.len() == wanted.len() {
            Ok(found)
        } else {
            Err(ArchiveError::Incomplete("a correction that is in force".into()).into())
        }
    }

    pub fn check_retention(&self, minutes: &Range<Minute>) -> Result<(), AuditError> {
        // Only what is behind the horizon is ever deleted.
        let from =
            if minutes.start < self.at.snapshot.horizon { self.service.raw.archive.kept_from()? } else { 0 };
        if minutes.start < from {
            Err(AuditError::Forgotten {
                what: "retention has left raw events",
                from: clicktally_dataflow::minute_start(from),
            })
        } else {
            Ok(())
        }
    }

    fn hours(&self, minutes: &Range<Minute>) -> Result<BTreeSet<Minute>, AuditError> {
        let mut hours =
            if self.archived > 0 { self.service.raw.archive.hours(minutes)? } else { BTreeSet::new() };
        hours.extend(
            self.segments
                .iter()
                .flat_map(|(.., hours)| hours.range(minutes.start / 60 * 60..minutes.end.max(minutes.start))),
        );
        Ok(hours)
    }
}

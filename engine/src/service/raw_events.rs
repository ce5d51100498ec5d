//! Reads the raw events and the corrections as of one epoch. They come from the log as far back as it goes, and from
//! the archive before that.

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clicktally_dataflow::{Block, Correction, DAY, Eraser, Minute, Records, Schedule};
use parking_lot::RwLockReadGuard;

use super::api::Service;
use super::audit_error::AuditError;
use super::history::Published;
use super::state::ListedCorrection;
use crate::env::{self, ArchiveError, Cancellation, fs};
use crate::format::{Arrival, Entry, Item, erased};
use crate::wal;

/// The approximate memory of one thread that scans, which holds a decoded row group.
const SCAN_BYTES: usize = 32 << 20;

/// A correction that is in force at the reader's epoch.
pub struct InForce {
    /// The id that the correction was applied under.
    pub id: String,
    /// The epoch that applied the correction.
    pub epoch: u64,
    /// The correction's rows, as they were logged.
    pub rows: Arc<Correction>,
}

/// A reader of all the inputs that an epoch's counts were computed from. Its methods block on I/O. While it exists, the
/// archiver neither truncates the log nor deletes or compacts archive files.
pub struct RawEventReader<'a> {
    /// The epoch as of which the reader reads.
    pub at: Published,
    /// The validity rules of each minute, as of when the reader was created.
    pub schedule: Schedule,
    /// The data folder, where callers may put temporary files.
    pub folder: &'a Path,
    /// The memory budget for a report that is built from this reader.
    pub max_bytes: usize,
    /// The service that the reader belongs to.
    pub service: &'a Service,
    /// The log segments to read, each with its epochs up to `at`, its path, and the hours that it has events in.
    segments: Vec<(Range<u64>, PathBuf, Arc<BTreeSet<Minute>>)>,
    /// The last epoch that is read from the archive.
    archived: u64,
    /// The values whose erasure has not ended, which the reader replaces as it reads.
    eraser: Eraser,
    _pin: RwLockReadGuard<'a, ()>,
}

impl Service {
    /// Returns a reader of the raw events as of the latest epoch.
    pub fn raw_events(&self) -> Result<RawEventReader<'_>, AuditError> {
        let at = self.state().history.latest().clone();
        self.raw_events_at(at)
    }

    /// Returns a reader of the raw events as of the epoch `at`.
    pub fn raw_events_at(&self, at: Published) -> Result<RawEventReader<'_>, AuditError> {
        let (raw, end) = (&self.raw, at.snapshot.epoch + 1);
        env::block_on(|| !raw.pin.is_locked_exclusive());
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
        let eraser =
            Vec::from_iter(self.state().pending_erasures().iter().flat_map(|it| it.values.clone())).into();
        Ok(RawEventReader {
            eraser,
            at,
            schedule,
            folder: &raw.folder,
            max_bytes: self.audit_bytes(),
            service: self,
            segments,
            archived,
            _pin: pin,
        })
    }

    /// Returns the memory budget for one report.
    pub(super) fn audit_bytes(&self) -> usize {
        self.raw.budget.beside(self.storage().state.usage.loaded_filter_bytes).audit()
    }

    /// Makes the next start discard the checkpoints and rebuild the state from the archive and the log. Fails if
    /// retention has deleted raw events.
    pub fn start_over(&self) -> Result<(), AuditError> {
        self.raw_events()?.check_retention(&(0..1))?;
        // The marker is empty, so only its name has to be synced.
        fs::File::open(&self.raw.folder.join(super::recovery::START_OVER), fs::Mode::Update)?;
        Ok(fs::sync_folder(&self.raw.folder)?)
    }
}

/// Returns the first minute of each hour in which these epochs of a log segment have events.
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
    /// Visits every logged copy of an event, duplicates included, whose timestamp is in `minutes`.
    pub fn scan(
        &self,
        minutes: &Range<Minute>,
        visit: impl FnMut(Arrival<'_>) -> io::Result<()>,
    ) -> Result<(), AuditError> {
        self.scan_share(minutes, (0, 1), visit)
    }

    /// Works like [`Self::scan`] on all cores, or on as many as the memory allows. `visit` gets the copies in batches, with
    /// the epoch of each.
    pub fn scan_in_parallel(
        &self,
        minutes: &Range<Minute>,
        visit: impl Fn(&Records, &[u64]) -> io::Result<()> + Sync,
    ) -> Result<(), AuditError> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let (shares, cancellation) = ((self.max_bytes / SCAN_BYTES).clamp(1, cores), Cancellation::current());
        let scan = |share| {
            let (mut records, mut epochs) = (Records::default(), Vec::new());
            self.scan_share(minutes, (share, shares), |copy| {
                records.push_record(copy.record);
                epochs.push(copy.epoch);
                if epochs.len() < 4096 {
                    Ok(())
                } else {
                    visit(&std::mem::take(&mut records), &std::mem::take(&mut epochs))
                }
            })?;
            Ok::<_, AuditError>(visit(&records, &epochs)?)
        };
        std::thread::scope(|scope| {
            let (scan, cancellation) = (&scan, &cancellation);
            let others = Vec::from_iter(
                (1..shares).map(|share| scope.spawn(move || cancellation.run(|| scan(share)))),
            );
            scan(0)?;
            others
                .into_iter()
                .try_for_each(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    }

    /// Works like [`Self::scan`] on one of `shares` parts of the files.
    fn scan_share(
        &self,
        minutes: &Range<Minute>,
        (share, shares): (usize, usize),
        mut visit: impl FnMut(Arrival<'_>) -> io::Result<()>,
    ) -> Result<(), AuditError> {
        if minutes.is_empty() {
            return Ok(());
        }
        let cancellation = Cancellation::current();
        let mut visit = |copy: Arrival<'_>| {
            let erased = self.eraser.record(copy.record);
            cancellation.check()?;
            visit(Arrival { record: erased.as_ref().map_or(copy.record, |it| it.record()), ..copy })
        };
        if self.archived > 0 {
            self.service
                .raw
                .archive
                .scan::<AuditError>(minutes, self.archived, (share, shares), |copy| Ok(visit(copy)?))?;
        }
        let hours = minutes.start / 60 * 60..minutes.end;
        let segments = self.segments.iter().filter(|(.., has)| has.range(hours.clone()).next().is_some());
        for (epochs, path, _) in segments.skip(share).step_by(shares) {
            wal::visit::<AuditError>(epochs, path, |entry| {
                Ok(entry
                    .arrivals()
                    .filter(|it| minutes.contains(&it.record.minute()))
                    .try_for_each(&mut visit)?)
            })?;
        }
        Ok(())
    }

    /// Visits every copy in `minutes`, and then the copies in the rest of `around` that may share an id with one of
    /// them. Ids are matched by a hashed bitmap, so some unrelated copies are visited too.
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

    /// Splits `minutes` into UTC days, and returns the parts whose day has a raw event or a count.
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

    /// Returns whether there may be a raw event before `minute`. The check is only precise to the hour.
    pub fn has_before(&self, minute: Minute) -> Result<bool, AuditError> {
        Ok(!self.hours(&(0..minute))?.is_empty())
    }

    /// Returns the corrections that are in force at the reader's epoch, oldest first.
    pub fn corrections(&self) -> Result<Vec<InForce>, AuditError> {
        self.corrections_where(|_| true)
    }

    /// Works like [`Self::corrections`], and reads only those whose id `is_wanted`.
    pub fn corrections_where(&self, is_wanted: impl Fn(&str) -> bool) -> Result<Vec<InForce>, AuditError> {
        self.read_corrections(|it| {
            is_wanted(&it.id) && it.reverted_epoch.is_none_or(|epoch| epoch > self.at.snapshot.epoch)
        })
    }

    /// Returns the blocks of all corrections, reverted ones too.
    pub(super) fn blocks(&self) -> Result<Vec<Block>, AuditError> {
        Ok(self
            .read_corrections(|it| it.contents.has_blocks())?
            .iter()
            .flat_map(|it| it.rows.blocks.clone())
            .collect())
    }

    fn read_corrections(
        &self,
        is_wanted: impl Fn(&ListedCorrection) -> bool,
    ) -> Result<Vec<InForce>, AuditError> {
        let state = self.service.state();
        let listed =
            state.corrections.iter().filter(|it| it.epoch <= self.at.snapshot.epoch && is_wanted(it));
        let (wanted, mut found): (BTreeSet<_>, _) = (listed.map(|it| it.epoch).collect(), Vec::new());
        drop(state);
        let mut take = |entry: Entry| {
            for item in entry.items.into_iter().filter(|_| wanted.contains(&entry.epoch)) {
                if let Item::Correct { id, correction } = item {
                    let rows = erased(&self.eraser, &correction).map_or(correction, Arc::new);
                    found.push(InForce { id, epoch: entry.epoch, rows });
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

    /// Fails with [`AuditError::Forgotten`] if `minutes` starts before the raw events that retention has kept.
    pub fn check_retention(&self, minutes: &Range<Minute>) -> Result<(), AuditError> {
        // Retention only deletes events behind the horizon, so later ranges need no request to the archive.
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

    /// Returns the first minute of each hour that overlaps `minutes` and has raw events.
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

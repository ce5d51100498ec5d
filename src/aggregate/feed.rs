//! Gathers each epoch's events and corrections, and runs the epochs in order.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use clicktally_connectors::{Cell, Column, Source};
use clicktally_dataflow::{Action, Correction, Record, Records, WarningKind, Warnings};
use clicktally_engine::service::{CorrectionRegistry, correction_id};
use clicktally_engine::{ArchivedCorrection, Command, Engine, MemoryBudget, Totals};

use super::results::Results;
use crate::outcome::Error;
use crate::summary::{SideFile, Summary, count};

/// The size up to which small batches of events are joined, so that input with interleaved epochs does not produce one
/// batch per row.
const BATCH_BYTES: usize = 1 << 16;

/// Buffers the input by epoch, runs each epoch through the engine, and passes its snapshot to `Results`.
pub(super) struct Feed {
    engine: Engine,
    registry: CorrectionRegistry,
    results: Results,
    stats: Option<SideFile>,
    waiting: BTreeMap<u64, Epoch>,
    /// How many more bytes of events may be buffered in `waiting`.
    room_bytes: usize,
}

#[derive(Default)]
struct Epoch {
    events: Vec<Records>,
    /// Each correction as (file name, id, rows). An entry without rows is a revert.
    corrections: Vec<(String, String, Option<Correction>)>,
}

impl Feed {
    pub(super) fn new(
        engine: Engine,
        results: Results,
        stats: Option<&Path>,
        inputs: &[Source],
        budget: Option<MemoryBudget>,
    ) -> Result<Self, Error> {
        let columns = ["epoch", "events", "micros", "diffs", "state_ids", "state_counts"].map(Column::Number);
        let stats = stats.map(|path| SideFile::create(path, &columns, inputs)).transpose()?;
        let room_bytes = budget.map_or(usize::MAX, |budget| budget.0.max(MemoryBudget::LEAST.0) / 4);
        Ok(Self {
            room_bytes,
            engine,
            registry: CorrectionRegistry::default(),
            results,
            stats,
            waiting: BTreeMap::new(),
        })
    }

    pub(super) fn add_events(&mut self, epoch: u64, records: Records) -> Result<(), Error> {
        let room_bytes = self.room_bytes.checked_sub(records.size_bytes());
        self.room_bytes =
            room_bytes.ok_or(Error::Memory("an epoch, or with --epoch-from the whole input,"))?;
        let events = &mut self.waiting.entry(epoch).or_default().events;
        match events.last_mut().filter(|last| last.size_bytes() + records.size_bytes() < BATCH_BYTES) {
            Some(last) => records.iter().for_each(|record| last.push_record(record)),
            None => events.push(records),
        }
        Ok(())
    }

    /// Queues a correction to run in `epoch`. `own_epoch`, the epoch that its file gives it, is part of its id, so the
    /// same rows under another `own_epoch` are a different correction.
    pub(super) fn add_correction(
        &mut self,
        epoch: u64,
        own_epoch: u64,
        source: &Source,
        correction: Correction,
    ) {
        let id = format!("{own_epoch}-{}", correction_id(&correction));
        self.waiting.entry(epoch).or_default().corrections.push((
            source.name().to_owned(),
            id,
            Some(correction),
        ));
    }

    pub(super) fn add_archived(
        &mut self,
        epoch: u64,
        ArchivedCorrection { id, rows, .. }: ArchivedCorrection,
    ) {
        let name = format!("the archive's correction {id}");
        self.waiting.entry(epoch).or_default().corrections.push((name, format!("archive-{id}"), rows));
    }

    /// Runs all buffered epochs up to and including `last`, in order.
    pub(super) fn run_through(&mut self, last: u64, summary: &mut Summary) -> Result<(), Error> {
        while let Some(entry) = self.waiting.first_entry().filter(|entry| *entry.key() <= last) {
            let (number, epoch) = entry.remove_entry();
            self.run(number, epoch, summary)?;
        }
        Ok(())
    }

    fn run(&mut self, number: u64, epoch: Epoch, summary: &mut Summary) -> Result<(), Error> {
        let start = Instant::now();
        let actions =
            epoch.corrections.iter().flat_map(|(_, _, correction)| correction).flat_map(|it| &it.actions);
        let asserts = actions
            .filter_map(|(_, action)| if let Action::Assert(it) = action { Some(it.record()) } else { None });
        let newest = epoch.events.iter().flat_map(Records::iter).chain(asserts).map(Record::minute).max();
        let events: usize = epoch.events.iter().map(Records::len).sum();

        self.room_bytes += epoch.events.iter().map(Records::size_bytes).sum::<usize>();
        let mut commands = vec![Command::Clock(self.engine.latest().now.max(newest.unwrap_or(0)))];
        commands.extend(epoch.events.into_iter().map(Command::Events));
        let mut files = Vec::new();
        for (file, id, correction) in epoch.corrections {
            let Some(correction) = correction else {
                commands.extend(self.registry.revert(&id));
                continue;
            };
            match self.registry.apply(&id, Arc::new(correction))? {
                Some(command) => commands.push(command),
                None => {
                    summary.warn(format!("{file}: already_applied: an earlier diff file has the same rows"))
                }
            }
            files.push(file);
        }
        self.engine.make_room()?;
        let snapshot = self.engine.advance(number, commands)?;
        let micros = start.elapsed().as_micros() as u64;
        if let Some(key) = snapshot.unknown_voids.first() {
            let (files, voids) = (files.join(", "), count(snapshot.unknown_voids.len() as u64, "unknown id"));
            summary.warn(format!(
                "{files}: voided {voids}, such as {} {:?}, which subtracts nothing now; a void holds if its event comes after epoch {number}",
                key.kind(),
                key.id().to_string()
            ));
        }
        let mut revived = Warnings::default();
        revived.extend(snapshot.correction_warnings().iter().filter(|it| it.kind == WarningKind::Revived));
        summary.add_warnings(&files.join(", "), &revived);
        if let Some(stats) = &mut self.stats {
            let (diffs, counts) = (snapshot.changes.entries() as u64, snapshot.counts.entries() as u64);
            let numbers = [number, events as u64, micros, diffs, snapshot.totals.counted, counts];
            stats.row(numbers.map(|number| Cell::Number(number.cast_signed())))?;
        }
        self.results.epoch(snapshot)?;
        if self.engine.health().is_some_and(|health| health.is_full) {
            self.engine.finish_sealing()?;
            self.engine.seal([0; 3], Default::default)?;
        }
        Ok(())
    }

    /// Writes the final results and warnings, and returns the engine's totals.
    pub(super) fn finish(mut self, summary: &mut Summary) -> Result<Totals, Error> {
        let snapshot = Arc::clone(self.engine.latest());
        let clicks = self.results.clicks(&mut self.engine)?;
        // The engine's ids take most of the memory. Free them first, because sorting the results needs some.
        drop(self.engine);
        mimalloc::collect(true);
        summary.conflicts = snapshot.totals.conflicts;
        snapshot.conflict_warning().messages().into_iter().for_each(|warning| summary.warn(warning));
        self.stats.map(SideFile::finish).transpose()?;
        self.results.finish(&snapshot, &clicks, summary)?;
        Ok(snapshot.totals)
    }
}

//! One process's shard of an engine: its dataflow workers, and the sealing that keeps them within the memory budget.
//!
//! A seal freezes the state in memory, writes it to SSTables in the background, and commits them as a checkpoint.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use clicktally_dataflow::format::v4::ExtraSchedule;
use clicktally_dataflow::format::{decode, decode_prefix, encode};
use clicktally_dataflow::{
    Adjustment, Catalog, Correction, Dataflow, DataflowError, Eraser, ExtraRules, Input, Minute, Options,
    Output, Partition, PolicyState, RetentionBounds, Store,
};
use serde::{Deserialize, Serialize};

use crate::env::{self, MemoryBudget};
use crate::format::v1;
use crate::lsm::{CallerRecords, Disk, Health, Seal, Shared, Stamp, TableSet, Usage};

/// Limits on how long one epoch is delayed for a seal in progress. Each pair is a size of the unsealed state, in
/// thousandths of its budget, and the longest delay up to that size. Above the last size, the delay has no limit.
const HOLDS: [(usize, Duration); 2] = [(800, Duration::from_millis(100)), (1400, Duration::from_millis(300))];
/// The approximate size in memory of one row of a correction.
const ROW_BYTES: usize = 160;

/// What one step of the dataflow does.
#[derive(Serialize, Deserialize)]
pub(crate) enum Step {
    Input(Input),
    /// Applies a patch of the catalog, given the adjustments in force of its ads.
    Catalog(Catalog, Vec<Adjustment>),
    /// Puts extra validity rules in force from a minute on.
    ExtraRules(Minute, ExtraRules),
    /// Replaces erased values in all state, which must be sealed.
    Erase(Eraser),
}

impl Step {
    /// Returns the step that the other processes take when this process takes this one.
    pub(crate) fn for_others(&self) -> Self {
        match self {
            Self::Input(input) => Self::Input(input.for_others()),
            Self::Catalog(patch, _) => Self::Catalog(patch.clone(), Vec::new()),
            Self::ExtraRules(from, rules) => Self::ExtraRules(*from, rules.clone()),
            Self::Erase(eraser) => Self::Erase(eraser.clone()),
        }
    }
}

pub(crate) struct Shard {
    pub(crate) dataflow: Dataflow,
    /// The rows of the corrections that are in force and not yet sealed, by correction number.
    pub(crate) corrections: BTreeMap<u64, Arc<Correction>>,
    unsealed_bytes: usize,
    sealing: Option<Sealing>,
}

/// The part of a shard that exists only if it has a disk.
struct Sealing {
    disk: Disk,
    /// The SSTables that the dataflow reads. The disk may already have a newer set.
    tables: Arc<TableSet>,
    usage: Usage,
    /// The seal in progress. It stays here until the dataflow has switched to the SSTables that it wrote.
    pending: Option<Arc<Seal>>,
    /// The catalog as of the latest seal that has started.
    catalog: Catalog,
}

impl Shard {
    /// Starts a shard from the disk's checkpoint, or empty if there is no disk or no checkpoint. Also returns the
    /// `notes` that were passed to [`Self::seal`] for that checkpoint.
    pub(crate) fn open(options: Options, disk: Option<Disk>) -> Result<(Self, Vec<u8>), DataflowError> {
        let (policy_state, notes) = match &disk.as_ref().map(Disk::rest).unwrap_or_default()[..] {
            [] => (PolicyState::default(), Vec::new()),
            rest => {
                let (v1::Rest { policy_state, notes }, extra): (_, ExtraSchedule) = decode(rest)?;
                (extra.add_to(policy_state.into()), notes.to_vec())
            }
        };
        let open = |disk: Disk| {
            let tables = disk.shared.tables();
            io::Result::Ok(Sealing {
                disk,
                usage: tables.usage(),
                catalog: tables.catalog()?,
                tables,
                pending: None,
            })
        };
        let sealing = disk.map(open).transpose()?;
        let dataflow = match &sealing {
            Some(Sealing { disk, tables, catalog, .. }) => {
                let options = Options { recalled_bytes: disk.shared.budget.unsealed() / 2, ..options };
                let mut dataflow =
                    Dataflow::resume(options, tables.clone(), policy_state.with_catalog(catalog.clone()))?;
                dataflow.limit_resent_clicks(disk.shared.budget.step_rows());
                dataflow
            }
            None => Dataflow::start(options)?,
        };
        Ok((Self { dataflow, corrections: BTreeMap::new(), unsealed_bytes: 0, sealing }, notes))
    }

    /// Runs a step at the current minute `now`. An erasure tells `progress` the share of it that is done.
    pub(crate) fn step(
        &mut self,
        step: Step,
        now: Minute,
        progress: &mut dyn FnMut(f64),
    ) -> Result<Output, DataflowError> {
        let output = match step {
            Step::Input(input) => self.dataflow.step(input)?,
            Step::Catalog(patch, adjustments) => self.dataflow.patch_catalog(&patch, &adjustments)?,
            Step::ExtraRules(from, rules) => self.dataflow.set_extra_rules(from, rules)?,
            Step::Erase(eraser) => {
                // The erasure is logged, and no later epoch can be applied before it.
                while let Some(Err(error)) = self.shared().map(|shared| shared.erase(&eraser, progress)) {
                    tracing::error!(%error, "the sealed state cannot be rewritten for an erasure; this is tried again");
                    env::sleep(Duration::from_secs(5));
                }
                self.make_room(now)?;
                self.dataflow.erase_blocks(&eraser)?
            }
        };
        let rows =
            self.corrections.values().map(|it| it.actions.len() + it.adjustments.len() + it.blocks.len());
        self.unsealed_bytes = output.unsealed_bytes + rows.sum::<usize>() * ROW_BYTES;
        Ok(output)
    }

    /// Returns the shard's folder of SSTables, if it has a disk.
    pub(crate) fn shared(&self) -> Option<&Arc<Shared>> {
        self.sealing.as_ref().map(|sealing| &sealing.disk.shared)
    }

    /// Returns the memory budget that the Bloom filters leave, which only a shard with a disk has.
    pub(crate) fn budget(&self) -> Option<MemoryBudget> {
        self.sealing.as_ref().map(|it| it.disk.shared.budget.beside(it.usage.loaded_filter_bytes))
    }

    /// Visits the records that earlier seals were given.
    pub(crate) fn records(&self, visit: impl FnMut(&[u8], &[u8]) -> io::Result<()>) -> io::Result<()> {
        self.sealing.as_ref().map_or(Ok(()), |sealing| sealing.tables.records(visit))
    }

    /// Returns the state of this shard's memory and disk, or `None` if it has no disk.
    pub(crate) fn health(&self) -> Option<Health> {
        let Sealing { disk: Disk { shared, .. }, tables, usage, pending, .. } = self.sealing.as_ref()?;
        Some(Health {
            is_full: self.unsealed_bytes >= self.budget()?.unsealed(),
            unsealed_bytes: self.unsealed_bytes,
            is_sealing: pending.is_some(),
            has_stale_files: shared.has_stale_files(),
            checkpoint_epoch: tables.stamp.epoch,
            rollups: tables.kept().rollups,
            usage: *usage,
            failure: shared.failure(),
            problem: shared.problem(),
        })
    }

    /// Applies backpressure, then switches the dataflow to the latest SSTables, which frees any state that was sealed.
    ///
    /// This waits while the unsealed state is growing faster than the seal in progress is written, within the limits of
    /// `HOLDS`. A short delay before each epoch is better than one long stall.
    pub(crate) fn make_room(&mut self, now: Minute) -> Result<(), DataflowError> {
        let Some(Sealing { disk: Disk { shared, .. }, tables, usage, pending, .. }) = &mut self.sealing
        else {
            return Ok(());
        };
        let budget = shared.budget.beside(usage.loaded_filter_bytes);
        let (start, full) = (env::now(), self.unsealed_bytes.saturating_mul(1000) / budget.unsealed().max(1));
        while let Some(seal) = pending.as_ref().filter(|seal| seal.stamp != shared.tables().stamp)
            && shared.failure().is_none()
            && full > 100 + seal.progress.load(Ordering::Relaxed) * 8 / 10
            && HOLDS
                .iter()
                .find(|(most, _)| full <= *most)
                .is_none_or(|(_, hold)| env::elapsed(start) < *hold)
        {
            env::sleep(Duration::from_millis(1));
        }
        let old = std::mem::replace(tables, shared.tables());
        if Arc::ptr_eq(&old, tables) {
            return Ok(());
        }
        *usage = tables.usage();
        let sealed = pending.take_if(|seal| seal.stamp == tables.stamp);
        match sealed {
            Some(_) => {
                let recent_bytes = budget.recent(usage.filter_bytes as usize);
                self.dataflow.seal(tables.clone(), now.saturating_sub(60), recent_bytes)?
            }
            None => self.dataflow.rebase(tables.clone())?,
        }
        // Drop these on another thread: freeing a memtable or closing a deleted file would delay the epoch too long.
        Ok(env::spawn("sweeper", move || drop((sealed, old))).map(drop)?)
    }

    /// Freezes the unsealed state and starts to write it as a checkpoint, with the caller's opaque `notes`. The
    /// previous seal must have finished. Does nothing if the shard has no disk.
    pub(crate) fn seal(
        &mut self,
        stamp: Stamp,
        kept: RetentionBounds,
        (notes, records): (Vec<u8>, CallerRecords),
    ) -> Result<(), DataflowError> {
        let Some(sealing) = &mut self.sealing else { return Ok(()) };
        let (frozen, corrections) = (self.dataflow.freeze()?, std::mem::take(&mut self.corrections));
        let rest = encode(&(
            v1::Rest { policy_state: frozen.policy_state().into(), notes: &notes },
            ExtraSchedule::from(frozen.policy_state()),
        ));
        let sealed_catalog = std::mem::replace(&mut sealing.catalog, self.dataflow.catalog().clone());
        let seal = Arc::new(Seal {
            stamp,
            frozen,
            corrections,
            records,
            sealed_catalog,
            kept,
            rest,
            progress: 0.into(),
        });
        (self.unsealed_bytes, sealing.pending) = (0, Some(Arc::clone(&seal)));
        Ok(sealing.disk.seal(seal)?)
    }

    /// Returns the rows of a correction that is in force, from memory or from the disk.
    pub(crate) fn correction(&self, number: u64) -> io::Result<Arc<Correction>> {
        let frozen = || self.sealing.as_ref()?.pending.as_ref()?.corrections.get(&number);
        if let Some(rows) = self.corrections.get(&number).or_else(frozen) {
            return Ok(Arc::clone(rows));
        }
        let sealed =
            self.sealing.as_ref().map(|it| it.tables.get(Partition::Corrections, &number.to_be_bytes()));
        let bytes = sealed
            .transpose()?
            .flatten()
            .ok_or_else(|| io::Error::other("a correction's rows are missing"))?;
        Ok(Arc::new(decode_prefix::<v1::Correction>(&bytes)?.0.into()))
    }
}

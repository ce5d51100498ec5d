//! Flushes frozen state to new SSTables, and commits them as a checkpoint.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use clicktally_dataflow::format::encode;
use clicktally_dataflow::{Catalog, Correction, Frozen, Partition, RetentionBounds};

use super::checkpoint::Stamp;
use super::share::CATALOG;
use super::shared::Shared;
use super::sstable::SsTable;
use super::writer::{Plan, SsTableWriter};
use crate::format::v1;

/// With more SSTables of ids than this, a seal waits for compaction to catch up, which in turn stalls ingest.
const MAX_ID_SSTABLES: usize = 32;

/// Keys and values that the engine's caller keeps in the SSTables, because there are too many to put in every checkpoint.
pub type CallerRecords = BTreeMap<Vec<u8>, Vec<u8>>;

/// Everything that one seal writes to get from the previous checkpoint to the next.
pub(crate) struct Seal {
    pub(crate) stamp: Stamp,
    pub(crate) frozen: Frozen,
    /// The rows of the corrections applied since the previous seal, by correction number.
    pub(crate) corrections: BTreeMap<u64, Arc<Correction>>,
    /// Further entries of [`Partition::Corrections`], whose keys do not start with a zero.
    pub(crate) records: CallerRecords,
    /// The catalog as of the previous seal. The ads whose rows have changed since are written.
    pub(crate) sealed_catalog: Catalog,
    pub(crate) kept: RetentionBounds,
    /// The state that goes into the checkpoint file itself: an encoded `v1::Rest`.
    pub(crate) rest: Vec<u8>,
    /// The share of the entries that has been written, in thousandths.
    pub(crate) progress: AtomicUsize,
}

impl Seal {
    /// Writes the SSTables and commits the checkpoint. This may be called again after an error.
    pub(super) fn write(&self, shared: &Shared) -> io::Result<()> {
        while shared.tables().sstables(Partition::Ids).len() > MAX_ID_SSTABLES
            && shared.problem().is_none()
            && !shared.is_closing.load(Ordering::Relaxed)
        {
            crate::env::sleep(Duration::from_millis(5));
        }
        tracing::debug!(epoch = self.stamp.epoch, "sealing");
        let mut written = Vec::new();
        *shared.sealed_at.lock() = crate::env::now();
        let outcome = self.write_sstables(shared, &mut written);
        *shared.sealed_at.lock() = crate::env::now();
        let (partitions, sstables): (Vec<_>, Vec<_>) = written.into_iter().unzip();
        outcome.inspect_err(|_| sstables.iter().for_each(|sstable| sstable.file.mark_obsolete()))?;
        tracing::debug!(epoch = self.stamp.epoch, sstables = sstables.len(), "writing a checkpoint");
        shared.commit(Some(&self.rest), &sstables, |tables| {
            for (partition, sstable) in partitions.into_iter().zip(&sstables) {
                tables.partitions.entry(partition).or_default().push(Arc::clone(sstable));
            }
            // Rollups that retention has dropped cannot come back, so their bounds never decrease, even if the settings
            // change.
            let rollups = std::array::from_fn(|at| tables.kept.rollups[at].max(self.kept.rollups[at]));
            (tables.kept, tables.stamp) = (RetentionBounds { rollups, ..self.kept }, self.stamp);
        })
    }

    /// Writes one SSTable for each partition. Each finished one is added to `written`, so that the caller can delete it
    /// after an error.
    fn write_sstables(
        &self,
        shared: &Shared,
        written: &mut Vec<(Partition, Arc<SsTable>)>,
    ) -> io::Result<()> {
        let mut finish = |writer: Option<SsTableWriter>| {
            let Some(writer) = writer else { return io::Result::Ok(()) };
            let partition = writer.partition;
            written.extend(writer.finish()?.map(|sstable| (partition, Arc::new(sstable))));
            Ok(())
        };
        let plan = Plan {
            ids: self.frozen.ids() as u64,
            id_prefixes: self.frozen.id_prefixes(),
            is_compressed: false,
        };
        let (mut writer, mut entries, expected) = (None::<SsTableWriter>, 0, self.frozen.entries().max(1));
        let mut put = |partition, key: &[u8], value: &[u8]| {
            entries += 1;
            if entries % 4096 == 0 {
                self.progress.store((entries * 1000 / expected).min(1000), Ordering::Relaxed);
            }
            finish(writer.take_if(|writer| writer.partition != partition))?;
            let writer = match &mut writer {
                Some(writer) => writer,
                none => none.insert(shared.create(partition, plan.clone())?),
            };
            Ok(writer.put(key, value)?)
        };
        self.frozen.write(&mut put)?;
        for (number, rows) in &self.corrections {
            put(Partition::Corrections, &number.to_be_bytes(), &encode(&v1::Correction::from(&**rows)))?;
        }
        self.records.iter().try_for_each(|(key, value)| put(Partition::Corrections, key, value))?;
        let catalog = self.frozen.policy_state().catalog();
        if !catalog.is_same(&self.sealed_catalog) {
            for (ad, rows) in self.sealed_catalog.patch_to(catalog, true, 0).0.ads() {
                put(Partition::Corrections, &[&[CATALOG], ad.as_bytes()].concat(), rows.bytes())?;
            }
        }
        finish(writer)
    }
}

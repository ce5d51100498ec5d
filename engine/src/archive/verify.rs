//! Verifies a whole archive: each file's checksums, and that no epoch and no event is missing.

use super::file::{File, Footer};
use super::upload::{Archive, COMMANDS, CORRECTIONS, EVENTS};
use crate::env::ArchiveError;

impl Archive {
    /// Verifies each file, and passes the outcome to `report`, with whether the file has checksums. If all are intact,
    /// also reads every epoch back, in about `max_bytes` of memory. Returns the last epoch.
    pub(crate) fn verify(
        &self,
        max_bytes: usize,
        mut report: impl FnMut(Result<bool, ArchiveError>),
    ) -> Result<u64, ArchiveError> {
        let (last, mut is_intact) = (self.last_epoch()?, true);
        for table in [COMMANDS, CORRECTIONS, EVENTS] {
            for file in File::list(&self.objects, table)?.0 {
                let path = file.path();
                let fetch = |range| self.objects.get(&path, range);
                let outcome = Footer::read(&path, file.size_bytes, &fetch).and_then(|it| it.verify(&fetch));
                is_intact &= outcome.is_ok();
                report(outcome);
            }
        }
        if is_intact && last > 0 {
            self.replay::<ArchiveError>(1..=last, max_bytes, true, |_| Ok(()))?;
        }
        Ok(last)
    }
}

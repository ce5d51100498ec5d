//! Copies the data folder of a running service.

use std::io::{self, Read};
use std::path::Path;

use super::api::Service;
use super::audit_error::AuditError;
use super::recovery::LOCATION;
use crate::env::fs::{self, File, Mode};
use crate::shared_log::MEMBERSHIP;
use crate::wal;

impl Service {
    /// Passes each file of a consistent copy to `put`, with its path in the data folder, its size, and a reader of
    /// exactly that many bytes. Returns the copy's last epoch, which is at least the latest one at the call.
    ///
    /// Writes go on meanwhile, though no file is deleted. The archive is part of the copy only if it is in the data
    /// folder. A cluster's copy has the sealed state of every process.
    pub fn back_up(
        &self,
        mut put: impl FnMut(&Path, u64, &mut dyn Read) -> io::Result<()>,
    ) -> Result<u64, AuditError> {
        let (raw, folder) = (&self.raw, &self.raw.folder);
        let _pin = raw.pin.read();
        let mut put = |path: &Path, size_bytes: u64, reader: &mut dyn Read| {
            put(path.strip_prefix(folder).unwrap_or(path), size_bytes, &mut reader.take(size_bytes))
        };
        raw.state.iter().try_for_each(|state| state.copy_checkpoint(folder, &mut put).map(drop))?;
        let mut archived = 0;
        if !self.has_archive_elsewhere() {
            let put = |path: &str, bytes: &[u8]| {
                put(&Path::new("archive").join(path), bytes.len() as u64, &mut &*bytes)
            };
            archived = raw.archive.copy(put)?;
        }
        let mut copy =
            |path: &Path, size_bytes| put(path, size_bytes, &mut File::open(path, Mode::Read)?.reader(0));
        // These files are at least as long as the checkpoint says, and a replay writes whatever follows again. The lock
        // tells the copy that it is one.
        let billing = folder.join("billing");
        let others = ["lock", LOCATION, MEMBERSHIP]
            .map(|name| folder.join(name))
            .into_iter()
            .filter(|path| fs::exists(path));
        for path in
            if fs::exists(&billing) { fs::list(&billing)? } else { Vec::new() }.into_iter().chain(others)
        {
            copy(&path, fs::size(&path)?)?;
        }
        // The log goes last, so that it reaches as far as the checkpoint and the archive do.
        let end = archived.max(*self.epochs.borrow()) + 1;
        let segments = wal::segments(&folder.join("log"))?;
        for (index, (first, path)) in segments.iter().enumerate().filter(|(_, (first, _))| *first <= end) {
            let next = segments.get(index + 1).map_or(end, |(next, _)| end.min(*next));
            copy(path, wal::length_of(*first..next, path)?)?;
        }
        Ok(end - 1)
    }
}

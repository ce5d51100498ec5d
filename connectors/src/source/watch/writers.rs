//! Finds the files that are open for writing, so that the watcher can leave them alone until they are closed.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

/// Returns the files that some process has open for writing, as far as Linux's `/proc` shows them.
///
/// It misses the processes of other users and machines, and returns nothing on other operating systems.
pub(super) fn open_for_writing() -> HashSet<PathBuf> {
    let entries = |folder| fs::read_dir(folder).into_iter().flatten().flatten();
    let descriptors = entries(PathBuf::from("/proc")).flat_map(|process| entries(process.path().join("fd")));
    // A descriptor's link has the write permission if the file was opened for writing.
    let writable =
        descriptors.filter(|link| link.metadata().is_ok_and(|it| it.permissions().mode() & 0o200 != 0));
    writable.filter_map(|link| fs::read_link(link.path()).ok()).collect()
}

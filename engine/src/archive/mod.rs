//! The raw archive: all that the log had, as Parquet in an object store. `docs/archive.md` has the layout.
//!
//! A segment of the log becomes files that are named for its epochs, so that uploading it again replaces
//! them. Its file of commands goes last, and commits it.

mod columns;
mod compaction;
mod file;
mod local;
mod replay;
mod search;
mod tables;
mod upload;

pub(crate) use self::compaction::Compactor;
pub use self::local::{ArchivedCorrection, has_horizon, read_corrections};
pub(crate) use self::upload::Archive;

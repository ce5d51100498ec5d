//! The raw archive: the contents of the write-ahead log, as Parquet in an object store. See `docs/archive.md`.
//!
//! Each log segment becomes files that are named for its range of epochs, so uploading it again only replaces them. The
//! segment's file in the `commands` table is written last, and commits the upload.

mod checksums;
mod columns;
mod compaction;
mod erase;
mod file;
mod local;
mod replay;
mod search;
mod tables;
mod upload;
mod verify;

pub(crate) use self::compaction::Compactor;
pub use self::local::{ArchivedCorrection, ArchivedSettings, read_corrections, verify_file};
pub(crate) use self::upload::Archive;

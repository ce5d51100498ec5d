//! Applies the event files and diff files that are dropped into a folder, each exactly once.
//!
//! A file is identified by the hash of its contents. Its progress is logged together with its rows, so a crash neither
//! repeats nor loses a row. Files are never moved or deleted.

mod folder;
mod take;
mod writers;

pub use self::folder::Watcher;

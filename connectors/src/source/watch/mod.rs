//! Applies the event files and diff files that are dropped in a folder, each once.
//!
//! A file is known by the hash of its bytes, and how far it has been applied is logged with its rows, so
//! a crash neither repeats nor loses any. Files are left where they are.

mod folder;
mod take;
mod writers;

pub use self::folder::Watcher;

//! Compares a server with external files, and writes the diff file that makes the server agree with them.
//!
//! The files are authoritative only for the event types and fields that occur in them.

mod events;
mod files;
mod totals;

pub use self::files::{Against, AgainstError, Differences, ReadingReport};

//! Runs the dataflow: numbers its epochs, keeps the list of corrections, and answers questions.
//!
//! An [`Engine`] does that on its caller's thread, and with a [`Disk`] in bounded memory. A
//! [`service::Service`] puts a durable log, an archive and a clock around one, for many callers at once.

mod archive;
pub mod audit;
mod budget;
pub mod cluster;
mod engine;
mod files;
mod format;
mod health;
mod ledger;
mod log;
mod rows;
pub mod service;
mod share;
mod store;
mod threads;
mod view;

pub use self::archive::{ArchiveError, ArchivedCorrection, Location, has_horizon, read_corrections};
pub use self::budget::Budget;
pub use self::engine::{Command, Engine, Snapshot, Totals};
pub use self::files::FileError;
pub use self::health::{Health, Usage};
pub use self::ledger::{Ledger, Refusal, correction_id};
pub use self::log::{Batch, FileMark, Mark, Offsets, Times};
pub use self::rows::Rows;
pub use self::store::Disk;
pub use self::threads::spawn;
pub use self::view::{Change, View, changes_between};

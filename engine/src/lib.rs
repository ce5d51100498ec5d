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
mod question;
mod rejection;
mod rows;

pub mod service;
mod share;
mod store;
mod threads;
mod view;
mod warning;

pub use archive::{ArchivedCorrection, FORMAT_KEY as ARCHIVE_FORMAT_KEY, has_horizon, read_corrections};
pub use budget::Budget;
pub use engine::{Command, Engine, Snapshot, Totals};
pub use files::FileError;
pub use health::{Health, Usage};
pub use ledger::{Ledger, Refusal, correction_id};
pub use question::Question;
pub use rejection::Rejection;
pub use rows::Rows;
pub use store::Disk;
pub use threads::spawn as spawn_vital;
pub use view::{Change, View, changes_between};
pub use warning::{Warning, WarningKind, Warnings};

/// The start of a minute.
fn instant(minute: clicktally_dataflow::Minute) -> jiff::Timestamp {
    jiff::Timestamp::from_second(i64::from(minute) * 60).unwrap_or(jiff::Timestamp::MAX)
}

//! Runs the dataflow: numbers its epochs, keeps the list of corrections, and answers questions.
//!
//! An [`Engine`] does that in memory, on its caller's thread. A [`service::Service`] puts a durable log and a
//! clock in front of one, for many callers at once.

mod engine;
mod ledger;
mod log;
mod question;
mod rejection;
pub mod service;
mod view;

pub use engine::{Command, Engine, Snapshot, Totals};
pub use ledger::{Ledger, Refusal, correction_id};
pub use question::Question;
pub use rejection::Rejection;
pub use view::{Change, View, changes_between};

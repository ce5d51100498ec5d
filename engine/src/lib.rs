//! Runs the dataflow: numbers its epochs, keeps the list of corrections, and answers questions.

mod engine;
mod ledger;
mod question;
mod rejection;
mod view;

pub use engine::{Command, Engine, Snapshot, Totals};
pub use ledger::{Ledger, Refusal, Standing, correction_id};
pub use question::Question;
pub use rejection::Rejection;
pub use view::{Change, View, changes_between};

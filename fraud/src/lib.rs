//! A model that scores how likely a click is to be fraud: boosted trees over features of the click and of the hour before.
//!
//! Training and scoring both pass clicks through a [`History`], one minute at a time, so a click has the same features in
//! a file as in a server. `docs/model.md` describes the commands and the file.

mod encoding;
mod evaluation;
mod history;
mod model;
mod training;
mod trees;

pub use self::evaluation::Evaluation;
pub use self::history::{History, WINDOW_MINUTES};
pub use self::model::{BadModel, Model};
pub use self::training::{Report, TrainingError, train};

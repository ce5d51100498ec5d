//! The tuned validity operator and its state.

mod cell;
mod cells;
mod operator;
mod recall;
mod verdicts;

pub(crate) use self::cells::Cells;
pub use self::operator::{ValidityState, validity};

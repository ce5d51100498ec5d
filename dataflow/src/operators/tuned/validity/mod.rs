//! The tuned validity operator and its state.

mod cell;
mod cells;
mod entries;
mod large;
mod operator;
mod recall;
mod sketch;
mod verdicts;

pub(crate) use self::cell::Cell;
pub(crate) use self::cells::Cells;
pub use self::operator::{ValidityState, validity};

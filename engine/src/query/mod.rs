//! Reads the counts for callers: answers that are too large for memory, and answers that follow each epoch.

mod rows;
mod view;

pub use self::rows::Rows;
pub use self::view::{Change, View, changes_between};

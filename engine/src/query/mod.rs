//! Reads the counts for callers: query results that may exceed memory, and views that are updated with each epoch.

mod rows;
mod view;

pub use self::rows::Rows;
pub use self::view::{Change, View, changes_between};

//! Reads the counts for callers: query results that may exceed memory, and views that are updated with each epoch.

mod currencies;
mod rows;

mod view;

pub(crate) use self::currencies::CurrencyCheck;
pub use self::currencies::MixedCurrency;
pub use self::rows::Rows;

pub use self::view::{Change, View, changes_between};

//! Reads the counts for callers: query results that may exceed memory, and views that are updated with each epoch.

mod currencies;
mod rows;
mod uncatalogued;
mod view;

pub use self::currencies::{MixedCurrency, check_currency};
pub use self::rows::Rows;
pub use self::uncatalogued::{AdsWithoutRows, ads_without_rows};
pub use self::view::{Change, View, changes_between};

//! The routes for running campaigns.

pub(crate) mod alerts;
pub(crate) mod attribution;
pub(crate) mod budgets;

pub use self::alerts::Thresholds;

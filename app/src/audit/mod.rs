//! Second opinions and explanations, from the raw records and by `clicktally-batch`.
//!
//! None of it runs in the dataflow or holds up an epoch for long. What may not fit in memory goes through a
//! [`Spool`].

mod bridge;
mod doubts;
mod explain;
mod margin;
mod recount;
mod settling;
mod spool;

pub use self::bridge::{Bridge, Funnel, Stage, Unmatched, bridge};
pub(crate) use self::doubts::doubts;
pub(crate) use self::explain::explain;
pub use self::explain::{Explained, Explanation, Subject};
pub(crate) use self::recount::recount;
pub use self::recount::{Drift, Reconciled, counted_events};
pub use self::settling::{DELAYS, Settling, settling};
pub use self::spool::{Lot, Spool, bucket};

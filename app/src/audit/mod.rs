//! Audits that check and explain the served counts, working from the raw records with `clicktally-batch`.
//!
//! They run outside the dataflow and never delay an epoch for long. Data that may not fit in memory spills to disk
//! through a [`Spool`].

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

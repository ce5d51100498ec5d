//! Second opinions and explanations, from the raw records and by `clicktally-batch`.
//!
//! None of it runs in the dataflow or holds up an epoch for long. What may not fit in memory goes through a
//! [`Spool`].

mod attribution;
mod bridge;
mod doubts;
mod explain;
mod recount;
mod settling;
mod spool;

pub use self::attribution::Credit;
pub use self::bridge::{Bridge, Funnel, Stage, Unmatched};
pub use self::explain::{Explained, Explanation, Subject};
pub use self::recount::{Drift, Reconciled};
pub use self::settling::{DELAYS, Settling};
pub use self::spool::{Lot, Spool, bucket};

/// How far outside a range its events' other copies, and its auctions' other events, are looked for, in minutes.
const MARGIN: u32 = 60;

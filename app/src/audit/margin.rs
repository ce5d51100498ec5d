//! Defines how far outside a time range the audits search.

/// How many minutes outside a range are searched for other copies of its events, and other events of its auctions.
pub(super) const MARGIN: u32 = 60;

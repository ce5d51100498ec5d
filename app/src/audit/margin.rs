//! How far outside a range the audits look.

/// How far outside a range its events' other copies, and its auctions' other events, are looked for, in minutes.
pub(super) const MARGIN: u32 = 60;

//! `reconcile`, `explain` and `bridge`.

mod against;
mod bridge;
mod explain;
mod reconcile;

pub(crate) use self::bridge::Bridge;
pub(crate) use self::explain::Explain;
pub(crate) use self::reconcile::Reconcile;

/// The memory for files that are joined here; the rest goes to the temporary folder.
const MAX_BYTES: usize = 256 << 20;

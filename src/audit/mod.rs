//! The commands that check and account for counts: `reconcile`, `explain` and `bridge`.

mod bridge;
mod explain;
mod reconcile;

pub(crate) use self::bridge::Bridge;
pub(crate) use self::explain::Explain;
pub(crate) use self::reconcile::Reconcile;

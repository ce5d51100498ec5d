//! Runs the dataflow: numbers its epochs, keeps the list of corrections, and answers questions.
//!
//! An [`Engine`] does that on its caller's thread, and with a [`Disk`] in bounded memory. A
//! [`service::Service`] puts a durable log, an archive and a clock around one, for many callers at once.

mod archive;
mod billing;
mod cluster;
mod env;
mod format;
mod lsm;
mod query;
pub mod service;
mod shard;
mod wal;

pub use self::archive::{ArchivedCorrection, has_horizon, read_corrections};
pub use self::billing::{BillingError, ClosedDay, Page};
pub use self::cluster::{
    Cluster, ClusterError, ClusterStatus, Command, Engine, Peers, Snapshot, Totals, WORST_IDS,
    conflict_warning, follow, sort_worst_first,
};
pub use self::env::{ArchiveError, FileError, Location, MemoryBudget, spawn};
pub use self::format::{Arrival, Batch, CampaignBudget, Day, FileMark, Line, Lines, Mark, Offsets, Times};
pub use self::lsm::{Disk, Health, Usage};
pub use self::query::{Change, Rows, View, changes_between};

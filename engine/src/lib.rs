//! Runs the dataflow: numbers its epochs, tracks the corrections in force, and answers queries.
//!
//! An [`Engine`] does this on its caller's thread, and stays within a memory budget if it is given a [`Disk`]. A
//! [`service::Service`] wraps an engine with a write-ahead log, an archive and a clock, for many concurrent callers.

mod archive;
mod billing;
mod cluster;
mod env;
mod format;
mod lsm;
mod query;
pub mod service;
mod shard;
mod shared_log;
mod wal;

pub use self::archive::{ArchivedCorrection, ArchivedSettings, read_corrections, verify_file};
pub use self::billing::{BillingError, ClosedDay, IssuedInvoice, Ledger, Page};
pub use self::cluster::{
    AdsWithoutRows, Cluster, ClusterError, ClusterStatus, Command, Engine, Peers, Snapshot, Totals,
    WORST_IDS, ads_without_rows, check_currency, conflict_warning, follow, sort_worst_first,
};
pub use self::env::{
    ArchiveError, Cancellation, FileError, Location, MemoryBudget, Thread, simulated, spawn,
};
pub use self::format::{
    Arrival, Batch, CampaignBudget, Carried, Day, FileMark, Invoice, InvoiceBody, Line, Lines, Mark, Offsets,
    Times,
};
pub use self::lsm::{CallerRecords, Disk, Health, Usage};
pub use self::query::{Change, MixedCurrency, Rows, View, changes_between};
pub use self::shared_log::{Role, SharedLogError, SharedLogStatus};

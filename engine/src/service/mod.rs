//! An engine behind a write-ahead log and a clock, for many concurrent callers. Requests pass admission control, the
//! sequencer orders, logs and fsyncs them, and the state machine applies, publishes and acknowledges them. These two
//! are threads, so one epoch is synced while the previous one is applied. Other threads upload and truncate the log,
//! and write and compact checkpoints. A failed fsync, or a panic in any of these threads or in a worker, ends the
//! process, because a restart recovers exact results and continuing would not.

mod admission;
mod api;
mod applying;
mod archiver;
mod audit_error;
mod backup;
mod catalog;
mod changed_minutes;
mod check;
mod checkpoints;
mod clock;
mod correcting;
mod counter_checks;
mod counters;
mod days;
mod election;
mod erasing;
mod erasures;
mod gate;
mod history;
mod invoices;
mod job;
mod joining;
mod machine_status;
mod meters;
mod open;
mod publisher;
mod raw;
mod raw_events;
mod receipt;
mod recovery;
mod registry;
mod request;
mod retention;
mod rules;
mod scanner;
mod sequencer;
mod settings;
mod sharing;
mod standby;
mod startup;
mod state;
mod state_machine;
mod stored;
mod wall;

pub use self::api::Service;
pub use self::audit_error::AuditError;
pub use self::changed_minutes::ChangedMinutes;
pub use self::check::{Checked, check};
pub use self::clock::{ClockSettings, Follow};
pub use self::counter_checks::CheckedCounters;
pub use self::counters::IngestCounters;
pub use self::erasures::Person;
pub use self::history::{History, NoEpoch, Published, Step, Trail};
pub use self::invoices::{InvoiceError, InvoiceRequest, Invoiced, invoice_id};
pub use self::machine_status::Applying;
pub use self::meters::{Meters, StorageStatus};
pub use self::raw_events::{InForce, RawEventReader};
pub use self::receipt::{Pending, Receipt, Status, Unavailable};
pub use self::recovery::{OpenError, Rebuilt, rebuild};
pub use self::registry::{CorrectionRegistry, Inconsistent, Refusal, correction_id};
pub use self::request::{CatalogRequest, CorrectionRequest};
pub use self::retention::Retention;
pub use self::scanner::Scanner;
pub use self::settings::{LogPlace, LogSettings, Settings};
pub use self::standby::SharedLogProgress;
pub use self::state::{
    Contents, Erasure, ListedCorrection, ListedReject, ServiceState, SourceTotals, SourceWarnings,
};

//! clicktally's business rules: audits, alerts, budgets, attribution, closing a day and invoices.
//!
//! Everything here is blocking and returns plain values. `clicktally-serve` and the command line parse the requests and
//! render the results.

mod against;
pub(crate) mod alerts;
mod attribution;
mod audit;
mod budgets;
mod checks;
mod closing;
mod credits;
mod feeds;
mod hidden;
mod invoicing;
mod model_scores;
mod networks;
mod notifier;
mod scoring;
mod scoring_status;
mod seams;
mod settings;
mod state;
mod table;
mod uncatalogued;

pub use self::against::{Against, AgainstError, Differences, ReadingReport};
pub use self::alerts::{Alert, check_alerts};
pub use self::attribution::{AttributionReport, AttributionRequest, Conversion, attribution};
pub use self::audit::{
    Bridge, DELAYS, Drift, Explained, Explanation, Funnel, Lot, Reconciled, Settling, Spool, Stage, Subject,
    Unmatched, bridge, bucket, counted_events, settling,
};
pub use self::budgets::{Pace, Spend};
pub use self::checks::{check_settled, explain_count, reconcile, unsettled_warning};
pub use self::closing::{CloseError, close_day, preview_close};
pub use self::feeds::Feeds;
pub use self::hidden::{HIDDEN, Hidden};
pub use self::invoicing::{InvoicingError, invoice, relabelled_warning};
pub use self::model_scores::parse_scores_id;
pub use self::networks::{NetworkClicks, invalid_networks};
pub use self::notifier::Notifier;
pub use self::scoring::{NotScored, Scoring, ScoringSettings};
pub use self::scoring_status::ScoringStatus;
pub use self::seams::{SeamRow, check_seams};
pub use self::settings::{AppSettings, BillingSettings, Thresholds};
pub use self::state::{App, LastChecks, Uncatalogued};
pub use self::table::{SortColumn, TablePage, TableRequest};
pub use self::uncatalogued::count_uncatalogued;

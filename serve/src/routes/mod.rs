//! The route handlers, in one module per resource. A handler parses its request, calls the service or the business
//! rules, and renders the result.

pub(crate) mod alerts;
pub(crate) mod attribution;
pub(crate) mod backup;
pub(crate) mod billing;
pub(crate) mod budgets;
pub(crate) mod catalog;
pub(crate) mod changes;
pub(crate) mod clock;
pub(crate) mod collecting;
pub(crate) mod corrections;
pub(crate) mod dashboard;
pub(crate) mod erasures;
pub(crate) mod explain;
pub(crate) mod export;
pub(crate) mod fields;
pub(crate) mod fraud;
pub(crate) mod gaps;
pub(crate) mod ingest;
pub(crate) mod invoices;
pub(crate) mod late;
pub(crate) mod links;
pub(crate) mod metrics;
mod moved;
pub(crate) mod probes;
pub(crate) mod reads;
pub(crate) mod reconcile;
pub(crate) mod rejects;
pub(crate) mod reports;
pub(crate) mod status;
pub(crate) mod table;

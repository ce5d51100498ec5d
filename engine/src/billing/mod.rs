//! What has been billed: the statements of closed days and the invoices, and every later change to either.

mod days;
mod invoices;
mod lines;
mod pages;

pub use self::days::{ClosedDay, Page};
pub(crate) use self::days::{enter_days, read_pages};
pub use self::invoices::{IssuedInvoice, Ledger};
pub(crate) use self::invoices::{LedgerFiles, Sums};
pub(crate) use self::lines::{Billing, lines_of};
pub use self::pages::BillingError;
pub(crate) use self::pages::PageFile;

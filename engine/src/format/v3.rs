//! Version 3 of the engine's stored values: the catalog, invoices, erasures, and the names of those who made a change.
//!
//! Each `…Additions` type is stored directly after the version-2 additions to the value that it is named for.

use std::ops::Range;

use clicktally_dataflow::format::v3::ErasedValue;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// A version-3 item of a log entry. A list of these follows the version-2 items, unless it is empty.
#[derive(Serialize, Deserialize)]
pub(crate) enum Item {
    /// The packed patch of the catalog.
    Catalog(ByteBuf),
    Invoice(Invoice, InvoiceBody),
    Erase(Vec<ErasedValue>),
    /// The end of the erasure of this epoch, with the number of events that still hold one of its values.
    Erased {
        epoch: u64,
        remaining: u64,
    },
    /// The name of the token that made the entry's change.
    By(String),
    /// The currency of the budget that the same entry sets.
    BudgetCurrency {
        campaign_id: String,
        currency: String,
    },
    /// Who sent the batch that is the version-1 item with this index.
    Sender {
        item: u32,
        sender: String,
    },
    /// A change of the extra validity rules, since version 4.
    ExtraRules {
        from: u32,
        rules: clicktally_dataflow::format::v4::ExtraRules,
    },
}

/// The heading and the total of an invoice.
#[derive(Serialize, Deserialize)]
pub(crate) struct Invoice {
    pub(crate) advertiser_id: String,
    pub(crate) minutes: Range<u32>,
    pub(crate) tz: String,
    pub(crate) currency: String,
    pub(crate) default_currency: String,
    pub(crate) covers_all_currencies: bool,
    pub(crate) epoch: u64,
    pub(crate) billable_clicks: i64,
    pub(crate) cost_nanos: i128,
}

/// An invoice's lines, and what it carries: each time an earlier invoice's number, a cause, and lines. Lines are encoded
/// as those of a statement are. This is also a page of the file `billing/invoices`.
#[derive(Serialize, Deserialize)]
pub(crate) struct InvoiceBody {
    pub(crate) lines: ByteBuf,
    pub(crate) carried: Vec<(u64, String, ByteBuf)>,
}

/// A page of the file `billing/movements`: what one epoch has changed in a range that has invoices.
#[derive(Serialize, Deserialize)]
pub(crate) struct Movement {
    pub(crate) epoch: u64,
    pub(crate) cause: String,
    pub(crate) minutes: Range<u32>,
    pub(crate) lines: ByteBuf,
}

/// An entry of the list of invoices.
#[derive(Serialize, Deserialize)]
pub(crate) struct IssuedInvoice {
    pub(crate) invoice: Invoice,
    pub(crate) epoch: u64,
    pub(crate) arrival_ms: i64,
    pub(crate) offset: u64,
    pub(crate) movements_from: u64,
}

/// An entry of the list of erasures.
#[derive(Serialize, Deserialize)]
pub(crate) struct Erasure {
    pub(crate) epoch: u64,
    pub(crate) arrival_ms: i64,
    pub(crate) values: Vec<ErasedValue>,
    pub(crate) remaining: Option<u64>,
}

/// The currencies that any event, correction or catalog has named.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct NotesAdditions {
    pub(crate) currencies: Vec<String>,
}

/// The version-3 state of the service.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct BooksAdditions {
    /// The valid lengths of `billing/invoices` and `billing/movements`, and the latter's length at the last invoice.
    pub(crate) ledger: [u64; 3],
    /// The epoch that last changed the catalog.
    pub(crate) catalog_epoch: u64,
    /// The epoch that set each campaign's budget.
    pub(crate) budget_epochs: Vec<(String, u64)>,
    /// The currency of each budget that names one.
    pub(crate) budget_currencies: Vec<(String, String)>,
}

//! An invoice, as it appears in the write-ahead log.

use std::io;
use std::ops::Range;

use clicktally_dataflow::{Minute, Money};
use serde_bytes::ByteBuf;

use super::statement::Lines;
use super::v3;

/// The heading and the total of one advertiser's invoice for one range.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Invoice {
    /// The advertiser who is billed.
    pub advertiser_id: String,
    /// The minutes of event time that the invoice covers.
    pub minutes: Range<Minute>,
    /// The name of the time zone in which the range was given.
    pub tz: String,
    /// The currency of every amount.
    pub currency: String,
    /// The currency of the range's events that name none, which was the deployment's when the invoice was made.
    pub default_currency: String,
    /// Whether the invoice was asked for without a currency. The range is then billed in every currency: what appears
    /// in another one later is carried into the next invoice in that currency.
    pub(crate) covers_all_currencies: bool,
    /// The epoch from whose counts the invoice was taken.
    pub epoch: u64,
    /// The billable clicks of the lines and of what is carried.
    pub billable_clicks: i64,
    /// The cost of the lines and of what is carried.
    pub cost: Money,
}

impl Invoice {
    /// Returns whether the invoice bills its range in `currency`.
    pub fn covers(&self, currency: &str) -> bool {
        self.covers_all_currencies || self.currency == currency
    }
}

/// What an invoice lists.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct InvoiceBody {
    /// What the range held, by campaign and ad.
    pub lines: Lines,
    /// What has moved in the advertiser's earlier invoices since they were last billed.
    pub carried: Vec<Carried>,
}

/// What one cause has changed in the range of one earlier invoice.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Carried {
    /// The earlier invoice's index in the list of invoices.
    pub invoice: usize,
    /// The cause, such as `correction fix-1`.
    pub cause: String,
    /// The differences, by campaign and ad.
    pub lines: Lines,
}

impl From<&Invoice> for v3::Invoice {
    fn from(invoice: &Invoice) -> Self {
        let Invoice {
            advertiser_id,
            minutes,
            tz,
            currency,
            default_currency,
            covers_all_currencies,
            epoch,
            billable_clicks,
            cost,
        } = invoice.clone();
        Self {
            advertiser_id,
            minutes,
            tz,
            currency,
            default_currency,
            covers_all_currencies,
            epoch,
            billable_clicks,
            cost_nanos: cost.nanos(),
        }
    }
}

impl From<v3::Invoice> for Invoice {
    fn from(invoice: v3::Invoice) -> Self {
        let v3::Invoice {
            advertiser_id,
            minutes,
            tz,
            currency,
            default_currency,
            covers_all_currencies,
            epoch,
            billable_clicks,
            cost_nanos,
        } = invoice;
        Self {
            advertiser_id,
            minutes,
            tz,
            currency,
            default_currency,
            covers_all_currencies,
            epoch,
            billable_clicks,
            cost: Money::from_nanos(cost_nanos),
        }
    }
}

impl From<&InvoiceBody> for v3::InvoiceBody {
    fn from(InvoiceBody { lines, carried }: &InvoiceBody) -> Self {
        let store = |it: &Carried| (it.invoice as u64, it.cause.clone(), ByteBuf::from(&*it.lines.0));
        Self { lines: ByteBuf::from(&*lines.0), carried: carried.iter().map(store).collect() }
    }
}

impl TryFrom<v3::InvoiceBody> for InvoiceBody {
    type Error = io::Error;

    fn try_from(v3::InvoiceBody { lines, carried }: v3::InvoiceBody) -> io::Result<Self> {
        let load = |(invoice, cause, lines): (u64, String, ByteBuf)| {
            Ok(Carried { invoice: invoice as usize, cause, lines: Lines::decode(&lines)? })
        };
        Ok(Self {
            lines: Lines::decode(&lines)?,
            carried: carried.into_iter().map(load).collect::<io::Result<_>>()?,
        })
    }
}

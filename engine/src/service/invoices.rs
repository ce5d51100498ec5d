//! Makes invoices, and reads them back.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use clicktally_dataflow::{Dimension, Filter, Metrics, Minute, minute_start};

use super::api::Service;
use super::audit_error::AuditError;
use super::receipt::Unavailable;
use super::request::Work;
use crate::billing::{BillingError, IssuedInvoice, LedgerFiles, Sums, lines_of};
use crate::format::{Carried, Invoice, InvoiceBody, Item, Line};
use crate::query::MixedCurrency;

/// A request for one advertiser's invoice.
#[derive(Debug, Clone)]
pub struct InvoiceRequest {
    /// The advertiser to bill.
    pub advertiser_id: String,
    /// The minutes of event time to bill. The caller checks that they have settled.
    pub minutes: Range<Minute>,
    /// The name of the time zone in which the range was given.
    pub tz: String,
    /// The currency to bill in. Without it, all that is to be billed must be in one.
    pub currency: Option<String>,
    /// The currency of the events that name none.
    pub default_currency: String,
    /// Whether to only say what the invoice would be.
    pub dry_run: bool,
    /// The name of the token that asks.
    pub by: Option<String>,
}

/// An invoice, as the answer to a request.
pub struct Invoiced {
    /// The invoice's index in the list of invoices, or `None` for a dry run of a new one.
    pub index: Option<usize>,
    /// Whether the request has issued the invoice, or would.
    pub is_new: bool,
    /// The invoice's heading and total.
    pub invoice: Invoice,
    /// What the invoice lists.
    pub body: InvoiceBody,
}

/// Why an invoice cannot be made.
#[derive(Debug, thiserror::Error)]
pub enum InvoiceError {
    /// Part of the range has been billed by the invoice with this id.
    #[error(
        "the range overlaps that of {0}, from {1} to {2}; what has moved there is carried into the next invoice"
    )]
    Overlap(String, jiff::Timestamp, jiff::Timestamp),
    /// The request names no currency, and there are several to bill.
    #[error("there is something to bill in {}; ask for an invoice in each, by giving the currency, such as {}", .0.0.join(" and "), .0.0[0])]
    Currencies(MixedCurrency),
    /// The counts or the earlier invoices cannot be read, or the invoice cannot be logged.
    #[error(transparent)]
    Audit(#[from] AuditError),
}

impl From<BillingError> for InvoiceError {
    fn from(error: BillingError) -> Self {
        Self::Audit(error.into())
    }
}

/// Returns the id of the invoice with this index.
pub fn invoice_id(index: usize) -> String {
    format!("INV-{:06}", index + 1)
}

/// What has moved and is not billed yet: for each currency, by the index of the invoice and by the cause.
type Unbilled = BTreeMap<String, BTreeMap<(usize, String), Sums>>;

impl Service {
    /// Issues an invoice, and blocks until it is logged. If the same range has one, returns that.
    pub fn invoice(&self, request: InvoiceRequest) -> Result<Invoiced, InvoiceError> {
        let _alone = crate::env::lock(&self.invoicing);
        // The shared log may yet turn out to have an invoice that has failed, which the state would lack.
        if let Some(gate) = self.gate.as_ref().filter(|_| !request.dry_run) {
            gate.check().map_err(AuditError::from)?;
        }
        let (at, files, earlier) = {
            let state = self.state();
            (
                state.history.latest().snapshot.clone(),
                state.ledger.files.clone(),
                state.ledger.of(&request.advertiser_id),
            )
        };
        if let Some((index, issued)) = find_same(&earlier, &request)? {
            let body = files.body(&self.raw.folder, issued)?;
            return Ok(Invoiced {
                index: Some(*index),
                is_new: false,
                invoice: issued.invoice.clone(),
                body,
            });
        }
        let InvoiceRequest { advertiser_id, minutes, tz, currency: asked, default_currency, dry_run, by } =
            request;
        if minutes.start < at.counts.kept_from() {
            let from = minute_start(at.counts.kept_from());
            return Err(AuditError::Forgotten { what: "retention has left counts", from }.into());
        }
        let (mut filter, mut held) = (Filter::default(), BTreeMap::<String, Sums>::new());
        filter.require(Dimension::AdvertiserId, [advertiser_id.clone()]);
        for line in
            lines_of(&at.counts, &minutes, &filter, &default_currency, self.audit_bytes(), &self.raw.folder)?
                .iter()
        {
            let currency = if line.currency.is_empty() { &default_currency } else { line.currency };
            held.entry(currency.to_owned()).or_default().add(&line, "", 1);
        }
        let mut unbilled = self.unbilled(&files, &earlier, asked.as_deref())?;
        let all = Vec::from_iter(BTreeSet::from_iter(held.keys().chain(unbilled.keys()).cloned()));
        let last = earlier.last().map_or(&default_currency, |(_, it)| &it.invoice.currency);
        let currency = match (&asked, &all[..]) {
            (Some(currency), _) | (None, [currency]) => currency.clone(),
            (None, []) => last.clone(),
            (None, _) => return Err(InvoiceError::Currencies(MixedCurrency(all))),
        };
        let carried = unbilled.remove(&currency).unwrap_or_default().into_iter();
        let carried = carried.map(|((invoice, cause), sums)| Carried { invoice, cause, lines: sums.lines() });
        let body = InvoiceBody {
            lines: held.remove(&currency).unwrap_or_default().lines(),
            carried: carried.collect(),
        };
        let all_lines = || [&body.lines].into_iter().chain(body.carried.iter().map(|it| &it.lines));
        if all_lines().map(|lines| lines.0.len()).sum::<usize>() > self.budget.statement() {
            return Err(AuditError::from(Unavailable::StatementTooLarge(self.budget.statement())).into());
        }
        let mut total = Metrics::default();
        all_lines().flat_map(|lines| lines.iter()).for_each(|line| total += line.metrics());
        let (billable_clicks, cost) = (total.clicks - total.invalid_clicks, total.cost);
        let (covers_all_currencies, epoch) = (asked.is_none(), at.epoch);
        let invoice = Invoice {
            advertiser_id,
            minutes,
            tz,
            currency,
            default_currency,
            covers_all_currencies,
            epoch,
            billable_clicks,
            cost,
        };
        let index = (!dry_run).then(|| self.state().ledger.invoices.len());
        if !dry_run {
            let logged = self.write_as(by, 0, Work::Log(vec![Item::Invoice(invoice.clone(), body.clone())]));
            logged.and_then(|pending| pending.wait()).map_err(AuditError::from)?;
        }
        Ok(Invoiced { index, is_new: true, invoice, body })
    }

    /// Returns what an invoice lists. Blocks on file I/O.
    pub fn read_invoice(&self, issued: &IssuedInvoice) -> Result<InvoiceBody, BillingError> {
        let files = self.state().ledger.files.clone();
        files.body(&self.raw.folder, issued)
    }

    /// Returns the movements that none of an advertiser's `earlier` invoices has carried, in one currency or in all.
    fn unbilled(
        &self,
        files: &LedgerFiles,
        earlier: &[(usize, IssuedInvoice)],
        asked: Option<&str>,
    ) -> Result<Unbilled, BillingError> {
        let (mut unbilled, Some((_, first))) = (Unbilled::new(), earlier.first()) else {
            return Ok(Unbilled::new());
        };
        // An invoice that covers a currency has carried every earlier movement in it.
        let last_in =
            |currency: &str| earlier.iter().map(|(_, it)| it).rfind(|it| it.invoice.covers(currency));
        let offset = last_in(asked.unwrap_or_default()).unwrap_or(first).movements_from;
        files.read_movements(&self.raw.folder, offset, |epoch, cause, minutes, lines| {
            let is_due = |line: &Line<'_>| {
                line.labels[0] == first.invoice.advertiser_id
                    && asked.is_none_or(|asked| asked == line.currency)
                    && last_in(line.currency).is_none_or(|last| last.invoice.epoch < epoch)
            };
            for line in lines.iter().filter(is_due) {
                let moved = earlier
                    .iter()
                    .find(|(_, it)| it.invoice.minutes == *minutes && it.invoice.covers(line.currency));
                let of_currency = unbilled.entry(line.currency.to_owned()).or_default();
                of_currency
                    .entry((moved.map_or(earlier[0].0, |it| it.0), cause.to_owned()))
                    .or_default()
                    .add(&line, "", 1);
            }
        })?;
        unbilled.values_mut().for_each(|causes| causes.retain(|_, sums| !sums.lines().0.is_empty()));
        unbilled.retain(|_, causes| !causes.is_empty());
        Ok(unbilled)
    }
}

/// Returns the invoice that the request asks for again, if there is one. Fails if another has billed part of the range.
fn find_same<'a>(
    earlier: &'a [(usize, IssuedInvoice)],
    request: &InvoiceRequest,
) -> Result<Option<&'a (usize, IssuedInvoice)>, InvoiceError> {
    let InvoiceRequest { minutes, currency, .. } = request;
    let overlaps =
        |Invoice { minutes: other, .. }: &Invoice| other.start < minutes.end && minutes.start < other.end;
    let is_same =
        |it: &Invoice| it.minutes == *minutes && currency.as_ref().is_none_or(|asked| *asked == it.currency);
    let overlapping = earlier.iter().filter(|(_, it)| {
        overlaps(&it.invoice) && currency.as_ref().is_none_or(|asked| it.invoice.covers(asked))
    });
    if let Some((index, other)) = overlapping.clone().find(|(_, it)| !is_same(&it.invoice)) {
        let Range { start, end } = other.invoice.minutes;
        return Err(InvoiceError::Overlap(invoice_id(*index), minute_start(start), minute_start(end)));
    }
    match Vec::from_iter(overlapping)[..] {
        [] => Ok(None),
        [same] => Ok(Some(same)),
        ref all => Err(InvoiceError::Currencies(MixedCurrency(
            all.iter().map(|(_, it)| it.invoice.currency.clone()).collect(),
        ))),
    }
}

//! The ledger of invoices. An invoice is logged and never changes. Each later change to its range is recorded as a
//! **movement**, which the advertiser's next invoice in that currency carries.
//!
//! The invoices' lines are the pages of one file, and the movements are those of another. Only headings stay in memory.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use clicktally_dataflow::format::decode_prefix;
use clicktally_dataflow::{Dimension, Filter, Metrics, Minute};

use super::lines::Billing;
use super::pages::{BillingError, PageFile};
use crate::cluster::Snapshot;
use crate::format::{Entry, Invoice, InvoiceBody, Item, Line, Lines, v3};

/// An invoice that has been logged.
#[derive(Debug, Clone)]
pub struct IssuedInvoice {
    /// The invoice's heading and total.
    pub invoice: Invoice,
    /// The epoch that logged the invoice.
    pub epoch: u64,
    /// When the invoice was logged, in Unix milliseconds.
    pub arrival_ms: i64,
    /// Where the invoice's lines are in their file.
    pub(crate) offset: u64,
    /// An offset in the file of movements, before which every movement is older than the invoice's counts.
    pub(crate) movements_from: u64,
}

/// The ledger's two files.
#[derive(Debug, Clone)]
pub(crate) struct LedgerFiles {
    pub(crate) invoices: PageFile,
    pub(crate) movements: PageFile,
    /// The length of the file of movements when the latest invoice was logged. Invoices are made one at a time, so the
    /// next one is taken from later counts.
    pub(crate) last_invoice_at: u64,
}

impl LedgerFiles {
    pub(crate) fn new([invoices, movements, last_invoice_at]: [u64; 3]) -> Self {
        Self {
            invoices: PageFile::new("invoices", invoices),
            movements: PageFile::new("movements", movements),
            last_invoice_at,
        }
    }

    /// Returns the lines of an invoice.
    pub(crate) fn body(
        &self,
        data_folder: &Path,
        issued: &IssuedInvoice,
    ) -> Result<InvoiceBody, BillingError> {
        let mut body = InvoiceBody::default();
        self.invoices.read(data_folder, issued.offset, decode_body, |page| {
            body = page;
            Ok::<_, BillingError>(false)
        })?;
        Ok(body)
    }

    /// Visits the epoch, the cause, the range and the lines of each movement from `offset` on.
    pub(crate) fn read_movements(
        &self,
        data_folder: &Path,
        offset: u64,
        mut visit: impl FnMut(u64, &str, &Range<Minute>, &Lines),
    ) -> Result<(), BillingError> {
        let decode = |bytes: &[u8]| {
            let (movement, _): (v3::Movement, _) = decode_prefix(bytes)?;
            Ok((Lines::decode(&movement.lines)?, movement))
        };
        self.movements.read(data_folder, offset, decode, |(lines, it)| {
            visit(it.epoch, &it.cause, &it.minutes, &lines);
            Ok(true)
        })
    }

    /// Verifies every page of both files.
    pub(crate) fn verify(&self, data_folder: &Path) -> Result<(), BillingError> {
        self.read_movements(data_folder, 0, |_, _, _, _| {})?;
        self.invoices.read(data_folder, 0, decode_body, |_| Ok(true))
    }

    fn record(
        &mut self,
        epoch: u64,
        cause: String,
        minutes: Range<Minute>,
        sums: &Sums,
    ) -> std::io::Result<()> {
        let lines = sums.lines().0;
        if lines.is_empty() {
            Ok(())
        } else {
            self.movements.append(&v3::Movement { epoch, cause, minutes, lines: lines.into() })
        }
    }
}

impl Default for LedgerFiles {
    fn default() -> Self {
        Self::new([0; 3])
    }
}

fn decode_body(bytes: &[u8]) -> std::io::Result<InvoiceBody> {
    decode_prefix::<v3::InvoiceBody>(bytes)?.0.try_into()
}

/// Lines that are added up by advertiser, campaign, ad and currency.
#[derive(Default)]
pub(crate) struct Sums(BTreeMap<[String; 4], Metrics>);

impl Sums {
    /// Adds `sign` times a line, under `currency`.
    pub(crate) fn add(&mut self, line: &Line<'_>, currency: &str, sign: i64) {
        let [advertiser, campaign, ad] = line.labels;
        let Line { clicks, invalid_clicks, cost, .. } = *line;
        *self.0.entry([advertiser, campaign, ad, currency].map(str::to_owned)).or_default() += Metrics {
            clicks: clicks * sign,
            invalid_clicks: invalid_clicks * sign,
            cost: cost * sign,
            ..Metrics::default()
        };
    }

    /// Returns the sums that are not zero.
    pub(crate) fn lines(&self) -> Lines {
        let mut lines = Lines::default();
        for ([advertiser, campaign, ad, currency], metrics) in &self.0 {
            lines.push(&Line::new([advertiser, campaign, ad], currency, metrics));
        }
        lines
    }
}

/// Every invoice that has been issued.
#[derive(Default)]
pub struct Ledger {
    /// The invoices, oldest first.
    pub invoices: Vec<IssuedInvoice>,
    /// The indexes of the invoices, by their range and then by their advertiser.
    ranges: BTreeMap<(Minute, Minute), BTreeMap<String, Vec<usize>>>,
    pub(crate) files: LedgerFiles,
}

impl Ledger {
    pub(crate) fn push(&mut self, issued: IssuedInvoice) {
        let Invoice { minutes, advertiser_id, .. } = &issued.invoice;
        let advertisers = self.ranges.entry((minutes.start, minutes.end)).or_default();
        advertisers.entry(advertiser_id.clone()).or_default().push(self.invoices.len());
        self.invoices.push(issued);
    }

    /// Returns an advertiser's invoices with their indexes, oldest first.
    pub(crate) fn of(&self, advertiser_id: &str) -> Vec<(usize, IssuedInvoice)> {
        let mut indexes: Vec<_> =
            self.ranges.values().filter_map(|it| it.get(advertiser_id)).flatten().collect();
        indexes.sort_unstable();
        indexes.into_iter().map(|&index| (index, self.invoices[index].clone())).collect()
    }

    /// Returns the files with an epoch's pages, which are still to be written, and the invoice that the epoch issues.
    /// `may_have_moved` says whether an invoice's range may have changed since its counts were taken.
    pub(crate) fn enter(
        &self,
        billing: &Billing,
        entry: &Entry,
        after: &Snapshot,
        may_have_moved: impl Fn(&Invoice) -> bool,
    ) -> Result<(LedgerFiles, Option<IssuedInvoice>), BillingError> {
        let mut files = self.files.clone();
        for (&(start, end), advertisers) in
            self.ranges.iter().filter(|((start, end), _)| after.has_changed(&(*start..*end)))
        {
            let mut moved = Sums::default();
            for line in billing.lines(&after.changes, &(start..end), &Filter::default(), "")?.iter() {
                let mut invoices = advertisers
                    .get(line.labels[0])
                    .into_iter()
                    .flatten()
                    .map(|&it| &self.invoices[it].invoice);
                invoices
                    .find_map(|it| billed_currency(it, &line))
                    .inspect(|currency| moved.add(&line, currency, 1));
            }
            files.record(entry.epoch, entry.cause_of_restatement(), start..end, &moved)?;
        }
        let Some(Item::Invoice(invoice, body)) =
            entry.items.iter().find(|it| matches!(it, Item::Invoice(..)))
        else {
            return Ok((files, None));
        };
        let (offset, movements_from) = (files.invoices.length, files.last_invoice_at);
        files.invoices.append(&v3::InvoiceBody::from(body))?;
        files.last_invoice_at = files.movements.length;
        if may_have_moved(invoice) {
            let (mut filter, mut moved) = (Filter::default(), Sums::default());
            filter.require(Dimension::AdvertiserId, [invoice.advertiser_id.clone()]);
            for line in billing.lines(&after.counts, &invoice.minutes, &filter, "")?.iter() {
                billed_currency(invoice, &line).inspect(|currency| moved.add(&line, currency, 1));
            }
            body.lines.iter().for_each(|line| moved.add(&line, &invoice.currency, -1));
            files.record(
                entry.epoch,
                "what came while it was invoiced".into(),
                invoice.minutes.clone(),
                &moved,
            )?;
        }
        let (invoice, epoch, arrival_ms) = (invoice.clone(), entry.epoch, entry.arrival_ms);
        Ok((files, Some(IssuedInvoice { invoice, epoch, arrival_ms, offset, movements_from })))
    }
}

/// Returns the currency of a line in the invoice's range, if the invoice bills the range in it.
fn billed_currency<'a>(invoice: &'a Invoice, line: &Line<'a>) -> Option<&'a str> {
    Some(if line.currency.is_empty() { &invoice.default_currency } else { line.currency })
        .filter(|it| invoice.covers(it))
}

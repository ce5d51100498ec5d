//! Turns counts into the lines of a statement or an invoice.

use std::ops::Range;
use std::path::{Path, PathBuf};

use clicktally_dataflow::{By, Counts, Dimension, Extra, Filter, Minute, Query, Row};

use super::pages::BillingError;
use crate::format::{Line, Lines};
use crate::query::Rows;

/// Where the state machine keeps what is billed, and how much memory its reads may take.
pub(crate) struct Billing {
    pub(crate) data_folder: PathBuf,
    pub(crate) max_bytes: usize,
}

impl Billing {
    /// Works like [`lines_of`] for an epoch that is logged and must be applied, so rows stay in memory if the disk has no
    /// room for them.
    pub(super) fn lines(
        &self,
        counts: &Counts,
        minutes: &Range<Minute>,
        filter: &Filter,
        currency: &str,
    ) -> Result<Lines, BillingError> {
        let within = |max_bytes| lines_of(counts, minutes, filter, currency, max_bytes, &self.data_folder);
        within(self.max_bytes).or_else(|_| within(usize::MAX))
    }
}

/// Returns a line for each advertiser, campaign, ad and currency. A line in `currency` names none, and has the events that
/// name none too. Rows beyond `max_bytes` spill to a temporary file in `folder`.
pub(crate) fn lines_of(
    counts: &Counts,
    minutes: &Range<Minute>,
    filter: &Filter,
    currency: &str,
    max_bytes: usize,
    folder: &Path,
) -> Result<Lines, BillingError> {
    let mut by =
        Vec::from([Dimension::AdvertiserId, Dimension::CampaignId, Dimension::AdId].map(By::Dimension));
    by.push(By::Extra(Extra::currency(currency)));
    let query = Query { minutes: minutes.clone(), filter: filter.clone(), by, ..Query::default() };
    let (rows, mut lines) = (Rows::within(counts, &query, max_bytes, folder)?, Lines::default());
    let (mut sorted, mut of_ad) = (rows.iter().peekable(), Vec::new());
    while let Some(row) = sorted.next() {
        let is_last_of_ad =
            sorted.peek().is_none_or(|next| line_of(next, currency).labels != line_of(&row, currency).labels);
        of_ad.push(row);
        if is_last_of_ad {
            // The line that names no currency comes first.
            of_ad.sort_by_key(|row| !line_of(row, currency).currency.is_empty());
            of_ad.drain(..).for_each(|row| lines.push(&line_of(&row, currency)));
        }
    }
    drop(sorted);
    Ok(rows.finish().map(|()| lines)?)
}

fn line_of<'a>(row: &'a Row, currency: &str) -> Line<'a> {
    let mut texts = row.labels.texts();
    let [advertiser, campaign, ad, own] = [(); 4].map(|()| texts.next().unwrap_or(""));
    Line::new([advertiser, campaign, ad], if own == currency { "" } else { own }, &row.metrics)
}

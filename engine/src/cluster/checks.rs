//! Checks a snapshot for what would make a bill wrong: ads without a row in the catalog, and sums of two currencies.

use std::path::Path;

use clicktally_dataflow::{By, Dimension, Metrics, Query, QueryError, QueryRequest};

use super::snapshot::Snapshot;
use crate::query::{CurrencyCheck, MixedCurrency, Rows};

/// How many of the ads are named.
const NAMED_ADS: usize = 10;
/// The memory for the rows of a check of currencies.
const CHECK_BYTES: usize = 16 << 20;

/// The ads that have events and no row in the catalog.
#[derive(Debug, Clone, Default)]
pub struct AdsWithoutRows {
    /// How many there are.
    pub count: u64,
    /// The ids of the first few.
    pub examples: Vec<String>,
}

/// Reads the total of every ad, in `max_bytes` of memory and with `folder` for what does not fit.
pub fn ads_without_rows(
    at: &Snapshot,
    max_bytes: usize,
    folder: &Path,
) -> Result<AdsWithoutRows, QueryError> {
    let query = Query { by: vec![By::Dimension(Dimension::AdId)], ..Query::default() };
    let (rows, mut ads) = (Rows::within(&at.counts, &query, max_bytes, folder)?, AdsWithoutRows::default());
    for row in rows.iter().filter(|row| row.metrics != Metrics::default()) {
        let ad = row.labels.first();
        if !ad.is_empty() && at.catalog.find(ad.as_bytes()).is_none() {
            ads.count += 1;
            ads.examples.extend((ads.examples.len() < NAMED_ADS).then(|| ad.to_owned()));
        }
    }
    rows.finish().map(|()| ads)
}

/// Fails if `question` adds up costs, does not group by currency, and finds several. If all events are in one
/// currency, this reads nothing.
pub fn check_currency<E: From<QueryError> + From<MixedCurrency>>(
    question: &QueryRequest,
    at: &Snapshot,
) -> Result<(), E> {
    let mut check = CurrencyCheck::default();
    if CurrencyCheck::applies_to(question) && at.has_other_currency(question.currency.default_value()) {
        check.add(&at.counts, &question.at(at.now), question.currency, CHECK_BYTES)?;
    }
    Ok(check.verdict()?)
}

//! Makes an advertiser's invoice: checks that its range has settled, and says what is doubtful about it.

use std::collections::BTreeMap;
use std::ops::Range;

use clicktally_connectors::format_minute;
use clicktally_dataflow::{By, Counts, Dimension, Extra, Metrics, Minute, Money, Query};
use clicktally_engine::service::{AuditError, InvoiceError, InvoiceRequest, Invoiced};

use crate::checks::{first_unsettled, unsettled_warning};
use crate::scoring::{NotScored, check_scored};
use crate::state::App;

/// The reason that an invoice could not be made.
#[derive(Debug, thiserror::Error)]
pub enum InvoicingError {
    /// The watermark has not passed the end of the range, so more events may come.
    #[error(
        "the range ends at {end}, and the watermark is at {watermark}; wait, or see it so far with dry_run=true"
    )]
    NotSettled {
        /// The end of the range, as a formatted time.
        end: String,
        /// The first minute that has not settled.
        watermark: String,
    },
    /// The model has yet to score some of the range's clicks.
    #[error(transparent)]
    NotScored(#[from] NotScored),
    /// The advertiser has never had anything in the currency, so the request is probably misspelt.
    #[error("the advertiser {0:?} has no events{1}, in this range or any other; check the spelling")]
    Unknown(String, String),
    /// The ledger refuses the invoice, or it could not be read, logged or archived.
    #[error(transparent)]
    Invoice(#[from] InvoiceError),
}

/// Issues or previews an invoice, or returns the one that the range has. Also returns warnings about a new one.
pub fn invoice(app: &App, request: InvoiceRequest) -> Result<(Invoiced, Vec<String>), InvoicingError> {
    let (service, minutes) = (&app.service, request.minutes.clone());
    let scored = check_scored(app.scoring.as_deref(), minutes.end);
    let at = service.state().history.latest().clone();
    let mut warnings = Vec::from_iter(unsettled_warning(&at, &minutes));
    if !warnings.is_empty() && !request.dry_run {
        return Err(InvoicingError::NotSettled {
            end: format_minute(minutes.end),
            watermark: format_minute(first_unsettled(&at.times)),
        });
    }
    match scored {
        Err(error) if request.dry_run => warnings.extend(warnings.is_empty().then(|| error.to_string())),
        scored => scored?,
    }
    let (advertiser, default) = (request.advertiser_id.clone(), request.default_currency.clone());
    let currencies = |minutes| currencies_of(&at.snapshot.counts, &advertiser, &default, minutes);
    let (in_range, asked) = (currencies(minutes.clone())?, request.currency.clone());
    let earlier = Vec::from_iter(
        service
            .state()
            .ledger
            .invoices
            .iter()
            .map(|it| &it.invoice)
            .filter(|it| it.advertiser_id == advertiser)
            .cloned(),
    );
    let is_asked = |code: &String| asked.as_ref().is_none_or(|asked| asked == code);
    // An invoice cannot be withdrawn, so none is issued to a name or in a currency that has never occurred.
    if !request.dry_run
        && !in_range.keys().any(is_asked)
        && !earlier.iter().any(|it| asked.as_ref().is_none_or(|code| it.covers(code)))
        && !currencies(Query::default().minutes)?.keys().any(is_asked)
    {
        return Err(InvoicingError::Unknown(
            advertiser,
            asked.map(|code| format!(" in {code}")).unwrap_or_default(),
        ));
    }
    let invoiced = service.invoice(request)?;
    // An invoice waits for the archive. Otherwise losing this disk could lose one that was already sent.
    if let Some(index) = invoiced.index.filter(|_| service.has_archive_elsewhere()) {
        let epoch = service.state().ledger.invoices[index].epoch;
        service.wait_until_archived(epoch).map_err(|error| InvoiceError::from(AuditError::from(error)))?;
    }
    if invoiced.is_new {
        let mut own = Metrics::default();
        invoiced.body.lines.iter().for_each(|line| own += line.metrics());
        let is_billed = |code: &str| {
            earlier.iter().chain([&invoiced.invoice]).any(|it| it.minutes == minutes && it.covers(code))
        };
        let unbilled = in_range.iter().filter(|(code, cost)| cost.nanos() != 0 && !is_billed(code));
        warnings.extend(unbilled.map(|(code, cost)| {
            format!("the range also has {cost} {code}, which needs an invoice of its own")
        }));
        warnings.extend(relabelled_warning(earlier.last().map(|it| &*it.default_currency), &default));
        let mut query = Query { minutes, ..Query::default() };
        query.filter.require(Dimension::AdvertiserId, [String::new()]);
        let table = at
            .snapshot
            .counts
            .table(&query, 1)
            .map_err(|error| InvoiceError::from(AuditError::from(error)))?;
        let unowned = table.rows().next().unwrap_or_default().metrics.clicks;
        let doubts = [
            (
                own == Metrics::default(),
                "the advertiser has nothing in the range; check advertiser_id, currency and the dates"
                    .to_owned(),
            ),
            (
                own.clicks > own.invalid_clicks && own.cost.nanos() == 0,
                "the clicks cost nothing, as they do when neither they nor the catalog have a price".into(),
            ),
            (
                unowned > 0,
                format!("clicks in the range have no advertiser, and are on no invoice ({unowned} in all)"),
            ),
        ];
        warnings.extend(doubts.into_iter().filter_map(|(holds, warning)| holds.then_some(warning)));
    }
    Ok((invoiced, warnings))
}

/// Returns the currencies in which an advertiser has any event in `minutes`, each with its cost.
fn currencies_of(
    counts: &Counts,
    advertiser: &str,
    default: &str,
    minutes: Range<Minute>,
) -> Result<BTreeMap<String, Money>, InvoiceError> {
    let mut query = Query { minutes, by: vec![By::Extra(Extra::currency(default))], ..Query::default() };
    query.filter.require(Dimension::AdvertiserId, [advertiser.to_owned()]);
    let table = counts.table(&query, usize::MAX).map_err(AuditError::from)?;
    Ok(table
        .rows()
        .filter(|row| row.metrics != Metrics::default())
        .map(|row| (row.labels.first().to_owned(), row.metrics.cost))
        .collect())
}

/// Returns a warning if the deployment's currency is `now`, and was another when something was last billed.
pub fn relabelled_warning(billed: Option<&str>, now: &str) -> Option<String> {
    let billed = billed.filter(|billed| *billed != now)?;
    Some(format!(
        "[billing] currency is {now}, and was {billed} at the last bill, so all prices that name no currency, \
         old ones too, now count as {now} without conversion; if that is wrong, set it back"
    ))
}

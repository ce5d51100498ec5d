//! Makes an advertiser's invoice: checks that its range has settled, and says what is doubtful about it.

use clicktally_connectors::format_minute;
use clicktally_dataflow::{Dimension, Metrics, Query};
use clicktally_engine::service::{AuditError, InvoiceError, InvoiceRequest, Invoiced};

use crate::checks::{first_unsettled, unsettled_warning};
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
    /// The ledger refuses the invoice, or it could not be read, logged or archived.
    #[error(transparent)]
    Invoice(#[from] InvoiceError),
}

/// Issues or previews an invoice, or returns the one that the range has. Also returns warnings about a new one.
pub fn invoice(app: &App, request: InvoiceRequest) -> Result<(Invoiced, Vec<String>), InvoicingError> {
    let (service, minutes) = (&app.service, request.minutes.clone());
    let at = service.state().history.latest().clone();
    let mut warnings = Vec::from_iter(unsettled_warning(&at, &minutes));
    if !warnings.is_empty() && !request.dry_run {
        return Err(InvoicingError::NotSettled {
            end: format_minute(minutes.end),
            watermark: format_minute(first_unsettled(&at.times)),
        });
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

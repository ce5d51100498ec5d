//! `/v1/catalog`: replaces the catalog or some of its ads, and lists it.

use std::sync::Arc;

use clicktally_connectors::{Format, read_catalog, write_catalog};
use clicktally_dataflow::minute_start;
use clicktally_engine::service::{CatalogRequest, Receipt, Status};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::corrections::reading_in;
use super::moved::{Moved, Totals, sum_up};
use crate::http::{Answer, Call, CatalogRow, Code, Output, Reply, ResultRow, Spliced, in_turn, sheet_format};

#[derive(Deserialize, IntoParams)]
pub(crate) struct ChangeRequest {
    /// Reports what would change, without changing the catalog.
    dry_run: Option<bool>,
    /// The time zone of dates and local times, or `billing` for the billing zone. The default is UTC.
    tz: Option<String>,
}

/// The outcome of a change of the catalog. `rows` has the first 1,000 changes by ad, campaign and advertiser.
#[derive(Serialize, ToSchema)]
pub(crate) struct CatalogChanged {
    /// The outcome: `applied`, `dry_run`, or `already_applied` if no ad's rows change.
    #[schema(value_type = String)]
    status: Status,
    epoch: u64,
    /// The epoch of the catalog's last change before this request. It tells whether a dry run is still current.
    previous_epoch: u64,
    /// The number of ads in the catalog afterwards.
    ads: usize,
    changed_ads: usize,
    #[serde(flatten)]
    totals: Totals,
    warnings: Vec<String>,
    #[schema(value_type = Vec<ResultRow>)]
    rows: Spliced,
}

#[derive(Deserialize, IntoParams)]
pub(crate) struct ListRequest {
    /// Lists only the ads that sort after this one. Pass a page's last ad to get the next page.
    after: Option<String>,
    /// How many ads to list. The default is 10,000 in JSON, and all in a file.
    #[param(minimum = 1, maximum = 100000)]
    limit: Option<usize>,
    /// The format of the response. The default is `json`.
    #[param(inline)]
    format: Option<Output>,
    /// In CSV, omits the leading `'` that stops a spreadsheet from running text as a formula.
    raw_csv: Option<bool>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct CatalogPage {
    epoch: u64,
    /// The name of the token that made the last change.
    by: Option<String>,
    more: bool,
    #[schema(value_type = Vec<CatalogRow>)]
    rows: Spliced,
}

pub(crate) async fn put(call: Call, request: ChangeRequest) -> Answer<CatalogChanged> {
    change(call, request, true).await
}

pub(crate) async fn patch(call: Call, request: ChangeRequest) -> Answer<CatalogChanged> {
    change(call, request, false).await
}

async fn change(mut call: Call, request: ChangeRequest, is_whole: bool) -> Answer<CatalogChanged> {
    let (body, server, by) = (call.take_body(), Arc::clone(&call.server), call.params.by());
    let ((reading, bills_in_utc), dry_run) =
        (reading_in(&server, request.tz)?, request.dry_run == Some(true));
    if body.bytes.trim_ascii().is_empty() {
        return Err(
            Code::BadBody.because("the body is empty; to empty the catalog, send only the header ad_id")
        );
    }
    in_turn(&call.server.correctors, move || {
        let mut file = read_catalog(&body.source, &reading, server.settings.service.budget.catalog())?;
        drop(body);
        file.warnings.extend(file.zoneless_dates.iter().filter(|_| !bills_in_utc));
        let previous_epoch = server.service()?.state().catalog_epoch;
        let Receipt { status, published, changed_ads, frozen_ads, .. } =
            server.service()?.change_catalog(CatalogRequest { rows: file.catalog, is_whole, dry_run }, by)?;
        let (at, (max_bytes, folder), mut unowned) = (&published.snapshot, server.spill(), 0);
        let note = |row: clicktally_dataflow::Row| {
            unowned += if row.labels.texts().nth(2) == Some("") { row.metrics.clicks.max(0) } else { 0 };
        };
        let Moved { totals, lines, .. } = sum_up(
            at,
            ["ad_id,campaign_id,advertiser_id", "all"],
            &server.settings.declarations,
            (max_bytes, &folder),
            note,
        )?;
        let mut warnings = file.warnings.messages();
        warnings.extend((frozen_ads > 0).then(|| {
            let horizon = minute_start(at.horizon);
            format!(
                "counts before {horizon} are frozen by the horizon, \
                 so rows hold only from then on ({frozen_ads} ads in all)"
            )
        }));
        warnings.extend(
            (unowned > 0)
                .then(|| format!("clicks move to no advertiser, and so onto no bill ({unowned} in all)")),
        );
        let answer = CatalogChanged {
            status,
            epoch: at.epoch,
            previous_epoch,
            ads: at.catalog.len(),
            changed_ads,
            totals,
            warnings,
            rows: [],
        };
        Ok(Reply::with_rows(Format::JsonLines, at.epoch, &[], &answer, lines))
    })
    .await
}

pub(crate) async fn list(Call { server, params, .. }: Call, request: ListRequest) -> Answer<CatalogPage> {
    let (filter, format) =
        (params.question(&params.words())?.filter, sheet_format(request.format, request.raw_csv));
    let limit = request.limit.unwrap_or(if format == Format::JsonLines { 10_000 } else { usize::MAX });
    let (at, by) = {
        let state = server.service()?.state();
        (Arc::clone(&state.history.latest().snapshot), state.authors.get(&state.catalog_epoch).cloned())
    };
    let (declarations, after, by) = (
        server.settings.declarations.clone(),
        request.after.unwrap_or_default(),
        by.filter(|_| params.sees_all()),
    );
    let read = server.read(move || {
        let rows = at.catalog.rows().filter(|(ad, row)| {
            *ad > after.as_str() && filter.passes([ad, row.campaign_id, row.advertiser_id].map(str::as_bytes))
        });
        let (mut ads, mut last, mut bytes) = (0, "", Vec::new());
        let page = rows.take_while(|(ad, _)| {
            ads += usize::from(std::mem::replace(&mut last, ad) != *ad);
            ads <= limit
        });
        write_catalog(&mut bytes, format, &declarations, page)?;
        Ok(Reply::with_rows(
            format,
            at.epoch,
            &[],
            &CatalogPage { epoch: at.epoch, by, more: ads > limit, rows: [] },
            bytes,
        ))
    });
    read.await
}

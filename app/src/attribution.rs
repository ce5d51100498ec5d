//! Builds the attribution report, which counts the conversions credited to clicks. It limits the events that it reads.

use std::collections::BTreeMap;
use std::ops::Range;

use clicktally_connectors::format_instant;
use clicktally_dataflow::{ALL_TIME, By, Dimension, Filter, FullEvent, Minute, OwnedRecord, Query};
use clicktally_engine::service::AuditError;
use serde::Serialize;
use utoipa::ToSchema;

use crate::credits::{Credit, attribute};
use crate::hidden::Hidden;
use crate::state::App;

/// A report may scan at most this many times `scanned_clicks` events, which bounds its time.
const PASSED_OVER: usize = 10;

/// The parameters of an attribution report.
pub struct AttributionRequest {
    /// The time range of the conversions to report on.
    pub minutes: Range<Minute>,
    /// The attribution window: the most minutes by which a click that is matched by user may precede its conversion.
    pub window: Minute,
    /// The filter that the credited click must pass. A conversion without a click must pass it itself.
    pub filter: Filter,
    /// Whether the caller may see the events of advertisers that the filter leaves out.
    pub sees_all: bool,
    /// The dimensions of the credited click that rows are grouped by.
    pub by: Vec<By>,
    /// The fields that the caller must not see.
    pub hidden: Hidden,
    /// The most conversions that each list shows.
    pub limit: usize,
}

/// The clicks that the conversions in a range are credited to, as totals and as capped lists.
#[derive(Default)]
pub struct AttributionReport {
    /// The epoch that the report was computed at.
    pub epoch: u64,
    /// For each row's labels, the number of conversions credited by click id and the number credited by user.
    pub rows: BTreeMap<Vec<String>, [u64; 2]>,
    /// The earliest conversions that were credited to a click, up to the request's limit.
    pub credits: Vec<Conversion>,
    /// The earliest conversions that were credited to no click, up to the request's limit.
    pub unattributed: Vec<Conversion>,
    /// The total number of conversions that were credited to no click.
    pub all_unattributed: u64,
}

/// A conversion, and the click that it is credited to if there is one.
#[derive(Serialize, ToSchema)]
pub struct Conversion {
    event_id: String,
    ts: Option<String>,
    user_id: String,
    click_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    click_ts: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ad_id: Option<String>,
    /// How the click was found: `click_id` or `user`.
    #[serde(skip_serializing_if = "Option::is_none")]
    rule: Option<&'static str>,
}

/// Credits each conversion of a range to a click, and sums the credits.
pub fn attribution(app: &App, request: &AttributionRequest) -> Result<AttributionReport, AuditError> {
    let AttributionRequest { minutes, window, filter, sees_all, by, hidden, limit } = request;
    check_size(app, minutes.start.saturating_sub(*window)..minutes.end)?;
    // An advertiser must not see another advertiser's conversions or clicks.
    let own = filter.only(Dimension::AdvertiserId);
    let is_foreign = |event: &FullEvent<'_>| {
        !sees_all
            && !event.dimensions[Dimension::AdvertiserId as usize].is_empty()
            && !own.passes(event.dimensions.map(str::as_bytes))
    };
    let mut report = AttributionReport::default();
    let at =
        attribute(&app.service, minutes.clone(), *window, app.settings.report_events(), |mut credit| {
            credit.click.take_if(|click| is_foreign(click));
            let credited = credit.click.unwrap_or(credit.conversion);
            if is_foreign(&credit.conversion) || !filter.passes(credited.labels()) {
                return;
            }
            let list = if credit.click.is_some() {
                let labels = by.iter().map(|it| it.value(credited.labels()).to_owned()).collect();
                report.rows.entry(labels).or_default()[usize::from(!credit.is_named())] += 1;
                &mut report.credits
            } else {
                report.all_unattributed += 1;
                &mut report.unattributed
            };
            list.extend((list.len() < *limit).then(|| Conversion::new(&credit, hidden)));
        })?;
    Ok(AttributionReport { epoch: at.snapshot.epoch, ..report })
}

/// Fails if the counts show more events in `minutes` than a report may scan.
fn check_size(app: &App, minutes: Range<Minute>) -> Result<(), AuditError> {
    let latest = app.service.state().history.latest().snapshot.clone();
    let minutes = minutes.start.max(latest.horizon)..minutes.end.min(ALL_TIME.end);
    let all = latest
        .counts
        .table(&Query { minutes, ..Query::default() }, 1)?
        .rows()
        .next()
        .unwrap_or_default()
        .metrics;
    let events = all.clicks + all.impressions + all.deliveries + all.conversions;
    if events.max(0) as usize > app.settings.scanned_clicks.saturating_mul(PASSED_OVER) {
        return Err(AuditError::WindowTooLarge);
    }
    Ok(())
}

impl Conversion {
    fn new(credit: &Credit<'_>, hidden: &Hidden) -> Self {
        let show = |event: FullEvent<'_>| {
            hidden.event(OwnedRecord::from_full(&event).expect("it was packed before").record())
        };
        let (conversion, click) = (show(credit.conversion), credit.click.map(show));
        let (conversion, click) = (conversion.record().event(), click.as_ref().map(|it| it.record().event()));
        Self {
            event_id: conversion.id.to_string(),
            ts: format_instant(conversion.ts_ms),
            user_id: conversion.user_id.to_owned(),
            click_id: click.map(|it| it.id).or(conversion.click_id).map(|id| id.to_string()),
            click_ts: click.and_then(|it| format_instant(it.ts_ms)),
            ad_id: click.map(|it| it.dimensions[0].to_owned()),
            rule: click.map(|_| if credit.is_named() { "click_id" } else { "user" }),
        }
    }
}

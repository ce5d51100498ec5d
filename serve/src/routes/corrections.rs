//! `/v1/corrections`: applies, previews, lists and reverts corrections, and reports which counts each one changes.

use std::collections::BTreeSet;
use std::sync::Arc;

use clicktally_connectors::{Format, Reading, check_correction_id, format_instant, parse_zone, read_diff};
use clicktally_dataflow::{
    Action, By, Correction, Counts, DAY, Dimension, Event, Key, Metrics, Query, Row, minute_of,
};
use clicktally_engine::Snapshot;
use clicktally_engine::service::{
    Contents, CorrectionRequest, Pending, Receipt, Service, Status, correction_id,
};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::ingest;
use super::moved::{LISTED, Moved, Totals, sum_up};
use crate::http::{
    Answer, ApiError, Call, Code, NoParams, Order, Reply, ResultRow, ServerState, Spliced, in_turn,
};

/// The facts about the posted rows that the response reports. A revert posts no rows, and uses the default.
#[derive(Default)]
struct Posted {
    contents: Option<Contents>,
    digest: Option<String>,
    replaces: Option<String>,
    /// How many of the blocks are for minutes in which the `blocked` rule is off.
    idle_blocks: usize,
    /// How many of the asserts lack a price or a pricing.
    free_asserts: usize,
    /// How many of the asserts lack an advertiser.
    ownerless_asserts: usize,
    /// Whether the rows were applied before, and a later correction has overruled some of them since.
    is_overruled: bool,
}

#[derive(Deserialize, IntoParams)]
pub(crate) struct CorrectRequest {
    /// The correction's id. The default is a hash of its rows.
    id: Option<String>,
    /// Reports what would change, without applying the correction.
    dry_run: Option<bool>,
    /// The id of an earlier correction to revert in the same epoch.
    replaces: Option<String>,
    /// Applies the rows only if they have this `digest`, as returned by a dry run.
    expect: Option<String>,
    /// The time zone of dates and local times, or `billing` for the billing zone. The default is UTC.
    tz: Option<String>,
}

/// The outcome of applying, previewing or reverting a correction. `moved` is the total change of each metric, and
/// `rows` has the first 1,000 changes by ad and minute.
#[derive(Serialize, ToSchema)]
pub(crate) struct Corrected {
    id: String,
    /// The outcome: `applied`, `dry_run`, `already_applied` or `reverted`.
    #[schema(value_type = String)]
    status: Status,
    digest: Option<String>,
    replaces: Option<String>,
    same_as: Vec<String>,
    epoch: u64,
    #[schema(value_type = Option<BTreeMap<String, u64>>)]
    contents: Option<Contents>,
    #[serde(flatten)]
    totals: Totals,
    unknown: usize,
    unknown_ids: Vec<String>,
    revived: usize,
    revived_ids: Vec<String>,
    warnings: Vec<String>,
    #[schema(value_type = Vec<ResultRow>)]
    rows: Spliced,
}

#[derive(Deserialize, IntoParams)]
pub(crate) struct ListRequest {
    /// Lists only the corrections that were applied after this epoch. Pass a page's last epoch to get the next page.
    after: Option<u64>,
    /// `desc` lists the newest first, and `after` then goes on to older ones. The default is `asc`.
    #[param(inline)]
    order: Option<Order>,
    /// How many corrections to list. The default is 1,000.
    #[param(minimum = 1, maximum = 10000)]
    limit: Option<usize>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct CorrectionList {
    epoch: u64,
    corrections: Vec<CorrectionEntry>,
    more: bool,
}

#[derive(Serialize, ToSchema)]
struct CorrectionEntry {
    id: String,
    /// The correction's status: `applied` or `reverted`.
    status: &'static str,
    epoch: u64,
    arrived: Option<String>,
    reverted_epoch: Option<u64>,
    /// The names of the tokens that applied and reverted the correction.
    by: Option<String>,
    reverted_by: Option<String>,
    #[schema(value_type = BTreeMap<String, u64>)]
    contents: Contents,
}

pub(crate) async fn post(mut call: Call, request: CorrectRequest) -> Answer<Corrected> {
    let (body, server, CorrectRequest { id, dry_run, replaces, expect, tz }) =
        (call.take_body(), &call.server, request);
    let (given, dry_run) = (id.filter(|id| !id.is_empty()), dry_run == Some(true));
    given.as_deref().map(check_correction_id).transpose().map_err(|why| Code::BadParameter.because(why))?;
    let (shared, by) = (Arc::clone(server), call.params.by());
    let (reading, bills_in_utc) = reading_in(server, tz)?;
    let (posted, receipt) = in_turn(&server.correctors, move || {
        let body = body;
        let mut diff = read_diff(&body.source, &reading)?;
        let correction = diff.corrections.remove(&0).unwrap_or_default();
        if correction == Default::default() {
            return Err(Code::BadBody.because("the diff file has no rows"));
        }
        let digest = correction_id(&correction);
        if let Some(expected) = expect.filter(|expected| *expected != digest) {
            return Err(Code::Changed.because(format!(
                "the rows have the digest {digest}, not {expected:?}, so nothing was applied; preview them again"
            )));
        }
        diff.warnings.extend(diff.zoneless_dates.iter().filter(|_| !bills_in_utc));
        let schedule = shared.service()?.state().schedule.clone();
        let idle_blocks = correction.blocks.iter().filter(|block| !schedule.at(minute_of(block.from_ms)).blocked).count();

        let is_free = |event: Event<'_>| event.price_micros.is_none() || event.pricing.is_none();
        let free_asserts = correction.actions.iter().filter(|(_, it)| matches!(it, Action::Assert(it) if is_free(it.record().event()))).count();
        let is_ownerless = |it: &Action| matches!(it, Action::Assert(it) if it.record().event().dimensions[Dimension::AdvertiserId as usize].is_empty());
        let ownerless_asserts = correction.actions.iter().filter(|(_, it)| is_ownerless(it)).count();
        let contents = Some(Contents::from(&correction));
        let request = CorrectionRequest { id: given, correction, replaces: replaces.clone(), dry_run, source: ingest::SOURCE.into(), warnings: diff.warnings, mark: None, by };
        let receipt = shared.service()?.correct(request)?.wait()?;
        // The rows are read again if they are needed, because a copy of a large correction would take much memory.
        let actions = || read_diff(&body.source, &reading).ok()?.corrections.remove(&0).map(|it| it.actions);
        let service = shared.service()?;
        let is_overruled = receipt.status == Status::AlreadyApplied && actions().is_some_and(|it| would_move(service, it));
        Ok((Posted { contents, digest: Some(digest), replaces, idle_blocks, free_asserts, ownerless_asserts, is_overruled }, receipt))
    })
    .await?;
    report(server, posted, receipt).await
}

/// Returns the reading of a posted file whose dates are in the zone `tz`, and whether the billing zone is UTC.
pub(super) fn reading_in(server: &ServerState, tz: Option<String>) -> Result<(Reading, bool), ApiError> {
    let billing_zone = &server.settings.billing.tz.1;
    // A `+` in a UTC offset that the client did not escape was decoded as a space, so restore it.
    let zone = match tz.map(|zone| zone.replace(' ', "+")).as_deref() {
        None | Some("") => None,
        Some("billing") => Some(billing_zone.clone()),
        Some(name) => Some(parse_zone(name).map_err(|why| Code::BadParameter.because(format!("tz: {why}")))?),
    };
    let bills_in_utc = billing_zone.to_fixed_offset().is_ok_and(|offset| offset.is_zero());
    Ok((zone.into_iter().fold(server.settings.reading.clone(), Reading::in_zone), bills_in_utc))
}

/// Returns whether these voids, asserts and scores would change a count if they were applied anew.
fn would_move(service: &Service, actions: Vec<(Key, Action)>) -> bool {
    // No stored correction has an empty id, so this dry run is never taken for one that was already applied.
    let (id, correction) = (Some(String::new()), Correction { actions, ..Correction::default() });
    let tried = service.correct(CorrectionRequest { id, correction, dry_run: true, ..Default::default() });
    tried.and_then(Pending::wait).is_ok_and(|it| !it.published.snapshot.minutes.is_empty())
}

/// Returns how many ads a correction changed in rows without an advertiser, although those ads have an advertiser on
/// the affected days. Such a change does not reach the advertiser's bill.
fn unowned_ads(Snapshot { counts, changes, minutes, .. }: &Snapshot) -> Result<usize, ApiError> {
    let by = [Dimension::AdId, Dimension::AdvertiserId].map(By::Dimension).into();
    let mut query = Query { by, ..Query::default() };
    let has_advertiser = |row: &Row| row.labels.texts().nth(1).is_some_and(|it| !it.is_empty());
    let mut ownerless = query.clone();
    ownerless.filter.require(Dimension::AdvertiserId, [String::new()]);
    let moved = changes.table(&ownerless, usize::MAX)?;
    let unowned = moved.rows().filter(|row| row.metrics != Metrics::default());
    query.filter.require(Dimension::AdId, unowned.map(|row| row.labels.first().to_owned()));
    let days = Vec::from_iter(minutes.iter().map(|minute| minute / DAY * DAY));
    query.minutes = days.first().map_or(0, |first| *first)..days.last().map_or(0, |last| last + DAY);
    let owned = counts.table(&query, usize::MAX)?;
    Ok(BTreeSet::from_iter(owned.rows().filter(has_advertiser).map(|row| row.labels.first().to_owned()))
        .len())
}

/// Returns whether a correction has taken events from an advertiser and given events to none.
fn leaves_a_bill(changes: &Counts) -> Result<bool, ApiError> {
    let table = changes
        .table(&Query { by: vec![By::Dimension(Dimension::AdvertiserId)], ..Query::default() }, usize::MAX)?;
    let events = |Metrics { clicks, impressions, conversions, .. }| clicks + impressions + conversions;
    let moves = |is_owned: bool, sign: i64| {
        table
            .rows()
            .any(|row| row.labels.first().is_empty() != is_owned && events(row.metrics).signum() == sign)
    };
    Ok(moves(true, -1) && moves(false, 1))
}

pub(crate) async fn revert(Call { server, name, params, .. }: Call, _: NoParams) -> Answer<Corrected> {
    let receipt = server.service()?.revert(name, params.by())?.receipt().await?;
    report(&server, Posted::default(), receipt).await
}

pub(crate) async fn list(
    call: Call,
    ListRequest { after, order, limit }: ListRequest,
) -> Answer<CorrectionList> {
    let (state, limit) = (call.server.service()?.state(), limit.unwrap_or(1000));
    let (all, place) = (&state.corrections, |epoch| state.corrections.partition_point(|it| it.epoch < epoch));
    let mut later = order
        .unwrap_or(Order::Asc)
        .following(all, after.map(|epoch| place(epoch)..place(epoch.saturating_add(1))));
    let corrections = later.by_ref().take(limit).map(|(_, it)| CorrectionEntry {
        id: it.id.clone(),
        status: if it.reverted_epoch.is_some() { "reverted" } else { "applied" },
        epoch: it.epoch,
        arrived: format_instant(it.arrival_ms),
        reverted_epoch: it.reverted_epoch,
        by: state.authors.get(&it.epoch).cloned(),
        reverted_by: it.reverted_epoch.and_then(|epoch| state.authors.get(&epoch)).cloned(),
        contents: it.contents,
    });
    let epoch = state.history.latest().snapshot.epoch;
    Ok(Reply::json(&CorrectionList {
        epoch,
        corrections: corrections.collect(),
        more: later.next().is_some(),
    }))
}

/// Builds the response that says what a correction changed, in total and by ad and minute. The correction has already
/// been carried out, so under load this waits for a permit rather than refusing the request.
async fn report(
    server: &ServerState,
    Posted { contents, digest, replaces, idle_blocks, free_asserts, ownerless_asserts, is_overruled }: Posted,
    receipt: Receipt,
) -> Answer<Corrected> {
    let ((max_bytes, folder), declarations) = (server.spill(), server.settings.declarations.clone());
    in_turn(&server.correctors, move || {
        let Snapshot { epoch, counts, changes, unknown_voids, revived, .. } = &*receipt.published.snapshot;
        let mut lowered = Vec::new();
        let note = |row: Row| lowered.extend((row.metrics.clicks < 0).then_some((row.labels, row.time)));
        let Moved { totals, lines, has_lowered_cost, question } =
            sum_up(&receipt.published.snapshot, ["ad_id", "1m"], &declarations, (max_bytes, &folder), note)?;

        // Query one minute at a time, because one query for all these ads over the whole span could have very many
        // rows.
        lowered.sort_unstable_by_key(|(_, time)| *time);
        let mut negative = 0;
        for rows in lowered.chunk_by(|a, b| a.1 == b.1) {
            let mut query = Query { minutes: rows[0].1..rows[0].1 + 1, ..question.at(0) };
            query.filter.require(Dimension::AdId, rows.iter().map(|(ad, _)| ad.first().to_owned()));
            negative += counts.table(&query, usize::MAX)?.rows().filter(|row| row.metrics.clicks < 0).count();
        }
        let warnings = [
            (negative, "the clicks of an ad and minute are below zero"),
            (idle_blocks, "a block does nothing in minutes for which the blocked rule is off"),
            (
                if contents.is_some_and(|it| it.adjustments > 0) {
                    unowned_ads(&receipt.published.snapshot)?
                } else {
                    0
                },
                "an ad that has an advertiser was adjusted without advertiser_id, so no bill has moved",
            ),
            (
                if has_lowered_cost { free_asserts } else { 0 },
                "an assert without price and pricing takes the whole cost from its event",
            ),
            (
                if ownerless_asserts > 0 && leaves_a_bill(changes)? { ownerless_asserts } else { 0 },
                "an assert without advertiser_id takes its event off its advertiser's bill",
            ),
            (
                is_overruled.into(),
                "a later correction has overruled these rows; to apply them again, give a new id",
            ),
        ];
        let warnings = warnings
            .iter()
            .filter(|(cases, _)| *cases > 0)
            .map(|(cases, what)| format!("{what} ({cases} in all)"));
        let ids = |keys: &[Key]| keys.iter().take(LISTED).map(|key| key.id().to_string()).collect();
        let answer = Corrected {
            id: receipt.id,
            status: receipt.status,
            digest,
            replaces,
            same_as: receipt.same_as,
            epoch: *epoch,
            contents,
            totals,
            unknown: unknown_voids.len(),
            unknown_ids: ids(unknown_voids),
            revived: revived.len(),
            revived_ids: ids(revived),
            warnings: warnings.chain(receipt.warnings.messages()).collect(),
            rows: [],
        };
        Ok(Reply::with_rows(Format::JsonLines, *epoch, &[], &answer, lines))
    })
    .await
}

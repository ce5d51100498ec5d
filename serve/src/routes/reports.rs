//! The audit reports: `GET /v1/settling` (how soon events arrived), `/v1/seams` (how many rows passed each stage of the
//! pipeline) and `/v1/bridge` (how the auctions won relate to the beacons billed).

use std::collections::BTreeMap;

use clicktally_app::{DELAYS, SeamRow, Stage, Unmatched, check_seams};
use clicktally_connectors::format_instant;
use clicktally_dataflow::{Filter, Kind, minute_of};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::http::{Answer, Call, Code, Heading, NoParams, Reply, parse_word};

#[derive(Deserialize, IntoParams)]
pub(crate) struct SettlingRequest {
    /// The type of event. The default is `click`.
    r#type: Option<String>,
    /// How many events the range should have. With it, the response has a `deficit` and a `verdict`.
    expected: Option<u64>,
    /// How long no event must have arrived for a deficit to count as `lost` rather than `late`. The default is a
    /// quarter of the time since the range ended, but at least a minute and at most an hour.
    recent: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct SettlingCurve {
    #[serde(flatten)]
    heading: Heading,
    r#type: &'static str,
    curve: Vec<CurvePoint>,
    now: u64,
    last_arrived: Option<String>,
    recent: RecentArrivals,
    #[serde(skip_serializing_if = "Option::is_none")]
    expected: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    deficit: Option<i64>,
    /// Whether the expected events are `complete`, `late` or `lost`. It is present only with `expected`.
    #[serde(skip_serializing_if = "Option::is_none")]
    verdict: Option<&'static str>,
}

#[derive(Serialize, ToSchema)]
struct CurvePoint {
    after: &'static str,
    known: u64,
    r#final: bool,
}

#[derive(Serialize, ToSchema)]
struct RecentArrivals {
    since: Option<String>,
    arrived: u64,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Seams {
    #[serde(flatten)]
    heading: Heading,
    flagged: usize,
    rows: Vec<SeamRow>,
}

#[derive(Deserialize, IntoParams)]
pub(crate) struct BridgeRequest {
    /// The event type of the beacons. The default is `impression`.
    r#type: Option<String>,
    /// How many unmatched auctions of each kind to list. The default is 100.
    #[param(minimum = 0, maximum = 10000)]
    limit: Option<usize>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct BridgeAnswer {
    #[serde(flatten)]
    heading: Heading,
    steps: Vec<Stage>,
    unmatched: BTreeMap<&'static str, UnmatchedAuctions>,
}

#[derive(Default, Serialize, ToSchema)]
struct UnmatchedAuctions {
    count: u64,
    auctions: Vec<Auction>,
}

#[derive(Serialize, ToSchema)]
struct Auction {
    exchange: String,
    auction_id: String,
    imp_id: String,
    ad_id: String,
    ts: Option<String>,
}

pub(crate) async fn settling(call: Call, request: SettlingRequest) -> Answer<SettlingCurve> {
    let ((minutes, filter), expected) = (call.selection()?, request.expected);
    let kind: Kind = parse_word("type", request.r#type.as_deref().unwrap_or("click"))?;
    let recent = request.recent.as_deref().map(clicktally_connectors::parse_duration).transpose();
    let recent = recent.map_err(|why| Code::BadParameter.because(format!("recent: {why}")))?;
    call.server
        .report(move |app| {
            let (raw_events, now_ms) = (app.service.raw_events()?, jiff::Timestamp::now().as_millisecond());
            let age_ms = now_ms - i64::from(minutes.end) * 60_000;
            let default_ms = (age_ms / 4).clamp(60_000, 3_600_000);
            let since_ms = now_ms - recent.map_or(default_ms, |it| it.as_millis().min(now_ms as u128) as i64);
            let curve = clicktally_app::settling(&raw_events, minutes.clone(), kind, &filter, since_ms)?;
            let points = DELAYS.into_iter().zip(curve.known);
            let points = points.map(|((after, delay), known)| CurvePoint {
                after,
                known,
                r#final: age_ms >= i64::from(delay) * 60_000,
            });
            let deficit =
                expected.map(|expected| i64::try_from(expected).unwrap_or(i64::MAX) - curve.now as i64);
            let missing = if curve.recent > 0 || age_ms < 0 { "late" } else { "lost" };
            Ok(Reply::json(&SettlingCurve {
                heading: Heading::new(raw_events.at.snapshot.epoch, &minutes),
                r#type: kind.word(),
                curve: points.collect(),
                now: curve.now,
                last_arrived: format_instant(curve.last_ms),
                recent: RecentArrivals { since: format_instant(since_ms), arrived: curve.recent },
                expected,
                deficit,
                verdict: deficit.map(|deficit| if deficit <= 0 { "complete" } else { missing }),
            }))
        })
        .await
}

pub(crate) async fn seams(Call { server, params, .. }: Call, _: NoParams) -> Answer<Seams> {
    // Arrival times are wall-clock times, even if the server's clock follows event time.
    let now = minute_of(jiff::Timestamp::now().as_millisecond());
    let minutes = params.question(&params.ranged_words())?.window.at(now);
    server
        .report(move |app| {
            let (epoch, rows) = check_seams(app, minutes.clone())?;
            let flagged = rows.iter().filter(|row| !row.flags.is_empty()).count();
            Ok(Reply::json(&Seams { heading: Heading::new(epoch, &minutes), flagged, rows }))
        })
        .await
}

pub(crate) async fn bridge(call: Call, request: BridgeRequest) -> Answer<BridgeAnswer> {
    let ((minutes, filter), limit) = (call.selection()?, request.limit.unwrap_or(100));
    let kind = parse_word("type", request.r#type.as_deref().unwrap_or("impression"))?;
    if matches!(kind, Kind::Win | Kind::WinNotice) {
        return Err(Code::BadParameter.because("type: give that of the beacons, such as impression"));
    }
    call.server
        .report(move |app| {
            let (raw_events, mut unmatched) =
                (app.service.raw_events()?, BTreeMap::<_, UnmatchedAuctions>::new());
            let steps = clicktally_app::bridge(
                &raw_events,
                minutes.clone(),
                kind,
                &filter,
                |Unmatched { what, event }| {
                    let UnmatchedAuctions { count, auctions } = unmatched.entry(what).or_default();
                    *count += 1;
                    if auctions.len() < limit {
                        let [exchange, auction_id, imp_id] =
                            event.auction.unwrap_or_default().map(str::to_owned);
                        let (ad_id, ts) = (event.dimensions[0].to_owned(), format_instant(event.ts_ms));
                        auctions.push(Auction { exchange, auction_id, imp_id, ad_id, ts });
                    }
                    Ok(())
                },
            )?;
            // Only the unfiltered report on impressions updates the `bridge_ratio` metric.
            if filter == Filter::default() && kind == Kind::Impression {
                app.last.lock().funnel.clone_from(&steps);
            }
            Ok(Reply::json(&BridgeAnswer {
                heading: Heading::new(raw_events.at.snapshot.epoch, &minutes),
                steps,
                unmatched,
            }))
        })
        .await
}

//! `GET /v1/settling`, `/v1/seams` and `/v1/bridge`.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use clicktally_connectors::format_minute;
use clicktally_dataflow::{Event, Filter, Kind, Minute, Window, minute_of};
use clicktally_engine::audit::{DELAYS, Unmatched};
use clicktally_engine::service::{CheckedCounters, IngestCounters, Service};
use serde_json::{Value, json};
use warp::reply::Response;

use crate::app::App;
use crate::error::{ApiError, Code};
use crate::params::Params;
use crate::render::{self, format_instant, json_response};

pub(crate) async fn settling(app: &Arc<App>, params: Params) -> Result<Response, ApiError> {
    let ((minutes, filter), kind) = (super::selection(app, &params)?, super::kind(&params, Kind::Click)?);
    let expected = params.number("expected", 0..=i64::MAX as u64)?;
    let recent = params.get("recent").map(clicktally_connectors::parse_duration).transpose();
    let recent = recent.map_err(|why| Code::BadParameter.because(format!("recent: {why}")))?;
    super::report(app, move |_, service| {
        let (raw_events, now_ms) = (service.raw_events()?, jiff::Timestamp::now().as_millisecond());
        let age_ms = now_ms - i64::from(minutes.end) * 60_000;
        let default_ms = (age_ms / 4).clamp(60_000, 3_600_000);
        let recent_ms = recent.map_or(default_ms, |it| it.as_millis().min(now_ms as u128) as i64);
        let curve = raw_events.settling(minutes.clone(), kind, &filter, now_ms - recent_ms)?;
        let mut answer = render::heading(raw_events.at.snapshot.epoch, &minutes);
        let point = |((after, delay), known): ((&str, u32), u64)| {
            json!({"after": after, "known": known, "final": age_ms >= i64::from(delay) * 60_000})
        };
        answer["type"] = json!(kind);
        answer["curve"] = DELAYS.into_iter().zip(curve.known).map(point).collect();
        (answer["now"], answer["last_arrived"]) = (curve.now.into(), format_instant(curve.last_ms).into());
        answer["recent"] = json!({"since": format_instant(now_ms - recent_ms), "arrived": curve.recent});
        if let Some(expected) = expected {
            let deficit = expected as i64 - curve.now as i64;
            let verdict = if deficit <= 0 { "complete" } else if curve.recent > 0 || age_ms < 0 { "late" } else { "lost" };
            (answer["expected"], answer["deficit"], answer["verdict"]) = (expected.into(), deficit.into(), verdict.into());
        }
        Ok(json_response(&answer))
    })
    .await
}

pub(crate) async fn seams(app: &Arc<App>, params: Params) -> Result<Response, ApiError> {
    // Rows come by the wall clock, whatever the server's follows.
    let window: Window = params.question(&params.ranged_words())?.window;
    let minutes = window.at(minute_of(jiff::Timestamp::now().as_millisecond()));
    super::report(app, move |app, service| {
        let (epoch, rows) = seam_rows(app, service, minutes.clone())?;
        let mut answer = render::heading(epoch, &minutes);
        answer["flagged"] = rows.iter().filter(|row| row["flags"] != json!([])).count().into();
        answer["rows"] = rows.into();
        Ok(json_response(&answer))
    })
    .await
}

pub(crate) fn seam_rows(
    app: &App,
    service: &Service,
    minutes: Range<Minute>,
) -> Result<(u64, Vec<Value>), ApiError> {
    let sinks = app.feeds.get().map(|feeds| feeds.sink_statuses()).unwrap_or_default();
    let ((epoch, seams), archive_problem) = (service.seams(minutes)?, service.storage().archive_problem);
    let spell = |CheckedCounters { hour, source, seam, archived, is_due }: CheckedCounters| {
        let IngestCounters { refused, rejected, logged, counted, lost, epochs } = seam;
        let mut flags = Vec::new();
        flags.extend((lost > 0).then(|| format!("Kafka → received: {lost} offsets were lost")));
        if archived > logged || (archived < logged && is_due) {
            flags.push(format!("logged → archived: the archive has {archived} of {logged} rows"));
        } else if archived < logged && archive_problem.is_some() {
            flags.push("logged → archived: rows wait, and the archive cannot be written".into());
        }
        let mut delivered = BTreeMap::new();
        for (name, sink) in &sinks {
            let has_all = epochs.is_none_or(|(_, last)| sink.epoch >= Some(last));
            delivered.insert(name, has_all.then_some(counted));
            flags.extend(
                (!has_all && sink.problem.is_some())
                    .then(|| format!("counted → delivered: rows wait, and {name} cannot be written")),
            );
        }
        json!({
            "time": format_minute(hour), "source": source, "received": refused + rejected + logged, "refused": refused,
            "rejected": rejected, "logged": logged, "duplicate": logged - counted, "counted": counted, "archived": archived,
            "delivered": delivered, "lost": lost, "flags": flags,
        })
    };
    Ok((epoch, seams.into_iter().map(spell).collect()))
}

pub(crate) async fn bridge(app: &Arc<App>, params: Params) -> Result<Response, ApiError> {
    let ((minutes, filter), kind) =
        (super::selection(app, &params)?, super::kind(&params, Kind::Impression)?);
    if matches!(kind, Kind::Win | Kind::WinNotice) {
        return Err(Code::BadParameter.because("type: give that of the beacons, such as impression"));
    }
    let limit = params.number("limit", 0..=10_000)?.unwrap_or(100) as usize;
    super::report(app, move |app, service| {
        let (raw_events, mut unmatched) = (service.raw_events()?, BTreeMap::<_, (u64, Vec<Value>)>::new());
        let funnel = raw_events.bridge(minutes.clone(), kind, &filter, |Unmatched { what, event }| {
            let (count, listed) = unmatched.entry(what).or_default();
            *count += 1;
            listed.extend((listed.len() < limit).then(|| format_auction(&event)));
            Ok(())
        })?;
        let mut answer = render::heading(raw_events.at.snapshot.epoch, &minutes);
        answer["steps"] = json!(funnel);
        answer["unmatched"] = unmatched
            .into_iter()
            .map(|(what, (count, rows))| (what, json!({"count": count, "auctions": rows})))
            .collect();
        if filter == Filter::default() && kind == Kind::Impression {
            app.audits.last().funnel = funnel;
        }
        Ok(json_response(&answer))
    })
    .await
}

fn format_auction(event: &Event<'_>) -> Value {
    let [exchange, auction_id, imp_id] = event.auction.unwrap_or_default();
    json!({
        "exchange": exchange, "auction_id": auction_id, "imp_id": imp_id, "ad_id": event.dimensions[0],
        "ts": format_instant(event.ts_ms),
    })
}

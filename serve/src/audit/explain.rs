//! `GET /v1/explain`.

use std::sync::Arc;

use clicktally_connectors::{format_event, format_minute};
use clicktally_dataflow::{ALL_TIME, Dimension, Event, Filter, Id, Key, Kind, Query};
use clicktally_engine::audit::{Explained, Explanation, Subject};
use serde_json::{Value, json};
use warp::reply::Response;

use crate::app::App;
use crate::error::{ApiError, Code};
use crate::params::Params;
use crate::render::{self, format_instant, json_response};

pub(crate) async fn get(app: &Arc<App>, params: Params) -> Result<Response, ApiError> {
    let ((mut minutes, filter), kind) = (super::selection(app, &params)?, super::kind(&params, Kind::Click)?);
    let key = params
        .get("click_id")
        .or(params.get("event_id"))
        .map(|id| Key::new(kind, Id::new(id.trim())))
        .transpose();
    let key = key.map_err(|error| Code::BadParameter.because(format!("click_id: {error}")))?;
    if key.is_some() && ["from", "to", "last"].iter().all(|name| params.get(name).is_none()) {
        minutes = ALL_TIME;
    }
    // An advertiser's token is not shown a copy that names another advertiser.
    let visible = if params.sees_all() { Filter::default() } else { filter.only(Dimension::AdvertiserId) };
    let limit = params.number("limit", 1..=10_000)?.unwrap_or(1000) as usize;
    let after = params.get("cursor").map(str::to_owned);
    if after.as_ref().is_some_and(|it| it.len() < 16 || !it.bytes().all(|byte| byte.is_ascii_hexdigit())) {
        return Err(Code::BadParameter.because("cursor: give the one that the page before ended with"));
    }
    super::report(app, move |app, service| {
        let (query, is_one) =
            (Query { minutes: minutes.clone(), filter: filter.clone(), ..Query::default() }, key.is_some());
        let max_events = app.settings.limits.scanned_clicks.div_ceil(super::WEIGHT);
        let Explanation { at, events, adjustments } =
            service.explain(Subject { minutes, kind, filter, key }, max_events)?;
        let count = |test: fn(&Explained) -> bool| events.iter().filter(|event| test(event)).count() as i64;
        let (counted, adjusted) =
            (count(|it| !it.is_voided), adjustments.iter().map(|(_, it)| it.clicks).sum::<i64>());

        let mut answer = render::heading(at.snapshot.epoch, &query.minutes);
        answer[format!("{kind}s").replace("ys", "ies")] = (counted + adjusted).into();
        let invalid = count(|it| it.invalid.is_some());
        answer["made_of"] =
            json!({"counted": counted - invalid, "invalid": invalid, "adjustments": adjusted});
        answer["voided"] = count(|it| it.is_voided).into();
        if kind == Kind::Click && !is_one {
            let served = at.snapshot.counts.table(&query, 1)?.rows().next().unwrap_or_default().metrics;
            if (served.clicks, served.invalid_clicks) != (counted + adjusted, invalid) {
                answer["warnings"] = json!([format!(
                    "{} clicks are served, {} of them invalid; run `clicktally reconcile`",
                    served.clicks, served.invalid_clicks
                )]);
            }
        }
        let later = &events
            [events.partition_point(|event| after.as_ref().is_some_and(|after| cursor(event) <= *after))..];
        answer["cursor"] = later.get(limit).map(|_| cursor(&later[limit - 1])).into();
        answer["events"] = later.iter().take(limit).map(|event| spell(event, &visible)).collect();
        let spell = |(id, adjustment): &(String, clicktally_dataflow::Adjustment)| {
            let mut row: Value =
                Dimension::ALL.iter().map(|it| it.word()).zip(adjustment.dimensions.clone()).collect();
            (row["time"], row["clicks"]) =
                (format_minute(adjustment.minute).into(), adjustment.clicks.into());
            (row["cost"], row["correction"]) = (adjustment.cost.to_string().into(), id.as_str().into());
            row
        };
        answer["adjustments"] = adjustments
            .iter()
            .filter(|_| after.is_none())
            .take(app.settings.limits.rows)
            .map(spell)
            .collect();
        Ok(json_response(&answer))
    })
    .await
}

/// These sort as their events do.
fn cursor(event: &Explained) -> String {
    let record = event.record.record();
    record.key().iter().fold(format!("{:016x}", record.ts_ms()), |text, byte| text + &format!("{byte:02x}"))
}

fn spell(
    explained @ Explained { record, is_voided, invalid, copies, lost, first, correction }: &Explained,
    visible: &Filter,
) -> Value {
    let event = record.record().event();
    let mut row = format_copy(&event);
    row["status"] = if *is_voided {
        "voided"
    } else if invalid.is_some() {
        "invalid"
    } else {
        "counted"
    }
    .into();
    (row["reason"], row["correction"], row["late"], row["copies"]) =
        (json!(invalid), json!(correction), event.late.into(), (*copies).into());
    let lost = lost.iter().map(|copy| copy.record()).filter(|copy| visible.passes(copy.dimensions()));
    row["lost"] = lost.map(|copy| format_copy(&copy.event())).collect();
    row["cost"] = explained.cost().to_string().into();
    row["epoch"] = first.as_ref().map(|(epoch, ..)| *epoch).into();
    row["arrived"] = first.as_ref().and_then(|(_, arrival_ms, _)| format_instant(*arrival_ms)).into();
    row["source"] = first.as_ref().map(|(.., source)| source.as_str()).into();
    row
}

fn format_copy(event: &Event<'_>) -> Value {
    let mut row = format_event(&Event { bot: false, ..*event });
    if event.kind == Kind::Click {
        row["click_id"] = event.id.to_string().into();
    }
    row
}

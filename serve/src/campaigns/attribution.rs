//! `GET /v1/attribution`.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use clicktally_connectors::parse_duration;
use clicktally_dataflow::{ALL_TIME, By, Dimension, Event, Minute, Query, QueryError};
use clicktally_engine::Snapshot;
use clicktally_engine::audit::Credit;
use serde_json::{Value, json};
use warp::reply::Response;

use crate::app::App;
use crate::audit;
use crate::error::{ApiError, Code};
use crate::params::Params;
use crate::render::{self, format_instant, json_response};

/// Epochs wait for its scans, so it passes over at most so many times the events that it may hold.
const PASSED_OVER: usize = 10;

pub(crate) async fn get(app: &Arc<App>, params: Params) -> Result<Response, ApiError> {
    let mut words = params.ranged_words();
    words.by.get_or_insert_with(|| "ad_id".into());
    let (question, spelled) = (params.question(&words)?, params.get("window").unwrap_or("7d").to_owned());
    let window = window(&spelled)?;
    let dimension = |by: &By| {
        if let By::Dimension(it) = by {
            Ok(*it)
        } else {
            Err(Code::BadParameter.because("by: a click that is credited has no reason; give dimensions"))
        }
    };
    let by: Vec<Dimension> = question.by.iter().map(dimension).collect::<Result<_, _>>()?;
    let limit = params.number("limit", 0..=10_000)?.unwrap_or(100) as usize;
    audit::report(app, move |app, service| {
        let (latest, limits) = (service.state().history.latest().snapshot.clone(), &app.settings.limits);
        let Query { minutes, filter, .. } = question.at(latest.now);
        check_size(&latest, minutes.start.saturating_sub(window)..minutes.end, limits.scanned_clicks)?;

        // An advertiser is shown neither another's conversion nor another's click.
        let own = filter.only(Dimension::AdvertiserId);
        let is_foreign = |event: &Event<'_>| {
            !params.sees_all()
                && !event.dimensions[Dimension::AdvertiserId as usize].is_empty()
                && !own.passes(event.dimensions.map(str::as_bytes))
        };
        let mut report = Report { by, limit, ..Report::default() };
        let max_events = limits.scanned_clicks.div_ceil(audit::WEIGHT);
        let at = service.attribute(minutes.clone(), window, max_events, |mut credit| {
            credit.click.take_if(|click| is_foreign(click));
            let dimensions = credit.click.unwrap_or(credit.conversion).dimensions;
            if !is_foreign(&credit.conversion) && filter.passes(dimensions.map(str::as_bytes)) {
                report.add(&credit);
            }
        })?;
        if report.rows.len() > limits.rows {
            return Err(QueryError::TooManyRows(limits.rows).into());
        }
        let mut answer = render::heading(at.snapshot.epoch, &minutes);
        answer["window"] = spelled.into();
        report.write(&mut answer);
        Ok(json_response(&answer))
    })
    .await
}

fn window(text: &str) -> Result<Minute, ApiError> {
    match parse_duration(text).map(|it| it.as_secs()) {
        Ok(seconds) if seconds % 60 == 0 && seconds <= 366 * 86_400 => Ok((seconds / 60) as Minute),
        _ => Err(Code::BadParameter.because("window: give whole minutes, hours or days, up to 366d")),
    }
}

fn check_size(latest: &Snapshot, minutes: Range<Minute>, max_events: usize) -> Result<(), ApiError> {
    let minutes = minutes.start.max(latest.horizon)..minutes.end.min(ALL_TIME.end);
    let table = latest.counts.table(&Query { minutes, ..Query::default() }, 1)?;
    let all = table.rows().next().unwrap_or_default().metrics;
    let events = all.clicks + all.impressions + all.deliveries + all.conversions;
    if events.max(0) as usize > max_events.saturating_mul(PASSED_OVER) {
        let why = "the range and its window have too many events; shorten them, or raise scanned_clicks";
        return Err(Code::TooManyClicks.because(why));
    }
    Ok(())
}

#[derive(Default)]
struct Report {
    by: Vec<Dimension>,
    /// The longest that each list may be.
    limit: usize,
    /// Conversions by click id, and by user.
    rows: BTreeMap<Vec<String>, [u64; 2]>,
    credits: Vec<Value>,
    unattributed: Vec<Value>,
    all_unattributed: u64,
}

impl Report {
    fn add(&mut self, credit: &Credit<'_>) {
        let list = if let Some(click) = credit.click {
            let labels = self.by.iter().map(|&it| click.dimensions[it as usize].to_owned()).collect();
            self.rows.entry(labels).or_default()[usize::from(!credit.is_named())] += 1;
            &mut self.credits
        } else {
            self.all_unattributed += 1;
            &mut self.unattributed
        };
        list.extend((list.len() < self.limit).then(|| spell(credit)));
    }

    fn write(self, answer: &mut Value) {
        let [named, last] = [0, 1].map(|rule| self.rows.values().map(|row| row[rule]).sum::<u64>());
        answer["total"] = json!({
            "conversions": named + last + self.all_unattributed, "by_click_id": named, "by_user": last,
            "unattributed": self.all_unattributed,
        });
        let row = |(labels, [named, last]): (Vec<String>, [u64; 2])| {
            let mut row: Value = self.by.iter().map(|it| it.word()).zip(labels).collect();
            (row["conversions"], row["by_click_id"], row["by_user"]) =
                ((named + last).into(), named.into(), last.into());
            row
        };
        answer["rows"] = self.rows.into_iter().map(row).collect();
        (answer["credits"], answer["unattributed"]) = (self.credits.into(), self.unattributed.into());
    }
}

fn spell(credit: &Credit<'_>) -> Value {
    let Event { id, ts_ms, user_id, click_id, .. } = credit.conversion;
    let mut row = json!({
        "event_id": id.to_string(), "ts": format_instant(ts_ms), "user_id": user_id,
        "click_id": click_id.map(|id| id.to_string()),
    });
    if let Some(click) = credit.click {
        (row["click_id"], row["click_ts"], row["ad_id"]) =
            (click.id.to_string().into(), format_instant(click.ts_ms).into(), click.dimensions[0].into());
        row["rule"] = if credit.is_named() { "click_id" } else { "user" }.into();
    }
    row
}

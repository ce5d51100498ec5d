//! `POST /v1/days/{date}/close`, `GET /v1/days` and `GET /v1/billing`.

use std::sync::Arc;

use clicktally_connectors::{Cell, Column, Format, Sheet, format_minute};
use clicktally_dataflow::{Dimension, Metric, Metrics, WarningKind, Warnings, minute_of};
use clicktally_engine::service::{RawEventReader, Service};
use clicktally_engine::{ClosedDay, Day, Line, Page};
use jiff::civil::Date;
use serde_json::{Value, json};
use warp::reply::Response;

use super::reconcile::{first_open, reconcile};
use crate::app::App;
use crate::error::{ApiError, Code};
use crate::params::Params;
use crate::render::{self, format_instant, json_response};

const METRICS: [Metric; 4] = [Metric::Clicks, Metric::InvalidClicks, Metric::BillableClicks, Metric::Cost];
const LABELS: [Dimension; 3] = [Dimension::AdvertiserId, Dimension::CampaignId, Dimension::AdId];

pub(crate) async fn close(app: &Arc<App>, date: &str, params: Params) -> Result<Response, ApiError> {
    let day = Day { is_forced: params.flag("force")?, ..day(app, date)? };
    if day.minutes.start > minute_of(jiff::Timestamp::now().as_millisecond()) {
        return Err(Code::NotSettled
            .because(format!("{} has not begun, and a close is for good; check the date", day.date)));
    }
    super::run(app, &app.audits.recounts, move |app, service| {
        let answer = |status: &str| {
            let closed = closed(service, &day.date)?;
            // A day that only this disk has would be lost with it, after it had been billed.
            if service.has_archive_elsewhere() {
                service.wait_until_archived(closed.epoch)?;
            }
            let mut answer = heading(&closed, true);
            answer["status"] = status.into();
            Ok(json_response(&answer))
        };
        if closed(service, &day.date).is_ok() {
            return answer("already_closed");
        }
        let raw_events = service.raw_events()?;
        if !day.is_forced {
            check_ready(app, &raw_events, &day)?;
        }
        service.close_day(
            Day { doubts: doubts(app, service, &raw_events, &day)?, ..day.clone() },
            &raw_events.at.snapshot,
        )?;
        drop(raw_events);
        answer("closed")
    })
    .await
}

/// Returns what makes a day doubtful just now.
fn doubts(
    app: &App,
    service: &Service,
    raw_events: &RawEventReader<'_>,
    day: &Day,
) -> Result<Warnings, ApiError> {
    let (mut doubts, totals) = (service.losses_since(day.minutes.start), raw_events.at.snapshot.totals);
    // A forced close should be quick, so it reads the raw events only if some day has such events.
    if !day.is_forced || totals.unpriced + totals.conflicts > 0 {
        match raw_events.doubts(&day.minutes) {
            Ok(found) => doubts.extend(found.iter()),
            Err(error) if day.is_forced => doubts.add(WarningKind::Unchecked, "", &error.to_string()),
            Err(error) => return Err(error.into()),
        }
    }
    let last = service.state().days.values().max_by_key(|it| it.epoch).map(|it| it.day.clone());
    if let Some(last) = last.filter(|last| (&last.tz, &last.currency) != (&day.tz, &day.currency)) {
        doubts.add(
            WarningKind::OtherSettings,
            "",
            &format!("{} in {} and {}", last.date, last.tz, last.currency),
        );
    }
    let files = app.watcher.get().map(|watcher| watcher.problems()).unwrap_or_default();
    doubts.add_many(WarningKind::RefusedFile, "", files.len() as u64, files.keys());
    let sources = app.feeds.get().map(|feeds| feeds.stopped_sources()).unwrap_or_default();
    doubts.add_many(WarningKind::StoppedSource, "", sources.len() as u64, sources);
    Ok(doubts)
}

fn check_ready(app: &App, raw_events: &RawEventReader<'_>, day: &Day) -> Result<(), ApiError> {
    let open = first_open(&raw_events.at.times);
    if open < day.minutes.end {
        let (open, end) = (format_minute(open), format_minute(day.minutes.end));
        let why = format!("the day ends at {end}, and the watermark is at {open}; wait, or add force=true");
        return Err(Code::NotSettled.because(why));
    }
    if day.minutes.start < raw_events.at.snapshot.horizon {
        return Err(
            Code::Gone.because("the day is behind the horizon, so it cannot be reconciled; add force=true")
        );
    }
    if reconcile(app, raw_events, day.minutes.clone())?["drift_rows"] != 0 {
        return Err(Code::Drift.because(
            "the day's counts differ from its raw records; run `clicktally reconcile --apply`, or add force=true",
        ));
    }
    Ok(())
}

pub(crate) fn list(app: &App, params: &Params) -> Result<Response, ApiError> {
    let state = app.service()?.state();
    let (epoch, days) = (
        state.history.latest().snapshot.epoch,
        state.days.values().map(|it| heading(it, params.sees_all())).collect::<Value>(),
    );
    Ok(json_response(&json!({"epoch": epoch, "tz": app.settings.billing.tz.0, "closed": days})))
}

pub(crate) async fn get(app: &Arc<App>, params: Params) -> Result<Response, ApiError> {
    let (date, filter) =
        (day(app, params.get("day").unwrap_or_default())?.date, params.question(&params.words())?.filter);
    let (format, max_rows) = (crate::reads::format(&params)?, app.settings.limits.rows);
    let of_restatements = match params.get("of") {
        None | Some("statement") => false,
        Some("restatements") => true,
        Some(_) => return Err(Code::BadParameter.because("of: give statement or restatements")),
    };
    super::report(app, move |_, service| {
        let (epoch, closed) = {
            let state = service.state();
            (
                state.history.latest().snapshot.epoch,
                state.days.get(&date).cloned().ok_or_else(|| open(&date))?,
            )
        };
        let (is_csv, mut totals, mut counts) = (format != Format::JsonLines, [Metrics::default(); 2], [0; 2]);
        let (mut statement, mut restatements) = (Vec::new(), Vec::new());
        let columns = || LABELS.iter().map(|it| Column::Text(it.word())).chain(METRICS.map(Column::of));
        let causes = [Column::Number("epoch"), Column::Text("arrived"), Column::Text("cause")];
        let mut sheets = [
            Sheet::new(&mut statement, format, columns().collect())?,
            Sheet::new(&mut restatements, format, causes.into_iter().chain(columns()).collect())?,
        ];
        service.read_day(&closed, |Page { epoch, arrival_ms, cause, lines }| {
            let (part, arrived) =
                (usize::from(cause.is_some()), format_instant(arrival_ms).unwrap_or_default());
            let cause = cause.as_ref().map(|it| {
                [Cell::Number(epoch as i64), Cell::Text(arrived.as_bytes()), Cell::Text(it.as_bytes())]
            });
            for Line { labels, clicks, invalid_clicks, cost } in lines.iter() {
                if filter.passes([labels[2], labels[1], labels[0]].map(str::as_bytes)) {
                    let metrics = Metrics { clicks, invalid_clicks, cost, ..Metrics::default() };
                    totals[part] += metrics;
                    counts[part] += 1;
                    if if is_csv { part == usize::from(of_restatements) } else { counts[part] <= max_rows } {
                        let cells = labels
                            .map(|it| Cell::Text(it.as_bytes()))
                            .into_iter()
                            .chain(METRICS.map(|it| Cell::of(it, metrics.get(it))));
                        sheets[part].row(cause.into_iter().flatten().chain(cells))?;
                    }
                }
            }
            Ok::<(), ApiError>(())
        })?;
        sheets.into_iter().try_for_each(Sheet::finish)?;
        let mut answer = heading(&closed, params.sees_all());
        answer["epoch"] = epoch.into();
        let doubts = if params.sees_all() { closed.day.doubts.messages() } else { Vec::new() };
        if is_csv {
            return Ok(crate::reads::finish(
                format,
                answer,
                doubts,
                if of_restatements { restatements } else { statement },
            ));
        }
        let mut current = totals[0];
        current += totals[1];
        for (name, total) in [("total", totals[0]), ("restated", totals[1]), ("current", current)] {
            answer[name] = render::metrics(&METRICS, &total);
        }
        let lines = restatements.split(|&byte| byte == b'\n');
        answer["restatements"] =
            lines.filter_map(|line| serde_json::from_slice::<Value>(line).ok()).collect();
        let cut = counts.iter().any(|&count| count > max_rows).then(|| {
            format!(
                "only the first {max_rows} rows are listed, though the totals are whole; format=csv has all"
            )
        });
        Ok(crate::reads::finish(format, answer, doubts.into_iter().chain(cut).collect(), statement))
    })
    .await
}

fn day(app: &App, date: &str) -> Result<Day, ApiError> {
    let (billing, bad) =
        (&app.settings.billing, || Code::BadParameter.because("give a day such as 2026-05-28"));
    let date = Date::strptime("%Y-%m-%d", date)
        .ok()
        .filter(|date| (2000..3000).contains(&date.year()))
        .ok_or_else(bad)?;
    let start = |date: Date| {
        date.to_zoned_datetime(billing.tz.1.clone()).map(|it| minute_of(it.timestamp().as_millisecond()))
    };
    let minutes = start(date).map_err(|_| bad())?..date.tomorrow().and_then(start).map_err(|_| bad())?;
    Ok(Day {
        date: date.to_string(),
        tz: billing.tz.0.clone(),
        minutes,
        currency: billing.currency.clone(),
        epoch: 0,
        is_forced: false,
        doubts: Warnings::default(),
    })
}

fn closed(service: &Service, date: &str) -> Result<ClosedDay, ApiError> {
    service.state().days.get(date).cloned().ok_or_else(|| open(date))
}

fn open(date: &str) -> ApiError {
    Code::NotClosed.because(format!(
        "{date} is not closed; POST /v1/days/{date}/close, or ask /v1/counts for its figures so far"
    ))
}

fn heading(ClosedDay { day, arrival_ms, restatements, .. }: &ClosedDay, sees_all: bool) -> Value {
    let mut heading = render::heading(day.epoch, &day.minutes);
    (heading["day"], heading["tz"], heading["currency"]) =
        (json!(day.date), json!(day.tz), json!(day.currency));
    (heading["statement_epoch"], heading["closed"]) = (day.epoch.into(), format_instant(*arrival_ms).into());
    (heading["forced"], heading["times_restated"]) =
        (day.is_forced.into(), sees_all.then_some(*restatements).into());
    // The doubts name ids and files of every advertiser.
    if sees_all {
        (heading["doubts"], heading["warnings"]) = (json!(day.doubts.counts()), day.doubts.messages().into());
    }
    heading
}

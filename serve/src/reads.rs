//! `GET /v1/counts`, `/v1/top` and `/v1/values`. Each reads one snapshot, so it is whole as of one epoch.

use clicktally_connectors::{Format, QueryParams, query_cells, query_columns};
use clicktally_dataflow::{Dimension, Metric, Metrics, QueryError, QueryRequest, Records, TopK};
use clicktally_engine::service::Published;
use clicktally_engine::{Rows, Snapshot};
use serde_json::{Value, json};
use tokio::sync::SemaphorePermit;
use warp::http::HeaderValue;
use warp::http::header::CONTENT_DISPOSITION;
use warp::reply::Response;

use crate::app::App;
use crate::error::{ApiError, Code};
use crate::params::Params;
use crate::render::{self, Settling};

/// A read of less effort is quicker done on the spot than handed to another thread.
const SMALL_EFFORT: usize = 20_000;

pub(crate) async fn counts(app: &App, params: Params) -> Result<Response, ApiError> {
    let published = published(app, &params).await?;
    let (question, step) = params.series(published.snapshot.now)?;
    let (Published { snapshot, times }, clicks, _turn) =
        with_clicks(app, &params, &question, published).await?;
    let mut warnings = warnings(app, &question, &snapshot)?;
    let (format, max_rows) = (format(&params)?, app.settings.limits.rows);
    let is_small = !question.fill_zero
        && clicks.is_empty()
        && snapshot.counts.effort(&question.at(snapshot.now)) < SMALL_EFFORT;
    run(app, is_small, move || {
        let query = question.at(snapshot.now);
        let mut table = snapshot.counts.table(&query, max_rows)?;
        let unique_users = table.count_users(&query, &clicks);
        let settling = Settling::new(&question, snapshot.now, &times);
        let (mut total, mut negative_rows) = (Metrics::default(), 0);
        let is_json = format == Format::JsonLines;
        let columns =
            render::series_columns(&question).take(query_columns(&question).count() + usize::from(is_json));
        let rows = render::sheet(format, columns, |sheet| {
            for (index, row) in question.rows(|| table.rows(), snapshot.now).enumerate() {
                if index == max_rows {
                    return Err(QueryError::TooManyRows(max_rows).into());
                }
                total += row.metrics;
                negative_rows += u64::from(row.metrics.clicks < 0);
                if is_json {
                    sheet.row(render::series_cells(&question, &row, settling))
                } else {
                    sheet.row(query_cells(&question, &row))
                }?;
            }
            Ok(())
        })?;
        let mut heading = render::heading(snapshot.epoch, &query.minutes);
        heading["step"] = step.into();
        heading["total"] = render::metrics(&question.metrics, &Metrics { unique_users, ..total });
        warnings.extend(
            question.cost_warning(&total).filter(|_| snapshot.totals.unpriced == 0).map(String::from),
        );
        if negative_rows > 0 {
            warnings.push(format!("adjustments take the clicks of {negative_rows} of the rows below zero"));
        }
        Ok(finish(format, heading, warnings, rows))
    })
    .await
}

pub(crate) async fn top(app: &App, params: Params) -> Result<Response, ApiError> {
    let ((question, depth), format) = (params.ranking("n")?, format(&params)?);
    let (Published { snapshot, .. }, clicks, _turn) =
        with_clicks(app, &params, &question, published(app, &params).await?).await?;
    let (warnings, spill) = (warnings(app, &question, &snapshot)?, app.spill());
    let standing = standing(app, &question, depth).filter(|&index| index < snapshot.leaders.len());
    let is_small = standing.is_some()
        || (clicks.is_empty() && snapshot.counts.effort(&question.at(snapshot.now)) < SMALL_EFFORT);
    run(app, is_small, move || {
        let scanned;
        let leaders = match standing {
            Some(index) => &snapshot.leaders[index],
            None => {
                scanned = scan_top(&snapshot, &clicks, &question, depth, &spill)?;
                &scanned
            }
        };
        let rows = render::leaders(format, &question, &leaders[..depth.min(leaders.len())])?;
        let heading = render::heading(snapshot.epoch, &question.window.at(snapshot.now));
        Ok(finish(format, heading, warnings, rows))
    })
    .await
}

pub(crate) async fn values(app: &App, params: Params) -> Result<Response, ApiError> {
    let snapshot = published(app, &params).await?.snapshot;
    let field = params.get("field").unwrap_or_default().parse::<Dimension>();
    let field = field.map_err(|error| Code::BadParameter.because(format!("field: {error}")))?;
    let query =
        params.question(&QueryParams { by: Some(field.word().into()), ..params.words() })?.at(snapshot.now);
    let limit = params.number("limit", 1..=10_000)?.unwrap_or(100) as usize;
    let [prefix, after] = ["prefix", "after"].map(|name| params.get(name).unwrap_or_default().to_owned());
    let prefix = match field {
        Dimension::Country => prefix.to_uppercase(),
        Dimension::Device => prefix.to_lowercase(),
        _ => prefix,
    };
    let (max_bytes, folder) = app.spill();
    run(app, snapshot.counts.effort(&query) < SMALL_EFFORT, move || {
        let all = Rows::within(&snapshot.counts, &query, max_bytes, &folder)?;
        let is_wanted = |value: &str| value > after.as_str() && value.starts_with(&prefix);
        let rows =
            all.iter().filter(|row| is_wanted(row.labels.first()) && row.metrics != Metrics::default());
        let mut page: Vec<_> = rows.map(|row| row.labels.first().to_owned()).take(limit + 1).collect();
        let more = page.drain(limit.min(page.len())..).count() > 0;
        all.finish()?;
        Ok(render::json_response(
            &json!({"epoch": snapshot.epoch, "field": field, "values": page, "more": more}),
        ))
    })
    .await
}

/// Which of the dataflow's own top lists starts with the answer.
fn standing(app: &App, question: &QueryRequest, depth: usize) -> Option<usize> {
    let asked = question.ranking(depth)?;
    let rankings = &app.settings.service.options.rankings;
    rankings
        .iter()
        .position(|kept| kept.window == asked.window && kept.filter == asked.filter && kept.depth >= depth)
}

fn scan_top(
    snapshot: &Snapshot,
    clicks: &[Records],
    question: &QueryRequest,
    depth: usize,
    (max_bytes, folder): &(usize, std::path::PathBuf),
) -> Result<TopK, ApiError> {
    let query = question.at(snapshot.now);
    let mut rows = Rows::within(&snapshot.counts, &query, *max_bytes, folder)?;
    rows.count_users(&query, clicks);
    let leaders = question.top(rows.iter(), depth);
    Ok(rows.finish().map(|()| leaders)?)
}

/// For `unique_users`: the clicks to count them in, with the epoch that those are of, and the turn to scan.
async fn with_clicks<'a>(
    app: &'a App,
    params: &Params,
    question: &QueryRequest,
    published: Published,
) -> Result<(Published, Vec<Records>, Option<SemaphorePermit<'a>>), ApiError> {
    if !question.counts_users() {
        return Ok((published, Vec::new(), None));
    }
    let (_place, turn) = (app.wait_to_read()?, app.scanners.acquire().await.ok());
    let max_clicks = app.settings.limits.scanned_clicks;
    let receipt = app.service()?.scan(question.clone(), max_clicks)?.receipt().await?;
    if params.get("as_of").is_some() && receipt.published.snapshot.epoch != published.snapshot.epoch {
        return Err(Code::Gone.because("as_of: unique_users is kept only for the latest epoch"));
    }
    let too_many = || {
        Code::TooManyClicks.because(format!(
            "unique_users is counted over at most {max_clicks} clicks; ask for a shorter range or a filter"
        ))
    };
    Ok((receipt.published, receipt.events.ok_or_else(too_many)?, turn))
}

/// The epoch that `as_of` names, else the latest.
async fn published(app: &App, params: &Params) -> Result<Published, ApiError> {
    let service = app.service()?;
    let Some(epoch) = params.number("as_of", 0..=u64::MAX)? else {
        return Ok(service.state().history.latest().clone());
    };
    let trail = service.state().history.since(epoch)?;
    run(app, trail.steps().len() < 1000, move || Ok(trail.first())).await
}

async fn run<T: Send + 'static>(
    app: &App,
    is_small: bool,
    read: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    if is_small { read() } else { app.read(read).await }
}

pub(crate) fn format(params: &Params) -> Result<Format, ApiError> {
    match params.get("format") {
        None | Some("json") => Ok(Format::JsonLines),
        Some("csv") => Ok(if params.flag("raw_csv")? { Format::RawCsv } else { Format::Csv }),
        Some(_) => Err(Code::BadParameter.because("format: give json or csv")),
    }
}

/// Why the numbers that are asked for may not mean what they seem to.
fn warnings(app: &App, question: &QueryRequest, at: &Snapshot) -> Result<Vec<String>, ApiError> {
    let state = || app.service().map(|service| service.state());
    let mut warnings = Vec::new();
    if question.metrics.contains(&Metric::Cost) && state()?.history.latest().snapshot.totals.unpriced > 0 {
        warnings.push("some events, here or elsewhere, have a price and no pricing, and cost nothing".into());
    }
    if question.window.at(at.now).start < at.counts.kept_from() {
        let from = render::format_instant(i64::from(at.counts.kept_from()) * 60_000);
        warnings.push(format!("retention has deleted the counts before {}", from.unwrap_or_default()));
    }
    if question.asks_validity() && state()?.schedule.changes().is_empty() {
        warnings.push("no click is invalid while the rules are off".into());
    }
    Ok(warnings)
}

pub(crate) fn finish(format: Format, mut heading: Value, warnings: Vec<String>, rows: Vec<u8>) -> Response {
    if format == Format::JsonLines {
        if !warnings.is_empty() {
            heading["warnings"] = warnings.into();
        }
        return render::response("application/json", render::with_rows(&heading, &rows));
    }
    let mut response = render::response("text/csv; charset=utf-8", rows);
    response.headers_mut().insert("clicktally-epoch", heading["epoch"].as_u64().unwrap_or(0).into());
    // A header takes only ASCII, and a warning may quote any text.
    let escaped = warnings
        .iter()
        .map(|it| percent_encoding::utf8_percent_encode(it, percent_encoding::CONTROLS).to_string());
    for warning in escaped.filter_map(|warning| HeaderValue::from_str(&warning).ok()) {
        response.headers_mut().append("clicktally-warning", warning);
    }
    response
        .headers_mut()
        .insert(CONTENT_DISPOSITION, HeaderValue::from_static("attachment; filename=\"clicktally.csv\""));
    response
}

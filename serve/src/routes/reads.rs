//! `GET /v1/counts`, `/v1/top` and `/v1/values`. Each reads one snapshot, so its result is consistent as of one epoch.

use std::collections::BTreeSet;
use std::sync::Arc;

use clicktally_connectors::{Format, QueryParams, format_instant, query_cells, query_columns};
use clicktally_dataflow::{
    By, Dimension, Metric, Metrics, QueryError, QueryRequest, Records, Row, Selection, TopK,
};
use clicktally_engine::service::{AuditError, Published};
use clicktally_engine::{Rows, Snapshot, check_currency};
use serde::{Deserialize, Serialize};
use tokio::sync::SemaphorePermit;
use utoipa::{IntoParams, ToSchema};

use crate::http::render::{self, Settling};
use crate::http::{
    Answer, ApiError, Call, Code, Heading, MetricValues, Output, Reply, ResultRow, ServerState, Spliced,
    sheet_format,
};

/// A read that visits fewer entries than this runs inline, which is quicker than handing it to another thread.
const SMALL_EFFORT: usize = 20_000;

#[derive(Deserialize, IntoParams)]
pub(crate) struct CountsRequest {
    /// Returns the counts as they stood at this epoch.
    as_of: Option<u64>,
    /// The format of the response. The default is `json`.
    #[param(inline)]
    format: Option<Output>,
    /// In CSV, omits the leading `'` that stops a spreadsheet from running text as a formula.
    raw_csv: Option<bool>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct CountsAnswer {
    #[serde(flatten)]
    heading: Heading,
    step: String,
    total: MetricValues,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    warnings: Vec<String>,
    #[schema(value_type = Vec<ResultRow>)]
    rows: Spliced,
}

#[derive(Deserialize, IntoParams)]
pub(crate) struct TopRequest {
    /// How many rows to list. The default is 10.
    #[param(minimum = 1, maximum = 10000)]
    n: Option<usize>,
    /// The metric to rank by. The default is `clicks`.
    metric: Option<String>,
    /// Returns the top list as it stood at this epoch.
    as_of: Option<u64>,
    /// The format of the response. The default is `json`.
    #[param(inline)]
    format: Option<Output>,
    /// In CSV, omits the leading `'` that stops a spreadsheet from running text as a formula.
    raw_csv: Option<bool>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct TopAnswer {
    #[serde(flatten)]
    heading: Heading,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    warnings: Vec<String>,
    #[schema(value_type = Vec<ResultRow>)]
    rows: Spliced,
}

#[derive(Deserialize, IntoParams)]
pub(crate) struct ValuesRequest {
    /// The dimension whose values to list. Required.
    field: Option<String>,
    /// Lists only the values that start with this text.
    prefix: Option<String>,
    /// Lists only the values that sort after this one. Pass a page's last value to get the next page.
    after: Option<String>,
    /// How many values to list. The default is 100.
    #[param(minimum = 1, maximum = 10000)]
    limit: Option<usize>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct ValuesAnswer {
    epoch: u64,
    field: &'static str,
    values: Vec<String>,
    more: bool,
}

pub(crate) async fn counts(
    Call { server, params, .. }: Call,
    request: CountsRequest,
) -> Answer<CountsAnswer> {
    let (server, CountsRequest { as_of, format, raw_csv }) = (&*server, request);
    let published = published(server, as_of).await?;
    let (question, step) = params.series(published.snapshot.now)?;
    let (Published { snapshot, times }, clicks, _turn) =
        with_clicks(server, as_of, &question, published).await?;
    let mut warnings = warnings(server, &question, &snapshot)?;
    let (format, max_rows) = (sheet_format(format, raw_csv), server.settings.limits.rows);
    let is_small = !question.fill_zero
        && clicks.is_empty()
        && snapshot.counts.effort(&question.at(snapshot.now)) < SMALL_EFFORT;
    run(server, is_small, move || {
        check_currency::<ApiError>(&question, &snapshot)?;
        let query = question.at(snapshot.now);
        let mut table = snapshot.counts.table(&query, max_rows)?;
        let unique_users = table.count_users(&query, &clicks);
        let settling = Settling::new(&question, snapshot.now, &times);
        let (mut total, mut negative_rows) = (Metrics::default(), 0);
        let (mut currencies, currency_column) =
            (BTreeSet::new(), query.by.iter().position(|by| *by == By::Extra(question.currency)));
        let is_json = format == Format::JsonLines;
        let columns =
            render::series_columns(&question).take(query_columns(&question).count() + usize::from(is_json));
        let rows = render::sheet(format, columns, |sheet| {
            for (index, row) in question.rows(|| table.rows(), snapshot.now).enumerate() {
                if index == max_rows {
                    return Err(QueryError::TooManyRows(max_rows).into());
                }
                total += row.metrics;
                let column = currency_column.filter(|_| row.metrics.cost.nanos() != 0);
                currencies.extend(column.and_then(|index| row.labels.texts().nth(index)).map(str::to_owned));
                negative_rows += u64::from(row.metrics.clicks < 0);
                if is_json {
                    sheet.row(render::series_cells(&question, &row, settling))
                } else {
                    sheet.row(query_cells(&question, &row))
                }?;
            }
            Ok(())
        })?;

        warnings.extend(
            question.cost_warning(&total).filter(|_| snapshot.totals.unpriced == 0).map(String::from),
        );
        if negative_rows > 0 {
            warnings.push(format!("adjustments take the clicks of {negative_rows} of the rows below zero"));
        }
        let (heading, total) = (
            Heading::new(snapshot.epoch, &query.minutes),
            MetricValues::of(question.shown.clone(), &Metrics { unique_users, ..total })
                .if_one_currency(currencies.len()),
        );
        let answer = CountsAnswer { heading, step, total, warnings, rows: [] };
        Ok(Reply::with_rows(format, snapshot.epoch, &answer.warnings, &answer, rows))
    })
    .await
}

pub(crate) async fn top(Call { server, params, .. }: Call, request: TopRequest) -> Answer<TopAnswer> {
    let (server, TopRequest { n, metric, as_of, format, raw_csv }) = (&*server, request);
    let (question, depth, format) = (params.ranking(metric)?, n.unwrap_or(10), sheet_format(format, raw_csv));
    let (Published { snapshot, .. }, clicks, _turn) =
        with_clicks(server, as_of, &question, published(server, as_of).await?).await?;
    let (warnings, spill) = (warnings(server, &question, &snapshot)?, server.spill());
    let max_rows = server.settings.limits.rows;
    let standing = standing(server, &question, depth).filter(|&index| index < snapshot.leaders.len());
    let is_small = standing.is_some()
        || (clicks.is_empty() && snapshot.counts.effort(&question.at(snapshot.now)) < SMALL_EFFORT);
    run(server, is_small, move || {
        let scanned;
        let leaders = match standing {
            Some(index) => &snapshot.leaders[index][..depth.min(snapshot.leaders[index].len())],
            None => {
                scanned = scan_top(&snapshot, &clicks, &question, (depth, max_rows), &spill)?;
                &scanned
            }
        };
        let rows = render::leaders(format, &question, leaders)?;
        let answer = TopAnswer {
            heading: Heading::new(snapshot.epoch, &question.window.at(snapshot.now)),
            warnings,
            rows: [],
        };
        Ok(Reply::with_rows(format, snapshot.epoch, &answer.warnings, &answer, rows))
    })
    .await
}

pub(crate) async fn values(
    Call { server, params, .. }: Call,
    request: ValuesRequest,
) -> Answer<ValuesAnswer> {
    let (server, ValuesRequest { field, prefix, after, limit }) = (&*server, request);
    let snapshot = published(server, None).await?.snapshot;
    let field = server.settings.declarations.column(&field.unwrap_or_default());
    let field = field.map_err(|cause| Code::BadParameter.because(format!("field: {cause}")))?;
    let query =
        params.question(&QueryParams { by: Some(field.word().into()), ..params.words() })?.at(snapshot.now);
    let (limit, prefix, after) =
        (limit.unwrap_or(100), prefix.unwrap_or_default(), after.unwrap_or_default());
    let prefix = match field {
        By::Dimension(Dimension::Country) => prefix.to_uppercase(),
        By::Extra(extra) if extra == server.settings.declarations.currency => prefix.to_uppercase(),
        By::Dimension(Dimension::Device) => prefix.to_lowercase(),
        _ => prefix,
    };
    let (max_bytes, folder) = server.spill();
    run(server, snapshot.counts.effort(&query) < SMALL_EFFORT, move || {
        let all = Rows::within(&snapshot.counts, &query, max_bytes, &folder)?;
        let is_wanted = |value: &str| value > after.as_str() && value.starts_with(&prefix);
        let rows =
            all.iter().filter(|row| is_wanted(row.labels.first()) && row.metrics != Metrics::default());
        let mut page: Vec<_> = rows.map(|row| row.labels.first().to_owned()).take(limit + 1).collect();
        let more = page.drain(limit.min(page.len())..).count() > 0;
        all.finish()?;
        Ok(Reply::json(&ValuesAnswer { epoch: snapshot.epoch, field: field.word(), values: page, more }))
    })
    .await
}

/// Returns the index of a top list that the dataflow maintains and whose first `depth` entries answer the query.
fn standing(server: &ServerState, question: &QueryRequest, depth: usize) -> Option<usize> {
    let asked = question.ranking(depth)?;
    let rankings = &server.settings.service.options.rankings;
    rankings
        .iter()
        .position(|kept| kept.window == asked.window && kept.filter == asked.filter && kept.depth >= depth)
}

/// Computes a top list by scanning the query's range, spilling to `folder` beyond `max_bytes`.
fn scan_top(
    snapshot: &Snapshot,
    clicks: &[Records],
    question: &QueryRequest,
    (depth, max_rows): (usize, usize),
    (max_bytes, folder): &(usize, std::path::PathBuf),
) -> Result<TopK, ApiError> {
    check_currency::<ApiError>(question, snapshot)?;
    let query = question.at(snapshot.now);
    let mut rows = Rows::within(&snapshot.counts, &query, *max_bytes, folder)?;
    rows.count_users(&query, clicks);
    // With a list for each value, the sorted rows are read only until those lists would be too long together.
    let (mut listed, mut last) = (0, (String::new(), 0));
    let has_room = |row: &Row| {
        if question.is_per_value && question.rank(&row.metrics) > 0 {
            last = if last.0 == row.labels.first() {
                (std::mem::take(&mut last.0), last.1 + 1)
            } else {
                (row.labels.first().to_owned(), 1)
            };
            listed += usize::from(last.1 <= depth);
        }
        listed <= max_rows
    };
    let leaders = question.top(rows.iter().take_while(has_room), depth);
    rows.finish()?;
    if listed > max_rows { Err(QueryError::TooManyRows(max_rows).into()) } else { Ok(leaders) }
}

/// Fetches the clicks that a `unique_users` query needs. Returns the epoch at which they were scanned, the clicks, and
/// the scan permit to hold while they are in use. For any other query, returns `published` and no clicks.
pub(super) async fn with_clicks<'a>(
    server: &'a ServerState,
    as_of: Option<u64>,
    question: &QueryRequest,
    published: Published,
) -> Result<(Published, Vec<Records>, Option<SemaphorePermit<'a>>), ApiError> {
    if !question.counts_users() {
        return Ok((published, Vec::new(), None));
    }
    let (_place, turn) = (server.wait_to_read()?, server.scanners.acquire().await.ok());
    let (service, question) = (Arc::clone(server.service()?), question.clone());
    let (max_clicks, wanted) =
        (server.settings.limits.scanned_clicks, as_of.map(|_| published.snapshot.epoch));
    let scan = server.read(move || {
        let scanner = service.scanner()?;
        if wanted.is_some_and(|epoch| epoch != scanner.at.snapshot.epoch) {
            return Err(Code::Gone.because("as_of: unique_users is kept only for the latest epoch"));
        }
        match scanner.select(&Selection::Users(question.at(scanner.at.snapshot.now)), max_clicks) {
            Err(AuditError::TooMany(_)) => Err(Code::TooManyClicks.because(format!(
                "unique_users is counted over at most {max_clicks} clicks; ask for a shorter range or a filter"
            ))),
            clicks => Ok((scanner.at, clicks?)),
        }
    });
    scan.await.map(|(published, clicks)| (published, clicks, turn))
}

/// Returns the published state at the epoch `as_of`, or at the latest epoch if none is given.
pub(super) async fn published(server: &ServerState, as_of: Option<u64>) -> Result<Published, ApiError> {
    let service = server.service()?;
    let Some(epoch) = as_of else {
        return Ok(service.state().history.latest().clone());
    };
    let trail = service.state().history.since(epoch)?;
    run(server, trail.steps().len() < 1000, move || Ok(trail.first())).await
}

/// Runs `read` inline if it is small, and otherwise queues it as a large read.
async fn run<T: Send + 'static>(
    server: &ServerState,
    is_small: bool,
    read: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    if is_small { read() } else { server.read(read).await }
}

/// Returns warnings about numbers that could mislead: a clock that is behind, unpriced events, counts that retention has
/// deleted, and validity rules that are off.
pub(super) fn warnings(
    server: &ServerState,
    question: &QueryRequest,
    at: &Snapshot,
) -> Result<Vec<String>, ApiError> {
    let state = || server.service().map(|service| service.state());
    let mut warnings = Vec::from_iter(server.service()?.clock_warning());
    if question.metrics.contains(&Metric::Cost) && state()?.history.latest().snapshot.totals.unpriced > 0 {
        warnings.push("some events, here or elsewhere, have a price and no pricing, and cost nothing".into());
    }
    if question.window.at(at.now).start < at.counts.kept_from() {
        let from = format_instant(i64::from(at.counts.kept_from()) * 60_000);
        warnings.push(format!("retention has deleted the counts before {}", from.unwrap_or_default()));
    }
    if question.asks_validity() && state()?.schedule.is_empty() {
        warnings.push("no click is invalid while the rules are off".into());
    }
    Ok(warnings)
}

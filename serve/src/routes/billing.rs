//! The billing routes: `POST /v1/days/{date}/close` freezes a day's statement, `GET /v1/days` lists the closed days,
//! and `GET /v1/billing` returns a statement with its restatements.

use std::collections::BTreeMap;

use clicktally_app::{close_day, preview_close};
use clicktally_connectors::{Cell, Column, Format, Sheet, format_instant};
use clicktally_dataflow::{CURRENCY, Dimension, Metric, Metrics};
use clicktally_engine::service::ServiceState;
use clicktally_engine::{ClosedDay, Day, Line, Page};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::{IntoParams, ToSchema};

use crate::http::{
    Answer, ApiError, Call, Code, ErrorDetail, Heading, MetricValues, NoParams, Output, Params, Reply,
    ResultRow, ServerState, Spliced, sheet_format,
};

const METRICS: [Metric; 4] = [Metric::Clicks, Metric::InvalidClicks, Metric::BillableClicks, Metric::Cost];
const LABELS: [Dimension; 3] = [Dimension::AdvertiserId, Dimension::CampaignId, Dimension::AdId];

#[derive(Deserialize, IntoParams)]
pub(crate) struct CloseRequest {
    /// Closes the day even if it has not settled, and skips the reconciliation.
    force: Option<bool>,
    /// Reports what is doubtful about the day and what stands in the way, without closing it.
    dry_run: Option<bool>,
}

/// A closed billing day. For a token that is limited to an advertiser, `times_restated` is null, and `doubts` and the
/// warnings about them are omitted.
#[derive(Serialize, ToSchema)]
pub(crate) struct DayAnswer {
    #[serde(flatten)]
    heading: Heading,
    day: String,
    tz: String,
    currency: String,
    statement_epoch: u64,
    closed: Option<String>,
    forced: bool,
    /// The name of the token that closed the day.
    by: Option<String>,
    times_restated: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    doubts: Option<BTreeMap<&'static str, u64>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    warnings: Option<Vec<String>>,
    /// `closed`, `already_closed` or `dry_run`. It is present only in the response to closing a day.
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<&'static str>,
    /// In a dry run, the error that a close without `force` would get.
    #[serde(skip_serializing_if = "Option::is_none")]
    obstacle: Option<ErrorDetail>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Days {
    epoch: u64,
    tz: String,
    closed: Vec<DayAnswer>,
}

#[derive(Deserialize, IntoParams)]
pub(crate) struct BillingRequest {
    /// The day, such as 2026-05-28. Required.
    day: Option<String>,
    /// Which rows a CSV response has. The default is `statement`.
    #[param(inline)]
    of: Option<Part>,
    /// The format of the response. The default is `json`.
    #[param(inline)]
    format: Option<Output>,
    /// In CSV, omits the leading `'` that stops a spreadsheet from running text as a formula.
    raw_csv: Option<bool>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Part {
    Statement,
    Restatements,
}

/// A closed day's statement. `total` is the sum at closing, `restated` is the sum of the later changes, and `current`
/// is the two together. They have no `cost` if that is in several currencies.
#[derive(Serialize, ToSchema)]
pub(crate) struct Statement {
    #[serde(flatten)]
    day: DayAnswer,
    #[serde(flatten)]
    sums: Sums,
    /// The same sums for each currency.
    totals: BTreeMap<String, Sums>,
    /// The changes since the day was closed. Each is a row of differences with its `epoch`, `arrived` and `cause`.
    #[schema(value_type = Vec<ResultRow>)]
    restatements: Vec<Box<RawValue>>,
    #[schema(value_type = Vec<ResultRow>)]
    rows: Spliced,
}

#[derive(Serialize, ToSchema)]
struct Sums {
    total: MetricValues,
    restated: MetricValues,
    current: MetricValues,
}

impl Sums {
    fn new([total, restated]: [Metrics; 2], currencies: usize) -> Self {
        let mut current = total;
        current += restated;
        let [total, restated, current] =
            [total, restated, current].map(|it| MetricValues::new(&METRICS, &it).if_one_currency(currencies));
        Self { total, restated, current }
    }
}

pub(crate) async fn close(
    Call { server, name, params, .. }: Call,
    request: CloseRequest,
) -> Answer<DayAnswer> {
    let day = Day { is_forced: request.force == Some(true), ..parse_day(&server, &name)? };
    if request.dry_run == Some(true) && !server.service()?.state().days.contains_key(&day.date) {
        let (day, obstacle) = server.recount(move |app| Ok(preview_close(app, day)?)).await?;
        let obstacle = obstacle.map(|error| ApiError::from(error).detail());
        return Ok(Reply::json(&DayAnswer {
            status: Some("dry_run"),
            obstacle,
            ..DayAnswer::open(&day, &params)
        }));
    }
    let by = params.by();
    let (closed, is_new) = server.recount_to_change(move |app| Ok(close_day(app, day, by)?)).await?;
    let status = Some(if is_new { "closed" } else { "already_closed" });
    Ok(Reply::json(&DayAnswer { status, ..DayAnswer::new(&closed, &server.service()?.state(), &params) }))
}

pub(crate) async fn list(Call { server, params, .. }: Call, _: NoParams) -> Answer<Days> {
    let state = server.service()?.state();
    let closed = state.days.values().map(|it| DayAnswer::new(it, &state, &params)).collect();
    let (epoch, tz) = (state.history.latest().snapshot.epoch, server.settings.billing.tz.0.clone());
    Ok(Reply::json(&Days { epoch, tz, closed }))
}

pub(crate) async fn get(Call { server, params, .. }: Call, request: BillingRequest) -> Answer<Statement> {
    let (date, filter) = (
        parse_day(&server, &request.day.unwrap_or_default())?.date,
        params.question(&params.words())?.filter,
    );
    let (format, max_rows) = (sheet_format(request.format, request.raw_csv), server.settings.limits.rows);
    let exported = (format != Format::JsonLines).then_some(request.of.unwrap_or(Part::Statement));
    server
        .report(move |app| {
            let (at, closed) = {
                let state = app.service.state();
                (state.history.latest().snapshot.clone(), state.days.get(&date).cloned())
            };
            let how = format!("POST /v1/days/{date}/close, or ask /v1/counts for its figures so far");
            let closed =
                closed.ok_or_else(|| Code::NotClosed.because(format!("{date} is not closed; {how}")))?;
            let (mut totals, mut counts) = (BTreeMap::<String, [Metrics; 2]>::new(), [0; 2]);
            // The rows have a column for the currency only once the server has several.
            let (epoch, texts) =
                (at.epoch, LABELS.len() + usize::from(at.has_other_currency(&closed.day.currency)));
            let (mut statement, mut restatements) = (Vec::new(), Vec::new());
            let columns = || {
                LABELS
                    .iter()
                    .map(|it| it.word())
                    .chain([CURRENCY])
                    .take(texts)
                    .map(Column::Text)
                    .chain(METRICS.map(Column::of))
            };
            let causes = [Column::Number("epoch"), Column::Text("arrived"), Column::Text("cause")];
            let mut sheets = [
                Sheet::new(&mut statement, format, columns().collect())?,
                Sheet::new(&mut restatements, format, causes.into_iter().chain(columns()).collect())?,
            ];
            app.service.read_day(&closed, |Page { epoch, arrival_ms, cause, lines }| {
                let (part, arrived) =
                    (usize::from(cause.is_some()), format_instant(arrival_ms).unwrap_or_default());
                let cause = cause.as_ref().map(|it| {
                    [Cell::Number(epoch as i64), Cell::Text(arrived.as_bytes()), Cell::Text(it.as_bytes())]
                });
                for line @ Line { labels, currency, .. } in lines.iter() {
                    if !filter.passes([labels[2], labels[1], labels[0]].map(str::as_bytes)) {
                        continue;
                    }
                    let (metrics, currency) =
                        (line.metrics(), if currency.is_empty() { &closed.day.currency } else { currency });
                    totals.entry(currency.to_owned()).or_default()[part] += metrics;
                    counts[part] += 1;
                    if exported.map_or(counts[part] <= max_rows, |it| it as usize == part) {
                        let labels = labels
                            .into_iter()
                            .chain([currency])
                            .take(texts)
                            .map(|it| Cell::Text(it.as_bytes()));
                        let metrics = METRICS.map(|it| Cell::of(it, metrics.get(it)));
                        sheets[part].row(cause.into_iter().flatten().chain(labels).chain(metrics))?;
                    }
                }
                Ok::<(), ApiError>(())
            })?;
            sheets.into_iter().try_for_each(Sheet::finish)?;

            let mut day = DayAnswer::new(&closed, &app.service.state(), &params);
            day.heading.epoch = epoch;
            if exported.is_none() && counts.iter().any(|&count| count > max_rows) {
                let cut = format!(
                    "only the first {max_rows} rows are listed, though the totals are whole; \
                     format=csv has all"
                );
                day.warnings.get_or_insert_default().push(cut);
            }
            let (rows, listed) = match exported {
                Some(Part::Restatements) => (restatements, Vec::new()),
                Some(Part::Statement) => (statement, Vec::new()),
                None => {
                    let listed = serde_json::Deserializer::from_slice(&restatements).into_iter();
                    (statement, listed.collect::<Result<_, _>>().map_err(std::io::Error::from)?)
                }
            };
            let (mut all, mut priced) = ([Metrics::default(); 2], Vec::new());
            for (currency, parts) in &totals {
                all.iter_mut().zip(parts).for_each(|(all, part)| *all += *part);
                priced.extend(parts.iter().any(|it| it.cost.nanos() != 0).then_some(currency));
            }
            if let [only] = priced[..] {
                day.currency.clone_from(only);
            }
            let sums = Sums::new(all, priced.len());
            let totals =
                totals.into_iter().map(|(currency, parts)| (currency, Sums::new(parts, 1))).collect();
            let answer = Statement { day, sums, totals, restatements: listed, rows: [] };
            Ok(Reply::with_rows(
                format,
                epoch,
                answer.day.warnings.as_deref().unwrap_or_default(),
                &answer,
                rows,
            ))
        })
        .await
}

fn parse_day(server: &ServerState, date: &str) -> Result<Day, ApiError> {
    server
        .settings
        .billing
        .day(date)
        .ok_or_else(|| Code::BadParameter.because("give a day such as 2026-05-28"))
}

impl DayAnswer {
    fn new(closed: &ClosedDay, state: &ServiceState, params: &Params) -> Self {
        Self {
            closed: format_instant(closed.arrival_ms),
            by: state.authors.get(&closed.epoch).filter(|_| params.sees_all()).cloned(),
            times_restated: params.sees_all().then_some(closed.restatements),
            ..Self::open(&closed.day, params)
        }
    }

    /// Returns what is known of a day before it is closed.
    fn open(day: &Day, params: &Params) -> Self {
        Self {
            heading: Heading::new(day.epoch, &day.minutes),
            day: day.date.clone(),
            tz: day.tz.clone(),
            currency: day.currency.clone(),
            statement_epoch: day.epoch,
            closed: None,
            forced: day.is_forced,
            by: None,
            times_restated: None,
            // Doubts can name the ids and files of any advertiser, so an advertiser's token must not see them.
            doubts: params.sees_all().then(|| day.doubts.counts()),
            warnings: params.sees_all().then(|| params.caller.hidden.messages(&day.doubts)),
            status: None,
            obstacle: None,
        }
    }
}

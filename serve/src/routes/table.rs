//! `GET /v1/table`: returns a page of a table that is sorted by any of its columns.

use std::collections::BTreeMap;

use clicktally_app::{SortColumn, TablePage, TableRequest};
use clicktally_connectors::{Cell, Column, Format, query_cells, query_columns};
use clicktally_dataflow::{By, CURRENCY, Measure, Metric, QueryError, QueryRequest};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::reads::{published, warnings, with_clicks};
use crate::http::{
    Answer, ApiError, Call, Code, Heading, MetricValues, Order, Output, Reply, ResultRow, Spliced, render,
    sheet_format,
};

#[derive(Deserialize, IntoParams)]
pub(crate) struct TableParams {
    /// Lists only the rows in which one of the `by` values contains this text, in any case.
    search: Option<String>,
    /// One of `by` or of `metrics`. The default is the first metric.
    sort: Option<String>,
    /// The default is `desc` for a metric, and `asc` for a dimension.
    #[param(inline)]
    order: Option<Order>,
    /// How many rows to skip.
    #[param(minimum = 0, maximum = 1000000)]
    offset: Option<usize>,
    /// How many rows to list. The default is 100 in JSON, and all in a file.
    #[param(minimum = 0, maximum = 10000)]
    limit: Option<usize>,
    /// Returns the table as it stood at this epoch.
    as_of: Option<u64>,
    /// The format of the response. The default is `json`.
    #[param(inline)]
    format: Option<Output>,
    /// In CSV, omits the leading `'` that stops a spreadsheet from running text as a formula.
    raw_csv: Option<bool>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct TableAnswer {
    #[serde(flatten)]
    heading: Heading,
    /// The number of rows on all pages.
    matched: usize,
    /// The metrics of those rows together. It has no money if they have costs in several currencies.
    total: MetricValues,
    /// Their cost in each currency that has any.
    costs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    warnings: Vec<String>,
    #[schema(value_type = Vec<ResultRow>)]
    rows: Spliced,
}

pub(crate) async fn get(Call { server, params, .. }: Call, given: TableParams) -> Answer<TableAnswer> {
    let (question, max_rows) = (params.question(&params.ranged_words())?, server.settings.limits.rows);
    let (sort, format) =
        (sort_column(&question, given.sort.as_deref())?, sheet_format(given.format, given.raw_csv));
    let (start, limit) =
        (given.offset.unwrap_or(0), given.limit.or((format == Format::JsonLines).then_some(100)));
    if start + limit.unwrap_or(0) > max_rows {
        let cure = "search, filter, or sort the other way";
        return Err(Code::TooManyRows.because(format!("pages end at row {max_rows}; {cure}")));
    }
    let at = published(&server, given.as_of).await?;
    let (at, clicks, _turn) = with_clicks(&server, given.as_of, &question, at).await?;
    let (warnings, spill) = (warnings(&server, &question, &at.snapshot)?, server.spill());
    let request = TableRequest {
        question,
        search: given.search.unwrap_or_default().trim().to_owned(),
        is_descending: given.order.map_or(matches!(sort, SortColumn::Measure(_)), |it| it == Order::Desc),
        sort,
        positions: start..limit.map_or(max_rows, |limit| start + limit),
    };
    let read = server.read(move || {
        let (question, at) = (&request.question, &at.snapshot);
        let TablePage { rows, matched, total, costs } = request.read(at, &clicks, &spill)?;
        if limit.is_none() && matched > max_rows {
            return Err(QueryError::TooManyRows(max_rows).into());
        }
        let adds_currency =
            question.metrics.contains(&Metric::Cost) && !question.by.contains(&By::Extra(question.currency));
        let columns = query_columns(question).chain(adds_currency.then_some(Column::Text(CURRENCY)));
        let rows = render::sheet(format, columns, |sheet| {
            for (row, currency) in &rows {
                sheet.row(
                    query_cells(question, row)
                        .chain(adds_currency.then_some(Cell::Text(currency.as_bytes()))),
                )?;
            }
            Ok(())
        })?;
        let is_known = |it: &Measure| *it != Measure::Sum(Metric::UniqueUsers) || request.search.is_empty();
        let answer = TableAnswer {
            heading: Heading::new(at.epoch, &question.window.at(at.now)),
            matched,
            total: MetricValues::of(question.shown.iter().copied().filter(is_known), &total)
                .if_one_currency(costs.len()),
            costs: costs.into_iter().map(|(currency, cost)| (currency, cost.to_string())).collect(),
            warnings,
            rows: [],
        };
        Ok(Reply::with_rows(format, at.epoch, &answer.warnings, &answer, rows))
    });
    read.await
}

fn sort_column(question: &QueryRequest, name: Option<&str>) -> Result<SortColumn, ApiError> {
    let measure = question.shown.iter().find(|it| name.is_none_or(|name| name == it.word()));
    let label = || question.by.iter().position(|it| name == Some(it.word())).map(SortColumn::Label);
    let column = measure.copied().map(SortColumn::Measure).or_else(label);
    column.ok_or_else(|| Code::BadParameter.because("sort: give one of the names in by or in metrics"))
}

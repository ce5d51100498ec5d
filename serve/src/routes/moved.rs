//! Says what a correction or a change of the catalog has moved.

use std::collections::BTreeMap;
use std::path::Path;

use clicktally_connectors::{Declarations, Format, QueryParams, query_cells, query_columns};
use clicktally_dataflow::{Metrics, Money, QueryRequest, Row};
use clicktally_engine::{Rows, Snapshot};
use serde::Serialize;
use utoipa::ToSchema;

use crate::http::{ApiError, MetricValues, render};

/// The maximum length of each list in the answer to a change.
pub(super) const LISTED: usize = 1000;

/// The total change of each metric. `moved` has no `cost` if that is in several currencies.
#[derive(Serialize, ToSchema)]
pub(super) struct Totals {
    moved: MetricValues,
    /// The change of the cost in each currency. It is present once the server has several.
    #[serde(skip_serializing_if = "Option::is_none")]
    moved_cost: Option<BTreeMap<String, String>>,
    rows_moved: usize,
}

/// What one epoch has changed.
pub(super) struct Moved {
    pub(super) totals: Totals,
    /// The first rows that have changed, as JSON lines.
    pub(super) lines: Vec<u8>,
    /// Whether the cost has fallen in some currency.
    pub(super) has_lowered_cost: bool,
    pub(super) question: QueryRequest,
}

/// Sums up an epoch's changes, grouped by `by` and `step`, and passes each row to `visit`. The call blocks.
pub(super) fn sum_up(
    at: &Snapshot,
    [by, step]: [&str; 2],
    declarations: &Declarations,
    (max_bytes, folder): (usize, &Path),
    mut visit: impl FnMut(Row),
) -> Result<Moved, ApiError> {
    let has_several = at.has_other_currency(declarations.currency.default_value());
    let metrics = "clicks,invalid_clicks,billable_clicks,impressions,deliveries,conversions,cost";
    let (by, step, metrics) = (
        Some(format!("{by}{}", if has_several { ",currency" } else { "" })),
        Some(step.into()),
        Some(metrics.into()),
    );
    let question =
        QueryParams { by, step, metrics, declarations: declarations.clone(), ..QueryParams::default() }
            .parse()?;
    let table = Rows::within(&at.changes, &question.at(0), max_bytes, folder)?;
    let (mut moved, mut costs, mut rows_moved) = (Metrics::default(), BTreeMap::<String, Money>::new(), 0);
    let lines = render::sheet(Format::JsonLines, query_columns(&question), |sheet| {
        for row in question.rows(|| table.iter(), 0) {
            moved += row.metrics;
            rows_moved += 1;
            if row.metrics.cost != Money::default() {
                let currency =
                    row.labels.texts().nth(question.by.len() - 1).filter(|_| has_several).unwrap_or_default();
                *costs.entry(currency.to_owned()).or_default() += row.metrics.cost;
            }
            if rows_moved <= LISTED {
                sheet.row(query_cells(&question, &row))?;
            }
            visit(row);
        }
        Ok(())
    })?;
    table.finish()?;
    let moved = MetricValues::new(&question.metrics, &moved).if_one_currency(costs.len());
    let has_lowered_cost = costs.values().any(|cost| cost.nanos() < 0);
    let moved_cost =
        has_several.then(|| costs.into_iter().map(|(currency, cost)| (currency, cost.to_string())).collect());
    Ok(Moved { totals: Totals { moved, moved_cost, rows_moved }, lines, has_lowered_cost, question })
}

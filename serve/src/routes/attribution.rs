//! `GET /v1/attribution`: credits the conversions of a range to the clicks that led to them.

use clicktally_app::{AttributionReport, AttributionRequest, Conversion, attribution};
use clicktally_connectors::parse_duration;
use clicktally_dataflow::{By, Minute, Query, QueryError};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::http::{Answer, ApiError, Call, Code, DimensionValues, Heading, Reply};

#[derive(Deserialize, IntoParams)]
pub(crate) struct AttributionParams {
    /// The longest time from a click to a conversion that is credited to it. The default is `7d`.
    window: Option<String>,
    /// How many credits, and how many unattributed conversions, to list. The default is 100.
    #[param(minimum = 0, maximum = 10000)]
    limit: Option<usize>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Attribution {
    #[serde(flatten)]
    heading: Heading,
    window: String,
    total: Credited,
    rows: Vec<Credited>,
    credits: Vec<Conversion>,
    unattributed: Vec<Conversion>,
}

/// The conversions of one row or of the total, split by how they were matched. Only the total has `unattributed`.
#[derive(Serialize, ToSchema)]
struct Credited {
    #[serde(flatten)]
    labels: DimensionValues,
    conversions: u64,
    by_click_id: u64,
    by_user: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    unattributed: Option<u64>,
}

pub(crate) async fn get(
    Call { server, params, .. }: Call,
    request: AttributionParams,
) -> Answer<Attribution> {
    let mut words = params.ranged_words();
    words.by.get_or_insert_with(|| "ad_id".into());
    let (question, window) = (params.question(&words)?, request.window.unwrap_or("7d".into()));
    if question.by.contains(&By::Reason) {
        return Err(Code::BadParameter.because("by: a click that is credited has no reason; give dimensions"));
    }
    let (by, window_minutes) = (question.by.clone(), parse_window(&window)?);
    let (limit, max_rows) = (request.limit.unwrap_or(100), server.settings.limits.rows);
    server
        .report(move |app| {
            let Query { minutes, filter, .. } =
                question.at(app.service.state().history.latest().snapshot.now);
            let request = AttributionRequest {
                minutes,
                window: window_minutes,
                filter,
                sees_all: params.sees_all(),
                hidden: params.caller.hidden.clone(),
                by,
                limit,
            };
            let AttributionReport { epoch, rows, credits, unattributed, all_unattributed } =
                attribution(app, &request)?;
            if rows.len() > max_rows {
                return Err(QueryError::TooManyRows(max_rows).into());
            }
            let credited =
                |labels: Vec<String>, [by_click_id, by_user]: [u64; 2], unattributed: Option<u64>| Credited {
                    labels: DimensionValues::new(&request.by, labels),
                    conversions: by_click_id + by_user + unattributed.unwrap_or(0),
                    by_click_id,
                    by_user,
                    unattributed,
                };
            let total = credited(
                Vec::new(),
                [0, 1].map(|rule| rows.values().map(|row| row[rule]).sum()),
                Some(all_unattributed),
            );
            let rows = rows.into_iter().map(|(labels, counts)| credited(labels, counts, None)).collect();
            Ok(Reply::json(&Attribution {
                heading: Heading::new(epoch, &request.minutes),
                window,
                total,
                rows,
                credits,
                unattributed,
            }))
        })
        .await
}

fn parse_window(text: &str) -> Result<Minute, ApiError> {
    match parse_duration(text).map(|it| it.as_secs()) {
        Ok(seconds) if seconds % 60 == 0 && seconds <= 366 * 86_400 => Ok((seconds / 60) as Minute),
        _ => Err(Code::BadParameter.because("window: give whole minutes, hours or days, up to 366d")),
    }
}

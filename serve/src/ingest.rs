//! `POST /v1/clicks` and `/v1/events`. Any process parses them, and the leader logs them.

use std::sync::Arc;

use clicktally_connectors::{Epochs, Problem, ReadError, Source, read_events};
use clicktally_dataflow::{Minute, Rejection, Warnings};
use clicktally_engine::Batch;
use clicktally_engine::service::Pending;
use futures_util::TryStreamExt;
use http_body_util::BodyExt;
use serde_json::{Value, json};
use warp::http::{HeaderMap, Method};
use warp::reply::Response;

use crate::app::{App, in_turn};
use crate::body::{Body, Received};
use crate::error::{ApiError, Code};
use crate::leader::{lost, relay};
use crate::render::{json_response, response};

/// Where a member posts a parsed batch. It is only served on the cluster's own connections.
pub(crate) const FROM_MEMBER: &str = "/batch";

/// What became of a batch.
#[derive(serde::Serialize, serde::Deserialize)]
struct Logged {
    epoch: u64,
    /// How many of its rows the horizon passed after they were read, and that horizon.
    expired: (u64, Minute),
    warnings: Warnings,
}

pub(crate) async fn post(app: &Arc<App>, body: Received) -> Result<Response, ApiError> {
    let (shared, horizon) = (Arc::clone(app), app.horizon()?);
    let (batch, body) =
        in_turn(&app.parsers, move || Ok((parse(&shared, &body.source, horizon)?, body))).await?;
    let errors = batch.dead_letters.iter();
    let mut errors: Vec<_> =
        errors.map(|it| json!({"line": it.line, "reason": it.reason, "message": it.message})).collect();
    let (accepted, rejected) = (batch.accepted(), batch.rejected.values().sum::<u64>());
    let Logged { epoch, expired: (expired, horizon), warnings } = match &app.leader {
        None => {
            let pending = submit(app, batch)?;
            drop(body);
            wait(app, pending).await?
        }
        // The body keeps its room meanwhile, which bounds what waits here.
        Some(leader) => {
            let bytes = bincode::serialize(&batch).map_err(|error| Code::Internal.because(error))?;
            drop(batch);
            let answer = leader.call(Method::POST, FROM_MEMBER, HeaderMap::new(), bytes.into()).await?;
            if !answer.status().is_success() {
                return Ok(relay(answer));
            }
            bincode::deserialize(&answer.collect().await.map_err(lost)?.to_bytes()).map_err(lost)?
        }
    };
    // Their lines are no longer known.
    errors.extend((expired > 0).then(
        || json!({"line": 0, "reason": Rejection::Expired, "message": Rejection::why_expired(horizon)}),
    ));
    let (accepted, rejected) = (accepted - expired, rejected + expired);
    let mut answer =
        json!({"accepted": accepted, "rejected": rejected, "errors": Value::from(errors), "epoch": epoch});
    if !warnings.is_empty() {
        answer["warnings"] = warnings.messages().into();
    }
    if accepted > 0 || rejected == 0 {
        return Ok(json_response(&answer));
    }
    let first = answer["errors"][0]["message"].as_str().unwrap_or_default();
    let error = Code::AllRejected.because(format!("every row was rejected; the first: {first}"));
    answer["error"] = error.to_json()["error"].take();
    let mut response = json_response(&answer);
    *response.status_mut() = error.code.0;
    Ok(response)
}

/// The member has kept to the limits, and checked the caller's token.
pub(crate) async fn from_member(app: &App, body: &mut Body) -> Result<Response, ApiError> {
    let pieces: Vec<_> = body.try_collect().await.map_err(|error| Code::BadBody.because(error))?;
    let batch = bincode::deserialize(&pieces.concat()).map_err(|error| Code::BadBody.because(error))?;
    drop(pieces);
    let logged = bincode::serialize(&wait(app, submit(app, batch)?).await?);
    Ok(response("application/octet-stream", logged.map_err(|error| Code::Internal.because(error))?))
}

fn parse(app: &App, source: &Source, horizon: Minute) -> Result<Batch, ApiError> {
    let (mut batch, mut is_diff) = (Batch { source: "http".into(), ..Batch::default() }, false);
    let reading = app.settings.reading.with_horizon(horizon);
    let read = read_events::<ReadError>(source, &reading, Epochs::ONE, 0, |parsed| {
        is_diff |= parsed.has_diff_column;
        parsed.add_to(&mut batch);
        Ok(())
    });
    match read {
        // JSON has no columns of its own: its rows have been rejected one by one, and that is the answer.
        Err(ReadError { problem: Problem::MissingColumn { .. }, .. }) if !batch.rejected.is_empty() => {}
        read => batch.warnings = read?,
    }
    // A void that is taken as an event would be counted, and for good.
    if is_diff {
        return Err(Code::BadBody.because("the rows have a diff field; post a diff file to /v1/corrections"));
    }
    Ok(batch)
}

/// A batch of no rows takes no epoch.
fn submit(app: &App, batch: Batch) -> Result<Option<Pending>, ApiError> {
    let (service, rows) = (app.service()?, batch.rows());
    let pending = (rows > 0).then(|| service.ingest(batch, None)).transpose();
    Ok(pending.inspect_err(|_| _ = app.metrics.refused_rows.inc_by(rows))?)
}

async fn wait(app: &App, pending: Option<Pending>) -> Result<Logged, ApiError> {
    let Some(pending) = pending else {
        return Ok(Logged {
            epoch: *app.service()?.epochs().borrow(),
            expired: (0, 0),
            warnings: Warnings::default(),
        });
    };
    let receipt = pending.receipt().await?;
    let snapshot = &receipt.published.snapshot;
    Ok(Logged {
        epoch: snapshot.epoch,
        expired: (receipt.expired, snapshot.horizon),
        warnings: receipt.warnings,
    })
}

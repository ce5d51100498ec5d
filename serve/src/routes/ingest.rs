//! `POST /v1/clicks` and `/v1/events`: ingest events, and respond once they are durable and visible.
//!
//! In a cluster, the process that receives the events parses them, and the leader writes them to the WAL.

use std::sync::Arc;

use clicktally_connectors::{Epochs, Problem, ReadError, Source, read_events};
use clicktally_dataflow::{Minute, Rejection, Warnings};
use clicktally_engine::Batch;
use clicktally_engine::service::Pending;
use futures_util::TryStreamExt;
use http_body_util::BodyExt;
use serde::Serialize;
use utoipa::ToSchema;
use warp::http::{HeaderMap, Method};
use warp::reply::Response;

use crate::http::body::Body;
use crate::http::{
    Answer, ApiError, Call, Code, ErrorDetail, NoParams, Reply, ServerState, in_turn, lost, relay, response,
};

/// The path at which a follower posts a parsed batch to the leader. It is served only on the cluster's own connections.
pub(crate) const FROM_FOLLOWER: &str = "/batch";

/// The outcome of logging a batch, which the leader also sends back to a follower.
#[derive(serde::Serialize, serde::Deserialize)]
struct Logged {
    epoch: u64,
    /// How many of the batch's rows expired because the horizon passed them after parsing, and that horizon.
    expired: (u64, Minute),
    warnings: Warnings,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Ingested {
    accepted: u64,
    rejected: u64,
    /// The first 1,000 rejected rows.
    errors: Vec<RowError>,
    epoch: u64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    warnings: Vec<String>,
    /// The error, which is present only if every row was rejected. The HTTP status is then 400.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<ErrorDetail>,
}

#[derive(Serialize, ToSchema)]
struct RowError {
    line: u64,
    reason: &'static str,
    message: String,
}

pub(crate) async fn post(mut call: Call, _: NoParams) -> Answer<Ingested> {
    let (body, server) = (call.take_body(), &call.server);
    let (shared, horizon) = (Arc::clone(server), server.horizon()?);
    let (batch, body) =
        in_turn(&server.parsers, move || Ok((parse(&shared, &body.source, horizon)?, body))).await?;
    let errors = batch.dead_letters.iter();
    let mut errors: Vec<_> = errors
        .map(|it| RowError { line: it.line, reason: it.reason.word(), message: it.message.clone() })
        .collect();
    let (accepted, rejected) = (batch.accepted(), batch.rejected.values().sum::<u64>());
    let Logged { epoch, expired: (expired, horizon), warnings } = match &server.leader {
        None => {
            let pending = submit(server, batch)?;
            drop(body);
            wait(server, pending).await?
        }
        // The body keeps its memory permit until the leader responds, which bounds how much can wait here.
        Some(leader) => {
            let bytes = bincode::serialize(&batch).map_err(|error| Code::Internal.because(error))?;
            drop(batch);
            let answer = leader.call(Method::POST, FROM_FOLLOWER, HeaderMap::new(), bytes.into()).await?;
            if !answer.status().is_success() {
                return Ok(relay(answer).into());
            }
            bincode::deserialize(&answer.collect().await.map_err(lost)?.to_bytes()).map_err(lost)?
        }
    };
    // The line numbers of rows that expired after parsing are unknown, so they share one error at line 0.
    let message = Rejection::why_expired(horizon);
    errors.extend((expired > 0).then_some(RowError { line: 0, reason: Rejection::Expired.word(), message }));
    let (accepted, rejected) = (accepted - expired, rejected + expired);
    let first = errors.first().filter(|_| accepted == 0);
    let error = first
        .map(|it| Code::AllRejected.because(format!("every row was rejected; the first: {}", it.message)));
    let detail = error.as_ref().map(ApiError::detail);
    let mut reply = Reply::json(&Ingested {
        accepted,
        rejected,
        errors,
        epoch,
        warnings: warnings.messages(),
        error: detail,
    });
    error.inspect(|error| *reply.0.status_mut() = error.code.0);
    Ok(reply)
}

/// Ingests a batch that a follower has parsed. The follower has already enforced the limits and checked the token.
pub(crate) async fn from_follower(server: &ServerState, body: &mut Body) -> Result<Response, ApiError> {
    let pieces: Vec<_> = body.try_collect().await.map_err(|error| Code::BadBody.because(error))?;
    let batch = bincode::deserialize(&pieces.concat()).map_err(|error| Code::BadBody.because(error))?;
    drop(pieces);
    let logged = bincode::serialize(&wait(server, submit(server, batch)?).await?);
    Ok(response("application/octet-stream", logged.map_err(|error| Code::Internal.because(error))?))
}

/// Parses a body into a batch, in which bad rows are rejected one by one. Fails if the body is unreadable or a diff
/// file.
fn parse(server: &ServerState, source: &Source, horizon: Minute) -> Result<Batch, ApiError> {
    let (mut batch, mut is_diff) = (Batch { source: "http".into(), ..Batch::default() }, false);
    let reading = server.settings.reading.with_horizon(horizon);
    let read = read_events::<ReadError>(source, &reading, Epochs::ONE, 0, |parsed| {
        is_diff |= parsed.has_diff_column;
        parsed.add_to(&mut batch);
        Ok(())
    });
    match read {
        // JSON has no header row, so rows that lack a field were rejected one by one. Report those rejections instead.
        Err(ReadError { problem: Problem::MissingColumn { .. }, .. }) if !batch.rejected.is_empty() => {}
        read => batch.warnings = read?,
    }
    // Refuse a diff file: a void that was ingested as an event would be counted permanently.
    if is_diff {
        return Err(Code::BadBody.because("the rows have a diff field; post a diff file to /v1/corrections"));
    }
    Ok(batch)
}

/// Queues a batch for the WAL. Returns `None` for an empty batch, which does not use up an epoch.
fn submit(server: &ServerState, batch: Batch) -> Result<Option<Pending>, ApiError> {
    let (service, rows) = (server.service()?, batch.rows());
    let pending = (rows > 0).then(|| service.ingest(batch, None)).transpose();
    Ok(pending.inspect_err(|_| _ = server.metrics.refused_rows.inc_by(rows))?)
}

/// Waits until a submitted batch is durable and visible. For an empty batch, returns the latest epoch at once.
async fn wait(server: &ServerState, pending: Option<Pending>) -> Result<Logged, ApiError> {
    let Some(pending) = pending else {
        return Ok(Logged {
            epoch: *server.service()?.epochs().borrow(),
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

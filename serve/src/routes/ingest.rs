//! `POST /v1/clicks` and `/v1/events`: ingest events, and respond once they are durable and visible.
//!
//! A body's events are logged in one epoch, unless they would fill over half of the queue. Such a body is read twice: once
//! to see that all of it can be read, and once to log it in parts.
//!
//! In a cluster, the process that receives the events parses them, and the leader writes them to the WAL.

use std::sync::Arc;

use clicktally_connectors::{Epochs, Problem, ReadError, Source, read_events};
use clicktally_dataflow::{Minute, Records, Rejection, Warnings};
use clicktally_engine::Batch;
use clicktally_engine::service::Pending;
use futures_util::TryStreamExt;
use http_body_util::BodyExt;
use serde::Serialize;
use tokio::sync::mpsc;
use utoipa::ToSchema;
use warp::http::{HeaderMap, Method};
use warp::reply::Response;

use crate::http::body::{Body, Received};
use crate::http::{
    Answer, ApiError, Call, Code, ErrorDetail, NoParams, Reply, ServerState, in_turn, lost, relay, response,
};

/// The path at which a follower posts a parsed batch to the leader. It is served only on the cluster's own connections.
pub(crate) const FROM_FOLLOWER: &str = "/batch";

/// The name of the source of posted rows.
pub(super) const SOURCE: &str = "http";

/// The outcome of logging a batch, which the leader also sends back to a follower.
#[derive(serde::Serialize, serde::Deserialize)]
struct Logged {
    epoch: u64,
    /// How many of the batch's rows expired because the horizon passed them after parsing, and that horizon.
    expired: (u64, Minute),
    warnings: Warnings,
}

#[derive(Default, Serialize, ToSchema)]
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

/// The most rejected rows that an answer lists.
const LISTED_ERRORS: usize = 1000;

pub(crate) async fn post(mut call: Call, _: NoParams) -> Answer<Ingested> {
    let (body, server) = (call.take_body(), &call.server);
    let (shared, horizon) = (Arc::clone(server), server.horizon()?);
    let ((batch, is_whole), body) =
        in_turn(&server.parsers, move || Ok((parse(&shared, &body.source, horizon)?, body))).await?;
    let (mut answer, mut warnings) = (Ingested::default(), Warnings::default());
    let address = call.peer.to_string();
    let sender = Some(call.params.by().map(|name| format!("{name} at {address}")).unwrap_or(address));
    if is_whole {
        if let Some(refusal) =
            log(server, Batch { sender, ..batch }, Some(body), &mut answer, &mut warnings).await?
        {
            return Ok(refusal.into());
        }
    } else {
        let _turn = server.large_bodies.acquire().await;
        let ((parts, mut parsed), shared) = (mpsc::channel(1), Arc::clone(server));
        let parsing =
            tokio::task::spawn_blocking(move || parse_in_parts(&shared, &body, horizon, batch, &parts));
        while let Some(part) = parsed.recv().await {
            let part = Batch { sender: sender.clone(), ..part };
            if let Some(refusal) = log(server, part, None, &mut answer, &mut warnings).await? {
                return Ok(refusal.into());
            }
        }
        parsing.await.map_err(|error| Code::Internal.because(error))??;
    }
    let first = answer.errors.first().filter(|_| answer.accepted == 0);
    let error = first
        .map(|it| Code::AllRejected.because(format!("every row was rejected; the first: {}", it.message)));
    let detail = error.as_ref().map(ApiError::detail);
    let mut reply = Reply::json(&Ingested { warnings: warnings.messages(), error: detail, ..answer });
    error.inspect(|error| *reply.0.status_mut() = error.code.0);
    Ok(reply)
}

/// Logs a batch, and adds the outcome to `answer` and `warnings`. On a follower, returns the leader's response if that is
/// a refusal.
///
/// `body` is given if the batch is all of it. A part of a body waits for room in the queue instead of being refused.
async fn log(
    server: &ServerState,
    batch: Batch,
    body: Option<Received>,
    answer: &mut Ingested,
    warnings: &mut Warnings,
) -> Result<Option<Response>, ApiError> {
    let letters = batch.dead_letters.iter().take(LISTED_ERRORS.saturating_sub(answer.errors.len()));
    answer.errors.extend(letters.map(|it| RowError {
        line: it.line,
        reason: it.reason.word(),
        message: it.message.clone(),
    }));
    let (accepted, rejected) = (batch.accepted(), batch.rejected.values().sum::<u64>());
    let Logged { epoch, expired: (expired, horizon), warnings: logged } = match &server.leader {
        None if body.is_none() => {
            let service = Arc::clone(server.service()?);
            let queued = tokio::task::spawn_blocking(move || service.ingest_patiently(batch, None, || {}));
            wait(server, Some(queued.await.map_err(|error| Code::Internal.because(error))??)).await?
        }
        None => {
            let pending = submit(server, batch)?;
            drop(body);
            wait(server, pending).await?
        }
        // The body keeps its memory permit until the leader responds, which bounds how much can wait here.
        Some(leader) => {
            let bytes = bincode::serialize(&batch).map_err(|error| Code::Internal.because(error))?;
            drop(batch);
            let response = leader.call(Method::POST, FROM_FOLLOWER, HeaderMap::new(), bytes.into()).await?;
            if !response.status().is_success() {
                return Ok(Some(relay(response)));
            }
            bincode::deserialize(&response.collect().await.map_err(lost)?.to_bytes()).map_err(lost)?
        }
    };
    // The line numbers of rows that expired after parsing are unknown, so they share one error at line 0.
    let message = Rejection::why_expired(horizon);
    answer.errors.extend((expired > 0).then_some(RowError {
        line: 0,
        reason: Rejection::Expired.word(),
        message,
    }));
    (answer.accepted, answer.rejected) =
        (answer.accepted + accepted - expired, answer.rejected + rejected + expired);
    answer.epoch = epoch;
    warnings.extend(logged.iter());
    Ok(None)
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
///
/// Also returns whether the batch has the whole body. If the body is too large for that, the batch has only its warnings.
fn parse(server: &ServerState, source: &Source, horizon: Minute) -> Result<(Batch, bool), ApiError> {
    let mut is_whole = true;
    let (mut batch, mut is_diff) = (Batch { source: SOURCE.into(), ..Batch::default() }, false);
    let reading = server.settings.reading.with_horizon(horizon);
    let read = read_events::<ReadError>(source, &reading, Epochs::ONE, 0, |parsed| {
        is_diff |= parsed.has_diff_column;
        parsed.add_to(&mut batch);
        is_whole &= events_bytes(&batch) <= max_part_bytes(server) * 2;
        batch.events.retain(|_| is_whole);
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
    Ok((
        if is_whole {
            batch
        } else {
            Batch { source: batch.source, warnings: batch.warnings, ..Batch::default() }
        },
        is_whole,
    ))
}

/// Parses a body that [`parse`] has read once, and sends it on in parts, of which the first is added to `batch`.
fn parse_in_parts(
    server: &ServerState,
    body: &Received,
    horizon: Minute,
    mut batch: Batch,
    parts: &mpsc::Sender<Batch>,
) -> Result<(), ApiError> {
    let send = |batch: &mut Batch| {
        let part = std::mem::replace(batch, Batch { source: batch.source.clone(), ..Batch::default() });
        parts.blocking_send(part).map_err(|_| Code::Internal.because("the request has ended"))
    };
    read_events(&body.source, &server.settings.reading.with_horizon(horizon), Epochs::ONE, 0, |parsed| {
        parsed.add_to(&mut batch);
        if events_bytes(&batch) >= max_part_bytes(server) { send(&mut batch) } else { Ok(()) }
    })?;
    if batch.rows() > 0 { send(&mut batch) } else { Ok(()) }
}

fn events_bytes(batch: &Batch) -> usize {
    batch.events.iter().map(Records::size_bytes).sum()
}

/// Returns the size of the parts of a large body, which is a quarter of the default size of the queue.
fn max_part_bytes(server: &ServerState) -> usize {
    (server.settings.service.budget.events() / 4).max(1 << 20)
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

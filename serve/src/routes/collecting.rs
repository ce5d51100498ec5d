//! Logs the events of signed links in batches. A follower or a standby passes each batch on to the server that writes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use clicktally_connectors::{Epochs, ReadError, Source, read_events};
use clicktally_dataflow::{Event, FullEvent, Id, OwnedRecord, Policy, Pricing, Record, Records};
use clicktally_engine::Batch;
use tokio::sync::Semaphore;
use warp::http::{HeaderMap, HeaderValue, Method};
use warp::reply::Response;

use crate::http::body::{Body, receive};
use crate::http::{ApiError, Code, Outcome, PASSED_ON, ServerState, Visit, is_standby};

/// The path at which one server passes a batch on to another.
pub(crate) const COLLECTED: &str = "/collected";
/// The header by which that server proves that it has a secret of the links: its signature of [`COLLECTED`].
const PROOF: &str = "clicktally-collected";
const SOURCE: &str = "links";
const MAX_BATCH_VISITS: usize = 1000;
/// The most batches that are being logged at once.
const MAX_BATCHES: usize = 16;
/// The least time between two batches, in which visits gather.
const PACE: Duration = Duration::from_millis(2);
/// How long a batch is tried again, which is enough for a takeover or a quick restart of a peer.
const RETRY_FOR: Duration = Duration::from_secs(30);

/// Logs the visits that the routes queue, forever.
pub(crate) async fn keep_logging(server: Arc<ServerState>) {
    let (mut waiting, turns) = (server.visits.waiting.lock().await, Arc::new(Semaphore::new(MAX_BATCHES)));
    loop {
        let (turn, mut visits, server) =
            (Arc::clone(&turns).acquire_owned().await, Vec::new(), Arc::clone(&server));
        waiting.recv_many(&mut visits, MAX_BATCH_VISITS).await;
        tokio::spawn(async move { (log(&server, visits).await, turn) });
        tokio::time::sleep(PACE).await;
    }
}

async fn log(server: &ServerState, visits: Vec<Visit>) {
    let (rows, start) =
        (Bytes::from(Vec::from_iter(visits.iter().map(|it| &it.row[..])).concat()), Instant::now());
    loop {
        match tokio::time::timeout(RETRY_FOR, record(server, rows.clone(), HeaderMap::new())).await {
            Ok(Ok(())) => break,
            _ if start.elapsed() < RETRY_FOR => tokio::time::sleep(Duration::from_millis(250)).await,
            failure => {
                let cause =
                    failure.ok().and_then(Result::err).map_or("no answer".into(), |error| error.message);
                tracing::error!(
                    visits = visits.len(),
                    cause,
                    "the events of signed links could not be logged, and are lost"
                );
                return server.visits.count(Outcome::Lost, visits.len());
            }
        }
    }
    for visit in visits {
        server.visits.count(if visit.logged.send(()).is_ok() { Outcome::Recorded } else { Outcome::Late }, 1);
    }
}

/// Takes a batch that another server has passed on.
pub(crate) async fn from_peer(
    server: &ServerState,
    headers: &HeaderMap,
    body: &mut Body,
) -> Result<Response, ApiError> {
    let proof = headers.get(PROOF).and_then(|it| it.to_str().ok()).unwrap_or_default();
    if !server.settings.links.as_ref().is_some_and(|it| it.secrets.is_signature(COLLECTED.as_bytes(), proof))
    {
        return Err(Code::NotFound.because("no such route; /openapi.json lists them"));
    }
    let hops = HeaderMap::from_iter(
        headers
            .iter()
            .filter(|(name, _)| *name == PASSED_ON)
            .map(|(name, value)| (name.clone(), value.clone())),
    );
    record(server, receive(server, headers, body).await?.bytes.clone(), hops)
        .await
        .map(|()| Response::default())
}

/// Returns once the rows are durable. They are safe to record twice.
async fn record(server: &ServerState, rows: Bytes, mut headers: HeaderMap) -> Result<(), ApiError> {
    if server.leader.is_none() && !is_standby(server.service()?).await {
        let batch = tokio::task::block_in_place(|| parse(server, rows))?;
        return Ok(server.service()?.ingest(batch, None)?.receipt().await.map(drop)?);
    }
    let proof = server
        .settings
        .links
        .as_ref()
        .map(|it| it.secrets.signature(COLLECTED.as_bytes()))
        .unwrap_or_default();
    headers.insert(PROOF, HeaderValue::from_str(&proof).map_err(|error| Code::Internal.because(error))?);
    let status = match &server.leader {
        Some(leader) => leader.call(Method::POST, COLLECTED, headers, rows).await?.status(),
        None => {
            server.writer.call(server.service()?, (Method::POST, COLLECTED, headers), rows).await?.status()
        }
    };
    let refused = || {
        Code::NoWriter
            .because(format!("the server that writes has answered {status}; it needs the same --link-secret"))
    };
    status.is_success().then_some(()).ok_or_else(refused)
}

fn parse(server: &ServerState, rows: Bytes) -> Result<Batch, ApiError> {
    let (mut batch, snapshot) = (
        Batch { source: SOURCE.into(), ..Batch::default() },
        Arc::clone(&server.service()?.state().history.latest().snapshot),
    );
    let (source, reading) =
        (Source::memory(SOURCE, rows, u64::MAX), server.settings.reading.with_horizon(snapshot.horizon));
    let read = read_events::<ReadError>(&source, &reading, Epochs::ONE, 0, |parsed| {
        parsed.add_to(&mut batch);
        Ok(())
    });
    // If every row lacks a field, each has been rejected for it.
    if batch.rejected.is_empty() || read.is_ok() {
        batch.warnings = read?;
    }
    // A blocked visitor is no link checker, and a block may be reverted, so blocks set nothing aside.
    let (mut events, policy) =
        (Records::default(), Policy::new(snapshot.policy.schedule().clone(), Vec::new()));
    for event in batch.events.iter().flat_map(Records::iter) {
        events.push_record(set_aside(&policy, event).as_ref().map_or(event, OwnedRecord::record));
    }
    Ok(Batch { events: vec![events], ..batch })
}

/// Returns an event under another id and without its user, if who asked makes it invalid, as a link checker does. The
/// link's own id is then left for the person, whose click is no repeat of this one either. Its price is zero, so that the
/// link is not paid for twice if history is ever judged by other rules.
fn set_aside(policy: &Policy, event: Record<'_>) -> Option<OwnedRecord> {
    let full = policy.reason_alone(event).map(|_| event.full())?;
    let id = format!("{}\0filtered", full.id);
    let event = Event {
        id: Id::Tuple(&id),
        user_id: "",
        fraud_score: None,
        price_micros: Some(0),
        pricing: full.pricing.or(Some(Pricing::Cpc)),
        ..full.event
    };
    OwnedRecord::from_full(&FullEvent { event, ..full })
        .ok()
        .filter(|it| policy.reason_alone(it.record()).is_some())
}

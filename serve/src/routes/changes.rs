//! `GET /v1/changes`: streams a query's rows, then each epoch's diffs, as server-sent events.
//!
//! Each subscriber pulls events from a feed at its own pace, so a slow one delays nobody else and builds up no backlog in
//! memory.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use clicktally_engine::service::Service;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};
use utoipa::IntoParams;
use warp::Reply as _;
use warp::http::HeaderValue;
use warp::http::header::CONTENT_TYPE;

use crate::http::{
    Answer, ApiError, Call, ChangesEvent, Code, ErrorDetail, Followed, ServerState, SharedFeed, event_id,
    in_turn, to_json, too_slow,
};

/// How many events may be queued for one client.
const QUEUED_EVENTS: usize = 4;
/// The approximate memory that a subscription needs for each row that it tracks.
const ROW_BYTES: usize = 128;
/// How long a stream may be silent before a keep-alive comment is sent.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

#[derive(Deserialize, IntoParams)]
pub(crate) struct ChangesRequest {
    /// Streams a top list with this many rows, instead of a time series.
    #[param(minimum = 1, maximum = 10000)]
    top: Option<usize>,
    /// With `top`, the metric to rank by. The default is `clicks`.
    metric: Option<String>,
}

/// The data of a `cutoff` event, which ends the stream.
#[derive(Serialize)]
struct Cutoff {
    error: ErrorDetail,
    resume_from: u64,
    /// The same epoch as an event id, which is safe to send as `Last-Event-ID` even after a restore.
    resume_id: String,
}

pub(crate) async fn subscribe(
    call: Call,
    ChangesRequest { top, metric }: ChangesRequest,
) -> Answer<ChangesEvent> {
    let Call { server, params, last_event_id, .. } = call;
    let service = Arc::clone(server.service()?);
    let permit = server.subscribers.clone().try_acquire_owned();
    let permit = permit.map_err(|_| {
        Code::SubscribersFull.because("too many streams are open; close one, or retry shortly")
    })?;
    let now = service.state().history.latest().snapshot.now;
    let (question, step) = match top {
        Some(_) => (params.ranking(metric)?, "all".to_owned()),
        None if metric.is_some() => {
            return Err(Code::BadParameter.because("metric goes with top; use metrics"));
        }
        None => params.series(now)?,
    };
    if question.counts_users() {
        return Err(Code::BadParameter
            .because("unique_users takes a scan, so it cannot be followed; poll /v1/counts"));
    }
    // A top list must track every value in its range to rank them, so the memory budget can raise its row limit.
    let max_rows =
        server.settings.limits.rows.max(top.map_or(0, |_| server.settings.service.budget.rows() / ROW_BYTES));
    let feed = server.feeds.shared(format!("{} {step}", params.identity()));
    let followed = Followed { question, step, depth: top, max_rows };
    let (caller, mut settings) = (params.caller, server.reloadable.subscribe());
    let mut subscriber = Subscriber { server, service, followed, feed, epoch: 0 };
    let first = subscriber.begin(last_event_id).await?;

    let (events, mut queue) = mpsc::channel(QUEUED_EVENTS + 1);
    tokio::spawn(async move {
        // Reserve a slot for the final `cutoff` event up front, because it is needed most when the queue is full.
        let Ok(last_slot) = events.reserve().await else { return };
        let mut stopping = subscriber.server.stopping.subscribe();
        let error = tokio::select! {
            Err(error) = subscriber.follow(first, &events) => error,
            _ = stopping.wait_for(|&stopping| stopping) => shutting_down(),
            _ = settings.wait_for(|it| !it.access.still_allows(&caller)) => Code::Unauthorized.because("the token has been changed or revoked"),
            () = events.closed() => return,
        };
        subscriber.server.metrics.refuse(error.code);
        let (resume_from, resume_id) = (subscriber.epoch, event_id(&subscriber.service, subscriber.epoch));
        let data = to_json(&Cutoff { error: error.detail(), resume_from, resume_id });
        last_slot.send([b"event: cutoff\ndata: ", &data[..], b"\n\n"].concat().into());
        drop(permit);
    });
    let stream = futures_util::stream::poll_fn(move |context| {
        queue.poll_recv(context).map(|event| event.map(Ok::<_, Infallible>))
    });
    let mut response = warp::reply::stream(stream).into_response();
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/event-stream"));
    response.headers_mut().insert("x-accel-buffering", HeaderValue::from_static("no"));
    Ok(response.into())
}

fn shutting_down() -> ApiError {
    Code::ShuttingDown.because("the server is shutting down")
}

/// One client's place in a feed.
struct Subscriber {
    server: Arc<ServerState>,
    service: Arc<Service>,
    followed: Followed,
    feed: SharedFeed,
    /// The last epoch whose events have all been queued for the client.
    epoch: u64,
}

impl Subscriber {
    /// Resumes after `last_event_id` if it can, and returns the first bytes to send. Otherwise those are a snapshot, which
    /// replaces the client's rows.
    async fn begin(&mut self, last_event_id: Option<String>) -> Result<Bytes, ApiError> {
        // The subscriber may come from another server of the shared log, which was ahead of this one.
        let seen = last_event_id.as_ref().and_then(|id| id.split('-').next()?.parse().ok());
        if let Some(epoch) = seen.filter(|_| self.service.shared_log().is_some()) {
            crate::http::wait_for_epoch(&self.service, epoch).await?;
        }
        let resumed = last_event_id.and_then(|id| {
            let epoch = id.split('-').next()?.parse().ok()?;
            (!id.contains('-') || id == event_id(&self.service, epoch)).then_some(epoch)
        });
        if let Some(epoch) = resumed
            && self.go_to(epoch).await.is_ok()
        {
            return Ok(Bytes::from_static(b": resumed\n\n"));
        }
        let (service, followed) = (Arc::clone(&self.service), self.followed.clone());
        let mut feed = Arc::clone(&self.feed).lock_owned().await;
        let read = self.server.read(move || {
            let latest = service.state().history.latest().clone();
            while feed.epoch().is_some_and(|epoch| epoch < latest.snapshot.epoch)
                && feed.advance(&service).is_ok()
            {}
            if feed.epoch().is_none() {
                feed.start(followed, &latest)?;
            }
            feed.snapshot(&service)
        });
        let (epoch, snapshot) = read.await?;
        self.epoch = epoch;
        Ok(snapshot)
    }

    /// Makes sure that the feed has the events after `epoch`, by starting one there if need be.
    async fn go_to(&mut self, epoch: u64) -> Result<(), ApiError> {
        let mut feed = Arc::clone(&self.feed).lock_owned().await;
        let trail = self.service.state().history.since(epoch).map_err(|_| too_slow());
        if feed.events_after(epoch).is_none() || (feed.epoch() < Some(epoch) && trail.is_err()) {
            // Others may be reading a feed that is running, so it must not go back.
            let own = feed.epoch().map(|_| self.server.feeds.private());
            if let Some(own) = &own {
                feed = Arc::clone(own).lock_owned().await;
            }
            let (trail, followed) = (trail?, self.followed.clone());
            self.server.read(move || feed.start(followed, &trail.first())).await?;
            self.feed = own.unwrap_or(Arc::clone(&self.feed));
        }
        self.epoch = epoch;
        Ok(())
    }

    /// Sends `first` and then each new epoch's events, until the stream must end.
    async fn follow(&mut self, first: Bytes, queue: &mpsc::Sender<Bytes>) -> Result<Infallible, ApiError> {
        // Wait only half the connection's timeout, so that a client that resumes reading still gets the cutoff.
        let timeout = self.server.settings.limits.timeout / 2;
        let (mut epochs, mut keep_alive) = (self.service.epochs(), Instant::now());
        let (mut events, mut reached) = (vec![(self.epoch, first)], self.epoch);
        loop {
            if events.is_empty() && keep_alive <= Instant::now() {
                // The id moves the client's cursor past epochs that changed none of its rows.
                events.push((
                    reached,
                    format!(": still here\nid: {}\n\n", event_id(&self.service, reached)).into(),
                ));
            }
            for (epoch, event) in events.drain(..) {
                queue.send_timeout(event, timeout).await.map_err(|_| too_slow())?;
                (self.epoch, keep_alive) = (epoch, Instant::now() + KEEP_ALIVE);
            }
            self.epoch = reached;
            if let Ok(is_open) =
                timeout_at(keep_alive, epochs.wait_for(|&it| it > reached)).await.map(|it| it.is_ok())
            {
                (events, reached) = if is_open { self.next_events().await? } else { Err(shutting_down())? };
            }
        }
    }

    /// Returns the events after the client's epoch that the feed has, having advanced it if it has none, and the epoch
    /// that they lead to.
    async fn next_events(&mut self) -> Result<(Vec<(u64, Bytes)>, u64), ApiError> {
        loop {
            let (mut feed, service) = (Arc::clone(&self.feed).lock_owned().await, Arc::clone(&self.service));
            if feed.epoch().is_some_and(|epoch| epoch <= self.epoch) {
                feed =
                    in_turn(&self.server.stream_turns, move || feed.advance(&service).map(|()| feed)).await?;
            }
            if let Some((events, epoch)) = feed.events_after(self.epoch).zip(feed.epoch()) {
                return Ok((events, epoch.max(self.epoch)));
            }
            drop(feed);
            self.go_to(self.epoch).await?;
        }
    }
}

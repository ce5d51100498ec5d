//! `GET /v1/changes`: streams a query's rows, then each epoch's diffs, as server-sent events.
//!
//! Each subscriber pulls from the shared history of epochs at its own pace, so a slow one delays nobody else and builds
//! up no backlog in memory.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use clicktally_connectors::{Cell, Column, Format, query_columns, top_list_cells};
use clicktally_dataflow::{Counts, Minute, QueryRequest, Row, TopK};
use clicktally_engine::service::{Published, Service, Trail};
use clicktally_engine::{Change, Times, View, changes_between};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use utoipa::{IntoParams, ToSchema};
use warp::Reply as _;
use warp::http::HeaderValue;
use warp::http::header::CONTENT_TYPE;

use crate::http::render::{self, Settling};
use crate::http::{
    Answer, ApiError, Call, Code, ErrorDetail, Heading, ResultRow, ServerState, Spliced, in_turn, splice,
    to_json,
};

/// How many writes may be queued for one client.
const QUEUED_WRITES: usize = 4;
/// The size at which a write stops taking in further epochs.
const WRITE_BYTES: usize = 1 << 18;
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

/// The data of a `snapshot` or a `diff` event.
#[derive(Serialize, ToSchema)]
pub(crate) struct ChangesEvent {
    #[serde(flatten)]
    heading: Heading,
    step: String,
    /// The cause of a diff, such as a correction. It is absent if ordinary events caused the diff.
    #[serde(skip_serializing_if = "Option::is_none")]
    cause: Option<String>,
    #[schema(value_type = Vec<ResultRow>)]
    rows: Spliced,
}

/// The data of a `cutoff` event, which ends the stream.
#[derive(Serialize)]
struct Cutoff {
    error: ErrorDetail,
    resume_from: u64,
}

pub(crate) async fn subscribe(
    call: Call,
    ChangesRequest { top, metric }: ChangesRequest,
) -> Answer<ChangesEvent> {
    let Call { server, params, last_event_id, .. } = call;
    let service = Arc::clone(server.service()?);
    let seat = server.subscribers.clone().try_acquire_owned();
    let seat = seat.map_err(|_| {
        Code::SubscribersFull.because("too many streams are open; close one, or retry shortly")
    })?;
    let latest = service.state().history.latest().clone();
    let (question, step, depth) = match top {
        Some(depth) => (params.ranking(metric)?, "all".to_owned(), Some(depth)),
        None if metric.is_some() => {
            return Err(Code::BadParameter.because("metric goes with top; use metrics"));
        }
        None => params.series(latest.snapshot.now).map(|(question, step)| (question, step, None))?,
    };
    if question.counts_users() {
        return Err(Code::BadParameter
            .because("unique_users takes a scan, so it cannot be followed; poll /v1/counts"));
    }
    // If the stream cannot resume from `Last-Event-ID`, it starts with a snapshot, which replaces the client's rows.
    let resumed = last_event_id.and_then(|epoch| service.state().history.since(epoch).ok());
    let max_rows = server.settings.limits.rows;
    // A top list must track every value in its range to rank them, so the memory budget can raise its row limit.
    let max_rows = max_rows.max(depth.map_or(0, |_| server.settings.service.budget.rows() / ROW_BYTES));
    let (follower, first) = server
        .read(move || {
            let start = resumed.as_ref().map_or(latest, Trail::first);
            let (follower, snapshot) = Subscription::start(question, step, depth, max_rows, &start)?;
            Ok((follower, if resumed.is_some() { b": resumed\n\n".to_vec() } else { snapshot }))
        })
        .await?;

    let (writes, mut queue) = mpsc::channel(QUEUED_WRITES + 1);

    tokio::spawn(async move {
        // Reserve a slot for the final `cutoff` event up front, because it is needed most when the queue is full.
        let Ok(last_word) = writes.reserve().await else { return };
        let mut sent = follower.epoch;
        let mut stopping = server.stopping.subscribe();
        let error = tokio::select! {
            error = follow(&server, &service, follower, first, &writes, &mut sent) => error,
            _ = stopping.wait_for(|&stopping| stopping) => Code::ShuttingDown.because("the server is shutting down"),
            () = writes.closed() => return,
        };
        server.metrics.refuse(error.code);
        let data = to_json(&Cutoff { error: error.detail(), resume_from: sent });
        last_word.send([b"event: cutoff\ndata: ", &data[..], b"\n\n"].concat());
        drop(seat);
    });
    let stream = futures_util::stream::poll_fn(move |context| {
        queue.poll_recv(context).map(|write| write.map(Ok::<_, Infallible>))
    });
    let mut response = warp::reply::stream(stream).into_response();
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/event-stream"));
    response.headers_mut().insert("x-accel-buffering", HeaderValue::from_static("no"));
    Ok(response.into())
}

/// Sends `write` and then each new epoch's diffs until the stream must end, and returns the reason. Keeps `sent` at the
/// last epoch that was queued for the client in full.
async fn follow(
    server: &ServerState,
    service: &Service,
    mut follower: Subscription,
    mut write: Vec<u8>,
    writes: &mpsc::Sender<Vec<u8>>,
    sent: &mut u64,
) -> ApiError {
    let too_slow = || Code::TooSlow.because("the client reads too slowly; connect again with Last-Event-ID");
    let mut epochs = service.epochs();
    let mut keep_alive = tokio::time::Instant::now() + KEEP_ALIVE;
    loop {
        if write.is_empty() && keep_alive.elapsed() > Duration::ZERO {
            // The id moves the client's cursor past epochs that changed none of its rows.
            write = format!(": still here\nid: {}\n\n", follower.epoch).into_bytes();
        }
        if !write.is_empty() {
            // Wait only half the connection's timeout, so that a client that resumes reading still gets the cutoff.
            if writes
                .send_timeout(std::mem::take(&mut write), server.settings.limits.timeout / 2)
                .await
                .is_err()
            {
                return too_slow();
            }
            keep_alive = tokio::time::Instant::now() + KEEP_ALIVE;
        }
        *sent = follower.epoch;
        match tokio::time::timeout_at(keep_alive, epochs.wait_for(|&epoch| epoch > follower.epoch))
            .await
            .map(|it| it.is_ok())
        {
            Ok(true) => {}
            Ok(false) => return Code::ShuttingDown.because("the server is shutting down"),
            Err(_) => continue,
        }
        let Ok(trail) = service.state().history.since(follower.epoch) else { return too_slow() };
        match in_turn(&server.stream_turns, move || follower.advance(&trail).map(|write| (follower, write)))
            .await
        {
            Ok(advanced) => (follower, write) = advanced,
            Err(error) => return error,
        }
    }
}

/// The state of one subscription: its query, and the rows that the client holds as of `epoch`.
struct Subscription {
    question: QueryRequest,
    step: String,
    /// The depth and the current entries of the top list, if the subscription is for one.
    top: Option<(usize, TopK)>,
    view: View,
    settling: Settling,
    epoch: u64,
}

impl Subscription {
    /// Starts a subscription at the epoch `at`, and returns it with its encoded `snapshot` event.
    fn start(
        question: QueryRequest,
        step: String,
        depth: Option<usize>,
        max_rows: usize,
        at: &Published,
    ) -> Result<(Self, Vec<u8>), ApiError> {
        let Published { snapshot, times } = at;
        let mut view = View::new(question.clone(), max_rows);
        let rows = view.advance(&snapshot.counts, &Counts::default(), snapshot.now)?;
        let (top, settling) =
            (depth.map(|depth| (depth, view.top(depth))), Settling::new(&question, snapshot.now, times));
        let lines = match &top {
            Some((_, leaders)) => render::leaders(Format::JsonLines, &question, leaders),
            None => render::sheet(Format::JsonLines, render::series_columns(&question), |sheet| {
                Ok(rows
                    .iter()
                    .try_for_each(|(row, _)| sheet.row(render::series_cells(&question, row, settling)))?)
            }),
        }?;
        let follower = Self { question, step, top, view, settling, epoch: snapshot.epoch };
        let event = follower.event("snapshot", snapshot.now, None, &lines);
        Ok((follower, event))
    }

    /// Advances through the epochs of `trail` and returns their encoded `diff` events. Stops early once these reach
    /// `WRITE_BYTES`.
    fn advance(&mut self, trail: &Trail) -> Result<Vec<u8>, ApiError> {
        let mut write = Vec::new();
        for (index, step) in trail.steps().iter().enumerate() {
            let counts = if self.view.moves(step.now) {
                trail.after(index + 1).snapshot.counts.clone()
            } else {
                Counts::default()
            };
            let diffs = self.view.advance(&counts, &step.changes, step.now)?;
            self.epoch = step.epoch;
            let lines = if self.top.is_some() {
                self.top_diffs(&diffs)?
            } else {
                self.series_diffs(diffs, step.now, &step.times)?
            };
            if !lines.is_empty() {
                write.extend(self.event("diff", step.now, step.cause.as_deref(), &lines));
            }
            if write.len() >= WRITE_BYTES {
                break;
            }
        }
        Ok(write)
    }

    /// Updates the top list with `diffs`, and renders the entries that left or entered it as JSON lines.
    fn top_diffs(&mut self, diffs: &[Change<Row>]) -> Result<Vec<u8>, ApiError> {
        let Some((depth, listed)) = self.top.as_mut().filter(|_| !diffs.is_empty()) else {
            return Ok(Vec::new());
        };
        let changes =
            changes_between(&std::mem::replace(listed, self.view.top_after(listed, diffs, *depth)), listed);
        render::sheet(
            Format::JsonLines,
            query_columns(&self.question).chain([Column::Number("diff")]),
            |sheet| {
                Ok(changes.iter().try_for_each(|(it, diff)| {
                    sheet.row(top_list_cells(&self.question, it).chain([Cell::Number((*diff).into())]))
                })?)
            },
        )
    }

    /// Renders a time series' diffs as JSON lines. A row whose `settled` flag has changed is also retracted and added
    /// again, even if its metrics are the same.
    fn series_diffs(
        &mut self,
        mut diffs: Vec<Change<Row>>,
        now: Minute,
        times: &Times,
    ) -> Result<Vec<u8>, ApiError> {
        let after = Settling::new(&self.question, now, times);
        let before = std::mem::replace(&mut self.settling, after);
        if before != after {
            let is_changed = |row: &Row| {
                diffs.binary_search_by(|(it, _)| (&it.labels, it.time).cmp(&(&row.labels, row.time))).is_ok()
            };
            let settled: Vec<_> = self
                .view
                .rows()
                .filter(|row| before.covers(row) != after.covers(row) && !is_changed(row))
                .collect();
            diffs.extend(settled.into_iter().flat_map(|row| [(row.clone(), -1), (row, 1)]));
            diffs.sort_by(|(a, a_diff), (b, b_diff)| {
                (&a.labels, a.time, a_diff).cmp(&(&b.labels, b.time, b_diff))
            });
        }
        render::sheet(
            Format::JsonLines,
            render::series_columns(&self.question).chain([Column::Number("diff")]),
            |sheet| {
                for (row, diff) in &diffs {
                    let cells =
                        render::series_cells(&self.question, row, if *diff < 0 { before } else { after });
                    sheet.row(cells.chain([Cell::Number((*diff).into())]))?;
                }
                Ok(())
            },
        )
    }

    /// Encodes a server-sent event whose id is the current epoch and whose rows are the JSON `lines`.
    fn event(&self, name: &str, now: Minute, cause: Option<&str>, lines: &[u8]) -> Vec<u8> {
        let heading = Heading::new(self.epoch, &self.question.window.at(now));
        let data =
            ChangesEvent { heading, step: self.step.clone(), cause: cause.map(str::to_owned), rows: [] };
        [format!("event: {name}\nid: {}\ndata: ", self.epoch).as_bytes(), &splice(&data, lines), b"\n\n"]
            .concat()
    }
}

//! The rows of a query that subscribers follow, and the server-sent events that keep a client's copy of them right.

use clicktally_connectors::{Cell, Column, Format, query_columns, top_list_cells};
use clicktally_dataflow::{Counts, Minute, QueryRequest, Row, TopK};
use clicktally_engine::service::{Published, Service, Trail};
use clicktally_engine::{Change, Times, View, changes_between};
use serde::Serialize;
use utoipa::ToSchema;

use super::error::ApiError;
use super::render::{self, Settling};
use super::reply::{Heading, Spliced, splice};
use super::schemas::ResultRow;

/// The size at which one call of [`Subscription::advance`] stops taking in further epochs.
const ADVANCE_BYTES: usize = 1 << 18;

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

/// What a subscriber asks for.
#[derive(Clone)]
pub(crate) struct Followed {
    pub(crate) question: QueryRequest,
    /// The length of the query's buckets, as the events name it.
    pub(crate) step: String,
    /// The depth, if the query is a top list.
    pub(crate) depth: Option<usize>,
    pub(crate) max_rows: usize,
}

/// Returns the id of an epoch's events: the epoch, and the start of the server that logged it. After a restore, the same
/// epoch number may belong to another history.
pub(crate) fn event_id(service: &Service, epoch: u64) -> String {
    format!("{epoch}-{:x}", service.state().incarnation_of(epoch))
}

/// A query's rows as of `epoch`.
pub(super) struct Subscription {
    question: QueryRequest,
    step: String,
    /// The depth and the current entries of the top list, if the subscription is for one.
    top: Option<(usize, TopK)>,
    view: View,
    settling: Settling,
    now: Minute,
    pub(super) epoch: u64,
}

impl Subscription {
    pub(super) fn start(
        Followed { question, step, depth, max_rows }: Followed,
        at: &Published,
    ) -> Result<Self, ApiError> {
        let (Published { snapshot, times }, mut view) = (at, View::new(question.clone(), max_rows));
        if snapshot.has_other_currency(question.currency.default_value()) {
            view.expect_currencies();
        }
        view.advance(&snapshot.counts, &Counts::default(), snapshot.now)?;
        view.check_currency()?;
        let (top, settling) =
            (depth.map(|depth| (depth, view.top(depth))), Settling::new(&question, snapshot.now, times));
        Ok(Self { question, step, top, view, settling, now: snapshot.now, epoch: snapshot.epoch })
    }

    pub(super) fn size_bytes(&self) -> usize {
        self.view.size_bytes()
    }

    /// Encodes the `snapshot` event of the current rows.
    pub(super) fn snapshot(&self, service: &Service) -> Result<Vec<u8>, ApiError> {
        let question = &self.question;
        let lines = match &self.top {
            Some((_, leaders)) => render::leaders(Format::JsonLines, question, leaders),
            None => render::sheet(Format::JsonLines, render::series_columns(question), |sheet| {
                let mut rows: Vec<_> = self.view.rows().collect();
                rows.sort_unstable_by(|a, b| (&a.labels, a.time).cmp(&(&b.labels, b.time)));
                Ok(rows
                    .iter()
                    .try_for_each(|row| sheet.row(render::series_cells(question, row, self.settling)))?)
            }),
        }?;
        Ok(self.event(service, "snapshot", None, &lines))
    }

    /// Advances through the epochs of `trail`, and returns the encoded `diff` event of each that changes a row. Stops
    /// early once these reach `ADVANCE_BYTES`.
    pub(super) fn advance(
        &mut self,
        service: &Service,
        trail: &Trail,
    ) -> Result<Vec<(u64, Vec<u8>)>, ApiError> {
        let (mut events, mut size_bytes) = (Vec::new(), 0);
        if trail.latest().snapshot.has_other_currency(self.question.currency.default_value()) {
            self.view.expect_currencies();
        }
        for (index, step) in trail.steps().iter().enumerate() {
            let counts = if self.view.moves(step.now) {
                trail.after(index + 1).snapshot.counts.clone()
            } else {
                Counts::default()
            };
            let diffs = self.view.advance(&counts, &step.changes, step.now)?;
            self.view.check_currency()?;
            (self.epoch, self.now) = (step.epoch, step.now);
            let lines = if self.top.is_some() {
                self.top_diffs(&diffs)?
            } else {
                self.series_diffs(diffs, step.now, &step.times)?
            };
            if !lines.is_empty() {
                events.push((step.epoch, self.event(service, "diff", step.cause.as_deref(), &lines)));
            }
            size_bytes += lines.len();
            if size_bytes >= ADVANCE_BYTES {
                break;
            }
        }
        Ok(events)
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

    /// Encodes a server-sent event of the current epoch, whose rows are the JSON `lines`.
    fn event(&self, service: &Service, name: &str, cause: Option<&str>, lines: &[u8]) -> Vec<u8> {
        let heading = Heading::new(self.epoch, &self.question.window.at(self.now));
        let data =
            ChangesEvent { heading, step: self.step.clone(), cause: cause.map(str::to_owned), rows: [] };
        let head = format!("event: {name}\nid: {}\ndata: ", event_id(service, self.epoch));
        [head.as_bytes(), &splice(&data, lines), b"\n\n"].concat()
    }
}

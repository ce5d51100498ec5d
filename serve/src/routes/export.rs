//! `GET /v1/export` returns a range's events or counts as JSON lines. It has no row limit, because the rows pass
//! through an anonymous temporary file. `POST /v1/lookup` returns the events with the given ids.

use std::io::{self, BufWriter, Write};
use std::sync::Arc;

use clicktally_app::{counted_events, unsettled_warning};
use clicktally_connectors::{Format, Sheet, format_event, query_cells, query_columns, read_diff};
use clicktally_dataflow::{Records, Selection};
use clicktally_engine::Rows;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use warp::http::HeaderValue;
use warp::http::header::CONTENT_TYPE;

use crate::http::{Answer, Call, Code, EventRow, NoParams, Reply, in_turn, stream_file};

const MAX_IDS: usize = 10_000;

#[derive(Serialize, ToSchema)]
pub(crate) struct Found {
    epoch: u64,
    events: Vec<EventRow>,
}

#[derive(Deserialize, IntoParams)]
pub(crate) struct ExportRequest {
    /// What to export: `events`, after deduplication and corrections, or `counts`. Required.
    of: Option<String>,
}

/// Returns the events whose ids the body lists. The body has the format of a diff file.
pub(crate) async fn lookup(mut call: Call, _: NoParams) -> Answer<Found> {
    let (body, server, shared) = (call.take_body(), &call.server, Arc::clone(&call.server));
    in_turn(&server.correctors, move || {
        let body = body;
        let rows =
            read_diff(&body.source, &shared.settings.reading)?.corrections.remove(&0).unwrap_or_default();
        if rows.actions.len() > MAX_IDS {
            return Err(Code::TooManyRows.because(format!("look up at most {MAX_IDS} ids at once")));
        }
        let (scanner, keys) = (shared.service()?.scanner()?, rows.actions.into_iter().map(|(key, _)| key));
        let found = scanner.select(&Selection::Keys(keys.collect()), MAX_IDS)?;
        let events = found.iter().flat_map(Records::iter).map(|it| EventRow(format_event(&it.event())));
        Ok(Reply::json(&Found { epoch: scanner.at.snapshot.epoch, events: events.collect() }))
    })
    .await
}

pub(crate) async fn get(Call { server, params, .. }: Call, request: ExportRequest) -> Answer<EventRow> {
    let question = params.question(&params.ranged_words())?;
    let wants_events = match request.of.as_deref() {
        Some("events") if ["by", "step", "metrics"].iter().all(|name| params.get(name).is_none()) => true,
        Some("counts") if !question.counts_users() => false,
        _ => {
            return Err(Code::BadParameter
                .because("of: give events; or counts, with by, step and any metrics but unique_users"));
        }
    };
    let ((max_bytes, folder), share) = (server.spill(), server.unread.take_file(0)?);
    let (epoch, file, warning) = server
        .recount(move |app| {
            let raw_events = app.service.raw_events()?;
            let (snapshot, mut out) =
                (&raw_events.at.snapshot, BufWriter::new(tempfile::tempfile_in(&folder)?));
            let query = question.at(snapshot.now);
            if wants_events {
                let is_wanted = |event: &clicktally_dataflow::Event<'_>| {
                    query.filter.passes(event.dimensions.map(str::as_bytes))
                };
                counted_events(&raw_events, query.minutes.clone(), |event| {
                    if is_wanted(event) { writeln!(out, "{}", format_event(event)) } else { Ok(()) }
                })?;
            } else {
                let rows = Rows::within(&snapshot.counts, &query, max_bytes, &folder)?;
                let mut sheet = Sheet::new(&mut out, Format::JsonLines, query_columns(&question).collect())?;
                question
                    .rows(|| rows.iter(), snapshot.now)
                    .try_for_each(|row| sheet.row(query_cells(&question, &row)))?;
                sheet.finish()?;
                rows.finish()?;
            }
            let warning = unsettled_warning(&raw_events.at, &query.minutes);
            Ok((snapshot.epoch, out.into_inner().map_err(io::Error::from)?, warning))
        })
        .await?;
    let mut response = stream_file(file, share)?;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/x-ndjson"));
    Ok(Reply::file(response, epoch, warning.as_slice()))
}

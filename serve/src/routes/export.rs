//! `GET /v1/export` returns a range's events or counts as a file. It has no row limit, because the rows pass
//! through an anonymous temporary file. `POST /v1/lookup` returns the events with the given ids.

use std::io::{self, BufWriter, Write};
use std::sync::Arc;

use clicktally_app::{counted_events, unsettled_warning};
use clicktally_connectors::{EventTable, Format, Sheet, format_event, query_cells, query_columns, read_diff};
use clicktally_dataflow::{OwnedRecord, Records, Selection};
use clicktally_engine::{Rows, check_currency};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::http::{
    Answer, ApiError, Call, Code, EventRow, NoParams, Output, Reply, in_turn, sheet_format, stream_file,
};

const MAX_IDS: usize = 10_000;

#[derive(Serialize, ToSchema)]
pub(crate) struct Found {
    epoch: u64,
    /// The events as they were received or asserted.
    events: Vec<EventRow>,
    /// The same events as the catalog fills them in. It is present only if there is a catalog.
    #[serde(skip_serializing_if = "Option::is_none")]
    filled: Option<Vec<EventRow>>,
}

#[derive(Deserialize, IntoParams)]
pub(crate) struct ExportRequest {
    /// What to export: `events`, after deduplication and corrections, or `counts`. Required.
    of: Option<String>,
    /// The format of the file. The default, `json`, is JSON lines.
    #[param(inline)]
    format: Option<Output>,
    /// In CSV, omits the leading `'` that stops a spreadsheet from running text as a formula.
    raw_csv: Option<bool>,
}

/// Returns the events whose ids the body lists. The body has the format of a diff file.
pub(crate) async fn lookup(mut call: Call, _: NoParams) -> Answer<Found> {
    let (body, server, shared) = (call.take_body(), &call.server, Arc::clone(&call.server));
    let hidden = call.params.caller.hidden.clone();
    in_turn(&server.correctors, move || {
        let body = body;
        let rows =
            read_diff(&body.source, &shared.settings.reading)?.corrections.remove(&0).unwrap_or_default();
        if rows.actions.len() > MAX_IDS {
            return Err(Code::TooManyRows.because(format!("look up at most {MAX_IDS} ids at once")));
        }
        let (scanner, keys) = (shared.service()?.scanner()?, rows.actions.into_iter().map(|(key, _)| key));
        let found = scanner.select(&Selection::Keys(keys.collect()), MAX_IDS)?;
        let (at, row) = (&scanner.at.snapshot, |event: OwnedRecord| {
            EventRow(format_event(&hidden.event(event.record()).record().full()))
        });
        let all = || found.iter().flat_map(Records::iter);
        let filled = (!at.catalog.is_empty()).then(|| all().map(|it| row(at.catalog.fill(it))).collect());
        Ok(Reply::json(&Found {
            epoch: at.epoch,
            events: all().map(|it| row(it.to_owned())).collect(),
            filled,
        }))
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
    let (format, declarations) =
        (sheet_format(request.format, request.raw_csv), server.settings.declarations.clone());
    let (epoch, file, warning) = server
        .recount(move |app| {
            let raw_events = app.service.raw_events()?;
            let (snapshot, mut out) =
                (&raw_events.at.snapshot, BufWriter::new(tempfile::tempfile_in(&folder)?));
            let query = question.at(snapshot.now);
            if wants_events {
                // The column is there only if a rule has read it.
                let mut declarations = declarations;
                declarations.kept.extend(
                    raw_events
                        .schedule
                        .extra_changes()
                        .iter()
                        .any(|(_, it)| it.prefetch)
                        .then_some(clicktally_dataflow::PREFETCH),
                );
                let (mut lines, mut table) = match format {
                    Format::JsonLines => (Some(&mut out), None),
                    _ => (None, Some(EventTable::new(&mut out, format, &declarations)?)),
                };
                counted_events(&raw_events, query.minutes.clone(), |event| {
                    let filled = snapshot
                        .catalog
                        .fill(OwnedRecord::from_full(event).map_err(io::Error::other)?.record());
                    if !query.filter.passes(filled.record().labels()) {
                        return Ok(());
                    }
                    let shown = params.caller.hidden.event(filled.record());
                    lines
                        .iter_mut()
                        .try_for_each(|out| writeln!(out, "{}", format_event(&shown.record().full())))?;
                    table.iter_mut().try_for_each(|table| table.row(&shown.record().full()))
                })?;
                table.map(EventTable::finish).transpose()?;
            } else {
                check_currency::<ApiError>(&question, snapshot)?;
                let rows = Rows::within(&snapshot.counts, &query, max_bytes, &folder)?;
                let mut sheet = Sheet::new(&mut out, format, query_columns(&question).collect())?;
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
    Ok(Reply::download(stream_file(file, share)?, format, epoch, warning.as_slice()))
}

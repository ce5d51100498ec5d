//! Reads an event file, parsing on several threads and delivering in the file's order.

use std::num::NonZeroU64;

use clicktally_dataflow::{DeadLetter, Records, WarningKind, Warnings};

use super::chunks::{Chunk, Chunks};
use super::error::{Fault, Problem, ReadError};
use super::field::Field;
use super::fields::{Context, Fields};
use super::flags::Reading;
use super::layout::{Layout, Slots};
use super::row::{Header, Seen};
use super::source::Source;
use crate::formats::in_order::map_in_order;

/// The number of chunks that may be parsed ahead of the consumer. It covers more than one epoch of the default size.
const CHUNKS_AHEAD: usize = 96;

/// How rows are assigned to epochs by their position. `--epoch-from` overrides the assignment.
#[derive(Debug, Clone, Copy)]
pub struct Epochs {
    /// The number of rows in an epoch, including rows that are rejected or skipped.
    pub rows: NonZeroU64,
    /// The number of rows in the files that were read before this one.
    pub rows_before: u64,
    /// The number of rows at the start of this file that were already read. They are skipped and not counted.
    pub rows_done: u64,
}

impl Epochs {
    /// The assignment that puts every row in epoch 1.
    pub const ONE: Self = Self { rows: NonZeroU64::MAX, rows_before: 0, rows_done: 0 };
}

/// The result of parsing one chunk of a file, or one batch of messages.
#[derive(Debug, Default)]
pub struct Parsed {
    /// The accepted events in input order, as runs that are each paired with their epoch.
    pub events: Vec<(u64, Records)>,
    /// The number of rows, whether accepted, skipped or rejected.
    pub rows: u64,
    /// The number of rows that `--where` skipped.
    pub skipped: u64,
    /// The rows that were rejected, each with its reason.
    pub rejects: Vec<DeadLetter>,
    /// Warnings about suspicious values in the accepted rows.
    pub(crate) warnings: Warnings,
    /// The line number of each event. It is filled only with [`Reading::for_advertisers`].
    pub lines: Vec<u64>,
    /// The events as JSON lines. It is filled only with [`Reading::respelled`].
    pub respelled: Vec<u8>,
    /// Whether a `diff` column has been seen in the file so far. Such a column is ignored in an event file.
    pub has_diff_column: bool,
    /// Whether the last row was rejected, which may mean that the file is truncated.
    pub(crate) ends_in_reject: bool,

    present: Slots,
    columns: Vec<String>,
}

/// Reads `source` to its end, or until `consume` fails, and passes each parsed chunk to `consume` in file order. If
/// `threads` is 0, all work is done on the calling thread. Returns the warnings for the whole file.
pub fn read_events<E: From<ReadError>>(
    source: &Source,
    reading: &Reading,
    epochs: Epochs,
    threads: usize,
    mut consume: impl FnMut(Parsed) -> Result<(), E>,
) -> Result<Warnings, E> {
    let (context, mut chunks) = open(source, reading, false).map_err(|problem| source.error(problem))?;
    let Header { mut columns, mut present, lines_above, .. } = chunks.header.clone().unwrap_or_default();
    let has_diff = |present: Slots| present & 1 << Field::Diff as usize != 0;
    let (mut accepted, mut rejected, mut warnings) = (epochs.rows_done > 0, false, Warnings::default());
    let has_header = chunks.header.is_some();
    let mut deliver = |parsed: Result<Parsed, Problem>| {
        let mut parsed = parsed.map_err(|problem| source.error(problem))?;
        present |= parsed.present;
        warnings.extend(std::mem::take(&mut parsed.warnings).iter());
        parsed.has_diff_column = has_diff(present);
        accepted |= !parsed.events.is_empty();
        rejected |= !parsed.rejects.is_empty();
        if columns.is_empty() {
            columns = std::mem::take(&mut parsed.columns);
        }
        consume(parsed)
    };
    let mut chunks = std::iter::from_fn(|| chunks.next(&context.layout).transpose());
    let parse = |chunk: Result<Chunk<'_>, Problem>| Ok(parse(&chunk?, &context, epochs));
    match threads {
        0 => chunks.try_for_each(|chunk| deliver(parse(chunk)))?,
        _ => map_in_order(chunks, (threads, CHUNKS_AHEAD), parse, deliver)?,
    }
    // A JSON member, or the end of a dotted path, is known to be missing from every row only at the end of the file.
    if !accepted && !columns.is_empty() {
        let (layout, untyped) =
            (&context.layout, if has_header { present } else { present & !(1 << Field::Type as usize) });
        let found = if rejected { untyped } else { layout.reachable(untyped) };
        layout.require_found(found, &columns).map_err(|problem| source.error(problem))?;
    }
    if let Some(slot) = context.layout.content.filter(|slot| present & 1 << slot != 0) {
        warnings.add_many(WarningKind::ContentColumn, context.layout.name(slot), 1, [""; 0]);
    }

    for (flag, column) in context.layout.absent(present).filter(|_| accepted && epochs.rows_done == 0) {
        // This is an error because, with a part of the id missing, different events were treated as duplicates.
        if flag == "id-from" {
            return Err(source
                .error(Problem::Format(format!("no row has {column:?}, which --id-from names")))
                .into());
        }
        warnings.add(WarningKind::AbsentColumn, column, &format!("--{flag}"));
    }
    warnings.add_many(WarningKind::LinesAboveHeader, "", lines_above, [""; 0]);
    warnings.add_many(WarningKind::DiffColumn, "", has_diff(present).into(), [""; 0]);
    Ok(warnings)
}

/// Returns whether a file is a diff file, that is, whether its header or one of its first JSON rows has `diff`.
pub fn is_diff_file(source: &Source, reading: &Reading) -> Result<bool, ReadError> {
    let sniff = || {
        let (context, mut chunks) = open(source, reading, true)?;
        let present = match &chunks.header {
            Some(header) => header.present,
            None => {
                chunks.next(&context.layout)?.map_or(0, |chunk| chunk.parse(&context.layout, |_| {}).present)
            }
        };
        Ok(context.layout.gives(present, Field::Diff))
    };
    match sniff() {
        Err(Problem::MissingColumn { .. }) => Ok(false),
        outcome => outcome.map_err(|problem| source.error(problem)),
    }
}

pub(super) fn open<'a>(
    source: &'a Source,
    reading: &'a Reading,
    is_diff: bool,
) -> Result<(Context<'a>, Chunks<'a>), Problem> {
    let source_id = match reading.id_from_row && !is_diff {
        true => Some(source.hash()?.or_else(|| reading.source_id.clone()).ok_or(Problem::NoSourceId)?),
        false => None,
    };
    let layout = Layout::new(reading, is_diff).with_constants(&source.partition);
    let chunks = Chunks::open(source, &layout)?;
    let is_verbatim = chunks.header.as_ref().is_some_and(|header| header.is_archive);
    Ok((Context::new(layout, is_verbatim, source_id), chunks))
}

pub(super) fn parse(chunk: &Chunk<'_>, context: &Context<'_>, epochs: Epochs) -> Parsed {
    let mut parsed = Parsed {
        rows: (chunk.rows() as u64).saturating_sub(epochs.rows_done.saturating_sub(chunk.rows_before)),
        ..Parsed::default()
    };
    let (mut number, mut scratch) = (chunk.rows_before, String::new());
    let mut capacity = if epochs.rows.get() >= parsed.rows { chunk.rows() * 80 } else { 0 };
    // The epoch that counting rows gives, and the number of its last row.
    let mut counted = (0, 0);
    let keeps_lines = !context.layout.reading.advertisers.is_empty();
    let Seen { present, warnings } = chunk.parse(
        &context.layout,
        #[inline(always)]
        |row| {
            number += 1;
            if number <= epochs.rows_done {
                return;
            }
            let outcome = row.cells.as_ref().map_err(Fault::clone).and_then(|cells| {
                let mut spare = None;
                let Some(fields) = Fields::new(context, cells, row.origin, &mut spare) else {
                    parsed.skipped += 1;
                    return Ok(());
                };
                if number > counted.1 {
                    let epoch = (epochs.rows_before + number - 1) / epochs.rows + 1;
                    counted = (epoch, epoch.saturating_mul(epochs.rows.get()) - epochs.rows_before);
                }
                let epoch = fields.epoch()?.unwrap_or(counted.0);
                let number = number + row.origin.later_headers;
                fields.event(
                    number,
                    &mut scratch,
                    #[inline(always)]
                    |event| {
                        if parsed.events.last().is_none_or(|(last, _)| *last != epoch) {
                            parsed
                                .events
                                .push((epoch, Records::with_capacity(std::mem::take(&mut capacity))));
                        }
                        let (_, records) = parsed.events.last_mut().expect("the epoch has a run");
                        records.push_full(event)
                    },
                )?;
                fields.warn(&mut parsed.warnings);
                if keeps_lines {
                    parsed.lines.push(row.line);
                }
                if context.layout.reading.respells {
                    fields.respell(number, &mut scratch, &mut parsed.respelled)
                } else {
                    Ok(())
                }
            });
            parsed.ends_in_reject = outcome.is_err();
            if let Err(fault) = outcome {
                let spelled = row
                    .cells
                    .ok()
                    .filter(|_| row.text.is_empty())
                    .map(|cells| row_as_text(cells, &context.layout));
                parsed.rejects.push(fault.reject(row.line, spelled.as_deref().unwrap_or(row.text)));
            }
        },
    );
    parsed.warnings.extend(warnings.iter());
    parsed.events.retain(|(_, records)| !records.is_empty());
    let columns = if parsed.events.is_empty() { chunk.columns() } else { Vec::new() };
    Parsed { present, columns, ..parsed }
}

/// Formats a row's cells as JSON, for the dead letter of a row that has no original text, as in Parquet.
fn row_as_text(cells: &[&str], layout: &Layout<'_>) -> String {
    let given = cells.iter().enumerate().filter(|(_, cell)| !cell.is_empty());
    given.map(|(slot, cell)| (layout.name(slot), *cell)).collect::<serde_json::Value>().to_string()
}

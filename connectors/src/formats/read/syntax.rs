//! Splits the rows of a text chunk into cells, whatever their format.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use clicktally_dataflow::Rejection;

use super::error::Fault;
use super::json_rows::JsonRows;
use super::json_scan::Scanner;
use super::layout::{Layout, Slots, clean};
use super::logs::Log;
use super::marks::{Marks, RowMarks};
use super::row::{MAX_ROW_BYTES, Origin, Row, check_utf8};
use super::wrappers::Outer;
use super::{csv, json};

/// A text format, with the state needed to find where its rows end.
#[derive(Clone)]
pub(super) enum Syntax {
    Csv(Arc<csv::Dialect>),
    Json(JsonRows),
    Log(Arc<Log>),
}

/// Some rows of text.
pub(super) struct TextRows<'a> {
    pub(super) bytes: Cow<'a, [u8]>,
    /// Each row's line number and byte range. The range of an oversized row may cover only its start.
    pub(super) rows: Vec<(u64, Range<usize>)>,
    /// The first part starts at row 0. Each later header, and each value under `--rows`, starts another part.
    pub(super) parts: Vec<Part>,
    /// Whether a U+FFFD may have come from decoding another encoding, and so counts as text that is not valid.
    pub(super) is_transcoded: bool,
}

/// A run of rows in a chunk that share one syntax, from `first_row` up to the next part.
pub(super) struct Part {
    pub(super) first_row: usize,
    pub(super) syntax: Syntax,
    pub(super) later_headers: u64,
    pub(super) outer: Option<Outer>,
}

impl Part {
    pub(super) fn new(first_row: usize, syntax: &Syntax, later_headers: u64) -> Self {
        Self { first_row, syntax: syntax.clone(), later_headers, outer: None }
    }
}

impl TextRows<'_> {
    /// Returns each part with its rows.
    pub(super) fn parts(&self) -> impl Iterator<Item = (&Part, &[(u64, Range<usize>)])> {
        let ends = self.parts.iter().skip(1).map(|part| part.first_row).chain([self.rows.len()]);
        self.parts.iter().zip(ends).map(|(part, end)| (part, &self.rows[part.first_row..end]))
    }

    /// Passes each row to `visit`, and returns the slots for which the rows had columns.
    #[inline]
    pub(super) fn parse(&self, layout: &Layout<'_>, mut visit: impl FnMut(Row<'_>)) -> Slots {
        let bytes = &self.bytes[..self.rows.last().map_or(0, |(_, text)| text.end)];
        // One search finds both NUL and 0xef, the first byte of U+FFFD.
        let is_unusual = memchr::memchr2(0, 0xef, bytes).is_some();
        let valid = simdutf8::basic::from_utf8(bytes).ok().filter(|_| !(self.is_transcoded && is_unusual));
        let (mut cells, mut scanner, mut present) = (vec![""; layout.slots()], Scanner::default(), 0);
        let mut marks = None::<Marks>;
        for (Part { syntax, later_headers, outer, .. }, rows) in self.parts() {
            let special = if let Syntax::Csv(dialect) = syntax { dialect.delimiter } else { b'\\' };
            marks.take_if(|marks| marks.special != special);
            let marks = &*marks.get_or_insert_with(|| Marks::new(bytes, special, layout.reading.is_portable));
            cells.fill("");
            let mut origin = Origin {
                later_headers: *later_headers,
                may_have_replacement: is_unusual,
                may_have_nul: is_unusual,
                ..Origin::default()
            };
            match syntax {
                Syntax::Csv(dialect) => (origin.mark, present) = (dialect.mark, present | dialect.present),
                Syntax::Log(log) => present |= log.present,
                Syntax::Json(_) => present |= outer.as_ref().map_or(0, |outer| outer.present),
            }
            for (line, range) in rows {
                let (line, is_large) = (*line, range.len() > MAX_ROW_BYTES);
                let text = valid.map_or_else(|| self.valid_text(range), |valid| valid.get(range.clone()));
                let is_split = text.filter(|_| !is_large).is_some_and(|text| {
                    syntax.split_fast(text, marks.of_row(range.start), layout, &mut scanner, &mut cells)
                });
                if let Some(text) =
                    text.filter(|_| is_split && scanner.unescaped.is_empty() && outer.is_none())
                {
                    // Only this call is inlined.
                    visit(Row { line, text, cells: Ok(&cells), origin });
                    continue;
                }
                let visit: &mut dyn FnMut(Row<'_>) = &mut visit;
                let mut visit = |row: Row<'_>| match outer {
                    Some(outer) => with_outer(row, outer, layout, visit),
                    None => visit(row),
                };
                if is_large {
                    let is_bare_json = matches!(syntax, Syntax::Json(_)) && outer.is_none();
                    let cure = if is_bare_json {
                        "; if it wraps a list of rows, name the list with --rows"
                    } else {
                        ""
                    };
                    let cells = Err(Fault::new(
                        Rejection::TooLarge,
                        format!("the row is over the limit of 1 MiB{cure}"),
                    ));
                    visit(Row {
                        line,
                        text: &String::from_utf8_lossy(&bytes[range.clone()][..MAX_ROW_BYTES]),
                        cells,
                        origin,
                    });
                } else if let Some(text) = text {
                    let mut visit = |cells: Result<&[&str], Fault>| {
                        visit(Row { line, text, cells, origin: origin.unescaped() })
                    };
                    if is_split {
                        let mut cells = cells.clone();
                        scanner.unescaped.iter().for_each(|(slot, cell)| cells[*slot] = clean(cell));
                        visit(Ok(&cells));
                    } else {
                        syntax.split(text, layout, &mut present, visit);
                    }
                } else {
                    // Invalid UTF-8 rejects the row only if it is in a cell whose text matters.
                    let text = &*String::from_utf8_lossy(&bytes[range.clone()]);
                    let origin = Origin { is_lossy: true, ..origin.unescaped() };
                    syntax.split(text, layout, &mut present, |cells| {
                        visit(Row {
                            line,
                            text,
                            cells: cells.and_then(|cells| check_utf8(cells, layout)),
                            origin,
                        });
                    });
                }
            }
        }
        present | scanner.present
    }

    /// Returns the text of one row, unless it has bytes that could not be decoded.
    fn valid_text(&self, range: &Range<usize>) -> Option<&str> {
        let text = simdutf8::basic::from_utf8(&self.bytes[range.clone()]).ok()?;
        (!(self.is_transcoded && text.contains(char::REPLACEMENT_CHARACTER))).then_some(text)
    }
}

/// Adds the cells of a row's wrapper to the row, and passes it to `visit`.
#[cold]
fn with_outer(row: Row<'_>, outer: &Outer, layout: &Layout<'_>, visit: &mut dyn FnMut(Row<'_>)) {
    let mut cells = match (&outer.fault, &row.cells) {
        (None, Ok(cells)) => cells.to_vec(),
        (None, Err(_)) => return visit(row),
        (Some(_), _) => vec![""; layout.slots()],
    };
    outer.cells.iter().for_each(|(slot, value)| cells[*slot] = value);
    // A value without rows is no fault if a condition on its own members skips it.
    let mut conditions = layout.reading.conditions.iter().zip(&layout.conditions);
    let is_skipped = conditions.any(|(it, &slot)| {
        it.column.starts_with('^') && outer.present != 0 && (cells[slot] == clean(&it.value)) != it.equal
    });
    let cells = outer.fault.clone().filter(|_| !is_skipped).map_or(Ok(&cells[..]), Err);
    visit(Row {
        cells,
        origin: Origin { may_have_nul: true, may_have_replacement: true, ..row.origin },
        ..row
    });
}

impl Syntax {
    /// Fills `cells` from a row with the format's fast path, and returns whether that could read the row.
    #[inline]
    fn split_fast<'t>(
        &self,
        text: &'t str,
        marks: RowMarks<'_>,
        layout: &Layout<'_>,
        scanner: &mut Scanner,
        cells: &mut [&'t str],
    ) -> bool {
        match self {
            Self::Csv(dialect) => dialect.plain(text, marks, cells),
            Self::Json(_) => scanner.scan(text, marks, layout, cells).is_some(),
            Self::Log(log) => log.plain(text, cells),
        }
    }

    /// Splits any row with the format's full parser, and passes its cells to `visit`.
    fn split(
        &self,
        text: &str,
        layout: &Layout<'_>,
        present: &mut Slots,
        visit: impl FnOnce(Result<&[&str], Fault>),
    ) {
        let unescaped = match self {
            Self::Csv(dialect) => dialect.full(text, layout),
            Self::Json(_) => json::full(text, layout, present),
            Self::Log(log) => log.cells(text, layout),
        };
        match unescaped {
            Ok(cells) => visit(Ok(&cells.iter().map(|cell| clean(cell)).collect::<Vec<_>>())),
            Err(fault) => visit(Err(fault)),
        }
    }
}

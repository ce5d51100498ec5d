//! The rows that the readers of each format produce, the limits on them, and helpers for cutting text into rows.

use std::ops::Range;

use clicktally_dataflow::{Rejection, Warnings};

use super::error::Fault;
use super::layout::{Layout, Slots};
use super::numbers::Mark;

/// The maximum size of one row.
pub(super) const MAX_ROW_BYTES: usize = 1 << 20;

/// The maximum size of a field that is stored in an event.
pub(super) const MAX_FIELD_BYTES: usize = 1024;

/// The maximum nesting depth of a JSON row.
pub(super) const MAX_DEPTH: usize = 64;

/// One row of input, with its cells arranged by the slots of the [`Layout`].
pub(super) struct Row<'a> {
    pub(super) line: u64,
    /// The row's original text. It is empty for Parquet.
    pub(super) text: &'a str,
    pub(super) cells: Result<&'a [&'a str], Fault>,
    pub(super) origin: Origin,
}

/// Facts about a row that come from the file and the chunk around it.
#[derive(Clone, Copy, Default)]
pub(super) struct Origin {
    pub(super) mark: Mark,
    /// The number of headers before this row, not counting the first, in concatenated CSV files. Each uses up a row
    /// number, so that `--id-from row` gives the same ids as releases that reject such headers as rows.
    pub(super) later_headers: u64,
    /// Whether a cell may hold U+FFFD, and whether one may hold NUL. Most rows need no search for either.
    pub(super) may_have_replacement: bool,
    pub(super) may_have_nul: bool,
    /// Whether bytes that could not be decoded were replaced with U+FFFD.
    pub(super) is_lossy: bool,
    /// The number of rows before this one in its Kafka message.
    pub(super) index_in_message: u64,
}

impl Origin {
    /// Returns the origin of a row whose escapes were decoded. An escape can give any character, even one that the search
    /// of the raw bytes did not find.
    pub(super) fn unescaped(self) -> Self {
        Self { may_have_replacement: true, may_have_nul: true, ..self }
    }
}

/// What parsing a chunk found, apart from its rows.
#[derive(Default)]
pub(super) struct Seen {
    /// The slots for which a JSON row or a header in the chunk had a column, or a dotted path found a value.
    pub(super) present: Slots,
    pub(super) warnings: Warnings,
}

/// The result of trying to cut one row from the start of a buffer.
pub(super) enum Cut {
    /// A row at `text`. It consumes `taken` bytes, which span `lines` line ends.
    Row { text: Range<usize>, taken: usize, lines: u64 },
    /// Bytes to skip that hold no row, such as a blank line.
    Gap { taken: usize, lines: u64 },
    /// More bytes are needed to find where the row ends.
    More,
}

/// What a CSV header or a Parquet schema says about a file.
#[derive(Clone, Default)]
pub(super) struct Header {
    pub(super) columns: Vec<String>,
    pub(super) present: Slots,
    pub(super) lines_above: u64,
    /// Whether the file comes from a server's archive.
    pub(super) is_archive: bool,
}

/// Fails if a cell whose text matters holds U+FFFD. Call it only for a row that may have had invalid bytes replaced.
pub(super) fn check_utf8<'a>(cells: &'a [&'a str], layout: &Layout<'_>) -> Result<&'a [&'a str], Fault> {
    let mut damaged = (0..cells.len()).filter(|&slot| cells[slot].contains(char::REPLACEMENT_CHARACTER));
    match damaged.find(|&slot| !layout.takes_any_text(slot)) {
        Some(slot) => Err(Fault::value(
            Rejection::Malformed,
            layout.name(slot),
            cells[slot],
            layout.reading.undecodable(),
        )),
        None => Ok(cells),
    }
}

pub(super) fn count_lines(bytes: &[u8], line_end: u8) -> u64 {
    memchr::memchr_iter(line_end, bytes).count() as u64
}

/// Cuts the line whose line end is at `end`, if one was found. A blank line is a gap. `ended` says that no more input
/// follows, and `is_blank` selects the bytes besides whitespace that count as blank.
#[inline]
pub(super) fn cut_line(bytes: &[u8], end: Option<usize>, ended: bool, is_blank: impl Fn(u8) -> bool) -> Cut {
    let (length, taken) = match end {
        Some(end) => (end, end + 1),
        None if ended => (bytes.len(), bytes.len()),
        None => return Cut::More,
    };
    // 0x1a is the end-of-file marker of DOS.
    match bytes[..length].iter().all(|&byte| byte.is_ascii_whitespace() || byte == 0x1a || is_blank(byte)) {
        true => Cut::Gap { taken, lines: 1 },
        false => Cut::Row { text: 0..length - usize::from(bytes[length - 1] == b'\r'), taken, lines: 1 },
    }
}

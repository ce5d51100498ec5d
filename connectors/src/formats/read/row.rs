//! The rows that the readers of each format produce, the limits on them, and helpers for cutting text into rows.

use std::ops::Range;

use clicktally_dataflow::{Rejection, Warnings};

use super::error::Fault;
use super::layout::{Layout, Slots};
use super::numbers::Mark;

/// The most bytes in one row.
pub(super) const MAX_ROW_BYTES: usize = 1 << 20;

/// The most bytes in a field that is kept.
pub(super) const MAX_FIELD_BYTES: usize = 1024;

/// How deep a JSON row may nest.
pub(super) const MAX_DEPTH: usize = 64;

/// One row, in slots.
pub(super) struct Row<'a> {
    pub(super) line: u64,
    /// The row as it was written; empty in Parquet.
    pub(super) text: &'a str,
    pub(super) cells: Result<&'a [&'a str], Fault>,
    pub(super) origin: Origin,
}

/// What is known of a row from the text around it.
#[derive(Clone, Copy, Default)]
pub(super) struct Origin {
    pub(super) mark: Mark,
    /// How many headers after the first come before the row. They take a row's number, as they did when they were
    /// rejected as rows, so that `--id-from row` gives a file the ids that it always had.
    pub(super) later_headers: u64,
    /// Whether a cell may hold U+FFFD, and whether one may hold NUL. Most rows need no search for either.
    pub(super) may_have_replacement: bool,
    pub(super) may_have_nul: bool,
}

/// What a chunk showed beside its rows.
#[derive(Default)]
pub(super) struct Seen {
    /// The slots that JSON rows and later headers had.
    pub(super) present: Slots,
    pub(super) warnings: Warnings,
}

/// What lies at the start of some bytes.
pub(super) enum Cut {
    /// A row, within the `taken` bytes, which hold so many line ends.
    Row { text: Range<usize>, taken: usize, lines: u64 },
    /// No row.
    Gap { taken: usize, lines: u64 },
    /// More bytes are needed to tell.
    More,
}

#[derive(Clone, Default)]
pub(super) struct Header {
    pub(super) columns: Vec<String>,
    pub(super) present: Slots,
    pub(super) lines_above: u64,
    /// Whether the file is one of a server's archive.
    pub(super) is_archive: bool,
}

pub(super) fn check_utf8<'a>(cells: &'a [&'a str], layout: &Layout<'_>) -> Result<&'a [&'a str], Fault> {
    let mut damaged = (0..cells.len()).filter(|&slot| cells[slot].contains(char::REPLACEMENT_CHARACTER));
    match damaged.find(|&slot| !layout.takes_any_text(slot)) {
        Some(slot) => Err(Fault::value(
            Rejection::Malformed,
            layout.name(slot),
            cells[slot],
            "is not UTF-8; save the file as UTF-8",
        )),
        None => Ok(cells),
    }
}

pub(super) fn count_lines(bytes: &[u8], line_end: u8) -> u64 {
    memchr::memchr_iter(line_end, bytes).count() as u64
}

/// Cuts one line, which is no row if all of it is blank.
#[inline]
pub(super) fn cut_line(bytes: &[u8], end: Option<usize>, ended: bool, is_blank: impl Fn(u8) -> bool) -> Cut {
    let (length, taken) = match end {
        Some(end) => (end, end + 1),
        None if ended => (bytes.len(), bytes.len()),
        None => return Cut::More,
    };
    // 0x1a ends a file from DOS.
    match bytes[..length].iter().all(|&byte| byte.is_ascii_whitespace() || byte == 0x1a || is_blank(byte)) {
        true => Cut::Gap { taken, lines: 1 },
        false => Cut::Row { text: 0..length - usize::from(bytes[length - 1] == b'\r'), taken, lines: 1 },
    }
}

//! Finds where one CSV file ends and the next begins, in files that were concatenated, as by `cat`.
//!
//! The next file may order its columns differently, and reading it with the first header would mix up their values. So
//! every row is tested for being a header, with a check that rules out nearly all rows in their first bytes.

use super::csv::{DELIMITERS, Dialect};
use super::error::Problem;
use super::layout::Layout;

pub(super) const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// The number of digits in one cell that marks it as data and not a column name. A time in any format has more.
const DATA_DIGITS: u32 = 5;

/// Where a new file starts in a line.
pub(super) enum Joint {
    /// The whole line is the new file's header.
    Header,
    /// The new file starts at this offset in the line, because the previous file has no final line end.
    Inside(usize),
}

/// Returns where a new file starts in `line`, if one does.
#[inline]
pub(super) fn find(dialect: &Dialect, line: &[u8], layout: &Layout<'_>) -> Option<Joint> {
    if let Some(end) = marked_end(dialect, line).or_else(|| unmarked_end(dialect, line, layout)) {
        return Some(Joint::Inside(end));
    }
    let is_header = !dialect.columns.is_empty()
        && !has_data(dialect, line, layout.is_diff)
        && names_columns(dialect, line, layout);
    is_header.then_some(Joint::Header)
}

/// Reads the header that takes the first `length` bytes of `rest`, which starts at line `line` of the joined file.
pub(super) fn read_header(
    before: &Dialect,
    rest: &[u8],
    length: usize,
    line: u64,
    layout: &Layout<'_>,
) -> Result<Dialect, Problem> {
    let header = Dialect::sniff(&rest[..length], true, before.line_end, layout);
    let (mut dialect, ..) = header.map_err(|problem| Problem::Joined { line, problem: problem.into() })?;
    // Only the new file's own rows say what its decimal mark is, so look no further than the next header.
    let lines = rest[length..].split(|&byte| byte == before.line_end);
    let rows =
        lines.take_while(|row| find(&dialect, row, layout).is_none()).map(|row| row.len() + 1).sum::<usize>();
    dialect.detect_mark(&rest[..rest.len().min(length + rows)]);
    Ok(dialect)
}

/// Returns whether the line looks like data and not a header: some cell has at least [`DATA_DIGITS`] digits. The rows
/// of a diff file need no time, so there a cell of -1, 0 or 1 counts too.
#[inline]
fn has_data(dialect: &Dialect, line: &[u8], is_diff: bool) -> bool {
    let is_diff_value = |cell: &[u8]| matches!(cell.trim_ascii(), b"-1" | b"1" | b"0");
    let mut digits = 0;
    let has_number = line.iter().any(|byte| {
        digits = if may_delimit(dialect, *byte) { 0 } else { digits + u32::from(byte.is_ascii_digit()) };
        digits == DATA_DIGITS
    });
    has_number || (is_diff && line.split(|byte| may_delimit(dialect, *byte)).any(is_diff_value))
}

/// Returns whether the line names at least two different wanted columns, or repeats the current header exactly. The
/// second test finds the header of a file that has only one column.
fn names_columns(dialect: &Dialect, line: &[u8], layout: &Layout<'_>) -> bool {
    let line = String::from_utf8_lossy(line);
    let names = line
        .split(|c| u8::try_from(c).is_ok_and(|byte| may_delimit(dialect, byte)))
        .map(|cell| cell.trim().trim_matches('"'));
    let slots = names.filter_map(|name| layout.slot(name)).fold(0, |slots, slot| slots | 1u128 << slot);
    (slots & !layout.optional).count_ones() >= 2
        || line.split(char::from(dialect.delimiter)).eq(&dialect.columns)
}

/// Returns the offset of a byte-order mark that follows a whole row, and that has more than one cell after it.
#[inline]
fn marked_end(dialect: &Dialect, line: &[u8]) -> Option<usize> {
    let mut starts = memchr::memchr_iter(BYTE_ORDER_MARK[0], line);
    starts.find(|&at| {
        let (row, rest) = line.split_at(at);
        rest.starts_with(BYTE_ORDER_MARK)
            && at > 0
            && dialect.count_cells(row).is_some_and(|cells| cells >= dialect.width)
            && rest.iter().any(|byte| may_delimit(dialect, *byte))
    })
}

/// Returns the offset of a header that directly follows the last cell of a row, and has the same columns in any order.
#[inline]
fn unmarked_end(dialect: &Dialect, line: &[u8], layout: &Layout<'_>) -> Option<usize> {
    let start = line
        .len()
        .checked_sub(dialect.header_bytes)
        .filter(|&start| start > 0 && dialect.columns.len() > 1)?;
    let (row, rest) = line.split_at(start);
    let is_header = !has_data(dialect, rest, layout.is_diff)
        && rest.iter().filter(|&&byte| byte == dialect.delimiter).count() + 1 == dialect.columns.len()
        && dialect.count_cells(row) == Some(dialect.columns.len())
        && names_columns(dialect, rest, layout);
    is_header.then_some(start)
}

/// Returns whether a byte could separate the cells of the next file.
#[inline]
fn may_delimit(dialect: &Dialect, byte: u8) -> bool {
    byte == dialect.delimiter || DELIMITERS.contains(&byte)
}

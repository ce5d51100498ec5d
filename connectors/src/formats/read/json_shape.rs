//! The shape of a JSON row: all of its text except the values.
//!
//! A program that writes a log gives nearly every row the same shape. A row that matches the shape of a valid row is
//! valid if its values are, and has them in the same columns, so its keys need not be looked up.

use std::ops::Range;

use super::json_tokens::{Literal, scalar_end, string_end, value_end};
use super::layout::{Slots, clean};
use super::marks::RowMarks;

/// A value that the scanner has found in a row.
pub(super) struct Value {
    pub(super) range: Range<usize>,
    pub(super) slot: Option<usize>,
    /// The number of objects that it lies in.
    pub(super) depth: usize,
}

pub(super) struct Shape {
    members: Vec<Member>,
    /// The text after the last value.
    end: Literal,
    /// The slots that a row of this shape fills.
    pub(super) slots: Slots,
}

struct Member {
    /// The text between the previous value and this one.
    before: Literal,
    slot: Option<usize>,
    /// For a list or an object, its opening bracket and its depth.
    nested: Option<(u8, usize)>,
}

impl Shape {
    /// Returns the shape of a row, given all of its values in order.
    pub(super) fn of(row: &[u8], values: &[Value], slots: Slots) -> Self {
        let mut at = 0;
        let member = |Value { range, slot, depth }: &Value| Member {
            before: Literal::new(&row[std::mem::replace(&mut at, range.end)..range.start]),
            slot: *slot,
            nested: matches!(row[range.start], b'{' | b'[').then_some((row[range.start], *depth)),
        };
        Self { members: values.iter().map(member).collect(), end: Literal::new(&row[at..]), slots }
    }

    /// Stores the wanted values of a row in `cells`. Returns `None` if the row has another shape, an invalid value, or an
    /// escape in a wanted value; some of [`Self::slots`] may have been filled by then.
    #[inline(always)]
    pub(super) fn split<'t>(&self, text: &'t str, marks: RowMarks<'_>, cells: &mut [&'t str]) -> Option<()> {
        let (bytes, mut at) = (text.as_bytes(), 0);
        for Member { before, slot, nested } in &self.members {
            let start = before.starts(bytes.get(at..)?).then(|| at + before.len())?;
            let value = match (*bytes.get(start)?, *nested) {
                (b'"', None) => {
                    let end = marks.next(start + 1);
                    at = match *bytes.get(end)? {
                        b'"' => end + 1,
                        _ => slot.is_none().then(|| string_end(bytes, end, marks))??,
                    };
                    start + 1..at - 1
                }
                (_, None) => {
                    at = scalar_end(bytes, start)?;
                    start..at
                }
                (first, Some((bracket, depth))) => {
                    at = (first == bracket).then(|| value_end(bytes, start, marks, depth))??;
                    start..at
                }
            };
            if let Some(slot) = *slot {
                cells[slot] = clean(text.get(value)?);
            }
        }
        (at + self.end.len() == bytes.len() && self.end.starts(&bytes[at..])).then_some(())
    }
}

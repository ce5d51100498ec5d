//! Parses batches of Kafka messages, each of which holds one JSON event.

use std::ops::Range;

use clicktally_dataflow::{Records, Rejection};

use super::chunks::Chunk;
use super::error::Fault;
use super::events::Parsed;
use super::field::Field;
use super::fields::{Context, Fields};
use super::flags::Reading;
use super::layout::Layout;

/// The values of some messages of one partition, in the order of their offsets.
#[derive(Default)]
pub(crate) struct Messages {
    bytes: Vec<u8>,
    /// Each message's offset and the range of its value in `bytes`. A tombstone has an empty range.
    values: Vec<(u64, Range<usize>)>,
}

impl Messages {
    #[inline]
    pub(crate) fn push(&mut self, offset: i64, value: Option<&[u8]>) {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(value.unwrap_or_default());
        self.values.push((offset.cast_unsigned(), start..self.bytes.len()));
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    /// Returns the offset that follows the last message, or 0 if there are no messages.
    pub(crate) fn next_offset(&self) -> i64 {
        self.values.last().map_or(0, |(offset, _)| offset.cast_signed() + 1)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (i64, &[u8])> {
        self.values.iter().map(|(offset, range)| (offset.cast_signed(), &self.bytes[range.clone()]))
    }

    /// Returns the value of the message at `offset`, or an empty slice if there is no such message.
    pub(crate) fn get(&self, offset: u64) -> &[u8] {
        let index = self.values.binary_search_by_key(&offset, |(offset, _)| *offset);
        index.map_or(&[], |index| &self.bytes[self.values[index].1.clone()])
    }
}

/// Parses each message as one event. A rejected message has its offset in place of a line number. `source_id` is called
/// only under `--id-from row`, to name the source of the messages.
pub(crate) fn read_messages(
    messages: &Messages,
    reading: &Reading,
    source_id: impl FnOnce() -> String,
) -> Parsed {
    let context = Context::new(Layout::new(reading, false), false, reading.id_from_row.then(source_id));
    let (mut parsed, mut scratch) = (Parsed::default(), String::new());
    let mut records = Records::with_capacity(messages.values.len() * 80);
    Chunk::parse_json(&messages.bytes, &messages.values, &context.layout, |row| {
        let outcome = row.cells.clone().and_then(|cells| match Fields::new(&context, cells, row.origin) {
            // Reject corrections: a void that was mistaken for an event would be counted permanently.
            Some(fields) if !fields[Field::Diff].is_empty() => Err(Fault::new(
                Rejection::BadField,
                "it has a diff field; send corrections to their own topic",
            )),
            Some(fields) => fields
                .event(row.line, &mut scratch, |event| records.push(event))
                .map(|()| fields.warn(&mut parsed.warnings)),
            None => {
                parsed.skipped += 1;
                Ok(())
            }
        });
        let tombstone = || Fault::new(Rejection::Malformed, "it has no value, as a tombstone has none");
        let fault = outcome.err().map(|fault| if row.text.is_empty() { tombstone() } else { fault });
        parsed.rejects.extend(fault.map(|fault| fault.reject(row.line, row.text)));
    });
    parsed.events.push((1, records));
    parsed
}

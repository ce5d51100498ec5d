//! Parses batches of Kafka messages. Most hold one JSON object, and any other is read like a small file.

use std::ops::Range;

use clicktally_dataflow::{Records, Rejection};

use super::chunks::{Chunk, Chunks};
use super::error::{Fault, Problem};
use super::events::Parsed;
use super::field::Field;
use super::fields::{Context, Fields};
use super::flags::Reading;
use super::layout::Layout;
use super::row::{Origin, Row};
use super::source::Source;

/// The most that one message may unpack to.
const MAX_UNPACKED_BYTES: u64 = 32 << 20;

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

    /// Adds a message whose value `write` appends to the buffer, unless that fails.
    pub(crate) fn push_with<E>(
        &mut self,
        offset: i64,
        write: impl FnOnce(&mut Vec<u8>) -> Result<(), E>,
    ) -> Result<(), E> {
        let start = self.bytes.len();
        write(&mut self.bytes).inspect_err(|_| self.bytes.truncate(start))?;
        self.values.push((offset.cast_unsigned(), start..self.bytes.len()));
        Ok(())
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

/// Parses the events of each message. A rejected row has its message's offset in place of a line number. `source_id` is
/// called only under `--id-from row`, to name the source of the messages.
pub(crate) fn read_messages(
    messages: &Messages,
    reading: &Reading,
    source_id: impl FnOnce() -> String,
) -> Parsed {
    let context = Context::new(Layout::new(reading, false), false, reading.id_from_row.then(source_id));
    let layout = &context.layout;
    let records = Records::with_capacity(messages.values.len() * 80);
    let mut reader = Reader { context: &context, parsed: Parsed::default(), records, scratch: String::new() };
    let is_plain = reading.rows.is_none() && reading.encoding.is_none() && layout.content.is_none();
    let (objects, others): (Vec<_>, Vec<_>) = messages
        .values
        .iter()
        .cloned()
        .partition(|(_, range)| is_plain && is_one_object(&messages.bytes[range.clone()]));
    Chunk::of_json(&messages.bytes, objects).parse(layout, |row| reader.take(row));
    for (offset, range) in others {
        reader.take_file(offset, &messages.bytes[range]);
    }
    let Reader { mut parsed, records, .. } = reader;
    parsed.rejects.sort_by_key(|letter| letter.line);
    parsed.events.push((1, records));
    parsed
}

/// Returns whether a message can only be a single JSON object, if it is valid at all.
#[inline]
fn is_one_object(value: &[u8]) -> bool {
    let mut ends = memchr::memchr2_iter(b'}', b'\n', value);
    value.first() == Some(&b'{') && !ends.any(|at| value[at + 1..].trim_ascii_start().starts_with(b"{"))
}

struct Reader<'a> {
    context: &'a Context<'a>,
    parsed: Parsed,
    records: Records,
    scratch: String,
}

impl Reader<'_> {
    #[inline]
    fn take(&mut self, row: Row<'_>) {
        let outcome =
            row.cells.and_then(|cells| match Fields::new(self.context, cells, row.origin, &mut None) {
                // Reject corrections: a void that was mistaken for an event would be counted permanently.
                Some(fields) if !fields[Field::Diff].is_empty() => Err(Fault::new(
                    Rejection::BadField,
                    "it has a diff field; send corrections to their own topic",
                )),
                Some(fields) => fields
                    .event(row.line, &mut self.scratch, |event| self.records.push(event))
                    .map(|()| fields.warn(&mut self.parsed.warnings)),
                None => {
                    self.parsed.skipped += 1;
                    Ok(())
                }
            });
        self.parsed.rejects.extend(outcome.err().map(|fault| fault.reject(row.line, row.text)));
    }

    /// Reads a message like a file, which may hold any number of rows.
    fn take_file(&mut self, offset: u64, value: &[u8]) {
        let layout = &self.context.layout;
        let (source, mut rows) =
            (Source::memory("the message", value.to_vec().into(), MAX_UNPACKED_BYTES), 0);
        let mut read = || {
            let mut chunks = Chunks::open(&source, layout)?;
            while let Some(chunk) = chunks.next(layout)? {
                chunk.parse(layout, |row| {
                    self.take(Row {
                        line: offset,
                        origin: Origin { index_in_message: rows, ..row.origin },
                        ..row
                    });
                    rows += 1;
                });
            }
            Ok(())
        };
        let message = match (value, read()) {
            // Change-data capture follows each delete with a tombstone, which a `--where` skips along with the delete.
            ([], _) if layout.keeps(&vec![""; layout.slots()]) => {
                "it has no value, as a tombstone has none".into()
            }
            (_, Ok(())) => return self.parsed.skipped += u64::from(rows == 0),
            ([0, _, _, _, _, ..], Err(_)) => {
                "it starts like a message for a schema registry; name the registry with --schema-registry"
                    .into()
            }
            (_, Err(Problem::MissingColumn { wanted, .. })) => {
                format!("not a JSON object, and as a table or a log it has {wanted}")
            }
            (_, Err(Problem::Damaged(cause))) => format!("the message is cut short or damaged: {cause}"),
            (_, Err(problem)) => problem.to_string(),
        };
        self.parsed
            .rejects
            .push(Fault::new(Rejection::Malformed, message).reject(offset, &String::from_utf8_lossy(value)));
    }
}

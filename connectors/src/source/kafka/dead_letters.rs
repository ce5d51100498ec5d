//! Copies rejected messages to the dead-letter topic, if one is configured.

use clicktally_dataflow::DeadLetter;
use rdkafka::producer::BaseRecord;

use super::session::{Session, Stop};
use crate::formats::Messages;
use crate::kafka::{PATIENCE, Producer};

impl Session<'_> {
    /// Writes the rejected messages of partition `number` to the dead-letter topic, and waits until they are durable.
    ///
    /// Call this before logging their offsets, so that a crash can duplicate a dead letter but never lose one.
    pub(super) fn copy_rejects(
        &mut self,
        number: i32,
        messages: &Messages,
        rejects: &[DeadLetter],
    ) -> Result<(), Stop> {
        let topic = &self.source.topic;
        let Some(to) = topic.dead_letters.as_ref().filter(|_| !rejects.is_empty()) else { return Ok(()) };
        let producer = match &mut self.dead_letters {
            Some(producer) => producer,
            none => none.insert(Producer::connect(&topic.brokers, to, PATIENCE * 6)?),
        };
        // A message with several rejected rows is copied once.
        for letter in rejects.chunk_by(|a, b| a.line == b.line).map(|letters| &letters[0]) {
            let (partition, offset) = (number.to_string(), letter.line.to_string());
            let key = format!("{}/{partition}/{offset}", topic.name);
            // The value is truncated, since one that is too large for an event may also be too large to produce.
            let value = messages.get(letter.line);
            let record = BaseRecord::to(to).key(key.as_bytes()).payload(&value[..value.len().min(512 << 10)]);
            let headers = [
                ("topic", &*topic.name),
                ("partition", &partition),
                ("offset", &offset),
                ("reason", letter.reason.word()),
                ("message", &letter.message),
            ];
            producer.send_record(record, &headers)?;
        }
        Ok(producer.flush()?)
    }
}

//! Copies the messages that are rejected to a topic of their own.

use clicktally_dataflow::DeadLetter;
use rdkafka::producer::BaseRecord;

use super::session::{Session, Stop};
use crate::formats::Messages;
use crate::kafka::{PATIENCE, Producer};

impl Session<'_> {
    /// Before their offsets are logged, so that after a crash one may be there twice, but none is missing.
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
        for letter in rejects {
            let (partition, offset) = (number.to_string(), letter.line.to_string());
            let key = format!("{}/{partition}/{offset}", topic.name);
            // A value that is too large to be an event may be too large to be written.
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

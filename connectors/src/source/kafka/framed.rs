//! Decodes messages in Confluent's framing: a zero byte, the schema's id in four bytes, and the encoded value.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use clicktally_dataflow::{DeadLetter, Rejection};
use clicktally_engine::service::Unavailable;

use super::topic::TopicSource;
use crate::formats::{MessageSchema, Messages};
use crate::kafka::{KafkaProblem, Registry};

/// How long a round waits for schemas that the registry does not know, since a replica may lag behind a producer.
const GRACE: Duration = Duration::from_secs(10);

const RETRY: Duration = Duration::from_secs(1);

/// The schemas of some messages, by id. A schema that the registry does not know is `None`.
type Schemas = BTreeMap<u32, Option<Arc<MessageSchema>>>;

/// Returns a message's schema id and value, or `None` if it is not framed.
fn unframe(message: &[u8]) -> Option<(u32, &[u8])> {
    let (id, value) = message.strip_prefix(&[0])?.split_first_chunk()?;
    Some((u32::from_be_bytes(*id), value))
}

impl TopicSource {
    /// Returns the messages with each framed one as JSON, and the dead letters of those that cannot be decoded. Pauses
    /// the source for as long as the registry fails.
    pub(super) fn decode(
        &self,
        registry: &Registry,
        messages: &Messages,
    ) -> Result<(Messages, Vec<DeadLetter>), Unavailable> {
        let schemas = self.wait_for_schemas(registry, messages)?;
        let decoders: BTreeMap<_, _> =
            schemas.iter().filter_map(|(id, it)| Some((*id, it.as_ref()?.decoder()))).collect();
        let (mut decoded, mut rejects) = (Messages::default(), Vec::new());
        for (offset, message) in messages.iter() {
            let Some((id, value)) = unframe(message) else {
                decoded.push(offset, Some(message));
                continue;
            };
            let outcome = match decoders.get(&id) {
                Some(decode) => decoded
                    .push_with(offset, |out| decode(value, out))
                    .map_err(|cause| format!("it does not fit schema {id}: {cause}")),
                None => {
                    Err(format!("the registry has no schema {id}; check that it is the producer's registry"))
                }
            };
            rejects.extend(outcome.err().map(|cause| DeadLetter {
                line: offset.cast_unsigned(),
                reason: Rejection::Malformed,
                message: cause[..cause.floor_char_boundary(300)].into(),
                row: message[..message.len().min(1024)].escape_ascii().to_string(),
            }));
        }
        Ok((decoded, rejects))
    }

    fn wait_for_schemas(&self, registry: &Registry, messages: &Messages) -> Result<Schemas, Unavailable> {
        let mut schemas: Schemas =
            messages.iter().filter_map(|(_, it)| Some((unframe(it)?.0, None))).collect();
        let (mut unknown_since, mut has_paused) = (None, false);
        loop {
            let mut missing = schemas.iter_mut().filter(|(_, schema)| schema.is_none());
            let fetched =
                missing.try_for_each(|(id, schema)| registry.schema(*id).map(|found| *schema = found));
            let problem = match (fetched, schemas.iter().find(|(_, schema)| schema.is_none())) {
                (Err(problem), _) => {
                    unknown_since = None;
                    problem
                }
                (_, Some((id, _)))
                    if unknown_since.get_or_insert_with(Instant::now).elapsed() < GRACE
                        && !self.has_given_up(&schemas) =>
                {
                    KafkaProblem(format!("the registry does not know schema {id} yet"))
                }
                _ => break,
            };
            if self.service.epochs().has_changed().is_err() {
                return Err(Unavailable::Closed);
            }
            has_paused = true;
            self.update(|status| status.is_paused = true);
            self.report(Some(&problem));
            std::thread::sleep(RETRY);
        }
        if has_paused {
            *self.unknown_schemas.lock() =
                schemas.iter().filter(|it| it.1.is_none()).map(|it| *it.0).collect();
            self.update(|status| status.is_paused = false);
            self.report(None);
        }
        Ok(schemas)
    }

    /// Returns whether an earlier round has already waited in vain for each of the unknown schemas.
    fn has_given_up(&self, schemas: &Schemas) -> bool {
        let unknown = self.unknown_schemas.lock();
        schemas.iter().all(|(id, schema)| schema.is_some() || unknown.contains(id))
    }
}

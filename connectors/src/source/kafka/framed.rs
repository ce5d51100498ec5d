//! Decodes messages in Confluent's framing: a zero byte, the schema's id in four bytes, and the encoded value.

use std::collections::BTreeMap;

use std::time::{Duration, Instant};

use clicktally_dataflow::{DeadLetter, Rejection};
use clicktally_engine::service::Unavailable;

use super::topic::TopicSource;
use crate::formats::Messages;
use crate::kafka::{KafkaProblem, Lookup, Registry};

/// How long a round waits for schemas that the registry does not know, since a replica may lag behind a producer.
const GRACE: Duration = Duration::from_secs(10);

const RETRY: Duration = Duration::from_secs(1);

/// The most schemas that are remembered as given up.
const MAX_GIVEN_UP: usize = 10_000;

/// The schemas of some messages, by id.
type Schemas = BTreeMap<u32, Lookup>;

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
        let usable = schemas.iter().map(|(id, lookup)| match lookup {
            Lookup::Found(schema) => (*id, Ok(schema)),
            Lookup::Unknown => (
                *id,
                Err(format!("the registry has no schema {id}; check that it is the producer's registry")),
            ),
            Lookup::Unusable(cause) => (*id, Err(format!("its schema {id} cannot be used: {cause}"))),
        });
        let usable: BTreeMap<_, _> = usable.collect();
        let (mut decoded, mut rejects) = (Messages::default(), Vec::new());
        for (offset, message) in messages.iter() {
            let Some((id, value)) = unframe(message) else {
                decoded.push(offset, Some(message));
                continue;
            };
            let outcome = usable[&id].as_ref().map_err(String::clone).and_then(|schema| {
                decoded
                    .push_with(offset, |out| schema.decode(value, out))
                    .map_err(|cause| format!("it does not fit schema {id}: {cause}"))
            });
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
            messages.iter().filter_map(|(_, it)| Some((unframe(it)?.0, Lookup::Unknown))).collect();
        let (mut answering_since, mut has_paused) = (Instant::now(), false);
        loop {
            let fetched = schemas
                .iter_mut()
                .try_for_each(|(id, lookup)| registry.schema(*id).map(|found| *lookup = found));
            let mut waits = self.schema_waits.lock();
            if waits.given_up.len() > MAX_GIVEN_UP {
                waits.given_up.clear();
            }
            if fetched.is_ok() && answering_since.elapsed() > GRACE {
                waits
                    .given_up
                    .extend(schemas.iter().filter(|it| matches!(it.1, Lookup::Unknown)).map(|it| *it.0));
            }
            let lacking = schemas
                .iter()
                .find(|(id, it)| !matches!(it, Lookup::Found(_)) && !waits.given_up.contains(id));
            waits.unusable = None;
            let problem = match (fetched, lacking) {
                (Err(problem), _) => {
                    answering_since = Instant::now();
                    problem
                }
                (_, Some((id, Lookup::Unusable(cause)))) => {
                    waits.unusable = Some(*id);
                    let cure =
                        format!("to reject its messages and go on, POST /v1/gaps?source={}", self.name());
                    KafkaProblem(format!("the registry's schema {id} cannot be used: {cause}; {cure}"))
                }
                (_, Some((id, _))) => KafkaProblem(format!("the registry does not know schema {id} yet")),
                (_, None) => break,
            };
            drop(waits);
            if self.service.epochs().has_changed().is_err() {
                return Err(Unavailable::Closed);
            }
            has_paused = true;
            self.update(|status| status.is_paused = true);
            self.report(Some(&problem));
            std::thread::sleep(RETRY);
        }
        if has_paused {
            self.update(|status| status.is_paused = false);
            self.report(None);
        }
        Ok(schemas)
    }

    /// Stops waiting for a schema that cannot be used, so that its messages are rejected. Returns whether there was one.
    pub(super) fn give_up_schema(&self) -> bool {
        let mut waits = self.schema_waits.lock();
        waits.unusable.take().map(|id| waits.given_up.insert(id)).is_some()
    }
}

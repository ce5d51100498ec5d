//! Applies the messages of a corrections topic, each of which is a diff file.

use std::collections::BTreeMap;

use clicktally_dataflow::{DeadLetter, Rejection};
use clicktally_engine::service::{CorrectionRequest, Pending, Refusal, Unavailable};

use super::session::{ROUND_BYTES, Session, Stop};
use crate::formats::{Messages, Source, read_diff};

impl Session<'_> {
    /// Applies each message of partition `number` as a separate correction, logged together with its offset.
    ///
    /// `ids` holds each message's `id` header. A malformed or refused message becomes a dead letter.
    pub(super) fn correct(
        &mut self,
        number: i32,
        messages: &Messages,
        ids: Vec<Option<Vec<u8>>>,
    ) -> Result<(), Stop> {
        let (source, service) = (self.source, &self.source.service);
        for ((offset, value), id) in messages.iter().zip(ids) {
            self.finish_round()?;
            let next = BTreeMap::from([(number, offset + 1)]);
            let diff = read_diff(
                &Source::memory("the message", value.to_vec().into(), ROUND_BYTES as u64 * 4),
                &source.topic.reading,
            );
            let diff = diff.map(|mut diff| (diff.corrections.remove(&0).unwrap_or_default(), diff.warnings));
            let id =
                id.map(|id| String::from_utf8(id).map_err(|_| "id: it is not UTF-8".to_owned())).transpose();
            let id = id.and_then(|id| {
                id.as_deref().map_or(Ok(()), crate::formats::check_correction_id).map(|()| id)
            });
            let (reason, message) = match (diff, id) {
                (Err(error), _) => (Rejection::Malformed, error.problem.to_string()),
                (Ok((correction, _)), _) if correction == Default::default() => {
                    (Rejection::Malformed, "the message has no rows".into())
                }
                (Ok(_), Err(why)) => (Rejection::BadField, why),
                (Ok((correction, warnings)), Ok(id)) => {
                    let mark = Some(self.mark(next.clone(), 0));
                    let request = CorrectionRequest {
                        id,
                        correction,
                        source: source.name(),
                        warnings,
                        mark,
                        ..Default::default()
                    };
                    match service.correct(request).and_then(Pending::wait) {
                        Err(Unavailable::Refused(
                            refusal @ (Refusal::Expired { .. } | Refusal::Deleted { .. }),
                        )) => (Rejection::Expired, refusal.to_string()),
                        Err(Unavailable::Refused(refusal)) => (Rejection::BadField, refusal.to_string()),
                        outcome => {
                            outcome?;
                            continue;
                        }
                    }
                }
            };
            let row = String::from_utf8_lossy(&value[..value.len().min(4096)]).into_owned();
            let (letter, mut batch) =
                (DeadLetter { line: offset as u64, reason, message, row }, self.nothing());
            self.copy_rejects(number, messages, std::slice::from_ref(&letter))?;
            batch.reject(letter);
            self.send(batch, next, 0)?;
        }
        Ok(())
    }
}

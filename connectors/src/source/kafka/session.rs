//! Reads a topic with one consumer until the first failure. Messages are read in batches called rounds, and each round
//! is parsed while the previous one is being logged.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use clicktally_dataflow::Records;
use clicktally_engine::service::{Pending, Unavailable};
use clicktally_engine::{Batch, Mark, Offsets};
use crossbeam_channel::{Receiver, bounded};
use rdkafka::Message;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::message::Headers;

use super::surveys::{list, survey};
use super::topic::{Gap, TopicSource};
use crate::formats::{Messages, read_messages};
use crate::kafka::{
    Context, Edge, KafkaProblem, Probe, Producer, Survey, authenticate, describe, leader_epoch, offsets,
};

/// The most messages in a round. A round also ends at `ROUND_BYTES`, or when no more messages are waiting.
const ROUND_MESSAGES: usize = 25_000;

pub(super) const ROUND_BYTES: usize = 8 << 20;

/// How long a partition may stand still before its end until it is probed for offsets that compaction has emptied.
const STALL: Duration = Duration::from_secs(3);

/// The reason that a session ended.
pub(super) enum Stop {
    Kafka(KafkaProblem),
    Service(Unavailable),
    Gap(Gap),
    /// The consumer has lost its position, although the topic turned out to have no gap.
    Restart,
}

impl From<KafkaProblem> for Stop {
    fn from(problem: KafkaProblem) -> Self {
        Self::Kafka(problem)
    }
}

impl From<Unavailable> for Stop {
    fn from(error: Unavailable) -> Self {
        Self::Service(error)
    }
}

/// The state of one consumer, from its creation to its first failure.
pub(super) struct Session<'a> {
    pub(super) source: &'a TopicSource,
    consumer: &'a BaseConsumer<Context>,
    surveyor: &'a BaseConsumer<Context>,
    pub(super) dead_letters: Option<Producer>,
    topic_id: u128,
    partitions: BTreeMap<i32, Partition>,
    /// The batches of the round that is being logged. The next round is sent only after they are logged, since
    /// otherwise a failure could leave a hole in the offsets.
    pending: Vec<Pending>,
    started: Instant,
}

/// The read progress of one partition, and its messages in the current round.
#[derive(Default)]
struct Partition {
    /// The offset after the last one that was sent to be logged.
    next: i64,
    /// An end offset, and the Unix milliseconds at which it was fetched. Once `next` reaches that offset, the partition
    /// is complete up to that time.
    goal: Option<(i64, i64)>,
    /// The end offset from the latest survey.
    end: i64,
    /// The time up to which the partition counts as completely read, in Unix milliseconds.
    complete_ms: i64,
    /// The offset and the leader epoch of the last message that was read.
    last_read: Option<(i64, i32)>,
    /// Whether it is still open if the log has what earlier sessions read. Reading starts at `last_read` to find out.
    is_unconfirmed: bool,
    /// The `next` at which the partition was last seen to be behind its end, and since when it has been there.
    stalled: Option<(i64, Instant)>,
    /// The messages of the current round, which all have the leader epoch of `last_read`.
    messages: Messages,
    /// The `id` header of each message. Only a corrections topic fills this.
    ids: Vec<Option<Vec<u8>>>,
}

impl Session<'_> {
    /// Consumes the topic from the logged offsets until something fails, and returns the reason.
    pub(super) fn run(source: &TopicSource) -> Stop {
        let brokers = &source.topic.brokers;
        let (consumer, surveyor) = &match (brokers.consumer(), brokers.surveyor()) {
            (Ok(consumer), Ok(surveyor)) => (consumer, surveyor),
            (Err(problem), _) | (_, Err(problem)) => return problem.into(),
        };
        let (surveys, surveyed) = bounded(1);
        std::thread::scope(|scope| {
            let (_going, ended) = bounded::<()>(0);
            scope.spawn(move || survey(source, surveyor, &surveys, &ended));
            let (partitions, pending) = Default::default();
            let mut session = Session {
                source,
                consumer,
                surveyor,
                dead_letters: None,
                topic_id: 0,
                partitions,
                pending,
                started: Instant::now(),
            };
            let Err(stop) = session.read(&surveyed);
            // The next session starts from the logged offsets, so all pending writes must finish first.
            session.pending.drain(..).for_each(|pending| drop(pending.wait()));
            stop
        })
    }

    fn read(
        &mut self,
        surveyed: &Receiver<Result<Survey, KafkaProblem>>,
    ) -> Result<std::convert::Infallible, Stop> {
        loop {
            authenticate(self.consumer.client())?;
            let (count, error) = self.poll()?;
            self.send_round()?;
            if count == 0 {
                self.settle()?;
            }
            match error.as_ref().map(|error| (error, error.rdkafka_error_code())) {
                // These errors name no partition.
                Some((_, Some(RDKafkaErrorCode::AutoOffsetReset | RDKafkaErrorCode::LogTruncation))) => {
                    self.take(Survey::take(self.surveyor, &self.source.topic.name)?)?;
                    self.confirm(&Vec::from_iter(self.partitions.keys().copied()))?;
                    return Err(Stop::Restart);
                }
                // Any other error ends the session. It could be a corrupt batch, which librdkafka would skip.
                Some((error, _)) if !Context::is_passing(error) => {
                    return Err(self.consumer.context().explain(error).into());
                }
                _ => {}
            }
            match surveyed.try_recv() {
                Ok(Ok(survey)) => self.take(survey)?,
                Ok(Err(problem)) => self.source.report(Some(&problem)),
                Err(_) => {}
            }
        }
    }

    /// Buffers one round of messages, stopping at the first error. Returns their number, and the error if any.
    fn poll(&mut self) -> Result<(usize, Option<KafkaError>), Stop> {
        let (mut count, mut bytes, consumer) = (0, 0, self.consumer);
        let mut wait = Duration::from_millis(if self.pending.is_empty() { 100 } else { 2 });
        while count < ROUND_MESSAGES && bytes < ROUND_BYTES {
            let message = match consumer.poll(std::mem::take(&mut wait)) {
                None => break,
                Some(Err(error)) => return Ok((count, Some(error))),
                Some(Ok(message)) => message,
            };
            let (number, offset) = (message.partition(), message.offset());
            let place = leader_epoch(&message).map(|epoch| (offset, epoch));
            let Some(mut partition) = self.partitions.get_mut(&number) else { continue };
            if partition.is_unconfirmed
                || offset < partition.next
                || place.map(|it| it.1) != partition.last_read.map(|it| it.1)
            {
                if !self.admit(number, offset, place)? {
                    continue;
                }
                partition = self.partitions.entry(number).or_default();
            }
            partition.last_read = place;
            partition.messages.push(offset, message.payload());
            if self.source.topic.is_corrections {
                let id =
                    message.headers().and_then(|all| all.iter().find(|header| header.key == "id")?.value);
                partition.ids.push(id.map(<[u8]>::to_vec));
            }
            (count, bytes) = (count + 1, bytes + message.payload_len());
        }
        Ok((count, None))
    }

    /// Returns whether to take a message that is the first of a session or of a leader epoch, or is at an offset that
    /// was already read. Fails if the message shows that the log was truncated.
    #[cold]
    fn admit(&mut self, number: i32, offset: i64, place: Option<(i64, i32)>) -> Result<bool, Stop> {
        self.send_round()?;
        let partition = self.partitions.entry(number).or_default();
        let (is_new, is_last_read) = (offset >= partition.next, place == partition.last_read);
        if !is_last_read && (partition.is_unconfirmed || !is_new) {
            self.confirm(&[number])?;
        }
        self.partitions.entry(number).or_default().is_unconfirmed = false;
        Ok(is_new)
    }

    /// Fails if these partitions no longer have what was read from them, or have lost what comes next.
    fn confirm(&mut self, numbers: &[i32]) -> Result<(), Stop> {
        self.finish_round()?;
        self.source.find_gap(numbers)?.map_or(Ok(()), |gap| Err(Stop::Gap(gap)))
    }

    /// Parses the buffered messages, waits until the previous round is logged, and submits them to the service.
    fn send_round(&mut self) -> Result<(), Stop> {
        let mut round = Vec::new();
        for (&number, partition) in self.partitions.iter_mut().filter(|(_, it)| !it.messages.is_empty()) {
            round.push((number, std::mem::take(&mut partition.messages), std::mem::take(&mut partition.ids)));
        }
        let (topic, service) = (&self.source.topic, &self.source.service);
        // A consumer goes on reading a topic that was recreated, whose messages must not get the old topic's ids.
        if !round.is_empty()
            && topic.reading.makes_ids_from_rows()
            && ![0, describe(self.surveyor, &topic.name)?.0].contains(&self.topic_id)
        {
            self.finish_round()?;
            return Err(Stop::Gap(Gap::Recreated(self.source.logged().next)));
        }
        if topic.is_corrections {
            return round
                .into_iter()
                .try_for_each(|(number, messages, ids)| self.correct(number, &messages, ids));
        }
        let reading = topic.reading.with_horizon(service.state().history.latest().snapshot.horizon);
        let reading = if topic.brokers.registry.is_some() { Cow::Owned(reading.in_utf8()) } else { reading };
        let mut batches = Vec::new();
        for (number, messages, _) in round {
            let decoded =
                topic.brokers.registry.as_ref().map(|it| self.source.decode(it, &messages)).transpose()?;
            let values = decoded.as_ref().map_or(&messages, |(values, _)| values);
            let mut parsed = read_messages(values, &reading, || self.id_prefix(number));
            parsed.rejects.extend(decoded.into_iter().flat_map(|(_, rejects)| rejects));
            self.copy_rejects(number, &messages, &parsed.rejects)?;
            let (mut batch, skipped) = (Batch { source: topic.source(), ..Batch::default() }, parsed.skipped);
            parsed.add_to(&mut batch);
            batches.push((number, messages.next_offset(), skipped, batch));
        }
        if !batches.is_empty() {
            self.finish_round()?;
        }
        for (number, next, skipped, batch) in batches {
            let partition = self.partitions.entry(number).or_default();
            partition.complete_ms = partition.complete_ms.max(typical_time(&batch.events));
            self.send(batch, [(number, next)].into(), skipped)?;
        }
        Ok(())
    }

    /// Returns the start of the ids that `--id-from row` gives to the round's messages of one partition. Their offsets
    /// follow it. Offsets are used again after a truncation, so from then on the leader epoch is a part of the id.
    fn id_prefix(&self, number: i32) -> String {
        let epoch = self.partitions.get(&number).and_then(|it| Some(it.last_read?.1));
        let epoch = epoch.filter(|epoch| {
            self.source.logged().truncated_after.get(&number).is_some_and(|last| epoch > last)
        });
        format!(
            "{}/{:x}/{number}{}",
            self.source.name(),
            self.topic_id,
            epoch.map(|it| format!("/{it}")).unwrap_or_default()
        )
    }

    /// Submits a batch together with the offsets after it, blocking while the service has no room.
    pub(super) fn send(&mut self, batch: Batch, next: BTreeMap<i32, i64>, skipped: u64) -> Result<(), Stop> {
        let (source, mark) = (self.source, self.mark(next, skipped));
        let pending =
            source.service.ingest_patiently(batch, Some(mark), || source.update(|it| it.is_paused = true));
        source.update(|status| status.is_paused = false);
        self.pending.push(pending?);
        Ok(())
    }

    /// Advances the partitions to the offsets in `next`, and returns the mark that records those offsets in the log.
    pub(super) fn mark(&mut self, next: BTreeMap<i32, i64>, skipped: u64) -> Mark {
        next.iter().for_each(|(number, next)| self.partitions.entry(*number).or_default().next = *next);
        // A corrections topic logs its messages one by one, so the round's last message may lie further on.
        let last = |(number, next): (&i32, &i64)| {
            self.partitions[number].last_read.map(|(offset, epoch)| (*number, (offset.min(next - 1), epoch)))
        };
        let last_read = next.iter().filter_map(last).collect();
        Mark::Offsets(
            self.source.name(),
            Offsets { topic_id: self.topic_id, next, skipped, last_read, ..Offsets::default() },
        )
    }

    /// Waits until everything submitted is logged, and only then lets the watermark advance.
    pub(super) fn finish_round(&mut self) -> Result<(), Stop> {
        while let Some(pending) = self.pending.pop() {
            pending.wait()?;
        }
        for partition in self.partitions.values_mut() {
            let reached =
                partition.goal.take_if(|(end, _)| *end <= partition.next && !partition.is_unconfirmed);
            partition.complete_ms = partition.complete_ms.max(reached.map_or(0, |(_, at_ms)| at_ms));
        }
        let Some(complete_ms) = self.partitions.values().map(|it| it.complete_ms).min() else {
            return Ok(());
        };
        let lag_records = self.partitions.values().map(|it| (it.end - it.next).max(0) as u64).sum();
        self.source
            .update(|it| (it.lag_records, it.complete_ms) = (lag_records, it.complete_ms.max(complete_ms)));
        self.source.service.release_watermark(&self.source.name(), complete_ms);
        Ok(())
    }

    /// Finishes the round when no messages are waiting. Also logs the offsets that the consumer passed without yielding
    /// a message, which belong to transaction markers, aborted messages and messages that compaction has removed.
    fn settle(&mut self) -> Result<(), Stop> {
        self.finish_round()?;
        let is_behind = |partition: &Partition| partition.is_unconfirmed || partition.next < partition.end;
        if !self.partitions.values().any(is_behind) {
            return Ok(());
        }
        let mut passed = BTreeMap::new();
        for position in self.check(self.consumer.position())?.elements() {
            let (number, at) = (position.partition(), position.offset().to_raw().unwrap_or(-1));
            let Some(partition) = self.partitions.get_mut(&number).filter(|it| is_behind(it)) else {
                continue;
            };
            let stalled = partition.stalled.filter(|(next, _)| *next == partition.next);
            let has_stalled =
                partition.stalled.insert(stalled.unwrap_or((partition.next, Instant::now()))).1.elapsed()
                    > STALL;
            let (next, topic) = (partition.next, &self.source.topic);
            if !partition.is_unconfirmed && at > next {
                passed.insert(number, at);
            } else if has_stalled && self.source.status().problem.is_none() {
                if partition.is_unconfirmed {
                    self.confirm(&[number])?;
                }
                passed.extend(
                    Probe::new(&topic.brokers, &topic.name, number)?
                        .empty_until(next)?
                        .map(|end| (number, end)),
                );
                let partition = self.partitions.entry(number).or_default();
                (partition.is_unconfirmed, partition.stalled) = (false, None);
            }
        }
        if passed.is_empty() { Ok(()) } else { self.send(self.nothing(), passed, 0) }
    }

    /// Applies a survey: detects a recreated topic, assigns any new partitions, and records the end offsets.
    fn take(&mut self, Survey { at_ms, topic_id, mut partitions, ends }: Survey) -> Result<(), Stop> {
        self.finish_round()?;
        let (logged, name) = (self.source.logged(), &self.source.topic.name);
        // A topic id of 0 means none. A broker upgrade gives an existing topic an id, which is not a recreation.
        if topic_id != 0 && logged.topic_id != 0 && topic_id != logged.topic_id {
            return Err(Stop::Gap(Gap::Recreated(logged.next)));
        }
        self.topic_id = if topic_id == 0 { logged.topic_id } else { topic_id };
        partitions.retain(|number| !self.partitions.contains_key(number));
        if !partitions.is_empty() {
            // A topic that was never read starts at its earliest retained offsets. A partition that is added later must
            // be read from offset 0.
            let oldest = offsets(self.consumer, name, &partitions, Edge::Start);
            let starts = match logged.next.is_empty() {
                true => oldest.clone()?,
                false => {
                    partitions.iter().map(|it| (*it, logged.next.get(it).copied().unwrap_or(0))).collect()
                }
            };
            let mut first = starts.clone();
            for (number, first) in &mut first {
                let partition = self.partitions.entry(*number).or_default();
                partition.last_read = logged.last_read.get(number).copied();
                // Retention may have deleted the last message that was read, and that is no loss.
                let oldest =
                    oldest.as_ref().ok().and_then(|all| all.get(number)).map_or(0, |it| *it.min(first));
                let again = partition.last_read.map_or(*first, |(offset, _)| offset.max(oldest));
                (partition.is_unconfirmed, *first) = (again < *first, again);
            }
            self.check(list(name, &first).and_then(|list| self.consumer.incremental_assign(&list)))?;
            if starts.keys().all(|number| logged.next.contains_key(number)) {
                self.mark(starts, 0);
            } else {
                self.send(self.nothing(), starts, 0)?;
            }
        }
        // An error that ends every session at once must not look mended in between.
        if ends.is_err() || self.started.elapsed() > STALL {
            self.source.report(ends.as_ref().err());
        }
        for (number, end) in ends.into_iter().flatten() {
            self.consumer.context().forget_trouble();
            let partition = self.partitions.entry(number).or_default();
            partition.end = end;
            partition.goal.get_or_insert((end, at_ms));
        }
        self.finish_round()
    }

    /// Returns an empty batch of this source, for logging offsets without events.
    pub(super) fn nothing(&self) -> Batch {
        Batch { source: self.source.name(), ..Batch::default() }
    }

    fn check<T>(&self, outcome: KafkaResult<T>) -> Result<T, KafkaProblem> {
        outcome.map_err(|error| self.consumer.context().explain(&error))
    }
}

/// Estimates a partition's progress in event time as the median time of the last 100 events, which a single outlier
/// cannot move. Returns 0 for fewer than three events.
fn typical_time(events: &[Records]) -> i64 {
    let skipped = events.iter().map(Records::len).sum::<usize>().saturating_sub(100);
    let mut times: Vec<_> =
        events.iter().flat_map(Records::iter).skip(skipped).map(|event| event.ts_ms()).collect();
    times.sort_unstable();
    if times.len() < 3 { 0 } else { times[(times.len() - 1) / 2] }
}

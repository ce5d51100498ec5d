//! Reads a topic with one consumer until the first failure. Messages are read in batches called rounds, and each round
//! is parsed while the previous one is being logged.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use clicktally_dataflow::Records;
use clicktally_engine::service::{Pending, Unavailable};
use clicktally_engine::{Batch, Mark, Offsets};
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded};
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::message::Headers;
use rdkafka::{Message, Offset, TopicPartitionList};

use super::topic::{Gap, TopicSource};
use crate::formats::{Messages, read_messages};
use crate::kafka::{Context, Edge, KafkaProblem, Producer, Survey, offsets};

/// The most messages in a round. A round also ends at `ROUND_BYTES`, or when no more messages are waiting.
const ROUND_MESSAGES: usize = 25_000;

pub(super) const ROUND_BYTES: usize = 8 << 20;

/// How often the topic's end offsets are fetched, and the logged offsets are committed to the consumer group.
const SURVEY: Duration = Duration::from_secs(1);

/// The reason that a session ended.
pub(super) enum Stop {
    Kafka(KafkaProblem),
    Service(Unavailable),
    Gap(Gap),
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
    pub(super) dead_letters: Option<Producer>,
    topic_id: u128,
    partitions: BTreeMap<i32, Partition>,
    /// The batches of the round that is being logged. The next round is sent only after they are logged, since
    /// otherwise a failure could leave a hole in the offsets.
    pending: Vec<Pending>,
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
    messages: Messages,
    /// The `id` header of each message. Only a corrections topic fills this.
    ids: Vec<Option<Vec<u8>>>,
}

impl Session<'_> {
    /// Consumes the topic from the logged offsets until something fails, and returns the reason.
    pub(super) fn run(source: &TopicSource) -> Stop {
        let consumer = &match source.topic.brokers.consumer() {
            Ok(consumer) => consumer,
            Err(problem) => return problem.into(),
        };
        let (surveys, surveyed) = bounded(1);
        std::thread::scope(|scope| {
            let (_going, ended) = bounded::<()>(0);
            scope.spawn(move || survey(source, consumer, &surveys, &ended));
            let (partitions, pending) = Default::default();
            let mut session =
                Session { source, consumer, dead_letters: None, topic_id: 0, partitions, pending };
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
            let (count, error) = self.poll();
            self.send_round()?;
            if count == 0 {
                self.settle()?;
            }
            match error.as_ref().map(|error| (error, error.rdkafka_error_code())) {
                Some((_, Some(RDKafkaErrorCode::AutoOffsetReset | RDKafkaErrorCode::LogTruncation))) => {
                    return Err(self.diagnose()?);
                }
                // librdkafka reconnects by itself after these errors, and a survey reports it if that fails.
                None
                | Some((
                    _,
                    Some(
                        RDKafkaErrorCode::BrokerTransportFailure
                        | RDKafkaErrorCode::AllBrokersDown
                        | RDKafkaErrorCode::Resolve
                        | RDKafkaErrorCode::OperationTimedOut,
                    ),
                )) => {}
                // Any other error ends the session. It could be a corrupt batch, which librdkafka would skip.
                Some((error, _)) => return Err(self.consumer.context().explain(error).into()),
            }
            match surveyed.try_recv() {
                Ok(Ok(survey)) => self.take(survey)?,
                Ok(Err(problem)) => self.source.report(Some(&problem)),
                Err(_) => {}
            }
        }
    }

    /// Buffers one round of messages, stopping at the first error. Returns their number, and the error if any.
    fn poll(&mut self) -> (usize, Option<KafkaError>) {
        let (mut count, mut bytes) = (0, 0);
        let mut wait = Duration::from_millis(if self.pending.is_empty() { 100 } else { 2 });
        while count < ROUND_MESSAGES && bytes < ROUND_BYTES {
            let message = match self.consumer.poll(std::mem::take(&mut wait)) {
                None => break,
                Some(Err(error)) => return (count, Some(error)),
                Some(Ok(message)) => message,
            };
            let Some(partition) = self.partitions.get_mut(&message.partition()) else { continue };
            partition.messages.push(message.offset(), message.payload());
            if self.source.topic.is_corrections {
                let id =
                    message.headers().and_then(|all| all.iter().find(|header| header.key == "id")?.value);
                partition.ids.push(id.map(<[u8]>::to_vec));
            }
            (count, bytes) = (count + 1, bytes + message.payload_len());
        }
        (count, None)
    }

    /// Parses the buffered messages, waits until the previous round is logged, and submits them to the service.
    fn send_round(&mut self) -> Result<(), Stop> {
        let mut round = Vec::new();
        for (&number, partition) in self.partitions.iter_mut().filter(|(_, it)| !it.messages.is_empty()) {
            round.push((number, std::mem::take(&mut partition.messages), std::mem::take(&mut partition.ids)));
        }
        let (topic, service) = (&self.source.topic, &self.source.service);
        if topic.is_corrections {
            return round
                .into_iter()
                .try_for_each(|(number, messages, ids)| self.correct(number, &messages, ids));
        }
        let reading = topic.reading.with_horizon(service.state().history.latest().snapshot.horizon);
        let mut batches = Vec::new();
        for (number, messages, _) in round {
            // With `--id-from row`, a message's id is made from its topic, partition and offset.
            let parsed = read_messages(&messages, &reading, || {
                format!("{}/{:x}/{number}", topic.source(), self.topic_id)
            });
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
        Mark::Offsets(
            self.source.name(),
            Offsets { topic_id: self.topic_id, next, skipped, ..Offsets::default() },
        )
    }

    /// Waits until everything submitted is logged, and only then lets the watermark advance.
    pub(super) fn finish_round(&mut self) -> Result<(), Stop> {
        while let Some(pending) = self.pending.pop() {
            pending.wait()?;
        }
        for partition in self.partitions.values_mut() {
            let reached = partition.goal.take_if(|(end, _)| *end <= partition.next);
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
    /// a message, which belong to transaction markers and aborted messages.
    fn settle(&mut self) -> Result<(), Stop> {
        self.finish_round()?;
        if self.partitions.values().all(|partition| partition.next >= partition.end) {
            return Ok(());
        }
        let positions = self.check(self.consumer.position())?;
        let positions =
            positions.elements().into_iter().filter_map(|it| Some((it.partition(), it.offset().to_raw()?)));
        let passed: BTreeMap<_, _> = positions
            .filter(|(number, at)| self.partitions.get(number).is_some_and(|it| *at > it.next))
            .collect();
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
            let starts = match logged.next.is_empty() {
                true => offsets(self.consumer, name, &partitions, Edge::Start)?,
                false => {
                    partitions.iter().map(|it| (*it, logged.next.get(it).copied().unwrap_or(0))).collect()
                }
            };
            self.check(list(name, &starts).and_then(|list| self.consumer.incremental_assign(&list)))?;
            if starts.keys().all(|number| logged.next.contains_key(number)) {
                self.mark(starts, 0);
            } else {
                self.send(self.nothing(), starts, 0)?;
            }
        }
        self.source.report(ends.as_ref().err());
        for (number, end) in ends.into_iter().flatten() {
            self.consumer.context().forget_trouble();
            let partition = self.partitions.entry(number).or_default();
            partition.end = end;
            partition.goal.get_or_insert((end, at_ms));
        }
        self.finish_round()
    }

    /// Identifies the gap behind an offset-reset or truncation error. The error names no partition, so this compares
    /// each partition's position with the offsets that the brokers have.
    fn diagnose(&mut self) -> Result<Stop, Stop> {
        self.take(Survey::take(self.consumer, &self.source.topic.name)?)?;
        let read: BTreeMap<_, _> = self.partitions.iter().map(|(number, it)| (*number, it.next)).collect();
        let edges = |edge| {
            offsets(self.consumer, &self.source.topic.name, &Vec::from_iter(read.keys().copied()), edge)
        };
        let (starts, ends) = (edges(Edge::Start)?, edges(Edge::End)?);
        let gone = starts.into_iter().map(|(number, start)| (number, read[&number]..start));
        let gone: BTreeMap<_, _> = gone.filter(|(_, gone)| !gone.is_empty()).collect();
        let cut: BTreeMap<_, _> =
            read.clone().into_iter().filter(|(number, next)| ends.get(number) < Some(next)).collect();
        Ok(Stop::Gap(match (gone.is_empty(), cut.is_empty()) {
            (false, _) => Gap::Deleted(gone),
            (true, false) => Gap::Truncated(cut),
            // Some partition was truncated and has grown back, and there is no way to tell which one.
            (true, true) => Gap::Truncated(read),
        }))
    }

    /// Returns an empty batch of this source, for logging offsets without events.
    pub(super) fn nothing(&self) -> Batch {
        Batch { source: self.source.name(), ..Batch::default() }
    }

    fn check<T>(&self, outcome: KafkaResult<T>) -> Result<T, KafkaProblem> {
        outcome.map_err(|error| self.consumer.context().explain(&error))
    }
}

/// Surveys the topic and commits the logged offsets periodically, until `ended` disconnects.
///
/// This runs on its own thread, so that a slow broker does not hold up reading from the others.
fn survey(
    source: &TopicSource,
    consumer: &BaseConsumer<Context>,
    to: &Sender<Result<Survey, KafkaProblem>>,
    ended: &Receiver<()>,
) {
    let mut committed = (BTreeMap::new(), Instant::now());
    loop {
        let _ = to.try_send(Survey::take(consumer, &source.topic.name));
        if ended.recv_timeout(SURVEY) != Err(RecvTimeoutError::Timeout) {
            return;
        }
        // The commit only serves tools that show a consumer group's lag, so a failed one is left to a later commit.
        let logged = source.logged().next;
        if !logged.is_empty() && (logged != committed.0 || committed.1.elapsed() > SURVEY * 30) {
            let _ =
                list(&source.topic.name, &logged).and_then(|list| consumer.commit(&list, CommitMode::Async));
            committed = (logged, Instant::now());
        }
    }
}

fn list(topic: &str, offsets: &BTreeMap<i32, i64>) -> KafkaResult<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    offsets
        .iter()
        .try_for_each(|(number, next)| list.add_partition_offset(topic, *number, Offset::Offset(*next)))
        .map(|()| list)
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

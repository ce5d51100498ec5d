//! `bench kafka`: measures how fast a server catches up on a topic, against a consumer that discards what it reads.

use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};

use super::options::{Bench, BenchError};
use super::server::Server;
use crate::workload::Workload;

const TOPIC: &str = "clicks";
/// The rows per partition. The mock cluster keeps only 5 MiB of each partition, so a long topic needs many.
const PARTITION_ROWS: u64 = 25_000;
const PATIENCE: Duration = Duration::from_secs(60);

pub(super) fn run(
    bench: &Bench,
    clicktally: &Path,
    scratch: &Path,
    out: &mut dyn Write,
) -> Result<(), BenchError> {
    let workload = Workload { clicks: bench.rows(), ..Workload::default() };
    let (rows, partitions) = (workload.clicks, workload.clicks.div_ceil(PARTITION_ROWS) as i32);
    let cluster = MockCluster::new(1).map_err(io::Error::other)?;
    cluster.create_topic(TOPIC, partitions, 1).map_err(io::Error::other)?;
    let (brokers, mut config) = (cluster.bootstrap_servers(), ClientConfig::new());
    config.set("bootstrap.servers", &brokers);
    produce(&config, &workload, partitions)?;

    let (distinct, mut seconds) = (workload.originals().count() as u64, [vec![], vec![]]);
    for run in 0..bench.runs {
        seconds[0].push(consume(&config, rows, partitions).map_err(io::Error::other)?);
        let flags = ["--kafka", &brokers, "--topic", TOPIC, "--memory", &bench.memory];
        let (start, server) =
            (Instant::now(), Server::start(bench, clicktally, &scratch.join(run.to_string()), &flags)?);
        let status = loop {
            let status = server.get("/v1/status")?;
            if status["received"] == rows || status["sources"][0]["problem"].is_string() {
                break status;
            }
            std::thread::sleep(Duration::from_millis(20));
        };
        seconds[1].push(start.elapsed().as_secs_f64());
        if status["counted"] != distinct {
            return Err(BenchError::Differ(format!("{distinct} should be counted: {status}")));
        }
    }
    let [bare, ours] = seconds.map(|mut seconds| {
        seconds.sort_by(f64::total_cmp);
        rows as f64 / seconds[seconds.len() / 2]
    });
    writeln!(
        out,
        "{rows} messages in {partitions} partitions, {} workers. The totals equal what was sent.\n",
        bench.workers
    )?;
    writeln!(out, "| | |\n|---|---|\n| a bare consumer | {bare:.0} messages/s |")?;
    Ok(writeln!(
        out,
        "| clicktally, durable and counted | {ours:.0} clicks/s ({:.0}%) |",
        ours / bare * 100.0
    )?)
}

fn produce(config: &ClientConfig, workload: &Workload, partitions: i32) -> io::Result<()> {
    // The mock answers a fetch with one batch per partition, so linger to make the batches large.
    let producer: BaseProducer = config
        .clone()
        .set("linger.ms", "1000")
        .set("queue.buffering.max.messages", "0")
        .create()
        .map_err(io::Error::other)?;
    let mut line = Vec::new();
    for row in 0..workload.clicks {
        line.clear();
        workload.write_rows(row..row + 1, &mut line)?;
        let record = BaseRecord::<(), _>::to(TOPIC)
            .partition((row % partitions as u64) as i32)
            .payload(line.trim_ascii_end());
        producer.send(record).map_err(|(error, _)| io::Error::other(error))?;
        if row % 500_000 == 499_999 || row + 1 == workload.clicks {
            producer.flush(PATIENCE).map_err(io::Error::other)?;
        }
    }
    Ok(())
}

/// Reads and discards `rows` messages with the server's fetch settings, and returns the seconds that it took.
fn consume(config: &ClientConfig, rows: u64, partitions: i32) -> rdkafka::error::KafkaResult<f64> {
    let (start, mut config, mut list) = (Instant::now(), config.clone(), TopicPartitionList::new());
    config
        .set("group.id", "bare")
        .set("enable.auto.commit", "false")
        .set("enable.auto.offset.store", "false");
    config.set("fetch.queue.backoff.ms", "10").set("fetch.wait.max.ms", "100");
    config.set("queued.max.messages.kbytes", "16384").set("fetch.max.bytes", "16777216");
    let consumer: BaseConsumer = config.create()?;
    (0..partitions)
        .try_for_each(|partition| list.add_partition_offset(TOPIC, partition, Offset::Offset(0)))?;
    consumer.assign(&list)?;
    for _ in 0..rows {
        consumer.poll(PATIENCE).ok_or(rdkafka::error::KafkaError::NoMessageReceived)??;
    }
    Ok(start.elapsed().as_secs_f64())
}

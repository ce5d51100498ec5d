//! `bench kafka`: measures how fast a server catches up on a topic, against a consumer that discards what it reads.

use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::time::{Duration, Instant};

use apache_avro::Schema;

use apache_avro::writer::datum::GenericDatumWriter;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};

use super::avro::{SCHEMA, record};
use super::broker::{LocalKafka, PARTITIONS};
use super::options::{Bench, BenchError};
use super::server::Server;
use crate::workload::Workload;

/// The rows per partition of the mock cluster, which keeps only 5 MiB of each.
const MOCK_PARTITION_ROWS: u64 = 25_000;
const PATIENCE: Duration = Duration::from_secs(60);

/// The encodings, which are also the names of their topics.
const TOPICS: [&str; 2] = ["JSON", "Avro"];

pub(super) fn run(
    bench: &Bench,
    clicktally: &Path,
    scratch: &Path,
    out: &mut dyn Write,
) -> Result<(), BenchError> {
    let workload = Workload { clicks: bench.rows(), ..Workload::default() };
    let rows = workload.clicks;
    let (kafka, mock, brokers, partitions);
    match LocalKafka::start(scratch) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            writeln!(
                out,
                "Java or Maven is missing, so librdkafka's mock cluster stands in for Apache Kafka."
            )?;
            (mock, partitions) =
                (MockCluster::new(1).map_err(io::Error::other)?, rows.div_ceil(MOCK_PARTITION_ROWS) as i32);
            TOPICS
                .iter()
                .try_for_each(|topic| mock.create_topic(topic, partitions, 1))
                .map_err(io::Error::other)?;
            brokers = mock.bootstrap_servers();
        }
        started => {
            kafka = started?;
            (brokers, partitions) = (kafka.address.clone(), PARTITIONS);
        }
    }
    let (registry, mut config) = (serve_schema()?, ClientConfig::new());
    config.set("bootstrap.servers", &brokers);
    produce(&config, &workload, partitions)?;

    let distinct = workload.originals().count() as u64;
    writeln!(out, "{rows} messages in {partitions} partitions, {} workers.\n", bench.workers)?;
    writeln!(out, "| | a bare consumer | clicktally, durable and counted |\n|---|---|---|")?;
    for topic in TOPICS {
        let mut seconds = [vec![], vec![]];
        for run in 0..bench.runs {
            seconds[0].push(consume(&config, topic, rows, partitions).map_err(io::Error::other)?);
            let mut flags = vec!["--kafka", &brokers, "--topic", topic, "--memory", &bench.memory];
            flags.extend(["--schema-registry", &registry].into_iter().filter(|_| topic == "Avro"));
            let (start, server) = (
                Instant::now(),
                Server::start(bench, clicktally, &scratch.join(format!("{topic}-{run}")), &flags)?,
            );
            catch_up(&server, rows, distinct)?;
            seconds[1].push(start.elapsed().as_secs_f64());
        }
        let [bare, ours] = seconds.map(|mut seconds| {
            seconds.sort_by(f64::total_cmp);
            rows as f64 / seconds[seconds.len() / 2]
        });
        writeln!(
            out,
            "| {topic} | {bare:.0} messages/s | {ours:.0} clicks/s ({:.0}%) |",
            ours / bare * 100.0
        )?;
    }
    Ok(writeln!(out, "\nThe totals equal what was sent.")?)
}

/// Waits until a server has read `rows` messages, and fails unless it has counted `distinct` of them.
pub(super) fn catch_up(server: &Server, rows: u64, distinct: u64) -> Result<(), BenchError> {
    loop {
        let status = server.get("/v1/status")?;
        if status["received"] == rows || status["sources"][0]["problem"].is_string() {
            let wrong = || BenchError::Differ(format!("{distinct} should be counted: {status}"));
            return (status["counted"] == distinct).then_some(()).ok_or_else(wrong);
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Starts a thread that answers every request with [`SCHEMA`], as a registry would, and returns its URL.
fn serve_schema() -> io::Result<String> {
    let (listener, body) =
        (TcpListener::bind("127.0.0.1:0")?, serde_json::json!({"schema": SCHEMA}).to_string());
    let url = format!("http://{}", listener.local_addr()?);
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            BufReader::new(&stream)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .for_each(drop);
            let _ = write!(
                stream,
                "HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
                body.len()
            );
        }
    });
    Ok(url)
}

/// Writes the workload to each of the [`TOPICS`].
fn produce(config: &ClientConfig, workload: &Workload, partitions: i32) -> io::Result<()> {
    // The mock answers a fetch with one batch per partition, so linger to make the batches large.
    let mut config = config.clone();
    config
        .set("linger.ms", "1000")
        .set("queue.buffering.max.messages", "0")
        .set("enable.idempotence", "true");
    let producer: BaseProducer = config.create().map_err(io::Error::other)?;
    let schema = Schema::parse_str(SCHEMA).map_err(io::Error::other)?;
    let writer = GenericDatumWriter::builder(&schema).build().map_err(io::Error::other)?;
    for row in 0..workload.clicks {
        let (mut json, mut avro) = (Vec::new(), vec![0, 0, 0, 0, 1]);
        workload.write_rows(row..row + 1, &mut json)?;
        writer.write_value(&mut avro, record(&json)?).map_err(io::Error::other)?;
        for (topic, value) in TOPICS.into_iter().zip([json.trim_ascii_end(), &avro]) {
            let record =
                BaseRecord::<(), _>::to(topic).partition((row % partitions as u64) as i32).payload(value);
            producer.send(record).map_err(|(error, _)| io::Error::other(error))?;
        }
        if row % 500_000 == 499_999 || row + 1 == workload.clicks {
            producer.flush(PATIENCE).map_err(io::Error::other)?;
        }
    }
    Ok(())
}

/// Reads and discards `rows` messages with the server's fetch settings, and returns the seconds that it took.
fn consume(
    config: &ClientConfig,
    topic: &str,
    rows: u64,
    partitions: i32,
) -> rdkafka::error::KafkaResult<f64> {
    let (start, mut config, mut list) = (Instant::now(), config.clone(), TopicPartitionList::new());
    config
        .set("group.id", "bare")
        .set("enable.auto.commit", "false")
        .set("enable.auto.offset.store", "false");
    config.set("fetch.queue.backoff.ms", "10").set("fetch.wait.max.ms", "100").set("check.crcs", "true");
    config.set("queued.max.messages.kbytes", "16384").set("fetch.max.bytes", "16777216");
    let consumer: BaseConsumer = config.create()?;
    (0..partitions)
        .try_for_each(|partition| list.add_partition_offset(topic, partition, Offset::Offset(0)))?;
    consumer.assign(&list)?;
    for _ in 0..rows {
        consumer.poll(PATIENCE).ok_or(rdkafka::error::KafkaError::NoMessageReceived)??;
    }
    Ok(start.elapsed().as_secs_f64())
}

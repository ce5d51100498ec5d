//! Compiles the Kafka Streams adapter, and times its topology beside a server on one topic.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use rdkafka::ClientConfig;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use super::aggregate::hash;
use super::broker::LocalKafka;
use super::kafka::catch_up;
use super::options::{Bench, BenchError};
use super::process::{measure, measure_with};
use super::server::Server;
use crate::workload::Workload;

const SOURCE: &str = include_str!("../../adapters/KafkaStreamsAdapter.java");
const TOPIC: &str = "clicks";

/// Returns the words of the command that runs the adapter in this `mode`.
pub(super) fn command(kafka: &LocalKafka, scratch: &Path, mode: &str) -> io::Result<Vec<String>> {
    let (source, classes) = (
        scratch.join("KafkaStreamsAdapter.java"),
        format!("{}/*:{}", kafka.jars.display(), scratch.display()),
    );
    if !source.exists() {
        fs::write(&source, SOURCE)?;
        measure("javac", Command::new("javac").args(["-proc:none", "-cp", &classes]).arg(&source))
            .map_err(io::Error::other)?;
    }
    Ok(["java", "-Xmx4g", "-cp", &classes, "KafkaStreamsAdapter", mode, &kafka.address]
        .map(String::from)
        .into())
}

/// Returns the seconds that a server and Kafka Streams take to count the workload from one topic. Both must give the
/// CSV in the file `expected`.
pub(super) fn compare(
    bench: &Bench,
    clicktally: &Path,
    workload: &Workload,
    expected: &Path,
    scratch: &Path,
) -> Result<[f64; 2], BenchError> {
    let (kafka, distinct, output) =
        (LocalKafka::start(scratch)?, workload.originals().count() as u64, scratch.join("peer.csv"));
    produce(&kafka.address, workload)?;
    let check = |name: &str| match hash(&output)? == hash(expected)? {
        true => Ok(()),
        false => Err(BenchError::Differ(format!("`aggregate` and {name} wrote different CSV"))),
    };

    let config = scratch.join("config.toml");
    fs::write(&config, format!("[limits]\nrows = {}", workload.clicks))?;
    let flags = [
        "--kafka",
        &kafka.address,
        "--topic",
        TOPIC,
        "--memory",
        "8GiB",
        "--config",
        &config.to_string_lossy(),
    ];
    let (start, server) =
        (Instant::now(), Server::start(bench, clicktally, &scratch.join("served"), &flags)?);
    catch_up(&server, workload.clicks, distinct)?;
    let ours = start.elapsed().as_secs_f64();
    fs::write(&output, server.body("/v1/counts?from=2000-01-01&step=1m&by=ad_id,country&format=csv")?)?;
    drop(server);
    check("the server")?;

    let (words, name) = (command(&kafka, scratch, "speed")?, "Kafka Streams");
    let mut java = Command::new(&words[0]);
    java.args(&words[1..])
        .args([TOPIC, &bench.workers.to_string(), &distinct.to_string()])
        .arg(scratch.join("streams"));
    let (cost, stderr) = measure_with(name, java.stdout(File::create(&output)?))?;
    let theirs = stderr.lines().find_map(|line| line.strip_prefix("seconds ")?.parse().ok());
    check(name).map(|()| [ours, theirs.unwrap_or(cost.seconds)])
}

/// Writes the workload with each click's id as its key, which spares Kafka Streams a repartitioning before it deduplicates.
fn produce(address: &str, workload: &Workload) -> io::Result<()> {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", address).set("linger.ms", "100").set("queue.buffering.max.messages", "0");
    let producer: BaseProducer =
        config.set("enable.idempotence", "true").create().map_err(io::Error::other)?;
    for first in (0..workload.clicks).step_by(500_000) {
        let mut lines = Vec::new();
        workload.write_rows(first..workload.clicks.min(first + 500_000), &mut lines)?;
        for line in String::from_utf8_lossy(&lines).lines() {
            let record = BaseRecord::to(TOPIC).key(line.split('"').nth(3).unwrap_or(line)).payload(line);
            producer.send(record).map_err(|(error, _)| io::Error::other(error))?;
        }
        producer.flush(Duration::from_secs(60)).map_err(io::Error::other)?;
    }
    Ok(())
}

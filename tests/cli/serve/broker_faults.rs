//! Tests Kafka as a source and as a sink on real brokers: transactions, truncation, compaction, damage and crashes.

use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use rdkafka::admin::{AdminOptions, NewPartitions};
use rdkafka::consumer::Consumer;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{Message, Offset, TopicPartitionList};
use serde_json::{Value, json};

use super::kafka::click;
use super::{Server, T0, TINY, eventually, now_seconds};
use crate::broker::Broker;
use crate::harness::Scratch;
use crate::topics::{PATIENCE, Topics, wait};

const SOURCE: &str = "kafka/default/clicks";

fn reader(scratch: &Scratch, topics: &Topics, flags: &str) -> Server {
    Server::start(scratch, &format!("--kafka {} --topic clicks --grace 0s {flags}", topics.0))
}

fn produce(topics: &Topics, ids: std::ops::Range<u32>) {
    let clicks: Vec<_> = ids.map(|id| click(id, T0)).collect();
    topics.produce("clicks", clicks.iter().map(|click| (0, &**click)));
}

#[test]
fn transactions_count_once_committed_and_hold_the_watermark_while_open() {
    let (scratch, (_broker, topics)) = (Scratch::new(), Broker::start(""));
    topics.create("clicks", 1, &[]);
    topics.begin("clicks", [(0, &*click("kept", T0))]).commit_transaction(PATIENCE).unwrap();
    topics.begin("clicks", [(0, &*click("aborted", T0))]).abort_transaction(PATIENCE).unwrap();
    let server = reader(&scratch, &topics, "");
    eventually(|| server.source(SOURCE)["offsets"]["0"] == 4 && server.watermark() > 0);
    assert_eq!(server.totals()[..2], [1, 1]);

    let clicks: Vec<_> = (0..1000).map(|id| click(id, T0)).collect();
    let open = topics.begin("clicks", clicks.iter().map(|click| (0, &**click)));
    let opened = now_seconds();
    eventually(|| {
        server.source(SOURCE)["lag_records"] == 1000
            && server.source(SOURCE)["lag_seconds"].as_u64() > Some(5)
    });
    assert!(server.watermark() <= opened && server.total() == 1);
    open.commit_transaction(PATIENCE).unwrap();
    eventually(|| server.watermark() > opened);
    assert_eq!(server.total(), 1001);

    assert!(
        wait(topics.admin().create_partitions(&[NewPartitions::new("clicks", 2)], &AdminOptions::new()))
            .unwrap()[0]
            .is_ok()
    );
    eventually(|| topics.consumer().fetch_watermarks("clicks", 1, PATIENCE).is_ok());
    topics.produce("clicks", [(1, &*click("in the added partition", T0))]);
    eventually(|| server.total() == 1002);
}

#[test]
fn a_log_that_is_cut_back_and_grows_again_stops_the_source_and_its_new_messages_count() {
    let (scratch, (mut broker, topics)) = (Scratch::new(), Broker::start(""));
    topics.create("clicks", 1, &[]);
    let start = || reader(&scratch, &topics, &format!("--id-from row {TINY}"));
    let accept = |server: &Server, cut: &str| {
        eventually(|| server.source(SOURCE)["state"] == "stopped");
        assert!(
            server.source(SOURCE)["problem"].as_str().unwrap().ends_with(cut),
            "{}",
            server.source(SOURCE)
        );
        server.post(&format!("/v1/gaps?source={SOURCE}"), "").is(200);
    };
    produce(&topics, 0..50);
    let length = broker.segment("clicks").metadata().unwrap().len();
    let mut cut_back = || {
        broker.kill();
        broker.segment("clicks").set_len(length).unwrap();
        broker.restart();
    };
    produce(&topics, 50..100);
    let server = start();
    eventually(|| server.total() == 100);
    server.stop();

    cut_back();
    produce(&topics, 100..200);
    let server = start();
    accept(&server, "partition 0 from offset 50 on");
    eventually(|| server.total() == 200);

    // The same happens while the server is running.
    crate::tools::signal(&server.child, "STOP");
    cut_back();
    produce(&topics, 200..400);
    crate::tools::signal(&server.child, "CONT");
    accept(&server, "partition 0 from offset 50 on");
    eventually(|| server.total() == 400);
    drop(server);

    // A new leader alone is no gap.
    broker.kill();
    broker.restart();
    produce(&topics, 400..401);
    let server = start();
    eventually(|| server.total() == 401);
    assert_eq!(
        (server.totals()[..3].to_vec(), server.source(SOURCE)["gaps"].take()),
        (vec![401, 401, 0], json!(2))
    );

    // The topic is replaced by a longer one, between two surveys if the machine is quick.
    wait(topics.admin().delete_topics(&["clicks"], &AdminOptions::new())).unwrap();
    topics.create("clicks", 1, &[]);
    produce(&topics, 0..300);
    accept(&server, "partition 0 from offset 251 on");
    eventually(|| server.source(SOURCE)["offsets"]["0"] == 300);
    assert_eq!(server.total(), 701);
}

#[test]
fn compaction_is_no_gap_and_a_damaged_batch_is_not_counted() {
    let (scratch, (broker, topics)) = (Scratch::new(), Broker::start("log.cleaner.backoff.ms=100"));
    let settings = [
        ("cleanup.policy", "compact"),
        ("segment.ms", "100"),
        ("min.cleanable.dirty.ratio", "0"),
        ("delete.retention.ms", "0"),
    ];
    topics.create("clicks", 1, &settings);
    let producer: BaseProducer = topics.config(&[]).create().unwrap();
    let send = |ids: std::ops::Range<u32>| {
        for id in ids {
            producer
                .send(BaseRecord::to("clicks").key(&(id % 10).to_string()).payload(&click(id, T0)))
                .unwrap();
        }
        producer.flush(PATIENCE).unwrap();
    };
    send(0..20);
    let server = reader(&scratch, &topics, "");
    eventually(|| server.source(SOURCE)["offsets"]["0"] == 20);
    let before = server.total().as_u64().unwrap();
    drop(server);
    // The last message that was read goes, and so do those after it.
    let mut next = 20;
    eventually(|| {
        send(next..next + 10);
        next += 10;
        std::thread::sleep(Duration::from_millis(300));
        topics.read("clicks")[0].offset() >= 40
    });
    let (server, start) = (reader(&scratch, &topics, ""), now_seconds());
    eventually(|| server.source(SOURCE)["offsets"]["0"] == next && server.watermark() >= start);
    assert!((before + 10..=before + u64::from(next - 40)).contains(&server.total().as_u64().unwrap()));
    assert_eq!(
        [&server.source(SOURCE)["state"], &server.source(SOURCE)["gaps"]],
        [&json!("reading"), &json!(0)]
    );

    topics.create("damaged", 1, &[]);
    topics.produce("damaged", [(0, &*click(1, T0))]);
    let (segment, mut bytes) = (broker.segment("damaged"), Vec::new());
    std::io::Read::read_to_end(&mut &segment, &mut bytes).unwrap();
    segment.write_at(b"b", bytes.windows(3).position(|it| it == b"\"a\"").unwrap() as u64 + 1).unwrap();
    let elsewhere = Scratch::new();
    let server = Server::start(&elsewhere, &format!("--kafka {} --topic damaged", topics.0));
    eventually(|| server.log().contains("CRC") || server.totals()[0] > 0);
    assert_eq!(server.totals()[0], 0);
}

#[test]
fn a_sink_fences_only_its_own_predecessor_and_writes_lost_rows_again() {
    let (scratch, (_broker, topics)) = (Scratch::new(), Broker::start(""));
    ["out", "out.epochs"].iter().for_each(|name| topics.create(name, 1, &[]));
    let zombie = topics.begin("out", [(0, r#"{"clicks":99}"#)]);
    let flags = format!("--sink kafka://{}/out --kafka-property transactional.id=test-out", topics.0);
    let server = Server::start(&scratch, &flags);
    server.clicks(&[("1", "a", 0), ("2", "b", 0), ("3", "b", 0)]);
    server.wait_for_sinks();
    assert!(zombie.commit_transaction(PATIENCE).is_err());
    assert_eq!(topics.fold("out").iter().map(|row| row["clicks"].clone()).collect::<Value>(), json!([1, 2]));

    let elsewhere = Scratch::new();
    let intruder = Server::start(&elsewhere, &flags);
    eventually(|| intruder.log().contains("has the counts of another data folder"));
    server.clicks(&[("4", "a", 0)]);
    server.wait_for_sinks();
    assert!(!server.log().contains("cannot be written"), "{}", server.log());
    drop(intruder);

    let delete_all = || {
        let mut list = TopicPartitionList::new();
        list.add_partition_offset("out", 0, Offset::End).unwrap();
        wait(topics.admin().delete_records(&list, &AdminOptions::new())).unwrap();
    };
    let clicks = || topics.fold("out").iter().map(|row| row["clicks"].clone()).collect::<Value>();
    delete_all();
    eventually(|| clicks() == json!([2, 2]));
    assert_eq!(server.get("/v1/status")["sinks"][0]["losses"], 1);
    drop(server);
    delete_all();
    wait(topics.admin().create_partitions(&[NewPartitions::new("out", 7)], &AdminOptions::new())).unwrap();
    Server::start(&scratch, &flags).wait_for_sinks();
    assert_eq!(clicks(), json!([2, 2]));
    assert!(topics.read("out").iter().all(|message| message.partition() == 0));
}

#[test]
#[ignore = "three brokers take minutes; run it with --ignored"]
fn totals_equal_the_recount_while_leaders_and_the_server_are_killed() {
    let settings = "offsets.topic.replication.factor=3\ntransaction.state.log.replication.factor=3
        transaction.state.log.min.isr=2\nmin.insync.replicas=2";
    let (scratch, (mut brokers, topics)) = (Scratch::new(), Broker::cluster::<3>(settings));
    [("clicks", 4), ("out", 2), ("out.epochs", 1)]
        .iter()
        .for_each(|(name, partitions)| topics.create(name, *partitions, &[]));
    // Ids come from offsets, so a message that is read twice, or an aborted one, would show in the count.
    let start = || reader(&scratch, &topics, &format!("--id-from row --sink kafka://{}/out", topics.0));
    let (mut server, is_done) = (start(), AtomicBool::new(false));
    let write = |number: u64| {
        let (mut random, id) = (Xoshiro256PlusPlus::seed_from_u64(number), format!("producer-{number}"));
        while !is_done.load(Ordering::Relaxed) {
            let producer: BaseProducer = topics
                .config(&[("transactional.id", &id), ("transaction.timeout.ms", "20000")])
                .create()
                .unwrap();
            let mut outcome = producer.init_transactions(PATIENCE);
            while outcome.is_ok() && !is_done.load(Ordering::Relaxed) {
                outcome = producer.begin_transaction().and_then(|()| {
                    for _ in 0..200 {
                        let row = json!({"ad_id": random.random_range(0..20), "ts": T0}).to_string();
                        producer
                            .send(
                                BaseRecord::<(), _>::to("clicks")
                                    .partition(random.random_range(0..4))
                                    .payload(&row),
                            )
                            .map_err(|it| it.0)?;
                    }
                    producer.flush(PATIENCE)?;
                    if random.random_bool(0.3) {
                        producer.abort_transaction(PATIENCE)
                    } else {
                        producer.commit_transaction(PATIENCE)
                    }
                });
            }
        }
    };
    std::thread::scope(|scope| {
        let _producers = [1, 2].map(|number| scope.spawn(move || write(number)));
        let mut random = Xoshiro256PlusPlus::seed_from_u64(7);
        for _ in 0..8 {
            let metadata = topics.consumer().fetch_metadata(Some("clicks"), PATIENCE).unwrap();
            let leader =
                metadata.topics()[0].partitions()[random.random_range(0..4)].leader().max(0) as usize;
            brokers[leader].kill();
            for _ in 0..2 {
                std::thread::sleep(Duration::from_millis(random.random_range(1000..7000)));
                if random.random_bool(0.5) {
                    server.child.kill().and_then(|()| server.child.wait()).unwrap();
                    server = start();
                }
            }
            brokers[leader].restart();
            std::thread::sleep(Duration::from_secs(8));
        }
        is_done.store(true, Ordering::Relaxed);
    });
    let ended = now_seconds();
    eventually(|| server.watermark() > ended);
    server.wait_for_sinks();
    let mut recount = std::collections::BTreeMap::<String, u64>::new();
    for message in topics.read("clicks") {
        *recount
            .entry(serde_json::from_slice::<Value>(message.payload().unwrap()).unwrap()["ad_id"].to_string())
            .or_default() += 1;
    }
    let total: u64 = recount.values().sum();
    println!("{total} committed messages, up to the offsets {}", server.source(SOURCE)["offsets"]);
    assert!(total > 10_000);
    assert_eq!(
        (server.totals()[..3].to_vec(), server.source(SOURCE)["gaps"].take()),
        (vec![total, total, 0], json!(0))
    );
    let in_sink = topics
        .fold("out")
        .into_iter()
        .map(|row| (row["ad_id"].as_str().unwrap().to_owned(), row["clicks"].as_u64().unwrap()));
    assert_eq!(recount, in_sink.collect());
}

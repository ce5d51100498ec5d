//! Tests Kafka as a source, against librdkafka's mock cluster.

use rdkafka::consumer::Consumer;
use rdkafka::message::Headers;
use rdkafka::producer::Producer;
use rdkafka::{Message, Offset, TopicPartitionList};
use serde_json::{Value, json};

use super::{Server, T0, eventually, now_seconds};
use crate::harness::Scratch;
use crate::tools::Port;
use crate::topics::{Mock, PATIENCE, Topics, UNCHECKED};

pub(super) fn click(id: impl std::fmt::Display, seconds: i64) -> String {
    format!(r#"{{"click_id":"{id}","ad_id":"a","ts":{seconds}}}"#)
}

impl Server {
    /// Returns the named source's entry in `/v1/status`.
    pub(super) fn source(&self, name: &str) -> Value {
        let sources = self.get("/v1/status")["sources"].take();
        sources.as_array().unwrap().iter().find(|source| source["name"] == name).unwrap().clone()
    }

    pub(super) fn watermark(&self) -> i64 {
        self.get("/v1/status")["watermark"]
            .as_str()
            .map_or(0, |it| it.parse::<jiff::Timestamp>().unwrap().as_second())
    }
}

#[test]
fn every_offset_is_received_once_and_poison_goes_to_the_dead_letters() {
    let (scratch, Mock(_cluster, topics)) =
        (Scratch::new(), Mock::new(&[("clicks", 3), ("fixes", 1), ("bad", 1)]));
    let pretty = format!("{{\n  \"click_id\": \"2\",\n  \"ad_id\": \"a\",\n  \"ts\": {T0}\n}}");
    let void = format!(r#"{{"click_id":"9","ad_id":"a","ts":{T0},"diff":-1}}"#);
    let skipped = r#"{"env":"test"}"#;
    topics.produce(
        "clicks",
        [(0, &*click(1, T0)), (1, &pretty), (1, "{broken"), (1, ""), (1, &void), (0, skipped)],
    );
    // Its marker is the partition's last offset, and no message.
    topics.begin("clicks", [(0, &*click(1, T0)), (0, &click(3, T0))]).commit_transaction(PATIENCE).unwrap();
    topics.produce("fixes", [(0, "click_id,diff\n3,-1"), (0, r#"{"diff":7}"#)]);
    let flags = format!(
        "--kafka {} --topic clicks --corrections-topic fixes --dead-letter-topic bad --where env!=test --grace 0s {UNCHECKED}",
        topics.0
    );
    let (server, start) = (Server::start(&scratch, &flags), now_seconds());

    // Neither the empty partition nor the marker holds the watermark back.
    eventually(|| server.watermark() >= start && server.totals()[0] == 8);
    let source = server.source("kafka/default/clicks");
    assert_eq!(source["offsets"], json!({"0": 5, "1": 4, "2": 0}));
    assert_eq!(
        [&source["state"], &source["lag_records"], &source["skipped"]],
        [&json!("reading"), &json!(0), &json!(1)]
    );
    assert_eq!((server.total(), server.totals()), (2.into(), [8, 3, 1, 0]));
    let rejects = server.get("/v1/rejects")["rejects"].take();
    let of_clicks = rejects.as_array().unwrap().iter().rev().filter(|it| it["source"] == source["name"]);
    let places: Value = of_clicks.map(|it| json!([it["partition"], it["offset"], it["reason"]])).collect();
    assert_eq!(places, json!([[1, 1, "malformed"], [1, 2, "malformed"], [1, 3, "bad_field"]]));
    let copies = topics.read("bad");
    let broken = copies.iter().find(|it| it.key() == Some(b"clicks/1/1")).unwrap();
    assert_eq!((copies.len(), broken.payload()), (4, Some(&b"{broken"[..])));
    assert!(broken.headers().unwrap().iter().any(|it| it.key == "reason" && it.value == Some(b"malformed")));
    assert!(
        server
            .call("GET", "/metrics", &[], b"")
            .text
            .contains("source_lag_records{source=\"kafka/default/clicks\"} 0")
    );

    // The group's offsets are for lag tools. They do not rule.
    let (consumer, mut list) = (topics.consumer(), TopicPartitionList::new());
    list.add_partition_offset("clicks", 1, Offset::Offset(0)).unwrap();
    eventually(|| {
        consumer.committed_offsets(list.clone(), PATIENCE).unwrap().elements()[0].offset()
            == Offset::Offset(4)
    });
    drop(server);
    consumer.commit(&list, rdkafka::consumer::CommitMode::Sync).unwrap();
    scratch.write("more.csv", format!("id,ad_id,ts\n4,a,{T0}\n5,a,{T0}"));
    scratch
        .run(&format!("send more.csv --map click_id=id --kafka {} --topic clicks", topics.0))
        .prints(0, &[])
        .says("accepted 2");
    let server = Server::start(&scratch, &flags);
    eventually(|| server.total() == 4);
    assert_eq!(server.totals()[..3], [10, 5, 1]);
}

#[test]
fn a_cluster_that_cannot_be_reached_holds_the_watermark_and_no_other_source() {
    let (scratch, [eu, us]) = (Scratch::new(), [(); 2].map(|()| Mock::new(&[("clicks", 1)])));
    scratch.write("c.toml", "[alerts]\nkafka_retention = '14s'");
    let server = Server::start(
        &scratch,
        &format!("--kafka eu={} --kafka us={} --topic clicks --grace 0s --config c.toml", eu.1.0, us.1.0),
    );
    eventually(|| server.watermark() > 0);
    us.0.broker_down(1).unwrap();
    eventually(|| server.source("kafka/us/clicks")["state"] == "failing");
    let held = server.watermark();
    eu.1.produce("clicks", [(0, &*click(1, T0))]);
    eventually(|| server.total() == 1 && server.source("kafka/us/clicks")["lag_seconds"].as_u64() > Some(7));
    assert!(server.watermark() == held && held < now_seconds() - 5);
    let alert = &server.get("/v1/alerts")["alerts"][0];
    assert_eq!([&alert["kind"], &alert["subject"]], ["lag", "kafka/us/clicks"]);
    us.0.broker_up(1).unwrap();
    us.1.produce("clicks", [(0, &*click(1, T0))]);
    eventually(|| server.watermark() > held && server.totals()[..3] == [2, 1, 1]);
}

#[test]
fn a_gap_stops_its_source_until_it_is_accepted_and_is_then_counted() {
    let (scratch, Mock(_cluster, topics)) = (Scratch::new(), Mock::new(&[("clicks", 2)]));
    let start = |topics: &Topics| Server::start(&scratch, &format!("--kafka {} --topic clicks", topics.0));
    let (name, accept) = ("kafka/default/clicks", "/v1/gaps?source=kafka/default/clicks");
    topics.produce("clicks", [(1, &*click("first", T0))]);
    let server = start(&topics);
    eventually(|| server.total() == 1);
    server.post(accept, "").fails(409, "conflict", "has not stopped");
    drop(server);

    // The mock keeps 5 MiB of a partition.
    let long: Vec<_> = (0..12).map(|id| click(id, T0) + &" ".repeat(600_000)).collect();
    long.iter().for_each(|message| topics.produce("clicks", [(1, &**message)]));
    let (first, end) = topics.consumer().fetch_watermarks("clicks", 1, PATIENCE).unwrap();
    assert!(first > 1 && end == 13);
    for _ in 0..2 {
        let server = start(&topics);
        eventually(|| server.source(name)["state"] == "stopped");
        let range = format!("partition 1 offsets 1 to {}", first - 1);
        assert!(server.source(name)["problem"].as_str().unwrap().contains(&range));
        eventually(|| server.log().contains(&range));
        assert_eq!(server.total(), 1);
    }
    let server = start(&topics);
    eventually(|| server.source(name)["state"] == "stopped");
    assert_eq!(server.post(accept, "").is(200).json["lost"], first - 1);
    eventually(|| server.total() == 1 + end - first);
    drop(server);

    // The same name is now another topic, which is longer than what was read of the first.
    let Mock(_cluster, topics) = Mock::new(&[("clicks", 2)]);
    let clicks: Vec<_> = (100..120).map(|id| click(id, T0)).collect();
    topics.produce("clicks", clicks.iter().map(|click| (1, &**click)));
    let server = start(&topics);
    eventually(|| server.source(name)["problem"].as_str().is_some_and(|it| it.contains("created anew")));
    server.post(accept, "").is(200);
    eventually(|| server.total() == 21 + end - first);
    assert_eq!([&server.source(name)["gaps"], &server.source(name)["lost"]], [2, first - 1]);
}

#[test]
fn a_wrong_address_or_setting_is_told_without_the_password() {
    let (scratch, port) = (Scratch::new(), Port::free());
    let sasl = [
        "security.protocol=sasl_ssl",
        "sasl.mechanism=SCRAM-SHA-512",
        "sasl.username=u",
        "sasl.password=hush",
    ];
    let flags = format!("--kafka {port} --topic clicks --kafka-property {}", sasl.join(" --kafka-property "));
    let server =
        Server::start(&scratch, &format!("{flags} --kafka-property debug=conf,security --log-level debug"));
    let run =
        scratch.write("in", click(1, T0)).run(&format!("send in {flags}")).fails(1, "Connection refused");
    eventually(|| {
        server.source("kafka/default/clicks")["problem"]
            .as_str()
            .is_some_and(|it| it.contains("Connection refused"))
    });
    assert!(!(run.stderr + &server.log() + &server.get("/v1/status").to_string()).contains("hush"));
    for (property, message) in [
        ("sasl.pasword=hush", "no property sasl.pasword"),
        ("isolation.level=hush", "clicktally's to set"),
        ("hush", "NAME=VALUE"),
    ] {
        let run =
            scratch.run(&format!("serve --data-dir x --kafka {port} --topic t --kafka-property {property}"));
        assert!(!run.fails(2, message).stderr.contains("hush"));
    }
}

#[test]
fn a_message_may_hold_a_list_several_lines_or_a_line_of_a_log() {
    let (scratch, Mock(_cluster, topics)) = (Scratch::new(), Mock::new(&[("clicks", 1)]));
    let row = click("", T0);
    let log = r#"::1 - - [28/May/2026:22:26:40 +0200] "GET /c HTTP/1.1" 302 0"#;
    let messages = [
        format!("[{row},{row}]"),
        format!("{row}\n{{broken\n{row}\n"),
        row.clone(),
        log.into(),
        "[]".into(),
        "\0\0\0\0\u{7}\u{2}a".into(),
    ];
    topics.produce("clicks", messages.iter().map(|message| (0, &**message)));
    let server =
        Server::start(&scratch, &format!("--kafka {} --topic clicks --id-from row --set ad_id=a", topics.0));
    eventually(|| server.source("kafka/default/clicks")["offsets"]["0"] == 6);
    assert_eq!(
        (server.totals(), server.source("kafka/default/clicks")["skipped"].take()),
        ([8, 6, 0, 0], json!(1))
    );
    let rejects = server.get("/v1/rejects")["rejects"].take();
    assert_eq!([&rejects[0]["offset"], &rejects[1]["offset"]], [5, 1]);
    assert!(rejects[0]["message"].as_str().unwrap().contains("--schema-registry"));
}

//! Tests messages that Confluent's own serializers have written, on a real broker and behind a schema registry.

use std::process::{Command, Stdio};

use serde_json::json;

use super::{Server, eventually};
use crate::broker::Broker;
use crate::certificates::write_certificates;
use crate::harness::Scratch;
use crate::tools::{Daemon, Port, python, wait_for_port};

#[test]
fn avro_protobuf_and_json_schema_count_as_their_json_does_and_wait_for_the_registry() {
    let (scratch, port, (_broker, topics)) = (Scratch::new(), Port::free(), Broker::start(""));
    write_certificates(&scratch);
    let script = |arguments: &[&str]| {
        let mut command = Command::new(python());
        command
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/serve/registry.py"))
            .args(arguments)
            .current_dir(scratch.path(""));
        command
    };
    let start_registry = || {
        let daemon = Daemon(script(&["serve", &port.0.to_string()]).stderr(Stdio::null()).spawn().unwrap());
        wait_for_port(&port, String::new);
        daemon
    };
    let registry = start_registry();
    let output = script(&["produce", &format!("https://{port}"), &topics.0]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    drop(registry);

    let (reading, metrics) = ("--set pricing=cpc --map country=place.country", "clicks,impressions,cost");
    let expected = scratch
        .run(&format!("aggregate expected.jsonl {reading} --by ad_id,country,device --metrics {metrics}"))
        .stdout;
    assert!(
        expected.contains("\n2,US,tablet,2026-05-28T20:28:00Z,") && expected.lines().count() > 50,
        "{expected}"
    );
    let start = |topic: &str, password: &str, flags: &str| {
        let ca = "--kafka-property https.ca.location=ca.pem";
        let kafka = format!(
            "--kafka {} --topic {topic} --schema-registry https://tester:{password}@{port} {ca}",
            topics.0
        );
        Server::spawn(
            scratch.command(&format!("serve --data-dir {topic} --listen 127.0.0.1:0 {kafka} {flags}")),
        )
    };
    let is_paused = |server: &Server, cause: &str| {
        let source = server.source("kafka/default/avro");
        source["state"] == "paused"
            && source["problem"].as_str().is_some_and(|problem| problem.contains(cause))
    };
    let server = start("avro", "hush", reading);
    eventually(|| is_paused(&server, "refused"));
    let registry = start_registry();
    eventually(|| is_paused(&server, "user:password@"));
    assert!(server.totals()[0] == 0 && !server.log().contains("hush"));
    drop((server, registry));

    let avro = start("avro", "p%40ss", reading);
    eventually(|| is_paused(&avro, "refused"));
    let _registry = start_registry();
    let poison = start("poison", "p%40ss", reading);
    let fields = ["event_id", "ad_id", "ts", "type", "price", "device"]
        .map(|name| format!("{name}=after.{name},"))
        .concat();
    let changes = format!("--set pricing=cpc --where op!=d --map {fields}country=after.place.country");
    for server in [
        avro,
        start("protobuf", "p%40ss", reading),
        start("json", "p%40ss", reading),
        start("debezium", "p%40ss", &changes),
    ] {
        eventually(|| server.totals()[0] >= 250);
        let counts = format!(
            "/v1/counts?from=2026-01-01&step=1m&by=ad_id,country,device&metrics={metrics}&format=csv"
        );
        assert_eq!(server.call("GET", &counts, &[], b"").text, expected, "{}", server.get("/v1/rejects"));
        assert_eq!(server.totals()[1..3], [200, 50]);
    }

    let has_paused = |problem: &str| problem.contains("cannot be used") && problem.contains("POST /v1/gaps");
    eventually(|| poison.source("kafka/default/poison")["problem"].as_str().is_some_and(has_paused));
    poison.post("/v1/gaps?source=kafka/default/poison", "").is(200);
    eventually(|| poison.totals()[0] == 4);
    let rejects = poison.get("/v1/rejects")["rejects"].take();
    let causes = [&rejects[1], &rejects[2]].map(|it| it["message"].as_str().unwrap());
    assert!(causes[0].contains("no schema 999") && causes[1].contains("does not fit schema"), "{rejects}");
    assert_eq!(
        (poison.totals()[1], poison.source("kafka/default/poison")["state"].take()),
        (1, json!("reading"))
    );
}

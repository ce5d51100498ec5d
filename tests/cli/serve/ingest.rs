//! Tests posting events over HTTP, rejected rows, and the limits on bodies, connections and the queue.

use serde_json::json;

use super::{Server, eventually, now_seconds, read_all};
use crate::harness::{Scratch, gzip};

fn click(id: u32) -> String {
    json!({"click_id": id, "ad_id": "a", "ts": now_seconds()}).to_string()
}

#[test]
fn every_form_of_body_is_visible_once_acknowledged() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "");
    let bodies = [
        click(1).replace(',', ",\n").into_bytes(),
        format!("[{},{}]", click(1), click(2)).into_bytes(),
        format!("{}\n{}\n", click(2), click(3)).into_bytes(),
        format!("click_id,ad_id,ts\n4,a,{}", now_seconds()).into_bytes(),
        gzip(click(5).as_bytes()),
    ];
    for (clicks, body) in (1..).zip(bodies) {
        let epoch = server.post("/v1/events", body).is(200).json["epoch"].as_u64();
        let counts = server.get("/v1/counts");
        assert_eq!((&counts["total"], &counts["step"]), (&json!({"clicks": clicks}), &json!("1m")));
        assert!(counts["epoch"].as_u64() >= epoch);
    }
    let last = click(6);
    let (start, end) = last.split_at(9);
    let head = "POST /v1/clicks HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\ntransfer-encoding: chunked\r\n\r\n";
    let answer = read_all(
        server.raw(format!("{head}9\r\n{start}\r\n{:x}\r\n{end}\r\n0\r\n\r\n", end.len()).as_bytes()),
    );
    assert!(answer.contains(r#"{"accepted":1,"rejected":0,"errors":[],"epoch":"#), "{answer}");
    assert_eq!(server.totals(), [8, 6, 2, 0]);
    assert_eq!(server.get("/v1/top?last=5m")["rows"], json!([{"ad_id": "a", "clicks": 6}]));
}

#[test]
fn rejected_rows_are_reported_counted_and_kept_within_a_bound_across_restarts() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "");
    let future = json!({"click_id": "f", "ad_id": "a", "ts": now_seconds() + 3600});
    let answer = server.post("/v1/clicks", format!("{}\nnonsense\n{future}", click(1))).is(200).json;
    assert_eq!((&answer["accepted"], &answer["rejected"]), (&json!(1), &json!(2)));
    assert_eq!(
        (&answer["errors"][1]["line"], &answer["errors"][1]["reason"]),
        (&json!(3), &json!("future_timestamp"))
    );
    let answer = server
        .post("/v1/clicks", "{\"ad_id\":\"a\"}\n".repeat(1200))
        .fails(400, "all_rejected", "no ts")
        .json;
    assert_eq!(answer["rejected"], 1200);
    server.post("/v1/clicks", "app,when\n1,2").fails(400, "bad_body", "the columns found are: app, when");
    server.post("/v1/clicks", &gzip(click(2).as_bytes())[..30]).fails(400, "bad_body", "cut short");
    server.post("/v1/clicks", future.to_string()).is(400);
    server.post("/v1/clicks", click(3).replace('}', ",\"diff\":-1}")).fails(
        400,
        "bad_body",
        "/v1/corrections",
    );
    drop(server);

    let server = Server::start(&scratch, "");
    assert_eq!(server.totals(), [1204, 1, 0, 0]);
    assert_eq!(
        server.get("/v1/status")["rejected"],
        json!({"malformed": 1, "missing_field": 1200, "future_timestamp": 2})
    );
    let rejects = server.get("/v1/rejects?reason=future_timestamp");
    assert_eq!(
        [&rejects["total"], &rejects["kept"], &rejects["rejects"][0]["row"]],
        [&json!(1203), &json!(1000), &json!(future.to_string())]
    );
    let metrics = server.call("GET", "/metrics", &[], b"").is(200).text;
    for line in [
        "clicktally_rejected_total{reason=\"missing_field\"} 1200",
        "clicktally_dead_letters_dropped_total 203",
    ] {
        assert!(metrics.contains(line), "{metrics}");
    }
}

#[test]
fn bodies_that_are_too_large_or_too_slow_are_refused() {
    let scratch = Scratch::new();
    scratch.write("config", "[limits]\nbody = \"4KiB\"\nunpacked_body = \"64KiB\"\ntimeout = \"1s\"");
    let server = Server::start(&scratch, "--config config");
    let rows = |count| (click(1) + "\n").repeat(count);
    server.post("/v1/clicks", rows(50_000)).fails(413, "too_large", "4096 bytes");
    server.post("/v1/clicks", gzip(rows(2000).as_bytes())).fails(413, "too_large", "unpacks");
    server.call("POST", "/v1/clicks", &[("content-encoding", "br")], b"x").is(415);
    let head = "POST /v1/clicks HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n";
    let chunked = server.raw(
        format!("{head}transfer-encoding: chunked\r\n\r\n2000\r\n{}\r\n0\r\n\r\n", " ".repeat(0x2000))
            .as_bytes(),
    );
    let (slow_body, slow_head) = (
        server.raw(format!("{head}content-length: 99\r\n\r\n{}", click(1)).as_bytes()),
        server.raw(head.as_bytes()),
    );
    assert!(read_all(chunked).starts_with("HTTP/1.1 413"));
    assert!(read_all(slow_body).starts_with("HTTP/1.1 408"));
    assert!(!read_all(slow_head).contains("200"));
    assert_eq!(server.totals(), [0; 4]);
}

#[test]
fn connections_over_the_limit_are_told_so() {
    let scratch = Scratch::new();
    let server = Server::start(scratch.write("config", "[limits]\nconnections = 4"), "--config config");
    let health =
        || read_all(server.raw(b"GET /healthz HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n"));
    // A connection that has just closed may still have its seat, so go on until the held ones have them all.
    let mut held = Vec::new();
    eventually(|| {
        held.push(server.raw(b"GET"));
        held.len() >= 4 && health().contains("connections_full")
    });
    drop(held);
    eventually(|| health().starts_with("HTTP/1.1 200"));
}

#[test]
fn a_full_queue_answers_429_and_counts_it_and_takes_nothing_of_that_batch() {
    let scratch = Scratch::new();
    let server = Server::start(scratch.write("config", "[limits]\nqueue = \"1B\""), "--config config");
    let (mut accepted, mut refused, mut rounds) = (0, 0, 0..);
    eventually(|| {
        let first = rounds.next().unwrap() * 8;
        let body = |batch: u32| (0..200).map(|row| click(batch * 200 + row) + "\n").collect::<String>();
        let answers: Vec<_> = std::thread::scope(|scope| {
            let posts: Vec<_> = (first..first + 8)
                .map(body)
                .map(|body| scope.spawn(|| server.post("/v1/clicks", body)))
                .collect();
            posts.into_iter().map(|post| post.join().unwrap()).collect()
        });
        for answer in answers {
            if answer.status == 200 {
                accepted += 200;
            } else {
                assert_eq!(answer.fails(429, "queue_full", "retry").headers["retry-after"], "1");
                refused += 1;
            }
        }
        refused > 0
    });
    assert_eq!(server.totals(), [accepted, accepted, 0, 0]);
    let metrics = server.call("GET", "/metrics", &[], b"").text;
    assert!(
        metrics.contains(&format!("clicktally_refused_total{{reason=\"queue_full\"}} {refused}\n")),
        "{metrics}"
    );
}

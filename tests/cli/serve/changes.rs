//! Tests `/v1/changes`, the stream of diffs that clients subscribe to.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Read};
use std::net::TcpStream;

use serde_json::Value;

use super::{Server, T0, eventually};
use crate::harness::Scratch;

/// A client of the server-sent events on `/v1/changes`.
struct Subscriber(BufReader<TcpStream>);

impl Subscriber {
    fn open(server: &Server, query: &str, cursor: Option<u64>) -> Self {
        let cursor = cursor.map(|epoch| format!("last-event-id: {epoch}\r\n")).unwrap_or_default();
        // The request uses HTTP/1.0, so that the body is not chunked.
        let mut stream = BufReader::new(
            server.raw(format!("GET /v1/changes?{query} HTTP/1.0\r\n{cursor}\r\n").as_bytes()),
        );
        assert!(stream.by_ref().lines().next().unwrap().unwrap().contains(" 200 "));
        Self(stream)
    }

    /// Reads the next event, and returns its name and data.
    fn next(&mut self) -> (String, Value) {
        let mut field = |name| {
            (&mut self.0).lines().find_map(|line| Some(line.unwrap().strip_prefix(name)?.to_owned())).unwrap()
        };
        (field("event: "), serde_json::from_str(&field("data: ")).unwrap())
    }
}

fn rows(answer: &Value) -> BTreeSet<String> {
    answer["rows"].as_array().unwrap().iter().map(Value::to_string).collect()
}

/// Applies an event's diffs to the rows that a client holds. Fails on a repeated insert or a missing row.
fn apply(held: &mut BTreeSet<String>, event: &Value) {
    for mut row in event["rows"].as_array().unwrap().iter().cloned() {
        let diff = row.as_object_mut().unwrap().shift_remove("diff").unwrap();
        assert!(
            if diff == 1 { held.insert(row.to_string()) } else { held.remove(&row.to_string()) },
            "{event}"
        );
    }
}

#[test]
fn a_client_that_applies_the_diffs_holds_what_the_query_returns_at_each_epoch() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "--clock event --grace 1m");
    let first = server.clicks(&[("a", "a0", 0), ("b", "a0", 1)]);
    let queries =
        [("last=4m&by=ad_id", "/v1/counts?last=4m&by=ad_id"), ("last=5m&top=2", "/v1/top?last=5m&n=2")];
    let live = queries.map(|(query, _)| Subscriber::open(&server, query, None));
    // The window slides, minutes settle, late clicks come, and some are voided.
    let mut last = first;
    for round in 1..16 {
        let [x, y, late] = ["x", "y", "late"].map(|id| format!("{id}{round}"));
        last = server.clicks(&[
            (&x, &format!("a{}", round % 4), round * 40),
            (&y, "a1", round * 40),
            (&late, "a2", round * 40 - 130),
        ]);
        if round % 4 == 0 {
            server.post("/v1/corrections", format!("click_id,diff\ny{round},-1\nlate{round},-1")).is(200);
        }
    }
    for ((query, path), mut subscriber) in queries.into_iter().zip(live) {
        let at = |epoch: u64| rows(&server.get(&format!("{path}&as_of={epoch}")));
        let (name, snapshot) = subscriber.next();
        let mut held = rows(&snapshot);
        assert_eq!((name.as_str(), &held), ("snapshot", &at(first)));
        for epoch in first + 1..=last {
            if at(epoch) != held {
                let (name, event) = subscriber.next();
                assert_eq!((name.as_str(), event["epoch"].as_u64()), ("diff", Some(epoch)));
                apply(&mut held, &event);
                assert_eq!(held, at(epoch));
            }
            if epoch == first + 9 {
                subscriber = Subscriber::open(&server, query, Some(epoch));
            }
        }
        assert_eq!(Subscriber::open(&server, query, Some(last + 99)).next().0, "snapshot");
    }
}

#[test]
fn a_slow_client_is_cut_off_with_a_point_to_resume_from() {
    let scratch = Scratch::new();
    let server = Server::start(
        scratch.write("config", "[limits]\nhistory = \"1KiB\"\nsubscribers = 1"),
        "--config config",
    );
    let query = "from=2026-01-01&step=all&by=ad_id";
    let mut subscriber = Subscriber::open(&server, query, None);
    server.call("GET", "/v1/changes", &[], b"").fails(429, "subscribers_full", "too many");
    // Many megabytes of diffs, while it reads none.
    for round in 0..40 {
        let rows: String = (0..400).map(|ad| format!("{round}-{ad},{ad:01000},{T0}\n")).collect();
        server.post("/v1/clicks", format!("click_id,ad_id,ts\n{rows}")).is(200);
    }
    let mut last = Value::Null;
    let cutoff = loop {
        match subscriber.next() {
            (name, event) if name == "cutoff" => break event,
            (_, mut event) => last = event["epoch"].take(),
        }
    };
    assert_eq!(cutoff["error"]["code"], "too_slow");
    assert!(cutoff["resume_from"].as_u64() >= last.as_u64() && last.is_u64());
    eventually(|| server.call("GET", "/metrics", &[], b"").text.contains("clicktally_subscribers 0"));
    let mut subscriber = Subscriber::open(&server, query, cutoff["resume_from"].as_u64());
    assert_eq!(subscriber.next().1["rows"][0]["clicks"], 40);
    server.stop();
    assert_eq!(subscriber.next().1["error"]["code"], "shutting_down");
}

#[test]
fn an_event_id_of_another_history_starts_with_a_snapshot() {
    let first_event = |server: &Server, id: &str| {
        let request = format!("GET /v1/changes?from=2026-01-01 HTTP/1.0\r\nlast-event-id: {id}\r\n\r\n");
        let mut lines = BufReader::new(server.raw(request.as_bytes())).lines().map(Result::unwrap);
        let name = lines.find_map(|line| Some(line.strip_prefix("event: ")?.to_owned())).unwrap();
        (name, lines.next().unwrap().strip_prefix("id: ").unwrap().to_owned())
    };
    let (original, replaced) = (Scratch::new(), Scratch::new());
    let server = Server::start(&original, "--clock event");
    server.clicks(&[("1", "a", 0)]);
    let (_, id) = first_event(&server, "");
    drop(server);
    for (scratch, expected) in [(&original, "diff"), (&replaced, "snapshot")] {
        let server = Server::start(scratch, "--clock event");
        ["2", "3"].iter().for_each(|id| _ = server.clicks(&[(id, "a", 0)]));
        assert_eq!(first_event(&server, &id).0, expected);
    }
}

#[test]
fn subscribers_who_join_one_query_at_different_epochs_each_get_every_diff_once() {
    let scratch = Scratch::new();
    let (server, query) = (Server::start(&scratch, "--clock event"), "from=2026-01-01&step=all");
    let mut subscribers = Vec::new();
    for id in ["1", "2", "3"] {
        let epoch = server.clicks(&[(id, "a", 0)]);
        subscribers.extend([None, Some(epoch - 1)].map(|cursor| Subscriber::open(&server, query, cursor)));
    }
    server.clicks(&[("4", "a", 0)]);
    for (index, mut subscriber) in (0..).zip(subscribers) {
        for clicks in index / 2 + 1..=4 {
            assert_eq!(
                subscriber.next().1["rows"].as_array().unwrap().last().unwrap()["clicks"],
                clicks,
                "{index}"
            );
        }
    }
}

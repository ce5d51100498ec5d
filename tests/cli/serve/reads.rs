//! Tests the server's queries, reads of past epochs with `as_of`, and the clock and watermark.

use serde_json::json;

use super::{ALL, Server, T0, eventually, now_seconds};
use crate::harness::Scratch;

#[test]
fn counts_top_and_values() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "");
    server.post("/v1/clicks", include_str!("../../../examples/clicks.csv")).is(200);
    let mut counts =
        server.get("/v1/counts?from=2026-05-28T20:26:30Z&to=2026-05-28T20:31:01Z&country=us&country=FR");
    counts["epoch"].take();
    let rows = json!([{"time": "2026-05-28T20:26:00Z", "clicks": 3, "settled": true}, {"time": "2026-05-28T20:31:00Z", "clicks": 1, "settled": true}]);
    let range = ("2026-05-28T20:26:00Z", "2026-05-28T20:32:00Z");
    assert_eq!(
        counts,
        json!({"epoch": null, "from": range.0, "to": range.1, "step": "1m", "total": {"clicks": 4}, "rows": rows})
    );
    let day = "from=2026-05-29&to=2026-05-30&tz=Asia/Kolkata";
    assert_eq!(
        server.get(&format!("/v1/counts?{day}"))["rows"][1],
        json!({"time": "2026-05-28T20:30:00Z", "clicks": 2, "settled": true})
    );
    assert_eq!(server.get(&format!("/v1/counts?{day}&fill=zero"))["rows"].as_array().unwrap().len(), 24);
    assert_eq!(server.get("/v1/counts?from=2026-05-01&to=2026-05-08")["step"], "1d");
    assert_eq!(server.get("/v1/counts")["rows"], json!([]));
    assert_eq!(
        server.get("/v1/counts?from=2026-05-28T22:30:00+02:00&to=2026-05-30&tz=+05:30")["total"]["clicks"],
        2
    );

    let csv = server.call("GET", &format!("/v1/counts?{ALL}&by=ad_id&format=csv"), &[], b"").is(200);
    assert_eq!(
        (csv.text.as_str(), csv.headers["content-type"].as_bytes()),
        ("ad_id,clicks\nshoes,4\ntents,2\n", &b"text/csv; charset=utf-8"[..])
    );
    assert_eq!(
        server.get(&format!("/v1/top?{day}&n=2&by=device"))["rows"],
        json!([{"device": "mobile", "clicks": 4}, {"device": "desktop", "clicks": 1}])
    );
    assert_eq!(server.get("/v1/values?field=country&prefix=d")["values"], json!(["DE"]));
    let page = server.get("/v1/values?field=device&limit=1&after=desktop");
    assert_eq!((&page["values"], &page["more"]), (&json!(["mobile"]), &json!(true)));
}

#[test]
fn bad_requests_say_what_is_wrong() {
    let scratch = Scratch::new();
    let server = Server::start(scratch.write("config", "[limits]\nrows = 2"), "--config config");
    server.clicks(&[("1", "a", 0), ("2", "b", 0), ("3", "c", 0)]);
    for (path, status, code, message) in [
        ("/v1/counts?adid=1", 400, "bad_parameter", "unknown parameter \"adid\""),
        ("/v1/status?x", 400, "bad_parameter", "takes min_epoch"),
        ("/healthz?x", 400, "bad_parameter", "takes none"),
        ("/v1/counts?last=1h&last=2h", 400, "bad_parameter", "given twice"),
        ("/v1/counts?step=7s", 400, "bad_parameter", "step: "),
        ("/v1/top?n=0", 400, "bad_parameter", "from 1 to 10000"),
        ("/v1/values", 400, "bad_parameter", "field: "),
        ("/v1/counts?as_of=99", 400, "bad_parameter", "has not happened"),
        ("/v1/counts?from=2026-01-01&by=ad_id", 400, "too_many_rows", "over 2 rows"),
        ("/v1/counts?last=999999d&step=1m&fill=zero", 400, "too_many_rows", "over 2 rows"),
        ("/v1/nothing", 404, "not_found", "/openapi.json"),
        ("/v1/clicks", 405, "method_not_allowed", "POST"),
    ] {
        server.call("GET", path, &[], b"").fails(status, code, message);
    }
}

#[test]
fn as_of_gives_the_answer_as_it_stood_across_a_restart_until_it_is_gone() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "");
    let paths = [format!("/v1/counts?{ALL}&by=ad_id"), "/v1/top?from=2026-01-01".to_owned()];
    let mut answers = Vec::new();
    // Each copy is earlier than the one before, and moves the click to another ad.
    for (seconds, ad) in [(9, "a"), (8, "b"), (7, "c"), (6, "d")] {
        server.clicks(&[("moving", ad, seconds), (ad, "fixed", 0)]);
        answers.extend(paths.iter().map(|path| (path, server.get(path))));
    }
    server.stop();
    let server = Server::start(&scratch, "--workers 3");
    for (path, answer) in &answers {
        assert_eq!(&server.get(&format!("{path}&as_of={}", answer["epoch"])), answer);
    }
    server.stop();
    let server = Server::start(scratch.write("config", "[limits]\nhistory = \"1KiB\""), "--config config");
    server.call("GET", &format!("/v1/counts?as_of={}", answers[0].1["epoch"]), &[], b"").fails(
        410,
        "gone",
        "the oldest is",
    );
}

#[test]
fn a_minute_settles_by_the_watermark_and_a_late_click_still_counts() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "--grace 5m,conversion=2h");
    let (fresh, old) = (now_seconds() - T0, now_seconds() - T0 - 1800);
    server.clicks(&[("fresh", "a", fresh), ("late", "a", old), ("late", "a", old)]);
    assert_eq!(server.totals(), [3, 2, 1, 1]);
    let settled = |metrics| {
        let counts = server.get(&format!("/v1/counts?metrics={metrics}"));
        counts["rows"].as_array().unwrap().iter().map(|row| row["settled"] == true).collect::<Vec<_>>()
    };
    assert_eq!((settled("clicks"), settled("clicks,conversions")), (vec![true, false], vec![false, false]));
    let watermark: jiff::Timestamp = server.get("/v1/status")["watermark"].as_str().unwrap().parse().unwrap();
    assert!((T0 + fresh - 360..=now_seconds() - 300).contains(&watermark.as_second()));
}

#[test]
fn the_event_clock_ignores_an_outlier_and_windows_slide_when_traffic_stops() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "--clock event --grace 0s");
    server.clicks(&[("1", "a", 58), ("2", "a", 59), ("outlier", "z", 86_400)]);
    let top = |server: &Server, last| server.get(&format!("/v1/top?last={last}"))["rows"].take();
    assert_eq!(top(&server, "1m"), json!([{"ad_id": "a", "clicks": 2}]));
    assert_eq!(server.get("/v1/counts")["rows"][0]["settled"], false);
    drop(server);

    let server = Server::start(
        scratch.write("config", "clock_idle = \"0s\""),
        "--clock event --grace 0s --config config",
    );
    eventually(|| top(&server, "1m") == json!([]));
    assert_eq!(top(&server, "5m"), json!([{"ad_id": "a", "clicks": 2}]));
    assert_eq!(
        server.get("/v1/counts")["rows"],
        json!([{"time": "2026-05-28T20:26:00Z", "clicks": 2, "settled": true}])
    );
}

//! Tests that heavy requests are streamed, shared or refused, and that they give the right counts. `bench limits` measures
//! their memory.

use std::io::{Read, Write};
use std::process::{Command, Stdio};

use clicktally_dataflow::{ALL_TIME, Query, Records, Selection};
use clicktally_engine::Cancellation;
use clicktally_engine::service::{Service, Settings};

use super::{Server, T0, eventually, read_all};
use crate::harness::{Scratch, gzip};

/// Returns clicks on `ads` ads in one minute, each by a user and from a subnet of its own.
fn clicks(numbers: std::ops::Range<u32>, ads: u32) -> String {
    let row = |it: u32| {
        format!("{it},ad{},{},u{it},10.{}.{}.1\n", it % ads, T0 + i64::from(it % 60), it >> 8 & 255, it & 255)
    };
    format!("click_id,ad_id,ts,user_id,ip\n{}", String::from_iter(numbers.map(row)))
}

fn total(server: &Server, metric: &str) -> serde_json::Value {
    server.get(&format!("/v1/counts?from=2026-01-01&step=all&metrics={metric}"))["total"][metric].take()
}

fn under_file_limit(scratch: &Scratch, files: u32, flags: &str) -> Server {
    let script = format!("ulimit -n {files}; exec \"$0\" serve --data-dir data --listen 127.0.0.1:0 {flags}");
    let mut command = Command::new("sh");
    command
        .args(["-c", &script, env!("CARGO_BIN_EXE_clicktally")])
        .current_dir(scratch.path(""))
        .stderr(Stdio::piped());
    Server::spawn(command)
}

#[test]
fn a_block_that_outgrows_memory_is_one_epoch_and_shows_its_progress() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "--fraud --memory 2MiB --clock event");
    server.post("/v1/clicks", clicks(0..20_000, 5000)).is(200);
    server.post("/v1/days/2026-05-28/close?force=true", "").is(200);
    let before = server.get("/v1/status")["epoch"].take();
    let block = "block_ip,from,diff\n10.0.0.0/8,2026-01-01,1";
    let (answer, mut seen) = std::thread::scope(|scope| {
        let (posting, mut seen) =
            (scope.spawn(|| server.post("/v1/corrections?id=all", block).is(200).json), Vec::new());
        while !posting.is_finished() {
            assert!([0, 20_000].contains(&total(&server, "invalid_clicks").as_u64().unwrap()));
            seen.push(server.get("/v1/status")["applying"].take());
        }
        (posting.join().unwrap(), seen)
    });
    seen.retain(|it| !it.is_null());
    assert!(
        seen.last()
            .is_some_and(|it| it["cause"] == "correction all" && it["seconds_left"].as_u64() > Some(0)),
        "{seen:?}"
    );
    assert!(seen.is_sorted_by_key(|it| it["percent"].as_u64()));
    assert_eq!((&answer["moved"]["invalid_clicks"], &answer["rows_moved"]), (&20_000.into(), &5000.into()));
    let past =
        server.get(&format!("/v1/counts?from=2026-01-01&step=all&metrics=invalid_clicks&as_of={before}"));
    assert_eq!(past["total"]["invalid_clicks"], 0);
    drop(server);
    let server = Server::start(&scratch, "--fraud --memory 2MiB --clock event");
    assert_eq!(server.get("/v1/billing?day=2026-05-28")["restated"]["invalid_clicks"], 20_000);
    server.call("DELETE", "/v1/corrections/all", &[], b"").is(200);
    assert_eq!(total(&server, "invalid_clicks"), 0);
}

#[test]
fn one_minute_of_one_ad_may_outgrow_memory() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "--fraud --memory 2MiB");
    (0..10)
        .for_each(|round| _ = server.post("/v1/clicks", clicks(round * 1000..(round + 1) * 1000, 1)).is(200));
    drop(server);
    let server = Server::start(&scratch, "--fraud --memory 2MiB");
    // The first row makes click 7 a repeat. The others, with click 0, make 100 clicks from one address.
    let farm = String::from_iter((0..99).map(|id| format!("farm{id},ad0,{T0},,10.0.0.1\n")));
    server.post("/v1/clicks", format!("click_id,ad_id,ts,user_id,ip\nearly,ad0,{T0},u7,\n{farm}")).is(200);
    assert_eq!((server.total(), total(&server, "invalid_clicks")), (10_100.into(), 101.into()));
    server.post("/v1/corrections", "click_id,diff\nearly,-1\nfarm3,-1").is(200);
    assert_eq!((total(&server, "invalid_clicks"), total(&server, "unique_users")), (0.into(), 10_000.into()));
}

#[test]
fn a_large_body_is_logged_in_parts_or_not_at_all() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "--memory 8MiB --clock event");
    let body = gzip((clicks(0..80_000, 10) + "no row\n").as_bytes());
    server.post("/v1/clicks", &body[..body.len() - 100]).is(400);
    assert_eq!(server.totals()[0], 0);
    let answer = server.post("/v1/clicks", body).is(200).json;
    assert_eq!((&answer["accepted"], &answer["errors"][0]["line"]), (&80_000.into(), &80_002.into()));
    assert!(answer["epoch"].as_u64() > Some(2), "{answer}");
    assert_eq!(server.totals()[..3], [80_001, 80_000, 0]);
}

#[test]
fn a_diff_file_over_the_limit_is_refused_before_it_is_logged() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "--memory 512MiB");
    let voids = String::from_iter((0..=524_288).map(|id| format!("{id},-1\n")));
    server.post("/v1/corrections", format!("click_id,diff\n{voids}")).fails(
        413,
        "too_large",
        "may have 524288 rows",
    );
    assert_eq!(server.get("/v1/corrections")["corrections"], serde_json::json!([]));
}

#[test]
fn answers_that_are_not_read_wait_in_files_and_are_whole_when_they_are() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "--memory 8MiB");
    let rows = String::from_iter((0..6000).map(|ad| format!("{ad},{ad:01000},{T0}\n")));
    server.post("/v1/clicks", format!("click_id,ad_id,ts\n{rows}")).is(200);
    let query = "/v1/counts?from=2026-01-01&step=all&by=ad_id&format=csv";
    let stalled = [(); 4].map(|()| {
        let stream = server
            .raw(format!("GET {query} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n").as_bytes());
        stream.peek(&mut [0]).map(|_| stream).unwrap()
    });
    let open = std::fs::read_dir(format!("/proc/{}/fd", server.child.id())).unwrap();
    let paths = open.filter_map(|it| it.unwrap().path().read_link().ok());
    assert!(paths.filter(|it| it.to_string_lossy().ends_with("(deleted)")).count() >= 3);
    let expected = server.call("GET", query, &[], b"").is(200).text;
    assert_eq!(expected.lines().count(), 6001);
    for answer in stalled.map(read_all) {
        assert!(
            answer.contains("text/csv") && answer.contains("clicktally-epoch") && answer.ends_with(&expected)
        );
    }
}

#[test]
fn idle_connections_give_way_to_a_new_request() {
    let scratch = Scratch::new();
    let server = under_file_limit(&scratch, 512, "");
    assert!(server.log().contains("allows only 128 connections"));
    let mut subscriber = server.raw(b"GET /v1/changes?from=2026-01-01 HTTP/1.0\r\n\r\n");
    subscriber.peek(&mut [0]).unwrap();
    let mut idle = Vec::from_iter((0..300).map(|_| server.raw(b"")));
    idle.iter_mut().step_by(2).for_each(|stream| drop(stream.write_all(b"GET /he")));
    eventually(|| super::call(&server.address, "GET", "/healthz", &[], b"").is_ok_and(|it| it.status == 200));
    server.clicks(&[("1", "a", 0)]);
    // A stream is not idle, so it is still there.
    let mut seen = Vec::new();
    eventually(|| {
        (&mut subscriber).take(1).read_to_end(&mut seen).unwrap() > 0 && seen.ends_with(b"event: diff")
    });
}

#[test]
fn there_may_be_more_days_than_open_files() {
    let scratch = Scratch::new();
    let rows = String::from_iter((0..600).map(|day| format!("{day},a,{},u{day}\n", T0 - day * 86_400)));
    let server = under_file_limit(&scratch, 400, "--memory 1KiB");
    server.post("/v1/clicks", format!("click_id,ad_id,ts,user_id\n{rows}")).is(200);
    eventually(|| server.call("GET", "/metrics", &[], b"").text.contains("clicktally_state_layers 601"));
    server.stop();
    let server = under_file_limit(&scratch, 400, "--memory 1KiB");
    assert_eq!(
        server.get("/v1/counts?from=2000-01-01&step=all&metrics=unique_users")["total"]["unique_users"],
        600
    );
}

#[test]
fn a_checkpoint_does_not_grow_with_the_corrections() {
    let scratch = Scratch::new();
    let mut sizes = Vec::new();
    for numbers in [0..2, 2..60] {
        let server = Server::start(&scratch, "--memory 1KiB --clock event");
        numbers.for_each(|it| {
            _ = server
                .post(&format!("/v1/corrections?id={it}"), format!("ad_id,time,diff\na{it},{T0},1"))
                .is(200)
        });
        server.call("DELETE", "/v1/corrections/1", &[], b"").is(200);
        eventually(|| {
            server.get("/v1/status")["storage"]["checkpoint_epoch"] == server.get("/v1/status")["epoch"]
        });
        server.stop();
        let files = scratch.path("data/state").read_dir().unwrap().map(|it| it.unwrap().path());
        sizes.extend(
            files.filter(|it| it.extension().unwrap() == "checkpoint").map(|it| it.metadata().unwrap().len()),
        );
    }
    assert!(sizes[1] < sizes[0] + 400, "{sizes:?}");
    let server = Server::start(&scratch, "--clock event");
    let listed = server.get("/v1/corrections")["corrections"].take();
    assert_eq!(
        (&listed[1]["status"], &listed[59]["id"], server.total()),
        (&"reverted".into(), &"59".into(), 59.into())
    );
}

#[test]
fn an_idle_server_seals_its_state_so_that_its_memory_falls() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "--memory 128MiB");
    let epoch = server.post("/v1/clicks", clicks(0..20_000, 10)).is(200).json["epoch"].as_u64();
    eventually(|| server.get("/v1/status")["storage"]["checkpoint_epoch"].as_u64() >= epoch);
}

#[test]
fn a_scan_stops_once_it_is_cancelled() {
    let (scratch, cancellation) = (Scratch::new(), Cancellation::default());
    Server::start(&scratch, "").post("/v1/clicks", clicks(0..100, 1)).is(200);
    let service = Service::open(&scratch.path("data"), Settings::default()).unwrap();
    let (scanner, mut visited) = (service.scanner().unwrap(), 0);
    let select = || scanner.select(&Selection::Users(Query::default()), 100);
    assert_eq!(cancellation.run(select).unwrap().iter().map(Records::len).sum::<usize>(), 100);
    let scanned = cancellation.run(|| {
        service.raw_events()?.scan(&ALL_TIME, |_| {
            visited += 1;
            cancellation.cancel();
            Ok(())
        })
    });
    assert_eq!((scanned.is_err(), visited, cancellation.run(select).is_err()), (true, 1, true));
}

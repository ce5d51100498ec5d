//! Tests history that has been sealed to disk: late events, corrections, new rules, the horizon and retention.

use clicktally_dataflow::Rules;
use serde_json::{Value, json};

use super::oracle::{FRAUD, Traffic};
use super::{Server, T0, TINY, eventually};
use crate::harness::Scratch;

const DAY: i64 = 86_400;

#[test]
fn a_backfill_in_any_order_runs_beside_live_traffic_and_new_rules_restate_it() {
    let scratch = Scratch::new();
    let mut traffic = Traffic::generate(&scratch, &format!("--clicks 8000 --span 6d {FRAUD}"));
    for (index, file) in traffic.batches.chunks(25).enumerate() {
        scratch.write(&format!("old/{}.jsonl", index * 5 % 8), file.join("\n") + "\n");
    }
    let live =
        Traffic::generate(&scratch, &format!("--seed 2 --clicks 2000 --start 2026-02-01T00:00:00Z {FRAUD}"));
    let server = Server::start(&scratch, TINY);
    std::thread::scope(|scope| {
        scope.spawn(|| scratch.run(&format!("send old --url http://{}", server.address)).prints(0, &[]));
        live.post(&server);
    });
    traffic.batches.extend(live.batches);
    traffic.corrections = live.corrections;
    traffic.check(&server, Rules::default());
    let epoch = server.get("/v1/status")["epoch"].as_u64().unwrap();
    drop(server);

    scratch.write("rules.toml", "[fraud]\nfrom = \"2025-01-01\"");
    let server = Server::start(&scratch, &format!("{TINY} --config rules.toml --workers 3"));
    traffic.check(&server, Rules::ALL);
    assert!(
        server.get("/v1/status")["epoch"].as_u64() > Some(epoch + 4),
        "it took one epoch, and its memory"
    );
}

#[test]
fn a_sealed_click_is_copied_moved_and_voided_like_any_other() {
    let scratch = Scratch::new();
    let sealed = |server: Server| {
        let epoch = server.get("/v1/status")["epoch"].as_u64();
        eventually(|| server.get("/v1/status")["storage"]["checkpoint_epoch"].as_u64() >= epoch);
        drop(server);
        Server::start(&scratch, "--memory 1KiB --clock event")
    };
    let top = |server: &Server, day: &str| {
        server.get(&format!("/v1/top?from=2026-05-{day}&to=2026-05-29"))["rows"].take()
    };
    let server = Server::start(&scratch, "--memory 1KiB --clock event");
    server.clicks(&[("1", "a", 0), ("2", "a", 0), ("3", "b", 0), ("4", "z", 40 * DAY), ("5", "z", 40 * DAY)]);
    let server = sealed(server);
    server.clicks(&[("1", "b", 5), ("2", "b", -DAY)]);
    let server = sealed(server);
    assert_eq!(top(&server, "28"), json!([{"ad_id": "a", "clicks": 1}, {"ad_id": "b", "clicks": 1}]));
    assert_eq!(top(&server, "27")[0], json!({"ad_id": "b", "clicks": 2}));
    assert_eq!(server.get("/v1/top?last=1h")["rows"], json!([{"ad_id": "z", "clicks": 2}]));
    let voided = server.post("/v1/corrections?id=fix", "click_id,diff\n2,-1\n3,-1").is(200).json;
    assert_eq!((&voided["moved"]["clicks"], &voided["unknown"]), (&json!(-2), &json!(0)));
    let server = sealed(server);
    assert_eq!(top(&server, "27"), json!([{"ad_id": "a", "clicks": 1}]));
    assert_eq!(server.call("DELETE", "/v1/corrections/fix", &[], b"").is(200).json["moved"]["clicks"], 2);
    assert_eq!(server.totals()[..3], [7, 5, 2]);
}

#[test]
fn behind_the_horizon_counts_are_frozen_and_retention_deletes_what_it_is_told() {
    let scratch = Scratch::new();
    let flags = format!("{TINY} --clock event --horizon 2d --retention raw=3d,minutes=4d,hours=6d,days=8d");
    let server = Server::start(&scratch, &flags);
    server.post("/v1/corrections?id=old", format!("ad_id,time,diff\nb,{T0},5")).is(200);
    let pass = |day: i64| {
        server.clicks(&[(&format!("{day}a"), "z", day * DAY), (&format!("{day}b"), "z", day * DAY)]);
        let horizon = jiff::Timestamp::from_second(T0 + (day - 2) * DAY).unwrap().to_string();
        eventually(|| server.get("/v1/status")["horizon"] == *horizon);
    };
    let first_day = |step: &str| {
        server.call("GET", &format!("/v1/counts?from=2026-05-28&to=2026-05-29&step={step}"), &[], b"")
    };
    server.clicks(&[("1", "a", 0), ("2", "a", 0)]);
    pass(3);
    let late =
        server.post("/v1/clicks", format!("click_id,ad_id,ts\n1,a,{}\n9,a,{T0}", T0 + 3 * DAY)).is(200).json;
    assert_eq!((&late["errors"][0]["reason"], &late["errors"][0]["line"]), (&json!("expired"), &json!(3)));
    assert_eq!(server.totals()[..3], [6, 5, 0], "the forgotten id counts anew");
    server
        .post("/v1/corrections", format!("click_id,ad_id,ts,diff\n8,a,{T0},1"))
        .fails(409, "expired", "frozen");
    assert_eq!(server.post("/v1/corrections", "click_id,diff\n2,-1").is(200).json["unknown"], 1);
    first_day("1m&metrics=unique_users").fails(410, "gone", "horizon");
    assert_eq!(first_day("1m").is(200).json["total"]["clicks"], 7);
    server.wait_for_archive();
    assert!(scratch.path("data/archive/events/date=2026-05-28").exists());
    scratch.copy("data/archive", "whole");

    // An epoch never changes, so what is deleted is gone only from the next.
    let next_epoch = || server.post("/v1/clicks", "{").status == 400;
    for (day, gone, kept) in [(5, "1m", "1h"), (7, "1h", "1d")] {
        pass(day);
        eventually(|| next_epoch() && first_day(gone).status == 410);
        assert_eq!(first_day(kept).is(200).json["total"]["clicks"], 7);
    }
    server.post("/v1/corrections", format!("ad_id,time,diff\na,{T0},1")).fails(409, "expired", "retention");
    server.call("DELETE", "/v1/corrections/old", &[], b"").fails(409, "expired", "retention");
    pass(9);
    eventually(|| next_epoch() && first_day("1d").json["warnings"].is_array());
    assert_eq!(first_day("1d").json["total"]["clicks"], 0);
    eventually(|| !scratch.path("data/archive/events/date=2026-05-28").exists());
    server.stop();
    scratch.run("check data").prints(0, &[]);
    scratch.copy("data", "stateless");
    std::fs::remove_dir_all(scratch.path("stateless/state")).unwrap();
    assert!(scratch.run("check stateless").stdout.contains("retention has deleted raw events"));
    scratch.run("rebuild --archive data/archive --data-dir other").fails(3, "retention had deleted");
    scratch.run("rebuild --archive whole --data-dir before").prints(0, &[]).says("5 distinct events");

    // Neither comes back when the flags go.
    let server = Server::start(&scratch, "--clock event");
    assert_eq!((server.total(), server.get("/v1/status")["horizon"].is_string()), (Value::from(9), true));
    scratch.run("serve --data-dir x --retention raw=3d").fails(2, "--horizon");
    scratch.run("serve --data-dir x --horizon 1d --retention hours=3d").fails(2, "as long as minutes");
}

#[test]
fn days_that_have_ended_are_compressed_and_still_know_their_ids() {
    for ids in ["", "--ordered-ids"] {
        let scratch = Scratch::new();
        let clicks = scratch.run(&format!("generate --clicks 12000 --copies 0 --span 2d {ids}")).stdout;
        let (flags, lines) = ("--memory 4MiB --clock event", Vec::from_iter(clicks.lines()));
        let post = |server: &Server| {
            lines.chunks(4000).for_each(|it| _ = server.post("/v1/clicks", it.join("\n")).is(200))
        };
        let server = Server::start(&scratch, flags);
        post(&server);
        let epoch = server.get("/v1/status")["epoch"].as_u64();
        eventually(|| server.get("/v1/status")["storage"]["checkpoint_epoch"].as_u64() >= epoch);
        server.clicks(&[("later", "z", 0), ("still later", "z", 0)]);
        server
            .post(
                "/v1/clicks",
                scratch.run("generate --seed 2 --clicks 4000 --copies 0 --start 2026-06-01T00:00:00Z").stdout,
            )
            .is(200);
        let state_bytes = || server.get("/v1/status")["storage"]["state_bytes"].as_u64().unwrap();
        // A click takes about 130 bytes until its day is compressed, and then about 75.
        eventually(|| {
            (1_200_000..1_600_000).contains(&state_bytes())
                && server.get("/v1/status")["storage"]["checkpoint_epoch"].as_u64() > epoch
        });
        drop(server);

        let server = Server::start(&scratch, flags);
        post(&server);
        let id = |line: &str| {
            serde_json::from_str::<Value>(line).unwrap()["click_id"].as_str().unwrap().to_owned()
        };
        let voids = format!("click_id,diff\n{},-1\n{},-1", id(lines[0]), id(lines[7000]));
        assert_eq!(server.post("/v1/corrections", voids).is(200).json["moved"]["clicks"], -2);
        assert_eq!(server.totals()[..3], [28_002, 16_002, 12_000]);
        server.stop();
        scratch.run("check data").prints(0, &[]);
    }
}

#[test]
fn a_damaged_layer_is_refused_with_its_cure() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "--memory 1KiB --clock event");
    let epoch = server.clicks(&[("1", "a", 0)]);
    eventually(|| server.get("/v1/status")["storage"]["checkpoint_epoch"] == epoch);
    server.stop();
    scratch.write("data/state/000000000001.layer", "clicktally-S\x01\0\0\0 and no more");
    scratch.run("serve --data-dir data --listen 127.0.0.1:0").fails(1, "move the folder `state` aside");
    std::fs::remove_dir_all(scratch.path("data/state")).unwrap();
    assert_eq!(Server::start(&scratch, "").total(), 1);
}

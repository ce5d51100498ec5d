//! Tests `reconcile`, `explain`, and the reports on how events arrived.

use clicktally_dataflow::Rules;
use serde_json::{Value, json};

use super::oracle::{FRAUD, Traffic};
use super::{Server, T0, TINY, eventually, now_seconds};
use crate::harness::Scratch;

const DAY: &str = "--from 2026-05-28 --to 2026-05-29";

#[test]
fn raw_records_reconcile_with_what_is_served_and_explain_all_of_it() {
    let scratch = Scratch::new();
    let traffic = Traffic::generate(&scratch, &format!("--clicks 4000 --span 3d {FRAUD}"));
    let server = Server::start(&scratch, &format!("{TINY} --fraud --reconcile-every 1s"));
    traffic.post(&server);
    traffic.check(&server, Rules::ALL);
    let range = "from=2025-12-30&to=2026-01-06";
    let served =
        server.get(&format!("/v1/counts?{range}&step=all&metrics=clicks,invalid_clicks"))["total"].take();
    let recount = server.post(&format!("/v1/reconcile?{range}"), "").is(200).json;
    assert_eq!((&recount["clicks"], &recount["drift_rows"]), (&served["clicks"], &json!(0)));

    let (mut cursor, mut clicks, mut invalid) = (String::new(), 0, 0);
    loop {
        let page = server.get(&format!("/v1/explain?{range}&limit=700{cursor}"));
        assert_eq!((&page["clicks"], &page["warnings"]), (&served["clicks"], &Value::Null));
        let count = |status: &str| {
            page["events"].as_array().unwrap().iter().filter(|it| it["status"] == status).count() as i64
        };
        let adjusted =
            page["adjustments"].as_array().unwrap().iter().map(|it| it["clicks"].as_i64().unwrap());
        clicks += count("counted") + count("invalid") + adjusted.sum::<i64>();
        invalid += count("invalid");
        let Some(next) = page["cursor"].as_str() else { break };
        cursor = format!("&cursor={next}");
    }
    assert!(invalid > 100 && !cursor.is_empty());
    assert_eq!(json!({"clicks": clicks, "invalid_clicks": invalid}), served);

    server.wait_for_archive();
    let ([received, counted, duplicates, _], seams) = (server.totals(), server.get("/v1/seams?last=2h"));
    let sum =
        |name| seams["rows"].as_array().unwrap().iter().map(|row| row[name].as_u64().unwrap()).sum::<u64>();
    assert_eq!(
        ["received", "archived", "counted", "duplicate"].map(sum),
        [received, received, counted, duplicates]
    );
    assert_eq!(seams["flagged"], 0);
    let scheduled = || server.get("/v1/status")["reconciliation"]["from"].take();
    eventually(|| scheduled() != recount["from"]);
    assert!(server.call("GET", "/metrics", &[], b"").text.contains("clicktally_drift_rows 0"));
}

#[test]
fn a_wrong_sealed_count_is_found_and_mended_without_a_correction() {
    // Two histories that differ in one click. The one's sealed state is put under the other's log.
    let [scratch, other] = [("a", Scratch::new()), ("b", Scratch::new())].map(|(ad, scratch)| {
        let server = Server::start(&scratch, "--memory 1KiB --clock event");
        let epoch = server.clicks(&[("1", "a", 0), ("2", ad, 0)]);
        eventually(|| server.get("/v1/status")["storage"]["checkpoint_epoch"].as_u64() >= Some(epoch));
        server.clicks(&[("3", "c", 60)]);
        server.stop();
        scratch
    });
    std::fs::remove_dir_all(scratch.path("data/state")).unwrap();
    scratch.copy(other.path("data/state"), "data/state");
    let server = Server::start(&scratch, "--clock event");
    let reconcile = |flags| scratch.run(&format!("reconcile --url http://{} {DAY} {flags}", server.address));
    let found = [
        "ad_id,campaign_id,advertiser_id,publisher_id,country,device,time,metric,served,recounted,cause",
        "a,,,,,,2026-05-28T20:26:00Z,clicks,1,2,archived events are not counted",
        "a,,,,,,2026-05-28T20:26:00Z,billable_clicks,1,2,archived events are not counted",
        "b,,,,,,2026-05-28T20:26:00Z,clicks,1,0,counted events are not in the archive",
        "b,,,,,,2026-05-28T20:26:00Z,billable_clicks,1,0,counted events are not in the archive",
    ];
    reconcile("").prints(3, &found).says("has not settled");
    assert!(server.call("GET", "/metrics", &[], b"").text.contains("clicktally_drift_clicks 2"));
    assert_eq!(server.get("/v1/alerts")["alerts"][0]["kind"], "drift");
    server.clicks(&[("4", "z", 86_400), ("5", "z", 86_400)]);
    server.post("/v1/days/2026-05-28/close", "").fails(409, "drift", "reconcile --apply");

    reconcile("--apply").prints(0, &found);
    reconcile("").prints(0, &found[..1]).says("3 clicks; no differences");
    assert_eq!(server.get("/v1/counts?from=2026-05-28&ad_id=a")["total"]["clicks"], 2);
    assert_eq!(server.get("/v1/corrections")["corrections"], json!([]));
}

#[test]
fn outside_files_give_the_diff_that_makes_the_server_agree() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "");
    server.clicks(&[("same", "a", 0), ("extra", "a", 0), ("moved", "a", 0), ("tomorrow", "a", 86_400)]);
    let reconcile = |flags| scratch.run(&format!("reconcile --url http://{} {DAY} {flags}", server.address));
    let by_ad =
        || server.call("GET", "/v1/counts?from=2026-05-28&step=all&by=ad_id&format=csv", &[], b"").text;
    scratch.write(
        "log.csv",
        format!("click_id,ad_id,ts\nsame,a,{T0}\nsame,a,{T0}\nmoved,b,{T0}\nmissing,c,{T0}\n"),
    );
    let diff = reconcile("--against log.csv").says("different 1, extra 1, missing 1");
    assert_eq!((diff.code, diff.stdout.lines().count(), by_ad().as_str()), (3, 3, "ad_id,clicks\na,4\n"));
    assert_eq!(reconcile("--against log.csv --apply").code, 0);
    assert_eq!(by_ad(), "ad_id,clicks\na,2\nb,1\nc,1\n");
    reconcile("--against log.csv").prints(0, &[]).says("no differences");

    scratch.write("totals.csv", "ad_id,time,clicks\na,2026-05-28T20:00:00Z,5\nb,2026-05-28T20:00:00Z,1\n");
    assert_eq!(reconcile("--against totals.csv --step 1h --apply").says("extra 1, missing 1").code, 0);
    assert_eq!(by_ad(), "ad_id,clicks\na,6\nb,1\n");
    reconcile("--against totals.csv --step 1h").prints(0, &[]).says("no differences");
    server.clicks(&[("stood-for", "a", -26 * 60)]);
    assert_eq!(reconcile("").says("after an adjustment").code, 0);

    scratch.write("other-day.csv", "click_id,ad_id,ts\nx,a,2026-01-01T00:00:00Z\n");
    reconcile("--against other-day.csv --apply").fails(1, "all would be voided");
}

#[test]
fn outside_files_take_no_price_or_advertiser_from_a_click() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "");
    let clicks = [("next-day", "a,acme", 86_400), ("voided", "a,acme", 0), ("theirs", "z,zeta", 0)];
    let rows =
        String::from_iter(clicks.map(|(id, ad, seconds)| format!("{id},{ad},{},8,cpc\n", T0 + seconds)));
    server.post("/v1/clicks", format!("click_id,ad_id,advertiser_id,ts,price,pricing\n{rows}")).is(200);
    server.post("/v1/corrections", "click_id,diff\nvoided,-1\n").is(200);
    let reconcile =
        |flags| scratch.run(&format!("reconcile --url http://{} {DAY} --apply {flags}", server.address));
    let bill = || {
        server.call("GET", "/v1/counts?from=2026-05-28&to=2026-05-29&step=all&by=advertiser_id&metrics=clicks,cost&format=csv", &[], b"").text
    };
    scratch.write("log.csv", format!("click_id,ad_id,ts\nnext-day,a,{T0}\nvoided,a,{T0}\n"));
    reconcile("--against log.csv --advertiser-id acme").says("different 1, voided 1");
    assert_eq!(bill(), "advertiser_id,clicks,cost\nacme,2,16\nzeta,1,8\n");

    scratch.write("totals.csv", "ad_id,time,clicks,cost\na,2026-05-28,3,20\nz,2026-05-28,1,8\n");
    reconcile("--against totals.csv --step 1d --ts-format %Y-%m-%d").says("missing 1");
    assert_eq!(bill(), "advertiser_id,clicks,cost\nacme,3,20\nzeta,1,8\n");
    reconcile("--against log.csv --advertiser-id acme").prints(0, &[]).says("adjustments add 1 clicks");
}

#[test]
fn each_event_has_its_story_in_memory_and_sealed() {
    for flags in ["", "--memory 1KiB --archive-interval 50ms"] {
        let scratch = Scratch::new();
        let server = Server::start(&scratch, &format!("--fraud {flags}"));
        let first = server.clicks(&[("twice", "a", 0), ("void", "a", 1), ("other", "b", 0)]);
        server.clicks(&[("twice", "a", 5)]);
        server
            .post(
                "/v1/clicks",
                json!({"click_id": "bot", "ad_id": "a", "ts": T0 + 2, "user_agent": "curl/8.5.0"})
                    .to_string(),
            )
            .is(200);
        server.post("/v1/corrections?id=fix", "click_id,diff\nvoid,-1\n").is(200);
        server.post("/v1/corrections?id=batch", format!("ad_id,time,diff\na,{T0},7\n")).is(200);

        let answer = server.get("/v1/explain?ad_id=a&from=2026-05-28&to=2026-05-29");
        let story = |it: &Value| {
            json!(
                ["click_id", "status", "copies", "reason", "correction", "source", "late"]
                    .map(|name| &it[name])
            )
        };
        let stories = [
            json!(["twice", "counted", 2, null, null, "http", true]),
            json!(["void", "voided", 1, null, "fix", "http", true]),
            json!(["bot", "invalid", 1, "bot", null, "http", true]),
        ];
        assert_eq!(Vec::from_iter(answer["events"].as_array().unwrap().iter().map(story)), stories);
        assert_eq!(
            json!([answer["clicks"], answer["events"][0]["epoch"], answer["adjustments"][0]["correction"]]),
            json!([9, first, "batch"])
        );
        for expected in stories {
            let found = server.get(&format!("/v1/explain?click_id={}", expected[0].as_str().unwrap()));
            assert_eq!(story(&found["events"][0]), expected);
        }
        assert_eq!(server.get("/v1/explain?click_id=unknown")["events"], json!([]));
        let run = scratch.run(&format!("explain --url http://{} --ad-id a {DAY}", server.address));
        assert_eq!(run.says("9 = counted 1 + invalid 1 + adjustments 7; voided 1").stdout.lines().count(), 5);
    }
}

#[test]
fn the_settling_curve_recovers_known_delays_and_tells_late_from_lost() {
    let (scratch, now) = (Scratch::new(), now_seconds());
    let server = Server::start(&scratch, "");
    let delays = [(0, 1), (180, 2), (1800, 3), (4 * 3600, 4), (20 * 3600, 5), (40 * 3600, 6)];
    let rows = delays
        .map(|(seconds, clicks)| (0..clicks).map(move |id| format!("{seconds}-{id},a,{}\n", now - seconds)));
    let body = format!("click_id,ad_id,ts\n{}", String::from_iter(rows.into_iter().flatten()));
    (0..2).for_each(|_| _ = server.post("/v1/clicks", &body).is(200));
    let answer = server.get("/v1/settling?last=3d&expected=21");
    let known = answer["curve"].as_array().unwrap().iter().map(|point| point["known"].clone());
    assert_eq!(
        json!([Value::from_iter(known), answer["now"], answer["verdict"]]),
        json!([[1, 3, 6, 10, 15], 21, "complete"])
    );

    // Its earlier copy takes this one out of the last hour.
    server.post("/v1/clicks", format!("click_id,ad_id,ts\n0-0,a,{}\n", now - 10 * 86_400)).is(200);
    assert_eq!(server.get("/v1/settling?last=1h")["now"], 5);

    let old = |words| {
        server.get(&format!("/v1/settling?from={}&to={}&expected=8{words}", now - 41 * 3600, now - 39 * 3600))
    };
    assert_eq!(json!([old("")["deficit"], old("")["verdict"]]), json!([2, "late"]));
    eventually(|| old("&recent=50ms")["verdict"] == "lost");
}

#[test]
fn seams_survive_a_crash_and_flag_rows_that_the_archive_has_lost() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "--archive-interval 50ms");
    server.clicks(&[("1", "a", 0), ("1", "a", 0), ("2", "a", 3600)]);
    server.post("/v1/clicks", "click_id,ad_id,ts\n3,a,yesterday\n").is(400);
    server.wait_for_archive();
    drop(server);
    let server = Server::start(&scratch, "");
    server.wait_for_archive();
    let seams = || {
        let answer = server.get("/v1/seams?last=2h");
        let sum = |name| {
            answer["rows"].as_array().unwrap().iter().map(|row| row[name].as_u64().unwrap()).sum::<u64>()
        };
        (
            ["received", "rejected", "logged", "duplicate", "counted", "archived"].map(sum),
            answer["rows"][0]["flags"].clone(),
        )
    };
    assert_eq!(seams(), ([4, 1, 3, 1, 2, 3], json!([])));
    std::fs::remove_dir_all(scratch.path("data/archive/events/date=2026-05-28/hour=21")).unwrap();
    assert_eq!(seams(), ([4, 1, 3, 1, 2, 2], json!(["logged → archived: the archive has 2 of 3 rows"])));
    assert_eq!(server.get("/v1/alerts")["alerts"][0]["kind"], "seam");
}

//! Tests mistakes that operators make with corrections and outside files. None of them may change a bill silently.

use std::path::Path;

use serde_json::{Value, json};

use super::{Server, T0, TINY, eventually};
use crate::harness::Scratch;

const DAY: i64 = 86_400;

impl Server {
    fn correct(&self, query: &str, rows: &str) -> Value {
        self.post(&format!("/v1/corrections?{query}"), rows).is(200).json
    }

    fn bill(&self) -> String {
        let path = "/v1/counts?from=2026-05-28&to=2026-05-29&step=all&by=advertiser_id&metrics=clicks,cost&format=csv";
        self.call("GET", path, &[], b"").is(200).text.split_once('\n').unwrap().1.to_owned()
    }
}

fn adjustments(diffs: &[i64]) -> String {
    String::from_iter(
        ["ad_id,time,diff\n".into()].into_iter().chain(diffs.iter().map(|it| format!("a,{T0},{it}\n"))),
    )
}

#[track_caller]
fn assert_warns(answer: &Value, text: &str) {
    assert!(answer["warnings"].to_string().contains(text), "{text:?} is not in {answer}");
}

#[test]
fn the_same_rows_apply_again_only_under_a_new_id_and_with_a_warning() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, TINY);
    let rows = adjustments(&[40]);
    assert_eq!(server.correct("id=batch-7", &rows)["warnings"], json!([]));
    drop(server);

    let server = Server::start(&scratch, "");
    let again = server.correct("", &rows);
    assert_eq!(
        json!([again["status"], again["id"], server.total()]),
        json!(["already_applied", "batch-7", 40])
    );
    for (query, total) in [("id=batch-8&dry_run", 40), ("id=batch-8", 80)] {
        let answer = server.correct(query, &rows);
        assert_eq!((&answer["same_as"], server.total()), (&json!(["batch-7"]), total.into()));
        assert_warns(&answer, "counts twice");
    }
    assert_warns(&server.correct("dry_run", &adjustments(&[1, 40])), "replaces=ID");
}

#[test]
fn a_replacement_reverts_and_applies_in_one_epoch() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "");
    let first = server.correct("id=v1", &adjustments(&[40]))["epoch"].as_u64().unwrap();
    scratch.write("v2", adjustments(&[40, 2]));
    let correct = |flags: &str| -> Value {
        let run =
            scratch.run(&format!("correct v2 --url http://{} --id v2 --replaces v1 {flags}", server.address));
        serde_json::from_str(&run.stdout).unwrap()
    };
    assert_eq!((&correct("--dry-run")["moved"]["clicks"], server.total()), (&json!(2), json!(40)));
    let answer = correct("");
    assert_eq!(
        json!([answer["epoch"], answer["moved"]["clicks"], answer["warnings"]]),
        json!([first + 1, 2, []])
    );
    assert_eq!(correct("")["status"], "already_applied");
    server.post("/v1/corrections?replaces=typo", adjustments(&[5])).fails(404, "not_found", "typo");
    drop(server);

    let server = Server::start(&scratch, "");
    assert_eq!(server.get("/v1/corrections")["corrections"][0]["reverted_epoch"], first + 1);
    assert_eq!(server.total(), 42);
}

#[test]
fn a_watched_file_with_one_more_row_in_front_is_refused() {
    let scratch = Scratch::new();
    scratch.write("drop/monday.csv", adjustments(&[40]));
    let server = Server::start(&scratch, "--watch drop");
    eventually(|| server.total() == 40);
    drop(server);

    let server = Server::start(&scratch, "--watch drop");
    scratch.write("drop/tuesday.csv", adjustments(&[2, 40]));
    let problem = || server.get("/v1/status")["unapplied_files"][0]["problem"].to_string();
    eventually(|| problem().contains("monday.csv") && problem().contains("tuesday.csv"));
    assert_eq!(server.total(), 40);
    scratch.write("drop/tuesday.csv", adjustments(&[2]));
    eventually(|| server.total() == 42);
}

#[test]
fn an_assert_that_brings_back_a_voided_click_says_so() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "");
    server.clicks(&[("c1", "a", 0), ("c2", "a", 0)]);
    server.correct("", "click_id,diff\nc1,-1");
    let repriced = format!("click_id,ad_id,ts,price,pricing,diff\nc1,a,{T0},2,cpc,1\nc2,a,{T0},2,cpc,1\n");
    for query in ["dry_run", ""] {
        let answer = server.correct(query, &repriced);
        assert_eq!(
            json!([answer["revived"], answer["revived_ids"], answer["moved"]["clicks"]]),
            json!([1, ["c1"], 1])
        );
        assert_warns(&answer, "revived");
    }
}

#[test]
fn a_click_behind_the_horizon_is_refunded_by_an_adjustment() {
    let scratch = Scratch::new();
    let flags = format!("{TINY} --clock event --horizon 2d");
    let server = Server::start(&scratch, &flags);
    let old =
        format!("click_id,ad_id,advertiser_id,ts,price,pricing\nc1,a,acme,{T0},3,cpc\nc2,a,acme,{T0},3,cpc");
    server.post("/v1/clicks", old).is(200);
    server.clicks(&[("x", "z", 3 * DAY), ("y", "z", 3 * DAY)]);
    eventually(|| server.get("/v1/status")["horizon"] == "2026-05-29T20:26:00Z");
    assert_warns(&server.correct("", "click_id,diff\nc1,-1"), "may be behind the horizon");
    assert_eq!(server.bill(), "acme,2,6\n");
    server.correct("id=refund", &format!("ad_id,advertiser_id,time,cost,diff\na,acme,{T0},-3,-1"));
    assert_eq!(server.bill(), "acme,1,3\n");
    drop(server);

    let server = Server::start(&scratch, &flags);
    assert_eq!(server.bill(), "acme,1,3\n");
    server.call("DELETE", "/v1/corrections/refund", &[], b"").is(200);
    assert_eq!(server.bill(), "acme,2,6\n");
}

#[test]
fn only_the_rows_that_were_previewed_are_applied() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "");
    let pinned =
        format!("expect={}", server.correct("dry_run", &adjustments(&[4]))["digest"].as_str().unwrap());
    server.post(&format!("/v1/corrections?{pinned}"), adjustments(&[400])).fails(409, "changed", "preview");
    scratch.write("fix", adjustments(&[400]));
    let correct = format!("correct fix --url http://{} --{pinned}", server.address);
    scratch.run(&correct).fails(1, "nothing was applied");
    assert_eq!(server.total(), 0);
    assert_eq!((scratch.write("fix", adjustments(&[4])).run(&correct).code, server.total()), (0, json!(4)));
}

#[test]
fn an_unnamed_correction_of_the_first_release_is_recognised() {
    let (scratch, golden) =
        (Scratch::new(), Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden/unnamed-v1"));
    scratch.copy(golden.join("data"), "data");
    let server = Server::start(&scratch, "--clock event");
    for file in ["correction-1.csv", "correction-2.csv"] {
        let answer = server.correct("", &std::fs::read_to_string(golden.join(file)).unwrap());
        assert_eq!((&answer["status"], server.total()), (&json!("already_applied"), json!(50)));
    }
}

#[test]
fn reconciling_one_advertiser_never_touches_another() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "");
    let header = "click_id,ad_id,advertiser_id,ts,price,pricing";
    server.post("/v1/clicks", format!("{header}\na1,a,acme,{T0},1,cpc\nb1,b,bolt,{T0},5,cpc")).is(200);
    let reconcile = |rows: String, flags: &str| {
        let range = "--from 2026-05-28 --to 2026-05-29";
        let url = &server.address;
        scratch.write("log", rows).run(&format!(
            "reconcile --url http://{url} {range} --advertiser-id acme --against log --apply {flags}"
        ))
    };
    let with_row = |row: &str| reconcile(format!("{header}\na1,a,acme,{T0},1,cpc\n{row},{T0},1,cpc\n"), "");
    for row in ["b1,a,acme", "b1,a,", "b2,b,bolt"] {
        let run = with_row(row).says("log:3").says("bolt");
        assert_eq!((run.code, server.bill().as_str()), (1, "acme,1,1\nbolt,1,5\n"), "{row}");
    }
    let run =
        reconcile(format!("ad_id,advertiser_id,time,clicks\nb,bolt,{T0},9\n"), "--step 1m").says("bolt");
    assert_eq!((run.code, server.bill().as_str()), (1, "acme,1,1\nbolt,1,5\n"));
    assert_eq!((with_row("a2,a,").code, server.bill().as_str()), (0, "acme,2,2\nbolt,1,5\n"));
    with_row("a3,b,").says(r#"ad "b", whose clicks in the range are all "bolt"'s"#);
}

#[test]
fn the_dates_of_a_block_follow_the_billing_zone_when_asked() {
    let scratch = Scratch::new();
    scratch.write("c.toml", "[billing]\ntz = 'Asia/Kolkata'\n");
    let server = Server::start(&scratch, "--config c.toml --fraud");
    // In Kolkata, this click is on the 29th.
    server.post("/v1/clicks", format!("click_id,ad_id,ts,user_id\nc1,a,{T0},u1")).is(200);
    let block = "block_user,from,to,diff\nu1,2026-05-29,2026-05-30,1\n";
    for (zone, invalid, warnings) in
        [("", 0, 1), ("tz=UTC", 0, 0), ("tz=billing", 1, 0), ("tz=Asia/Tokyo", 1, 0)]
    {
        let answer = server.correct(&format!("dry_run&{zone}"), block);
        assert_eq!(answer["moved"]["invalid_clicks"], invalid, "{zone}");
        assert_eq!(answer["warnings"].as_array().unwrap().len(), warnings, "{answer}");
    }
    let run = scratch
        .write("block", block)
        .run(&format!("correct block --url http://{} --tz billing", server.address));
    assert_eq!(serde_json::from_str::<Value>(&run.stdout).unwrap()["moved"]["invalid_clicks"], 1);
}

#[test]
fn a_correction_that_misses_its_aim_says_so() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "");
    server
        .post("/v1/clicks", format!("click_id,ad_id,advertiser_id,ts,price,pricing\nc1,a,acme,{T0},2,cpc"))
        .is(200);
    for (rows, warning) in [
        (format!("ad_id,time,cost,diff\na,{T0},-2,-1"), "without advertiser_id"),
        (format!("ad_id,advertiser_id,time,cost,diff\na,acme,{T0},2,-1"), "negative for a refund"),
        (format!("ad_id,advertiser_id,time,price,diff\na,acme,{T0},2,-1"), "only by its cost"),
        (format!("click_id,ad_id,ts,diff\nc1,a,{T0},1"), "takes the whole cost"),
        (format!("click_id,ad_id,ts,price,pricing,diff\nc1,a,{T0},2,cpc,1"), "off its advertiser's bill"),
        (format!("click_id,ad_id,ts,price,diff\nc1,a,{T0},3,1"), "a price and no pricing"),
    ] {
        assert_warns(&server.correct("dry_run", &rows), warning);
    }
    let void = "click_id,diff\nc1,-1";
    assert_eq!([0, 1].map(|_| server.correct("", void)["warnings"].take()), [json!([]), json!([])]);
    server.correct("", &format!("click_id,ad_id,ts,diff\nc1,a,{T0},1"));
    assert_warns(&server.correct("", void), "give a new id");
}

#[test]
fn a_watched_diff_file_that_is_edited_says_that_both_versions_apply() {
    let scratch = Scratch::new();
    scratch.write("drop/fix.csv", adjustments(&[10]));
    let server = Server::start(&scratch, "--watch drop");
    eventually(|| server.total() == 10);
    scratch.write("drop/fix.csv", adjustments(&[12]));
    eventually(|| server.total() == 22);
    assert_warns(&server.get("/v1/status"), "from fix.csv");
}

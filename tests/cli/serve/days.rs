//! Tests closing a billing day, and that its statement never changes afterwards.

use serde_json::{Value, json};

use super::{Server, T0, now_seconds};
use crate::harness::Scratch;

const BILLING: &str = "/v1/billing?day=2026-05-29";

#[test]
fn a_statement_is_the_same_after_late_clicks_corrections_a_crash_and_a_rebuild() {
    let scratch = Scratch::new();
    // In Kolkata, T0 is on the 29th.
    scratch.write("c.toml", "[billing]\ntz = 'Asia/Kolkata'\ncurrency = 'INR'\n");
    let flags = "--config c.toml --fraud --memory 1KiB --archive-interval 50ms";
    let click = |server: &Server, id: &str, ad: &str, seconds: i64| {
        let row = json!({"click_id": id, "ad_id": ad, "campaign_id": "c", "advertiser_id": "=acme", "ts": T0 + seconds, "price": "0.25", "pricing": "cpc"});
        server.post("/v1/clicks", row.to_string()).is(200);
    };
    let server = Server::start(&scratch, flags);
    [("1", "a", 0), ("2", "a", 0), ("3", "b", 0), ("eve", "b", -7200)]
        .into_iter()
        .for_each(|(id, ad, seconds)| click(&server, id, ad, seconds));
    server.call("GET", BILLING, &[], b"").fails(409, "not_closed", "2026-05-29");
    assert_eq!(server.post("/v1/days/2026-05-29/close", "").is(200).json["status"], "closed");
    let csv = |server: &Server| server.call("GET", &format!("{BILLING}&format=csv"), &[], b"").is(200).text;
    let statement = "advertiser_id,campaign_id,ad_id,clicks,invalid_clicks,billable_clicks,cost\n'=acme,c,a,2,0,2,0.5\n'=acme,c,b,1,0,1,0.25\n";
    assert_eq!(csv(&server), statement);

    click(&server, "late", "b", 60);
    click(&server, "late", "b", 60);
    click(&server, "another-day", "b", 86_400);
    server.post("/v1/corrections?id=tried&dry_run", "click_id,diff\n3,-1\n").is(200);
    server.post("/v1/corrections?id=void", "click_id,diff\n1,-1\n").is(200);
    server.post("/v1/corrections?id=score", "click_id,fraud_score,diff\n2,1,0\n").is(200);
    server.call("DELETE", "/v1/corrections/void", &[], b"").is(200);
    assert_eq!(server.post("/v1/days/2026-05-29/close", "").is(200).json["status"], "already_closed");
    let check = |server: &Server| {
        let mut answer = server.get(BILLING);
        let brief = |it: &Value| json!([it["cause"], it["ad_id"], it["billable_clicks"], it["cost"]]);
        assert_eq!(
            Value::from_iter(answer["restatements"].as_array().unwrap().iter().map(brief)),
            json!([
                ["late events", "b", 1, "0.25"],
                ["correction void", "a", -1, "-0.25"],
                ["correction score", "a", -1, "-0.25"],
                ["revert of void", "a", 1, "0.25"]
            ])
        );
        assert_eq!(
            json!([answer["currency"], answer["total"]["billable_clicks"], answer["total"]["cost"]]),
            json!(["INR", 3, "0.75"])
        );
        let today = "/v1/counts?from=2026-05-29&to=2026-05-30&tz=Asia/Kolkata&metrics=clicks,invalid_clicks,billable_clicks,cost";
        assert_eq!((&answer["current"], csv(server).as_str()), (&server.get(today)["total"], statement));
        answer["epoch"].take();
        answer
    };
    let before = check(&server);
    drop(server);
    let server = Server::start(&scratch, flags);
    assert_eq!(check(&server), before);
    server.stop();

    std::fs::rename(scratch.path("data/archive"), scratch.path("archive")).unwrap();
    std::fs::remove_dir_all(scratch.path("data")).unwrap();
    assert_eq!(scratch.run("rebuild --archive archive --data-dir data").code, 0);
    let server = Server::start(&scratch, "--fraud");
    assert_eq!(check(&server), before);
    server.post("/v1/days/2026-05-28/close", "").fails(409, "conflict", "overlaps 2026-05-29");
}

#[test]
fn a_day_that_has_not_settled_closes_only_by_force() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "");
    let today = jiff::Timestamp::from_second(now_seconds()).unwrap().strftime("%F");
    server.post(&format!("/v1/days/{today}/close"), "").fails(409, "not_settled", "force=true");
    server.post("/v1/days/2999-01-01/close?force=true", "").fails(409, "not_settled", "has not begun");
    server.post("/v1/days/..%2Flog/close", "").fails(400, "bad_parameter", "2026-05-28");
    server.post(&format!("/v1/days/{today}/close?force=true"), "").is(200);
    let closed = &server.get("/v1/days")["closed"];
    assert_eq!(
        json!([closed[0]["day"], closed[0]["forced"], closed[1]]),
        json!([today.to_string(), true, null])
    );
}

#[test]
fn a_closed_day_says_what_makes_it_doubtful() {
    let (scratch, nowhere) = (Scratch::new(), crate::tools::Port::free());
    scratch.write("drop/broken.csv", "x,y\n1,2\n");
    let server = Server::start(&scratch, &format!("--watch drop --kafka {nowhere} --topic clicks"));
    let rows = format!("1,a,{T0},0.5\n2,a,{T0},\n2,b,{T0},\n3,a,never,\n4,a,{},0.5\n", T0 + 86_400);
    server.post("/v1/clicks", format!("click_id,ad_id,ts,price\n{rows}")).is(200);
    super::eventually(|| {
        server.get("/v1/status")["unapplied_files"][0]["file"] == "broken.csv"
            && server.source("kafka/default/clicks")["state"] == "failing"
    });
    let closed = server.post("/v1/days/2026-05-28/close?force=true", "").is(200).json;
    let doubts =
        json!({"conflicts": 1, "unpriced": 1, "rejected": 1, "refused_files": 1, "stopped_sources": 1});
    assert_eq!(closed["doubts"], doubts);
    assert!(closed["warnings"].to_string().contains("broken.csv"), "{closed}");
    drop(server);

    let statement = Server::start(&scratch, "").get("/v1/billing?day=2026-05-28");
    assert_eq!((&statement["doubts"], &statement["warnings"]), (&doubts, &closed["warnings"]));
}

#[test]
fn a_closed_day_outlives_the_loss_of_the_disk() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "--archive elsewhere --archive-interval 1h");
    server.clicks(&[("1", "a", 0), ("2", "a", 0)]);
    assert_eq!(server.post("/v1/days/2026-05-28/close", "").is(200).json["warnings"], json!([]));
    drop(server);
    std::fs::remove_dir_all(scratch.path("data")).unwrap();
    assert_eq!(scratch.run("rebuild --archive elsewhere --data-dir data").code, 0);
    assert_eq!(Server::start(&scratch, "").get("/v1/billing?day=2026-05-28")["total"]["clicks"], 2);
}

//! Tests validity and cost on a server: block lists, rule changes and unique users.

use serde_json::{Value, json};

use super::{ALL, Server, T0, now_seconds};
use crate::harness::Scratch;

fn bill(server: &Server) -> Value {
    server.get(&format!("/v1/counts?{ALL}&metrics=billable_clicks,cost"))["total"].take()
}

#[test]
fn a_block_acts_on_past_clicks_and_is_listed_and_reverted() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "--fraud");
    let clicks = |rows: &str| format!("click_id,ad_id,ts,ip,price,pricing\n{rows}");
    server
        .post("/v1/clicks", clicks(&format!("1,a,{T0},10.0.0.1,1.5,cpc\n2,a,{T0},10.0.1.1,0.25,cpc")))
        .is(200);
    let block = r#"{"block_ip": "10.0.0.0/24", "from": "2026-05-28", "to": "2026-05-29", "diff": 1}"#;
    for dry_run in [true, false] {
        let moved =
            server.post(&format!("/v1/corrections?id=farm&dry_run={dry_run}"), block).is(200).json["moved"]
                .take();
        assert_eq!(
            [&moved["clicks"], &moved["invalid_clicks"], &moved["cost"]],
            [&json!(0), &json!(1), &json!("-1.5")]
        );
    }
    drop(server);
    let server = Server::start(&scratch, "--fraud --workers 3");
    server.post("/v1/clicks", clicks(&format!("3,a,{T0},10.0.0.9,2,cpc"))).is(200);
    assert_eq!(bill(&server), json!({"billable_clicks": 1, "cost": "0.25"}));
    assert_eq!(
        server.get(&format!("/v1/counts?{ALL}&by=reason&metrics=invalid_clicks"))["rows"],
        json!([{"reason": "blocked", "invalid_clicks": 2, "settled": false}])
    );
    assert_eq!(server.get("/v1/corrections")["corrections"][0]["contents"]["blocks"], 1);
    server.call("DELETE", "/v1/corrections/farm", &[], b"").is(200);
    assert_eq!(bill(&server), json!({"billable_clicks": 3, "cost": "3.75"}));
}

#[test]
fn a_change_of_the_rules_names_its_time_and_restates_nothing_unless_told_to() {
    let scratch = Scratch::new();
    let bot = |server: &Server, id: u32, ts: i64| {
        server.post("/v1/clicks", format!("click_id,ad_id,ts,user_agent\n{id},a,{ts},curl/8.5.0")).is(200)
    };
    let billable = |server: &Server| bill(server)["billable_clicks"].take();
    let rules = |server: &Server| server.get("/v1/status")["rules"].as_array().unwrap().clone();
    bot(&Server::start(&scratch, ""), 1, T0);
    // An event from the future does not hold the rules off.
    Server::start(&scratch, "")
        .post("/v1/events", format!("event_id,type,ad_id,ts\n0,win,a,{}", now_seconds() + 500))
        .is(200);

    let server = Server::start(&scratch, "--fraud");
    assert!(server.log().contains("no click that is counted changes"));
    let from: jiff::Timestamp = rules(&server)[0]["from"].as_str().unwrap().parse().unwrap();
    assert!((now_seconds() - 120..=now_seconds() + 60).contains(&from.as_second()));
    bot(&server, 2, from.as_second() - 1);
    bot(&server, 3, from.as_second());
    assert_eq!(billable(&server), 2);
    drop(server);
    assert_eq!(rules(&Server::start(&scratch, "--fraud")).len(), 1);

    let server = Server::start(scratch.write("config", "[fraud]\nfrom = 2026-05-28"), "--config config");
    assert_eq!(
        (billable(&server), rules(&server).len(), &rules(&server)[0]["from"]),
        (json!(0), 1, &json!("2026-05-28T00:00:00Z"))
    );
    assert!(server.log().contains("restate counted clicks by") && server.log().contains("invalid_clicks=2"));
    drop(server);
    // Turning them off is a change like any other, and leaves the past alone.
    let server = Server::start(&scratch, "");
    assert_eq!(rules(&server)[1]["bot"], false);
    assert_eq!(server.get("/v1/counts?to=2026-06-01&metrics=invalid_clicks")["total"]["invalid_clicks"], 1);
}

#[test]
fn unique_users_are_exact_up_to_a_limit() {
    let scratch = Scratch::new();
    let server = Server::start(scratch.write("config", "[limits]\nscanned_clicks = 3"), "--config config");
    let first = server
        .post(
            "/v1/clicks",
            format!("click_id,ad_id,ts,user_id,price\n1,a,{T0},u,1\n2,b,{T0},u,\n3,b,{T0},v,"),
        )
        .is(200)
        .json;
    let path = format!("/v1/counts?{ALL}&by=ad_id&metrics=unique_users,cost");
    let counts = server.get(&path);
    assert_eq!(
        [&counts["total"], &counts["rows"][0], &counts["rows"][1]]
            .map(|row| row["unique_users"].as_u64().unwrap()),
        [2, 1, 2]
    );
    assert!(counts["warnings"][0].as_str().unwrap().contains("no pricing"));
    server.post("/v1/clicks", format!("click_id,ad_id,ts,user_id\n4,c,{T0},w")).is(200);
    server.call("GET", &path, &[], b"").fails(400, "too_many_clicks", "at most 3");
    server.call("GET", &format!("{path}&ad_id=a&as_of={}", first["epoch"]), &[], b"").fails(
        410,
        "gone",
        "only for the latest",
    );
    assert_eq!(
        server.get("/v1/top?from=2026-01-01&metric=unique_users&ad_id=a&ad_id=b&n=1")["rows"],
        json!([{"ad_id": "b", "unique_users": 2}])
    );
}

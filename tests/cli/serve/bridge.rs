//! Tests the bridge from auctions won to impressions billed, on files and on a server.

use serde_json::{Value, json};

use super::{Server, T0, TINY};
use crate::harness::Scratch;

#[test]
fn every_fault_that_the_generator_injects_is_recovered() {
    let scratch = Scratch::new();
    scratch.run("generate --auctions 5000 --out in").prints(0, &[]);
    let faults: Value = serde_json::from_str(&scratch.read("in/faults.json")).unwrap();
    assert!(faults.as_object().unwrap().values().all(|count| count.as_i64() > Some(10)));
    let sum = |names: &str| names.split('+').map(|name| faults[name].as_i64().unwrap()).sum::<i64>();
    let differences = [
        ("wins", json!({"copies": -sum("copied_win")})),
        ("win_notices", json!({"no_notice": -sum("lost_notice"), "no_win": sum("lost_win")})),
        (
            "beacons_received",
            json!({
                "further_beacons": sum("copied_beacon+second_beacon"), "no_beacon": -sum("lost_beacon+keyless_beacon"),
                "no_notice": sum("lost_notice"), "unjoinable": sum("keyless_beacon"),
            }),
        ),
        ("after_dedup", json!({"duplicate": -sum("copied_beacon"), "reused_id": -sum("reused_event_id")})),
        ("after_invalid_traffic", json!({"bot": -sum("bot_beacon")})),
        (
            "billable",
            json!({"no_win": -sum("lost_win"), "same_auction": -sum("second_beacon"), "unjoinable": -sum("keyless_beacon")}),
        ),
    ];

    let server = Server::start(&scratch, &format!("{TINY} --fraud"));
    let files = "in/wins.jsonl in/notices.jsonl in/beacons.jsonl";
    assert_eq!(scratch.run(&format!("send {files} --url http://{}", server.address)).code, 0);
    let answer = server.get("/v1/bridge?from=2026-01-01T00:00:00Z&to=2026-01-01T00:01:00Z");
    let run = scratch.run("bridge --wins in/wins.jsonl --notices in/notices.jsonl --beacons in/beacons.jsonl --fraud --unmatched u.csv");
    let (mut count, mut lines) =
        (scratch.read("in/wins.jsonl").lines().count() as i64, run.stdout.lines().skip(1));
    for (index, (step, differences)) in differences.into_iter().enumerate() {
        let (served, reasons) = (&answer["steps"][index], differences.as_object().unwrap());
        count += reasons.values().map(|by| by.as_i64().unwrap()).sum::<i64>();
        assert_eq!(
            json!([served["step"], served["count"], served["differences"]]),
            json!([step, count, differences])
        );
        let spelled: Vec<_> =
            reasons.iter().map(|(reason, by)| format!("{reason} {:+}", by.as_i64().unwrap())).collect();
        let line = lines.next().unwrap();
        assert!(
            line.starts_with(&format!("{step},{count},"))
                && line.trim_end_matches('"').ends_with(&spelled.join("; ")),
            "{line}"
        );
    }
    assert_eq!(count, 5000 - sum("lost_win+lost_beacon+reused_event_id+keyless_beacon+bot_beacon"));
    for (what, faults) in [
        ("win_without_notice", "lost_notice"),
        ("beacon_without_win", "lost_win"),
        ("notice_without_beacon", "lost_beacon+keyless_beacon"),
    ] {
        assert_eq!(answer["unmatched"][what]["count"], sum(faults));
        assert_eq!(scratch.read("u.csv").matches(what).count() as i64, sum(faults));
    }
    assert!(server.call("GET", "/metrics", &[], b"").text.contains("bridge_ratio{step=\"billable\"} 0.9"));
    let delayed = server.get("/v1/settling?type=impression&from=2026-01-01T00:30:00Z&to=2026-01-02");
    assert_eq!(delayed["now"], sum("delayed_beacon"));
}

#[test]
fn the_same_auction_id_from_two_exchanges_is_two_auctions() {
    let header = "exchange,auction_id,imp_id,ad_id,ts";
    let scratch = Scratch::new();
    scratch.write("wins.csv", format!("{header}\nx,7,1,a,{T0}\ny,7,1,a,{T0}\n"));
    scratch.write("beacons.csv", format!("{header}\nx,7,1,a,{T0}\nz,7,1,a,{T0}\n,7,1,a,{T0}\n"));
    scratch.run("bridge --wins wins.csv --beacons beacons.csv").prints(
        0,
        &[
            "step,count,ratio,differences",
            "wins,2,,",
            r#"beacons_received,3,1.500000,"no_beacon -1; no_win +1; unjoinable +1""#,
            "after_dedup,3,1.000000,",
            "after_invalid_traffic,3,1.000000,",
            r#"billable,1,0.333333,"no_win -1; unjoinable -1""#,
        ],
    );
}

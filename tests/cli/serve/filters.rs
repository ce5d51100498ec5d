//! Tests the rules `prefetch` and `data_center`, and invalid impressions, in `aggregate` and through a server's life.

use serde_json::{Value, json};

use super::{ALL, Server, T0, TINY, rebuild};
use crate::harness::Scratch;

const METRICS: &str = "billable_clicks,invalid_clicks,impressions,invalid_impressions,cost";

/// Writes events, a list of 100,000 networks, and a config file that names the list.
fn prepare() -> Scratch {
    let (scratch, at) = (Scratch::new(), |n: u32| std::net::Ipv4Addr::from(0x0b00_0000 + n * 512));
    scratch.write("rules/clouds.txt", String::from_iter((0..100_000).map(|n| format!("{}/24\n", at(n)))));
    let rules = "[fraud]\nrules = ['bot', 'prefetch', 'data_center']\ndata_centers = ['clouds.txt']\nimpressions = true";
    let visitors = [
        ",,",
        "11.0.1.1,,false",
        "11.0.2.1,,",
        &format!("{},,", at(99_999)),
        ",,true",
        "11.0.0.1,curl/8,true",
    ];
    let rows = visitors.iter().enumerate().map(|(id, visitor)| {
        format!("click,{id},,a,{T0},1,cpc,{visitor}\nimpression,,{id},a,{T0},10,cpm,{visitor}\n")
    });
    let header = "type,click_id,event_id,ad_id,ts,price,pricing,ip,user_agent,prefetch\n";
    scratch.write("rules/c.toml", rules).write("in.csv", [header, &String::from_iter(rows)].concat());
    scratch
}

#[test]
fn both_plans_judge_clicks_and_impressions() {
    let scratch = prepare();
    for plan in ["tuned", "reference"] {
        let run = scratch.run(&format!(
            "aggregate in.csv --config rules/c.toml --plan {plan} --by reason --step all --metrics {METRICS}"
        ));
        run.prints(
            0,
            &[
                &format!("reason,{METRICS}"),
                ",2,0,2,0,2.02",
                "bot,0,1,1,1,0",
                "data_center,0,2,2,2,0",
                "prefetch,0,1,1,1,0",
            ],
        );
    }
    let standard = scratch.run(&format!("aggregate in.csv --fraud --by none --step all --metrics {METRICS}"));
    standard.prints(0, &[METRICS, "5,1,6,0,5.06"]);
    scratch
        .write("rules/clouds.txt", "11.0.0.0/8\namazon\n")
        .run("aggregate in.csv --config rules/c.toml")
        .fails(2, "line 2");
}

#[test]
fn the_list_is_logged_so_that_history_needs_no_file() {
    let scratch = prepare();
    let expected = json!({"billable_clicks": 2, "invalid_clicks": 4, "impressions": 6, "invalid_impressions": 4, "cost": "2.02"});
    let totals = |server: &Server| -> Value {
        server.get(&format!("/v1/counts?{ALL}&metrics={METRICS}"))["total"].take()
    };
    let server = Server::start(&scratch, &format!("--config rules/c.toml {TINY}"));
    server.post("/v1/clicks", scratch.read("in.csv")).is(200);
    assert_eq!(totals(&server), expected);
    let networks = server.get("/v1/networks?from=2026-05-28&to=2026-05-29&n=2")["rows"].take();
    assert_eq!(
        (&networks[1]["network"], &networks[1]["reasons"]),
        (&json!("11.0.2.0/24"), &json!({"data_center": 1}))
    );
    server.post("/v1/erasures", r#"{"ip": "11.0.2.1"}"#).is(200);
    super::eventually(|| server.get("/v1/erasures").to_string().contains("\"done\""));
    server.wait_for_archive();
    drop(server);

    std::fs::remove_dir_all(scratch.path("rules")).unwrap();
    for is_rebuilt in [false, true] {
        is_rebuilt.then(|| rebuild(&scratch));
        let server = Server::start(&scratch, TINY);
        assert_eq!(totals(&server), expected);
        assert_eq!(
            server.post("/v1/reconcile?from=2026-05-28&to=2026-05-29", "").is(200).json["drift_rows"],
            0
        );
        server.stop();
    }
}

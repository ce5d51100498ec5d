//! Tests campaign budgets, conversion attribution, alerts and the `demo` command.

use std::collections::BTreeMap;

use clicktally_batch::Truth;
use clicktally_dataflow::{By, Dimension, Event, Kind, Money, Query, Rules, minute_of};
use clicktally_experiments::Market;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use super::oracle::Traffic;
use super::{Server, T0, TINY, eventually, now_seconds};
use crate::harness::Scratch;

fn put(server: &Server, campaign: &str, budget: Value) -> super::Answer {
    server.call("PUT", &format!("/v1/budgets/{campaign}"), &[], budget.to_string().as_bytes())
}

#[test]
fn spend_equals_batch_after_each_late_event_and_correction() {
    let (scratch, mut market) = (Scratch::new(), Market::new(7));
    let flags = format!("{TINY} --fraud --clock event");
    let mut server = Server::start(&scratch, &flags);
    for (advertiser, campaign, _) in Market::CAMPAIGNS {
        put(&server, campaign, json!({"advertiser_id": advertiser, "daily": "20.5", "total": 90})).is(200);
    }
    let (mut traffic, midnight) =
        (Traffic { batches: Vec::new(), corrections: Vec::new() }, (T0 / 86_400 + 1) * 86_400);
    for round in 0..8 {
        let mut body = String::new();
        (0..200).for_each(|second| market.second(midnight - 900 + round * 200 + second, false, &mut body));
        server.post("/v1/events", &body).is(200);
        let correction = market.correction();
        server.post("/v1/corrections", &correction).is(200);
        traffic.batches.push(body);
        traffic.corrections.push(correction);
        if round == 5 {
            drop(server);
            server = Server::start(&scratch, &flags);
        }
        let (answer, today) =
            (server.get("/v1/budgets"), minute_of((midnight - if round < 4 { 86_400 } else { 0 }) * 1000));
        let spend = |truth: &Truth<'_>, minutes| -> BTreeMap<_, _> {
            let rows = truth.rows(&Query {
                minutes,
                by: vec![By::Dimension(Dimension::CampaignId)],
                ..Query::default()
            });
            rows.into_iter().map(|row| (row.labels.first().to_owned(), row.metrics.cost)).collect()
        };
        let [daily, total] = traffic
            .with_truth(Rules::ALL, |truth| [today..today + 1440, 0..u32::MAX].map(|it| spend(truth, it)));
        assert_eq!(answer["rows"].as_array().unwrap().len(), 6);
        for row in answer["rows"].as_array().unwrap() {
            let [daily, total] = [&daily, &total]
                .map(|it| it.get(row["campaign_id"].as_str().unwrap()).copied().unwrap_or(Money::default()));
            let is_exhausted = daily.nanos() >= 20_500_000_000 || total.nanos() >= 90_000_000_000;
            assert_eq!(
                json!([row["daily"]["spend"], row["total"]["spend"], row["exhausted"]]),
                json!([daily.to_string(), total.to_string(), is_exhausted]),
                "{round}"
            );
        }
    }
}

#[test]
fn the_projection_comes_from_past_days_and_sets_the_pace() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "--clock event");
    put(&server, "c", json!({"daily": 14})).is(200);
    // After this time of day, the two days before took 10 and 30.
    let clicks = [(-2 * 86_400 + 7200, 10), (-86_400 - 7200, 500), (-86_400 + 7200, 30), (0, 1), (0, 3)];
    let rows = clicks
        .iter()
        .enumerate()
        .map(|(id, (seconds, price))| format!("{id},a,c,{},{price},cpc\n", T0 + seconds));
    server
        .post(
            "/v1/clicks",
            format!("click_id,ad_id,campaign_id,ts,price,pricing\n{}", String::from_iter(rows)),
        )
        .is(200);
    let row = &server.get("/v1/budgets?campaign_id=c")["rows"][0];
    assert_eq!(
        json!([row["daily"]["remaining"], row["total"]["spend"], row["projected"], row["pacing"]]),
        json!(["10", "544", "24", 0.5])
    );

    put(&server, "c", json!({"daily": 14, "total": 544})).is(200);
    assert_eq!(server.get("/v1/budgets")["rows"][0]["pacing"], 0.0);
    put(&server, "c", json!({"daily": -1})).fails(400, "bad_body", "daily is not from 0");
    put(&server, "c", json!({})).fails(400, "bad_body", "no limit");
    server.call("DELETE", "/v1/budgets/c", &[], b"").is(200);
    server.call("DELETE", "/v1/budgets/c", &[], b"").is(404);
    assert_eq!(server.get("/v1/budgets")["rows"], json!([]));
}

#[test]
fn attribution_equals_a_search_of_all_clicks_after_each_late_event_and_void() {
    let (scratch, random) = (Scratch::new(), &mut rand::rngs::Xoshiro256PlusPlus::seed_from_u64(3));
    let server = Server::start(&scratch, &format!("{TINY} --fraud"));
    let (mut traffic, mut rules) =
        (Traffic { batches: Vec::new(), corrections: Vec::new() }, BTreeMap::<_, u32>::new());
    for round in 0..6 {
        let mut pick = |count: i64| random.random_range(0..count);
        let rows = (0..150).map(|index| {
            let mut row = json!({"click_id": format!("c{}", pick(900)), "user_id": format!("u{}", pick(15)), "ts": T0 + pick(400) * 5});
            if index % 5 > 0 {
                (row["ad_id"], row["fraud_score"]) = (json!(format!("a{}", pick(2))), json!(pick(10) / 8));
            } else {
                (row["type"], row["event_id"]) = (json!("conversion"), json!(format!("v{round}-{index}")));
            }
            format!("{row}\n")
        });
        traffic.batches.push(rows.collect());
        let block = json!({"block_user": format!("u{round}"), "from": T0 + 900, "diff": 1});
        traffic.corrections.push(
            (0..30)
                .map(|_| format!("{}\n", json!({"click_id": format!("c{}", pick(900)), "diff": -1})))
                .collect::<String>()
                + &block.to_string(),
        );
        server.post("/v1/events", &traffic.batches[round]).is(200);
        server.post("/v1/corrections", &traffic.corrections[round]).is(200);

        let expected: BTreeMap<_, _> = traffic.with_truth(Rules::ALL, |truth| {
            let clicks = || truth.events().filter(|(event, _)| event.kind == Kind::Click);
            let credit = |of: &Event<'_>| {
                let named = clicks().find(|(click, _)| Some(click.id) == of.click_id);
                let valid = clicks().filter(|(it, invalid)| {
                    invalid.is_none()
                        && it.user_id == of.user_id
                        && (0..=180_000).contains(&(of.ts_ms - it.ts_ms))
                });
                let found = named
                    .map(|it| (it.0, "click_id"))
                    .or(valid.max_by_key(|(it, _)| (it.ts_ms, it.id)).map(|it| (it.0, "user")));
                found.map(|(click, rule)| (click.id.to_string(), rule.to_owned()))
            };
            let conversions =
                truth.events().filter(|(it, _)| it.kind == Kind::Conversion && it.ts_ms >= (T0 + 600) * 1000);
            conversions.map(|(it, _)| (it.id.to_string(), credit(it))).collect()
        });
        let answer = server.get(&format!("/v1/attribution?from={}&window=3m&limit=1000", T0 + 600));
        let text = |value: &Value| value.as_str().map(str::to_owned);
        let listed =
            ["credits", "unattributed"].into_iter().flat_map(|name| answer[name].as_array().unwrap());
        assert_eq!(
            BTreeMap::from_iter(
                listed
                    .map(|it| (text(&it["event_id"]).unwrap(), text(&it["click_id"]).zip(text(&it["rule"]))))
            ),
            expected
        );
        let credited = answer["rows"]
            .as_array()
            .unwrap()
            .iter()
            .map(|row| row["conversions"].as_u64().unwrap())
            .sum::<u64>();
        assert_eq!(credited as usize, expected.values().flatten().count());
        expected.into_values().for_each(|credit| *rules.entry(credit.map(|it| it.1)).or_default() += 1);
    }
    assert!(rules.len() == 3 && rules.values().all(|count| *count > 20), "{rules:?}");
}

#[test]
fn alerts_hold_while_their_cause_does() {
    let (scratch, now) = (Scratch::new(), now_seconds());
    scratch.write("c.toml", "[alerts]\nclicks_without_conversions = 100\n");
    let server = Server::start(&scratch, "--config c.toml");
    let alerts = || {
        let spell =
            |it: &Value| format!("{} {}", it["kind"].as_str().unwrap(), it["subject"].as_str().unwrap());
        Vec::from_iter(server.get("/v1/alerts")["alerts"].as_array().unwrap().iter().map(spell))
    };
    let post = |name: &str, count, ago| {
        let rows = (0..count).map(|id| format!("{name}{id},{name},c,{},1,cpc\n", now - ago));
        server
            .post(
                "/v1/clicks",
                format!("click_id,ad_id,campaign_id,ts,price,pricing\n{}", String::from_iter(rows)),
            )
            .is(200);
    };
    assert_eq!(alerts(), [""; 0]);
    post("yesterday", 30, 86_400 + 540);
    post("a", 100, 540);
    put(&server, "c", json!({"total": 130})).is(200);
    server.post("/v1/clicks", "click_id,ad_id,ts\nx,a,never\ny,a,never\n").is(400);
    assert_eq!(alerts(), ["no_conversions a", "budget_exhausted c", "traffic clicks", "dead_letters http"]);
    assert!(server.call("GET", "/metrics", &[], b"").text.contains("clicktally_alerts{kind=\"traffic\"} 1"));

    server.post("/v1/events", json!({"type": "conversion", "click_id": "a7", "ts": now}).to_string()).is(200);
    post("more", 80, 86_400 + 540);
    put(&server, "c", json!({"total": 1000})).is(200);
    assert_eq!(alerts(), [""; 0]);
}

#[test]
fn the_demo_has_history_and_live_troubles_and_leaves_nothing_behind() {
    let scratch = Scratch::new();
    let mut command = scratch.command("demo --listen 127.0.0.1:0");
    command.env("TMPDIR", scratch.path(""));
    let server = Server::spawn(command);
    eventually(|| server.log().contains("The dashboard is at"));
    let total = server.get("/v1/counts?last=24h&metrics=clicks,invalid_clicks,conversions")["total"].take();
    assert!(
        total["clicks"].as_u64() > Some(40_000) && total["invalid_clicks"].as_u64() > Some(5000),
        "{total}"
    );
    assert!(server.totals()[2] > 5000 && server.totals()[3] > 5000);
    eventually(|| server.get("/v1/corrections")["corrections"][1]["id"] == "fraud-review-1");
    assert!(server.call("GET", "/", &[], b"").is(200).headers.contains_key("content-security-policy"));
    server.stop();
    assert_eq!(scratch.path("").read_dir().unwrap().count(), 0);
}

#[test]
fn an_advertiser_sees_no_budget_conversion_or_click_of_anothers() {
    let scratch = Scratch::new();
    let tokens = "[[tokens]]\ntoken = 'the-operators-token'\nscopes = ['admin']\n[[tokens]]\ntoken = 'the-advertisers-token'\nscopes = ['read']\nadvertiser = 'acme'";
    let server = Server::start(scratch.write("c.toml", tokens), "--config c.toml");
    let admin = |method, path, body: &str| {
        server.call(method, path, &[("authorization", "Bearer the-operators-token")], body.as_bytes()).is(200)
    };
    let rows =
        ["click,c1,acme,u1", "conversion,zeta-v1,zeta,u1", "click,zeta-c2,zeta,u2", "conversion,v2,acme,u2"];
    admin(
        "POST",
        "/v1/events",
        &format!(
            "type,event_id,advertiser_id,user_id,ad_id,ts\n{}",
            rows.map(|row| format!("{row},a,{T0}\n")).concat()
        ),
    );
    admin("PUT", "/v1/budgets/zeta-campaign", r#"{"daily": 0, "advertiser_id": "zeta"}"#);
    for path in
        ["/v1/attribution?from=2026-05-28", "/v1/budgets", "/v1/alerts", "/v1/explain?from=2026-05-28"]
    {
        let own = server.call("GET", path, &[("authorization", "Bearer the-advertisers-token")], b"").is(200);
        assert!(
            admin("GET", path, "").text.contains("zeta") && !own.text.contains("zeta"),
            "{path}: {}",
            own.text
        );
    }
}

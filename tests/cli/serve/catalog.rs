//! Tests the server's catalog, declared dimensions and currencies, and that everything downstream follows them.

use serde_json::{Value, json};

use super::{ALL, Answer, Server, T0, TINY, eventually, rebuild};
use crate::clickhouse::ClickHouse;
use crate::databases::{Database, DatabaseKind, PASSWORD};
use crate::harness::Scratch;
use crate::topics::{Mock, UNCHECKED};

const HEADER: &str = "ad_id,from,campaign_id,advertiser_id,price,pricing,currency\n";

impl Server {
    /// Sends rows with the columns of [`HEADER`] to the catalog.
    pub(super) fn catalog(&self, method: &str, rows: &str) -> Answer {
        self.call(method, "/v1/catalog", &[], format!("{HEADER}{rows}").as_bytes())
    }

    /// Returns the lines of a query over all time as CSV, without the header.
    pub(super) fn lines(&self, query: &str) -> Vec<String> {
        let text = self.call("GET", &format!("/v1/counts?{ALL}&{query}&format=csv"), &[], b"").is(200).text;
        text.lines()
            .skip(1)
            .map(|line| line.trim_end_matches(",true").trim_end_matches(",false").to_owned())
            .collect()
    }
}

#[test]
fn history_follows_the_catalog_through_a_crash_and_a_rebuild_and_voids_stay_void() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, TINY);
    server.clicks(&[("1", "a", 0), ("2", "a", 60), ("3", "a", 120), ("4", "b", 0), ("5", "c", 0)]);
    server.post("/v1/corrections?id=void", "click_id,diff\n3,-1\n").is(200);
    server.catalog("PUT", "a,,spring,acme,0.5,cpc,\nb,,boots,globex,1,cpc,\n").is(200);
    eventually(|| server.get("/v1/status")["uncatalogued_ads"] == 1);
    server.call("PUT", "/v1/budgets/summer", &[], br#"{"total": "10"}"#).is(200);
    server.post("/v1/days/2026-05-28/close", "").is(200);

    let moved = format!("a,,spring,acme,0.5,cpc,\na,{},summer,acme,2,cpc,\n", T0 + 60);
    let tried = server
        .call("PATCH", "/v1/catalog?dry_run=true", &[], format!("{HEADER}{moved}").as_bytes())
        .is(200)
        .json;
    assert_eq!((&tried["moved"]["cost"], server.lines("metrics=cost")), (&json!("1.5"), vec!["2".into()]));
    server.catalog("PATCH", "a,,x,,,,\na,,y,,,,\n").is(400);
    assert_eq!(server.catalog("PATCH", &moved).is(200).json["moved"], tried["moved"]);
    assert_eq!(server.catalog("PATCH", &moved).is(200).json["status"], "already_applied");

    let check = |server: &Server| {
        assert_eq!(
            server.lines("by=campaign_id&metrics=clicks,cost"),
            [",1,0", "boots,1,1", "spring,1,0.5", "summer,1,2"]
        );
        assert_eq!(server.get("/v1/catalog")["rows"].as_array().unwrap().len(), 3);
        assert_eq!(server.get("/v1/budgets")["rows"][0]["total"]["spend"], "2");
        let statement = server.get("/v1/billing?day=2026-05-28");
        let brief = |it: &Value| json!([it["cause"], it["campaign_id"], it["cost"]]);
        assert_eq!(
            Value::from_iter(statement["restatements"].as_array().unwrap().iter().map(brief)),
            json!([["change of the catalog", "spring", "-0.5"], ["change of the catalog", "summer", "2"]])
        );
    };
    check(&server);
    drop(server);
    let server = Server::start(&scratch, TINY);
    check(&server);
    server.wait_for_archive();
    assert_eq!(
        server.post(&format!("/v1/reconcile?from={T0}&to={}", T0 + 3600), "").is(200).json["drift_rows"],
        0
    );
    server.stop();
    scratch.run("check data").prints(0, &[]);
    scratch.run("aggregate data/archive --by none --step all --metrics cost").prints(0, &["cost", "3.5"]);
    rebuild(&scratch);
    check(&Server::start(&scratch, TINY));
}

#[test]
fn an_advertisers_token_sees_what_the_catalog_gives_them() {
    let scratch = Scratch::new();
    scratch.write("c.toml", "[[tokens]]\ntoken = 'acme-0123456789ab'\nscopes = ['read']\nadvertiser = 'acme'\n[[tokens]]\ntoken = 'admin-0123456789a'\nscopes = ['admin']");
    let server = Server::start(&scratch, "--config c.toml");
    let admin = |method, path, body: &str| {
        server.call(method, path, &[("authorization", "Bearer admin-0123456789a")], body.as_bytes()).is(200)
    };
    let acme = |path: &str| server.call("GET", path, &[("authorization", "Bearer acme-0123456789ab")], b"");
    admin("POST", "/v1/clicks", &format!("click_id,ad_id,ts\n1,shoes,{T0}\n2,tents,{T0}\n"));
    for (own, other) in [("shoes", "tents"), ("tents", "shoes")] {
        admin("PUT", "/v1/catalog", &format!("ad_id,advertiser_id\n{own},acme\n{other},globex\n"));
        for path in [
            &format!("/v1/counts?{ALL}&by=ad_id"),
            "/v1/top?from=2000-01-01",
            "/v1/catalog",
            "/v1/values?field=ad_id&from=2000-01-01",
        ] {
            let text = acme(path).is(200).text;
            assert!(text.contains(own) && !text.contains(other), "{path}: {text}");
        }
    }
}

#[test]
fn declared_dimensions_work_in_queries_adjustments_explanations_and_the_archive() {
    let scratch = Scratch::new();
    let events = format!(
        "click_id,ad_id,ts,placement,referrer\n1,a,{T0},top,x.example\n2,a,{T0},side,\n3,b,{T0},top,\n"
    );
    let server = Server::start(&scratch, TINY);
    server.post("/v1/clicks", &events).is(200);
    server.call("GET", &format!("/v1/counts?{ALL}&by=placement"), &[], b"").is(400);
    server.stop();

    let server = Server::start(&scratch, &format!("{TINY} --dimension placement --keep referrer"));
    assert_eq!(server.lines("by=placement"), [",3"]);
    let url = format!("--url http://{}", server.address);
    assert_eq!(scratch.write("in.csv", events).run(&format!("send in.csv {url}")).code, 0);
    scratch.write("fix.csv", format!("ad_id,time,placement,diff\nb,{T0},side,5\n"));
    assert_eq!(scratch.run(&format!("correct fix.csv {url}")).code, 0);
    assert_eq!(server.lines("by=placement"), ["side,6", "top,2"]);
    assert_eq!(server.lines("by=ad_id&placement=top"), ["a,1", "b,1"]);
    assert_eq!(
        server.get("/v1/top?from=2000-01-01&n=1&per=placement")["rows"],
        json!([{"placement": "side", "ad_id": "b", "clicks": 5}, {"placement": "top", "ad_id": "a", "clicks": 1}])
    );
    assert_eq!(server.get("/v1/status")["conflicts"], 0);
    let explained =
        server.get(&format!("/v1/explain?ad_id=a&from={T0}&to=2026-05-29&placement=top")).to_string();
    assert!(explained.contains("x.example") && !explained.contains("side"), "{explained}");
    server.call("GET", &format!("/v1/counts?{ALL}&by=referrer"), &[], b"").is(400);

    let mut parquet =
        ureq::get(format!("http://{}/v1/export?from=2000-01-01&format=parquet&of=events", server.address))
            .config()
            .proxy(None)
            .build()
            .call()
            .unwrap();
    scratch.write("events.parquet", parquet.body_mut().read_to_vec().unwrap());
    let flags = "--dimension placement --by placement --step all";
    scratch
        .run(&format!("aggregate events.parquet {flags}"))
        .prints(0, &["placement,clicks", "side,1", "top,2"]);
    server.wait_for_archive();
    scratch
        .run(&format!("aggregate data/archive {flags}"))
        .prints(0, &["placement,clicks", "side,6", "top,2"]);
}

#[test]
fn no_answer_adds_two_currencies() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "");
    let rows = format!(
        "click_id,ad_id,ts,advertiser_id,price,pricing,currency\n1,a,{T0},v,1,cpc,\n2,a,{T0},v,€2,cpc,\n3,a,{T0},v,4,cpc,usd\n4,a,{T0},v,8,cpc,XYZ\n"
    );
    assert!(server.post("/v1/clicks", rows).is(200).json["errors"][0].to_string().contains("XYZ"));
    for path in [
        "counts?step=all&metrics=cost",
        "counts?step=1d&metrics=ecpm",
        "top?metric=cost",
        "export?of=counts&metrics=cost",
    ] {
        server.call("GET", &format!("/v1/{path}&from=2000-01-01"), &[], b"").fails(
            400,
            "mixed_currency",
            "by=currency",
        );
    }
    assert_eq!(server.lines("by=currency&metrics=cost"), ["EUR,2", "USD,5"]);
    assert_eq!(
        server.get(&format!("/v1/counts?{ALL}&by=currency&metrics=clicks,cost"))["total"],
        json!({"clicks": 3})
    );
    server.post("/v1/days/2026-05-28/close", "").is(200);
    let statement = server.get("/v1/billing?day=2026-05-28");
    let totals =
        statement["totals"].as_object().unwrap().iter().map(|(code, it)| json!([code, it["total"]["cost"]]));
    assert_eq!(
        (Value::from_iter(totals), statement["total"].get("cost")),
        (json!([["EUR", "2"], ["USD", "5"]]), None)
    );
}

#[test]
fn sinks_gain_columns_for_dimensions_and_currencies_and_follow_the_catalog() {
    let scratch = Scratch::new();
    let [postgres, mysql, redis] =
        [DatabaseKind::Postgres, DatabaseKind::MySql, DatabaseKind::Redis].map(Database::new);
    let (clickhouse, kafka) = (ClickHouse::new(), Mock::new(&[("live", 2), ("live.epochs", 1)]));
    let urls = [
        postgres.url(PASSWORD),
        mysql.url(PASSWORD),
        redis.url(PASSWORD),
        clickhouse.url(PASSWORD),
        format!("kafka://{}/live", kafka.1.0),
    ];
    let flags = format!("{UNCHECKED} --sink {}", urls.join(" --sink "));
    // Redis keeps only recent minutes.
    let now = super::now_seconds();
    let events = format!("click_id,ad_id,ts,placement\n1,a,{now},top\n2,a,{now},side\n3,b,{now},top\n");
    let server = Server::start(&scratch, &flags);
    server.catalog("PUT", "a,,old,acme,1,cpc,\nb,,old,acme,4,cpc,\n").is(200);
    server.post("/v1/clicks", &events).is(200);
    server.wait_for_sinks();
    server.stop();

    let server = Server::start(&scratch, &format!("{flags} --dimension placement"));
    server.post("/v1/clicks", &events).is(200);
    server.wait_for_sinks();
    server.catalog("PATCH", "a,,new,acme,2,cpc,EUR\n").is(200);
    server.wait_for_sinks();

    let expected = ["a,new,side,EUR,1,2", "a,new,top,EUR,1,2", "b,old,top,USD,1,4"];
    let columns = ["ad_id", "campaign_id", "placement", "currency", "clicks", "cost"];
    let sorted = |rows: Vec<Vec<String>>| {
        let mut lines =
            Vec::from_iter(rows.iter().map(|row| row.join(",").split('.').next().unwrap().to_owned()));
        lines.sort();
        lines
    };
    let select = format!("SELECT {} FROM ad_click_agg", columns.join(", "));
    for database in [&postgres, &mysql] {
        assert_eq!(sorted(database.query(&format!("{select} WHERE clicks <> 0"))), expected);
    }
    assert_eq!(sorted(clickhouse.query(&format!("{select} FINAL WHERE clicks <> 0"))), expected);
    let cells = |row: &Value| columns.iter().map(|name| row[name].to_string().replace('"', "")).collect();
    assert_eq!(sorted(kafka.1.fold("live").iter().map(cells).collect()), expected);
    let minute = clicktally_connectors::format_minute((now / 60) as u32);
    let hash = |metric: &str, ad| {
        redis.redis::<Option<String>>(&["HGET", &format!("clicktally:{metric}:{minute}"), ad])
    };
    assert_eq!(
        [hash("clicks", "a"), hash("cost_EUR", "a"), hash("cost", "b")],
        ["2", "4", "4"].map(|it| Some(it.into()))
    );
    assert!(hash("cost", "a").is_none_or(|cost| cost == "0"));
}

#[test]
fn a_stray_event_in_another_currency_does_not_reopen_a_budget() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "");
    server
        .post(
            "/v1/clicks",
            format!("click_id,ad_id,ts,campaign_id,price,pricing\n1,a,{T0},c,€14,cpc\n2,a,{T0},c,0.01,cpc\n"),
        )
        .is(200);
    let budget = |server: &Server| {
        let row = server.get("/v1/budgets")["rows"][0].take();
        json!([row["currency"], row["total"]["spend"], row["exhausted"]])
    };
    server.call("PUT", "/v1/budgets/c", &[], br#"{"total": "10"}"#).is(200);
    assert_eq!(budget(&server), json!(["EUR", "14", true]));
    server.call("PUT", "/v1/budgets/c", &[], br#"{"total": "10", "currency": "usd"}"#).is(200);
    drop(server);
    for flags in ["--memory 1KiB", ""] {
        let server = Server::start(&scratch, flags);
        assert_eq!(budget(&server), json!(["USD", "0.01", false]));
        server.stop();
    }
}

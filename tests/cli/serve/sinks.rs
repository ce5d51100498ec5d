//! Tests the path from Kafka through the server to the Kafka, SQL, ClickHouse and Redis sinks, over real connections and while each
//! of them crashes.

use std::collections::BTreeMap;

use clicktally_connectors::format_minute;
use clicktally_dataflow::{Buckets, By, Dimension, Metric, Query, Rules};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use rdkafka::Message;
use rdkafka::message::Headers;
use serde_json::{Value, json};

use super::kafka::click;
use super::oracle::{FRAUD, Traffic};
use super::{Server, T0, TINY, eventually};
use crate::clickhouse::ClickHouse;
use crate::databases::{Database, DatabaseKind, PASSWORD};
use crate::harness::Scratch;
use crate::topics::{Mock, UNCHECKED};

const COLUMNS: [&str; 14] = [
    "time",
    "ad_id",
    "campaign_id",
    "advertiser_id",
    "publisher_id",
    "country",
    "device",
    "clicks",
    "invalid_clicks",
    "billable_clicks",
    "impressions",
    "deliveries",
    "conversions",
    "cost",
];

/// Rows with their cells in the order of [`COLUMNS`] and in the API's format. They are sorted, and none is all zeros.
type Rows = Vec<Vec<String>>;

/// Drops the rows whose metrics are all zero, and sorts the rest.
fn normalize(mut rows: Rows) -> Rows {
    rows.retain(|row| row[7..].iter().any(|value| value != "0"));
    rows.sort();
    rows
}

pub(super) fn expected(traffic: &Traffic, by: &[Dimension]) -> Rows {
    let buckets = Buckets::Every(1.try_into().unwrap(), jiff::tz::TimeZone::UTC);
    let query = Query { by: by.iter().copied().map(By::Dimension).collect(), buckets, ..Query::default() };
    let spell = |row: clicktally_dataflow::Row| {
        let metrics = COLUMNS[7..]
            .iter()
            .map(|name| name.parse::<Metric>().unwrap())
            .map(|it| it.spell(row.metrics.get(it)));
        let label = |dimension| {
            by.iter()
                .position(|it| it == dimension)
                .and_then(|at| row.labels.texts().nth(at))
                .unwrap_or("")
                .to_owned()
        };
        [format_minute(row.time)].into_iter().chain(Dimension::ALL.iter().map(label)).chain(metrics).collect()
    };
    normalize(traffic.with_truth(Rules::ALL, |truth| truth.rows(&query)).into_iter().map(spell).collect())
}

fn in_topic(rows: Vec<Value>) -> Rows {
    let spell = |value: &Value| value.as_str().map_or(value.to_string(), str::to_owned);
    normalize(rows.iter().map(|row| COLUMNS.iter().map(|name| spell(&row[name])).collect()).collect())
}

pub(super) fn in_table(database: &Database) -> Rows {
    of_sql(database.query(&format!("SELECT {} FROM ad_click_agg", COLUMNS.join(", "))))
}

fn of_sql(mut rows: Rows) -> Rows {
    for row in &mut rows {
        row[0] = row[0][..19].replace(' ', "T") + "Z";
        if row[13].contains('.') {
            row[13] = row[13].trim_end_matches('0').trim_end_matches('.').to_owned();
        }
    }
    normalize(rows)
}

pub(super) fn in_redis(redis: &Database) -> Rows {
    let mut rows = BTreeMap::<_, Vec<String>>::new();
    for key in redis.redis::<Vec<String>>(&["KEYS", "clicktally:*Z"]) {
        let [_, metric, time] = key.splitn(3, ':').collect::<Vec<_>>()[..] else { unreachable!() };
        assert!(redis.redis::<i64>(&["TTL", &key]) > 0);
        for (ad, value) in redis.redis::<Vec<(String, String)>>(&["HGETALL", &key]) {
            let row = rows.entry((time.to_owned(), ad.clone()));
            let row = row.or_insert(
                [time, &ad].into_iter().chain([""; 5]).chain(["0"; 7]).map(str::to_owned).collect(),
            );
            row[COLUMNS.iter().position(|name| *name == metric).unwrap()] = value;
        }
    }
    normalize(rows.into_values().collect())
}

impl Server {
    pub(super) fn wait_for_sinks(&self) {
        let epoch = self.get("/v1/status")["epoch"].as_u64();
        eventually(|| {
            self.get("/v1/status")["sinks"]
                .as_array()
                .unwrap()
                .iter()
                .all(|sink| sink["epoch"].as_u64() >= epoch)
        });
    }
}

#[test]
fn the_api_the_topics_the_tables_and_the_counters_equal_batch_whatever_crashes() {
    let (scratch, mut random) = (Scratch::new(), Xoshiro256PlusPlus::seed_from_u64(7));
    let mut traffic = Traffic::generate(&scratch, &format!("--clicks 8000 --span 40m {FRAUD}"));
    // Text that would break a statement, differs only in case, or is too long for an index.
    let long = "x".repeat(1000);
    let odd = ["a'); DROP TABLE ad_click_agg; --", "é\\\"😀", "CASE", "case"].map(|ad| {
        json!({"click_id": ad, "ad_id": ad, "ts": "2026-01-01T00:05:00Z", "campaign_id": long, "advertiser_id": long, "publisher_id": long}).to_string()
    });
    traffic.batches.insert(50, odd.join("\n"));
    let eu = Mock::new(&[
        ("clicks", 3),
        ("fixes", 1),
        ("live", 4),
        ("live.epochs", 1),
        ("settled", 4),
        ("settled.epochs", 1),
    ]);
    let us = Mock::new(&[("clicks", 2)]);
    let mut databases = [DatabaseKind::Postgres, DatabaseKind::MySql, DatabaseKind::Redis].map(Database::new);
    let [postgres, mysql, redis] = databases.each_ref().map(|database| database.url(PASSWORD));
    let mut clickhouse = ClickHouse::new();
    let clickhouse_url = clickhouse.url(PASSWORD);
    let config = format!(
        r#"limits = {{ history = "300KiB", queue = "20KiB" }}
        kafka = [
            {{ name = "eu", brokers = "{0}", topics = ["clicks"], corrections_topic = "fixes" }},
            {{ name = "us", brokers = "{1}", topics = ["clicks"] }},
        ]
        sinks = [
            {{ url = "kafka://{0}/live" }},
            {{ url = "kafka://{0}/settled", form = "settled", by = ["country"] }},
            {{ url = "{postgres}", form = "settled" }},
            {{ url = "{mysql}" }},
            {{ url = "{clickhouse_url}" }},
            {{ url = "{redis}", ttl = "1d" }},
        ]"#,
        eu.1.0, us.1.0
    );
    let start = || {
        Server::start(
            scratch.write("config.toml", &config),
            &format!("--config config.toml --clock event --grace 1m --fraud {TINY} {UNCHECKED}"),
        )
    };

    let (mut server, mut messages) = (start(), 0);
    let faults = [0, 1, 0, 2, 3, 0, 4, 0, 5, 0];
    for (turn, batches) in traffic.batches.chunks(traffic.batches.len().div_ceil(faults.len())).enumerate() {
        let lines: Vec<_> = batches.iter().flat_map(|batch| batch.lines()).collect();
        // The regions overlap.
        let (to_eu, to_us) = (&lines[..lines.len() * 2 / 3], &lines[lines.len() / 2..]);
        eu.1.produce("clicks", to_eu.iter().map(|line| (random.random_range(0..3), *line)));
        us.1.produce("clicks", to_us.iter().map(|line| (random.random_range(0..2), *line)));
        eu.1.produce("fixes", traffic.corrections.iter().skip(turn * 2).take(2).map(|diff| (0, &**diff)));
        messages += (to_eu.len() + to_us.len()) as u64;
        std::thread::sleep(std::time::Duration::from_millis(random.random_range(0..500)));
        match faults[turn] {
            0 => {
                drop(server);
                server = start();
            }
            region @ (1 | 2) => {
                let cluster = &[&eu, &us][region - 1].0;
                cluster.broker_down(1).unwrap();
                std::thread::sleep(std::time::Duration::from_millis(random.random_range(200..1500)));
                cluster.broker_up(1).unwrap();
            }
            // It stays down through further traffic and a restart, for longer than the changes are kept.
            database => {
                databases.iter_mut().for_each(Database::start);
                databases[database - 3].crash();
                if database == 3 {
                    clickhouse.crash()
                } else if database == 5 {
                    clickhouse.start()
                }
            }
        }
        if turn % 2 == 1 {
            eventually(|| server.totals()[0] == messages);
        }
    }
    databases.iter_mut().for_each(Database::start);
    assert!(traffic.corrections.len() <= faults.len() * 2);
    eventually(|| {
        server.get("/v1/corrections")["corrections"].as_array().unwrap().len() == traffic.corrections.len()
    });
    let [postgres, mysql, redis] = &databases;

    server.wait_for_sinks();
    let top = server.get("/v1/top?n=100&last=1h")["rows"].take();
    let listed = |database: &Database| -> Value {
        let rows =
            database.query("SELECT ad_id, clicks FROM top_n_ads WHERE window_minutes = 60 ORDER BY place");
        rows.iter().map(|row| json!({"ad_id": row[0], "clicks": row[1].parse::<i64>().unwrap()})).collect()
    };
    let places = clickhouse.query(
        "SELECT ad_id, clicks FROM top_n_ads FINAL WHERE window_minutes = 60 AND clicks > 0 ORDER BY place",
    );
    assert_eq!(
        Value::from_iter(
            places.iter().map(|row| json!({"ad_id": row[0], "clicks": row[1].parse::<i64>().unwrap()}))
        ),
        top
    );
    let in_key = serde_json::from_str(&redis.redis::<String>(&["GET", "clicktally:top:60m"])).unwrap();
    assert!(top.as_array().unwrap().len() > 30);
    assert_eq!(
        [listed(postgres), listed(mysql), in_key, eu.1.fold("live.epochs")[0]["top"]["60m"].take()],
        [(); 4].map(|()| top.clone())
    );

    // Wins are in no metric, and these take the clock past all else.
    let wins: Vec<_> = (0..40)
        .map(|id| format!(r#"{{"type":"win","event_id":"{id}","ad_id":"a","ts":"2026-01-01T02:00:00Z"}}"#))
        .collect();
    server.post("/v1/events", wins.join("\n")).is(200);
    traffic.batches.push(wins.join("\n"));
    eventually(|| server.get("/v1/status")["watermark"].as_str() >= Some("2026-01-01T01:59"));
    server.wait_for_sinks();
    traffic.check(&server, Rules::ALL);
    assert_eq!(server.totals()[0], messages + 40);
    let all = expected(&traffic, Dimension::ALL);
    assert!(all.len() > 1000);
    assert!(in_topic(eu.1.fold("live")) == all);
    assert_eq!(in_topic(eu.1.fold("settled")), expected(&traffic, &[Dimension::Country]));
    assert!(in_table(postgres) == all);
    assert!(in_table(mysql) == all);
    let columns = COLUMNS.map(|name| format!("toString({name})")).join(", ");
    assert!(of_sql(clickhouse.query(&format!("SELECT {columns} FROM ad_click_agg FINAL"))) == all);
    assert_eq!(in_redis(redis), expected(&traffic, &[Dimension::AdId]));
    assert!(!(server.log() + &server.get("/v1/status").to_string()).contains(PASSWORD));
}

#[test]
fn a_settled_sink_gets_each_minute_once_and_then_only_its_restatements() {
    let (scratch, Mock(_cluster, topics)) = (Scratch::new(), Mock::new(&[("out", 1), ("out.epochs", 1)]));
    let postgres = Database::new(DatabaseKind::Postgres);
    let sinks = format!(
        "--settled-sink kafka://{}/out --settled-sink {} {UNCHECKED}",
        topics.0,
        postgres.url(PASSWORD)
    );
    let start =
        |sinks: &str| Server::start(&scratch, &format!("--clock event --grace 1m --memory 1KiB {sinks}"));
    let mut seen = 0;
    let mut news = |server: &Server| -> Vec<String> {
        server.wait_for_sinks();
        let messages = topics.read("out");
        let spell = |message: &rdkafka::message::OwnedMessage| {
            let [key, row] = [message.key(), message.payload()]
                .map(|it| serde_json::from_slice::<Value>(it.unwrap_or(b"null")).unwrap());
            let status = String::from_utf8_lossy(message.headers().unwrap().get(1).value.unwrap());
            format!("{} {} {status}", key["ad_id"].as_str().unwrap(), row["clicks"])
        };
        messages[std::mem::replace(&mut seen, messages.len())..].iter().map(spell).collect()
    };
    let table = || {
        postgres.query("SELECT ad_id || ' ' || clicks || ' ' || status FROM ad_click_agg ORDER BY 1").concat()
    };

    let server = start(&sinks);
    server.clicks(&[("1", "a", 0), ("2", "a", 0), ("3", "b", 0), ("4", "c", 0), ("5", "d", 0)]);
    assert_eq!(news(&server), [""; 0]);
    server.clicks(&[("6", "z", 180), ("7", "z", 180)]);
    assert_eq!(news(&server), ["a 2 settled", "b 1 settled", "c 1 settled", "d 1 settled"]);
    server.stop();
    scratch.copy("data", "backup");
    let server = start(&sinks);
    server.post("/v1/corrections", "click_id,diff\n1,-1\n3,-1").is(200);
    assert_eq!(news(&server), ["a 1 restated", "b null restated"]);
    assert_eq!(table(), ["a 1 restated", "b 0 restated", "c 1 settled", "d 1 settled"]);
    drop(server);

    // The sinks are away for longer than the changes are kept.
    let server = start("");
    server.post("/v1/corrections", "click_id,diff\n4,-1").is(200);
    let epoch = server.clicks(&[("8", "e", 0)]);
    eventually(|| server.get("/v1/status")["storage"]["checkpoint_epoch"] == epoch);
    drop(server);
    let server = start(&sinks);
    assert_eq!(news(&server), ["c null restated", "e 1 restated"]);
    assert_eq!(table(), ["a 1 restated", "b 0 restated", "c 0 restated", "d 1 settled", "e 1 restated"]);
    drop(server);

    // A backup is restored, and reaches the sinks' epoch with other counts.
    std::fs::remove_dir_all(scratch.path("data")).unwrap();
    scratch.copy("backup", "data");
    let server = start("");
    while server.post("/v1/clicks", click(1, T0)).json["epoch"].as_u64() < Some(epoch) {}
    drop(server);
    let server = start(&sinks);
    assert_eq!(news(&server), ["a 2 restated", "b 1 restated", "c 1 restated", "e null restated"]);
    postgres.query("DROP TABLE ad_click_agg");
    server.clicks(&[("9", "a", 0)]);
    eventually(|| server.log().contains("written again"));
    let refilled = ["a 3 settled", "b 1 settled", "c 1 settled", "d 1 settled"];
    assert_eq!(table(), refilled);
    drop(server);

    // A mistyped folder must not zero the bill.
    let elsewhere = Scratch::new();
    let server = Server::start(&elsewhere, &sinks);
    eventually(|| server.log().matches("has the counts of another data folder").count() == 2);
    assert_eq!(table(), refilled);
    drop(server);

    let server = start(&format!("--sink {}", postgres.url("a-wrong-password")));
    eventually(|| server.log().contains("password authentication failed"));
    assert!(!(server.log() + &server.get("/v1/status").to_string()).contains("a-wrong-password"));
    let run =
        scratch.run("serve --data-dir x --sink mysql://user:hush@host:no-port/db").fails(2, "cannot be read");
    assert!(!run.stderr.contains("hush"));
}
